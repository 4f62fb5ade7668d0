//! The wire format of RPCSEC_GSS version 1 (RFC 2203), which both ends share.
//!
//! A client first establishes a context with a call of the NULL procedure, and gets a handle for it.
//! Each later call has the handle and a sequence number in its credential, and a checksum of its
//! header as its verifier. The reply's verifier is a checksum of that number. What happens to the
//! arguments and the results depends on the [`GssService`].

use bytes::Bytes;
use flitfs_gss::Context;
use flitfs_xdr::{self as xdr, Decode, Decoder, Encode, Message, Unplaced};

use crate::Error;
use crate::auth::{OpaqueAuth, RPCSEC_GSS, Verifier};

/// What Kerberos protects besides a call's header: an `rpc_gss_service_t`.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum GssService {
    /// Nothing (`krb5`).
    None = 1,
    /// Arguments and results are signed (`krb5i`).
    Integrity = 2,
    /// Arguments and results are signed and encrypted (`krb5p`).
    Privacy = 3,
}

impl GssService {
    /// Whether arguments and results are one opaque item. No part of them can then be placed
    /// directly (RFC 8166 §8.2.2.3), or sent straight from a file.
    pub(crate) fn wraps_body(self) -> bool {
        self != Self::None
    }

    /// Appends `body`, which is the arguments or the results of the call with this `sequence` number.
    pub(crate) fn wrap(
        self,
        context: &Context,
        sequence: u32,
        body: &Message,
        message: &mut Message,
    ) -> Result<(), Error> {
        let numbered = || {
            let mut numbered = sequence.to_message();
            numbered.put(body);
            numbered.into_bytes()
        };
        match self {
            Self::None => message.put(body),
            Self::Integrity => {
                let numbered = numbered()?;
                let mic = context.mic(&numbered)?;
                put_opaque(message, numbered).put(&*mic)
            }
            Self::Privacy => put_opaque(message, Bytes::from_owner(context.wrap(&numbered()?)?)),
        };
        Ok(())
    }

    /// Checks what [`Self::wrap`] has made, and returns the body. `None` means that it was altered.
    pub(crate) fn unwrap(self, context: &Context, sequence: u32, wrapped: Bytes) -> Option<Bytes> {
        let mut decoder = Decoder::new(&wrapped);
        let numbered = match self {
            Self::None => return Some(wrapped),
            Self::Integrity => {
                let numbered = decoder.decode().ok()?;
                context.verify_mic(numbered, decoder.decode().ok()?).ok()?;
                wrapped.slice_ref(numbered)
            }
            Self::Privacy => Bytes::from_owner(context.unwrap(decoder.decode().ok()?).ok()?),
        };
        // The number ties the body to its header.
        let body = numbered.strip_prefix(&sequence.to_be_bytes())?;
        Some(numbered.slice_ref(body))
    }
}

/// Appends an `opaque<>`, and copies it only if it is short.
fn put_opaque(message: &mut Message, bytes: Bytes) -> &mut Message {
    if bytes.len() <= COPIED_BYTES_MAX {
        message.put(&*bytes)
    } else {
        message.put(&Unplaced(bytes.into()))
    }
}

/// The body of a credential: an `rpc_gss_cred_t`.
#[derive(Clone, Copy, Encode)]
pub(crate) struct GssCredential<'a> {
    pub(crate) version: Version,
    pub(crate) procedure: GssProcedure,
    pub(crate) sequence: u32,
    pub(crate) service: GssService,
    pub(crate) handle: &'a [u8],
}

impl<'a> GssCredential<'a> {
    pub(crate) fn parse(credential: &OpaqueAuth<'a>) -> Result<Self, xdr::Error> {
        let mut body = credential.body.clone();
        let version = body.decode()?;
        let procedure = body.decode()?;
        let sequence = body.decode()?;
        // The service is undefined in a request for a context (RFC 2203 §5.2.2).
        let service = match (body.decode(), procedure) {
            (Err(_), GssProcedure::Init) => GssService::None,
            (service, _) => service?,
        };
        Ok(Self {
            version,
            procedure,
            sequence,
            service,
            handle: body.decode()?,
        })
    }

    /// Appends the credential, with its flavor and its length.
    pub(crate) fn put(&self, message: &mut Message) {
        let len = 5 * 4 + xdr::padded(self.handle.len()) as u32;
        message.put(&RPCSEC_GSS).put(&len).put(self);
    }
}

#[derive(Clone, Copy, Decode, Encode)]
pub(crate) enum Version {
    One = 1,
}

/// An `rpc_gss_proc_t`.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub(crate) enum GssProcedure {
    Data = 0,
    Init = 1,
    ContinueInit = 2,
    Destroy = 3,
}

/// The results of a request for a context: an `rpc_gss_init_res`.
#[derive(Decode, Encode)]
pub(crate) struct InitResults<'a> {
    pub(crate) handle: &'a [u8],
    pub(crate) major_status: u32,
    pub(crate) minor_status: u32,
    /// How far a call's sequence number may lag behind the highest so far.
    pub(crate) window: u32,
    pub(crate) token: &'a [u8],
}

/// A verifier that holds `mic`.
pub(crate) fn verifier(mic: &[u8]) -> Verifier<'_> {
    Verifier {
        flavor: RPCSEC_GSS,
        body: mic,
    }
}

/// Whether the peer has made `verifier` for `signed`.
pub(crate) fn verifies(context: &Context, signed: &[u8], verifier: &OpaqueAuth<'_>) -> bool {
    verifier.flavor == RPCSEC_GSS && context.verify_mic(signed, verifier.body.rest()).is_ok()
}

/// MAXSEQ. A context's sequence numbers stay below it.
pub(crate) const SEQUENCE_END: u32 = 0x8000_0000;
/// The most that the verifier and the wrapping add to a reply.
pub(crate) const OVERHEAD_BYTES_MAX: usize = 256;
const COPIED_BYTES_MAX: usize = 8 * 1024;
