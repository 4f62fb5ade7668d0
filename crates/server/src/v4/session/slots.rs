//! A session's reply cache (RFC 8881 §2.10.6).
//!
//! A slot's sequence ID and cached reply change only when its request finishes. So a request whose
//! SEQUENCE fails leaves no trace.

use flitfs_nfs::v4::{Sequence, Status};
use flitfs_xdr::Message;

/// The results of a whole COMPOUND.
pub(super) type Kept = Box<Message>;

pub(super) struct Slots {
    slots: Box<[Slot]>,
    running: usize,
}

#[derive(Default)]
struct Slot {
    /// The sequence ID of the last request that finished.
    sequence: u32,
    /// What that request looked like, and its reply if that was cached.
    last: Option<(Outline, Option<Kept>)>,
    /// Whether the next request is running.
    is_running: bool,
    /// Whether the running request began before the latest request on a new connection.
    is_old: bool,
}

/// What a retry must have in common with its original (§2.10.6.1.3.1).
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) struct Outline {
    pub(super) principal: Option<u32>,
    pub(super) operations: u32,
}

/// What a slot knows about a request.
#[derive(Debug, PartialEq)]
pub(super) enum Seen {
    /// The request is new. The caller must run it, and then finish or abandon it.
    Never,
    /// The request has run before. This is its reply, if that was cached.
    Answered(Option<Kept>),
}

impl Slots {
    pub(super) fn new(count: u32) -> Self {
        Self {
            slots: (0..count).map(|_| Slot::default()).collect(),
            running: 0,
        }
    }

    pub(super) fn begin(&mut self, request: &Sequence, outline: Outline) -> Result<Seen, Status> {
        let slot = self
            .slots
            .get_mut(request.slot as usize)
            .ok_or(Status::BADSLOT)?;
        let ahead = request.sequence.wrapping_sub(slot.sequence);
        match (ahead, slot.is_running, &slot.last) {
            (1, true, _) => Err(Status::DELAY),
            (1, false, _) => {
                slot.is_running = true;
                slot.is_old = false;
                self.running += 1;
                Ok(Seen::Never)
            }
            (0, false, Some((original, reply))) if *original == outline => {
                Ok(Seen::Answered(reply.clone()))
            }
            (0, false, Some(_)) => Err(Status::SEQ_FALSE_RETRY),
            _ => Err(Status::SEQ_MISORDERED),
        }
    }

    pub(super) fn finish(&mut self, slot: u32, outline: Outline, reply: Option<Kept>) {
        self.running -= 1;
        let slot = &mut self.slots[slot as usize];
        *slot = Slot {
            sequence: slot.sequence.wrapping_add(1),
            last: Some((outline, reply)),
            is_running: false,
            is_old: false,
        };
    }

    pub(super) fn abandon(&mut self, slot: u32) {
        self.running -= 1;
        self.slots[slot as usize].is_running = false;
    }

    /// Notes that a request has come on a new connection.
    pub(super) fn age(&mut self) {
        for slot in &mut self.slots {
            slot.is_old = true;
        }
    }

    /// Whether a request is still running that began before the last [`Self::age`].
    pub(super) fn has_old_request(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_running && slot.is_old)
    }

    pub(super) fn running(&self) -> usize {
        self.running
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }
}

#[cfg(test)]
mod tests {
    use flitfs_xdr::Encode;

    use super::*;

    const OUTLINE: Outline = Outline {
        principal: Some(1),
        operations: 2,
    };

    fn request(slot: u32, sequence: u32) -> Sequence {
        Sequence {
            session: [0; 16],
            sequence,
            slot,
            highest_slot: slot,
            cache_this: true,
        }
    }

    #[test]
    fn a_request_runs_once() {
        let mut slots = Slots::new(2);
        let reply = Some(Box::new(7u32.to_message()));
        assert_eq!(slots.begin(&request(1, 1), OUTLINE), Ok(Seen::Never));
        assert_eq!(slots.begin(&request(1, 1), OUTLINE), Err(Status::DELAY));
        slots.finish(1, OUTLINE, reply.clone());
        let retry = slots.begin(&request(1, 1), OUTLINE);
        assert_eq!(retry, Ok(Seen::Answered(reply)));
    }

    #[test]
    fn a_request_is_old_from_the_next_connection_until_it_ends() {
        let mut slots = Slots::new(2);
        slots.begin(&request(0, 1), OUTLINE).unwrap();
        slots.age();
        slots.begin(&request(1, 1), OUTLINE).unwrap();
        assert!(slots.has_old_request());
        slots.finish(0, OUTLINE, None);
        assert!(!slots.has_old_request());
    }

    #[test]
    fn an_abandoned_request_runs_again() {
        let mut slots = Slots::new(1);
        slots.begin(&request(0, 1), OUTLINE).unwrap();
        slots.abandon(0);
        assert_eq!(slots.running(), 0);
        assert_eq!(slots.begin(&request(0, 1), OUTLINE), Ok(Seen::Never));
    }

    #[test]
    fn only_the_next_number_is_new_and_it_wraps() {
        let mut slots = Slots::new(1);
        assert_eq!(slots.begin(&request(1, 1), OUTLINE), Err(Status::BADSLOT));
        for sequence in [0, 2, u32::MAX] {
            let seen = slots.begin(&request(0, sequence), OUTLINE);
            assert_eq!(seen, Err(Status::SEQ_MISORDERED));
        }
        slots.slots[0].sequence = u32::MAX;
        assert_eq!(slots.begin(&request(0, 0), OUTLINE), Ok(Seen::Never));
    }

    #[test]
    fn another_user_does_not_get_the_kept_reply() {
        let mut slots = Slots::new(1);
        slots.begin(&request(0, 1), OUTLINE).unwrap();
        slots.finish(0, OUTLINE, Some(Box::new(7u32.to_message())));
        let other = Outline {
            principal: Some(2),
            ..OUTLINE
        };
        let retry = slots.begin(&request(0, 1), other);
        assert_eq!(retry, Err(Status::SEQ_FALSE_RETRY));
    }
}
