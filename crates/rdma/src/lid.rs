//! Local identifiers (LIDs): the addresses of a subnet.

use std::fmt;
use std::str::FromStr;

/// The address of one Omni-Path port, from 1 to 0xEFFFFF.
///
/// From 0xC000 up it is *extended*: it does not fit a 9B header, so a connection with such a LID
/// at either end uses 16B. As text it is decimal, or hexadecimal after `0x`.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Lid(u32);

/// The error for text that is not a valid [`Lid`].
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[error("expected a LID from 1 to 0xefffff; from 0xc000 up it selects 16B packets")]
#[non_exhaustive]
pub struct LidError;

impl Lid {
    /// A listener's default LID.
    pub const SERVER: Self = Self(1);
    /// A client's default LID.
    pub const CLIENT: Self = Self(2);

    /// None for 0 and for the multicast range.
    pub fn new(number: u32) -> Option<Self> {
        (1..MULTICAST_16B).contains(&number).then_some(Self(number))
    }

    /// The number.
    pub fn get(self) -> u32 {
        self.0
    }

    /// Whether it needs 16B packets.
    pub fn is_extended(self) -> bool {
        self.0 >= MULTICAST_9B.into()
    }
}

impl FromStr for Lid {
    type Err = LidError;

    fn from_str(text: &str) -> Result<Self, LidError> {
        let number = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
            Some(digits) => u32::from_str_radix(digits, 16),
            None => text.parse(),
        };
        number.ok().and_then(Self::new).ok_or(LidError)
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Where the multicast range starts, in 9B and in 16B headers.
pub(crate) const MULTICAST_9B: u16 = 0xC000;
pub(crate) const MULTICAST_16B: u32 = 0xF0_0000;
