//! The RPC service on the NFS port, which passes each call to the front end of its protocol.
//!
//! The RPC server first asks for a call's [`Demand`], to reserve memory for it, and then runs
//! [`Service::call`]. That fetches the connection's cached [`Admission`], builds a
//! [`RequestContext`] from it, and calls `v3`, `v4`, `nlm` or `mount`.

mod authentication;

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use flitfs_nfs::v3::Status;
use flitfs_nfs::{Outcome, Request, listeners, mount, nfsacl};
use flitfs_rpc::server::{
    Authenticator, Call, Demand, EvictionQueue, EvictionSlot, Limits, Peer, Program, Service,
    Traffic,
};
use flitfs_rpc::{
    self as rpc, AuthStatus, Principal, Procedure, Refusal, Transport, TransportSecurity,
};
use flitfs_runtime::{BoxFuture, Pool};
use flitfs_xdr::{Decoder, Message};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::admission::{AccessControl, Admission, PeerAccess};
use crate::export::{Account, CommonState, ExportTable, Protocol, RequestContext};
use crate::metrics::{Event, Metrics};
use crate::mount::MountService;
use crate::nlm::{self, Caller, Nlm, Readmit};
use crate::policy::{Advice, ManagedGroups};
use crate::reply_cache::ConnectionId;
use crate::security::Security;
use crate::state::State;
use crate::v3::{self, V3};
use crate::v4::{self, V4};

/// Serves NFSv3, NFSACL, NFSv4, MOUNT, NLM and NSM.
pub(crate) struct NfsService {
    programs: Vec<Program<Protocol>>,
    access_control: AccessControl,
    common: CommonState,
    state: Arc<State>,
    groups: Option<ManagedGroups>,
    v3: V3,
    v4: V4,
    nlm: Arc<Nlm>,
    mounts: MountService,
    security: Security,
    authenticator: Authenticator,
    /// The results of [`listeners::List`], once the ports are bound.
    pub(crate) rdma_listeners: SetOnce<Message>,
    /// The connections that are kept only to be refused, or to prove a key.
    rejections: EvictionQueue,
    next_connection: AtomicU64,
}

/// What the service remembers about one connection.
pub(crate) struct ConnectionState {
    id: ConnectionId,
    peer_access: Arc<PeerAccess>,
    /// Set if the connection is not admitted.
    rejection: Mutex<Option<EvictionSlot>>,
    /// Set once an RDMA connection has joined a session, and so is admitted after all.
    has_joined: SetOnce<()>,
}

impl NfsService {
    pub(crate) fn new(
        access_control: AccessControl,
        state: Arc<State>,
        groups: Option<ManagedGroups>,
        nfs_on_tcp: bool,
        rpcbind_port: u16,
        security: Security,
    ) -> Self {
        let mut programs = programs(nfs_on_tcp);
        let mut common = CommonState::new(state.clone());
        common.key_users = security.key_users.clone();
        common.has_keytab = security.keytab.is_some();
        let mut rejections_max = REJECTIONS_MAX;
        if security.admits_by_keys() {
            // Only the kernel's client takes locks through NLM, and it has no keys.
            programs.retain(|program| program.handler != Protocol::Nlm);
            programs.push(Program {
                number: listeners::PROGRAM,
                versions: listeners::VERSION..=listeners::VERSION,
                transports: |transport| transport == Transport::Tcp,
                handler: Protocol::Listeners,
            });
            // Every client starts out unadmitted, and many may come at once.
            rejections_max = rejections_max.max(Limits::default().handshakes());
        }
        Self {
            programs,
            access_control,
            common,
            groups,
            v3: V3::new(),
            v4: V4::new(state.clone()),
            nlm: Nlm::new(state.clone(), rpcbind_port),
            state,
            mounts: MountService::default(),
            authenticator: security.authenticator(),
            security,
            rdma_listeners: SetOnce::new(),
            rejections: EvictionQueue::new(rejections_max, REJECTION_LIFETIME),
            next_connection: AtomicU64::new(0),
        }
    }

    pub(crate) fn with_metrics(mut self, metrics: Option<Arc<Metrics>>) -> Self {
        self.common.metrics = metrics;
        self
    }

    pub(crate) fn metrics(&self) -> Option<Arc<Metrics>> {
        self.common.metrics.clone()
    }

    pub(crate) fn security(&self) -> &Security {
        &self.security
    }

    pub(crate) fn state(&self) -> Arc<State> {
        self.state.clone()
    }

    /// Does the lock manager's work between calls, for as long as the server runs.
    pub(crate) async fn run_lock_manager(self: Arc<Self>, udp_port: u16) {
        self.nlm.run(&*self, udp_port).await;
    }

