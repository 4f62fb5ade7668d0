//! Routes each call to its program.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use flitfs_fs::FileSystem;
use flitfs_nfs::{
    Outcome, Request, mount,
    v3::{self, Status},
    v4,
};
use flitfs_rpc::server::{Call, Fault, Origin, Peer, Service};
use flitfs_rpc::{AuthStatus, Procedure, Refusal, Transport};
use flitfs_xdr::{Decoder, Message};

use crate::admission::{Admission, Denial, Rejection};
use crate::export::{Export, User};
use crate::mount::Mounts;
use crate::refusals::Refusals;
use crate::reply_cache::ConnectionId;
use crate::v3::V3;
use crate::v4::{State, V4, main_operation};

/// NFS and MOUNT for one export.
pub(crate) struct Nfs<F: FileSystem> {
    export: Export<F>,
    admission: Admission,
    nfs_on_tcp: bool,
    v3: V3,
    v4: V4<F>,
    mounts: Mounts,
    refusals: Refusals,
    next_connection: AtomicU64,
}

/// What is known of one connection.
pub(crate) struct Session {
    connection: ConnectionId,
    client: IpAddr,
    transport: Transport,
    /// Set if the connection is kept only to tell the client that it is refused.
    rejection: Option<Rejection>,
    /// Why, if that is worth logging only once the client shows that it is still there.
    unlogged: Option<Denial>,
}

impl<F: FileSystem> Nfs<F> {
    pub(crate) fn new(
        export: Export<F>,
        state: Arc<State<F>>,
        admission: Admission,
        nfs_on_tcp: bool,
    ) -> Self {
        Self {
            export,
            admission,
            nfs_on_tcp,
            v3: V3::new(),
            v4: V4::new(state),
            mounts: Mounts::default(),
            refusals: Refusals::default(),
            next_connection: AtomicU64::new(0),
        }
    }

    pub(crate) fn state(&self) -> Arc<State<F>> {
        self.v4.state.clone()
    }

    pub(crate) fn squash_user(&self) -> User {
        self.export.squash_user()
    }

    /// Checks that the program and its version are served on this connection.
    fn check_program(&self, session: &Session, procedure: Procedure) -> Result<(), Refusal> {
        let on_tcp = session.transport == Transport::Tcp;
        let mut cure = "only NFSv4.2, 4.1 and 3 are served; mount as printed at start";
        let (low, high) = match procedure.program {
            v3::PROGRAM if on_tcp && !self.nfs_on_tcp => {
                let cure = "NFS over TCP is off; use RDMA, or add tcp to --transport";
                self.refusals.log(session.client, cure);
                return Err(Refusal::ProgramUnavailable);
            }
            // NFSv4's PUTROOTFH would hand out a first handle without the check of the source port.
            v3::PROGRAM if !on_tcp && self.admission.is_secure() => {
                cure = "with --secure, RDMA carries only NFSv3; mount with vers=3, or over TCP";
                (v3::VERSION, v3::VERSION)
            }
            v3::PROGRAM => (v3::VERSION, v4::VERSION),
            // Over RDMA, MOUNT would do the same.
            mount::PROGRAM if on_tcp => (mount::VERSION, mount::VERSION),
            // Linux asks for NFSACL at every mount, and does without.
            _ => return Err(Refusal::ProgramUnavailable),
        };
        if !(low..=high).contains(&procedure.version) {
            self.refusals.log(session.client, cure);
            return Err(Refusal::ProgramMismatch { low, high });
        }
        Ok(())
    }
}

impl<F: FileSystem> Service for Nfs<F> {
    type Session = Session;

    fn admit(&self, peer: &Peer) -> Option<Session> {
        let client = peer.addr.ip();
        let mut unlogged = None;
        let rejection = match self.admission.check(peer) {
            Ok(()) => None,
            Err(denial) => {
                match (&denial, peer.origin) {
                    // Mostly a socket that is closed already, like an attempt that `auto` dropped.
                    (Denial::UnknownUser(_), Origin::Tcp { .. }) => unlogged = Some(denial),
                    _ => self.refusals.log(client, denial),
                }
                Some(self.admission.keep_to_reject(peer)?)
            }
        };
        Some(Session {
            connection: ConnectionId(self.next_connection.fetch_add(1, Relaxed)),
            client,
            transport: peer.transport,
            rejection,
            unlogged,
        })
    }

    async fn dismissal(&self, session: &Session) {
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

    fn call(&self, session: &Session, call: Call<'_>, results: &mut Message) -> Result<(), Fault> {
        self.check_program(session, call.procedure)?;
        if call.procedure.number == v3::Null::NUMBER {
            return Ok(());
        }
        if session.rejection.is_some() {
            if let Some(denial) = &session.unlogged {
                self.refusals.log(session.client, denial);
            }
            return reject(call.procedure, results);
        }
        let identity = self.export.identify(call.credential);
        let actor = self
            .export
            .actor(&identity, session.client, call.may_block, &self.refusals);
        match (call.procedure.program, call.procedure.version) {
            (mount::PROGRAM, _) => {
                self.mounts
                    .call(&actor, self.admission.allowed(), call, results)
            }
            (_, v4::VERSION) => self.v4.call(&actor, call, results),
            _ => self.v3.call(&actor, session.connection, call, results),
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
