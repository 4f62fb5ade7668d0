//! Sends and RDMA Writes, cut into packets and put together again. RC and UC do both alike, and
//! differ in what they do about a loss.

use bytes::Bytes;
use flitfs_runtime::{Buffer, Pool};

use super::Mtu;
use super::packet::{Operation, Position, SendExtension};
use crate::error::Status;
use crate::memory::MemoryTable;
use crate::work::{Completion, Segment, message_len};

/// A message to send.
pub(crate) struct Outbound {
    data: Bytes,
    kind: OutboundKind,
}

enum OutboundKind {
    Send(Option<SendExtension>),
    Write(Segment, Option<u32>),
}

impl Outbound {
    pub(crate) fn send(data: Bytes, extension: Option<SendExtension>) -> Result<Self, Status> {
        message_len(&data, u32::MAX)?;
        let kind = OutboundKind::Send(extension);
        Ok(Self { data, kind })
    }

    pub(crate) fn write(data: Bytes, to: Segment, immediate: Option<u32>) -> Result<Self, Status> {
        let len = message_len(&data, to.len)?;
        let kind = OutboundKind::Write(Segment { len, ..to }, immediate);
        Ok(Self { data, kind })
    }

    pub(crate) fn packets(&self, mtu: Mtu) -> u64 {
        mtu.packets(self.data.len())
    }

    /// The contents of its packet number `index`.
    pub(crate) fn packet(&self, index: u64, mtu: Mtu) -> (Operation, Bytes) {
        let start = index as usize * mtu.bytes();
        let end = self.data.len().min(start + mtu.bytes());
        let starts = start == 0;
        let ends = end == self.data.len();
        let position = Position::new(starts, ends);
        let operation = match self.kind {
            OutboundKind::Send(extension) => Operation::Send(position, extension.filter(|_| ends)),
            OutboundKind::Write(to, immediate) => {
                Operation::Write(position, starts.then_some(to), immediate.filter(|_| ends))
            }
        };
        (operation, self.data.slice(start..end))
    }
}

/// Takes the peer's messages, given their packets in order.
pub(crate) struct Inbound {
    mtu: Mtu,
    receive_bytes: usize,
    /// Receives are only counted; a buffer is taken when a message starts.
    receives_posted: usize,
    pool: Pool,
    /// The message whose first packet has come and whose last has not.
    partial: Option<PartialMessage>,
}

enum PartialMessage {
    Send { buffer: Buffer, len: usize },
    Write { whole: u32, rest: Segment },
}

impl Inbound {
    pub(crate) fn new(mtu: Mtu, receive_bytes: usize, receive_depth: usize, pool: Pool) -> Self {
        Self {
            mtu,
            receive_bytes,
            receives_posted: receive_depth,
            pool,
            partial: None,
        }
    }

    pub(crate) fn post_receive(&mut self) {
        self.receives_posted += 1;
    }

    /// Whether the packet is the one at which its message needs a receive, and there is none.
    pub(crate) fn lacks_receive_for(&self, operation: Operation) -> bool {
        self.receives_posted == 0
            && match operation {
                Operation::Send(position, _) => position.starts(),
                Operation::Write(_, _, immediate) => immediate.is_some(),
                _ => false,
            }
    }

    /// Places a packet. Check `lacks_receive_for` first. An error abandons its message.
    pub(crate) fn accept(
        &mut self,
        operation: Operation,
        payload: &[u8],
        memory: &mut MemoryTable,
    ) -> Result<Option<Completion>, Status> {
        let partial = self.partial.take();
        let completion = match operation {
            Operation::Send(position, extension) if position.fits(payload.len(), self.mtu) => self
                .receive(partial, position, payload)?
                .map(|data| received(data, extension, memory))
                .transpose()?,
            Operation::Write(position, target, immediate)
                if position.fits(payload.len(), self.mtu) =>
            {
                let len = self.write(partial, position, target, payload, memory)?;
                immediate.map(|immediate| Completion::Written { len, immediate })
            }
            _ => return Err(Status::InvalidRequest),
        };
        self.receives_posted -= usize::from(completion.is_some());
        Ok(completion)
    }

    /// Returns the message, if this ends it.
    fn receive(
        &mut self,
        partial: Option<PartialMessage>,
        position: Position,
        payload: &[u8],
    ) -> Result<Option<Bytes>, Status> {
        let capacity = self.receive_bytes;
        let (mut buffer, start) = match (partial, position) {
            (None, Position::Only) => (self.pool.take(capacity.min(payload.len())), 0),
            (None, Position::First) => (self.pool.take(capacity), 0),
            (Some(PartialMessage::Send { buffer, len }), Position::Middle | Position::Last) => {
                (buffer, len)
            }
            _ => return Err(Status::InvalidRequest),
        };
        let len = start + payload.len();
        buffer
            .get_mut(start..len)
            .ok_or(Status::ReceiveTooLong)?
            .copy_from_slice(payload);
        if !position.ends() {
            self.partial = Some(PartialMessage::Send { buffer, len });
            return Ok(None);
        }
        buffer.truncate(len);
        Ok(Some(buffer.freeze()))
    }

    /// Returns the length of the whole Write.
    fn write(
        &mut self,
        partial: Option<PartialMessage>,
        position: Position,
        target: Option<Segment>,
        payload: &[u8],
        memory: &mut MemoryTable,
    ) -> Result<u32, Status> {
        let (whole, rest) = match (partial, target) {
            (None, Some(target)) => (target.len, target),
            (Some(PartialMessage::Write { whole, rest }), None) => (whole, rest),
            _ => return Err(Status::InvalidRequest),
        };
        let len = payload.len() as u32;
        if len > rest.len || position.ends() != (len == rest.len) {
            return Err(Status::InvalidRequest);
        }
        // All that remains is checked each time: the region may have been revoked meanwhile.
        memory.write(rest, payload)?;
        if !position.ends() {
            let rest = rest.skip(len);
            self.partial = Some(PartialMessage::Write { whole, rest });
        }
        Ok(whole)
    }

    /// Whether no message is under way.
    pub(crate) fn is_idle(&self) -> bool {
        self.partial.is_none()
    }

    /// Forgets the message that is under way. Its receive serves the next.
    pub(crate) fn abandon(&mut self) {
        self.partial = None;
    }
}

fn received(
    data: Bytes,
    extension: Option<SendExtension>,
    memory: &mut MemoryTable,
) -> Result<Completion, Status> {
    let invalidated = match extension {
        None => None,
        Some(SendExtension::Invalidate(key)) => memory.invalidate(key).map(|()| Some(key))?,
        Some(SendExtension::Immediate(immediate)) => {
            return Ok(Completion::ReceivedImmediate { data, immediate });
        }
    };
    Ok(Completion::Received { data, invalidated })
}
