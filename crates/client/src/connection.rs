//! A connection, whichever version of NFS it carries.

use std::io::ErrorKind;
use std::iter;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use flitfs_nfs::{Request, v3, v4};
use flitfs_rpc::client::{Callbacks, Delivery, Reply, ReplySize};
use flitfs_rpc::rpcrdma::Header;
use flitfs_rpc::{self as rpc, AuthStatus, CallHeader, Procedure, Refusal};
use flitfs_xdr::{Decode, Decoder, Encode, Message};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::connection_set::{ConnectionSet, Member};
use crate::credential::Credential;
use crate::mtu::{self, MtuWatch};
use crate::security::Security;
use crate::task::{RunToCompletion, WAIT_STEPS};
use crate::{Cause, Options};

/// An RPC connection to a server, and the credential of its calls. Clones share the connection.
#[derive(Clone)]
pub struct Connection {
    /// The RPC client, which reconnects by itself.
    pub rpc: rpc::client::Client,
    pub(crate) credential: Credential,
    pub(crate) security: Arc<Security>,
    /// For RDMA in clear text: the TLS connection that makes the sessions, and has the backchannel.
    pub(crate) control: Option<rpc::client::Client>,
    /// How long a server may be silent.
    pub(crate) timeout: Duration,
    /// Whether the last call to end timed out.
    is_silent: Arc<AtomicBool>,
    pub(crate) callbacks: Arc<CallbackDispatcher>,
    pub(crate) mtu_watch: Option<Arc<MtuWatch>>,
    /// This connection and further ones, once calls are spread over them.
    set: Arc<OnceLock<ConnectionSet>>,
    /// How many connections there are to be.
    pub(crate) count: usize,
    /// Bounds the exclusive creates that are under way.
    pub(crate) exclusive_creates: Arc<Semaphore>,
    /// The runtime for work in the background.
    pub(crate) runtime: Handle,
}

impl Connection {
    pub(crate) fn new(
        rpc: rpc::client::Client,
        callbacks: Arc<CallbackDispatcher>,
        credential: Credential,
        security: Arc<Security>,
        options: &Options,
    ) -> Self {
        Self {
            rpc,
            credential,
            security,
            control: None,
            timeout: options.timeout,
            set: Arc::default(),
            count: options.connections,
            is_silent: Arc::default(),
            callbacks,
            mtu_watch: None,
            exclusive_creates: Arc::new(Semaphore::new(EXCLUSIVE_CREATES_MAX)),
            runtime: Handle::current(),
        }
    }

    /// How long to retry a call that makes no progress.
    pub(crate) fn retry_timeout(&self) -> Duration {
        if self.rpc.is_hard() {
            return Duration::MAX;
        }
        self.timeout
    }

    /// How long to retry a call that gets JUKEBOX or DELAY. A server with a stalled disk may either
    /// answer so or hold the call, so this is as long as a slow call may take.
    pub(crate) fn slow_call_timeout(&self) -> Duration {
        if self.rpc.is_hard() {
            return Duration::MAX;
        }
        rpc::client::slow_call_timeout(self.timeout)
    }

    /// Does `work` to its end, even if the future is dropped.
    pub(crate) fn run_to_completion<T>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> RunToCompletion<T> {
        RunToCompletion::new(self.runtime.clone(), work)
    }

