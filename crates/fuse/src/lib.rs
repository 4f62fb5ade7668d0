//! Mounts an NFS export through FUSE, with the semantics of Linux's NFS client.
//!
//! From the top down: a [`Session`] is a mount. `dispatch` takes the kernel's requests and sends
//! the replies. `operations` carries the requests out with the client's handle-level API. It keeps
//! a small record of each of the kernel's `inodes`, and more for each `file` that is in use.
//!
//! File data, attributes and names are cached by the kernel. This crate tells the kernel for how
//! long, and when to drop them. It holds data only on the way: what was read ahead, and what the
//! server has not yet committed.

mod convert;
mod dispatch;
mod file;
mod inodes;
mod interrupt;
mod moment;
mod mounted;
mod names;
mod operations;
mod options;
mod owners;
mod pending;
mod process;
mod session;

pub use mounted::Mounted;
pub use options::Options;
pub use session::{MountError, Session};

type Result<T, E = flitfs_client::Cause> = std::result::Result<T, E>;
