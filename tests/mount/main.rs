//! `flitfs mount`, through the kernel. It needs `/dev/fuse` and `fusermount3`.

mod bad_server;
mod beside_local;
mod caching;
mod harness;
mod keys;
mod lifecycle;
mod locks;
mod no_loss;
mod programs;
mod users;
