//! One event loop per core, each on a thread of its own.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::threads;

/// Running event loops. Dropping them ends their tasks and waits for their workers.
pub(super) struct Loops {
    spread: Spread,
    threads: Vec<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Loops {
    pub(super) fn start() -> io::Result<Self> {
        let (mut loops, mut threads) = (Vec::new(), Vec::new());
        let count = if threads::is_confined() {
            loops.push(Arc::new(Handle::current()));
            0
        } else {
            thread::available_parallelism()?.get()
        };
        for index in 0..count {
            let runtime = Builder::new_current_thread()
                .enable_all()
                .max_blocking_threads(WORKERS_PER_LOOP)
                .thread_name("flitfs-worker")
                .build()?;
            loops.push(Arc::new(runtime.handle().clone()));
            let (stop, stopped) = oneshot::channel();
            let thread = thread::Builder::new().name(format!("flitfs-loop-{index}"));
            threads.push((stop, thread.spawn(move || _ = runtime.block_on(stopped))?));
        }
        Ok(Self {
            spread: Spread(loops.into()),
            threads,
        })
    }

    pub(super) fn spread(&self) -> &Spread {
        &self.spread
    }
}

impl Drop for Loops {
    fn drop(&mut self) {
        let (stops, threads): (Vec<_>, Vec<_>) = self.threads.drain(..).unzip();
        drop(stops);
        for thread in threads {
            // A panic on a loop has been printed already.
            let _ = thread.join();
        }
    }
}

/// Chooses loops for connections. A loop's load is the number of references to it.
#[derive(Clone)]
pub(super) struct Spread(Arc<[Arc<Handle>]>);

impl Spread {
    /// The loop with the fewest connections. It counts one more while the reference lives.
    pub(super) fn idlest(&self) -> Arc<Handle> {
        let idlest = self.0.iter().min_by_key(|handle| Arc::strong_count(handle));
        idlest.expect("there is a core").clone()
    }

    pub(super) fn handles(&self) -> Vec<Handle> {
        self.0.iter().map(|handle| Handle::clone(handle)).collect()
    }
}

/// Threads start when needed and end when idle. Twice what one connection may occupy.
const WORKERS_PER_LOOP: usize = 64;
