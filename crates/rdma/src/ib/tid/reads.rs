//! Both ends of TID RDMA READ.
//!
//! RC treats each segment as a Read of its own, with one ordinary PSN for each data packet, and
//! recovers from loss as for any Read. Every request says in full where its data is to go, so the
//! responder keeps nothing from one to the next.

use bytes::Bytes;

use super::flow::Flow;
use super::list::TidList;
use super::opfn::TidParams;
use super::pool::TidAllocator;
use crate::error::Status;
use crate::ib::packet::{Aeth, FlowStart, Kdeth, Operation, Packet, Tid, TidKind};
use crate::ib::{Mtu, Psn};
use crate::work::Segment;

/// The segments that a requester has asked for, each with the ordinary number of its first packet.
pub(crate) struct ReadRequester {
    params: TidParams,
    flow: Flow<u64>,
}

impl ReadRequester {
    pub(crate) fn new(params: TidParams, allocator: TidAllocator, mtu: Mtu) -> Self {
        let flow = Flow::new(allocator, mtu);
        Self { params, flow }
    }

    /// The request for the segment `from`, which starts at ordinary number `first`, from packet
    /// `number` on. `None` while it has to wait for resources.
    pub(crate) fn request(
        &mut self,
        from: Segment,
        first: u64,
        number: u64,
    ) -> Option<(Operation, Bytes)> {
        if self
            .flow
            .segments
            .iter()
            .all(|segment| segment.item != first)
        {
            // Later segments must not hold the resources that this earlier one needs.
            if self
                .flow
                .segments
                .back()
                .is_some_and(|last| last.item > first)
            {
                self.flow.clear();
            }
            self.flow.map(from.len, self.params.reads_max, first).ok()?;
        }
        let segment = self
            .flow
            .segments
            .iter()
            .find(|segment| segment.item == first)?;
        let placement = segment.list.locate(number - first)?;
        let start = self.flow.start(segment.numbers.start + (number - first));
        let kind = TidKind::ReadRequest(from.skip(placement.range.start as u32), start);
        let kdeth = Kdeth {
            offset: placement.kdeth.offset,
            ..Kdeth::default()
        };
        Some((
            self.params.operation(None, kdeth, kind),
            segment.list.payload_from(&placement),
        ))
    }

    /// Whether to take `packet` as ordinary number `number`, which is the next one missing. It may
    /// be for a mapping that was given up.
    pub(crate) fn expects(
        &self,
        number: u64,
        tid: Tid,
        packet: &Packet<&[u8]>,
    ) -> Result<bool, Status> {
        let Some(segment) = self
            .flow
            .segments
            .front()
            .filter(|oldest| oldest.item <= number)
        else {
            return Ok(false);
        };
        let index = number - segment.item;
        let expected = self.flow.start(segment.numbers.start + index);
        if expected.qp != tid.qp || expected.psn != packet.psn {
            return Ok(false);
        }
        match segment.list.locate(index) {
            Some(placement) if placement.fits(tid.kdeth, packet.payload) => Ok(true),
            _ => Err(Status::BadResponse),
        }
    }

    /// Frees the segment of a Read that ended with ordinary number `last`, if it had one.
    pub(crate) fn finish(&mut self, last: u64) -> bool {
        let is_mapped = self
            .flow
            .segments
            .front()
            .is_some_and(|oldest| oldest.item <= last);
        if is_mapped {
            self.flow.unmap_oldest();
        }
        is_mapped
    }

    /// Frees all segments. Those that are asked for again are mapped again.
    pub(crate) fn release(&mut self) {
        self.flow.clear();
    }
}

/// What remains of the response to one request.
pub(crate) struct TidReadResponse {
    params: TidParams,
    pub(crate) rest: Segment,
    list: TidList,
    /// The next packet's number in the list, and its address.
    index: u64,
    next: FlowStart,
}

impl TidReadResponse {
    /// `None` for an invalid request. A repeated request may start part-way into its first entry.
    pub(crate) fn new(params: TidParams, tid: Tid, list: &[u8], mtu: Mtu) -> Option<Self> {
        let TidKind::ReadRequest(rest, next) = tid.kind else {
            return None;
        };
        let offset = tid.kdeth.offset;
        let len = rest
            .len
            .checked_add(offset)
            .filter(|&len| len <= params.segment_bytes)?;
        let list = TidList::parse(list, len, mtu)?;
        let index = u64::from(offset) / mtu.bytes() as u64;
        let stream = Self {
            params,
            rest,
            list,
            index,
            next,
        };
        (stream.list.locate(index)?.kdeth.offset == offset).then_some(stream)
    }

    pub(crate) fn packets(&self) -> u64 {
        self.list.packets() - self.index
    }

    /// The flow PSN, operation and source of the next packet, which has the ordinary PSN `psn`.
    pub(crate) fn next(&mut self, aeth: Aeth, psn: Psn) -> Option<(Psn, Operation, Segment)> {
        let placement = self.list.locate(self.index)?;
        let start = self.next;
        let part = self.rest.take(placement.range.len() as u32);
        self.rest = self.rest.skip(part.len);
        self.index += 1;
        self.next.psn = start.psn + 1;
        let kind = TidKind::ReadResponse(aeth, psn);
        Some((
            start.psn,
            self.params.operation(Some(start.qp), placement.kdeth, kind),
            part,
        ))
    }
}
