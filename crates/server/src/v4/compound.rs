//! Runs the operations of one COMPOUND (RFC 8881 §16.2), each decoded as its turn comes.

use std::time::Instant;

use flitfs_nfs::v4::{self, CompoundResults, NfsStat, OpResult, Opcode, Status};
use flitfs_rpc::Refusal;
use flitfs_rpc::server::Call;
use flitfs_xdr::{Decode, Decoder, Encode, Message};

use super::filehandle::Place;
use super::session::{Sequenced, Slot};
use super::{Failure, Reply, V4};
use crate::export::RequestContext;
use crate::metrics::Event;

/// One call being served.
pub(super) struct Compound<'a> {
    pub(super) v4: &'a V4,
    pub(super) request: &'a RequestContext<'a>,
    pub(super) call: &'a Call<'a>,
    pub(super) minor_version: u32,
    /// How many operations the call has.
    pub(super) count: u32,
    /// How many of them have begun, the running one included.
    pub(super) begun: u32,
    pub(super) current: Option<Place>,
    pub(super) saved: Option<Place>,
    /// What SEQUENCE made of the call.
    pub(super) sequenced: Option<Sequenced>,
    arguments: Decoder<'a>,
    out: &'a mut Message,
}

impl<'a> Compound<'a> {
    pub(super) async fn serve(
        v4: &'a V4,
        request: &'a RequestContext<'a>,
        call: &'a Call<'a>,
        out: &'a mut Message,
    ) -> Result<(), Refusal> {
        let mut arguments = call.arguments.clone();
        let header: v4::Compound = arguments.decode()?;
        if !MINOR_VERSIONS.contains(&header.minor_version) {
            request.log_refusal(format_args!(
                "NFSv4.{} is not served; mount with vers=4.2, 4.1 or 3",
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
            sequenced: None,
            arguments,
            out,
        };
        compound.run_all(header.tag).await;
        Ok(())
    }

    async fn run_all(&mut self, tag: &[u8]) {
        let start = self.out.position();
        let count_at = self.out.put(&0u32).put(tag).position();
        self.out.put(&0u32);
        let mut status = NfsStat(Ok(()));
        let metrics = self.request.shared.metrics.as_deref();
        while status.0.is_ok() && self.begun < self.count {
            self.begun += 1;
            let timer = metrics.map(|metrics| (metrics, Instant::now()));
            let opcode;
            (opcode, status) = self.run_next().await;
            if let Some(Sequenced::Replay(results)) = &self.sequenced {
                self.out.truncate(start);
                self.out.put(&**results);
                self.request.shared.count(Event::ReplyCacheHit);
                return;
            }
            if let Some((metrics, start)) = timer {
                metrics.count_operation(opcode, start.elapsed(), status.0.is_err());
            }
        }
        self.out.patch(start, status.code());
        self.out.patch(count_at, self.begun);
        // A SEQUENCE that fails leaves its slot as it was (RFC 8881 §2.10.6.1.2).
        if let Some(Sequenced::Fresh(slot)) = self.sequenced.take()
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
                (opcode, self.attempt(opcode).await)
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

    async fn attempt(&mut self, opcode: Opcode) -> Reply {
        self.check_position(opcode)?;
        self.dispatch(opcode).await?;
        self.check_room(0)
    }

    /// RFC 8881 §18.46.3, and §18.34.3 for BIND_CONN_TO_SESSION.
    fn check_position(&self, opcode: Opcode) -> Result<(), Status> {
        let is_first = self.begun == 1;
        match opcode {
            _ if matches!(self.sequenced, Some(Sequenced::Uncached)) => {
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

    fn put_failure(&mut self, opcode: Opcode, failure: &Failure) -> NfsStat {
        let status = failure.status();
        tracing::debug!("{opcode:?} from {}: {status:?}", self.request.client());
        if let Failure::Full(limit) = failure {
            self.request.log_refusal(limit);
        }
        if let (Status::DELAY, Ok(client)) = (status, self.client()) {
            let state = self.state();
            state.recovery.note_delay(client, state.now());
        }
        let status = NfsStat(Err(status));
        self.out.put(&OpResult { opcode, status });
        match (opcode, failure) {
            (_, Failure::WithBody(_, body)) => self.out.put(&**body),
            (Opcode::SETATTR, _) => self.out.put(&v4::Bitmap::EMPTY),
            (Opcode::READ | Opcode::READLINK, _) => self.out.skip_bulk(),
            _ => self.out,
        };
        status
    }

    /// Checks that the session allows a reply that is longer by `bytes`, and can then still fail.
    fn check_room(&self, bytes: usize) -> Reply {
        let check = |slot: &Slot| slot.check_reply(self.bytes_taken() + bytes);
        Ok(self.slot().map_or(Ok(()), check)?)
    }

    /// How many more bytes of results the running operation may have.
    pub(super) fn room(&self) -> usize {
        let bytes_max = self.slot().map_or(usize::MAX, Slot::reply_bytes_max);
        bytes_max.saturating_sub(self.bytes_taken())
    }

    fn bytes_taken(&self) -> usize {
        self.out.len() + if self.is_last() { 0 } else { FAILURE_BYTES }
    }

    pub(super) fn slot(&self) -> Result<&Slot, Status> {
        match &self.sequenced {
            Some(Sequenced::Fresh(slot)) => Ok(slot),
            _ => Err(Status::OP_NOT_IN_SESSION),
        }
    }
}

/// What an operation's handler is given, and may ask about the call.
impl<'a> Compound<'a> {
    pub(super) fn arguments<A: Decode<'a>>(&mut self) -> Reply<A> {
        Ok(self.arguments.decode()?)
    }

    pub(super) fn put_results(&mut self, results: &impl Encode) -> Reply {
        self.out.put(results);
        Ok(())
    }

    /// Comes before an effect, which must not turn into a failure for want of room to report it.
    /// A client that has ended may have no more effects.
    pub(super) fn prepare_change(&mut self) -> Reply {
        for place in self.current.iter_mut().chain(&mut self.saved) {
            place.attributes = None;
        }
        if let Some(Sequenced::Fresh(slot)) = &mut self.sequenced {
            slot.begin_change(self.current.as_ref().map(|place| &place.id))?;
        }
        self.check_room(CHANGE_RESULTS_BYTES_MAX)
    }

    pub(super) fn is_last(&self) -> bool {
        self.begun == self.count
    }

    /// Whether at most a GETATTR follows.
    pub(super) fn ends_at_once(&self) -> bool {
        match self.count - self.begun {
            0 => true,
            1 => self.arguments.clone().decode() == Ok(Opcode::GETATTR),
            _ => false,
        }
    }
}

const MINOR_VERSIONS: [u32; 2] = [1, 2];
/// The operations that may stand alone, without a SEQUENCE.
const SESSIONLESS: [Opcode; 5] = [
    Opcode::EXCHANGE_ID,
    Opcode::CREATE_SESSION,
    Opcode::DESTROY_SESSION,
    Opcode::DESTROY_CLIENTID,
    Opcode::BIND_CONN_TO_SESSION,
];
/// Opcode, status, and SETATTR's empty bitmap.
const FAILURE_BYTES: usize = 12;
/// The longest results of an operation that has an effect: OPEN with a delegation, EXCHANGE_ID.
const CHANGE_RESULTS_BYTES_MAX: usize = 128;
