//! Asking whether a mount answers, so that a [walk](super::walk) need not enter one that hangs.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use flitfs_runtime::descriptors;

use super::inode::Inode;
use super::queues::Queues;
use super::{fd, volume};
use crate::{Name, Result};

/// The probes that were not answered in time, by the digest of their mount point. Each channel
/// delivers the time of the late answer.
#[derive(Default)]
pub(super) struct Probes(HashMap<u64, Receiver<Instant>>);

impl Probes {
    /// Whether the file system that is mounted at `name` answers, if only with an error.
    pub(super) fn answers(&mut self, queues: &Queues, dir: &Inode, name: Name) -> Result<bool> {
        let point_digest = volume::mount_point_digest(&dir.id, name.as_bytes());
        if let Some(late) = self.0.remove(&point_digest) {
            match late.try_recv() {
                // The mount is merely slow.
                Ok(answered) if answered.elapsed() < LATE_ANSWER_LIFETIME => return Ok(true),
                Err(TryRecvError::Empty) => {
                    self.0.insert(point_digest, late);
                    return Ok(false);
                }
                _ => {}
            }
        }
        let dir = dir.as_fd().try_clone_to_owned()?;
        let name = name.as_bytes().to_vec();
        let (sender, answer) = mpsc::channel();
        drop(queues.provisional(point_digest).workers.run(move || {
            let _descriptors = descriptors().charge(2);
            // `statx` may be answered from a cache, but `statfs` reaches the daemon or server.
            _ = fd::pin(dir, &name).and_then(|top| fd::stat(&top).and(rustix::fs::fstatfs(&top)));
            _ = sender.send(Instant::now());
        }));
        let has_answered = answer.recv_timeout(ANSWER_WAIT_MAX).is_ok();
        if !has_answered {
            self.0.insert(point_digest, answer);
        }
        Ok(has_answered)
    }
}

/// Half of the time that a call waits for a search.
const ANSWER_WAIT_MAX: Duration = Duration::from_secs(1);
/// Longer than a client pauses before it repeats a call.
const LATE_ANSWER_LIFETIME: Duration = Duration::from_secs(30);
