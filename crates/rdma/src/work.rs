//! What is posted to a connection, and what comes back.

use std::ops::Deref;

use bytes::Bytes;
use flitfs_runtime::{Buffer, Pool};

use crate::error::Status;

/// The capability to reach one exposed region over one connection: an R_Key, or STag.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Key(pub u32);

/// A range of exposed memory, as the peer names it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Segment {
    /// The region's key.
    pub key: Key,
    /// The range's length in bytes.
    pub len: u32,
    /// The address of the range's first byte.
    pub addr: u64,
}

impl Segment {
    /// An empty range, which needs no valid key. Its key is not 0, which has a special meaning to
    /// some iWARP adapters.
    pub(crate) const EMPTY: Self = Self {
        key: Key(1),
        len: 0,
        addr: 0,
    };

    /// The rest, after the first `bytes`.
    pub(crate) fn skip(self, bytes: u32) -> Self {
        Self {
            addr: self.addr.wrapping_add(bytes.into()),
            len: self.len - bytes,
            ..self
        }
    }

    /// At most the first `bytes`.
    pub(crate) fn take(self, bytes: u32) -> Self {
        Self {
            len: self.len.min(bytes),
            ..self
        }
    }
}

/// Something that finished on a connection.
#[derive(Debug)]
#[non_exhaustive]
pub enum Completion {
    /// The peer sent a message. Every RDMA Write that it posted earlier has been placed.
    Received {
        /// The message.
        data: Bytes,
        /// The key that the peer invalidated with it. The region still has to be revoked.
        invalidated: Option<Key>,
    },
    /// The peer sent a message with immediate data. It is ordered as any other message.
    ReceivedImmediate {
        /// The message.
        data: Bytes,
        /// The immediate data.
        immediate: u32,
    },
    /// The peer's RDMA Write with immediate data has been placed. It is ordered as a message.
    Written {
        /// How many bytes it wrote.
        len: u32,
        /// The immediate data.
        immediate: u32,
    },
    /// A Send's memory is free, and that of every earlier RDMA Write. On iWARP this means that TCP
    /// has taken the bytes, on an unreliable connection that they are on their way, and elsewhere
    /// that the peer has acknowledged them.
    Sent {
        /// The ID that the work was posted with.
        id: u64,
    },
    /// Every part of an RDMA Read has arrived.
    Read {
        /// The ID that the work was posted with.
        id: u64,
        /// The posted buffer, with the parts filled in.
        buffer: Buffer,
    },
    /// The peer has carried out an atomic operation, exactly once.
    Atomic {
        /// The ID that the work was posted with.
        id: u64,
        /// The value before the operation.
        original: u64,
    },
    /// The peer can no longer reach a region.
    Revoked {
        /// The ID that the work was posted with.
        id: u64,
        /// The region's memory, if it was writable. Nothing is left of its earlier contents: it has
        /// zeros where the peer did not write, and may end with the peer's furthest write.
        buffer: Option<Buffer>,
    },
}

impl Completion {
    /// Whether this completion consumed one of the receives that the connection keeps posted.
    pub(crate) fn used_receive(&self) -> bool {
        matches!(
            self,
            Self::Received { .. } | Self::ReceivedImmediate { .. } | Self::Written { .. }
        )
    }
}

/// An operation on an aligned 64-bit number, in the byte order of the host that has it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

impl Atomic {
    pub(crate) const BYTES: u32 = 8;

    /// The value that the operation leaves in place of `original`.
    pub(crate) fn apply(self, original: u64) -> u64 {
        match self {
            Self::CompareSwap { compare, swap } if compare == original => swap,
            Self::CompareSwap { .. } => original,
            Self::FetchAdd(addend) => original.wrapping_add(addend),
        }
    }
}

/// A work request.
#[derive(Debug)]
pub(crate) enum Work {
    Send {
        id: u64,
        data: Bytes,
        invalidate: Option<Key>,
    },
    Write {
        data: Bytes,
        to: Segment,
    },
    SendImmediate {
        id: u64,
        data: Bytes,
        immediate: u32,
    },
    /// Unlike a plain Write, it ends in [`Completion::Sent`].
    WriteImmediate {
        id: u64,
        data: Bytes,
        to: Segment,
        immediate: u32,
    },
    /// On the first eight bytes of `target`.
    Atomic {
        id: u64,
        target: Segment,
        atomic: Atomic,
    },
    Read {
        id: u64,
        into: Buffer,
        parts: Vec<(usize, Segment)>,
    },
    Revoke {
        id: u64,
        key: Key,
    },
}

impl Work {
    /// The ID in its completion. A plain Write has none.
    pub(crate) fn id(&self) -> Option<u64> {
        match *self {
            Self::Write { .. } => None,
            Self::Send { id, .. }
            | Self::SendImmediate { id, .. }
            | Self::WriteImmediate { id, .. }
            | Self::Atomic { id, .. }
            | Self::Read { id, .. }
            | Self::Revoke { id, .. } => Some(id),
        }
    }
}

/// The length of a Send or Write. Fails if it exceeds `room`, or the longest RDMA message.
pub(crate) fn message_len(data: &[u8], room: u32) -> Result<u32, Status> {
    let fits = |&len: &u32| len <= room.min(MESSAGE_BYTES_MAX);
    u32::try_from(data.len())
        .ok()
        .filter(fits)
        .ok_or(Status::LocalLength)
}

/// Checks that each part of a Read lies within its buffer.
pub(crate) fn check_parts(into: &[u8], parts: &[(usize, Segment)]) -> Result<(), Status> {
    let fits = |&(offset, part): &(usize, Segment)| {
        into.get(offset..)
            .is_some_and(|room| part.len as usize <= room.len())
    };
    if !parts.iter().all(fits) {
        return Err(Status::LocalLength);
    }
    Ok(())
}

/// Memory to expose, with the one right that the peer gets to it.
#[derive(Debug)]
pub(crate) enum Memory {
    Readable(Bytes),
    Writable(Buffer),
    /// A writable region of this length, whose buffer is taken from the pool only when it is
    /// needed.
    Deferred(Pool, usize),
    /// A target for atomics, which reveal its contents to the peer.
    Atomic(Buffer),
}

impl Memory {
    /// The region's length, even if its buffer is still deferred.
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Deferred(_, len) => *len,
            bytes => bytes.len(),
        }
    }

    /// Takes the buffer of a deferred region from its pool.
    pub(crate) fn allocate(&mut self) {
        if let Self::Deferred(pool, len) = self {
            *self = Self::Writable(pool.take(*len));
        }
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Readable(bytes) => bytes,
            Self::Writable(buffer) | Self::Atomic(buffer) => buffer,
            Self::Deferred(..) => &[],
        }
    }
}

const MESSAGE_BYTES_MAX: u32 = 1 << 31;