    /// The exports that are in force.
    pub(crate) fn table(&self) -> Arc<ExportTable> {
        self.access_control.table()
    }

    /// The peers of the open connections that have carried NFSv3.
    pub(crate) fn v3_peers(&self) -> Vec<Peer> {
        self.access_control.v3_peers()
    }

    /// Puts a new table of exports in force, also for connections that are already open.
    pub(crate) fn replace(&self, table: ExportTable) {
        self.groups.iter().for_each(ManagedGroups::forget);
        self.access_control.replace(table);
    }

    /// Checks that the peer is admitted, and passes the call to its front end.
    async fn serve(
        &self,
        connection: &ConnectionState,
        protocol: Protocol,
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        let peer = &connection.peer_access.peer;
        let procedure = call.procedure;
        if nlm::is_monitor_call(procedure) {
            return self.nlm.monitor_call(peer, call, results);
        }
        let joined;
        let mut call = call;
        if self.security.admits_by_keys() {
            let Some(principal) = self.check_key(connection, protocol, &call, results)? else {
                return Ok(());
            };
            joined = principal;
            call.principal = &joined;
        }
        if procedure.number == NULL {
            return Ok(());
        }
        let admission = match connection.peer_access.admission() {
            Some(admission) if !admission.view.table.is_reopening(None) => admission,
            _ => Box::pin(self.await_admission(connection, protocol, &call)).await,
        };
        // As with mountd, anybody may run `showmount`.
        let is_public = protocol == Protocol::Mount
            && crate::mount::is_listing(procedure)
            && admission.view.table.lists_exports_to_all;
        if let Some(denial) = admission.denial.filter(|_| !is_public) {
            self.log_refusal(peer, procedure, denial);
            return reject(procedure, results);
        }
        let groups = self.managed_groups(peer, call.principal).await;
        let request = RequestContext::new(
            &self.common,
            &admission.view,
            call.principal,
            groups.as_deref(),
            protocol,
            call.pool,
        );
        match protocol {
            Protocol::Listeners if procedure.number == listeners::List::NUMBER => {
                results.put(Box::pin(self.rdma_listeners.wait()).await);
                Ok(())
            }
            Protocol::Listeners => Err(Refusal::ProcedureUnavailable),
            Protocol::Mount => Box::pin(self.mounts.call(&request, call, results)).await,
            Protocol::Nlm => {
                let caller = Caller {
                    peer_access: connection.peer_access.clone(),
                    principal: call.principal.clone(),
                };
                let id = connection.id;
                Box::pin(self.nlm.call(&request, &caller, id, call, results)).await
            }
            Protocol::V4 => self.v4.call(&request, connection.id, call, results).await,
            Protocol::V3 => {
                connection.peer_access.note_v3_call();
                self.v3.call(&request, connection.id, call, results).await
            }
        }
    }

    fn advice(&self, connection: &ConnectionState) -> &'static Advice {
        self.access_control
            .with_table(&connection.peer_access, |table| table.advice)
    }

    fn new_connection(&self, peer_access: Arc<PeerAccess>, is_rejected: bool) -> ConnectionState {
        let is_datagram = peer_access.peer.transport == Transport::Udp;
        ConnectionState {
            id: ConnectionId(self.next_connection.fetch_add(1, Relaxed)),
            peer_access,
            rejection: (is_rejected && !is_datagram)
                .then(|| self.rejections.add())
                .into(),
            has_joined: SetOnce::new(),
        }
    }

    /// The caller's groups, if the server looks them up itself. Those of a Kerberos principal always
    /// come from this machine.
    async fn managed_groups(&self, peer: &Peer, principal: &Principal) -> Option<Arc<[u32]>> {
        let groups = self.groups.as_ref()?;
        let uid = match principal {
            Principal::Sys(claim) => claim.uid,
            Principal::Key(key) => self.security.key_users.get(key)?.uid,
            Principal::Anonymous | Principal::Kerberos(..) => return None,
        };
        Some(Box::pin(self.with_leases_paused(peer, groups.of(uid))).await)
    }

    /// The slow path of admission: checks the peer afresh if need be, and waits while a reload is
    /// reopening the call's export.
    async fn await_admission(
        &self,
        connection: &ConnectionState,
        protocol: Protocol,
        call: &Call<'_>,
    ) -> Arc<Admission> {
        let demand = self.demand(connection, protocol, call.procedure, call.arguments.clone());
        let peer_access = &connection.peer_access;
        // The path of a mount can lead through several exports, so MOUNT waits for all of them.
        let account = demand.account.filter(|_| protocol != Protocol::Mount);
        let tag = account.map(|account| Account::from(account).export);
        let admitting = async {
            let admission = self.access_control.evaluate(peer_access).await;
            // An NFS call that names no export, such as a lease renewal, waits for none.
            if tag.is_none() && protocol != Protocol::Mount {
                return admission;
            }
            self.access_control
                .await_reopening(peer_access, admission, tag)
                .await
        };
        self.with_leases_paused(&peer_access.peer, admitting).await
    }

    /// Runs `work`, which a call must finish before it can renew its lease. While `work` is
    /// waiting, the leases of the peer's host are kept from expiring.
    async fn with_leases_paused<T>(&self, peer: &Peer, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        let mut pause = None;
        poll_fn(|cx| {
            let outcome = work.as_mut().poll(cx);
            if outcome.is_pending() {
                pause.get_or_insert_with(|| self.state.pause(peer.addr.ip()));
            }
            outcome
        })
        .await
    }

    /// Logs a refusal, except that of a NULL call: health checks send NULL, and so do clients that
    /// only want to know what a port serves.
    fn log_refusal(&self, peer: &Peer, procedure: Procedure, why: impl Display) {
        if procedure.number != NULL {
            self.common.refusals.log(peer.addr.ip(), why);
        }
    }
}

