mod buffers;
mod peer;
