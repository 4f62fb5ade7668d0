//! Putting a COMPOUND together, and taking its reply apart.

use std::io;

use flitfs_nfs::v4::{self, Bitmap, OpResult, Opcode, Operation, Status};
use flitfs_rpc::Procedure;
use flitfs_rpc::client::{Delivery, Layout, Reply, ReplySize};
use flitfs_xdr::{Decode, Decoder, Message};

use super::attributes;
use crate::connection::{Connection, decode};
use crate::credential::Credential;
use crate::model::{ChangeOutcome, Handle, Node};
use crate::{Cause, Metadata};

pub(super) const PROCEDURE: Procedure = Procedure {
    program: v4::PROGRAM,
    version: v4::VERSION,
    number: v4::COMPOUND,
};

/// The operations of a call, without its SEQUENCE.
pub(super) struct Compound {
    operations: Message,
    count: u32,
    reply_bytes: usize,
    data_bytes: Option<usize>,
    layout: Layout,
    /// The position of the operation that must not run twice.
    change: Option<u32>,
    /// Whether the call may have run already, with a reply that the server no longer has.
    pub(super) may_have_run: bool,
    /// The user to call as, if not the connection's own.
    pub(super) credential: Option<Credential>,
}

impl Compound {
    pub(super) fn new() -> Self {
        Self {
            operations: Message::new(),
            count: 0,
            reply_bytes: RESULT_BYTES_MAX,
            data_bytes: None,
            layout: Layout::default(),
            change: None,
            may_have_run: false,
            credential: None,
        }
    }

    pub(super) fn at(file: Handle) -> Self {
        Self::new().then(&v4::PutFh(file))
    }

    pub(super) fn with_credential(mut self, credential: &Credential) -> Self {
        self.credential = Some(credential.clone());
        self
    }

    pub(super) fn with_layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }

    /// Adds an operation that does no harm if it runs again.
    pub(super) fn then<O: Operation>(mut self, operation: &O) -> Self {
        self.operations.put(&O::OPCODE).put(operation);
        self.count += 1;
        self.expecting(RESULT_BYTES_MAX)
    }

    /// Adds the operation that is to run exactly once. The server keeps the reply for a
    /// retransmission, and once this operation has succeeded the call is not made again, whatever
    /// fails later.
    pub(super) fn then_once(mut self, operation: &impl Operation) -> Self {
        self.change = Some(self.count);
        self.then(operation)
    }

    /// Asks for the current file's attributes.
    pub(super) fn then_getattr(self, wanted: Bitmap) -> Self {
        self.then(&v4::GetAttr(wanted))
            .expecting(attributes::BYTES_MAX)
    }

    /// Asks for the current file's handle and attributes.
    pub(super) fn then_getfh_getattr(self, wanted: Bitmap) -> Self {
        let with_handle = self.then(&v4::GetFh).expecting(Handle::BYTES_MAX);
        with_handle.then_getattr(wanted)
    }

    /// Asks which of the `wanted` rights the user has on the current file, and for its attributes.
    pub(super) fn then_access_getattr(self, wanted: u32) -> Self {
        self.then(&v4::Access(wanted))
            .then_getattr(attributes::METADATA)
    }

    /// Makes room for more results than most operations have.
    pub(super) fn expecting(mut self, bytes: usize) -> Self {
        self.reply_bytes += bytes;
        self
    }

    /// Makes room for the data of a READ.
    pub(super) fn expecting_data(mut self, bytes: usize) -> Self {
        self.data_bytes = Some(bytes);
        self
    }

    pub(super) fn has_change(&self) -> bool {
        self.change.is_some()
    }

    /// Whether the operation of [`Self::then_once`] ran, given how many succeeded, counting
    /// SEQUENCE.
    pub(super) fn has_changed(&self, successes: u32) -> bool {
        self.change.is_some_and(|position| successes > position + 1)
    }

    pub(super) fn reply_size(&self) -> ReplySize {
        let size = ReplySize::new(self.reply_bytes).with_layout(self.layout);
        match self.data_bytes {
            Some(bytes) => size.with_bulk(bytes),
            None => size,
        }
    }

    /// The arguments of the procedure.
    pub(super) fn encode(&self, minor_version: u32, sequence: Option<&v4::Sequence>) -> Message {
        let mut message = Message::new();
        message.put(&v4::Compound {
            tag: b"",
            minor_version,
            count: self.count + u32::from(sequence.is_some()),
        });
        if let Some(sequence) = sequence {
            message.put(&Opcode::SEQUENCE).put(sequence);
        }
        message.put(&self.operations);
        message
    }
}

/// The reply to a COMPOUND.
pub(super) struct CompoundReply<'l> {
    reply: Reply,
    connection: &'l Connection,
    /// Why the last operation that ran failed, if it did.
    pub(super) status: Option<Status>,
    /// How many operations succeeded.
    pub(super) successes: u32,
    /// The epoch of the session that carried the call.
    pub(super) epoch: u64,
    pub(super) may_be_second_run: bool,
    /// Whether SEQUENCE says that the server has revoked some of the client's state.
    pub(super) reports_revocation: bool,
    /// The user who made the call.
    pub(super) uid: u32,
}