impl Readmit for NfsService {
    async fn readmit<T: Send>(
        &self,
        caller: &Caller,
        work: impl for<'r> FnOnce(&'r RequestContext<'r>) -> BoxFuture<'r, T> + Send,
    ) -> Option<T> {
        let Caller {
            peer_access,
            principal,
        } = caller;
        let admission = self.access_control.evaluate(peer_access).await;
        if admission.denial.is_some() {
            return None;
        }
        let groups = self.managed_groups(&peer_access.peer, principal).await;
        let pool = Pool::default();
        let request = RequestContext::new(
            &self.common,
            &admission.view,
            principal,
            groups.as_deref(),
            Protocol::Nlm,
            &pool,
        );
        Some(work(&request).await)
    }
}

impl Service for NfsService {
    type Session = ConnectionState;
    type Handler = Protocol;

    fn programs(&self) -> &[Program<Protocol>] {
        &self.programs
    }

    fn authenticator(&self) -> &Authenticator {
        &self.authenticator
    }

    fn authentication_failed(&self, peer: &Peer, error: &rpc::Error) {
        self.report_failure(peer, error);
    }

    async fn admit(&self, peer: &Peer) -> Option<ConnectionState> {
        if peer.security != TransportSecurity::None {
            self.common.count(Event::TlsHandshake);
        }
        // No name is looked up for a stranger.
        if self.lacks_key(peer) {
            return Some(self.new_connection(self.access_control.register(*peer), true));
        }
        let admitting = self.access_control.admit(*peer);
        let (peer_access, admission) = self.with_leases_paused(peer, admitting).await;
        // A TCP client that is cut off tries again for ever, so it is kept and its calls are refused.
        // It is logged only once it makes a call, because it may have hung up already or want no more
        // than the list of exports. RDMA can reject the connection itself. But a peer that is refused
        // only for using RDMA could not tell that from its host not being allowed.
        if let (Some(denial), Transport::Rdma(_)) = (admission.denial, peer.transport)
            && !denial.is_for_rdma()
        {
            self.common.refusals.log(peer.addr.ip(), denial);
            return None;
        }
        Some(self.new_connection(peer_access, admission.denial.is_some()))
    }

    async fn is_known_host(&self, connection: &ConnectionState) -> bool {
        let peer_access = &connection.peer_access;
        !self.lacks_key(&peer_access.peer)
            && self
                .access_control
                .evaluate(peer_access)
                .await
                .is_known_host()
    }

    async fn evicted(&self, connection: &ConnectionState) {
        let rejection = connection.rejection.lock().take();
        if let Some(rejection) = rejection {
            tokio::select! {
                biased;
                () = connection.has_joined.wait() => {}
                () = rejection.evicted() => return,
            }
        }
        std::future::pending().await
    }

    async fn call(
        &self,
        connection: &ConnectionState,
        protocol: Protocol,
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        let metrics = self.common.metrics.as_ref();
        let timer = metrics.map(|metrics| metrics.start_call(call.procedure, results));
        let outcome = self.serve(connection, protocol, call, results).await;
        if let Some(timer) = timer {
            timer.finish(results, &outcome);
        }
        outcome
    }

