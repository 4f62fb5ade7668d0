//! What we ask for in an MPA frame, and what a pair of frames settles (RFC 6581 §9).
//!
//! We always ask for CRCs, which puts them on in both directions, and never for markers.

use super::mpa::{Enhanced, FrameKind, MpaFrame, RtrKinds};
use crate::error::Error;

/// What the exchange of MPA frames has settled.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct MpaParams {
    pub(super) is_initiator: bool,
    pub(super) sends_markers: bool,
    /// How many Read Requests we may have outstanding.
    pub(super) ord: u16,
    /// The kind of ready-to-receive (RTR) message: an empty message from the initiator, after which
    /// the responder may send.
    pub(super) rtr: Option<Rtr>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Rtr {
    Send,
    Write,
    Read,
}

/// The initiator's frame, without private data.
///
/// It does not ask for the peer-to-peer model. Linux's siw would then wait for the RTR, can
/// overlook it, and hits a kernel BUG (in 6.12) if the connection closes while it waits.
pub(super) fn request(revision: u8) -> MpaFrame {
    let enhanced = Enhanced {
        ird: IRD,
        ord: ORD_MAX,
        peer_to_peer: None,
    };
    frame(
        FrameKind::Request,
        revision,
        (revision > 1).then_some(enhanced),
    )
}

/// The responder's parameters, and the reply that states them, without private data.
pub(super) fn reply(request: &MpaFrame) -> (MpaParams, MpaFrame) {
    let offered = request.enhanced.and_then(|theirs| theirs.peer_to_peer);
    let rtr = offered.map(|kinds| Rtr::best(kinds).unwrap_or(Rtr::Write));
    let params = MpaParams::new(request, rtr);
    let enhanced = request.enhanced.map(|theirs| Enhanced {
        ird: match theirs.ord {
            Enhanced::UNSPECIFIED => Enhanced::UNSPECIFIED,
            // Linux's siw takes this as its own ORD, so it is no more than was asked for.
            ord => ord.clamp((rtr == Some(Rtr::Read)).into(), IRD),
        },
        ord: match theirs.ird {
            Enhanced::UNSPECIFIED => Enhanced::UNSPECIFIED,
            _ => params.ord,
        },
        peer_to_peer: rtr.map(|rtr| RtrKinds {
            send: rtr == Rtr::Send,
            write: rtr == Rtr::Write,
            read: rtr == Rtr::Read,
        }),
    });
    (params, frame(FrameKind::Reply, request.revision, enhanced))
}

impl MpaParams {
    /// The initiator's parameters, and an error if the reply demands what we cannot do.
    pub(super) fn of_reply(reply: &MpaFrame) -> (Self, Option<Error>) {
        let kinds = reply.enhanced.and_then(|theirs| theirs.peer_to_peer);
        // An empty Write is valid on any stream (RFC 5041 §5.2), so it can serve without agreement.
        let params = Self::new(reply, kinds.map_or(Some(Rtr::Write), Rtr::best));
        let error = match reply.enhanced.map(|theirs| theirs.ord) {
            Some(wanted) if wanted > IRD && wanted != Enhanced::UNSPECIFIED => {
                Some(Error::TooManyReads { wanted, max: IRD })
            }
            _ if params.rtr.is_none() => Some(Error::NoReadyToReceive),
            _ => None,
        };
        (params, error)
    }

    fn new(theirs: &MpaFrame, rtr: Option<Rtr>) -> Self {
        Self {
            is_initiator: theirs.kind == FrameKind::Reply,
            sends_markers: theirs.wants_markers,
            ord: match theirs.enhanced.map(|theirs| theirs.ird) {
                // One Read too many ends the connection, so no more than one is safe to assume.
                None | Some(Enhanced::UNSPECIFIED) => 1,
                Some(ird) => ird.min(ORD_MAX),
            },
            rtr,
        }
    }
}

impl Rtr {
    /// The cheapest kind for the peer. A Write uses none of its resources, a Read a slot of its
    /// IRD, and a Send a receive buffer.
    fn best(kinds: RtrKinds) -> Option<Self> {
        kinds
            .write
            .then_some(Self::Write)
            .or(kinds.read.then_some(Self::Read))
            .or(kinds.send.then_some(Self::Send))
    }
}

fn frame(kind: FrameKind, revision: u8, enhanced: Option<Enhanced>) -> MpaFrame {
    MpaFrame {
        kind,
        revision,
        wants_markers: false,
        wants_crc: true,
        rejects: false,
        enhanced,
        private_data: Vec::new(),
    }
}

/// How many Read Requests we hold, whatever we told the peer: as many as siw can have outstanding.
pub(super) const IRD: u16 = 128;
const ORD_MAX: u16 = 16;
