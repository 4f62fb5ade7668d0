//! Transport packets: the base transport header (BTH), its extensions and the padded payload.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::{Psn, Qpn};
use crate::work::{Key, Segment};

/// A packet from its BTH through its payload, which is borrowed on arrival and shared on departure.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Packet<P> {
    pub(crate) dest_qp: Qpn,
    pub(crate) psn: Psn,
    pub(crate) ack_request: bool,
    pub(crate) operation: Operation,
    pub(crate) payload: P,
}

/// An opcode with its extension headers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Operation {
    /// Only the packet that ends a Send can name a key to invalidate (IETH).
    Send(Position, Option<Key>),
    /// Exactly the packet that starts a Write names its whole target (RETH).
    Write(Position, Option<Segment>),
    ReadRequest(Segment),
    /// Every response but a middle one has an AETH.
    ReadResponse(Position, Option<Aeth>),
    Acknowledge(Aeth),
    /// An unreliable datagram from QP1, under the management Q_Key.
    Management,
    /// A reliable-connection request that we do not carry out: immediate data, atomics.
    Unsupported(u8),
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Position {
    First,
    Middle,
    Last,
    Only,
}

/// The ACK extended transport header.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Aeth {
    pub(crate) syndrome: Syndrome,
    /// How many request messages the responder has finished, modulo 2^24.
    pub(crate) msn: u32,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Syndrome {
    Ack(Credits),
    ReceiverNotReady(RnrTimer),
    SequenceError,
    InvalidRequest,
    AccessError,
    OperationalError,
}

/// The five-bit logarithmic count in an ACK.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Credits(u8);

/// The five-bit code for how long to wait after an RNR NAK.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct RnrTimer(pub(crate) u8);

impl<'a> Packet<&'a [u8]> {
    /// Nothing for a malformed packet, or one of a service or partition that we are not part of.
    pub(crate) fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let [opcode, flags] = bytes.try_get_u16().ok()?.to_be_bytes();
        let partition = bytes.try_get_u16().ok()?;
        let dest_qp = Qpn::new(bytes.try_get_u32().ok()?);
        let sequence = bytes.try_get_u32().ok()?;
        let (version, pad) = (flags & 0x0F, usize::from(flags >> 4 & 3));
        if version != 0 || partition | FULL_MEMBER != DEFAULT_PARTITION {
            return None;
        }
        Some(Self {
            dest_qp,
            psn: Psn::new(sequence),
            ack_request: sequence & ACK_REQUEST != 0,
            operation: Operation::parse(opcode, &mut bytes)?,
            payload: &bytes[..bytes.len().checked_sub(pad)?],
        })
    }
}

impl<P: AsRef<[u8]>> Packet<P> {
    /// The zeros that follow the payload.
    pub(crate) fn padding(&self) -> &'static [u8] {
        &[0; 3][..self.payload.as_ref().len().wrapping_neg() % 4]
    }

    #[cfg(test)]
    pub(crate) fn emit(&self, out: &mut Vec<u8>) {
        self.emit_headers(out);
        out.extend([self.payload.as_ref(), self.padding()].concat());
    }

    pub(crate) fn emit_headers(&self, out: &mut Vec<u8>) {
        let pad = self.padding().len();
        out.put_slice(&[self.operation.opcode(), (pad as u8) << 4]);
        out.put_u16(DEFAULT_PARTITION);
        out.put_u32(self.dest_qp.value());
        out.put_u32(self.psn.value() | if self.ack_request { ACK_REQUEST } else { 0 });
        self.operation.emit(out);
    }
}

impl Operation {
    pub(crate) fn opcode(self) -> u8 {
        use Position::{First, Last, Middle, Only};
        match self {
            Self::Send(First, _) => 0x00,
            Self::Send(Middle, _) => 0x01,
            Self::Send(Last, None) => 0x02,
            Self::Send(Only, None) => 0x04,
            Self::Write(First, _) => 0x06,
            Self::Write(Middle, _) => 0x07,
            Self::Write(Last, _) => 0x08,
            Self::Write(Only, _) => 0x0A,
            Self::ReadRequest(_) => 0x0C,
            Self::ReadResponse(First, _) => 0x0D,
            Self::ReadResponse(Middle, _) => 0x0E,
            Self::ReadResponse(Last, _) => 0x0F,
            Self::ReadResponse(Only, _) => 0x10,
            Self::Acknowledge(_) => 0x11,
            Self::Send(Last, Some(_)) => 0x16,
            Self::Send(Only, Some(_)) => 0x17,
            Self::Management => 0x64,
            Self::Unsupported(opcode) => opcode,
        }
    }

