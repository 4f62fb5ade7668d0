//! The file systems that flitfs serves: a trait, a local directory and memory.
//!
//! [`FileSystem`] is what a server needs of a store of files, whatever protocol it speaks.
//! [`LocalFs`] serves a directory, keeping what must outlive a restart in a [`StateDir`], and
//! [`MemoryFs`] needs no disk. A read-only file system of your own takes seven methods:
//!
//! ```
//! use std::ops::ControlFlow;
//! use flitfs_fs::*;
//!
//! /// One directory that holds one file.
//! struct Greeting;
//!
//! const ROOT: u64 = 1;
//! const FILE: u64 = 2;
//! const TEXT: &[u8] = b"hello\n";
//!
//! impl FileSystem for Greeting {
//!     type Node = u64;
//!
//!     fn root(&self) -> FileId {
//!         ROOT.into()
//!     }
//!
//!     fn resolve(&self, cx: &Context, id: &FileId) -> Result<(u64, Attributes)> {
//!         let node = id.to_u64().ok_or(Error::Stale)?;
//!         Ok((node, self.attributes(cx, &node)?))
//!     }
//!
//!     fn attributes(&self, _: &Context, &node: &u64) -> Result<Attributes> {
//!         let mut attributes = match node {
//!             ROOT => Attributes::new(FileType::Directory, node, 0o555),
//!             FILE => Attributes::new(FileType::Regular, node, 0o444),
//!             _ => return Err(Error::Stale),
//!         };
//!         attributes.size = TEXT.len() as u64;
//!         Ok(attributes)
//!     }
//!
//!     fn lookup(&self, cx: &Context, _: &u64, name: Name) -> Result<Entry> {
//!         match name.as_bytes() {
//!             b"greeting" => Ok(Entry { id: FILE.into(), attributes: self.attributes(cx, &FILE)? }),
//!             _ => Err(Error::NotFound),
//!         }
//!     }
//!
//!     fn parent(&self, cx: &Context, _: &u64) -> Result<Entry> {
//!         Ok(Entry { id: ROOT.into(), attributes: self.attributes(cx, &ROOT)? })
//!     }
//!
//!     fn read_dir(
//!         &self, _: &Context, _: &u64, after: Cookie, visit: &mut Visitor,
//!     ) -> Result<ControlFlow<()>> {
//!         let name = Name::new("greeting").unwrap();
//!         Ok(match after {
//!             Cookie::START => visit(DirEntry { name, fileid: FILE, cookie: Cookie::MIN }),
//!             _ => ControlFlow::Continue(()),
//!         })
//!     }
//!
//!     fn read(&self, _: &Context, _: &u64, offset: u64, buffer: &mut [u8]) -> Result<usize> {
//!         let mut rest = &TEXT[offset.min(TEXT.len() as u64) as usize..];
//!         Ok(std::io::Read::read(&mut rest, buffer)?)
//!     }
//! }
//!
//! let cx = Context::new(Caller { uid: 0, gid: 0, groups: &[] }, true);
//! let entry = Greeting.lookup(&cx, &ROOT, Name::new("greeting").unwrap())?;
//! let (file, _) = Greeting.resolve(&cx, &entry.id)?;
//! assert_eq!(Greeting.read(&cx, &file, 1, &mut [0; 100]), Ok(5));
//! assert_eq!(Greeting.commit(&cx, &file), Err(Error::ReadOnly));
//! # Ok::<(), Error>(())
//! ```

mod attributes;
mod context;
mod copy;
mod digest;
mod error;
mod file_system;
mod id;
mod local;
mod lock;
mod memory;
mod name;
mod new_file;
mod open;
mod posix_acl;
mod state;

pub use attributes::{
    Attributes, Device, FileType, Limits, SetAttributes, SetTime, Timestamp, Usage,
};
pub use context::{Access, Caller, Context};
pub use error::{Error, Result};
pub use file_system::{Cookie, DirEntry, Entry, FileSystem, Seek, Stability, Visitor, XattrMode};
pub use id::FileId;
pub use local::{LocalFs, LocalNode, PrivateMounts};
pub use memory::{MemoryFs, MemoryNode};
pub use name::{Name, NameError};
pub use new_file::NewFile;
pub use open::{ByteRange, Lock, LockHolder, LockKind, OnBreak, OpenFile, Watch};
pub use posix_acl::{AclEntry, AclKind, AclTag, PosixAcl};
pub use state::{ClientRecords, SharedState, StateDir, StateError};
