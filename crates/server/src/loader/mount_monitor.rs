//! A thread that reports each change to the mount table, and ticks once a second otherwise.

use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Stops its thread when dropped. If a file system blocks the thread, it waits only a few seconds.
pub(crate) struct MountMonitor {
    stop: PipeWriter,
    /// Disconnected when the thread has dropped all that it holds.
    ended: Mutex<Receiver<()>>,
}

impl MountMonitor {
    /// Calls `refresh(true)` at once and whenever the mounts change, and `refresh(false)` after
    /// each second without a change.
    pub(crate) fn start(refresh: impl FnMut(bool) + Send + 'static) -> io::Result<Self> {
        // A change to the mount table is reported as POLLPRI; see proc_pid_mounts(5).
        let mounts = File::open("/proc/thread-self/mounts")?;
        let (stopped, stop) = io::pipe()?;
        let run = move || {
            // Move `refresh` into this call, so that it is dropped before the thread reports its
            // end.
            let mut refresh = refresh;
            refresh(true);
            loop {
                let mut sources = [
                    PollFd::new(&stopped, PollFlags::IN),
                    PollFd::new(&mounts, PollFlags::PRI),
                ];
                _ = poll(&mut sources, Some(&TICK));
                let [is_stopped, have_changed] = sources.map(|source| !source.revents().is_empty());
                if is_stopped {
                    return;
                }
                refresh(have_changed);
            }
        };
        let (running, ended) = mpsc::channel();
        let thread = thread::Builder::new().name("flitfs-mounts".to_owned());
        thread.spawn(move || {
            run();
            drop(running);
        })?;
        let ended = Mutex::new(ended);
        Ok(Self { stop, ended })
    }
}

impl Drop for MountMonitor {
    fn drop(&mut self) {
        // Write a byte, because closing the pipe is not enough while a child process between `fork`
        // and `exec` shares the descriptor.
        _ = self.stop.write(&[0]);
        _ = self.ended.get_mut().recv_timeout(STOP_WAIT);
    }
}

const STOP_WAIT: Duration = Duration::from_secs(3);
const TICK: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};
