//! What a caller gets back, in either direction.

use bytes::Bytes;
use flitfs_xdr::{self as xdr, Decode, Decoder};

use crate::auth::OpaqueAuth;
use crate::diagnostics::Delivery;
use crate::transport::RawReply;
use crate::{Error, ReplyHeader};

/// The results of a procedure that ran.
#[derive(Debug)]
pub struct Reply {
    /// The reply without its RPC header.
    raw: RawReply,
    was_retransmitted: bool,
}

impl Reply {
    /// A reply whose verifier says nothing.
    pub(crate) fn new(raw: RawReply, was_retransmitted: bool) -> Result<Self, Error> {
        Self::verified(raw, was_retransmitted, |_| true)
    }

    /// A reply that counts only if `verify` accepts its verifier. A denial has none, and so cannot
    /// be verified.
    pub(crate) fn verified(
        mut raw: RawReply,
        was_retransmitted: bool,
        verify: impl FnOnce(&OpaqueAuth<'_>) -> bool,
    ) -> Result<Self, Error> {
        let mut decoder = Decoder::new(&raw.stream);
        let (header, verifier) = ReplyHeader::decode_with_verifier(&mut decoder)?;
        if verifier.is_some_and(|verifier| !verify(&verifier)) {
            return Err(Error::Altered);
        }
        header.status?;
        let results: Bytes = raw.stream.slice_ref(decoder.rest());
        raw.stream = results;
        Ok(Self {
            raw,
            was_retransmitted,
        })
    }

    /// Replaces the results by what `unwrap` finds in them.
    pub(crate) fn unwrapped(
        mut self,
        unwrap: impl FnOnce(Bytes) -> Option<Bytes>,
    ) -> Result<Self, Error> {
        self.raw.stream = unwrap(self.raw.stream).ok_or(Error::Altered)?;
        Ok(self)
    }

    /// Decodes the results.
    pub fn decode<'a, T: Decode<'a>>(&'a self) -> Result<T, xdr::Error> {
        self.decoder().decode()
    }

    /// A decoder at the start of the results.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::with_placed(&self.raw.stream, &self.raw.placed)
    }

    /// How the reply came, if it was over RDMA.
    pub fn delivery(&self) -> Option<Delivery> {
        self.raw.delivery
    }

    /// Whether the call was sent more than once, so that a restarted server may have run it twice.
    pub fn was_retransmitted(&self) -> bool {
        self.was_retransmitted
    }

    /// The same reply, to a call that its caller had also sent through another client.
    pub fn retransmitted(mut self) -> Self {
        self.was_retransmitted = true;
        self
    }
}