    /// Like [`Self::run_to_completion`], but `work` begins only once it has one of the `permits`, so
    /// that dropped calls cannot pile up in an outage.
    pub(crate) async fn run_bounded<T: 'static>(
        &self,
        permits: &Arc<Semaphore>,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let permit = permits.clone().acquire_owned().await;
        let work = async move {
            let _permit = permit;
            work.await
        };
        self.run_to_completion(work).await
    }

    /// Fails if the server has just stayed silent for a whole timeout. Cleaning up after that would
    /// only wait as long again at every step.
    pub(crate) fn check_alive(&self) -> Result<(), Cause> {
        if self.is_silent.load(Ordering::Relaxed) {
            return Err(Cause::Rpc(rpc::Error::TimedOut {
                after: self.timeout,
                cause: None,
            }));
        }
        Ok(())
    }

    /// Calls a procedure of any program, once.
    pub(crate) async fn send<R: Request + Sync>(
        &self,
        arguments: &R,
        size: ReplySize,
    ) -> Result<Reply, rpc::Error> {
        let procedure = Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        };
        self.send_as(&self.credential, procedure, arguments, size)
            .await
    }

    /// Like [`Self::send`], for arguments of any type and with any credential.
    pub(crate) async fn send_as(
        &self,
        credential: &Credential,
        procedure: Procedure,
        arguments: &(impl Encode + Sync),
        size: ReplySize,
    ) -> Result<Reply, rpc::Error> {
        let credential = credential.wire();
        let reply = match self.set.get() {
            Some(set) => {
                let call = set.call(procedure, credential, arguments.to_message(), size);
                call.boxed().await
            }
            None => {
                let watch = self.mtu_watch.as_deref();
                mtu::call(&self.rpc, watch, procedure, credential, arguments, size).await
            }
        };
        let timed_out = matches!(reply, Err(rpc::Error::TimedOut { .. }));
        self.is_silent.store(timed_out, Ordering::Relaxed);
        reply
    }

    /// Spreads the calls of all clones over this connection and `further` ones from now on.
    pub(crate) fn spread_over(&self, further: Vec<Self>, options: &Options) {
        let all = iter::once(self.clone()).chain(further);
        let members = all.map(|it| Member::new(it.rpc, it.mtu_watch));
        _ = self.set.set(ConnectionSet::new(
            members,
            options.calls_max,
            options.timeout,
        ));
    }

    /// The connection that makes the sessions, and has the backchannel.
    pub(crate) fn first(&self) -> &rpc::client::Client {
        self.control.as_ref().unwrap_or(&self.rpc)
    }

    /// A clone whose calls all go over the [first](Self::first) connection.
    pub(crate) fn first_only(&self) -> Self {
        Self {
            rpc: self.first().clone(),
            mtu_watch: self.mtu_watch.clone().filter(|_| self.control.is_none()),
            set: Arc::default(),
            ..self.clone()
        }
    }

    /// The RPC client and the watch of each connection that carries calls.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&rpc::client::Client, Option<&MtuWatch>)> {
        let further = self.set.get().map_or(&[][..], |set| &set.members()[1..]);
        let further = further.iter().map(|it| (&it.rpc, it.mtu_watch.as_deref()));
        iter::once((&self.rpc, self.mtu_watch.as_deref())).chain(further)
    }

    /// Every RPC client, the control connection's included.
    pub(crate) fn clients(&self) -> impl Iterator<Item = &rpc::client::Client> {
        self.all().map(|(rpc, _)| rpc).chain(&self.control)
    }

    /// Fails the calls under way, and disconnects.
    pub(crate) async fn close(&self) {
        let closes: Vec<_> = self.clients().map(|rpc| rpc.close()).collect();
        join_all(closes).await;
    }

    /// Calls NULL. Returns how the reply came over RDMA, unless the server refused the call.
    pub async fn ping(&self) -> Result<Option<Delivery>, Cause> {
        mtu::ping(&self.rpc).await.map_err(Cause::Rpc)
    }

    /// Returns once a NULL call has ended that was sent at least `pause` after any retransmitted
    /// calls. Over RDMA, that never happens behind a packet that the path keeps dropping.
    pub async fn ping_behind_calls(&self, pause: Duration) {
        mtu::ping_behind_calls(&self.rpc, pause).await;
    }

    /// Makes a call that fills the inline threshold and changes nothing. Returns its length, or
    /// `None` if the threshold is too low for that to test the path.
    pub async fn send_long(&self) -> Result<Option<usize>, Cause> {
        let threshold = self
            .rpc
            .negotiated()
            .map(|negotiated| negotiated.call_inline_bytes);
        let Some(len) = threshold.filter(|&len| len > mtu::SAFE_BYTES) else {
            return Ok(None);
        };
        let procedure = Procedure {
            program: v4::PROGRAM,
            version: v4::VERSION,
            number: v4::COMPOUND,
        };
        let header = CallHeader {
            xid: 0,
            procedure,
            credential: self.credential.wire().clone(),
        };
        let write = mtu::stale_write(len - Header::BYTES_MIN - header.to_message().len());
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX);
        match self
            .send_as(&self.credential, procedure, &write, size)
            .await
        {
            Ok(_) | Err(rpc::Error::Refused(_)) => Ok(Some(len)),
            Err(error) => Err(self.error_cause(error)),
        }
    }

    /// Whether this port serves a major version of NFS. The call has our credential, so it is here
    /// that a server says that it wants a key, and that a Kerberos context is established.
    pub async fn serves(&self, version: u32) -> Result<bool, Cause> {
        match self.null(version, self.credential.wire()).await {
            Ok(_) => Ok(true),
            Err(rpc::Error::Refused(Refusal::Auth(AuthStatus::TOO_WEAK))) => Err(self
                .security
                .own_key()
                .map_or(Cause::NeedsKey, Cause::KeyRefused)),
            Err(rpc::Error::Refused(_)) => Ok(false),
            Err(error) => Err(Cause::Rpc(error)),
        }
    }

    /// The credits that the server grants over RDMA, unless it refuses both versions of NFS.
    pub async fn credits(&self) -> Result<Option<u32>, Cause> {
        for version in [v3::VERSION, v4::VERSION] {
            match self.null(version, &rpc::Credential::None).await {
                Ok(reply) => return Ok(reply.delivery().map(|delivery| delivery.credits)),
                Err(rpc::Error::Refused(_)) => {}
                Err(error) => return Err(Cause::Rpc(error)),
            }
        }
        Ok(None)
    }

    /// Calls NULL of a major version of NFS.
    async fn null(&self, version: u32, credential: &rpc::Credential) -> Result<Reply, rpc::Error> {
        let null = Procedure {
            program: v3::PROGRAM,
            version,
            number: v3::Null::NUMBER,
        };
        self.rpc
            .call(null, credential, &(), ReplySize::new(0))
            .await
    }

    /// The cause to report when a call to the NFS program fails with `error`.
    pub(crate) fn error_cause(&self, error: rpc::Error) -> Cause {
        match error {
            rpc::Error::Refused(Refusal::ProgramUnavailable | Refusal::ProgramMismatch { .. }) => {
                Cause::NoVersion
            }
            rpc::Error::Refused(Refusal::ProcedureUnavailable) => ErrorKind::Unsupported.into(),
            rpc::Error::Refused(Refusal::Auth(AuthStatus::TOO_WEAK)) => {
                let key_refusal = self.security.own_key().map(Cause::KeyRefused);
                key_refusal
                    .or(self.port_refusal())
                    .unwrap_or(Cause::Rpc(error))
            }
            rpc::Error::Closed if self.has_mtu_mismatch() => Cause::LongCallUnanswered,
            error => Cause::Rpc(error),
        }
    }

    fn has_mtu_mismatch(&self) -> bool {
        self.all()
            .any(|(_, watch)| watch.is_some_and(MtuWatch::has_found_mismatch))
    }

    /// The cause to report when the first calls on a connection fail. A server that drops or
    /// rejects those does not admit the client.
    pub fn first_call_cause(&self, cause: Cause) -> Cause {
        match cause {
            // In TLS 1.3 a client's handshake is over before the server has checked its certificate.
            Cause::Rpc(ref error) if let rpc::Error::Tls(error) = error.root_cause() => {
                Cause::Rpc(error.clone().into())
            }
            Cause::Rpc(rpc::Error::Dropped(_) | rpc::Error::Refused(Refusal::Auth(_))) => {
                let privileged = self.rpc.has_privileged_port() || self.security.has_fixed_user();
                let key_refusal = self.security.own_key().map(Cause::KeyRefused);
                key_refusal.unwrap_or(Cause::NotAdmitted { privileged })
            }
            cause => cause,
        }
    }

    /// Why a `secure` export would refuse this connection, if it would.
    pub(crate) fn port_refusal(&self) -> Option<Cause> {
        match self.rpc.transport() {
            _ if self.security.has_fixed_user() => None,
            rpc::Transport::Tcp if self.rpc.has_privileged_port() => None,
            rpc::Transport::Tcp | rpc::Transport::Udp => Some(Cause::NeedsPrivilegedPort),
            rpc::Transport::Rdma(_) => Some(Cause::SecureExport),
        }
    }
}

