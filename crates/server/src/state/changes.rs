//! The operations of a client that are changing something just now.
//!
//! A write of a client that has ended must not land after its lock has passed to somebody else. So
//! its state in an export is freed only once its changes there are over, and it can begin no more.
//! One that waits for a stalled export thus holds up nothing in the others.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Client, Error, Result};
use crate::export::FileId;

#[derive(Default)]
pub(super) struct Changes {
    /// The export of each.
    running: Mutex<Vec<u32>>,
    ended: Notify,
}

/// One operation that has an effect, until this is dropped.
pub(crate) struct RunningChange {
    client: Arc<Client>,
    export: u32,
}

impl Client {
    /// Counts a change in the export of `file`.
    pub(crate) fn begin_change(self: &Arc<Self>, file: &FileId) -> Result<RunningChange> {
        let (client, export) = (self.clone(), file.export());
        self.changes.running.lock().push(export);
        let change = RunningChange { client, export };
        // Checked last, so that whoever ends the client either sees the change or is seen here.
        if self.lease.has_ended() {
            return Err(Error::Expired);
        }
        Ok(change)
    }
}

impl Changes {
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

impl Drop for RunningChange {
    fn drop(&mut self) {
        let changes = &self.client.changes;
        let mut running = changes.running.lock();
        let position = running.iter().position(|&export| export == self.export);
        running.swap_remove(position.expect("it was counted when it began"));
        drop(running);
        if self.client.lease.has_ended() {
            changes.ended.notify_waiters();
        }
    }
}
