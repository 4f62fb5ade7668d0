//! The arguments and results that NFSv3 and NFSv4 have in common. `mount` makes its requests with
//! these types, and `v3` and `v4` translate them to and from the wire.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::SystemTime;

use bytes::Bytes;
use flitfs_nfs::v4;
use flitfs_rpc::PAYLOAD_BYTES_MAX;

use crate::path::is_dot;
use crate::{Cause, Device, Metadata};

/// A file handle: the server's opaque name for a file, of up to 128 bytes.
///
/// It stays valid across renames, reconnects and restarts on most servers, and can be hashed or
/// stored (`as_bytes`, `new`). Once the file is gone, calls with it fail with `ESTALE`.
pub type Handle = v4::Handle;

/// A file's handle, and its attributes when it was found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Node {
    /// The file's handle.
    pub handle: Handle,
    /// The attributes. Those of a symlink are its own.
    pub metadata: Metadata,
    /// Whether a listing that [asked for ACLs](crate::mount::Listing::ask_for_acls) showed that the
    /// file's ACL, if any, denies nothing that its mode allows.
    pub has_plain_acl: bool,
}

impl Node {
    /// A file of whose ACL nothing is known.
    pub fn new(handle: Handle, metadata: Metadata) -> Self {
        Self {
            handle,
            metadata,
            has_plain_acl: false,
        }
    }
}

/// An export's path, and its top directory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Export {
    /// The path on the server.
    pub path: PathBuf,
    /// The top directory.
    pub root: Handle,
    /// The exports that MOUNT lists below this one.
    pub nested: Vec<PathBuf>,
}

/// A name in a directory (`diropargs3`), which is known to be fit to send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NameInDir<'a> {
    pub(crate) dir: Handle,
    pub(crate) name: &'a [u8],
}

impl<'a> NameInDir<'a> {
    pub(crate) fn new(dir: Handle, name: &'a OsStr) -> Result<Self, Cause> {
        let name = name.as_bytes();
        if !Self::can_send(name) {
            let why = "the file name is too long, or contains a NUL";
            return Err(io::Error::new(ErrorKind::InvalidFilename, why).into());
        }
        // NFSv4 refuses these, whereas some NFSv3 servers would walk them as a path.
        if name.is_empty() || is_dot(name) || name.contains(&b'/') {
            let why = "a name in a directory cannot be empty, `.` or `..`, or contain a slash";
            return Err(io::Error::new(ErrorKind::InvalidInput, why).into());
        }
        Ok(Self { dir, name })
    }

    /// A server may cut a name at a NUL, and refuses the whole call for a name far too long.
    pub(crate) fn can_send(name: &[u8]) -> bool {
        !name.contains(&0) && name.len() <= NAME_BYTES_MAX
    }
}

/// The most bytes that one call moves.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// For READ.
    pub read_bytes: usize,
    /// For WRITE.
    pub write_bytes: usize,
    /// For READDIR.
    pub list_bytes: usize,
}

impl Limits {
    /// The client's limits, given the server's for READ and WRITE.
    pub(crate) fn new(read_bytes: usize, write_bytes: usize) -> Result<Self, Cause> {
        if read_bytes == 0 || write_bytes == 0 {
            return Err(Cause::Protocol("it allows transfers of no bytes at all"));
        }
        Ok(Self {
            read_bytes: read_bytes.min(PAYLOAD_BYTES_MAX),
            write_bytes: write_bytes.min(PAYLOAD_BYTES_MAX),
            list_bytes: read_bytes.clamp(LIST_BYTES_MIN, LIST_BYTES_MAX),
        })
    }
}

/// The attributes to change. Each that is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct SetAttributes {
    /// The permission, set-ID and sticky bits. Any bits of a file type are ignored.
    pub mode: Option<u32>,
    /// The owner.
    pub uid: Option<u32>,
    /// The group.
    pub gid: Option<u32>,
    /// The length in bytes.
    pub size: Option<u64>,
    /// The access time.
    pub accessed: Option<SetTime>,
    /// The modification time.
    pub modified: Option<SetTime>,
}

impl SetAttributes {
    /// Changes the mode, as chmod(2) does.
    pub fn mode(mode: u32) -> Self {
        Self {
            mode: Some(mode),
            ..Self::default()
        }
    }

    /// Changes the owner, the group or both, as lchown(2) does.
    pub fn owner(uid: Option<u32>, gid: Option<u32>) -> Self {
        Self {
            uid,
            gid,
            ..Self::default()
        }
    }

    /// Sets both times from the server's clock, as anybody who may write the file can.
    pub fn server_time() -> Self {
        Self {
            accessed: Some(SetTime::Server),
            modified: Some(SetTime::Server),
            ..Self::default()
        }
    }
}

/// The new value of one of a file's times.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SetTime {
    /// The present time by the server's clock.
    Server,
    /// This time.
    Client(SystemTime),
}

