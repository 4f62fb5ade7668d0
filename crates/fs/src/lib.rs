//! The file systems that flitfs serves: a trait, a local directory and memory.
//!
//! [`FileSystem`] is what a server needs of a store of files, whatever protocol it speaks.
//! [`LocalFs`] serves a directory, keeping what must outlive a restart in a [`StateDir`], and
//! [`MemoryFs`] needs no disk. A read-only file system of your own takes seven methods, as in
//! `examples/read_only_fs.rs`.
//!
//! ```
//! use flitfs_fs::*;
//!
//! # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
//! let fs = MemoryFs::new();
//! let cx = Context::new(Caller::ROOT);
//! let (root, _) = fs.resolve(&cx, &fs.root()).await?;
//! let name = Name::new("greeting").unwrap();
//! let first = SetAttributes::default();
//! let entry = fs.create(&cx, &root, name, NewFile::Regular, &first).await?;
//! let (file, _) = fs.resolve(&cx, &entry.id).await?;
//! fs.write(&cx, &file, 0, "hello\n".into(), Stability::File).await?;
//! assert_eq!(fs.read(&cx, &file, 1, 100).await?, "ello\n");
//! # Ok::<(), Error>(()) }).unwrap();
//! ```

mod attributes;
mod context;

mod digest;
mod error;
mod file_system;
mod id;
mod listing;
mod local;

mod memory;
mod name;
mod new_file;
mod open;
mod posix_acl;

pub use attributes::{
    Attributes, Device, Entry, FileType, Limits, SetAttributes, SetTime, Timestamp, Usage,
};
pub use bytes::Bytes;
pub use context::{Access, CallResources, Caller, Context};
pub use error::{Error, Result};
pub use file_system::{FileSystem, Seek, Stability, XattrMode};
pub use flitfs_runtime::{BoxFuture, Buffer, Job, Pool, Workers};
pub use id::FileId;
pub use listing::{Cookie, DirEntry, Listing};
pub use local::{
    ClientRecords, LocalFs, LocalNode, PrivateMounts, SharedState, StateDir, StateError,
};
pub use memory::{MemoryFs, MemoryNode};
pub use name::{Name, NameError};
pub use new_file::NewFile;
pub use open::{ByteRange, Lock, LockHolder, LockKind, OnBreak, OpenFile, Watch};
pub use posix_acl::{AclEntry, AclKind, AclTag, PosixAcl};
