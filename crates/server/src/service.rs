//! Routes each call to its program.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use flitfs_fs::FileSystem;
use flitfs_nfs::{
    Outcome, Request, mount, nfsacl,
    v3::{self, Status},
    v4,
};
use flitfs_rpc::server::{Call, Fault, Peer, Service, Traffic};
use flitfs_rpc::{AuthStatus, Credential, Procedure, Refusal, Transport};
use flitfs_xdr::{Decoder, Message};

use crate::admission::{Gate, Pass, Rejection, Rejections};
use crate::export::{Actor, Protocol, Shared, Table};
use crate::metrics::Metrics;
use crate::mount::Mounts;
use crate::policy::{ManagedGroups, Source};
use crate::reply_cache::ConnectionId;
use crate::v3::V3;
use crate::v4::{State, V4, main_operation};

/// NFS and MOUNT.
pub(crate) struct Nfs<F: FileSystem> {
    gate: Gate<F>,
    shared: Shared,
    groups: Option<ManagedGroups>,
    nfs_on_tcp: bool,
    v3: V3,
    v4: V4<F>,
    mounts: Mounts,
    rejections: Rejections,
    next_connection: AtomicU64,
}

/// What is known of one connection.
pub(crate) struct Session<F> {
    connection: ConnectionId,
    pass: Arc<Pass<F>>,
    /// Set if the connection is kept only to tell the client that it is refused.
    rejection: Option<Rejection>,
}

impl<F: FileSystem> Nfs<F> {
    pub(crate) fn new(
        gate: Gate<F>,
        state: Arc<State<F>>,
        groups: Option<ManagedGroups>,
        nfs_on_tcp: bool,
    ) -> Self {
        Self {
            gate,
            shared: Shared::new(state.clone()),
            groups,
            nfs_on_tcp,
            v3: V3::new(),
            v4: V4::new(state),
            mounts: Mounts::default(),
            rejections: Rejections::default(),
            next_connection: AtomicU64::new(0),
        }
    }

    pub(crate) fn with_metrics(mut self, metrics: Option<Arc<Metrics>>) -> Self {
        self.shared.metrics = metrics;
        self
    }

    pub(crate) fn metrics(&self) -> Option<Arc<Metrics>> {
        self.shared.metrics.clone()
    }

    pub(crate) fn state(&self) -> Arc<State<F>> {
        self.v4.state.clone()
    }

    /// Puts other exports in force, on the connections that are open too.
    pub(crate) fn replace(&self, table: Table<F>) {
        self.groups.iter().for_each(ManagedGroups::forget);
        self.gate.replace(table);
    }

    /// The caller's groups, if the server looks them up itself.
    fn groups(&self, call: &Call) -> Result<Option<Arc<[u32]>>, Fault> {
        let (Some(groups), Credential::Sys(claim)) = (&self.groups, call.credential) else {
            return Ok(None);
        };
        groups
            .of(claim.uid, call.may_block)
            .map(Some)
            .ok_or(Fault::WouldBlock)
    }

    /// Checks that the program and its version are served on this connection.
    fn check_program(&self, peer: &Peer, procedure: Procedure) -> Result<(), Refusal> {
        let on_tcp = peer.transport == Transport::Tcp;
        let (low, high) = match procedure.program {
            v3::PROGRAM | nfsacl::PROGRAM if on_tcp && !self.nfs_on_tcp => {
                let cure = "NFS over TCP is off; use RDMA, or add tcp to --transport";
                self.log_refusal(peer, procedure, cure);
                return Err(Refusal::ProgramUnavailable);
            }
            v3::PROGRAM => (v3::VERSION, v4::VERSION),
            mount::PROGRAM if on_tcp => (mount::VERSION, mount::VERSION),
            nfsacl::PROGRAM => (nfsacl::VERSION, nfsacl::VERSION),
            _ => return Err(Refusal::ProgramUnavailable),
        };
        if !(low..=high).contains(&procedure.version) {
            let cure = "only NFSv4.2, 4.1 and 3 are served; mount as printed at start";
            self.log_refusal(peer, procedure, cure);
            return Err(Refusal::ProgramMismatch { low, high });
        }
        Ok(())
    }

