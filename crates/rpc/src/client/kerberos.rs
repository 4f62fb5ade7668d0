//! Keeps a client's Kerberos context, and replaces it when it has expired or the server has lost it.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use flitfs_gss::{self as gss, Initiating};
use flitfs_xdr::{Encode, Message};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::call_auth::{CallAuth, ClientContext};
use super::request::{OutgoingCall, RequestSender};
use crate::reply::Reply;
use crate::rpcsec_gss::{GssProcedure, GssService, InitResults};
use crate::transport::ReplySize;
use crate::{AuthStatus, Error, Procedure, Refusal};

/// How to authenticate with the user's Kerberos ticket.
#[derive(Clone, Debug)]
pub struct KerberosConfig {
    /// The service in the server's principal, such as `nfs`.
    pub service_name: &'static str,
    /// The host in the server's principal.
    pub host: String,
    /// What to protect.
    pub protection: GssService,
}

#[derive(Debug)]
pub(super) struct Kerberos {
    config: KerberosConfig,
    /// Locked while a context is being established, so that calls wait for the same one.
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The context, and the NULL procedure through which it was established.
    current: Option<(Arc<ClientContext>, Procedure)>,
    /// The last failure to get a ticket, and when it ended.
    failure: Option<(gss::Error, Instant)>,
}

impl Kerberos {
    pub(super) fn new(config: KerberosConfig) -> Self {
        let state = Mutex::default();
        Self { config, state }
    }

    /// Makes a call, and again under a new context if the server has no use for the present one.
    pub(super) async fn call(
        &self,
        sender: &RequestSender,
        xid: u32,
        procedure: Procedure,
        arguments: Message,
        reply_size: ReplySize,
    ) -> Result<Reply, Error> {
        let reply_size = reply_size.under_gss(self.config.protection);
        let mut refused = None;
        let mut refusals = 0;
        let mut was_retransmitted = false;
        loop {
            let context = self.context(sender, procedure, refused.as_ref()).await?;
            let call = OutgoingCall {
                xid,
                procedure,
                auth: CallAuth::Gss(context.clone(), GssProcedure::Data),
                arguments: arguments.clone(),
                reply_size: reply_size.clone(),
            };
            let connections = sender.connection_count();
            match sender.call(call).await {
                Err(Error::Refused(Refusal::Auth(
                    status @ (AuthStatus::GSS_CREDENTIAL_PROBLEM | AuthStatus::GSS_CONTEXT_PROBLEM),
                ))) if refusals < REFUSALS_MAX => debug!("establishing another context: {status}"),
                Ok(reply) if was_retransmitted => return Ok(reply.retransmitted()),
                outcome => return outcome,
            }
            // A server that has restarted may have run the call before it did.
            if sender.connection_count() == connections {
                refusals += 1;
            } else {
                was_retransmitted = true;
            }
            refused = Some(context);
        }
    }

    /// Tells the server that it may forget the context, if that can be done at once.
    pub(super) async fn destroy(&self, sender: &RequestSender) {
        let current = self
            .state
            .try_lock()
            .ok()
            .and_then(|mut it| it.current.take());
        if let Some((context, null)) = current {
            let auth = CallAuth::Gss(context, GssProcedure::Destroy);
            _ = timeout(
                DESTROY_TIMEOUT,
                control_call(sender, null, auth, Message::new()),
            )
            .await;
        }
    }

