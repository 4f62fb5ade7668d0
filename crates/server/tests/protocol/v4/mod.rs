//! NFSv4.0, 4.1 and 4.2. Files are mostly made through NFSv3, whose handles are the same.

mod arbitrary_arguments;
mod attributes;
mod back_end;
mod chunks;
mod compound;
mod directories;
mod files;
pub(crate) mod harness;
mod state;
mod xattrs;
