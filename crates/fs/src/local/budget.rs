//! A bound on the descriptors that clients can make the server hold.

use std::sync::{Arc, Once};

use crate::{Error, Result};

pub(super) struct Budget {
    /// Each permit is a reference to this.
    permits: Arc<()>,
    capacity: usize,
    what: &'static str,
    warning: Once,
}

/// A part of a budget, until it is dropped.
pub(super) struct Permit {
    _counted: Arc<()>,
}

impl Budget {
    pub(super) fn new(capacity: u64, what: &'static str) -> Self {
        Self {
            permits: Arc::default(),
            capacity: capacity.try_into().unwrap_or(usize::MAX),
            what,
            warning: Once::new(),
        }
    }

    pub(super) fn take(&self) -> Result<Permit> {
        let counted = self.permits.clone();
        if Arc::strong_count(&counted) - 1 > self.capacity {
            let Self { capacity, what, .. } = self;
            let warn = || tracing::warn!("clients have reached the limit of {capacity} {what}");
            self.warning.call_once(warn);
            return Err(Error::TryLater);
        }
        Ok(Permit { _counted: counted })
    }
}
