//! The transport header (RFC 8166 §4).

use bytes::Bytes;
use flitfs_rdma::{Key, Segment};
use flitfs_xdr::{self as xdr, Decode, Decoder, Encode, List, Message};
use smallvec::SmallVec;

use crate::error::RdmaErrorCode;

/// What precedes the RPC message in a Send.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Header {
    /// The XID of the RPC message.
    pub xid: u32,
    /// In a Call, the credits asked for; in a Reply, those granted.
    pub credits: u32,
    /// What kind of message this is.
    pub body: Body,
}

impl Header {
    /// The length of a header with no chunks.
    pub const BYTES_MIN: usize = 28;

    /// Splits a received Send into its header and the inline bytes after it.
    pub fn parse(send: &Bytes) -> Result<(Self, Bytes), HeaderError> {
        let mut decoder = Decoder::new(send);
        let mut word = || decoder.decode::<u32>().map_err(|_| HeaderError::Runt);
        let xid = word()?;
        let version = word()?;
        let credits = word()?;
        if version != VERSION {
            return Err(HeaderError::Version { xid, version });
        }
        let kind = decoder.clone().decode();
        let body = decoder.decode().map_err(|cause| match kind {
            Ok(RDMA_DONE) => HeaderError::Retired,
            _ => HeaderError::Malformed { xid, cause },
        })?;
        Ok((Self { xid, credits, body }, send.slice_ref(decoder.rest())))
    }

    /// The header on the wire, claiming to be of `version`.
    pub(super) fn to_message_as(&self, version: u32) -> Message {
        let mut message = Message::new();
        message
            .put(&self.xid)
            .put(&version)
            .put(&self.credits)
            .put(&self.body);
        message
    }

    /// The header on the wire, ready for the inline bytes to be appended.
    pub fn to_message(&self) -> Message {
        self.to_message_as(VERSION)
    }
}

/// The part of a header that depends on its type.
#[derive(Clone, Debug, Decode, Encode, Eq, PartialEq)]
#[repr(u32)]
pub enum Body {
    /// RDMA_MSG: the RPC message follows, without what went into chunks.
    Message(ChunkLists) = 0,
    /// RDMA_NOMSG: the RPC message is in the position-zero Read chunk, or in the Reply chunk.
    NoMessage(ChunkLists) = 1,
    /// RDMA_ERROR: the responder ends the call without an RPC Reply.
    Error(RdmaErrorCode) = 4,
}

/// The requester's memory that belongs to one call.
#[derive(Clone, Debug, Decode, Default, Encode, Eq, PartialEq)]
pub struct ChunkLists {
    /// Pieces of the Call. Those that share a position form one Read chunk.
    pub reads: List<ReadSegment>,
    /// Room for the bulk items of the Reply, one chunk for each, in order.
    pub writes: List<Chunk>,
    /// Room for the rest of the Reply.
    pub reply: Option<Chunk>,
}

impl ChunkLists {
    /// The length of a header that carries these lists.
    pub fn header_bytes(&self) -> usize {
        let chunk_bytes = |chunk: &Chunk| 4 + SEGMENT_BYTES * chunk.0.len();
        Header::BYTES_MIN
            + ReadSegment::BYTES * self.reads.0.len()
            + self
                .writes
                .0
                .iter()
                .map(|chunk| 4 + chunk_bytes(chunk))
                .sum::<usize>()
            + self.reply.as_ref().map_or(0, chunk_bytes)
    }

    /// Every segment of every list.
    pub(super) fn segments(&self) -> impl Iterator<Item = &Segment> {
        let chunks = self.writes.0.iter().chain(&self.reply);
        self.reads
            .0
            .iter()
            .map(|read| &read.segment)
            .chain(chunks.flat_map(|chunk| &chunk.0))
    }
}

/// An entry of the Read list.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ReadSegment {
    /// Where the segment's chunk starts in the whole Call.
    pub position: u32,
    /// The memory to read.
    pub segment: Segment,
}

impl ReadSegment {
    /// What one entry adds to a header.
    pub(super) const BYTES: usize = 8 + SEGMENT_BYTES;
}

impl Encode for ReadSegment {
    fn encode(&self, message: &mut Message) {
        message.put(&self.position);
        encode_segment(&self.segment, message);
    }
}

impl Decode<'_> for ReadSegment {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, xdr::Error> {
        Ok(Self {
            position: decoder.decode()?,
            segment: decode_segment(decoder)?,
        })
    }
}

/// A Write chunk or the Reply chunk: segments that fill in order.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Chunk(pub SmallVec<[Segment; 1]>);

impl Chunk {
    /// In a Call, the room offered; in a Reply, the bytes written.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|segment| segment.len as usize).sum()
    }
}

impl Encode for Chunk {
    fn encode(&self, message: &mut Message) {
        message.put(&(self.0.len() as u32));
        self.0
            .iter()
            .for_each(|segment| encode_segment(segment, message));
    }
}

impl Decode<'_> for Chunk {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, xdr::Error> {
        let count = decoder.length(decoder.rest().len() / SEGMENT_BYTES)?;
        (0..count)
            .map(|_| decode_segment(decoder))
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

fn encode_segment(segment: &Segment, message: &mut Message) {
    message
        .put(&segment.key.0)
        .put(&segment.len)
        .put(&segment.addr);
}

fn decode_segment(decoder: &mut Decoder<'_>) -> Result<Segment, xdr::Error> {
    Ok(Segment {
        key: Key(decoder.decode()?),
        len: decoder.decode()?,
        addr: decoder.decode()?,
    })
}

/// Why a Send does not start with a header.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum HeaderError {
    /// The Send is too short to say which call it belongs to.
    #[error("too short for an RPC-over-RDMA header")]
    Runt,
    /// The header has another version.
    #[error("RPC-over-RDMA version {version}")]
    Version {
        /// The XID in the header.
        xid: u32,
        /// The version in the header.
        version: u32,
    },
    /// The message is an RDMA_DONE, which a receiver drops (RFC 8166 §4.6.2).
    #[error("the retired RDMA_DONE")]
    Retired,
    /// The header's type or chunk lists are invalid.
    #[error("malformed RPC-over-RDMA header: {cause}")]
    Malformed {
        /// The XID in the header.
        xid: u32,
        /// What is wrong.
        cause: xdr::Error,
    },
}

pub(super) const VERSION: u32 = 1;
const RDMA_DONE: u32 = 3;
const SEGMENT_BYTES: usize = 16;