impl<'l> CompoundReply<'l> {
    pub(super) fn new(reply: Reply, connection: &'l Connection, epoch: u64) -> Result<Self, Cause> {
        let header: v4::CompoundResults = decode(&reply)?;
        let status = header.status.0.err();
        Ok(Self {
            successes: header.count.saturating_sub(status.is_some().into()),
            reply,
            connection,
            status,
            epoch,
            may_be_second_run: false,
            reports_revocation: false,
            uid: connection.credential.uid(),
        })
    }

    pub(super) fn results(&self) -> Result<Results<'_>, Cause> {
        let mut decoder = self.reply.decoder();
        let header: v4::CompoundResults = decoder.decode()?;
        Ok(Results {
            decoder,
            left: header.count,
            answer: self,
        })
    }

    /// How the reply came over RDMA.
    pub(super) fn delivery(&self) -> Delivery {
        self.reply.delivery().unwrap_or_default()
    }

    /// Fails unless every operation succeeded.
    pub(super) fn check(&self) -> Result<(), Cause> {
        self.status.map_or(Ok(()), |status| Err(self.cause(status)))
    }

    /// Whether the server does not honour a stateid of the call.
    pub(super) fn rejects_stateid(&self) -> bool {
        self.status.is_some_and(rejects_stateid)
    }

    pub(super) fn outcome<T>(&self, result: Result<T, Cause>) -> ChangeOutcome<T> {
        ChangeOutcome {
            result,
            may_be_second_run: self.may_be_second_run,
        }
    }

    fn cause(&self, status: Status) -> Cause {
        match status {
            Status::ROFS => Cause::ReadOnly,
            Status::ACCESS => Cause::Denied(self.uid),
            Status::PERM => Cause::NotPermitted(self.uid),
            Status::WRONGSEC => Cause::WrongSecurity {
                used: self.connection.security.flavor(),
                accepted: Vec::new(),
            },
            Status::GRACE => Cause::GracePeriod,
            Status::MINOR_VERS_MISMATCH => Cause::NoVersion,
            status => Cause::Io(io::Error::new(status.kind(), status)),
        }
    }
}

pub(super) fn rejects_stateid(status: Status) -> bool {
    use Status as S;
    matches!(
        status,
        S::BAD_STATEID | S::STALE_STATEID | S::EXPIRED | S::ADMIN_REVOKED | S::DELEG_REVOKED
    )
}

/// The results of a COMPOUND that have not been read yet.
pub(super) struct Results<'r> {
    decoder: Decoder<'r>,
    left: u32,
    answer: &'r CompoundReply<'r>,
}

impl<'r> Results<'r> {
    /// The results of the next `O`, or why it or an earlier operation failed. Only SEQUENCE and
    /// operations that only set or save a filehandle are skipped.
    pub(super) fn take<O: Operation>(&mut self) -> Result<O::Ok<'r>, Cause> {
        while self.left > 0 {
            self.left -= 1;
            let OpResult { opcode, status } = self.decoder.decode()?;
            let is_filehandle_operation = FILEHANDLE_OPERATIONS.contains(&opcode);
            match status.0 {
                // This is how Linux and flitfs enforce `secure`.
                Err(Status::PERM) if is_filehandle_operation || opcode == Opcode::GETATTR => {
                    let refusal = self.answer.connection.port_refusal();
                    return Err(refusal.unwrap_or_else(|| self.answer.cause(Status::PERM)));
                }
                Err(status) => return Err(self.answer.cause(status)),
                Ok(()) if opcode == O::OPCODE => return Ok(self.decoder.decode()?),
                Ok(()) if opcode == Opcode::SEQUENCE => {
                    self.decoder.decode::<v4::SequenceOk>()?;
                }
                Ok(()) if is_filehandle_operation => {}
                Ok(()) => break,
            }
        }
        self.answer.check()?;
        Err(Cause::Protocol("a COMPOUND has the wrong results"))
    }

    /// The results that follow the status of an operation for which [`Self::take`] has just failed.
    pub(super) fn take_failure<T: Decode<'r>>(&mut self) -> Result<T, Cause> {
        Ok(self.decoder.decode()?)
    }

    /// What [`Compound::then_getattr`] asked for.
    pub(super) fn take_metadata(&mut self) -> Result<Metadata, Cause> {
        let metadata = attributes::metadata(&self.take::<v4::GetAttr>()?);
        metadata.ok_or(Cause::Protocol("attributes are missing or impossible"))
    }

    /// What [`Compound::then_access_getattr`] asked for.
    pub(super) fn take_access_metadata(&mut self) -> Result<(u32, Metadata), Cause> {
        Ok((self.take::<v4::Access>()?.access, self.take_metadata()?))
    }

    /// What [`Compound::then_getfh_getattr`] asked for.
    pub(super) fn take_node(&mut self) -> Result<Node, Cause> {
        let handle = self.take::<v4::GetFh>()?;
        Ok(Node::new(handle, self.take_metadata()?))
    }
}

const FILEHANDLE_OPERATIONS: [Opcode; 4] = [
    Opcode::PUTFH,
    Opcode::PUTROOTFH,
    Opcode::SAVEFH,
    Opcode::LOOKUP,
];
/// Room for the reply's header and SEQUENCE, or for any results of a fixed size.
const RESULT_BYTES_MAX: usize = 64;
