//! Destination LIDs, which can also name a multicast group or any port.

use std::fmt;

use crate::lid::{Lid, MULTICAST_9B, MULTICAST_16B};

/// A destination, in 16B's 24 bits: a port, a multicast group, or the permissive LID, which any
/// port accepts.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Dlid(pub(super) u32);

impl Dlid {
    pub(super) const PERMISSIVE: Self = Self(0xFF_FFFF);

    pub(super) fn from_9b(field: u16) -> Self {
        match field {
            u16::MAX => Self::PERMISSIVE,
            MULTICAST_9B.. => Self(MULTICAST_16B + u32::from(field - MULTICAST_9B)),
            _ => Self(field.into()),
        }
    }

    /// The LID as a 9B header holds it. It must not be extended.
    pub(super) fn to_9b(self) -> u16 {
        match self.0 {
            MULTICAST_16B.. => self.0 as u16 | MULTICAST_9B,
            _ => self.0 as u16,
        }
    }

    pub(super) fn is_extended(self) -> bool {
        Lid::new(self.0).is_some_and(Lid::is_extended)
    }

    pub(super) fn is_multicast(self) -> bool {
        (MULTICAST_16B..Self::PERMISSIVE.0).contains(&self.0)
    }
}

impl From<Lid> for Dlid {
    fn from(lid: Lid) -> Self {
        Self(lid.get())
    }
}

impl fmt::Display for Dlid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}