    /// Whether it travels from responder to requester.
    pub(crate) fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse(..) | Self::Acknowledge(_))
    }

    fn parse(opcode: u8, bytes: &mut &[u8]) -> Option<Self> {
        use Position::{First, Last, Middle, Only};
        Some(match opcode {
            0x00 => Self::Send(First, None),
            0x01 => Self::Send(Middle, None),
            0x02 => Self::Send(Last, None),
            0x04 => Self::Send(Only, None),
            0x06 => Self::Write(First, Some(parse_reth(bytes)?)),
            0x07 => Self::Write(Middle, None),
            0x08 => Self::Write(Last, None),
            0x0A => Self::Write(Only, Some(parse_reth(bytes)?)),
            0x0C => Self::ReadRequest(parse_reth(bytes)?),
            0x0D => Self::ReadResponse(First, Some(Aeth::parse(bytes)?)),
            0x0E => Self::ReadResponse(Middle, None),
            0x0F => Self::ReadResponse(Last, Some(Aeth::parse(bytes)?)),
            0x10 => Self::ReadResponse(Only, Some(Aeth::parse(bytes)?)),
            0x11 => Self::Acknowledge(Aeth::parse(bytes)?),
            0x16 => Self::Send(Last, Some(Key(bytes.try_get_u32().ok()?))),
            0x17 => Self::Send(Only, Some(Key(bytes.try_get_u32().ok()?))),
            0x03 | 0x05 | 0x09 | 0x0B | 0x13 | 0x14 | 0x1C | 0x1D => Self::Unsupported(opcode),
            0x64 if bytes.try_get_u64().ok()? >> 32 == MANAGEMENT_Q_KEY.into() => Self::Management,
            _ => return None,
        })
    }

    fn emit(self, out: &mut Vec<u8>) {
        match self {
            Self::Send(_, Some(key)) => out.put_u32(key.0),
            Self::Write(_, Some(segment)) | Self::ReadRequest(segment) => {
                out.put_u64(segment.addr);
                out.put_u32(segment.key.0);
                out.put_u32(segment.len);
            }
            Self::ReadResponse(_, Some(aeth)) | Self::Acknowledge(aeth) => aeth.emit(out),
            Self::Management => {
                out.put_u32(MANAGEMENT_Q_KEY);
                out.put_u32(Qpn::MANAGEMENT.value());
            }
            _ => {}
        }
    }
}

fn parse_reth(bytes: &mut &[u8]) -> Option<Segment> {
    Some(Segment {
        addr: bytes.try_get_u64().ok()?,
        key: Key(bytes.try_get_u32().ok()?),
        len: bytes.try_get_u32().ok()?,
    })
}

