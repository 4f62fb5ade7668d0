//! Chooses event loops for connections.

use std::sync::Arc;

use tokio::runtime::Handle;

/// A loop's load is the number of references to it.
#[derive(Clone)]
pub(super) struct Spread(Arc<[Arc<Handle>]>);

impl Spread {
    pub(super) fn new(loops: &[Handle]) -> Self {
        Self(loops.iter().cloned().map(Arc::new).collect())
    }

    /// The loop with the fewest connections. It counts one more while the reference lives.
    pub(super) fn idlest(&self) -> Arc<Handle> {
        let idlest = self.0.iter().min_by_key(|handle| Arc::strong_count(handle));
        idlest.expect("there is a core").clone()
    }
}
