//! Notices and logs the exports whose file system has stopped answering.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::{info, warn};

use crate::export::BackendInstance;
use crate::metrics::Metrics;

/// Tells which of a server's exports are stalled. An export is stalled once a call has waited 5
/// seconds for its file system.
#[derive(Default)]
pub struct Stalls {
    watched: Mutex<Vec<WatchedExport>>,
    /// The exports that still had calls waiting when the server shut down.
    unanswered: OnceLock<Vec<PathBuf>>,
}

/// An export that is watched. It is watched for as long as calls can be running on its back end,
/// even after it is withdrawn.
struct WatchedExport {
    path: PathBuf,
    instance: Weak<BackendInstance>,
    is_stalled: bool,
}

impl Stalls {
    /// The exports that were stalled at most a second ago. After a
    /// [shutdown](crate::Server::shutdown), those on which it left calls unanswered.
    pub fn paths(&self) -> Vec<PathBuf> {
        let unanswered = self.unanswered.get().cloned();
        unanswered.unwrap_or_else(|| self.paths_of(|export| export.is_stalled))
    }

    /// Records which exports still have calls waiting, when a server that is stopping gives up on
    /// them.
    pub(crate) fn note_unanswered(&self) {
        self.unanswered
            .get_or_init(|| self.paths_of(|export| export.has_waited(UNANSWERED_AFTER)));
    }

    fn paths_of(&self, is_wanted: impl Fn(&&WatchedExport) -> bool) -> Vec<PathBuf> {
        let watched = self.watched.lock();
        let wanted = watched.iter().filter(is_wanted);
        wanted.map(|export| export.path.clone()).collect()
    }

    pub(crate) fn watch(&self, path: &Path, instance: &Arc<BackendInstance>) {
        self.watched.lock().push(WatchedExport {
            path: path.to_owned(),
            instance: Arc::downgrade(instance),
            is_stalled: false,
        });
    }

    /// Samples every export once a second, and never returns.
    pub(crate) async fn run(self: Arc<Self>, metrics: Option<Arc<Metrics>>) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            self.watched.lock().retain_mut(WatchedExport::update);
            if let Some(metrics) = &metrics {
                metrics.set_stalled_exports(self.paths().len());
            }
        }
    }
}

impl WatchedExport {
    /// Logs when the export stalls or recovers, and returns whether its back end still exists.
    fn update(&mut self) -> bool {
        let is_stalled = self.has_waited(STALLED_AFTER);
        let path = &self.path;
        if is_stalled && !self.is_stalled {
            warn!("{path:?} is stalled: a call has waited {STALLED_AFTER:?} for its file system");
        } else if self.is_stalled && !is_stalled {
            info!("{path:?} answers again");
        }
        self.is_stalled = is_stalled;
        self.instance.upgrade().is_some()
    }

    fn has_waited(&self, time: Duration) -> bool {
        let waited = self
            .instance
            .upgrade()
            .and_then(|instance| instance.stall());
        waited.is_some_and(|waited| waited >= time)
    }
}

const INTERVAL: Duration = Duration::from_secs(1);
const STALLED_AFTER: Duration = Duration::from_secs(5);
/// How long a call must have waited to count as unanswered at shutdown. A server that stops waits
/// longer than this for a call, even after [`BackendInstance::stall`] has rounded the wait down.
const UNANSWERED_AFTER: Duration = Duration::from_secs(2);
