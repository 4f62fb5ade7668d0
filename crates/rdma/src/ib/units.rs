//! Numbers with rules.

use std::ops::Add;

/// A 24-bit packet sequence number. It wraps, so it has a distance and no order.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Psn(u32);

impl Psn {
    const SPARE_BITS: u32 = 8;

    pub(crate) fn new(number: u32) -> Self {
        Self(number & (u32::MAX >> Self::SPARE_BITS))
    }

    pub(crate) fn value(self) -> u32 {
        self.0
    }

    pub(crate) fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// How many packets `self` is ahead of `other`; negative when it is behind.
    pub(crate) fn ahead_of(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << Self::SPARE_BITS).cast_signed() >> Self::SPARE_BITS
    }
}

impl Add<u64> for Psn {
    type Output = Self;

    fn add(self, packets: u64) -> Self {
        Self::new(self.0.wrapping_add(packets as u32))
    }
}

/// A 24-bit queue pair number.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Qpn(u32);

impl Qpn {
    /// QP1, which carries connection management.
    pub(crate) const MANAGEMENT: Self = Self(1);
    pub(crate) const MASK: u32 = 0xFF_FFFF;

    pub(crate) fn new(number: u32) -> Self {
        Self(number & Self::MASK)
    }

    pub(crate) fn value(self) -> u32 {
        self.0
    }

    /// Whether a connection may have this number: 0 and 1 manage, and all ones is multicast.
    pub(crate) fn is_ordinary(self) -> bool {
        (2..Self::MASK).contains(&self.0)
    }
}

/// A path MTU: the payload of a full packet, a power of two from 256 to 4096 bytes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Mtu(u8);

impl Mtu {
    pub(crate) const MAX: Self = Self(5);

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        (1..=Self::MAX.0).contains(&code).then_some(Self(code))
    }

    /// The largest that is at most `bytes`.
    pub(crate) fn within(bytes: usize) -> Option<Self> {
        (1..=Self::MAX.0)
            .map(Self)
            .rfind(|mtu| mtu.bytes() <= bytes)
    }

    pub(crate) fn code(self) -> u8 {
        self.0
    }

    pub(crate) fn bytes(self) -> usize {
        128 << self.0
    }

    /// How many packets a message of `len` bytes takes. An empty one takes one.
    pub(crate) fn packets(self, len: usize) -> u64 {
        len.div_ceil(self.bytes()).max(1) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_compare_across_the_wrap() {
        let last = Psn::new(0xFF_FFFF);
        assert_eq!(last + 3, Psn::new(2));
        assert_eq!(Psn::new(0).previous(), last);
        assert_eq!((last + 3).ahead_of(last), 3);
        assert_eq!(last.ahead_of(last + 3), -3);
    }

    #[test]
    fn mtu_is_the_largest_that_fits() {
        let within = |bytes| Mtu::within(bytes).map(Mtu::bytes);
        assert_eq!(
            [255, 256, 1404, 4095, 65_440].map(within),
            [None, Some(256), Some(1024), Some(2048), Some(4096)]
        );
    }
}
