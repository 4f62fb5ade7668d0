//! The file systems that flitfs serves: a trait, a local directory and memory.
//!
//! [`FileSystem`] is what a server needs of a store of files, whatever protocol it speaks.

mod attributes;
mod context;
mod digest;
mod error;
mod file_system;
mod id;
mod local;
mod lock;
mod memory;
mod name;
mod new_file;
mod state;

pub use attributes::{
    Attributes, Device, FileType, Limits, SetAttributes, SetTime, Timestamp, Usage,
};
pub use context::{Access, Caller, Context};
pub use error::{Error, Result};
pub use file_system::{Cookie, DirEntry, Entry, FileSystem, Stability, Visitor};
pub use id::FileId;
pub use local::{LocalFs, LocalNode};
pub use memory::{MemoryFs, MemoryNode};
pub use name::{Name, NameError};
pub use new_file::NewFile;
pub use state::{StateDir, StateError};
