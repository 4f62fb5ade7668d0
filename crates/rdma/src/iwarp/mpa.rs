//! The MPA request and reply (RFC 5044 §7.1.1), with enhanced setup (RFC 6581 §9).

use bytes::{Buf, BufMut};

use crate::error::Error;

#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct MpaFrame {
    pub(super) kind: FrameKind,
    pub(super) revision: u8,
    pub(super) wants_markers: bool,
    pub(super) wants_crc: bool,
    pub(super) rejects: bool,
    pub(super) enhanced: Option<Enhanced>,
    pub(super) private_data: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum FrameKind {
    Request,
    Reply,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Enhanced {
    /// How many Read Requests the frame's sender can hold.
    pub(super) ird: u16,
    /// How many Read Requests the frame's sender may have outstanding.
    pub(super) ord: u16,
    /// The kinds of ready-to-receive (RTR) message that the frame's sender supports, if it asks for
    /// the peer-to-peer model.
    pub(super) peer_to_peer: Option<RtrKinds>,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct RtrKinds {
    pub(super) send: bool,
    pub(super) write: bool,
    pub(super) read: bool,
}

impl MpaFrame {
    /// The length of the whole frame, if `header` starts one of this kind that we can use.
    pub(super) fn len(kind: FrameKind, header: &[u8; HEADER_BYTES]) -> Option<usize> {
        let mut rest = header.strip_prefix(kind.key())?;
        let _flags = rest.get_u8();
        let revision = rest.get_u8();
        let len = usize::from(rest.get_u16());
        (matches!(revision, 1 | 2) && len <= PRIVATE_BYTES_MAX).then_some(HEADER_BYTES + len)
    }

    pub(super) fn parse(kind: FrameKind, bytes: &[u8]) -> Option<Self> {
        let (header, mut rest) = bytes.split_first_chunk()?;
        Self::len(kind, header).filter(|&len| len == bytes.len())?;
        let &[.., flags, revision, _, _] = header;
        // In revision 1 the flag is a reserved bit, which a receiver does not check.
        let enhanced = if revision == 2 && flags & ENHANCED != 0 {
            Some(Enhanced::parse(rest.try_get_u32().ok()?))
        } else {
            None
        };
        Some(Self {
            kind,
            revision,
            wants_markers: flags & MARKERS != 0,
            wants_crc: flags & CRC != 0,
            rejects: kind == FrameKind::Reply && flags & REJECT != 0,
            enhanced,
            private_data: rest.to_vec(),
        })
    }

    /// Sets the private data, if it fits whether or not the frame is enhanced.
    pub(super) fn with_private_data(mut self, data: &[u8]) -> Result<Self, Error> {
        let len = data.len();
        let max = PRIVATE_BYTES_MAX - size_of::<u32>();
        if len > max {
            return Err(Error::PrivateDataTooLong { len, max });
        }
        self.private_data = data.to_vec();
        Ok(self)
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut data = Vec::from_iter(self.enhanced.iter().flat_map(|e| e.word().to_be_bytes()));
        data.put_slice(&self.private_data);
        let mut out = self.kind.key().to_vec();
        out.put_u8(
            (MARKERS * u8::from(self.wants_markers))
                | (CRC * u8::from(self.wants_crc))
                | (REJECT * u8::from(self.rejects))
                | (ENHANCED * u8::from(self.enhanced.is_some())),
        );
        out.put_u8(self.revision);
        out.put_u16(data.len() as u16);
        out.put_slice(&data);
        out
    }
}

impl FrameKind {
    fn key(self) -> &'static [u8] {
        match self {
            Self::Request => b"MPA ID Req Frame",
            Self::Reply => b"MPA ID Rep Frame",
        }
    }
}

impl Enhanced {
    /// The IRD or ORD that leaves the number for the applications to negotiate.
    pub(super) const UNSPECIFIED: u16 = 0x3FFF;

    fn parse(word: u32) -> Self {
        Self {
            ird: (word >> 16) as u16 & Self::UNSPECIFIED,
            ord: word as u16 & Self::UNSPECIFIED,
            peer_to_peer: (word & PEER_TO_PEER != 0).then_some(RtrKinds {
                send: word & RTR_SEND != 0,
                write: word & RTR_WRITE != 0,
                read: word & RTR_READ != 0,
            }),
        }
    }

    fn word(self) -> u32 {
        let flags = self.peer_to_peer.map_or(0, |kinds| {
            PEER_TO_PEER
                | (RTR_SEND * u32::from(kinds.send))
                | (RTR_WRITE * u32::from(kinds.write))
                | (RTR_READ * u32::from(kinds.read))
        });
        flags | u32::from(self.ird) << 16 | u32::from(self.ord)
    }
}

pub(super) const HEADER_BYTES: usize = 20;
const PRIVATE_BYTES_MAX: usize = 512;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECT: u8 = 0x20;
const ENHANCED: u8 = 0x10;

const PEER_TO_PEER: u32 = 1 << 31;
const RTR_SEND: u32 = 1 << 30;
const RTR_WRITE: u32 = 1 << 15;
const RTR_READ: u32 = 1 << 14;
