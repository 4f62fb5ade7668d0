//! Stateids, opens and delegations (RFC 8881 §8.2, §9, §10).

use flitfs_xdr::{Decode, Encode};

use super::{Ace, Attributes, Bitmap, ChangeInfo, ClientId, NfsStat, Verifier};

super::operations! {
    CLOSE: Close => Stateid;
    DELEGRETURN: DelegReturn => ();
    FREE_STATEID: FreeStateid => ();
    OPEN: Open<'_> => OpenOk<'r>;
    OPEN_CONFIRM: OpenConfirm => Stateid;
    OPEN_DOWNGRADE: OpenDowngrade => Stateid;
    TEST_STATEID: TestStateid => Vec<NfsStat>;
}

/// The server's name for an open, a set of locks or a delegation (`stateid4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, Hash, PartialEq)]
pub struct Stateid {
    /// Counts the changes to that state. A client may send 0 for the latest.
    pub seqid: u32,
    /// Which state.
    pub other: [u8; 12],
}

// RFC 8881 §8.2.3.
impl Stateid {
    /// I/O without an open.
    pub const ANONYMOUS: Self = Self::special(0, 0);
    /// Like [`Self::ANONYMOUS`], but a READ may ignore share reservations.
    pub const READ_BYPASS: Self = Self::special(u32::MAX, 0xff);
    /// The last stateid that an operation of this COMPOUND returned.
    pub const CURRENT: Self = Self::special(1, 0);
    /// Never valid. CLOSE returns it.
    pub const INVALID: Self = Self::special(u32::MAX, 0);

    /// Whether this is a special stateid, which names no open, lock or delegation.
    pub fn is_special(self) -> bool {
        self.other == [0; 12] || self.other == [0xff; 12]
    }

    const fn special(seqid: u32, fill: u8) -> Self {
        let other = [fill; 12];
        Self { seqid, other }
    }
}

/// Who holds an open or a lock within a client (`state_owner4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub struct StateOwner<'a> {
    /// Ignored in requests since 4.1, where the session identifies the client.
    pub client: ClientId,
    /// The client's name for the owner.
    pub owner: &'a [u8],
}

/// OPEN opens and perhaps creates a regular file, and makes that the current file.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Open<'a> {
    /// The open owner's sequence number, which is ignored since 4.1.
    pub seqid: u32,
    /// `READ`, `WRITE` or `BOTH`, and perhaps a `WANT_` constant.
    pub access: u32,
    /// What others may not do: 0, `READ`, `WRITE` or `BOTH`.
    pub deny: u32,
    /// Who opens it.
    pub owner: StateOwner<'a>,
    /// How to create it, if at all.
    pub create: Option<CreateHow<'a>>,
    /// Which file, and by what right.
    pub claim: Claim<'a>,
}

impl Open<'_> {
    /// Reading.
    pub const READ: u32 = 1;
    /// Writing.
    pub const WRITE: u32 = 2;
    /// Reading and writing.
    pub const BOTH: u32 = 3;
    /// The bits of `access` that hold one of the next five values, or 0 for no preference.
    pub const WANT_MASK: u32 = 0xff00;
    /// A read delegation is welcome.
    pub const WANT_READ_DELEG: u32 = 0x100;
    /// A write delegation is welcome.
    pub const WANT_WRITE_DELEG: u32 = 0x200;
    /// Either kind of delegation is welcome.
    pub const WANT_ANY_DELEG: u32 = 0x300;
    /// No delegation is wanted.
    pub const WANT_NO_DELEG: u32 = 0x400;
    /// Cancels an earlier request for a delegation.
    pub const WANT_CANCEL: u32 = 0x500;
    /// Asks to be told when the server has the resources for a delegation.
    pub const WANT_SIGNAL: u32 = 0x1_0000;
    /// Asks for the delegation once nobody contends for the file.
    pub const WANT_PUSH: u32 = 0x2_0000;
}

