//! Work that waits for the send queue, and how it becomes work requests.
//!
//! Bulk data in a block of the pool is transferred in place. Other bytes, and all bytes while no
//! locked memory can be borrowed, go in pieces: outward through the connection's ring, inward
//! through a short registration that is charged to its reserve. Work only ever waits for an earlier
//! request of the same connection, and is tried again when that request completes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::budget::MemlockBudget;
use super::ffi::{DmaBuffer, MrAccess, Payload, RegisteredRange};
use super::resources::{DeviceResources, PIECE_BYTES};
use crate::error::{Error, Status};
use crate::work::{Key, Memory, Segment};

pub(super) enum Transfer {
    Send {
        id: u64,
        data: Bytes,
        invalidate: Option<Key>,
    },
    /// What remains of a Write.
    Write {
        data: Bytes,
        to: Segment,
    },
    /// What remains of one part of a Read. The buffer is free again when all parts have completed.
    Read {
        into: Arc<DmaBuffer>,
        offset: usize,
        from: Segment,
    },
    Bind(Key),
    Unbind(Key),
    /// An empty Write or Read, which completes only if the peer is alive.
    KeepAlive,
}

enum Progress {
    Blocked,
    Partial,
    Done,
}

impl DeviceResources {
    /// Posts, as one chain, as much of `waiting` as there is room for.
    pub(super) fn post(&mut self, waiting: &mut VecDeque<Transfer>) -> Result<(), Error> {
        while self.qp.has_room()
            && let Some(transfer) = waiting.front_mut()
        {
            match self.chain(transfer)? {
                Progress::Blocked => break,
                Progress::Partial => {}
                Progress::Done => drop(waiting.pop_front()),
            }
        }
        Ok(self.qp.post_chain()?)
    }

    /// Chains at most one request.
    fn chain(&mut self, transfer: &mut Transfer) -> Result<Progress, Error> {
        match transfer {
            Transfer::Send {
                id,
                data,
                invalidate,
            } => return self.send(*id, data, *invalidate),
            Transfer::Write { data, to } => return self.write(data, to),
            Transfer::Read { into, offset, from } => return self.read(into, offset, from),
            Transfer::Bind(key) => self.qp.bind_window(*key),
            // The peer may have invalidated the key already, and a key must not be invalidated
            // twice.
            Transfer::Unbind(key) if self.qp.close_window(*key) => {}
            Transfer::Unbind(key) => self.qp.unbind_window(*key),
            // An iWARP device completes a Write without hearing from the peer.
            Transfer::KeepAlive if self.qp.limits().completes_without_ack() && self.may_read => {
                self.qp.read(None, Segment::EMPTY);
            }
            Transfer::KeepAlive => return self.write(&mut Bytes::new(), &mut { Segment::EMPTY }),
        }
        Ok(Progress::Done)
    }

    fn send(&mut self, id: u64, data: &Bytes, invalidate: Option<Key>) -> Result<Progress, Error> {
        if data.len() > self.qp.limits().message_bytes {
            return Err(Error::Failed(Status::LocalLength));
        }
        let payload = match self.in_place(data) {
            Some(range) => Payload::InPlace(range),
            None if data.len() <= self.qp.sizes().outbound_bytes => Payload::Copy(data),
            // A Send cannot go in pieces.
            None => {
                let pool = &self.domain.pool;
                let source = if pool.has_own_pages() {
                    pool.copy_from(data).freeze()
                } else {
                    data.clone()
                };
                let dma = DmaBuffer::new(Memory::Readable(source));
                match self.pin(&dma, dma.addresses(), MrAccess::Source, None)? {
                    Some(range) => Payload::InPlace(range),
                    None if self.qp.outstanding() > 0 => return Ok(Progress::Blocked),
                    None => return Err(MemlockBudget::of_process().shortage(2 * data.len())),
                }
            }
        };
        Ok(if self.qp.send(id, payload, invalidate) {
            Progress::Done
        } else {
            Progress::Blocked
        })
    }

    fn write(&mut self, data: &mut Bytes, to: &mut Segment) -> Result<Progress, Error> {
        if data.len() > to.len as usize {
            return Err(Error::Failed(Status::LocalLength));
        }
        let message = data.slice(..data.len().min(self.qp.limits().message_bytes));
        let (len, payload) = match self.in_place(&message) {
            Some(range) => (range.len(), Payload::InPlace(range)),
            None => {
                let len = message.len().min(PIECE_BYTES);
                (len, Payload::Copy(&message[..len]))
            }
        };
        if !self.qp.write(payload, *to) {
            return Ok(Progress::Blocked);
        }
        data.advance(len);
        *to = to.skip(len as u32);
        Ok(Progress::with_rest(data.len()))
    }

    fn read(
        &mut self,
        into: &Arc<DmaBuffer>,
        offset: &mut usize,
        from: &mut Segment,
    ) -> Result<Progress, Error> {
        if !self.may_read {
            return Err(Error::Failed(Status::ReadsNotOffered));
        }
        let len = (from.len as usize).min(self.qp.limits().message_bytes);
        let start = into.addresses().start + *offset;
        let Some(range) = self.read_buffer(into, start..start + len)? else {
            return Ok(Progress::Blocked);
        };
        let len = range.len();
        self.qp.read(Some(range), *from);
        *offset += len;
        *from = from.skip(len as u32);
        Ok(Progress::with_rest(from.len as usize))
    }

    /// As much of the start of `addresses` as can be pinned now.
    fn read_buffer(
        &self,
        dma: &Arc<DmaBuffer>,
        addresses: Range<usize>,
    ) -> Result<Option<RegisteredRange>, Error> {
        let access = if self.qp.limits().exposes_read_buffers() {
            MrAccess::Remote(dma)
        } else if let Some(block) = self.domain.block(&addresses) {
            return Ok(Some(RegisteredRange::new(dma, addresses, block)));
        } else {
            MrAccess::Local
        };
        let piece = addresses.start..addresses.end.min(addresses.start + PIECE_BYTES);
        match self.pin(dma, addresses, access, None)? {
            // Requests that end soon will free more than a piece.
            None if self.qp.is_reading() => Ok(None),
            None => self.pin(dma, piece, access, Some(&self.transfer_reserve)),
            whole => Ok(whole),
        }
    }

    /// `data` as a range to send in place, if it is in a registered block and too long to copy.
    fn in_place(&self, data: &Bytes) -> Option<RegisteredRange> {
        let addresses = data.as_ptr_range();
        let addresses = addresses.start.addr()..addresses.end.addr();
        let block = (data.len() > COPY_BYTES_MAX).then(|| self.domain.block(&addresses))??;
        let dma = DmaBuffer::new(Memory::Readable(data.clone()));
        Some(RegisteredRange::new(&dma, addresses, block))
    }

    /// Registers `addresses` for as long as the returned range lives.
    pub(super) fn pin(
        &self,
        dma: &Arc<DmaBuffer>,
        addresses: Range<usize>,
        access: MrAccess<'_>,
        reserve: Option<&MemlockBudget>,
    ) -> Result<Option<RegisteredRange>, Error> {
        let registration = self.domain.register(addresses.clone(), access, reserve)?;
        Ok(registration.map(|registration| RegisteredRange::new(dma, addresses, registration)))
    }
}

impl Progress {
    fn with_rest(bytes: usize) -> Self {
        if bytes == 0 {
            Self::Done
        } else {
            Self::Partial
        }
    }
}

/// Copying a page takes about as long as finding its registration.
const COPY_BYTES_MAX: usize = 4096;
