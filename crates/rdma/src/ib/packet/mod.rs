//! Transport packets: the base transport header (BTH), its extensions and the padded payload.

mod aeth;
#[cfg(test)]
mod tests;
mod tid;

use bytes::{Buf, BufMut};

pub(crate) use self::aeth::{Aeth, Credits, RnrTimer, Syndrome};
pub(crate) use self::tid::{FlowStart, Kdeth, Tid, TidKind};
use super::{Mtu, Psn, Qpn};
use crate::config::Config;
use crate::work::{Atomic, Key, Segment};

/// A packet from its BTH through its payload, which is a borrowed slice in a received packet, and
/// `Bytes` in one to be sent.
///
/// The payload never includes padding, so no length check depends on the link's trailer.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Packet<P> {
    pub(crate) dest_qp: Qpn,
    pub(crate) psn: Psn,
    pub(crate) ack_request: bool,
    pub(crate) service: Service,
    /// The sender takes part in Omni-Path feature negotiation.
    pub(crate) offers_opfn: bool,
    pub(crate) operation: Operation,
    pub(crate) payload: P,
}

/// The link under a packet, as far as the BTH and the padding depend on it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Format {
    Roce,
    Opa9B,
    Opa16B,
}

/// The kind of connection. Only Sends and Writes can be unreliable.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Service {
    Reliable,
    Unreliable,
}

/// An opcode with its extension headers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Operation {
    /// Only the packet that ends a Send can have an extension.
    Send(Position, Option<SendExtension>),
    /// Exactly the packet that starts a Write names its whole target (RETH), and only the one that
    /// ends it can have immediate data.
    Write(Position, Option<Segment>, Option<u32>),
    ReadRequest(Segment),
    /// Every response but a middle one has an AETH.
    ReadResponse(Position, Option<Aeth>),
    Acknowledge(Aeth),
    /// The key and address of eight bytes, and what to do to them.
    Atomic(Key, u64, Atomic),
    /// With the value before the operation.
    AtomicAcknowledge(Aeth, u64),
    /// Only in 9B packets.
    Tid(Tid),
    /// An unreliable datagram from QP1, under the management Q_Key.
    Management,
    /// A reliable-connection request that we do not carry out: FLUSH or ATOMIC WRITE.
    Unsupported(u8),
}

/// The extension header in a Send's last packet: immediate data (ImmDt), or a key to invalidate
/// (IETH).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum SendExtension {
    Immediate(u32),
    Invalidate(Key),
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl<'a> Packet<&'a [u8]> {
    /// Parses from the BTH through the padding. `None` for a malformed packet, or one of a service
    /// or partition that we are not part of.
    pub(crate) fn parse(mut bytes: &'a [u8], format: Format) -> Option<Self> {
        let [opcode, flags] = bytes.try_get_u16().ok()?.to_be_bytes();
        let partition = bytes.try_get_u16().ok()?;
        let destination = bytes.try_get_u32().ok()?;
        let sequence = bytes.try_get_u32().ok()?;
        let version = flags & 0x0F;
        let pad = usize::from(flags >> 4) % format.unit_bytes();
        // The P_Key that counts in 16B is the link header's.
        let is_member = format == Format::Opa16B || is_our_partition(partition);
        if version != 0 || !is_member {
            return None;
        }
        let (service, opcode) = match opcode {
            0x20..=0x2B => (Service::Unreliable, opcode & !UNRELIABLE),
            _ => (Service::Reliable, opcode),
        };
        let (operation, dest_qp) = match opcode {
            0xE0.. if format == Format::Opa9B => {
                Tid::parse(opcode, Qpn::new(destination), &mut bytes)
                    .map(|(tid, dest_qp)| (Operation::Tid(tid), dest_qp))?
            }
            _ => (Operation::parse(opcode, &mut bytes)?, Qpn::new(destination)),
        };
        Some(Self {
            dest_qp,
            psn: match format {
                Format::Roce => Psn::new(sequence),
                Format::Opa9B | Format::Opa16B => Psn::wide(sequence),
            },
            ack_request: sequence & ACK_REQUEST != 0,
            service,
            offers_opfn: format != Format::Roce && destination & OPFN != 0,
            operation,
            payload: &bytes[..bytes.len().checked_sub(pad)?],
        })
    }
}

impl<P: AsRef<[u8]>> Packet<P> {
    /// A packet of a reliable connection, with no flag set.
    pub(crate) fn new(dest_qp: Qpn, psn: Psn, operation: Operation, payload: P) -> Self {
        Self {
            dest_qp,
            psn,
            ack_request: false,
            service: Service::Reliable,
            offers_opfn: false,
            operation,
            payload,
        }
    }

    /// The same packet with a borrowed payload, as a receiver sees it.
    pub(crate) fn borrowed(&self) -> Packet<&[u8]> {
        Packet {
            dest_qp: self.dest_qp,
            psn: self.psn,
            ack_request: self.ack_request,
            service: self.service,
            offers_opfn: self.offers_opfn,
            operation: self.operation,
            payload: self.payload.as_ref(),
        }
    }

