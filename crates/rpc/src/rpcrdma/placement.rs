//! Lays a Reply out over the chunks that its Call offered (RFC 8166 §3.4.6, §3.5).
//!
//! The whole layout is worked out before anything is posted, so a Reply that does not fit writes
//! nothing and can still end in ERR_CHUNK.

use bytes::Bytes;
use flitfs_rdma::Segment;
use flitfs_xdr::{Bulk, Message, Part};
use smallvec::SmallVec;

use super::header::{Body, Chunk, ChunkLists};
use crate::error::RdmaErrorCode;

/// The RDMA Writes of a Reply, and what its Send carries.
pub(super) struct Placement {
    pub(super) writes: SmallVec<[(Bytes, Segment); 1]>,
    pub(super) body: Body,
    /// Empty if the Reply went into the Reply chunk.
    pub(super) inline: Bytes,
}

impl Placement {
    /// `lists` are those of the Call, less its Read list.
    pub(super) fn plan(
        reply: &Message,
        mut lists: ChunkLists,
        threshold: usize,
    ) -> Result<Self, RdmaErrorCode> {
        let inline_room = threshold
            .checked_sub(lists.header_bytes())
            .ok_or(RdmaErrorCode::Chunk)?;
        let mut writes = SmallVec::new();
        let mut reduced = Message::new();
        let mut chunks = lists.writes.0.iter_mut();
        for part in reply.parts() {
            match part {
                Part::Encoded(bytes) => _ = reduced.put_fixed(bytes),
                Part::Unplaced(bulk) => _ = reduced.put_fixed(&bytes_of(bulk)?),
                Part::Bulk(bulk) => {
                    let bytes = bytes_of(bulk)?;
                    // A chunk of no segments asks for its item inline (RFC 8166 §4.3.2.3).
                    match chunks.next().filter(|chunk| !chunk.0.is_empty()) {
                        Some(chunk) => fill(chunk, bytes, &mut writes)?,
                        None => _ = reduced.put_fixed(&bytes),
                    }
                }
            }
        }
        chunks.for_each(leave_unused);

        let reduced = reduced.into_bytes().map_err(|_| RdmaErrorCode::Chunk)?;
        if reduced.len() <= inline_room {
            lists.reply.iter_mut().for_each(leave_unused);
            return Ok(Self {
                writes,
                body: Body::Message(lists),
                inline: reduced,
            });
        }
        fill(
            lists.reply.as_mut().ok_or(RdmaErrorCode::Chunk)?,
            reduced,
            &mut writes,
        )?;
        Ok(Self {
            writes,
            body: Body::NoMessage(lists),
            inline: Bytes::new(),
        })
    }
}

fn bytes_of(bulk: &Bulk) -> Result<Bytes, RdmaErrorCode> {
    bulk.clone().into_bytes().map_err(|_| RdmaErrorCode::Chunk)
}

/// Spreads `bytes` over `chunk`, and sets each segment's length to its share. Padding is never
/// written, whether or not there is room for it.
fn fill(
    chunk: &mut Chunk,
    mut bytes: Bytes,
    writes: &mut impl Extend<(Bytes, Segment)>,
) -> Result<(), RdmaErrorCode> {
    if bytes.len() > chunk.bytes() {
        return Err(RdmaErrorCode::Chunk);
    }
    for segment in &mut chunk.0 {
        let share = bytes.split_to(bytes.len().min(segment.len as usize));
        segment.len = share.len() as u32;
        writes.extend((!share.is_empty()).then_some((share, *segment)));
    }
    Ok(())
}

fn leave_unused(chunk: &mut Chunk) {
    chunk.0.iter_mut().for_each(|segment| segment.len = 0);
}
