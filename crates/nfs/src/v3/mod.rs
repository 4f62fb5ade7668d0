//! NFS version 3 (RFC 1813).
//!
//! `Option<Attributes>` is the specification's `post_op_attr`. Of all items, only WRITE and READ
//! data and the two symlink targets are [`Bulk`](flitfs_xdr::Bulk) (RFC 8267 §4).

mod attributes;
mod directory;
mod file;
mod file_system;
pub(crate) mod outcome;
mod status;

pub use attributes::*;
pub use directory::*;
pub use file::*;
pub use file_system::*;
use flitfs_xdr::{Decode, Encode};
pub use status::Status;

use crate::{Outcome, Request};

/// A file handle (`nfs_fh3`).
pub type Handle = crate::Handle<64>;

/// The RPC program number.
pub const PROGRAM: u32 = 100_003;
/// The program's version.
pub const VERSION: u32 = 3;
/// The longest results, not counting file data, a symlink target or directory entries.
///
/// They are those of CREATE: status, handle, attributes and the directory's [`Wcc`].
pub const RESULTS_BYTES_MAX: usize =
    4 + (8 + Handle::BYTES_MAX) + (4 + Attributes::BYTES) + Wcc::BYTES_MAX;

/// The arguments of a procedure that can fail, which is every one but [`Null`].
pub trait Procedure: Request {
    /// The procedure's name in the specification.
    const NAME: &'static str;
    /// What it returns on success.
    type Ok<'r>: Decode<'r> + Encode;
    /// What it returns beside the status on failure.
    type Failed: for<'r> Decode<'r> + Encode + Default;
}

/// The results of procedure `P`.
pub type Results<'r, P> = Outcome<<P as Procedure>::Ok<'r>, <P as Procedure>::Failed>;

/// NULL does nothing.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Null;

crate::request::requests! { VERSION; 0: Null => (); }

/// Implements [`Procedure`] for the `PROGRAM` and `VERSION` of the module that uses it.
macro_rules! procedures {
    ($($number:literal $name:ident: $arguments:ty => $ok:ty, $failed:ty;)*) => {$(
        impl $crate::v3::Procedure for $arguments {
            const NAME: &'static str = stringify!($name);
            type Ok<'r> = $ok;
            type Failed = $failed;
        }

        impl $crate::Request for $arguments {
            const PROGRAM: u32 = PROGRAM;
            const VERSION: u32 = VERSION;
            const NUMBER: u32 = $number;
            type Results<'r> = $crate::Outcome<$ok, $failed>;
        }
    )*};
}

pub(crate) use procedures;

procedures! {
    1 GETATTR: GetAttr => Attributes, ();
    2 SETATTR: SetAttr => Wcc, Wcc;
    3 LOOKUP: Lookup<'_> => LookupOk, Option<Attributes>;
    4 ACCESS: Access => AccessOk, Option<Attributes>;
    5 READLINK: ReadLink => ReadLinkOk, Option<Attributes>;
    6 READ: Read => ReadOk, Option<Attributes>;
    7 WRITE: Write => WriteOk, Wcc;
    8 CREATE: Create<'_> => Created, Wcc;
    9 MKDIR: MkDir<'_> => Created, Wcc;
    10 SYMLINK: Symlink<'_> => Created, Wcc;
    11 MKNOD: MkNod<'_> => Created, Wcc;
    12 REMOVE: Remove<'_> => Wcc, Wcc;
    13 RMDIR: RmDir<'_> => Wcc, Wcc;
    14 RENAME: Rename<'_> => Renamed, Renamed;
    15 LINK: Link<'_> => Linked, Linked;
    16 READDIR: ReadDir => Listing<Entry<'r>>, Option<Attributes>;
    17 READDIRPLUS: ReadDirPlus => Listing<EntryPlus<'r>>, Option<Attributes>;
    18 FSSTAT: FsStat => FsStatOk, Option<Attributes>;
    19 FSINFO: FsInfo => FsInfoOk, Option<Attributes>;
    20 PATHCONF: PathConf => PathConfOk, Option<Attributes>;
    21 COMMIT: Commit => CommitOk, Wcc;
}