    pub(crate) fn opcode(&self) -> u8 {
        match self.service {
            Service::Reliable => self.operation.opcode(),
            Service::Unreliable => self.operation.opcode() | UNRELIABLE,
        }
    }

    /// The length of the BTH and its extensions.
    pub(crate) fn header_bytes(&self) -> usize {
        let mut room = &mut [0; EXTENSION_BYTES_MAX][..];
        self.operation.emit(self.dest_qp, &mut room);
        BTH_BYTES + EXTENSION_BYTES_MAX - room.len()
    }

    /// The zeros that follow the payload.
    pub(crate) fn padding(&self, format: Format) -> &'static [u8] {
        // The headers and trailers that this sum leaves out are a whole number of units.
        let beside_payload = match format {
            Format::Roce | Format::Opa9B => 0,
            Format::Opa16B => self.header_bytes() + TAIL_BYTES_16B,
        };
        let len = beside_payload + self.payload.as_ref().len();
        &[0; 7][..len.wrapping_neg() & (format.unit_bytes() - 1)]
    }

    #[cfg(test)]
    pub(crate) fn emit(&self, format: Format, out: &mut Vec<u8>) {
        self.emit_headers(format, out);
        out.extend_from_slice(self.payload.as_ref());
        out.extend_from_slice(self.padding(format));
    }

    pub(crate) fn emit_headers(&self, format: Format, out: &mut Vec<u8>) {
        let pad = self.padding(format).len();
        out.put_slice(&[self.opcode(), (pad as u8) << 4]);
        out.put_u16(DEFAULT_PARTITION);
        let qp = match self.operation {
            Operation::Tid(tid) => tid.qp,
            _ => self.dest_qp,
        };
        out.put_u32(qp.value() | if self.offers_opfn { OPFN } else { 0 });
        out.put_u32(self.psn.value() | if self.ack_request { ACK_REQUEST } else { 0 });
        self.operation.emit(self.dest_qp, out);
    }
}

/// Whether a P_Key names the default partition, as a full or a limited member.
pub(crate) fn is_our_partition(key: u16) -> bool {
    key | FULL_MEMBER == DEFAULT_PARTITION
}

impl Service {
    pub(crate) fn of(config: &Config) -> Self {
        if config.unreliable {
            Self::Unreliable
        } else {
            Self::Reliable
        }
    }
}

impl Format {
    /// The unit that a packet is padded to: a word, or in 16B a flit.
    fn unit_bytes(self) -> usize {
        match self {
            Self::Roce | Self::Opa9B => 4,
            Self::Opa16B => 8,
        }
    }
}

impl Operation {
    /// The opcode on a reliable connection.
    pub(crate) fn opcode(self) -> u8 {
        use Position::{First, Last, Middle, Only};
        use SendExtension::{Immediate, Invalidate};
        match self {
            Self::Send(First, _) => 0x00,
            Self::Send(Middle, _) => 0x01,
            Self::Send(Last, None) => 0x02,
            Self::Send(Last, Some(Immediate(_))) => 0x03,
            Self::Send(Only, None) => 0x04,
            Self::Send(Only, Some(Immediate(_))) => 0x05,
            Self::Write(First, ..) => 0x06,
            Self::Write(Middle, ..) => 0x07,
            Self::Write(Last, _, None) => 0x08,
            Self::Write(Last, _, Some(_)) => 0x09,
            Self::Write(Only, _, None) => 0x0A,
            Self::Write(Only, _, Some(_)) => 0x0B,
            Self::ReadRequest(_) => 0x0C,
            Self::ReadResponse(First, _) => 0x0D,
            Self::ReadResponse(Middle, _) => 0x0E,
            Self::ReadResponse(Last, _) => 0x0F,
            Self::ReadResponse(Only, _) => 0x10,
            Self::Acknowledge(_) => 0x11,
            Self::AtomicAcknowledge(..) => 0x12,
            Self::Atomic(.., Atomic::CompareSwap { .. }) => 0x13,
            Self::Atomic(.., Atomic::FetchAdd(_)) => 0x14,
            Self::Send(Last, Some(Invalidate(_))) => 0x16,
            Self::Send(Only, Some(Invalidate(_))) => 0x17,
            Self::Tid(tid) => tid.kind.opcode(),
            Self::Management => 0x64,
            Self::Unsupported(opcode) => opcode,
        }
    }

    /// Whether it travels from responder to requester.
    pub(crate) fn is_response(self) -> bool {
        match self {
            Self::ReadResponse(..) | Self::Acknowledge(_) | Self::AtomicAcknowledge(..) => true,
            Self::Tid(tid) => tid.kind.is_response(),
            _ => false,
        }
    }