impl Position {
    pub(crate) fn new(starts: bool, ends: bool) -> Self {
        match (starts, ends) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    pub(crate) fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub(crate) fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

impl Aeth {
    fn parse(bytes: &mut &[u8]) -> Option<Self> {
        let word = bytes.try_get_u32().ok()?;
        let syndrome = match (word >> 24) as u8 {
            code @ 0x00..=0x1F => Syndrome::Ack(Credits(code)),
            code @ 0x20..=0x3F => Syndrome::ReceiverNotReady(RnrTimer(code & 0x1F)),
            0x60 => Syndrome::SequenceError,
            0x61 => Syndrome::InvalidRequest,
            0x62 => Syndrome::AccessError,
            0x63 => Syndrome::OperationalError,
            _ => return None,
        };
        Some(Self {
            syndrome,
            msn: word & 0xFF_FFFF,
        })
    }

    fn emit(self, out: &mut Vec<u8>) {
        out.put_u8(match self.syndrome {
            Syndrome::Ack(Credits(code)) => code,
            Syndrome::ReceiverNotReady(RnrTimer(code)) => 0x20 | code,
            Syndrome::SequenceError => 0x60,
            Syndrome::InvalidRequest => 0x61,
            Syndrome::AccessError => 0x62,
            Syndrome::OperationalError => 0x63,
        });
        out.put_slice(&self.msn.to_be_bytes()[1..]);
    }
}

impl Credits {
    /// The responder keeps no count.
    pub(crate) const NONE: Self = Self(0x1F);

    /// The largest count that has a code and is at most `count`.
    pub(crate) fn within(count: u64) -> Self {
        let code = match count.checked_ilog2() {
            None | Some(0) => count,
            Some(octave) => u64::from(2 * octave) + (count >> (octave - 1) & 1),
        };
        Self(code.min(u64::from(Self::NONE.0) - 1) as u8)
    }

    pub(crate) fn count(self) -> Option<u64> {
        (self != Self::NONE).then(|| half_octaves(self.0))
    }
}

impl RnrTimer {
    pub(crate) fn duration(self) -> Duration {
        let code = if self.0 == 0 { 32 } else { self.0 };
        Duration::from_micros(10 * half_octaves(code))
    }
}

/// The scale of credits and RNR timers: 0, 1, 2, 3, 4, 6, 8, 12, 16 and so on.
fn half_octaves(code: u8) -> u64 {
    match code {
        0 | 1 => code.into(),
        _ => u64::from(2 + code % 2) << (code / 2 - 1),
    }
}

pub(crate) const BTH_BYTES: usize = 12;
pub(crate) const DEFAULT_PARTITION: u16 = 0xFFFF;
const FULL_MEMBER: u16 = 0x8000;
const ACK_REQUEST: u32 = 1 << 31;
const MANAGEMENT_Q_KEY: u32 = 0x8001_0000;

#[cfg(test)]
mod tests {
    use super::*;

    #[rustfmt::skip]
    const WRITE_ONLY: [u8; 36] = [
        0x0A, 0x30, 0xFF, 0xFF, 0, 0x12, 0x34, 0x56, 0x80, 0xAB, 0xCD, 0xEF,
        0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 5,
        b'h', b'e', b'l', b'l', b'o', 0, 0, 0,
    ];

    #[test]
    fn a_padded_write_has_these_bytes() {
        let target = Segment {
            key: Key(3),
            len: 5,
            addr: 0x1_0000_0002,
        };
        let packet = Packet {
            dest_qp: Qpn::new(0x12_3456),
            psn: Psn::new(0xAB_CDEF),
            ack_request: true,
            operation: Operation::Write(Position::Only, Some(target)),
            payload: &b"hello"[..],
        };
        let mut bytes = Vec::new();
        packet.emit(&mut bytes);
        assert_eq!(bytes, WRITE_ONLY);
        assert_eq!(Packet::parse(&WRITE_ONLY), Some(packet));
    }

    #[test]
    fn short_headers_and_foreign_versions_and_partitions_are_refused() {
        for len in 0..31 {
            assert_eq!(Packet::parse(&WRITE_ONLY[..len]), None, "{len} bytes");
        }
        for (index, byte) in [(0, 0x81), (0, 0x24), (1, 0x31), (3, 0x01)] {
            let mut bytes = WRITE_ONLY;
            bytes[index] = byte;
            assert_eq!(Packet::parse(&bytes), None);
        }
    }

    #[test]
    fn whatever_parses_is_emitted_with_the_same_meaning() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut opcodes = std::collections::BTreeSet::new();
        for _ in 0..20_000 {
            let mut bytes = vec![rng.u8(..0x20), rng.u8(..) & 0xF0, 0xFF, 0xFF];
            bytes.extend((0..rng.usize(..40)).map(|_| rng.u8(..)));
            if let Some(packet) = Packet::parse(&bytes) {
                let mut again = Vec::new();
                packet.emit(&mut again);
                assert_eq!(Packet::parse(&again), Some(packet));
                assert_eq!(again[0], bytes[0]);
                opcodes.insert(bytes[0]);
            }
        }
        assert_eq!(opcodes.len(), 24);
    }

    #[test]
    fn timer_and_credit_codes_follow_the_tables() {
        let micros = |code| RnrTimer(code).duration().as_micros();
        assert_eq!(
            [0, 1, 5, 16, 25, 31].map(micros),
            [655_360, 10, 60, 2560, 61_440, 491_520]
        );
        let rounded = |count| Credits::within(count).count().unwrap();
        assert_eq!(
            [0, 1, 5, 13, 100, 1 << 20].map(rounded),
            [0, 1, 4, 12, 96, 32_768]
        );
    }
}
