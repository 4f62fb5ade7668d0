//! The headers of calls and replies (RFC 5531 §9).

use flitfs_xdr::{self as xdr, Decode, Decoder, Encode, Message};

use crate::auth::{AuthStatus, Credential, Verifier};

/// What is called.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, Hash, PartialEq)]
pub struct Procedure {
    /// The program, such as 100003 for NFS.
    pub program: u32,
    /// The program's version.
    pub version: u32,
    /// The procedure within that version.
    pub number: u32,
}

/// All of a call that comes before its arguments.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct CallHeader {
    /// Pairs the call with its reply, and marks a retransmission.
    pub xid: u32,
    /// What is called.
    pub procedure: Procedure,
    /// Who claims to call.
    pub credential: Credential,
}

impl CallHeader {
    /// Reads a call's header, or works out the reply that refuses it.
    ///
    /// The outer error means that the message is not a call, and so cannot be answered.
    pub fn decode(decoder: &mut Decoder<'_>) -> Result<Result<Self, ReplyHeader>, xdr::Error> {
        let xid = decoder.decode()?;
        let CallType::Call = decoder.decode()?;
        let header = if decoder.decode::<u32>()? == RPC_VERSION {
            let procedure = decoder.decode()?;
            Credential::decode(decoder)
                .map(|credential| Self {
                    xid,
                    procedure,
                    credential,
                })
                .map_err(Refusal::Auth)
        } else {
            Err(Refusal::RpcMismatch {
                low: RPC_VERSION,
                high: RPC_VERSION,
            })
        };
        Ok(header.map_err(|refusal| ReplyHeader {
            xid,
            status: Err(refusal),
        }))
    }

    /// Reads a call's header for its procedure alone, without validating the rest.
    pub(crate) fn skip(decoder: &mut Decoder<'_>) -> Result<Procedure, xdr::Error> {
        let _xid_type_and_rpc_version = decoder.fixed(3 * 4)?;
        let procedure = decoder.decode()?;
        // A credential has the same outer form as the verifier after it.
        decoder.decode::<Verifier>()?;
        decoder.decode::<Verifier>()?;
        Ok(procedure)
    }
}

impl Encode for CallHeader {
    fn encode(&self, message: &mut Message) {
        message
            .put(&self.xid)
            .put(&CallType::Call)
            .put(&RPC_VERSION);
        message.put(&self.procedure).put(&self.credential);
    }
}

/// All of a reply that comes before its results.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ReplyHeader {
    /// The XID of the call.
    pub xid: u32,
    /// Whether the procedure ran. Results follow only if it did.
    pub status: Result<(), Refusal>,
}

impl ReplyHeader {
    /// The longest header that a server sends for our credentials: six words, and then either a
    /// version range or the shorthand verifier that some servers offer, for which we allow 64
    /// bytes.
    pub(crate) const BYTES_MAX: usize = 6 * 4 + 64;
}

impl Encode for ReplyHeader {
    fn encode(&self, message: &mut Message) {
        let accepted = |status| ReplyBody::Accepted(Verifier, status);
        let body = match self.status {
            Ok(()) => accepted(Accepted::Success),
            Err(Refusal::ProgramUnavailable) => accepted(Accepted::ProgramUnavailable),
            Err(Refusal::ProgramMismatch { .. }) => accepted(Accepted::ProgramMismatch),
            Err(Refusal::ProcedureUnavailable) => accepted(Accepted::ProcedureUnavailable),
            Err(Refusal::GarbageArguments) => accepted(Accepted::GarbageArguments),
            Err(Refusal::SystemError | Refusal::Dropped) => accepted(Accepted::SystemError),
            Err(Refusal::RpcMismatch { low, high }) => {
                ReplyBody::Denied(Denied::RpcMismatch { low, high })
            }
            Err(Refusal::Auth(status)) => ReplyBody::Denied(Denied::Auth(status)),
        };
        message.put(&self.xid).put(&ReplyType::Reply).put(&body);
        if let Err(Refusal::ProgramMismatch { low, high }) = self.status {
            message.put(&low).put(&high);
        }
    }
}

