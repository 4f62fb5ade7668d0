//! MOUNT version 3 (RFC 1813, appendix I), which turns a path into a first handle.
//!
//! Its statuses are a subset of NFSv3's, so it uses [`Status`](crate::v3::Status) too.

use flitfs_xdr::{Decode, Encode, List};

use crate::Outcome;
use crate::request::requests;
use crate::v3::Handle;

/// The RPC program number.
pub const PROGRAM: u32 = 100_005;
/// The version that goes with NFSv3.
pub const VERSION: u32 = 3;
/// The longest path (`MNTPATHLEN`).
pub const PATH_BYTES_MAX: usize = 1024;
/// The flavor of a call without credentials.
pub const AUTH_NONE: u32 = 0;
/// The flavor of a call with user and group IDs.
pub const AUTH_SYS: u32 = 1;

requests! { VERSION;
    0: Null => ();
    1: Mount<'_> => Outcome<Mounted>;
    2: Dump => List<MountEntry<'r>>;
    3: Unmount<'_> => ();
    4: UnmountAll => ();
    5: Exports => List<Export<'r>>;
}

/// NULL does nothing.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Null;

/// MNT asks for the handle of a directory.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Mount<'a> {
    /// The directory's path on the server.
    pub path: &'a [u8],
}

/// What MNT returns.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Mounted {
    /// The directory.
    pub handle: Handle,
    /// The authentication flavors that NFS calls may use, best first.
    pub flavors: Vec<u32>,
}

/// DUMP lists the mounts that the server remembers. The list is only advisory.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Dump;

/// One remembered mount.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct MountEntry<'a> {
    /// The client.
    pub host: &'a [u8],
    /// What it mounted.
    pub path: &'a [u8],
}

/// UMNT forgets one of the caller's mounts.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Unmount<'a> {
    /// The path that was given to MNT.
    pub path: &'a [u8],
}

/// UMNTALL forgets all of the caller's mounts.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct UnmountAll;

/// EXPORT lists what can be mounted.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Exports;

/// One exported directory.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Export<'a> {
    /// Its path on the server.
    pub path: &'a [u8],
    /// Who may mount it, in the server's own notation. An empty list means everyone.
    pub groups: List<&'a [u8]>,
}
