//! What the versions of NFS have in common: the terms in which the rest of the crate asks for
//! things, and in which `v3` and `v4` answer.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::SystemTime;

use bytes::Bytes;
use flitfs_nfs::v4;
use flitfs_rpc::PAYLOAD_BYTES_MAX;

use crate::{Cause, Metadata};

/// The server's name for a file. That of version 4 has room for both.
pub(crate) type Handle = v4::Handle;

/// A file, and its attributes when it was found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    pub(crate) handle: Handle,
    pub(crate) metadata: Metadata,
    /// Whether a listing showed that its ACL, if any, shuts out nobody whom its mode lets in.
    pub(crate) has_plain_acl: bool,
}

impl Node {
    pub(crate) fn new(handle: Handle, metadata: Metadata) -> Self {
        Self {
            handle,
            metadata,
            has_plain_acl: false,
        }
    }
}

/// An export's path, and its top directory.
#[derive(Clone, Debug)]
pub(crate) struct Export {
    pub(crate) path: PathBuf,
    pub(crate) root: Handle,
    /// The exports that MOUNT lists below it.
    pub(crate) inner: Vec<PathBuf>,
}

/// A name in a directory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NameInDir<'a> {
    pub(crate) dir: Handle,
    pub(crate) name: &'a [u8],
}

impl<'a> NameInDir<'a> {
    pub(crate) fn new(dir: Handle, name: &'a OsStr) -> Result<Self, Cause> {
        let name = name.as_bytes();
        match Self::can_send(name) {
            true => Ok(Self { dir, name }),
            false => Err(ErrorKind::InvalidFilename.into()),
        }
    }

    /// A server may cut a name at a NUL, and refuses the whole call for a name far too long.
    pub(crate) fn can_send(name: &[u8]) -> bool {
        !name.contains(&0) && name.len() <= NAME_BYTES_MAX
    }
}

/// The most that one call moves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) read_bytes: usize,
    pub(crate) write_bytes: usize,
    pub(crate) list_bytes: usize,
}

impl Limits {
    /// Ours, given the server's.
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

/// The attributes that are to be set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SetAttributes {
    pub(crate) mode: Option<u32>,
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) size: Option<u64>,
    pub(crate) accessed: Option<SystemTime>,
    pub(crate) modified: Option<SystemTime>,
    /// Whether a time that is not given is set from the server's clock, rather than left alone.
    pub(crate) uses_server_time: bool,
}

impl SetAttributes {
    pub(crate) fn server_time() -> Self {
        Self {
            uses_server_time: true,
            ..Self::default()
        }
    }

    pub(crate) fn mode(mode: u32) -> Self {
        Self {
            mode: Some(mode),
            ..Self::default()
        }
    }
}

/// How a change went.
pub(crate) struct ChangeOutcome<T> {
    pub(crate) result: Result<T, Cause>,
    /// Whether the server may have run it before, and forgotten.
    pub(crate) may_be_second_run: bool,
}

impl<T> ChangeOutcome<T> {
    /// Whether it failed as it would if it had run twice.
    pub(crate) fn failed_as_second_run(&self, symptom: ErrorKind) -> bool {
        self.may_be_second_run && self.result.as_ref().is_err_and(|c| c.kind() == symptom)
    }
}

impl<T: Default> ChangeOutcome<T> {
    /// The result of making a new name.
    pub(crate) fn claim(self, naming: Naming) -> Result<T, Cause> {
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

/// Who may want a new name.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Naming {
    /// Nobody else, so if a second run finds it taken, that is by the first.
    Random,
    /// Others too, perhaps as a lock.
    Shared,
}

/// A verifier for an exclusive create. A seeded generator would repeat itself in a forked process.
pub(crate) fn create_verifier() -> Verifier {
    let random = getrandom::u64().expect("the kernel has random numbers");
    random.to_ne_bytes()
}

/// A new file.
#[derive(Default)]
pub(crate) struct NewObject {
    /// If the server told.
    pub(crate) node: Option<Node>,
    /// What was written to it in the same call.
    pub(crate) written: Option<WriteResult>,
}

/// Whether a write is to reach stable storage before its reply.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Stability {
    Unstable,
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

/// Changes whenever the server may have lost unstable writes.
pub(crate) type Verifier = [u8; 8];

/// What a read is to bring.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum ReadRequest {
    Data,
    /// The attributes after the read too, if that takes no further call.
    DataAndMetadata,
}

/// At least one byte and at most those asked for, unless the file ends.
pub(crate) struct ReadResult {
    pub(crate) data: Bytes,
    pub(crate) eof: bool,
    pub(crate) metadata: Option<Metadata>,
}

/// At least one byte and at most those given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WriteResult {
    pub(crate) count: usize,
    /// Present if they still need a commit.
    pub(crate) uncommitted: Option<Verifier>,
}

impl WriteResult {
    pub(crate) fn new(count: u32, committed: v4::Stability, verifier: Verifier) -> Self {
        Self {
            count: count as usize,
            uncommitted: (committed != v4::Stability::FileSync).then_some(verifier),
        }
    }

    /// Checks the count against the `len` bytes that were given.
    pub(crate) fn checked(self, len: usize) -> Result<Self, Cause> {
        match (1..=len).contains(&self.count) {
            true => Ok(self),
            false => Err(Cause::Protocol("a WRITE has the wrong count")),
        }
    }
}

/// A position in a listing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ListingCursor {
    pub(crate) cookie: u64,
    pub(crate) verifier: Verifier,
    /// Whether to ask for ACLs too, where the protocol lists them. See [`Node::has_plain_acl`].
    pub(crate) wants_acls: bool,
    eof: bool,
    pages: u64,
    /// The cookie after the last page whose number was a power of two. A server that goes round in
    /// a circle comes back to it sooner or later (Brent's method).
    loop_check_cookie: u64,
}

/// Names, each with its file if the server sent that along.
pub(crate) type Page = Vec<(OsString, Option<Node>)>;

impl ListingCursor {
    pub(crate) fn is_at_end(&self) -> bool {
        self.eof
    }

    /// The start of the same listing.
    pub(crate) fn rewound(self) -> Self {
        Self {
            wants_acls: self.wants_acls,
            ..Self::default()
        }
    }

    /// Moves past one reply's entries, each of which is a cookie, a name and perhaps a file.
    pub(crate) fn advance<'a>(
        &mut self,
        entries: impl Iterator<Item = (u64, &'a [u8], Option<Node>)>,
        verifier: Verifier,
        eof: bool,
    ) -> Result<Page, Cause> {
        let start = self.cookie;
        let mut page = Page::new();
        for (cookie, name, node) in entries {
            self.cookie = cookie;
            page.push((OsStr::from_bytes(name).into(), node));
        }
        (self.verifier, self.eof) = (verifier, eof);
        if !eof && [0, start, self.loop_check_cookie].contains(&self.cookie) {
            return Err(Cause::Protocol("the listing goes round in a circle"));
        }
        self.pages += 1;
        if self.pages.is_power_of_two() {
            self.loop_check_cookie = self.cookie;
        }
        Ok(page)
    }
}

/// Linux's `NAME_MAX`.
const NAME_BYTES_MAX: usize = 255;
/// Linux's `PATH_MAX`.
pub(crate) const TARGET_BYTES_MAX: usize = 4096;
/// Room for an entry with the longest name, and for some hundreds of usual ones.
const LIST_BYTES_MIN: usize = 4096;
pub(crate) const LIST_BYTES_MAX: usize = 64 * 1024;
