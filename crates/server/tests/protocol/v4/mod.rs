//! NFSv4.1 and 4.2. Files are mostly made through NFSv3, whose handles are the same.

mod attributes;
mod chunks;
mod compound;
mod directories;
mod files;
mod harness;
mod xattrs;
