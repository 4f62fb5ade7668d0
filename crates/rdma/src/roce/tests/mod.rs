mod buffers;
mod capture;
mod peer;