/// What [`Mount::mknod`](crate::mount::Mount::mknod) makes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SpecialFile {
    /// A named pipe.
    Fifo,
    /// A Unix socket.
    Socket,
    /// A block device.
    BlockDevice(Device),
    /// A character device.
    CharacterDevice(Device),
}

/// Whether an extended attribute that is being set may, or must, exist already.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum XattrMode {
    /// It is made or replaced.
    Either,
    /// It must not exist, as with `XATTR_CREATE`.
    Create,
    /// It must exist, as with `XATTR_REPLACE`.
    Replace,
}

/// The kind of a byte-range lock.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LockKind {
    /// A read lock, which conflicts only with exclusive ones. It needs the right to read the file.
    Shared,
    /// A write lock, which conflicts with every other. It needs the right to write the file.
    Exclusive,
}

/// Another owner's lock that is in the way.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct LockConflict {
    /// The bytes that it covers. An end of `u64::MAX` stands for no end.
    pub range: Range<u64>,
    /// Its kind.
    pub kind: LockKind,
}

/// The result of a call that is not idempotent.
pub(crate) struct ChangeOutcome<T> {
    pub(crate) result: Result<T, Cause>,
    /// Whether the server may have run the call before, and lost the cached reply.
    pub(crate) may_be_second_run: bool,
}

impl<T> ChangeOutcome<T> {
    /// Whether the call may have run twice, and failed with the `symptom` of a second run.
    pub(crate) fn failed_as_second_run(&self, symptom: ErrorKind) -> bool {
        self.may_be_second_run && self.result.as_ref().is_err_and(|c| c.kind() == symptom)
    }
}

impl<T: Default> ChangeOutcome<T> {
    /// The result of a call that makes a name, where "file exists" may be due to its own first run.
    pub(crate) fn into_created(self, naming: Naming) -> Result<T, Cause> {
        if !self.failed_as_second_run(ErrorKind::AlreadyExists) {
            return self.result;
        }
        let doubt = "file exists, and may have been made by this call, whose reply was lost";
        match naming {
            Naming::Random => Ok(T::default()),
            Naming::Shared => Err(io::Error::new(ErrorKind::AlreadyExists, doubt).into()),
        }
    }
}

/// Whether other clients may try to make the same name.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Naming {
    /// No: if a second run of the call finds the name taken, the first run took it.
    Random,
    /// Yes, perhaps to use it as a lock.
    Shared,
}

/// A verifier for an exclusive create. A seeded generator would repeat itself in a forked process.
pub(crate) fn create_verifier() -> Verifier {
    let random = getrandom::u64().expect("the kernel has random numbers");
    random.to_ne_bytes()
}

/// What the reply tells of a file that was just made.
#[derive(Default)]
pub(crate) struct NewObject {
    /// The file, if the server sent its handle and attributes.
    pub(crate) node: Option<Node>,
    /// What was written to the file in the same call.
    pub(crate) written: Option<WriteResult>,
}

/// Whether a write is to reach stable storage before its reply.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Stability {
    /// It need not, and is safe from a crash of the server only after a commit.
    Unstable,
    /// It must, with the file's attributes (`FILE_SYNC`).
    Stable,
}

impl From<Stability> for v4::Stability {
    fn from(stability: Stability) -> Self {
        match stability {
            Stability::Unstable => Self::Unstable,
            Stability::Stable => Self::FileSync,
        }
    }
}

/// A write verifier or a create verifier.
pub type Verifier = [u8; 8];

/// What a READ call is to return.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum ReadRequest {
    Data,
    /// The attributes after the read too, if that takes no further call.
    DataAndMetadata,
}

/// The reply to a READ.
pub(crate) struct ReadResult {
    pub(crate) data: Bytes,
    pub(crate) eof: bool,
    pub(crate) metadata: Option<Metadata>,
}

/// The reply to a WRITE.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WriteResult {
    /// How many bytes were written.
    pub count: usize,
    /// The write verifier, if the data still needs a COMMIT.
    pub uncommitted: Option<Verifier>,
}

impl WriteResult {
    pub(crate) fn new(count: u32, committed: v4::Stability, verifier: Verifier) -> Self {
        Self {
            count: count as usize,
            uncommitted: (committed != v4::Stability::FileSync).then_some(verifier),
        }
    }

    /// Fails unless the server took at least one byte, and at most the `len` that were sent.
    pub(crate) fn checked(self, len: usize) -> Result<Self, Cause> {
        if !(1..=len).contains(&self.count) {
            return Err(Cause::Protocol("a WRITE has the wrong count"));
        }
        Ok(self)
    }
}

/// Linux's `NAME_MAX`.
const NAME_BYTES_MAX: usize = 255;
/// The longest target of a symlink: Linux's `PATH_MAX`.
pub(crate) const TARGET_BYTES_MAX: usize = 4096;
/// Linux's `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`.
pub(crate) const XATTR_BYTES_MAX: usize = 64 * 1024;
/// Room for an entry with the longest name.
const LIST_BYTES_MIN: usize = 4096;
/// Room for some hundreds of usual entries.
pub(crate) const LIST_BYTES_MAX: usize = 64 * 1024;