impl Decode<'_> for ReplyHeader {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, xdr::Error> {
        let xid = decoder.decode()?;
        let ReplyType::Reply = decoder.decode()?;
        let status = match decoder.decode()? {
            ReplyBody::Accepted(_, accepted) => match accepted {
                Accepted::Success => Ok(()),
                Accepted::ProgramUnavailable => Err(Refusal::ProgramUnavailable),
                // rclone's NFS server sends this code, with no versions, for a procedure that it
                // lacks.
                Accepted::ProgramMismatch if decoder.rest().is_empty() => {
                    Err(Refusal::ProcedureUnavailable)
                }
                Accepted::ProgramMismatch => Err(Refusal::ProgramMismatch {
                    low: decoder.decode()?,
                    high: decoder.decode()?,
                }),
                Accepted::ProcedureUnavailable => Err(Refusal::ProcedureUnavailable),
                Accepted::GarbageArguments => Err(Refusal::GarbageArguments),
                Accepted::SystemError => Err(Refusal::SystemError),
            },
            ReplyBody::Denied(Denied::RpcMismatch { low, high }) => {
                Err(Refusal::RpcMismatch { low, high })
            }
            ReplyBody::Denied(Denied::Auth(status)) => Err(Refusal::Auth(status)),
        };
        Ok(Self { xid, status })
    }
}

/// Why a server did not run a procedure.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// RPC_MISMATCH.
    #[error("the server speaks only RPC versions {low} to {high}")]
    RpcMismatch {
        /// The lowest RPC version that the server speaks.
        low: u32,
        /// The highest version.
        high: u32,
    },
    /// AUTH_ERROR.
    #[error("the server refused the caller ({0})")]
    Auth(AuthStatus),
    /// PROG_UNAVAIL.
    #[error("the server does not offer that RPC program on this port")]
    ProgramUnavailable,
    /// PROG_MISMATCH.
    #[error("the server offers only versions {low} to {high}")]
    ProgramMismatch {
        /// The lowest version of the program that the server offers.
        low: u32,
        /// The highest version.
        high: u32,
    },
    /// PROC_UNAVAIL.
    #[error("the server does not offer that procedure")]
    ProcedureUnavailable,
    /// GARBAGE_ARGS.
    #[error("the server could not decode the arguments")]
    GarbageArguments,
    /// SYSTEM_ERR.
    #[error("the server had an internal error")]
    SystemError,
    /// The service wants no reply to be sent, as for a duplicate of a running call. Over RDMA a
    /// call holds a credit until it is answered, so SYSTEM_ERR is sent there.
    #[error("the server dropped the call")]
    Dropped,
}

impl From<xdr::Error> for Refusal {
    fn from(_: xdr::Error) -> Self {
        Self::GarbageArguments
    }
}

/// The XID of `message` if it is a reply; `None` if it is a call, or too short to tell.
pub(crate) fn reply_xid(message: &bytes::Bytes) -> Option<u32> {
    let mut decoder = Decoder::new(message);
    let xid = decoder.decode().ok()?;
    decoder.decode::<ReplyType>().ok().map(|_| xid)
}

/// The XID of `message` if it is a call.
pub(crate) fn call_xid(message: &bytes::Bytes) -> Option<u32> {
    let mut decoder = Decoder::new(message);
    let xid = decoder.decode().ok()?;
    decoder.decode::<CallType>().ok().map(|_| xid)
}

#[derive(Decode, Encode)]
enum CallType {
    Call = 0,
}

#[derive(Decode, Encode)]
enum ReplyType {
    Reply = 1,
}

#[derive(Decode, Encode)]
#[repr(u32)]
enum ReplyBody {
    Accepted(Verifier, Accepted) = 0,
    Denied(Denied) = 1,
}

#[derive(Decode, Encode)]
#[repr(u32)]
enum Accepted {
    Success = 0,
    ProgramUnavailable = 1,
    /// The lowest and the highest version follow.
    ProgramMismatch = 2,
    ProcedureUnavailable = 3,
    GarbageArguments = 4,
    SystemError = 5,
}

#[derive(Decode, Encode)]
#[repr(u32)]
enum Denied {
    RpcMismatch { low: u32, high: u32 } = 0,
    Auth(AuthStatus) = 1,
}

const RPC_VERSION: u32 = 2;
