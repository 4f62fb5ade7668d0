//! Byte-range locks on the current file (RFC 8881 §9).

use flitfs_xdr::{Decode, Encode};

use super::{StateOwner, Stateid};

super::operations! {
    LOCK: Lock<'_> => Stateid;
    LOCKT: LockTest<'_> => ();
    LOCKU: Unlock => Stateid;
    RELEASE_LOCKOWNER: ReleaseLockOwner<'_> => ();
}

/// A kind of lock (`nfs_lock_type4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub enum LockKind {
    /// Shared.
    Read = 1,
    /// Exclusive.
    Write = 2,
    /// Shared, and the client will ask again if it is denied.
    ReadBlocking = 3,
    /// Exclusive, and the client will ask again if it is denied.
    WriteBlocking = 4,
}

/// The bytes that a lock covers.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub struct LockRange {
    /// The offset of the first byte.
    pub offset: u64,
    /// The number of bytes; `u64::MAX` means up to the end of the file.
    pub length: u64,
}

/// LOCK takes a lock. A failure with `DENIED` is followed by a [`LockDenied`].
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Lock<'a> {
    /// Its kind.
    pub kind: LockKind,
    /// Whether it was held before the server restarted.
    pub reclaim: bool,
    /// Its bytes.
    pub range: LockRange,
    /// Its owner.
    pub locker: Locker<'a>,
}

/// Who takes a lock (`locker4`). The sequence numbers are ignored since 4.1.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum Locker<'a> {
    /// An owner that has locked this file before.
    Existing {
        /// The stateid of the owner's locks.
        stateid: Stateid,
        /// Its sequence number.
        seqid: u32,
    } = 0,
    /// An owner that has not locked this file before.
    New {
        /// The open owner's sequence number.
        open_seqid: u32,
        /// The open that the lock belongs to.
        open_stateid: Stateid,
        /// The lock owner's sequence number.
        lock_seqid: u32,
        /// The lock owner.
        owner: StateOwner<'a>,
    } = 1,
}

/// A conflicting lock (`LOCK4denied`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct LockDenied<'a> {
    /// Its bytes.
    pub range: LockRange,
    /// Its kind.
    pub kind: LockKind,
    /// Its owner.
    pub owner: StateOwner<'a>,
}

/// LOCKT tests for a conflicting lock. It fails as LOCK would, but takes no lock.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct LockTest<'a> {
    /// The lock's kind.
    pub kind: LockKind,
    /// Its bytes.
    pub range: LockRange,
    /// Its owner.
    pub owner: StateOwner<'a>,
}

/// LOCKU releases an owner's locks on a range.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Unlock {
    /// Ignored.
    pub kind: LockKind,
    /// The lock owner's sequence number, which is ignored since 4.1.
    pub seqid: u32,
    /// The owner's locks.
    pub stateid: Stateid,
    /// The bytes.
    pub range: LockRange,
}

/// RELEASE_LOCKOWNER lets an NFSv4.0 server forget an owner that has no locks (RFC 7530 §16.37).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReleaseLockOwner<'a>(pub StateOwner<'a>);
