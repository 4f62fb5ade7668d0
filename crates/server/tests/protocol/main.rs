//! The server as a client sees it: real sockets, one call at a time.

mod admission;
mod attributes;
mod back_end;
mod confinement;
mod default_acl;
mod directories;
mod export_sets;
mod exports;
mod file_systems;
mod files;
mod handles;
mod harness;
mod listings;
mod mount_protocol;
mod nlm;
mod permissions;
mod retransmission;
mod squashing;
mod v4;
