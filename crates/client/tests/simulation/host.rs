//! One machine's process: a tokio runtime that runs only when it is given a turn.

use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::task::Poll;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

use crate::kernel::{self, HOST, clock};

/// Dropping a host is a crash: none of its tasks runs again, and no destructor.
pub(crate) struct Host {
    number: usize,
    runtime: ManuallyDrop<Runtime>,
    /// The host gets no turn before this time.
    pub(crate) frozen_until: Duration,
}

impl Host {
    pub(crate) fn new(number: usize) -> Self {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name_fn(|| panic!("a thread cannot be simulated; use `Workers`"))
            .build();
        Self {
            number,
            runtime: ManuallyDrop::new(runtime.unwrap()),
            frozen_until: Duration::ZERO,
        }
    }

    /// Does `work`, which may spawn tasks, as this host.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        HOST.set(self.number);
        kernel::with(|kernel| kernel.due[self.number] = clock::now());
        let _context = self.runtime.enter();
        work()
    }

    pub(crate) fn due(&self) -> Duration {
        kernel::with(|kernel| kernel.due[self.number]).max(self.frozen_until)
    }

    /// Runs its tasks until the runtime next looks at its sockets.
    pub(crate) fn take_turn(&self) {
        HOST.set(self.number);
        let mut has_begun = false;
        self.runtime.block_on(poll_fn(|cx| {
            if std::mem::replace(&mut has_begun, true) {
                return Poll::Ready(());
            }
            kernel::with(|kernel| kernel.on_idle = Some(cx.waker().clone()));
            Poll::Pending
        }));
    }
}
