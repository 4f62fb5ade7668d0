//! The operations on the contents of the current file.

use flitfs_xdr::{Bulk, Decode, Encode};

use super::{Stability, Stateid, Verifier};

super::operations! {
    ALLOCATE: Allocate => ();
    CLONE: CloneRange => ();
    COMMIT: Commit => Verifier;
    COPY: CopyRange<'_> => CopyOk;
    DEALLOCATE: Deallocate => ();
    READ: Read => ReadOk;
    READLINK: ReadLink => Bulk;
    READ_PLUS: ReadPlus => ReadPlusOk<&'r [u8]>;
    SEEK: Seek => SeekOk;
    WRITE: Write => WriteOk;
}

/// READLINK returns a symlink's target.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReadLink;

/// READ returns bytes.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Read {
    /// The open, lock or delegation under which the file is read.
    pub stateid: Stateid,
    /// Where to start.
    pub offset: u64,
    /// The most bytes to return.
    pub count: u32,
}

/// What READ returns.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ReadOk {
    /// Whether `data` reaches the end of the file.
    pub eof: bool,
    /// The bytes.
    pub data: Bulk,
}

/// READ_PLUS is READ that describes holes instead of sending their zeros.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReadPlus(pub Read);

/// What READ_PLUS returns. `D` is an `opaque<>` that never takes an RDMA chunk.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ReadPlusOk<D> {
    /// Whether the segments reach the end of the file.
    pub eof: bool,
    /// Adjacent parts of the file.
    pub segments: Vec<Segment<D>>,
}

/// A part of a file (`read_plus_content`).
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum Segment<D> {
    /// Bytes.
    Data {
        /// Where they start.
        offset: u64,
        /// The bytes.
        data: D,
    } = 0,
    /// Zeros, which may start before and end after the range that was asked for.
    Hole {
        /// Where they start.
        offset: u64,
        /// How many there are.
        length: u64,
    } = 1,
}

/// WRITE stores bytes.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Write {
    /// The open, lock or delegation under which the file is written.
    pub stateid: Stateid,
    /// Where to start.
    pub offset: u64,
    /// What must be on disk before the reply.
    pub stable: Stability,
    /// The bytes.
    pub data: Bulk,
}

/// What WRITE returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct WriteOk {
    /// How many bytes were written, which may be fewer than were sent.
    pub count: u32,
    /// What is on disk.
    pub committed: Stability,
    /// Changes whenever uncommitted data may have been lost.
    pub verifier: Verifier,
}

/// COMMIT puts unstable writes on disk. Only those that returned the same verifier are safe.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Commit {
    /// Where to start.
    pub offset: u64,
    /// How many bytes; 0 means up to the end.
    pub count: u32,
}

/// SEEK finds the next data or hole. It fails with `NXIO` beyond the end of the file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Seek {
    /// The open, lock or delegation under which the file is read.
    pub stateid: Stateid,
    /// Where to start.
    pub offset: u64,
    /// What to find.
    pub what: Content,
}

/// What a part of a file holds (`data_content4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub enum Content {
    /// Bytes.
    Data = 0,
    /// Zeros that take no space. Every file ends in a virtual hole.
    Hole = 1,
}

/// What SEEK returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SeekOk {
    /// Whether the search reached the end of the file.
    pub eof: bool,
    /// Where it stopped.
    pub offset: u64,
}

/// A range of the current file to change.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Extent {
    /// The open, lock or delegation under which the file is written.
    pub stateid: Stateid,
    /// Where it starts.
    pub offset: u64,
    /// Its length in bytes.
    pub length: u64,
}

/// ALLOCATE reserves space for a range, and extends the file to its end.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Allocate(pub Extent);

/// DEALLOCATE makes a range a hole.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Deallocate(pub Extent);

/// A range of the saved file, and its destination in the current file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Transfer {
    /// The stateid under which the saved file is read.
    pub source_stateid: Stateid,
    /// The stateid under which the current file is written.
    pub destination_stateid: Stateid,
    /// Where the range starts.
    pub source_offset: u64,
    /// Where it goes.
    pub destination_offset: u64,
    /// Its length in bytes; 0 means up to the end of the source.
    pub count: u64,
}

/// CLONE makes the current file share blocks with the saved one, all or nothing.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct CloneRange(pub Transfer);

/// COPY copies from the saved file to the current one.
///
/// A failure with `OFFLOAD_NO_REQS` is followed by the [`CopyRequirements`] that the server could do.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct CopyRange<'a> {
    /// What to copy.
    pub transfer: Transfer,
    /// What the client insists on.
    pub requirements: CopyRequirements,
    /// Where the source is, if on another server.
    pub source_servers: Vec<NetLocation<'a>>,
}

/// How a copy is made (`copy_requirements4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct CopyRequirements {
    /// Whether the bytes are copied in order.
    pub consecutive: bool,
    /// Whether the copy ends before the reply.
    pub synchronous: bool,
}

/// A server (`netloc4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum NetLocation<'a> {
    /// A host name.
    Name(&'a [u8]) = 1,
    /// A URL.
    Url(&'a [u8]) = 2,
    /// A netid and a universal address.
    Address(&'a [u8], &'a [u8]) = 3,
}

/// What COPY returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct CopyOk {
    /// Names the copy if it goes on in the background.
    pub callback_id: Option<Stateid>,
    /// How many bytes were copied, which may be fewer than were asked for.
    pub count: u64,
    /// What is on disk.
    pub committed: Stability,
    /// The write verifier, as WRITE returns it.
    pub verifier: Verifier,
    /// How the copy was made.
    pub requirements: CopyRequirements,
}
