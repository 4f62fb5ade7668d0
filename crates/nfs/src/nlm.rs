//! The Network Lock Manager, version 4 (RFC 1813, appendix II), which locks files for NFSv3.
//!
//! The first five procedures also have an asynchronous form. The caller sends the arguments to
//! the procedure's [`message`], and later receives the results as a call of its [`response`].

use flitfs_xdr::{self as xdr, Decode, Decoder, Encode};

use crate::request::requests;

/// The RPC program number.
pub const PROGRAM: u32 = 100_021;
/// The version that goes with NFSv3.
pub const VERSION: u32 = 4;

requests! { VERSION;
    0: Null => ();
    1: Test<'_> => TestResults<'r>;
    2: Lock<'_> => Results<'r>;
    3: Cancel<'_> => Results<'r>;
    4: Unlock<'_> => Results<'r>;
    5: Granted<'_> => Results<'r>;
    16: StatusChanged<'_> => ();
    20: Share<'_> => ShareResults<'r>;
    21: Unshare<'_> => ShareResults<'r>;
    22: NonMonitoredLock<'_> => Results<'r>;
    23: FreeAll<'_> => ();
}

/// The number of the `_MSG` form of a procedure.
pub const fn message(procedure: u32) -> u32 {
    procedure + 5
}

/// The number of the `_RES` form of a procedure.
pub const fn response(procedure: u32) -> u32 {
    procedure + 10
}

/// NULL does nothing.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Null;

/// TEST asks whether a lock could be had.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Test<'a> {
    /// Comes back in the results.
    pub cookie: Netobj<'a>,
    /// Whether the lock is for writing.
    pub exclusive: bool,
    /// Who would lock what.
    pub region: Region<'a>,
}

/// LOCK takes a lock.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Lock<'a> {
    /// Comes back in the results.
    pub cookie: Netobj<'a>,
    /// Whether the caller will wait for a [`Granted`] if the lock is not free.
    pub block: bool,
    /// Whether the lock is for writing.
    pub exclusive: bool,
    /// Who locks what.
    pub region: Region<'a>,
    /// Whether the caller had this lock before the server restarted.
    pub reclaim: bool,
    /// The [NSM state](crate::nsm::Notify::state) of the caller's host.
    pub state: i32,
}

/// NM_LOCK takes a lock for a host that runs no status monitor.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct NonMonitoredLock<'a>(pub Lock<'a>);

/// CANCEL withdraws a blocked LOCK, whose arguments it repeats.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Cancel<'a> {
    /// Comes back in the results.
    pub cookie: Netobj<'a>,
    /// Whether the LOCK would wait.
    pub block: bool,
    /// Whether the lock is for writing.
    pub exclusive: bool,
    /// Who wanted to lock what.
    pub region: Region<'a>,
}

/// UNLOCK releases whatever its caller has locked in a range.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Unlock<'a> {
    /// Comes back in the results.
    pub cookie: Netobj<'a>,
    /// Who unlocks what.
    pub region: Region<'a>,
}

/// GRANTED is the server's call to a client whose blocked LOCK has succeeded. The client answers
/// [`Status::DENIED`] if it no longer wants the lock.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Granted<'a>(pub Test<'a>);

/// The call by which the local status monitor reports that a host has restarted. It is not in the
/// standard, but Linux's statd will make no other.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct StatusChanged<'a> {
    /// The name under which the host is monitored.
    pub host: Netobj<'a>,
    /// Its new state.
    pub state: i32,
    /// What was given as [`Monitor::private`](crate::nsm::Monitor::private).
    pub private: [u8; 16],
}

/// SHARE makes a share reservation.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Share<'a> {
    /// Comes back in the results.
    pub cookie: Netobj<'a>,
    /// The name of the caller's host.
    pub caller: Netobj<'a>,
    /// The file's NFSv3 handle.
    pub file: Netobj<'a>,
    /// Who on that host reserves the file.
    pub owner: Netobj<'a>,
    /// What others may not do: bit 0 for reading, and bit 1 for writing.
    pub deny: u32,
    /// What the owner will do, in the same bits.
    pub access: u32,
    /// Whether the caller had this reservation before the server restarted.
    pub reclaim: bool,
}

