//! `flitfs mount`, through the kernel. It needs `/dev/fuse` and `fusermount3`.

mod lifecycle;
