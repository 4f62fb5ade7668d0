//! Counts the operations of a client that are changing something just now.
//!
//! Once a client has ended, none of its writes may land after its lock has passed to somebody else.
//! So it can begin no more changes, and its state in an export is freed only when its changes there
//! have finished. They are counted by export, so that a change which waits for a stalled export
//! holds up nothing in the others.

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::export::FileId;

#[derive(Default)]
pub(super) struct RunningChanges {
    /// The export of each running change.
    running: Mutex<Vec<u32>>,
    /// Notified when a change finishes after its client has ended.
    finished: Notify,
}

impl RunningChanges {
    pub(super) fn begin(&self, export: u32) {
        self.running.lock().push(export);
    }

    pub(super) fn finish(&self, export: u32) {
        let mut running = self.running.lock();
        let position = running.iter().position(|&other| other == export);
        running.swap_remove(position.expect("it was counted when it began"));
    }

    /// Makes the callers of [`Self::wait`] look again.
    pub(super) fn wake_waiters(&self) {
        self.finished.notify_waiters();
    }

    /// Waits until no change is running in the export of `file`. The client must have ended.
    pub(super) async fn wait(&self, file: &FileId) {
        loop {
            let finished = self.finished.notified();
            if !self.running.lock().contains(&file.export()) {
                return;
            }
            finished.await;
        }
    }
}