/// How OPEN creates a file (`createhow4`).
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum CreateHow<'a> {
    /// If it exists, only a size of 0 is applied to it.
    Unchecked(Attributes<'a>) = 0,
    /// It must not exist.
    Guarded(Attributes<'a>) = 1,
    /// It must not exist, unless it was created with this verifier.
    Exclusive(Verifier) = 2,
    /// Like `Exclusive`, with initial attributes.
    Exclusive41(Verifier, Attributes<'a>) = 3,
}

/// Which file OPEN means (`open_claim4`). A name is an entry of the current directory.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum Claim<'a> {
    /// The file of this name.
    Null(&'a [u8]) = 0,
    /// The current file, as it was held before the server restarted.
    Previous(DelegationKind) = 1,
    /// The file of this name, which the client has open under this delegation.
    DelegateCurrent(Stateid, &'a [u8]) = 2,
    /// The file of this name, which was delegated before the client restarted.
    DelegatePrevious(&'a [u8]) = 3,
    /// The current file.
    Fh = 4,
    /// The current file, which the client has open under this delegation.
    DelegateCurrentFh(Stateid) = 5,
    /// The current file, which was delegated before the client restarted.
    DelegatePreviousFh = 6,
}

/// A kind of delegation (`open_delegation_type4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub enum DelegationKind {
    /// No delegation.
    None = 0,
    /// Nobody else writes.
    Read = 1,
    /// Nobody else reads or writes.
    Write = 2,
    /// No delegation, with a reason (`OPEN_DELEGATE_NONE_EXT`).
    Refused = 3,
}

/// What OPEN returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct OpenOk<'a> {
    /// The open.
    pub stateid: Stateid,
    /// The directory before and after.
    pub change: ChangeInfo,
    /// A union of this type's constants.
    pub flags: u32,
    /// The attributes that were set, or that hold the verifier.
    pub set: Bitmap,
    /// What is delegated.
    pub delegation: Delegation<'a>,
}

impl OpenOk<'_> {
    /// The open cannot be used before an [`OpenConfirm`]. Only NFSv4.0 has this.
    pub const CONFIRM: u32 = 0x02;
    /// Locks split and merge as in POSIX.
    pub const LOCKTYPE_POSIX: u32 = 0x04;
    /// The file outlives its last name while it is open, even across a restart.
    pub const PRESERVE_UNLINKED: u32 = 0x08;
    /// The server may send CB_NOTIFY_LOCK.
    pub const MAY_NOTIFY_LOCK: u32 = 0x20;
}

/// What OPEN delegates (`open_delegation4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum Delegation<'a> {
    /// Nothing.
    None = 0,
    /// Reading.
    Read {
        /// The delegation.
        stateid: Stateid,
        /// Whether it must be returned at once.
        recall: bool,
        /// Who may open the file without an ACCESS.
        permissions: Ace<'a>,
    } = 1,
    /// Reading and writing.
    Write {
        /// The delegation.
        stateid: Stateid,
        /// Whether it must be returned at once.
        recall: bool,
        /// How much may stay unwritten at close.
        space_limit: SpaceLimit,
        /// Who may open the file without an ACCESS.
        permissions: Ace<'a>,
    } = 2,
    /// Nothing, with the reason, for a client that said what it wants.
    Refused(WhyNoDelegation) = 3,
}

/// The space that a write delegation guarantees (`nfs_space_limit4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum SpaceLimit {
    /// A length of the file in bytes.
    Size(u64) = 1,
    /// A number of changed blocks, and the bytes in each.
    Blocks(u32, u32) = 2,
}

/// Why OPEN delegated nothing (`open_none_delegation4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum WhyNoDelegation {
    /// The client wanted none.
    NotWanted = 0,
    /// Others use the file. True if the server will offer it later.
    Contention(bool) = 1,
    /// The server lacks resources. True if it will say when it has them.
    Resource(bool) = 2,
    /// Not for this type of file.
    FileType = 3,
    /// No write delegation for this type of file.
    WriteFileType = 4,
    /// A read delegation cannot become a write delegation.
    Upgrade = 5,
    /// A write delegation cannot become a read delegation.
    Downgrade = 6,
    /// The client cancelled its request.
    Cancelled = 7,
    /// The file is a directory.
    IsDirectory = 8,
}

/// OPEN_CONFIRM confirms an open owner's first open in NFSv4.0 (RFC 7530 §16.18).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct OpenConfirm {
    /// The open.
    pub stateid: Stateid,
    /// The open owner's sequence number.
    pub seqid: u32,
}

/// OPEN_DOWNGRADE gives up part of an open of the current file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct OpenDowngrade {
    /// The open.
    pub stateid: Stateid,
    /// The open owner's sequence number, which is ignored since 4.1.
    pub seqid: u32,
    /// The access that remains.
    pub access: u32,
    /// The deny mode that remains.
    pub deny: u32,
}

/// CLOSE ends an open of the current file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Close {
    /// The open owner's sequence number, which is ignored since 4.1.
    pub seqid: u32,
    /// The open.
    pub stateid: Stateid,
}

/// DELEGRETURN gives back this delegation of the current file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct DelegReturn(pub Stateid);

/// FREE_STATEID lets the server forget a stateid that holds nothing any more.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct FreeStateid(pub Stateid);

/// TEST_STATEID says of each stateid whether it is valid.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct TestStateid(pub Vec<Stateid>);
