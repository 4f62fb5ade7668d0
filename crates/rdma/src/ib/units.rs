//! PSNs, queue pair numbers and path MTUs.

use std::ops::Add;

/// A packet sequence number, of 24 bits or of Omni-Path's 31. It wraps, so it has a distance and no
/// order.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Psn {
    number: u32,
    spare_bits: u32,
}

impl Psn {
    /// A 24-bit PSN.
    pub(crate) fn new(number: u32) -> Self {
        Self::masked(number, 8)
    }

    /// A 31-bit PSN.
    pub(crate) fn wide(number: u32) -> Self {
        Self::masked(number, 1)
    }

    /// The same number, in a sequence that wraps at 31 bits.
    pub(crate) fn widened(self) -> Self {
        Self::wide(self.number)
    }

    fn masked(number: u32, spare_bits: u32) -> Self {
        let number = number & (u32::MAX >> spare_bits);
        Self { number, spare_bits }
    }

    pub(crate) fn value(self) -> u32 {
        self.number
    }

    pub(crate) fn previous(self) -> Self {
        Self::masked(self.number.wrapping_sub(1), self.spare_bits)
    }

    /// How many packets `self` is ahead of `other`; negative when it is behind.
    pub(crate) fn ahead_of(self, other: Self) -> i32 {
        let spare_bits = other.spare_bits;
        (self.number.wrapping_sub(other.number) << spare_bits).cast_signed() >> spare_bits
    }
}

impl Default for Psn {
    fn default() -> Self {
        Self::new(0)
    }
}

impl Add<u64> for Psn {
    type Output = Self;

    fn add(self, packets: u64) -> Self {
        Self::masked(self.number.wrapping_add(packets as u32), self.spare_bits)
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

    /// Whether a connection may have this number: 0 and 1 are for management, and all ones is
    /// multicast.
    pub(crate) fn is_ordinary(self) -> bool {
        (2..Self::MASK).contains(&self.0)
    }
}

/// A path MTU: the payload of a full packet, a power of two from 256 to 8192 bytes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Mtu(u8);

impl Mtu {
    /// InfiniBand's and RoCE's largest.
    pub(crate) const MAX: Self = Self(5);
    pub(crate) const OPA_MAX: Self = Self(6);

    /// Omni-Path's code 7 is 10240 bytes, of which a connection uses 8192.
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        (1..=7)
            .contains(&code)
            .then_some(Self(code).min(Self::OPA_MAX))
    }

    /// RoCE's largest MTU that is at most `bytes`.
    pub(crate) fn within(bytes: usize) -> Option<Self> {
        Self::within_opa(bytes).map(|mtu| mtu.min(Self::MAX))
    }

    /// Omni-Path's largest MTU that is at most `bytes`.
    pub(crate) fn within_opa(bytes: usize) -> Option<Self> {
        (1..=Self::OPA_MAX.0)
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
        assert_eq!((last.widened() + 3).value(), 0x100_0002);
        let last = Psn::wide(u32::MAX);
        assert_eq!((last.value(), last + 3), (0x7FFF_FFFF, Psn::wide(2)));
        assert_eq!((last + (1 << 29)).ahead_of(last), 1 << 29);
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
