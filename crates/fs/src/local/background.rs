//! The background threads of one export, and its shutdown.
//!
//! The tidying thread expires caches and starts flushes. It hands all I/O to other threads, so a
//! disk that hangs cannot stop it. It also keeps a reference to the export until shutdown, so that
//! the export's files are not closed on the thread that drops the `LocalFs`.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use flitfs_runtime::is_event_loop;
use parking_lot::Mutex;

use super::export::LocalExport;
use super::probes::Probes;
use super::search::{Scope, Search};
use super::{LocalCore, walk};

/// Stops the threads when dropped.
pub(super) struct Background {
    stop: Option<Sender<()>>,
    closed: Mutex<Receiver<()>>,
}

struct SearchThreads {
    export: Arc<LocalExport>,
    threads: Vec<JoinHandle<()>>,
}

impl Background {
    /// `closed` is the other end of [`LocalCore::_closed`].
    pub(super) fn start(core: Arc<LocalCore>, closed: Receiver<()>) -> io::Result<Self> {
        let searches = SearchThreads::start(&core.export)?;
        let (stop, stopped) = mpsc::channel();
        spawn("flitfs-tidy", move || {
            while stopped.recv_timeout(tidy_interval(&core)) == Err(RecvTimeoutError::Timeout) {
                tidy(&core);
            }
            // Flush now: if a job or a search hangs, the process will exit before the export is
            // dropped.
            core.export.index.flush();
            drop(searches);
        })?;
        Ok(Self {
            stop: Some(stop),
            closed: Mutex::new(closed),
        })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop = None;
        if !is_event_loop() {
            _ = self.closed.lock().recv_timeout(CLOSE_WAIT_MAX);
        }
    }
}

impl SearchThreads {
    fn start(export: &Arc<LocalExport>) -> io::Result<Self> {
        let mut this = Self {
            export: export.clone(),
            threads: Vec::new(),
        };
        for scope in [Scope::SameMount, Scope::AllMounts] {
            let export = export.clone();
            let mut probes = Probes::default();
            let run = move || {
                let walk = || walk::walk(&export, scope, &mut probes);
                export.searches.of(scope).run(walk);
            };
            this.threads.push(spawn("flitfs-search", run)?);
        }
        Ok(this)
    }
}

impl Drop for SearchThreads {
    fn drop(&mut self) {
        self.export.searches.both().for_each(Search::stop);
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

/// An idle export is tidied less often, because a server may have hundreds of them.
fn tidy_interval(core: &LocalCore) -> Duration {
    if core.export.cache.is_empty() {
        TIDY_INTERVAL_IDLE
    } else {
        TIDY_INTERVAL
    }
}

fn tidy(core: &LocalCore) {
    let export = &core.export;
    export.cache.sweep();
    export.queues.sweep();
    export.searches.both().for_each(Search::sweep);
    core.listings.sweep();
    core.durability.flush_idle();
    export.index.start_flush();
}

fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.to_owned()).spawn(run)
}

const TIDY_INTERVAL: Duration = Duration::from_millis(100);
const TIDY_INTERVAL_IDLE: Duration = Duration::from_secs(1);
/// How long dropping an export waits for its jobs to end and its state to be unlocked.
const CLOSE_WAIT_MAX: Duration = Duration::from_secs(1);
