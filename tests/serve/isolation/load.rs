//! Calls that are kept in flight while a test does something else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use flitfs_nfs::v3::{self, Handle, Stability};
use tokio::task::JoinSet;

use crate::nfs3_client::{Nfs3Client, write_call};

/// Tasks that each repeat one call until they are stopped. Every call must succeed.
#[derive(Default)]
pub(super) struct Load {
    callers: JoinSet<()>,
    answered: Arc<AtomicUsize>,
    is_stopped: Arc<AtomicBool>,
}

impl Load {
    pub(super) fn add_writers(
        &mut self,
        client: &Nfs3Client,
        file: Handle,
        count: usize,
        bytes: usize,
    ) {
        let data = Bytes::from_static(&ZEROS[..bytes]);
        self.add(client, write_call(file, data, Stability::Unstable), count);
    }

    /// Adds `count` tasks that repeat `call`.
    pub(super) fn add<P>(&mut self, client: &Nfs3Client, call: P, count: usize)
    where
        P: v3::Procedure + Clone + Send + Sync + 'static,
    {
        for _ in 0..count {
            let client = client.clone();
            let call = call.clone();
            let answered = self.answered.clone();
            let is_stopped = self.is_stopped.clone();
            self.callers.spawn(async move {
                while !is_stopped.load(Relaxed) {
                    client.call(call.clone()).await;
                    answered.fetch_add(1, Relaxed);
                }
            });
        }
    }

    pub(super) fn answered(&self) -> usize {
        self.answered.load(Relaxed)
    }

    pub(super) fn assert_none_failed(&mut self) {
        assert!(self.callers.try_join_next().is_none());
    }

    /// Starts no further call.
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// Stops, and waits for the calls in flight.
    pub(super) async fn finish(self) {
        self.stop();
        self.callers.join_all().await;
    }
}

pub(super) static ZEROS: [u8; 1 << 20] = [0; 1 << 20];
