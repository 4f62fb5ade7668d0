//! The state of one running COMPOUND, which every operation's handler works on.

use std::sync::Arc;

use flitfs_fs::Attributes;
use flitfs_nfs::v4::{Opcode, Stateid, Status};
use flitfs_rpc::server::{Call, Demand};
use flitfs_xdr::{Decode, Decoder, Encode, Message};

use super::session::{SequenceOutcome, SlotGuard};
use super::{OpReply, V4};
use crate::export::{Entry, FileId, RequestContext, Waiver};
use crate::state::{Client, RunningChange, State};

/// One COMPOUND that is being served.
pub(super) struct Compound<'a> {
    pub(super) v4: &'a V4,
    pub(super) request: &'a RequestContext<'a>,
    pub(super) call: &'a Call<'a>,
    pub(super) minor_version: u32,
    /// How many operations the call has.
    pub(super) count: u32,
    /// How many operations have begun, the running one included.
    pub(super) begun: u32,
    pub(super) current: Option<Filehandle>,
    pub(super) saved: Option<Filehandle>,
    /// The outcome of the call's SEQUENCE, once that has run.
    pub(super) sequence_outcome: Option<SequenceOutcome>,
    /// In NFSv4.0, the client that an operation has named last.
    pub(super) caller: Option<RunningCall>,
    /// The client's latest change, which counts as running until the next one or the end of the
    /// call.
    pub(super) change: Option<RunningChange>,
    /// In NFSv4.0, whether the call has run an operation that must not run again.
    pub(super) must_cache_reply: bool,
    /// Set while the current file is one that only the client's machine credential has reached.
    pub(super) machine_waiver: Option<Waiver<'a>>,
    /// The part of the call that is not yet decoded.
    pub(super) arguments: Decoder<'a>,
    pub(super) out: &'a mut Message,
}

impl<'a> Compound<'a> {
    pub(super) fn state(&self) -> &'a State {
        &self.v4.state
    }

    /// The client in whose session the call runs, or which an NFSv4.0 operation has named.
    pub(super) fn client(&self) -> Result<&Arc<Client>, Status> {
        match &self.caller {
            Some(call) => Ok(call.client()),
            None => Ok(self.slot()?.client()),
        }
    }

    pub(super) fn current(&self) -> Result<&Filehandle, Status> {
        self.current.as_ref().ok_or(Status::NOFILEHANDLE)
    }

    pub(super) fn current_mut(&mut self) -> Result<&mut Filehandle, Status> {
        self.current.as_mut().ok_or(Status::NOFILEHANDLE)
    }

    pub(super) fn saved(&self) -> Result<&Filehandle, Status> {
        self.saved.as_ref().ok_or(Status::NOFILEHANDLE)
    }

    /// Checks that the reply may grow by `bytes`, with room left for the next operation to fail.
    pub(super) fn check_reply_room(&self, bytes: usize) -> OpReply {
        let bytes = self.bytes_taken() + bytes;
        match self.slot() {
            Ok(slot) => Ok(slot.check_reply(bytes)?),
            Err(_) if bytes > SESSIONLESS_REPLY_BYTES_MAX => Err(Status::REP_TOO_BIG.into()),
            Err(_) => Ok(()),
        }
    }

    /// How many more bytes of results the running operation may have.
    pub(super) fn reply_room(&self) -> usize {
        let bytes_max = self
            .slot()
            .map_or(SESSIONLESS_REPLY_BYTES_MAX, SlotGuard::reply_bytes_max);
        bytes_max.saturating_sub(self.bytes_taken())
    }

    fn bytes_taken(&self) -> usize {
        self.out.len() + if self.is_last() { 0 } else { FAILURE_BYTES }
    }

    pub(super) fn slot(&self) -> Result<&SlotGuard, Status> {
        match &self.sequence_outcome {
            Some(SequenceOutcome::New(slot)) => Ok(slot),
            _ => Err(Status::OP_NOT_IN_SESSION),
        }
    }

    pub(super) fn arguments<A: Decode<'a>>(&mut self) -> OpReply<A> {
        Ok(self.arguments.decode()?)
    }

    pub(super) fn put_results(&mut self, results: &impl Encode) -> OpReply {
        self.out.put(results);
        Ok(())
    }

    /// Prepares for an operation that has an effect. It forgets the cached attributes, and refuses
    /// a client that has ended. It also checks the room for the results now, because the operation
    /// must not fail for want of that once it has had its effect.
    pub(super) fn prepare_change(&mut self) -> OpReply {
        for filehandle in self.current.iter_mut().chain(&mut self.saved) {
            filehandle.attributes = None;
        }
        self.change = match (self.client(), &self.current) {
            (Ok(client), Some(filehandle)) => Some(client.begin_change(&filehandle.id)?),
            _ => None,
        };
        self.check_reply_room(CHANGE_RESULTS_BYTES_MAX)
    }

    pub(super) fn is_last(&self) -> bool {
        self.begun == self.count
    }

    /// Whether the running operation is followed by nothing, or by just a GETATTR.
    pub(super) fn at_most_getattr_follows(&self) -> bool {
        match self.count - self.begun {
            0 => true,
            1 => self.arguments.clone().decode() == Ok(Opcode::GETATTR),
            _ => false,
        }
    }
}

/// The current or the saved filehandle. It is resolved to a file only by the operations that need
/// that.
#[derive(Clone, Copy)]
pub(super) struct Filehandle {
    pub(super) id: FileId,
    /// The current stateid, which [`Stateid::CURRENT`] stands for.
    pub(super) stateid: Option<Stateid>,
    /// The file's attributes, if this call has just seen them and has changed nothing since.
    pub(super) attributes: Option<Attributes>,
}

impl From<FileId> for Filehandle {
    fn from(id: FileId) -> Self {
        Self {
            id,
            stateid: None,
            attributes: None,
        }
    }
}

impl From<Entry> for Filehandle {
    fn from(entry: Entry) -> Self {
        Self {
            attributes: Some(entry.attributes),
            ..entry.id.into()
        }
    }
}

/// Counts as a running call of its client until it is dropped. In a session, the [`SlotGuard`] does
/// this.
pub(super) struct RunningCall(Arc<Client>);

impl RunningCall {
    /// This renews the client's lease.
    pub(super) fn begin(client: &Arc<Client>) -> Self {
        client.lease.begin_call();
        Self(client.clone())
    }

    pub(super) fn client(&self) -> &Arc<Client> {
        &self.0
    }
}

impl Drop for RunningCall {
    fn drop(&mut self) {
        self.0.lease.end_call();
    }
}

/// The longest reply outside a session, with its RPC header. A call reserves no more memory than
/// this.
const SESSIONLESS_REPLY_BYTES_MAX: usize = Demand::UNKNOWN.reply_bytes;
/// The longest results of an operation that fails at once: its opcode, its status, and SETATTR's
/// empty bitmap.
const FAILURE_BYTES: usize = 12;
/// The longest results of an operation that has an effect, which are those of OPEN with a
/// delegation and of EXCHANGE_ID.
const CHANGE_RESULTS_BYTES_MAX: usize = 128;