    /// A NULL call is not logged: health checks send it, and so do clients that only want to know
    /// what a port serves.
    fn log_refusal(&self, peer: &Peer, procedure: Procedure, why: impl Display) {
        if procedure.number != v3::Null::NUMBER {
            self.shared.refusals.log(peer.addr.ip(), why);
        }
    }
}

impl<F: FileSystem> Service for Nfs<F> {
    type Session = Session<F>;

    fn admit(&self, peer: &Peer) -> Option<Session<F>> {
        let pass = self.gate.issue(*peer);
        let rejection = match (self.gate.judge(&pass).denial, peer.transport) {
            (None, _) => None,
            // A TCP client that is cut off tries again for ever. It is logged once it asks for
            // something, as it may have hung up already or want no more than the list of exports.
            (Some(_), Transport::Tcp) => Some(self.rejections.add()),
            // A rejected connection could not be told from that of a host that is not allowed.
            (Some(denial), Transport::Rdma(_)) if denial.is_for_rdma() => {
                Some(self.rejections.add())
            }
            // RDMA has a rejection of its own.
            (Some(denial), Transport::Rdma(_)) => {
                self.shared.refusals.log(peer.addr.ip(), denial);
                return None;
            }
        };
        Some(Session {
            connection: ConnectionId(self.next_connection.fetch_add(1, Relaxed)),
            pass,
            rejection,
        })
    }

    async fn dismissal(&self, session: &Session<F>) {
        match &session.rejection {
            Some(rejection) => rejection.end().await,
            None => std::future::pending().await,
        }
    }

    fn kind(&self, procedure: Procedure, arguments: Decoder<'_>) -> u32 {
        match procedure.version {
            v4::VERSION => main_operation(arguments).map_or(0, |opcode| opcode.0),
            _ => procedure.number,
        }
    }

    fn traffic(&self) -> Option<Arc<Traffic>> {
        Some(self.shared.metrics.as_ref()?.traffic.clone())
    }

    fn call(
        &self,
        session: &Session<F>,
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Fault> {
        match &self.shared.metrics {
            None => self.route(session, call, results),
            Some(metrics) => metrics.time_call(call.procedure, results, |results| {
                self.route(session, call, results)
            }),
        }
    }
}

impl<F: FileSystem> Nfs<F> {
    fn route(
        &self,
        session: &Session<F>,
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Fault> {
        let (peer, procedure) = (&session.pass.peer, call.procedure);
        let verdict = match session.pass.verdict() {
            Some(verdict) => verdict,
            None if call.may_block => self.gate.judge(&session.pass),
            None => return Err(Fault::WouldBlock),
        };
        let view = &verdict.view;
        self.check_program(peer, procedure)?;
        let protocol = match (procedure.program, procedure.version) {
            (mount::PROGRAM, _) => Protocol::Mount,
            (_, v4::VERSION) => Protocol::V4,
            _ => Protocol::V3,
        };
        // As with mountd, anybody may run `showmount -e`.
        let is_public = (view.table.source, protocol) == (Source::File, Protocol::Mount)
            && procedure.number == mount::Exports::NUMBER;
        if procedure.number == v3::Null::NUMBER {
            return Ok(());
        }
        if let Some(denial) = verdict.denial.filter(|_| !is_public) {
            self.log_refusal(peer, procedure, denial);
            return reject(procedure, results);
        }
        let groups = self.groups(&call)?;
        let actor = Actor {
            shared: &self.shared,
            view,
            credential: call.credential,
            groups: groups.as_deref(),
            protocol,
            may_block: call.may_block,
        };
        match protocol {
            Protocol::Mount => self.mounts.call(&actor, call, results),
            Protocol::V4 => self.v4.call(&actor, call, results),
            Protocol::V3 => self.v3.call(&actor, session.connection, call, results),
        }
    }
}

/// Gives the answers that Linux reports as "access denied" and does not retry.
fn reject(procedure: Procedure, results: &mut Message) -> Result<(), Fault> {
    if (procedure.program, procedure.number) != (mount::PROGRAM, mount::Mount::NUMBER) {
        return Err(Refusal::Auth(AuthStatus::TOO_WEAK).into());
    }
    results.put(&Outcome::<mount::Mounted>::Failed(Status::ACCES, ()));
    Ok(())
}
