//! What a diagnostic tool needs in order to test each part of RPC-over-RDMA, and to see which parts
//! were used.

/// How a Call is laid out over RDMA. It makes no difference over TCP.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Layout {
    /// With no more chunks than the sizes demand.
    #[default]
    Plain,
    /// In a position-zero Read chunk, however short it is.
    PositionZero,
}

/// What the two ends of an RDMA connection agreed on.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Negotiated {
    /// Whether the server sent private data (RFC 8797). If not, the next three fields have their
    /// default values.
    pub has_private_data: bool,
    /// The inline threshold of Calls.
    pub call_inline_bytes: usize,
    /// The inline threshold of Replies.
    pub reply_inline_bytes: usize,
    /// Whether the server says that it supports remote invalidation.
    pub remote_invalidation: bool,
    /// The payload of a full packet, if the provider knows it.
    pub path_mtu: Option<usize>,
}

/// How a Reply came over RDMA.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Delivery {
    /// The credits that the Reply granted.
    pub credits: u32,
    /// The length of its Send.
    pub send_bytes: usize,
    /// The bytes that came in Write chunks.
    pub write_chunk_bytes: usize,
    /// The bytes that came in the Reply chunk.
    pub reply_chunk_bytes: usize,
}
