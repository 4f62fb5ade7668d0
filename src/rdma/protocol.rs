//! What the two ends of a measurement tell each other.
//!
//! All data goes from the listening end to the connecting one, which asks for each transfer, times
//! it and checks it. So the listening end keeps nothing about a transfer, and on UC no loss can
//! leave it waiting.
//!
//! | Transfer | Answer to its [`Request`] on RC | On UC |
//! |---|---|---|
//! | Send | The data | The data, with its number as immediate data |
//! | Write | A Write, then an empty Send | A Write, with its number as immediate data |
//! | Read | It needs no request | |

use bytes::{Buf, BufMut, Bytes};
use clap::ValueEnum;
use flitfs_rdma::{Counters, Key, Segment};
use flitfs_runtime::Pool;

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub(super) enum Operation {
    Send = 0,
    Write = 1,
    Read = 2,
}

/// What is to be measured: the private data of the connection request, and of its answer.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Parameters {
    pub(super) operation: Operation,
    pub(super) size: u32,
}

impl Parameters {
    pub(super) fn encode(self) -> Vec<u8> {
        [MAGIC, &[self.operation as u8], &self.size.to_be_bytes()].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut bytes = bytes.strip_prefix(MAGIC)?;
        let code = usize::from(bytes.try_get_u8().ok()?);
        Some(Self {
            operation: *Operation::value_variants().get(code)?,
            size: bytes.try_get_u32().ok().filter(|&size| size <= SIZE_MAX)?,
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Request {
    /// Asks for the transfer of this number. A Write has a target.
    Transfer(u32, Option<Segment>),
    /// Asks for a [`Report`], after all transfers before this number.
    Report(u32),
}

impl Request {
    pub(super) const BYTES_MAX: usize = 21;

    pub(super) fn encode(self) -> Bytes {
        let (is_report, number, target) = match self {
            Self::Transfer(number, target) => (false, number, target),
            Self::Report(number) => (true, number, None),
        };
        let mut bytes = Vec::with_capacity(Self::BYTES_MAX);
        bytes.put_u8(is_report.into());
        bytes.put_u32(number);
        put_segment(&mut bytes, target);
        bytes.into()
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Option<Self> {
        match (bytes.try_get_u8().ok()?, bytes.try_get_u32().ok()?) {
            (0, number) => Some(Self::Transfer(number, segment(bytes))),
            (1, number) => Some(Self::Report(number)),
            _ => None,
        }
    }
}

/// The listening end's answer to [`Request::Report`].
#[derive(Clone, Copy)]
pub(super) struct Report {
    /// The number in the request.
    pub(super) number: u32,
    pub(super) counters: PeerCounters,
    /// Where to read the listening end's [`Pattern`], if the operation is Read.
    pub(super) source: Option<Segment>,
}

impl Report {
    pub(super) const BYTES_MAX: usize = 44;

    pub(super) fn encode(self) -> Bytes {
        let mut bytes = Vec::with_capacity(Self::BYTES_MAX);
        bytes.put_u32(self.number);
        bytes.put_u64(self.counters.retransmits);
        bytes.put_u64(self.counters.rnr_naks);
        bytes.put_u64(self.counters.drops);
        put_segment(&mut bytes, self.source);
        bytes.into()
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self {
            number: bytes.try_get_u32().ok()?,
            counters: PeerCounters {
                retransmits: bytes.try_get_u64().ok()?,
                rnr_naks: bytes.try_get_u64().ok()?,
                drops: bytes.try_get_u64().ok()?,
            },
            source: segment(bytes),
        })
    }
}

/// The counts that only one end knows.
#[derive(Clone, Copy)]
pub(super) struct PeerCounters {
    pub(super) retransmits: u64,
    pub(super) rnr_naks: u64,
    pub(super) drops: u64,
}

impl From<Counters> for PeerCounters {
    fn from(counters: Counters) -> Self {
        Self {
            retransmits: counters.retransmits,
            rnr_naks: counters.rnr_naks_sent,
            drops: counters.drops,
        }
    }
}

/// Pseudo-random bytes that both ends can generate. Each transfer carries a different slice than
/// its neighbours, so that stale, misplaced and mixed data are all detected.
pub(super) struct Pattern {
    pub(super) bytes: Bytes,
    size: usize,
}

impl Pattern {
    pub(super) fn new(pool: &Pool, size: u32) -> Self {
        let size = size as usize;
        let mut buffer = pool.take(size + (SLICES * SLICE_STEP_BYTES) as usize);
        // Marsaglia's xorshift64. A library's generator could differ between two builds.
        let mut state = u64::MAX;
        for word in buffer.chunks_mut(8) {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            word.copy_from_slice(&state.to_le_bytes()[..word.len()]);
        }
        let bytes = buffer.freeze();
        Self { bytes, size }
    }

    pub(super) fn offset(number: u32) -> u32 {
        number % SLICES * SLICE_STEP_BYTES
    }

    /// The data of a transfer.
    pub(super) fn slice(&self, number: u32) -> Bytes {
        let start = Self::offset(number) as usize;
        self.bytes.slice(start..start + self.size)
    }
}

fn put_segment(bytes: &mut Vec<u8>, segment: Option<Segment>) {
    if let Some(Segment { key, len, addr }) = segment {
        bytes.put_u32(key.0);
        bytes.put_u32(len);
        bytes.put_u64(addr);
    }
}

fn segment(mut bytes: &[u8]) -> Option<Segment> {
    Some(Segment {
        key: Key(bytes.try_get_u32().ok()?),
        len: bytes.try_get_u32().ok()?,
        addr: bytes.try_get_u64().ok()?,
    })
}

pub(super) const SIZE_MAX: u32 = 16 << 20;
pub(super) const DEPTH_MAX: u16 = 64;
/// Extra receive buffers, for the report requests or reports that pile up while one end is stalled.
pub(super) const REPORTS_MAX: usize = 16;
/// The start of the private data. The digit is the version of this protocol.
const MAGIC: &[u8] = b"flitfs rdma 1";
/// A prime, so that a ring of buffers does not receive the same slice in the same buffer again.
const SLICES: u32 = 251;
/// A cache line.
const SLICE_STEP_BYTES: u32 = 64;
