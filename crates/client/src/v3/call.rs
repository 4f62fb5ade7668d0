//! Making a call, and telling what its failure means.

use std::io;

use flitfs_nfs::v3::{self, Status};
use flitfs_rpc::client::{Reply, ReplySize};

use crate::Cause;
use crate::connection::{Backoff, Connection, decode};
use crate::model::ChangeOutcome;

/// Room for any results that have no list or data in them.
pub(super) fn small_reply() -> ReplySize {
    ReplySize::new(v3::RESULTS_BYTES_MAX)
}

impl Connection {
    /// Calls an NFS procedure, and again for as long as the server answers JUKEBOX.
    pub(super) async fn exchange<P: v3::Procedure + Sync>(
        &self,
        arguments: &P,
        size: ReplySize,
    ) -> Result<NfsReply, Cause> {
        let mut backoff = Backoff::default();
        let mut was_retransmitted = false;
        loop {
            let reply = self.send(arguments, size.clone()).await;
            let reply = reply.map_err(|error| self.error_cause(error))?;
            was_retransmitted |= reply.was_retransmitted();
            let status = Status::new(decode(&reply)?);
            if status != Some(Status::JUKEBOX) || !backoff.pause(self.slow_call_timeout()).await {
                return Ok(NfsReply {
                    reply,
                    status,
                    was_retransmitted,
                    uid: self.credential.uid(),
                });
            }
            tracing::debug!("the server put {} off; trying again", P::NAME);
        }
    }

    /// Calls an NFS procedure whose results are small and borrow nothing.
    pub(super) async fn call<P, T>(&self, arguments: &P) -> Result<T, Cause>
    where
        P: for<'r> v3::Procedure<Ok<'r> = T> + Sync,
    {
        self.call_non_idempotent(arguments, |results| results)
            .await?
            .result
    }

    /// Like [`Self::call`], for a procedure that fails if it runs twice.
    pub(super) async fn call_non_idempotent<P, T, U>(
        &self,
        arguments: &P,
        convert: impl FnOnce(T) -> U,
    ) -> Result<ChangeOutcome<U>, Cause>
    where
        P: for<'r> v3::Procedure<Ok<'r> = T> + Sync,
    {
        let answer = self.exchange(arguments, small_reply()).await?;
        Ok(ChangeOutcome {
            result: answer.results::<P>().map(convert),
            may_be_second_run: answer.was_retransmitted,
        })
    }

    /// Like [`Self::call`], for a procedure that needs no permission, so that a refusal is due to
    /// the connection.
    pub(super) async fn first_call<P, T>(&self, arguments: &P) -> Result<T, Cause>
    where
        P: for<'r> v3::Procedure<Ok<'r> = T> + Sync,
    {
        let answer = self.exchange(arguments, small_reply()).await?;
        match (answer.status, self.port_refusal()) {
            // This is how Linux and flitfs enforce `secure`.
            (Some(Status::PERM), Some(cause)) => Err(cause),
            _ => answer.results::<P>(),
        }
    }
}

/// The reply to an NFS call.
pub(super) struct NfsReply {
    pub(super) reply: Reply,
    status: Option<Status>,
    was_retransmitted: bool,
    uid: u32,
}

impl NfsReply {
    pub(super) fn results<P: v3::Procedure>(&self) -> Result<P::Ok<'_>, Cause> {
        let results: v3::Results<'_, P> = decode(&self.reply)?;
        results.into_result().map_err(|status| match status {
            Status::ROFS => Cause::ReadOnly,
            Status::ACCES => Cause::Denied(self.uid),
            Status::PERM => Cause::NotPermitted(self.uid),
            status => from_status(status),
        })
    }
}

pub(super) fn from_status(status: Status) -> Cause {
    Cause::Io(io::Error::new(status.kind(), status))
}
