//! Counts what happened in a run, to show that each kind of fault does occur.

use std::cell::RefCell;
use std::collections::BTreeMap;

use fastrand::Rng;

thread_local!(static COUNTS: RefCell<BTreeMap<&str, u64>> = const { RefCell::new(BTreeMap::new()) });

pub(crate) fn count(what: &'static str) {
    tracing::trace!("one more of the {what}");
    COUNTS.with_borrow_mut(|counts| *counts.entry(what).or_default() += 1);
}

/// Decides by `chance`, and counts a hit.
pub(crate) fn happens(rng: &mut Rng, chance: f64, what: &'static str) -> bool {
    let happens = chance > 0.0 && rng.f64() < chance;
    if happens {
        count(what);
    }
    happens
}

pub(crate) fn take() -> BTreeMap<&'static str, u64> {
    COUNTS.take()
}
