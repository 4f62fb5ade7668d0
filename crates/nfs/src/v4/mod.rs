//! NFS versions 4.0 (RFC 7530), 4.1 (RFC 8881) and 4.2 (RFC 7862), with extended attributes (RFC
//! 8276).
//!
//! A COMPOUND is never one value. A call is a [`Compound`] header, then an [`Opcode`] and its
//! arguments for each operation. A reply is a [`CompoundResults`] header, then an [`OpResult`] for
//! each operation that ran, followed by its [`Operation::Ok`] if it succeeded. Both ends take
//! these from the stream one at a time.
//!
//! Of all items, only WRITE and READ data and the two symlink targets are
//! [`Bulk`](flitfs_xdr::Bulk) (RFC 8267 §6.1).

mod acl;
mod attributes;
mod bitmap;
pub mod callback;
mod client_id;
mod directory;
mod file;
mod filehandle;
mod lock;
mod opcode;
mod open;
mod session;
mod status;
mod values;
mod xattr;

pub use acl::Ace;
pub use attributes::*;
pub use bitmap::Bitmap;
pub use client_id::*;
pub use directory::*;
pub use file::*;
pub use filehandle::*;
use flitfs_xdr::{Decode, Decoder, Encode, Error, Message};
pub use lock::*;
pub use opcode::Opcode;
pub use open::*;
pub use session::*;
pub use status::Status;
pub use values::*;
pub use xattr::*;

pub use crate::v3::{Device, PROGRAM, Stability, Verifier};

/// A file handle (`nfs_fh4`).
pub type Handle = crate::Handle<128>;

/// The program's version.
pub const VERSION: u32 = 4;
/// The procedure that does nothing, in the callback program too.
pub const NULL: u32 = 0;
/// The procedure that carries operations, in the callback program too.
pub const COMPOUND: u32 = 1;
/// The longest name of a client or an owner (`NFS4_OPAQUE_LIMIT`). Decoding does not check it.
pub const OPAQUE_BYTES_MAX: usize = 1024;

/// The arguments of an operation.
pub trait Operation: Encode {
    /// The operation's number, which precedes the arguments on the wire.
    const OPCODE: Opcode;
    /// What the operation returns on success, borrowing from a reply that lives for `'r`.
    ///
    /// A failure returns nothing, except where the operation says so.
    type Ok<'r>: Decode<'r> + Encode;
}

/// The start of a COMPOUND call.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Compound<'a> {
    /// Anything; the reply repeats it.
    pub tag: &'a [u8],
    /// 0 for NFSv4.0, 1 for NFSv4.1, and 2 for NFSv4.2.
    pub minor_version: u32,
    /// How many operations follow.
    pub count: u32,
}

/// The start of the reply to a COMPOUND or a CB_COMPOUND.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct CompoundResults<'a> {
    /// The status of the last operation that ran.
    pub status: NfsStat,
    /// The call's tag.
    pub tag: &'a [u8],
    /// How many results follow.
    pub count: u32,
}

/// The start of one operation's results.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct OpResult {
    /// The operation.
    pub opcode: Opcode,
    /// The operation's status.
    pub status: NfsStat,
}

/// Success or a failure (`nfsstat4`).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct NfsStat(pub Result<(), Status>);

impl NfsStat {
    /// The value on the wire.
    pub fn code(self) -> u32 {
        self.0.err().map_or(0, Status::code)
    }
}

impl Encode for NfsStat {
    fn encode(&self, message: &mut Message) {
        message.put(&self.code());
    }
}

impl Decode<'_> for NfsStat {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Error> {
        Ok(Self(Status::new(decoder.decode()?).map_or(Ok(()), Err)))
    }
}

/// Implements [`Operation`] from lines of `OPCODE: Arguments => Ok`.
macro_rules! operations {
    ($($opcode:ident: $arguments:ty => $ok:ty;)*) => {$(
        impl $crate::v4::Operation for $arguments {
            const OPCODE: $crate::v4::Opcode = $crate::v4::Opcode::$opcode;
            type Ok<'r> = $ok;
        }
    )*};
}

use operations;