/// Passes the server's callbacks to a handler that is set later. A connection is made before it is
/// known whether NFSv4 will be used on it.
#[derive(Debug, Default)]
pub(crate) struct CallbackDispatcher(OnceLock<Arc<dyn Callbacks>>);

impl CallbackDispatcher {
    /// Has `callbacks` answer from now on. A connection serves one client ID in its life.
    pub(crate) fn set_handler(&self, callbacks: Arc<dyn Callbacks>) {
        let is_first = self.0.set(callbacks).is_ok();
        debug_assert!(is_first);
    }
}

impl Callbacks for CallbackDispatcher {
    fn call(
        &self,
        procedure: Procedure,
        arguments: Decoder<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        let callbacks = self.0.get().ok_or(Refusal::ProgramUnavailable)?;
        callbacks.call(procedure, arguments, results)
    }

    fn connection_lost(&self) {
        if let Some(callbacks) = self.0.get() {
            callbacks.connection_lost();
        }
    }
}

/// The growing pauses between tries of a call that the server asks to have repeated.
#[derive(Default)]
pub(crate) struct Backoff {
    last_pause_began: Option<Instant>,
    waited: Duration,
    pause: Duration,
    pub(crate) pauses: usize,
}

impl Backoff {
    /// Pauses, unless the first pause began `wait_max` ago. Returns whether it did.
    ///
    /// A single try counts for only a part of `wait_max`, however long it took, since this process
    /// may have been suspended during it.
    pub(crate) async fn pause(&mut self, wait_max: Duration) -> bool {
        if let Some(began) = self.last_pause_began.replace(Instant::now()) {
            self.waited += began.elapsed().min(self.pause.max(wait_max / WAIT_STEPS));
        }
        if self.waited >= wait_max {
            return false;
        }
        self.pause = (self.pause * 2).clamp(PAUSE_MIN, PAUSE_MAX);
        self.pauses += 1;
        sleep(self.pause).await;
        true
    }
}

pub(crate) fn decode<'r, T: Decode<'r>>(reply: &'r Reply) -> Result<T, Cause> {
    Ok(reply.decode()?)
}

const EXCLUSIVE_CREATES_MAX: usize = 256;
const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::within;

    const WAIT_MAX: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn a_suspension_leaves_most_of_the_wait_for_a_busy_server() {
        let mut backoff = Backoff::default();
        assert!(backoff.pause(WAIT_MAX).await);
        tokio::time::advance(10 * WAIT_MAX).await;
        let resumed = Instant::now();
        while backoff.pause(WAIT_MAX).await {}
        assert!((50..60).contains(&resumed.elapsed().as_secs()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_suspension_leaves_most_of_the_time_limit_for_a_call() {
        let calls = async {
            tokio::time::advance(10 * WAIT_MAX).await;
            sleep(WAIT_MAX / 2).await;
            Ok(())
        };
        within(WAIT_MAX, calls).await.unwrap();
    }
}