/// UNSHARE ends a share reservation.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Unshare<'a>(pub Share<'a>);

/// FREE_ALL releases all that a host holds. A host without a status monitor sends it at start.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct FreeAll<'a> {
    /// The name of the caller's host.
    pub caller: Netobj<'a>,
    /// Unused.
    pub state: i32,
}

/// A range of a file, and the process that locks it (`nlm4_lock`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Region<'a> {
    /// The name of the process's host.
    pub caller: Netobj<'a>,
    /// The file's NFSv3 handle.
    pub file: Netobj<'a>,
    /// The client's own name for the process, or only for its host.
    pub owner: Netobj<'a>,
    /// The number of the process on its host.
    pub svid: i32,
    /// The first byte.
    pub offset: u64,
    /// The number of bytes, or 0 for all up to the end of any file.
    pub length: u64,
}

/// What most procedures return.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Results<'a> {
    /// The cookie of the call.
    pub cookie: Netobj<'a>,
    /// How it went.
    pub status: Status,
}

/// What TEST returns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TestResults<'a> {
    /// The cookie and the status.
    pub results: Results<'a>,
    /// A lock that is in the way. There is one exactly if the status is [`Status::DENIED`].
    pub holder: Option<Holder<'a>>,
}

impl Encode for TestResults<'_> {
    fn encode(&self, message: &mut xdr::Message) {
        message.put(&self.results);
        if let Some(holder) = &self.holder {
            message.put(holder);
        }
    }
}

impl<'a> Decode<'a> for TestResults<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, xdr::Error> {
        let results: Results = decoder.decode()?;
        let is_denied = results.status == Status::DENIED;
        let holder = is_denied.then(|| decoder.decode()).transpose()?;
        Ok(Self { results, holder })
    }
}

/// A lock that somebody has. Its fields are those of a [`Region`].
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Holder<'a> {
    /// Whether the lock is for writing.
    pub exclusive: bool,
    /// The number of the process.
    pub svid: i32,
    /// Its name.
    pub owner: Netobj<'a>,
    /// The first byte.
    pub offset: u64,
    /// The number of bytes, or 0.
    pub length: u64,
}

/// What SHARE and UNSHARE return.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ShareResults<'a> {
    /// The cookie and the status.
    pub results: Results<'a>,
    /// Unused.
    pub sequence: i32,
}

/// How a procedure went (`nlm4_stats`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub struct Status(pub u32);

impl Status {
    /// It succeeded.
    pub const GRANTED: Self = Self(0);
    /// Somebody else's lock or reservation is in the way.
    pub const DENIED: Self = Self(1);
    /// The server is out of resources.
    pub const DENIED_NOLOCKS: Self = Self(2);
    /// The lock is not free, and the server will send [`Granted`] when it is.
    pub const BLOCKED: Self = Self(3);
    /// The caller must try again later.
    pub const DENIED_GRACE_PERIOD: Self = Self(4);
    /// Waiting for the lock would be a deadlock.
    pub const DEADLCK: Self = Self(5);
    /// The file system is read-only.
    pub const ROFS: Self = Self(6);
    /// The file handle is not valid.
    pub const STALE_FH: Self = Self(7);
    /// The range begins past the end of any file.
    pub const FBIG: Self = Self(8);
    /// It failed for another reason.
    pub const FAILED: Self = Self(9);
}

/// A short string of bytes. Host names have the same bound, so they use this type too.
#[derive(Clone, Copy, Debug, Encode, PartialEq)]
pub struct Netobj<'a>(pub &'a [u8]);

impl Netobj<'_> {
    /// The greatest length.
    pub const BYTES_MAX: usize = 1024;
}

impl<'a> Decode<'a> for Netobj<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, xdr::Error> {
        decoder.opaque(Self::BYTES_MAX).map(Self)
    }
}
