//! Runs the operations of one COMPOUND (RFC 8881 §16.2).
//!
//! Each operation is decoded when its turn comes, and its results go straight into the reply. The
//! first one that fails ends the call. The status and the count at the start of the reply are
//! filled in last, and then the session's slot caches the reply if the client asked for that.

use std::time::Instant;

use flitfs_nfs::v4::{self, CompoundResults, NfsStat, OpResult, Opcode, Status};
use flitfs_rpc::Refusal;
use flitfs_rpc::server::Call;
use flitfs_runtime::pin_in_place;
use flitfs_xdr::Message;

use super::session::SequenceOutcome;
use super::{Compound, OpFailure, OpReply, V4, minor0};
use crate::export::RequestContext;
use crate::metrics::Event;
use crate::reply_cache::ConnectionId;

impl<'a> Compound<'a> {
    pub(super) async fn serve(
        v4: &'a V4,
        request: &'a RequestContext<'a>,
        connection: ConnectionId,
        call: &'a Call<'a>,
        out: &'a mut Message,
    ) -> Result<(), Refusal> {
        let mut arguments = call.arguments.clone();
        let header: v4::Compound = arguments.decode()?;
        if header.minor_version > MINOR_VERSION_MAX {
            request.log_refusal(format_args!(
                "NFSv4.{} is not served; mount with vers=4.2, 4.1, 4.0 or 3",
                header.minor_version
            ));
            out.put(&CompoundResults {
                status: NfsStat(Err(Status::MINOR_VERS_MISMATCH)),
                tag: header.tag,
                count: 0,
            });
            return Ok(());
        }
        let mut compound = Self {
            v4,
            request,
            call,
            minor_version: header.minor_version,
            count: header.count,
            begun: 0,
            current: None,
            saved: None,
            sequence_outcome: None,
            caller: None,
            change: None,
            must_cache_reply: false,
            machine_waiver: None,
            arguments,
            out,
        };
        if header.minor_version == 0 {
            return pin_in_place(|| compound.run_once(header.tag, connection)).await;
        }
        compound.run_all(header.tag).await;
        Ok(())
    }

    pub(super) async fn run_all(&mut self, tag: &[u8]) {
        let start = self.out.position();
        let count_at = self.out.put(&0u32).put(tag).position();
        self.out.put(&0u32);
        let mut status = NfsStat(Ok(()));
        let metrics = self.request.common.metrics.as_deref();
        while status.0.is_ok() && self.begun < self.count {
            self.begun += 1;
            let timer = metrics.map(|metrics| (metrics, Instant::now()));
            let opcode;
            (opcode, status) = self.run_next().await;
            if let Some(SequenceOutcome::Replay(results)) = &self.sequence_outcome {
                self.out.truncate(start);
                self.out.put(&**results);
                self.request.common.count(Event::ReplyCacheHit);
                return;
            }
            if let Some((metrics, start)) = timer {
                metrics.count_operation(opcode, start.elapsed(), status.0.is_err());
            }
        }
        self.out.patch(start, status.code());
        self.out.patch(count_at, self.begun);
        // A SEQUENCE that fails leaves its slot as it was (RFC 8881 §2.10.6.1.2).
        if let Some(SequenceOutcome::New(slot)) = self.sequence_outcome.take()
            && (self.begun > 1 || status.0.is_ok())
        {
            slot.finish(|| self.out.since(start).into_owned().ok());
        }
    }

    /// Runs one operation and appends its results.
    async fn run_next(&mut self) -> (Opcode, NfsStat) {
        let start = self.out.position();
        let (opcode, result) = match self.arguments.decode::<Opcode>() {
            Ok(opcode) if opcode.is_defined_in(self.minor_version) => {
                let status = NfsStat(Ok(()));
                self.out.put(&OpResult { opcode, status });
                (opcode, self.run_operation(opcode).await)
            }
            Ok(_) => (Opcode::ILLEGAL, Err(Status::OP_ILLEGAL.into())),
            Err(error) => (Opcode::ILLEGAL, Err(error.into())),
        };
        match result {
            Ok(()) => (opcode, NfsStat(Ok(()))),
            Err(failure) => {
                self.out.truncate(start);
                (opcode, self.put_failure(opcode, &failure))
            }
        }
    }

    async fn run_operation(&mut self, opcode: Opcode) -> OpReply {
        if self.minor_version == 0 {
            self.run_minor0(opcode).await?;
        } else {
            self.check_position(opcode)?;
            self.check_machine_waiver(opcode)?;
            self.dispatch(opcode).await?;
        }
        self.check_reply_room(0)
    }

    /// Checks that the operation may stand where it does in the call (RFC 8881 §18.46.3, and
    /// §18.34.3 for BIND_CONN_TO_SESSION).
    fn check_position(&self, opcode: Opcode) -> Result<(), Status> {
        let is_first = self.begun == 1;
        match opcode {
            _ if matches!(self.sequence_outcome, Some(SequenceOutcome::Uncached)) => {
                Err(Status::RETRY_UNCACHED_REP)
            }
            Opcode::SEQUENCE if is_first => Ok(()),
            Opcode::SEQUENCE => Err(Status::SEQUENCE_POS),
            Opcode::BIND_CONN_TO_SESSION if self.count > 1 => Err(Status::NOT_ONLY_OP),
            _ if !is_first => Ok(()),
            _ if !SESSIONLESS.contains(&opcode) => Err(Status::OP_NOT_IN_SESSION),
            _ if self.count > 1 => Err(Status::NOT_ONLY_OP),
            _ => Ok(()),
        }
    }

    fn put_failure(&mut self, opcode: Opcode, failure: &OpFailure) -> NfsStat {
        let status = match self.minor_version {
            0 => minor0::status(opcode, failure),
            _ => failure.status(),
        };
        tracing::debug!("{opcode:?} from {}: {status:?}", self.request.client());
        if let OpFailure::Full(limit) = failure {
            self.request.log_refusal(limit);
        }
        if status == Status::DELAY {
            let state = self.state();
            match self.client() {
                Ok(client) => state.recovery.note_delay(client, state.now()),
                Err(_) if self.minor_version == 0 => self.note_delay_on_host(),
                Err(_) => {}
            }
        }
        let status = NfsStat(Err(status));
        self.out.put(&OpResult { opcode, status });
        match (opcode, failure) {
            (_, OpFailure::WithBody(_, body)) => self.out.put(&**body),
            (Opcode::SETATTR, _) => self.out.put(&v4::Bitmap::EMPTY),
            (Opcode::READ | Opcode::READLINK, _) => self.out.skip_bulk(),
            _ => self.out,
        };
        status
    }
}

const MINOR_VERSION_MAX: u32 = 2;
/// The operations that may stand alone, without a SEQUENCE.
const SESSIONLESS: [Opcode; 5] = [
    Opcode::EXCHANGE_ID,
    Opcode::CREATE_SESSION,
    Opcode::DESTROY_SESSION,
    Opcode::DESTROY_CLIENTID,
    Opcode::BIND_CONN_TO_SESSION,
];
