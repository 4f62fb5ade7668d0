//! Giving up a request whose process has got a signal.
//!
//! The kernel sends INTERRUPT for any signal, a timer's or a child's too, and does not say which it
//! was. But programs do not expect EINTR from a file, and Linux's NFS client gives up only for a
//! signal that kills. So after an INTERRUPT, `/proc` is asked which signals are pending. It is asked
//! again and again, since a later signal brings no second INTERRUPT.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fuser::RequestId;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::sleep;

use crate::process::{ProcessStatus, is_dying};

/// The interrupts of the requests that are waiting.
#[derive(Default)]
pub(crate) struct Interrupts(Mutex<HashMap<RequestId, Interrupt>>);

/// Tells whether the kernel has interrupted one request.
#[derive(Clone, Default)]
pub(crate) struct Interrupt(Arc<SetOnce<()>>);

/// The signals for which a request is given up.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Interruptible {
    /// None. This is for a page that the kernel writes back, whose data would be lost.
    Never,
    /// Those that end the process. This is for I/O, where EINTR would be SIGBUS to a process that
    /// has mapped the file, and would make one that saves its work on Ctrl-C fail to.
    ByFatalSignal,
    /// Those that end the process, and a Ctrl-C that is caught, as a shell or Python catches it.
    ByCtrlC,
    /// Those that end the process, even if it has already taken one. This is for close(2), which a
    /// killed process does for each of its files. The kernel sends no INTERRUPT then.
    ByDeath,
}

impl Interrupts {
    pub(crate) fn register(&self, request: RequestId, interrupt: Interrupt) {
        self.0.lock().insert(request, interrupt);
    }

    pub(crate) fn unregister(&self, request: RequestId) {
        self.0.lock().remove(&request);
    }

    pub(crate) fn deliver(&self, request: RequestId) {
        if let Some(interrupt) = self.0.lock().get(&request) {
            _ = interrupt.0.set(());
        }
    }
}

impl Interrupt {
    /// Returns once the process has got any signal.
    pub(crate) async fn any_signal(&self) {
        self.0.wait().await;
    }

    /// Returns once the request of thread `pid` is to be given up.
    pub(crate) async fn give_up(&self, pid: u32, when: Interruptible) {
        match when {
            Interruptible::Never => return std::future::pending().await,
            Interruptible::ByFatalSignal | Interruptible::ByCtrlC => self.any_signal().await,
            Interruptible::ByDeath => {}
        }
        let is_ending = |status: ProcessStatus| {
            status.has_fatal_signal() || (when == Interruptible::ByCtrlC && status.has_sigint())
        };
        loop {
            sleep(CHECK_INTERVAL).await;
            // A thread that cannot be looked at must not become impossible to kill.
            if is_dying(pid)
                || (self.0.initialized() && ProcessStatus::read(pid).is_none_or(is_ending))
            {
                return;
            }
        }
    }
}

/// This is also how long a request has to end by itself, as it will if the server answers.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
