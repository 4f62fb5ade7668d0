//! Making a call, and telling what its failure means.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use flitfs_nfs::Request;
use flitfs_nfs::v3::{self, Status};
use flitfs_rpc::client::{Reply, ReplySize};
use flitfs_rpc::{self as rpc, AuthStatus, Credential, Procedure, Refusal, SysCredential};
use flitfs_xdr::Decode;
use tokio::time::{Instant, sleep};

use crate::Cause;

/// A connection, and who calls on it.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) rpc: rpc::client::Client,
    pub(super) credential: Credential,
    uid: u32,
    /// How long a server may put a call off.
    timeout: Duration,
    is_silent: Arc<AtomicBool>,
}

/// Room for any results that have no list or data in them.
pub(super) fn small_reply() -> ReplySize {
    ReplySize::new(v3::RESULTS_BYTES_MAX)
}

impl Link {
    pub(crate) fn new(rpc: rpc::client::Client, user: SysCredential, timeout: Duration) -> Self {
        Self {
            rpc,
            uid: user.uid,
            credential: Credential::Sys(user),
            timeout,
            is_silent: Arc::default(),
        }
    }

    /// Whether the call that ended last did so for want of a reply.
    pub(super) fn is_silent(&self) -> bool {
        self.is_silent.load(Ordering::Relaxed)
    }

    /// Calls a procedure of any program, once.
    pub(super) async fn send<R: Request + Sync>(
        &self,
        arguments: &R,
        size: ReplySize,
    ) -> Result<Reply, rpc::Error> {
        let procedure = Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        };
        let reply = self.rpc.call(procedure, &self.credential, arguments, size);
        let reply = reply.await;
        let timed_out = matches!(reply, Err(rpc::Error::TimedOut { .. }));
        self.is_silent.store(timed_out, Ordering::Relaxed);
        reply
    }

    /// Calls an NFS procedure, and again for as long as the server asks for patience.
    pub(super) async fn exchange<P: v3::Procedure + Sync>(
        &self,
        arguments: &P,
        size: ReplySize,
    ) -> Result<Answer, Cause> {
        let (mut put_off_since, mut pause, mut was_retransmitted) = (None, PAUSE_MIN, false);
        loop {
            let reply = self.send(arguments, size.clone()).await;
            let reply = reply.map_err(|error| self.explain(error))?;
            was_retransmitted |= reply.was_retransmitted();
            let status = Status::new(decode(&reply)?);
            if status != Some(Status::JUKEBOX)
                || put_off_since.get_or_insert_with(Instant::now).elapsed() >= self.timeout
            {
                return Ok(Answer {
                    reply,
                    status,
                    was_retransmitted,
                    uid: self.uid,
                });
            }
            tracing::debug!("the server puts {} off; trying again in {pause:?}", P::NAME);
            sleep(pause).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    /// Calls an NFS procedure whose results are small and borrow nothing.
    pub(super) async fn call<P, T>(&self, arguments: &P) -> Result<T, Cause>
    where
        P: for<'r> v3::Procedure<Ok<'r> = T> + Sync,
    {
        self.exchange(arguments, small_reply())
            .await?
            .results::<P>()
    }

    /// Like [`Self::call`], for a procedure that anyone whom the export admits may call.
    pub(super) async fn first_call<P, T>(&self, arguments: &P) -> Result<T, Cause>
    where
        P: for<'r> v3::Procedure<Ok<'r> = T> + Sync,
    {
        match self.exchange(arguments, small_reply()).await? {
            // This is how Linux enforces `secure`.
            answer if answer.status == Some(Status::PERM) && self.lacks_privileged_port() => {
                Err(Cause::NeedsPrivilegedPort)
            }
            answer => answer.results::<P>(),
        }
    }

    fn explain(&self, error: rpc::Error) -> Cause {
        match error {
            rpc::Error::Refused(Refusal::ProgramUnavailable | Refusal::ProgramMismatch { .. }) => {
                Cause::NoVersion
            }
            rpc::Error::Refused(Refusal::ProcedureUnavailable) => ErrorKind::Unsupported.into(),
            rpc::Error::Refused(Refusal::Auth(AuthStatus::TOO_WEAK))
                if self.lacks_privileged_port() =>
            {
                Cause::NeedsPrivilegedPort
            }
            error => Cause::Rpc(error),
        }
    }

    fn lacks_privileged_port(&self) -> bool {
        self.rpc.transport() == rpc::Transport::Tcp && !self.rpc.has_privileged_port()
    }
}

/// The reply to an NFS call.
pub(super) struct Answer {
    pub(super) reply: Reply,
    status: Option<Status>,
    was_retransmitted: bool,
    uid: u32,
}

impl Answer {
    pub(super) fn results<P: v3::Procedure>(&self) -> Result<P::Ok<'_>, Cause> {
        let results: v3::Results<'_, P> = decode(&self.reply)?;
        results.into_result().map_err(|status| match status {
            Status::ROFS => Cause::ReadOnly,
            Status::ACCES | Status::PERM => Cause::Denied(self.uid),
            status => from_status(status),
        })
    }

    /// Whether the call was sent twice, and failed as it would if it had run twice.
    pub(super) fn may_be_second_run(&self, symptom: Status) -> bool {
        self.was_retransmitted && self.status == Some(symptom)
    }
}

pub(super) fn decode<'r, T: Decode<'r>>(reply: &'r Reply) -> Result<T, Cause> {
    reply.decode().map_err(|error| Cause::Rpc(error.into()))
}

pub(super) fn from_status(status: Status) -> Cause {
    Cause::Io(io::Error::new(status.kind(), status))
}

const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(5);
