//! The procedures on a file's contents.

use flitfs_xdr::{Bulk, Decode, Encode};

use super::{Attributes, Handle, Wcc};

/// Eight opaque bytes that identify a run of the server, a listing or an exclusive create.
pub type Verifier = [u8; 8];

/// READLINK returns a symlink's target.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReadLink {
    /// The symlink.
    pub symlink: Handle,
}

/// What READLINK returns.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ReadLinkOk {
    /// The symlink's attributes.
    pub attributes: Option<Attributes>,
    /// Its target.
    pub target: Bulk,
}

/// READ returns bytes of a file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Read {
    /// The file.
    pub file: Handle,
    /// Where to start.
    pub offset: u64,
    /// The most bytes to return.
    pub count: u32,
}

/// What READ returns.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ReadOk {
    /// The file's attributes.
    pub attributes: Option<Attributes>,
    /// The length of `data`.
    pub count: u32,
    /// Whether `data` reaches the end of the file.
    pub eof: bool,
    /// The bytes.
    pub data: Bulk,
}

/// WRITE stores bytes in a file.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Write {
    /// The file.
    pub file: Handle,
    /// Where to start.
    pub offset: u64,
    /// The length of `data`.
    pub count: u32,
    /// What must be on disk before the reply.
    pub stable: Stability,
    /// The bytes.
    pub data: Bulk,
}

/// How much of a write is on disk (`stable_how`), from least to most.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, Ord, PartialEq, PartialOrd)]
pub enum Stability {
    /// Possibly nothing, until a COMMIT.
    Unstable = 0,
    /// The data, and the attributes needed to read it back.
    DataSync = 1,
    /// The data and all attributes.
    FileSync = 2,
}

/// What WRITE returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct WriteOk {
    /// The file before and after.
    pub wcc: Wcc,
    /// How many bytes were written, which may be fewer than were sent.
    pub count: u32,
    /// What is on disk.
    pub committed: Stability,
    /// Changes whenever uncommitted data may have been lost.
    pub verifier: Verifier,
}

/// COMMIT puts unstable writes on disk.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Commit {
    /// The file.
    pub file: Handle,
    /// Where to start.
    pub offset: u64,
    /// How many bytes; 0 means up to the end.
    pub count: u32,
}

/// What COMMIT returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct CommitOk {
    /// The file before and after.
    pub wcc: Wcc,
    /// Only the writes that returned this same verifier are safe.
    pub verifier: Verifier,
}
