//! Flow control (RFC 8166 §3.3.1).

/// How many Calls a requester may have outstanding on one connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Credits(u32);

impl Credits {
    /// What our requester asks for, and has Receives posted for.
    pub(super) const REQUESTED: u32 = 128;
    /// What our responder grants, and has Receives posted for.
    pub(super) const GRANTED: u32 = 64;
    /// Of the reverse direction: what our server asks for and our client grants (RFC 8167 §4.1).
    pub(super) const REVERSE: u32 = 8;
    /// All that a new connection may assume (RFC 8166 §3.3.3).
    pub(super) const INITIAL: Self = Self(1);

    /// The credits after a Reply that grants `grant`. None at all would stall the connection for good.
    pub(super) fn granted(grant: u32) -> Self {
        Self(grant.clamp(1, Self::REQUESTED))
    }

    pub(super) fn calls(self) -> usize {
        self.0 as usize
    }
}
