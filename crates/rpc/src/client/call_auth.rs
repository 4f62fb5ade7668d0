//! Builds a call's header for each transmission, and checks the reply against it.
//!
//! Under Kerberos a retransmission keeps its XID but needs a new sequence number, or the server
//! would take it for a replay (RFC 2203 §5.3.3.1).

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytes::Bytes;
use flitfs_gss::Context;
use flitfs_xdr::{Encode, Message};

use crate::auth::Verifier;
use crate::message::put_call_start;
use crate::reply::Reply;
use crate::rpcsec_gss::{self, GssCredential, GssProcedure, GssService, SEQUENCE_END, Version};
use crate::transport::RawReply;
use crate::{Credential, Error, MESSAGE_BYTES_MAX, Procedure};

/// How a call is authenticated.
pub(super) enum CallAuth {
    Plain(Credential),
    /// The call asks for a Kerberos context.
    GssInit(GssService),
    /// The call uses or destroys a context.
    Gss(Arc<ClientContext>, GssProcedure),
}

/// A Kerberos context that the server has accepted.
#[derive(Debug)]
pub(super) struct ClientContext {
    context: Context,
    handle: Box<[u8]>,
    service: GssService,
    next_sequence: AtomicU32,
}

impl ClientContext {
    pub(super) fn new(context: Context, handle: &[u8], service: GssService) -> Self {
        Self {
            context,
            handle: handle.into(),
            service,
            next_sequence: AtomicU32::new(1),
        }
    }

    /// Whether new calls need another context. Those under way have numbers left for being repeated.
    pub(super) fn is_used_up(&self) -> bool {
        self.context.has_expired() || self.next_sequence.load(Relaxed) > SEQUENCE_END / 2
    }
}

impl CallAuth {
    /// The whole call for one transmission, and its sequence number.
    pub(super) fn seal(
        &self,
        xid: u32,
        procedure: Procedure,
        arguments: &Message,
    ) -> Result<(Message, u32), Error> {
        let mut call = Message::new();
        put_call_start(&mut call, xid, procedure);
        let mut sequence = 0;
        match self {
            Self::Plain(credential) => _ = call.put(credential).put(arguments),
            &Self::GssInit(service) => {
                let credential = GssCredential {
                    version: Version::One,
                    procedure: GssProcedure::Init,
                    sequence,
                    service,
                    handle: &[],
                };
                credential.put(&mut call);
                call.put(&Verifier::NONE).put(arguments);
            }
            Self::Gss(client, procedure) => {
                sequence = client.next_sequence.fetch_add(1, Relaxed);
                let credential = GssCredential {
                    version: Version::One,
                    procedure: *procedure,
                    sequence,
                    service: client.service,
                    handle: &client.handle,
                };
                credential.put(&mut call);
                let mic = client.context.mic(call.reduced())?;
                call.put(&rpcsec_gss::verifier(&mic));
                client
                    .service
                    .wrap(&client.context, sequence, arguments, &mut call)?;
            }
        }
        if call.len() > MESSAGE_BYTES_MAX {
            return Err(Error::TooLong {
                bytes: call.len(),
                max: MESSAGE_BYTES_MAX,
            });
        }
        Ok((call, sequence))
    }

    /// Checks the reply to the transmission that had this `sequence` number.
    pub(super) fn open(
        &self,
        raw: RawReply,
        sequence: u32,
        was_retransmitted: bool,
    ) -> Result<Reply, Error> {
        match self {
            Self::Plain(_) | Self::Gss(_, GssProcedure::Destroy) => {
                Reply::new(raw, was_retransmitted)
            }
            // The verifier can be checked only with the context that the results complete. So it is
            // put before them, for the caller.
            Self::GssInit(_) => {
                let mut mic = Message::new();
                let reply = Reply::verified(raw, was_retransmitted, |verifier| {
                    mic = verifier.body.rest().to_message();
                    true
                });
                reply?.unwrapped(|results| Some(Bytes::from([mic.reduced(), &results].concat())))
            }
            Self::Gss(client, _) => {
                let ClientContext {
                    context, service, ..
                } = &**client;
                let reply = Reply::verified(raw, was_retransmitted, |verifier| {
                    rpcsec_gss::verifies(context, &sequence.to_be_bytes(), verifier)
                });
                reply?.unwrapped(|results| service.unwrap(context, sequence, results))
            }
        }
    }
}
