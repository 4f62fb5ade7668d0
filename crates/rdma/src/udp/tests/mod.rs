mod buffers;
mod opa;
mod peer;
mod roce;
