//! Client IDs and sessions (RFC 8881 §2.4, §2.10).
//!
//! An XDR array of at most one item is encoded like an `Option`, and so is an `Option` here.

use flitfs_xdr::{Decode, Encode};

use super::{Bitmap, Time, Verifier};

super::operations! {
    BACKCHANNEL_CTL: BackchannelCtl<'_> => ();
    BIND_CONN_TO_SESSION: BindConnToSession => BindConnToSession;
    CREATE_SESSION: CreateSession<'_> => CreateSessionOk;
    DESTROY_CLIENTID: DestroyClientId => ();
    DESTROY_SESSION: DestroySession => ();
    EXCHANGE_ID: ExchangeId<'_> => ExchangeIdOk<'r>;
    RECLAIM_COMPLETE: ReclaimComplete => ();
    SEQUENCE: Sequence => SequenceOk;
}

/// The server's name for one run of a client (`clientid4`).
pub type ClientId = u64;
/// The server's name for a session (`sessionid4`).
pub type SessionId = [u8; 16];

/// EXCHANGE_ID introduces client and server to each other.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ExchangeId<'a> {
    /// Differs for each run of the client.
    pub verifier: Verifier,
    /// The client's name for itself, the same in each run.
    pub owner: &'a [u8],
    /// A union of this type's constants.
    pub flags: u32,
    /// Who may touch the client's state.
    pub protection: Protection<'a>,
    /// The client's software.
    pub implementation: Option<Implementation<'a>>,
}

impl ExchangeId<'_> {
    /// Follows referrals.
    pub const SUPP_MOVED_REFER: u32 = 0x1;
    /// Follows migration.
    pub const SUPP_MOVED_MIGR: u32 = 0x2;
    /// Can fence (4.2).
    pub const SUPP_FENCE_OPS: u32 = 0x4;
    /// Stateids belong to the principal that made them.
    pub const BIND_PRINC_STATEID: u32 = 0x100;
    /// An ordinary server.
    pub const USE_NON_PNFS: u32 = 0x1_0000;
    /// A pNFS metadata server.
    pub const USE_PNFS_MDS: u32 = 0x2_0000;
    /// A pNFS data server.
    pub const USE_PNFS_DS: u32 = 0x4_0000;
    /// In a call only: update the confirmed record.
    pub const UPD_CONFIRMED_REC_A: u32 = 0x4000_0000;
    /// In a reply only: the record is confirmed.
    pub const CONFIRMED_R: u32 = 0x8000_0000;
}

/// How a client wants its state protected (`state_protect4_a`).
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum Protection<'a> {
    /// No protection.
    None = 0,
    /// By the machine's RPCSEC_GSS credential.
    MachineCredential(ProtectedOperations) = 1,
    /// By a secret state verifier.
    Ssv {
        /// What it protects.
        operations: ProtectedOperations,
        /// The hash algorithms on offer.
        hashes: Vec<&'a [u8]>,
        /// The ciphers on offer.
        ciphers: Vec<&'a [u8]>,
        /// How many versions of the secret to keep.
        window: u32,
        /// How many GSS handles to make.
        handles: u32,
    } = 2,
}

/// The operations that state protection applies to (`state_protect_ops4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ProtectedOperations {
    /// The operations that need the credential.
    pub must_enforce: Bitmap,
    /// The operations that may use the credential.
    pub must_allow: Bitmap,
}

/// The protection that a server grants (`state_protect4_r`). SP4_SSV is never granted.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum GrantedProtection {
    /// No protection.
    None = 0,
    /// By the machine's RPCSEC_GSS credential.
    MachineCredential(ProtectedOperations) = 1,
}

/// A peer's software (`nfs_impl_id4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Implementation<'a> {
    /// Its maker's DNS domain.
    pub domain: &'a [u8],
    /// Its name and version.
    pub name: &'a [u8],
    /// When it was built.
    pub date: Time,
}

/// What EXCHANGE_ID returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ExchangeIdOk<'a> {
    /// The client's ID.
    pub client: ClientId,
    /// The sequence number that the client's next CREATE_SESSION must carry.
    pub sequence: u32,
    /// A union of [`ExchangeId`]'s constants.
    pub flags: u32,
    /// Who may touch the client's state.
    pub protection: GrantedProtection,
    /// The server owner's minor ID, which is equal at addresses that can share a session.
    pub owner_minor: u64,
    /// The server owner's major ID, which is equal at addresses that can share a client ID.
    pub owner_major: &'a [u8],
    /// The server scope, which is equal on servers whose handles and state mean the same.
    pub scope: &'a [u8],
    /// The server's software.
    pub implementation: Option<Implementation<'a>>,
}

/// CREATE_SESSION confirms a client ID and makes a session.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct CreateSession<'a> {
    /// The client.
    pub client: ClientId,
    /// Tells a retry from a new request.
    pub sequence: u32,
    /// A union of this type's constants.
    pub flags: u32,
    /// The limits wanted for calls.
    pub fore: Channel,
    /// The limits for callbacks.
    pub back: Channel,
    /// How to call back.
    pub callbacks: BackchannelCtl<'a>,
}

