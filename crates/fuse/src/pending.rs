//! Waiting for work that goes on in the background.

use tokio::sync::watch;

/// Counts pieces of work that have begun and not ended.
#[derive(Default)]
pub(crate) struct Pending(watch::Sender<()>);

/// One piece of work, which ends when this is dropped.
pub(crate) struct PendingGuard {
    _receiver: watch::Receiver<()>,
}

impl Pending {
    pub(crate) fn begin(&self) -> PendingGuard {
        PendingGuard {
            _receiver: self.0.subscribe(),
        }
    }

    /// Returns once no work is left.
    pub(crate) async fn wait(&self) {
        self.0.closed().await;
    }
}
