//! The ACK extended transport header (AETH), and the codes in it.

use std::time::Duration;

use bytes::{Buf, BufMut};

use crate::error::Status;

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

impl Aeth {
    pub(super) fn parse(bytes: &mut &[u8]) -> Option<Self> {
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

    pub(super) fn emit(self, out: &mut impl BufMut) {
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

impl Syndrome {
    /// The NAK for a request that failed here with `status`.
    pub(crate) fn nak_for(status: Status) -> Self {
        match status {
            Status::LocalAccess => Self::AccessError,
            _ => Self::InvalidRequest,
        }
    }

    /// How the request fails, if this NAK ends the connection.
    pub(crate) fn fatal(self) -> Option<Status> {
        match self {
            Self::Ack(_) | Self::ReceiverNotReady(_) | Self::SequenceError => None,
            Self::InvalidRequest => Some(Status::RemoteInvalidRequest),
            Self::AccessError => Some(Status::RemoteAccess),
            Self::OperationalError => Some(Status::RemoteOperation),
        }
    }
}

impl Credits {
    /// The responder keeps no count.
    pub(crate) const NONE: Self = Self(0x1F);

    /// The code of the largest count that is at most `count`.
    pub(crate) fn within(count: u64) -> Self {
        let code = match count.checked_ilog2() {
            None | Some(0) => count,
            Some(octave) => u64::from(2 * octave) + (count >> (octave - 1) & 1),
        };
        Self(code.min(u64::from(Self::NONE.0) - 1) as u8)
    }

    pub(crate) fn count(self) -> Option<u64> {
        (self != Self::NONE).then(|| decode_log_scale(self.0))
    }
}

impl RnrTimer {
    /// The shortest timer that is at least `time`, or else the longest.
    pub(crate) fn at_least(time: Duration) -> Self {
        (1..32)
            .map(Self)
            .find(|timer| timer.duration() >= time)
            .unwrap_or(Self(0))
    }

    pub(crate) fn duration(self) -> Duration {
        let code = if self.0 == 0 { 32 } else { self.0 };
        Duration::from_micros(10 * decode_log_scale(code))
    }
}

/// The scale of credits and RNR timers: 0, 1, 2, 3, 4, 6, 8, 12, 16 and so on.
fn decode_log_scale(code: u8) -> u64 {
    match code {
        0 | 1 => code.into(),
        _ => u64::from(2 + code % 2) << (code / 2 - 1),
    }
}