    fn parse(opcode: u8, bytes: &mut &[u8]) -> Option<Self> {
        use Position::{First, Last, Middle, Only};
        use SendExtension::{Immediate, Invalidate};
        let word = |bytes: &mut &[u8]| bytes.try_get_u32().ok();
        Some(match opcode {
            0x00 => Self::Send(First, None),
            0x01 => Self::Send(Middle, None),
            0x02 => Self::Send(Last, None),
            0x03 => Self::Send(Last, Some(Immediate(word(bytes)?))),
            0x04 => Self::Send(Only, None),
            0x05 => Self::Send(Only, Some(Immediate(word(bytes)?))),
            0x06 => Self::Write(First, Some(parse_reth(bytes)?), None),
            0x07 => Self::Write(Middle, None, None),
            0x08 => Self::Write(Last, None, None),
            0x09 => Self::Write(Last, None, Some(word(bytes)?)),
            0x0A => Self::Write(Only, Some(parse_reth(bytes)?), None),
            0x0B => Self::Write(Only, Some(parse_reth(bytes)?), Some(word(bytes)?)),
            0x0C => Self::ReadRequest(parse_reth(bytes)?),
            0x0D => Self::ReadResponse(First, Some(Aeth::parse(bytes)?)),
            0x0E => Self::ReadResponse(Middle, None),
            0x0F => Self::ReadResponse(Last, Some(Aeth::parse(bytes)?)),
            0x10 => Self::ReadResponse(Only, Some(Aeth::parse(bytes)?)),
            0x11 => Self::Acknowledge(Aeth::parse(bytes)?),
            0x12 => Self::AtomicAcknowledge(Aeth::parse(bytes)?, bytes.try_get_u64().ok()?),
            0x13 | 0x14 => {
                let addr = bytes.try_get_u64().ok()?;
                let key = Key(word(bytes)?);
                let swap = bytes.try_get_u64().ok()?;
                let compare = bytes.try_get_u64().ok()?;
                match opcode {
                    0x13 => Self::Atomic(key, addr, Atomic::CompareSwap { compare, swap }),
                    _ => Self::Atomic(key, addr, Atomic::FetchAdd(swap)),
                }
            }
            0x16 => Self::Send(Last, Some(Invalidate(Key(word(bytes)?)))),
            0x17 => Self::Send(Only, Some(Invalidate(Key(word(bytes)?)))),
            0x1C | 0x1D => Self::Unsupported(opcode),
            0x64 if bytes.try_get_u64().ok()? >> 32 == MANAGEMENT_Q_KEY.into() => Self::Management,
            _ => return None,
        })
    }

    fn emit(self, dest_qp: Qpn, out: &mut impl BufMut) {
        match self {
            Self::Send(
                _,
                Some(SendExtension::Immediate(word) | SendExtension::Invalidate(Key(word))),
            ) => {
                out.put_u32(word);
            }
            Self::Write(_, target, immediate) => {
                target.inspect(|&target| emit_reth(target, out));
                immediate.inspect(|&word| out.put_u32(word));
            }
            Self::ReadRequest(source) => emit_reth(source, out),
            Self::ReadResponse(_, Some(aeth)) | Self::Acknowledge(aeth) => aeth.emit(out),
            Self::Atomic(key, addr, atomic) => {
                let (swap, compare) = match atomic {
                    Atomic::CompareSwap { compare, swap } => (swap, compare),
                    Atomic::FetchAdd(addend) => (addend, 0),
                };
                out.put_u64(addr);
                out.put_u32(key.0);
                out.put_u64(swap);
                out.put_u64(compare);
            }
            Self::AtomicAcknowledge(aeth, original) => {
                aeth.emit(out);
                out.put_u64(original);
            }
            Self::Tid(tid) => {
                tid.emit(out);
                out.put_u32(dest_qp.value());
            }
            Self::Management => {
                out.put_u32(MANAGEMENT_Q_KEY);
                out.put_u32(Qpn::MANAGEMENT.value());
            }
            Self::Send(_, None) | Self::ReadResponse(_, None) | Self::Unsupported(_) => {}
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

fn emit_reth(segment: Segment, out: &mut impl BufMut) {
    out.put_u64(segment.addr);
    out.put_u32(segment.key.0);
    out.put_u32(segment.len);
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

    /// Whether a packet in this position may have a payload of `len` bytes.
    pub(crate) fn fits(self, len: usize, mtu: Mtu) -> bool {
        let least = match self {
            Self::First | Self::Middle => mtu.bytes(),
            Self::Last => 1,
            Self::Only => 0,
        };
        (least..=mtu.bytes()).contains(&len)
    }
}

pub(crate) const BTH_BYTES: usize = 12;
pub(crate) const DEFAULT_PARTITION: u16 = 0xFFFF;
const FULL_MEMBER: u16 = 0x8000;
const EXTENSION_BYTES_MAX: usize = tid::HEADER_BYTES;
/// The ICRC and the tail byte.
const TAIL_BYTES_16B: usize = 5;
const UNRELIABLE: u8 = 0x20;
const OPFN: u32 = 1 << 24;
const ACK_REQUEST: u32 = 1 << 31;
const MANAGEMENT_Q_KEY: u32 = 0x8001_0000;
