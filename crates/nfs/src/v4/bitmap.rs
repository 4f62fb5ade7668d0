//! Bitmaps of attributes (RFC 8881 §3.3.7).

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use flitfs_xdr::{Decode, Decoder, Encode, Error, Message};

/// A set of attributes or operations (`bitmap4`). Its constants are the single attributes.
///
/// No attribute has a number near 127, so that bit stands for itself and every later one.
#[derive(Clone, Copy, Default, Eq, Hash, PartialEq)]
pub struct Bitmap(u128);

impl Bitmap {
    /// The attributes that say how full a file system is.
    pub const USAGE: Self = Self::of(&[
        Self::FILES_AVAIL,
        Self::FILES_FREE,
        Self::FILES_TOTAL,
        Self::SPACE_AVAIL,
        Self::SPACE_FREE,
        Self::SPACE_TOTAL,
    ]);

    /// The empty set.
    pub const EMPTY: Self = Self(0);

    const LAST: u32 = u128::BITS - 1;

    /// The set of just this number.
    pub const fn bit(number: u32) -> Self {
        let bit = if number < Self::LAST {
            number
        } else {
            Self::LAST
        };
        Self(1 << bit)
    }

    /// The union of `sets`.
    pub const fn of(sets: &[Self]) -> Self {
        match sets {
            [] => Self::EMPTY,
            [first, rest @ ..] => Self(first.0 | Self::of(rest).0),
        }
    }

    /// Whether it has no member.
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether it has every member of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether it has any member of `other`.
    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The members below the lowest one of `limit`: all of them if that is empty.
    pub(super) fn below(self, limit: Self) -> Self {
        Self(self.0 & !limit.0 & limit.0.wrapping_sub(1))
    }
}

impl BitOr for Bitmap {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Bitmap {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Bitmap {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Bitmap {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Debug for Bitmap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members = (0..=Self::LAST).filter(|&number| self.contains(Self::bit(number)));
        f.debug_set().entries(members).finish()
    }
}

impl Encode for Bitmap {
    fn encode(&self, message: &mut Message) {
        let words = (u128::BITS - self.0.leading_zeros()).div_ceil(u32::BITS);
        message.put(&words);
        for index in 0..words {
            message.put(&((self.0 >> (index * u32::BITS)) as u32));
        }
    }
}

impl Decode<'_> for Bitmap {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Error> {
        let mut set = Self::EMPTY;
        for index in 0..decoder.decode::<u32>()? {
            let word = u128::from(decoder.decode::<u32>()?);
            if word != 0 {
                let shifted = word.checked_shl(index.saturating_mul(u32::BITS));
                set |= shifted.map_or(Self::bit(Self::LAST), Self);
            }
        }
        Ok(set)
    }
}
