//! A session's reply cache (RFC 8881 §2.10.6).
//!
//! A slot's sequence ID and cached reply change only when its request finishes. So a request whose
//! SEQUENCE fails leaves no trace.

use flitfs_nfs::v4::{Sequence, Status};
use flitfs_xdr::Message;

use crate::state::PrincipalId;

/// The results of a whole COMPOUND.
pub(super) type CachedReply = Box<Message>;

pub(super) struct SlotTable {
    slots: Box<[Slot]>,
    running: usize,
}

#[derive(Default)]
struct Slot {
    /// The sequence ID of the last request that finished.
    sequence: u32,
    /// What that request looked like, and its reply if that was cached.
    last: Option<(RequestFingerprint, Option<CachedReply>)>,
    /// Whether the next request is running.
    is_running: bool,
    /// Whether the running request began before the latest request on a new connection.
    is_old: bool,
}

/// What a retry must have in common with its original (§2.10.6.1.3.1).
#[derive(Clone, Eq, PartialEq)]
pub(super) struct RequestFingerprint {
    pub(super) principal: PrincipalId,
    pub(super) operations: u32,
}

/// What a slot knows about a request.
#[derive(Debug, PartialEq)]
pub(super) enum SlotLookup {
    /// The request is new. The caller must run it, and then finish or abandon it.
    New,
    /// The request has run before. This is its reply, if that was cached.
    Retry(Option<CachedReply>),
}

impl SlotTable {
    pub(super) fn new(count: u32) -> Self {
        Self {
            slots: (0..count).map(|_| Slot::default()).collect(),
            running: 0,
        }
    }

    pub(super) fn begin(
        &mut self,
        request: &Sequence,
        fingerprint: &RequestFingerprint,
    ) -> Result<SlotLookup, Status> {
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
                Ok(SlotLookup::New)
            }
            (0, false, Some((original, reply))) if original == fingerprint => {
                Ok(SlotLookup::Retry(reply.clone()))
            }
            (0, false, Some(_)) => Err(Status::SEQ_FALSE_RETRY),
            _ => Err(Status::SEQ_MISORDERED),
        }
    }

    pub(super) fn finish(
        &mut self,
        slot: u32,
        fingerprint: RequestFingerprint,
        reply: Option<CachedReply>,
    ) {
        self.running -= 1;
        let slot = &mut self.slots[slot as usize];
        *slot = Slot {
            sequence: slot.sequence.wrapping_add(1),
            last: Some((fingerprint, reply)),
            is_running: false,
            is_old: false,
        };
    }

    pub(super) fn abandon(&mut self, slot: u32) {
        self.running -= 1;
        self.slots[slot as usize].is_running = false;
    }

    /// Notes that a request has come on a new connection.
    pub(super) fn note_new_connection(&mut self) {
        for slot in &mut self.slots {
            slot.is_old = true;
        }
    }

    /// Whether a request is still running that began before the last [`Self::note_new_connection`].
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

    const FINGERPRINT: RequestFingerprint = RequestFingerprint {
        principal: PrincipalId::Uid(1),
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
    fn a_retry_in_a_slot_gets_the_cached_reply() {
        let mut slots = SlotTable::new(2);
        let reply = Some(Box::new(7u32.to_message()));
        assert_eq!(
            slots.begin(&request(1, 1), &FINGERPRINT),
            Ok(SlotLookup::New)
        );
        assert_eq!(
            slots.begin(&request(1, 1), &FINGERPRINT),
            Err(Status::DELAY)
        );
        slots.finish(1, FINGERPRINT, reply.clone());
        let retry = slots.begin(&request(1, 1), &FINGERPRINT);
        assert_eq!(retry, Ok(SlotLookup::Retry(reply)));
    }

    #[test]
    fn a_request_that_predates_a_new_connection_is_old_until_it_finishes() {
        let mut slots = SlotTable::new(2);
        slots.begin(&request(0, 1), &FINGERPRINT).unwrap();
        slots.note_new_connection();
        slots.begin(&request(1, 1), &FINGERPRINT).unwrap();
        assert!(slots.has_old_request());
        slots.finish(0, FINGERPRINT, None);
        assert!(!slots.has_old_request());
    }

    #[test]
    fn an_abandoned_request_runs_again() {
        let mut slots = SlotTable::new(1);
        slots.begin(&request(0, 1), &FINGERPRINT).unwrap();
        slots.abandon(0);
        assert_eq!(slots.running(), 0);
        assert_eq!(
            slots.begin(&request(0, 1), &FINGERPRINT),
            Ok(SlotLookup::New)
        );
    }

    #[test]
    fn only_the_next_sequence_id_is_new_and_it_wraps() {
        let mut slots = SlotTable::new(1);
        assert_eq!(
            slots.begin(&request(1, 1), &FINGERPRINT),
            Err(Status::BADSLOT)
        );
        for sequence in [0, 2, u32::MAX] {
            let lookup = slots.begin(&request(0, sequence), &FINGERPRINT);
            assert_eq!(lookup, Err(Status::SEQ_MISORDERED));
        }
        slots.slots[0].sequence = u32::MAX;
        assert_eq!(
            slots.begin(&request(0, 0), &FINGERPRINT),
            Ok(SlotLookup::New)
        );
    }

    #[test]
    fn another_user_does_not_get_the_cached_reply() {
        let mut slots = SlotTable::new(1);
        slots.begin(&request(0, 1), &FINGERPRINT).unwrap();
        slots.finish(0, FINGERPRINT, Some(Box::new(7u32.to_message())));
        let other = RequestFingerprint {
            principal: PrincipalId::Uid(2),
            ..FINGERPRINT
        };
        let retry = slots.begin(&request(0, 1), &other);
        assert_eq!(retry, Err(Status::SEQ_FALSE_RETRY));
    }
}