    /// A context that is neither used up nor the one that the server has `refused`.
    async fn context(
        &self,
        sender: &RequestSender,
        procedure: Procedure,
        refused: Option<&Arc<ClientContext>>,
    ) -> Result<Arc<ClientContext>, Error> {
        let asked = Instant::now();
        let mut state = self.state.lock().await;
        if let Some((context, _)) = &state.current
            && !context.is_used_up()
            && !refused.is_some_and(|refused| Arc::ptr_eq(refused, context))
        {
            return Ok(context.clone());
        }
        // Each call that has waited for a slow failure would otherwise go through it in turn.
        if let Some((error, ended)) = &state.failure
            && *ended > asked
        {
            return Err(error.clone().into());
        }
        let null = Procedure {
            number: 0,
            ..procedure
        };
        let established = self.establish(sender, null).await;
        if let Err(Error::Kerberos(error)) = &established {
            state.failure = Some((error.clone(), Instant::now()));
        }
        let context = Arc::new(established?);
        state.current = Some((context.clone(), null));
        Ok(context)
    }

    async fn establish(
        &self,
        sender: &RequestSender,
        null: Procedure,
    ) -> Result<ClientContext, Error> {
        loop {
            let (initiating, token) = self.initiate(sender).await?;
            let auth = CallAuth::GssInit(self.config.protection);
            let reply = match control_call(sender, null, auth, token[..].to_message()).await {
                Err(Error::Refused(Refusal::Auth(_))) => return Err(Error::KerberosDeclined),
                reply => reply?,
            };
            let mut decoder = reply.decoder();
            let mic: &[u8] = decoder.decode()?;
            let results: InitResults = decoder.decode()?;
            match (results.major_status, results.minor_status) {
                (0, _) => {}
                // The token has grown old while the server was away, or counts as a replay.
                _ if reply.was_retransmitted() => continue,
                (major, minor) => {
                    return Err(Error::TicketRejected(gss::Error::from_status(major, minor)));
                }
            }
            let context = initiating.finish(results.token)?;
            let window = results.window.to_be_bytes();
            context
                .verify_mic(&window, mic)
                .map_err(|_| Error::Altered)?;
            if results.handle.len() > HANDLE_BYTES_MAX {
                let (bytes, max) = (results.handle.len(), HANDLE_BYTES_MAX);
                return Err(Error::TooLong { bytes, max });
            }
            return Ok(ClientContext::new(
                context,
                results.handle,
                self.config.protection,
            ));
        }
    }

    /// Gets a ticket, on a thread that nobody waits for if the call is dropped. A hard client waits
    /// for the KDC as it does for the server.
    async fn initiate(&self, sender: &RequestSender) -> Result<(Initiating, gss::Token), Error> {
        let mut has_warned = false;
        loop {
            let KerberosConfig {
                service_name, host, ..
            } = self.config.clone();
            let (answer, answered) = oneshot::channel();
            thread::Builder::new()
                .name("flitfs-gss".into())
                .spawn(move || answer.send(Initiating::new(service_name, &host)).is_ok())?;
            match answered.await.map_err(io::Error::other)? {
                Err(error)
                    if error.kind() == gss::ErrorKind::KdcUnreachable && sender.is_hard() =>
                {
                    if !std::mem::replace(&mut has_warned, true) {
                        warn!("{error}; still trying");
                    }
                    sleep(KDC_PAUSE).await;
                }
                initiated => return Ok(initiated?),
            }
        }
    }
}

/// Makes a call that establishes or destroys a context.
async fn control_call(
    sender: &RequestSender,
    null: Procedure,
    auth: CallAuth,
    arguments: Message,
) -> Result<Reply, Error> {
    let call = OutgoingCall {
        xid: sender.new_xid(),
        procedure: null,
        auth,
        arguments,
        reply_size: ReplySize::new(INIT_RESULTS_BYTES_MAX),
    };
    sender.call(call).await
}

/// How many fresh contexts a server may refuse for one call.
const REFUSALS_MAX: u32 = 2;
/// Enough for a handle and Kerberos's answer, and little enough to come inline over RDMA.
const INIT_RESULTS_BYTES_MAX: usize = 800;
/// What a credential has room for.
const HANDLE_BYTES_MAX: usize = 380;
const DESTROY_TIMEOUT: Duration = Duration::from_secs(1);
const KDC_PAUSE: Duration = Duration::from_secs(2);
