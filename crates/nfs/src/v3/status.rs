use std::fmt;
use std::io::ErrorKind;
use std::num::NonZeroU32;

/// Why a procedure failed: an `nfsstat3` or `mountstat3` other than OK, known to us or not.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Status(NonZeroU32);

impl Status {
    /// The failure with this code, or `None` for success.
    pub const fn new(code: u32) -> Option<Self> {
        match NonZeroU32::new(code) {
            Some(code) => Some(Self(code)),
            None => None,
        }
    }

    /// The value on the wire.
    pub const fn code(self) -> u32 {
        self.0.get()
    }

    /// The nearest kind of local error.
    pub fn kind(self) -> ErrorKind {
        self.describe()
            .map_or(ErrorKind::Other, |(_, kind, _)| kind)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((name, ..)) => write!(f, "NFS3ERR_{name}"),
            None => write!(f, "Status({})", self.0),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((.., words)) => f.write_str(words),
            None => write!(f, "unknown NFS error {}", self.0),
        }
    }
}

impl std::error::Error for Status {}

macro_rules! statuses {
    ($($name:ident = $code:literal, $kind:ident, $words:literal;)*) => {
        impl Status {
            $(
                #[doc = concat!("`NFS3ERR_", stringify!($name), "`: ", $words, ".")]
                pub const $name: Self = Self::new($code).unwrap();
            )*

            fn describe(self) -> Option<(&'static str, ErrorKind, &'static str)> {
                match self {
                    $(Self::$name => Some((stringify!($name), ErrorKind::$kind, $words)),)*
                    _ => None,
                }
            }
        }
    };
}

// RFC 1813 §2.6.
statuses! {
    PERM = 1, PermissionDenied, "operation not permitted";
    NOENT = 2, NotFound, "no such file or directory";
    IO = 5, Other, "input/output error on the server";
    NXIO = 6, Other, "no such device or address";
    ACCES = 13, PermissionDenied, "permission denied";
    EXIST = 17, AlreadyExists, "file exists";
    XDEV = 18, CrossesDevices, "not on the same file system";
    NODEV = 19, Other, "no such device";
    NOTDIR = 20, NotADirectory, "not a directory";
    ISDIR = 21, IsADirectory, "is a directory";
    INVAL = 22, InvalidInput, "invalid argument";
    FBIG = 27, FileTooLarge, "file too large";
    NOSPC = 28, StorageFull, "no space left on the server";
    ROFS = 30, ReadOnlyFilesystem, "read-only file system";
    MLINK = 31, TooManyLinks, "too many hard links";
    NAMETOOLONG = 63, InvalidFilename, "file name too long";
    NOTEMPTY = 66, DirectoryNotEmpty, "directory not empty";
    DQUOT = 69, QuotaExceeded, "disk quota exceeded";
    STALE = 70, StaleNetworkFileHandle, "stale file handle";
    REMOTE = 71, Other, "the file lies on yet another server";
    BADHANDLE = 10001, StaleNetworkFileHandle, "malformed file handle";
    NOT_SYNC = 10002, Other, "the file changed in the meantime";
    BAD_COOKIE = 10003, Other, "the position in the directory is no longer valid";
    NOTSUPP = 10004, Unsupported, "operation not supported";
    TOOSMALL = 10005, InvalidInput, "the reply does not fit the size asked for";
    SERVERFAULT = 10006, Other, "internal error on the server";
    BADTYPE = 10007, Unsupported, "the server cannot create that type of file";
    JUKEBOX = 10008, ResourceBusy, "the server is busy; try again later";
}
