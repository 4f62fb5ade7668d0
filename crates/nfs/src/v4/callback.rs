//! The callback program (RFC 8881 §19, §20), whose number the client chooses.
//!
//! It has the shape of the forward program. A call is a [`Compound`] header and operations, and
//! a reply is a [`CompoundResults`](super::CompoundResults) header and, for each operation, its
//! number, a [`NfsStat`](super::NfsStat) and any results.

use flitfs_xdr::{Decode, Encode};

use super::{Bitmap, Handle, SessionId, StateOwner, Stateid};

/// The program number that Linux chooses, and that packet analysers know.
pub const PROGRAM: u32 = 0x4000_0000;
/// The program's version. RFC 8881 §18.36.3 says 4, which erratum 2291 corrects.
pub const VERSION: u32 = 1;
/// The number in the results of an operation that does not exist.
pub const ILLEGAL: u32 = 10044;

/// Whether this minor version defines a callback operation of this number.
pub fn is_defined(opcode: u32, minor_version: u32) -> bool {
    // From CB_GETATTR to CB_NOTIFY_DEVICEID or CB_OFFLOAD.
    (3..=if minor_version < 2 { 14 } else { 15 }).contains(&opcode)
}

/// The arguments of a callback operation.
pub trait Operation: Encode {
    /// The operation's number, which precedes the arguments on the wire.
    const OPCODE: u32;
    /// What the operation returns on success.
    type Ok: for<'r> Decode<'r> + Encode;
}

macro_rules! operations {
    ($($opcode:literal: $arguments:ty => $ok:ty;)*) => {$(
        impl Operation for $arguments {
            const OPCODE: u32 = $opcode;
            type Ok = $ok;
        }
    )*};
}

operations! {
    4: Recall => ();
    8: RecallAny => ();
    10: RecallSlot => ();
    11: Sequence => SequenceOk;
    13: NotifyLock<'_> => ();
}

/// The start of a CB_COMPOUND call.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Compound<'a> {
    /// Anything; the reply repeats it.
    pub tag: &'a [u8],
    /// The minor version of the COMPOUND that made the session.
    pub minor_version: u32,
    /// Ignored since 4.1.
    pub callback_ident: u32,
    /// How many operations follow.
    pub count: u32,
}

/// CB_SEQUENCE starts a CB_COMPOUND and takes a slot of the backchannel for it.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Sequence {
    /// As in the forward direction.
    pub slot: super::Sequence,
    /// The calls whose replies this callback may have overtaken.
    pub referring: Vec<ReferringCalls>,
}

/// Calls of one session (`referring_call_list4`).
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ReferringCalls {
    /// The session.
    pub session: SessionId,
    /// The calls.
    pub calls: Vec<ReferringCall>,
}

/// A call (`referring_call4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReferringCall {
    /// Its sequence number.
    pub sequence: u32,
    /// Its slot.
    pub slot: u32,
}

/// What CB_SEQUENCE returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SequenceOk {
    /// As in the call.
    pub session: SessionId,
    /// As in the call.
    pub sequence: u32,
    /// As in the call.
    pub slot: u32,
    /// The highest slot that the client accepts.
    pub highest_slot: u32,
    /// The highest slot that the client would like the server to use.
    pub target_highest_slot: u32,
}

/// CB_RECALL asks for a delegation back.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Recall {
    /// The delegation.
    pub stateid: Stateid,
    /// Whether the file is about to be emptied.
    pub truncate: bool,
    /// The file.
    pub file: Handle,
}

/// CB_RECALL_ANY asks for some delegations back, of the client's choice.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct RecallAny {
    /// How many delegations the client may keep.
    pub keep: u32,
    /// The kinds of delegation that are meant.
    pub kinds: Bitmap,
}

/// CB_RECALL_SLOT asks the client to use fewer forward slots.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct RecallSlot {
    /// The highest slot to use.
    pub target_highest_slot: u32,
}

/// CB_NOTIFY_LOCK says that a lock which was denied may now be free.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct NotifyLock<'a> {
    /// The file.
    pub file: Handle,
    /// Who asked for the lock.
    pub owner: StateOwner<'a>,
}
