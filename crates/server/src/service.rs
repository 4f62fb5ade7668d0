//! The RPC service on the NFS port, which passes each call to the front end of its protocol.
//!
//! The RPC server first asks for a call's [`Demand`], to reserve memory for it, and then runs
//! [`Service::call`]. That fetches the connection's cached [`Admission`], builds a
//! [`RequestContext`] from it, and calls `v3`, `v4`, `nlm` or `mount`.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use flitfs_nfs::v3::Status;
use flitfs_nfs::{Outcome, Request, mount, nfsacl};
use flitfs_rpc::server::{Call, Demand, Peer, Program, Service, Traffic};
use flitfs_rpc::{AuthStatus, Credential, Procedure, Refusal, Transport};
use flitfs_runtime::{BoxFuture, Pool};
use flitfs_xdr::{Decoder, Message};

use crate::admission::{AccessControl, Admission, PeerAccess, Rejection, Rejections};
use crate::export::{Account, CommonState, ExportTable, Protocol, RequestContext};
use crate::metrics::Metrics;
use crate::mount::MountService;
use crate::nlm::{self, Caller, Nlm, Readmit};
use crate::policy::ManagedGroups;
use crate::reply_cache::ConnectionId;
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
    rejections: Rejections,
    next_connection: AtomicU64,
}

/// What the service remembers about one connection.
pub(crate) struct ConnectionState {
    id: ConnectionId,
    peer_access: Arc<PeerAccess>,
    /// Set if the connection is kept only to tell the client that it is refused.
    rejection: Option<Rejection>,
}

impl NfsService {
    pub(crate) fn new(
        access_control: AccessControl,
        state: Arc<State>,
        groups: Option<ManagedGroups>,
        nfs_on_tcp: bool,
        rpcbind_port: u16,
    ) -> Self {
        Self {
            programs: programs(nfs_on_tcp),
            access_control,
            common: CommonState::new(state.clone()),
            groups,
            v3: V3::new(),
            v4: V4::new(state.clone()),
            nlm: Nlm::new(state.clone(), rpcbind_port),
            state,
            mounts: MountService::default(),
            rejections: Rejections::default(),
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
        let groups = self.managed_groups(peer, call.credential).await;
        let request = RequestContext::new(
            &self.common,
            &admission.view,
            call.credential,
            groups.as_deref(),
            protocol,
            call.pool,
        );
        match protocol {
            Protocol::Mount => Box::pin(self.mounts.call(&request, call, results)).await,
            Protocol::Nlm => {
                let caller = Caller {
                    peer_access: connection.peer_access.clone(),
                    credential: call.credential.clone(),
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

    /// The caller's groups, if the server looks them up itself.
    async fn managed_groups(&self, peer: &Peer, credential: &Credential) -> Option<Arc<[u32]>> {
        let (Some(groups), Credential::Sys(claim)) = (&self.groups, credential) else {
            return None;
        };
        Some(Box::pin(self.with_leases_paused(peer, groups.of(claim.uid))).await)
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
            credential,
        } = caller;
        let admission = self.access_control.evaluate(peer_access).await;
        if admission.denial.is_some() {
            return None;
        }
        let groups = self.managed_groups(&peer_access.peer, credential).await;
        let pool = Pool::default();
        let request = RequestContext::new(
            &self.common,
            &admission.view,
            credential,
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

    async fn admit(&self, peer: &Peer) -> Option<ConnectionState> {
        let admitting = self.access_control.admit(*peer);
        let (peer_access, admission) = self.with_leases_paused(peer, admitting).await;
        let rejection = match (admission.denial, peer.transport) {
            (None, _) | (_, Transport::Udp) => None,
            // A TCP client that is cut off tries again for ever, so it is kept and its calls are
            // refused. It is logged only once it makes a call, because it may have hung up already
            // or want no more than the list of exports.
            (Some(_), Transport::Tcp) => Some(self.rejections.add()),
            // This peer is refused only for using RDMA. If its connection were rejected, it could
            // not tell that from its host not being allowed.
            (Some(denial), Transport::Rdma(_)) if denial.is_for_rdma() => {
                Some(self.rejections.add())
            }
            // RDMA can reject the connection itself.
            (Some(denial), Transport::Rdma(_)) => {
                self.common.refusals.log(peer.addr.ip(), denial);
                return None;
            }
        };
        Some(ConnectionState {
            id: ConnectionId(self.next_connection.fetch_add(1, Relaxed)),
            peer_access,
            rejection,
        })
    }

    async fn is_known_host(&self, connection: &ConnectionState) -> bool {
        let admission = self.access_control.evaluate(&connection.peer_access).await;
        admission.is_known_host()
    }

    async fn evicted(&self, connection: &ConnectionState) {
        match &connection.rejection {
            Some(rejection) => rejection.end().await,
            None => std::future::pending().await,
        }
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
            (_, flitfs_nfs::v3::PROGRAM) => {
                let advice = self
                    .access_control
                    .with_table(&connection.peer_access, |table| table.advice);
                &format!("NFS over TCP is off; {}", advice.tcp_is_off)
            }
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
            (_, NULL) => Demand::SMALL,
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
