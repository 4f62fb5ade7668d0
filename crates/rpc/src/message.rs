//! The headers of calls and replies (RFC 5531 §9).

use flitfs_xdr::{self as xdr, Decode, Decoder, Encode, Message};

use crate::auth::{AuthStatus, Credential, OpaqueAuth, Verifier};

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

/// All that comes before the arguments of a call with AUTH_NONE or AUTH_SYS.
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
        Ok(RawCallHeader::decode(decoder)?.and_then(|raw| {
            let credential = Credential::parse(&raw.credential);
            Ok(Self {
                xid: raw.xid,
                procedure: raw.procedure,
                credential: credential.ok_or(raw.refusal(AuthStatus::BAD_CREDENTIAL))?,
            })
        }))
    }
}

impl Encode for CallHeader {
    fn encode(&self, message: &mut Message) {
        put_call_start(message, self.xid, self.procedure).put(&self.credential);
    }
}

/// Appends all of a call that comes before its credential.
pub(crate) fn put_call_start(
    message: &mut Message,
    xid: u32,
    procedure: Procedure,
) -> &mut Message {
    message
        .put(&xid)
        .put(&CallType::Call)
        .put(&RPC_VERSION)
        .put(&procedure)
}

/// A call's header, with a credential of any flavor.
pub(crate) struct RawCallHeader<'a> {
    pub(crate) xid: u32,
    pub(crate) procedure: Procedure,
    pub(crate) credential: OpaqueAuth<'a>,
    /// The bytes up to the end of the credential, which a verifier may sign.
    pub(crate) signed: &'a [u8],
    pub(crate) verifier: OpaqueAuth<'a>,
}

impl<'a> RawCallHeader<'a> {
    /// Like [`CallHeader::decode`].
    pub(crate) fn decode(
        decoder: &mut Decoder<'a>,
    ) -> Result<Result<Self, ReplyHeader>, xdr::Error> {
        let start = decoder.rest();
        let xid = decoder.decode()?;
        let CallType::Call = decoder.decode()?;
        let refuse = |refusal| {
            let status = Err(refusal);
            Ok(Err(ReplyHeader { xid, status }))
        };
        if decoder.decode::<u32>()? != RPC_VERSION {
            return refuse(Refusal::RpcMismatch {
                low: RPC_VERSION,
                high: RPC_VERSION,
            });
        }
        let procedure = decoder.decode()?;
        let Ok(credential) = decoder.decode() else {
            return refuse(Refusal::Auth(AuthStatus::BAD_CREDENTIAL));
        };
        let signed = &start[..start.len() - decoder.rest().len()];
        let Ok(verifier) = decoder.decode() else {
            return refuse(Refusal::Auth(AuthStatus::BAD_VERIFIER));
        };
        Ok(Ok(Self {
            xid,
            procedure,
            credential,
            signed,
            verifier,
        }))
    }

    /// The reply that refuses the caller.
    pub(crate) fn refusal(&self, status: AuthStatus) -> ReplyHeader {
        ReplyHeader {
            xid: self.xid,
            status: Err(Refusal::Auth(status)),
        }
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
    /// The longest header that a server sends for AUTH_SYS: six words, and then either a version
    /// range or the shorthand verifier that some servers offer, for which we allow 64 bytes.
    pub(crate) const BYTES_MAX: usize = 6 * 4 + 64;

    /// Appends the header with `verifier`, which a reply that denies its call has no place for.
    pub(crate) fn encode_with(&self, verifier: Verifier<'_>, message: &mut Message) {
        let accepted = |status| ReplyBody::Accepted(verifier, status);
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

    /// Reads a header, and its verifier unless the call was denied.
    pub(crate) fn decode_with_verifier<'a>(
        decoder: &mut Decoder<'a>,
    ) -> Result<(Self, Option<OpaqueAuth<'a>>), xdr::Error> {
        let xid = decoder.decode()?;
        let ReplyType::Reply = decoder.decode()?;
        let mut verifier = None;
        let status = match decoder.decode()? {
            ReplyKind::Accepted => {
                verifier = Some(decoder.decode()?);
                match decoder.decode()? {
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
                }
            }
            ReplyKind::Denied => Err(match decoder.decode()? {
                Denied::RpcMismatch { low, high } => Refusal::RpcMismatch { low, high },
                Denied::Auth(status) => Refusal::Auth(status),
            }),
        };
        Ok((Self { xid, status }, verifier))
    }
}

impl Encode for ReplyHeader {
    fn encode(&self, message: &mut Message) {
        self.encode_with(Verifier::NONE, message);
    }
}

impl Decode<'_> for ReplyHeader {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, xdr::Error> {
        Ok(Self::decode_with_verifier(decoder)?.0)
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

#[derive(Decode)]
enum ReplyKind {
    Accepted = 0,
    Denied = 1,
}

#[derive(Encode)]
#[repr(u32)]
enum ReplyBody<'a> {
    Accepted(Verifier<'a>, Accepted) = 0,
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