impl CreateSession<'_> {
    /// The reply cache survives a restart.
    pub const PERSIST: u32 = 0x1;
    /// This connection carries callbacks too.
    pub const CONN_BACK_CHAN: u32 = 0x2;
    /// This connection steps up from streaming to RDMA.
    pub const CONN_RDMA: u32 = 0x4;
}

/// The limits of one direction of a session (`channel_attrs4`). Lengths include RPC headers.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub struct Channel {
    /// Padding that aligns WRITE data.
    pub header_pad_bytes: u32,
    /// The longest call.
    pub request_bytes_max: u32,
    /// The longest reply.
    pub response_bytes_max: u32,
    /// The longest reply that a slot keeps.
    pub cached_bytes_max: u32,
    /// The most operations in a call.
    pub operations_max: u32,
    /// The number of slots.
    pub slots: u32,
    /// The inbound RDMA Read depth after stepping up.
    pub rdma_ird: Option<u32>,
}

/// What CREATE_SESSION returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct CreateSessionOk {
    /// The session.
    pub session: SessionId,
    /// As in the call.
    pub sequence: u32,
    /// The flags that were granted.
    pub flags: u32,
    /// The limits for calls.
    pub fore: Channel,
    /// The limits for callbacks.
    pub back: Channel,
}

/// BACKCHANNEL_CTL says how to call the client back.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct BackchannelCtl<'a> {
    /// The RPC program.
    pub program: u32,
    /// The credentials that the client accepts.
    pub security: Vec<CallbackSecurity<'a>>,
}

/// A credential for callbacks (`callback_sec_parms4`).
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum CallbackSecurity<'a> {
    /// AUTH_NONE.
    None = 0,
    /// AUTH_SYS.
    Sys {
        /// Any number.
        stamp: u32,
        /// A host name.
        machine: &'a [u8],
        /// The user.
        uid: u32,
        /// The primary group.
        gid: u32,
        /// Supplementary groups.
        groups: Vec<u32>,
    } = 1,
    /// RPCSEC_GSS.
    Gss {
        /// Authentication, integrity or privacy.
        service: u32,
        /// The server's handle of the context.
        from_server: &'a [u8],
        /// The client's handle of the context.
        from_client: &'a [u8],
    } = 6,
}

/// BIND_CONN_TO_SESSION says what this connection carries, and returns what was granted.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct BindConnToSession {
    /// The session.
    pub session: SessionId,
    /// Which of its channels.
    pub direction: Direction,
    /// Whether the connection steps up from streaming to RDMA.
    pub rdma_mode: bool,
}

/// The channels of a connection (`channel_dir_from_client4`, `channel_dir_from_server4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub enum Direction {
    /// Calls.
    Fore = 1,
    /// Callbacks.
    Back = 2,
    /// Both. In a call: both if possible, else calls.
    Both = 3,
    /// In a call only: both if possible, else callbacks.
    BackOrBoth = 7,
}

/// SEQUENCE starts a COMPOUND, takes a slot for it and renews the lease.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Sequence {
    /// The session.
    pub session: SessionId,
    /// One more than the slot's last, or the same for a retry.
    pub sequence: u32,
    /// The slot.
    pub slot: u32,
    /// The highest slot in use.
    pub highest_slot: u32,
    /// Whether a retry must get the whole reply.
    pub cache_this: bool,
}

/// What SEQUENCE returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SequenceOk {
    /// As in the call.
    pub session: SessionId,
    /// As in the call.
    pub sequence: u32,
    /// As in the call.
    pub slot: u32,
    /// The highest slot that the server accepts.
    pub highest_slot: u32,
    /// The highest slot that the server would like the client to use.
    pub target_highest_slot: u32,
    /// A union of this type's constants.
    pub flags: u32,
}

impl SequenceOk {
    /// No session of the client has a backchannel.
    pub const CB_PATH_DOWN: u32 = 0x1;
    /// The lease expired, and all state is gone.
    pub const EXPIRED_ALL_STATE_REVOKED: u32 = 0x8;
    /// The lease expired, and some state is gone.
    pub const EXPIRED_SOME_STATE_REVOKED: u32 = 0x10;
    /// An administrator revoked state.
    pub const ADMIN_STATE_REVOKED: u32 = 0x20;
    /// A delegation was not returned in time.
    pub const RECALLABLE_STATE_REVOKED: u32 = 0x40;
    /// The session survived a restart, and its state must be reclaimed.
    pub const RESTART_RECLAIM_NEEDED: u32 = 0x100;
    /// This session has no backchannel.
    pub const CB_PATH_DOWN_SESSION: u32 = 0x200;
    /// The backchannel's slots are out of step.
    pub const BACKCHANNEL_FAULT: u32 = 0x400;
}

/// RECLAIM_COMPLETE says that the client has nothing more to reclaim.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReclaimComplete {
    /// Whether this applies only to the current file's file system.
    pub one_fs: bool,
}

/// DESTROY_SESSION ends this session.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct DestroySession(pub SessionId);

/// DESTROY_CLIENTID ends this client, which must have no sessions or state.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct DestroyClientId(pub ClientId);