    fn unserved(&self, connection: &ConnectionState, procedure: Procedure, refusal: Refusal) {
        if let Some(metrics) = &self.common.metrics {
            let none = Message::default();
            metrics
                .start_call(procedure, &none)
                .finish(&none, &Err(refusal));
        }
        let why = match (refusal, procedure.program) {
            (_, flitfs_nfs::v3::PROGRAM)
                if connection.peer_access.peer.transport == Transport::Udp =>
            {
                "NFS is not served over UDP; mount with proto=tcp"
            }
            (Refusal::ProgramMismatch { .. }, flitfs_nfs::v3::PROGRAM) => {
                "only NFS versions 4 and 3 are served; mount with one of those, as in vers=4.2"
            }
            (_, flitfs_nfs::v3::PROGRAM) => &format!(
                "NFS over TCP is off; {}",
                self.advice(connection).tcp_is_off
            ),
            _ => return,
        };
        self.log_refusal(&connection.peer_access.peer, procedure, why);
    }

    fn demand(
        &self,
        connection: &ConnectionState,
        protocol: Protocol,
        procedure: Procedure,
        arguments: Decoder<'_>,
    ) -> Demand {
        let account_of = |handle: &[u8]| {
            self.access_control
                .with_table(&connection.peer_access, |table| {
                    Account::of(handle, table).into()
                })
        };
        match (protocol, procedure.number) {
            (_, NULL) | (Protocol::Listeners, _) => Demand::SMALL,
            (Protocol::V3, _) => v3::demand(procedure, arguments, &account_of),
            (Protocol::Nlm, _) => nlm::demand(procedure, arguments, &account_of),
            (Protocol::V4, _) => v4::demand(arguments, &account_of),
            (Protocol::Mount, _) => crate::mount::demand(procedure, arguments, |path| {
                self.access_control
                    .with_table(&connection.peer_access, |table| {
                        Account::of_path(path, table).map(u64::from)
                    })
            }),
        }
    }

    fn has_account(&self, account: u64) -> bool {
        self.table()
            .position(Account::from(account).export)
            .is_some()
    }

    fn is_stalled(&self, account: u64) -> bool {
        Account::from(account).is_stuck(&self.table())
    }

    fn pause(&self, connection: &ConnectionState) -> Option<Box<dyn Send>> {
        Some(Box::new(
            self.state.pause(connection.peer_access.peer.addr.ip()),
        ))
    }

    fn traffic(&self) -> Option<Arc<Traffic>> {
        Some(self.common.metrics.as_ref()?.traffic.clone())
    }
}

/// The programs that are served, and the transports of each.
fn programs(nfs_on_tcp: bool) -> Vec<Program<Protocol>> {
    use flitfs_nfs::{nlm, nsm, v3, v4};

    let tcp_and_udp = |transport| matches!(transport, Transport::Tcp | Transport::Udp);
    let nfs: fn(Transport) -> bool = if nfs_on_tcp {
        |transport| transport != Transport::Udp
    } else {
        |transport| matches!(transport, Transport::Rdma(_))
    };
    let row = |number, version, transports, handler| Program {
        number,
        versions: version..=version,
        transports,
        handler,
    };
    vec![
        row(v3::PROGRAM, v3::VERSION, nfs, Protocol::V3),
        row(v4::PROGRAM, v4::VERSION, nfs, Protocol::V4),
        row(nfsacl::PROGRAM, nfsacl::VERSION, nfs, Protocol::V3),
        Program {
            versions: 1..=mount::VERSION,
            ..row(mount::PROGRAM, mount::VERSION, tcp_and_udp, Protocol::Mount)
        },
        row(nlm::PROGRAM, nlm::VERSION, tcp_and_udp, Protocol::Nlm),
        row(nsm::PROGRAM, nsm::VERSION, tcp_and_udp, Protocol::Nlm),
    ]
}

/// Refuses a call of a peer that is not admitted, with the answers that Linux reports as "access
/// denied" and does not retry.
fn reject(procedure: Procedure, results: &mut Message) -> Result<(), Refusal> {
    if (procedure.program, procedure.number) != (mount::PROGRAM, mount::Mount::NUMBER) {
        return Err(Refusal::Auth(AuthStatus::TOO_WEAK));
    }
    results.put(&Outcome::<mount::Mounted>::Failed(Status::ACCES, ()));
    Ok(())
}

/// The number of the NULL procedure, which every program has.
const NULL: u32 = 0;
const REJECTIONS_MAX: usize = 16;
/// This is ample for the few calls of a mount. A client that connects again is evaluated again.
const REJECTION_LIFETIME: Duration = Duration::from_secs(10);
