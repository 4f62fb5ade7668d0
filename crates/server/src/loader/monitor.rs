//! A thread that notices mounts and unmounts, and ticks in between.

use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Stops its thread when dropped.
pub(crate) struct Monitor(Option<(PipeWriter, JoinHandle<()>)>);

impl Monitor {
    /// Calls `refresh` with `true` at once and whenever the mounts have changed, and with `false`
    /// after each second without that.
    pub(crate) fn start(mut refresh: impl FnMut(bool) + Send + 'static) -> io::Result<Self> {
        // proc_pid_mounts(5): a change to the table is a priority event.
        let mounts = File::open("/proc/thread-self/mounts")?;
        let (stopped, stop) = io::pipe()?;
        let run = move || {
            refresh(true);
            loop {
                let mut sources = [
                    PollFd::new(&stopped, PollFlags::IN),
                    PollFd::new(&mounts, PollFlags::PRI),
                ];
                _ = poll(&mut sources, Some(&TICK));
                let [is_stopped, have_changed] = sources.map(|it| !it.revents().is_empty());
                if is_stopped {
                    return;
                }
                refresh(have_changed);
            }
        };
        let thread = thread::Builder::new().name("flitfs-mounts".to_owned());
        Ok(Self(Some((stop, thread.spawn(run)?))))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some((mut stop, thread)) = self.0.take() {
            // Closing is not enough while a child between `fork` and `exec` shares the descriptor.
            _ = stop.write(&[0]);
            _ = thread.join();
        }
    }
}

const TICK: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};
