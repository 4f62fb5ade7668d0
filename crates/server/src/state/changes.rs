//! The operations of a client that are changing something just now.
//!
//! A write of a client that has ended must not land after its lock has passed to somebody else. So
//! its state in an export is freed only once its changes there are over, and it can begin no more.
//! One that waits for a stalled export thus holds up nothing in the others.

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::export::FileId;

#[derive(Default)]
pub(super) struct Changes {
    /// The export of each.
    running: Mutex<Vec<u32>>,
    ended: Notify,
}

impl Changes {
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
        self.ended.notify_waiters();
    }

    /// Waits until a client that has ended changes nothing in the export of `file`.
    pub(super) async fn wait(&self, file: &FileId) {
        loop {
            let ended = self.ended.notified();
            if !self.running.lock().contains(&file.export()) {
                return;
            }
            ended.await;
        }
    }
}
