//! TID RDMA, Omni-Path's way to move large Writes and Reads, in the parts that RC plugs in.
//!
//! A transfer is cut into *segments*. The end that receives the data maps each segment to *TID
//! entries* and gives it a run of PSNs on a *flow*, both from a [pool](TidPool) that its
//! connections share, and tells the other end. Requests and their answers use RC's *ordinary* PSNs,
//! which hfi1 calls verbs PSNs. The data of a Write has a sequence of its own, from [`WriteSender`]
//! to [`WriteReceiver`].

mod fence;
mod flow;
mod list;
pub(crate) mod opfn;
mod pool;
mod reads;
mod receiver;
mod sender;

pub(crate) use self::pool::{Role, TidAllocator, TidPool};
pub(crate) use self::reads::{ReadRequester, TidReadResponse};
pub(crate) use self::receiver::WriteReceiver;
pub(crate) use self::sender::WriteSender;

/// Whether `len` bytes that land at `addr` go as TID RDMA.
pub(crate) fn qualifies(addr: u64, len: u32) -> bool {
    len >= TRANSFER_BYTES_MIN
        && len.is_multiple_of(PAGE_BYTES)
        && addr.is_multiple_of(PAGE_BYTES.into())
}

const PAGE_BYTES: u32 = 4096;
const TRANSFER_BYTES_MIN: u32 = 256 << 10;
/// How many Writes a requester may have unfinished.
const WRITES_MAX: u64 = 8;
