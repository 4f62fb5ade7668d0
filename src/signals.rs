//! Every signal that the command catches.

use std::ffi::c_int;
use std::sync::Arc;
use std::task::Poll;
use std::{fs, future, io};

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Makes a write past `ulimit -f` fail with EFBIG, which is reported and cleaned up after like any
/// other failure, rather than end the process with SIGXFSZ.
pub(crate) fn survive_file_size_limit() -> io::Result<()> {
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default()).map(drop)
}

/// Receives a set of signals. Once it has been made, they no longer end the process by themselves.
pub(crate) struct Signals(Vec<(SignalKind, Signal)>);

impl Signals {
    /// Catches SIGINT, SIGTERM and SIGHUP. SIGHUP is left alone if the process ignores it, since a
    /// handler would undo what nohup(1) has arranged.
    pub(crate) fn stop() -> io::Result<Self> {
        if may_be_ignored(HANGUP) {
            Self::stop_without_hangup()
        } else {
            Self::catch(&[INTERRUPT, TERMINATE, HANGUP])
        }
    }

    /// Catches SIGINT and SIGTERM, for a command to which SIGHUP means [`Self::reload`].
    pub(crate) fn stop_without_hangup() -> io::Result<Self> {
        Self::catch(&[INTERRUPT, TERMINATE])
    }

    /// Catches SIGHUP.
    pub(crate) fn reload() -> io::Result<Self> {
        Self::catch(&[HANGUP])
    }

    /// Catches nothing.
    pub(crate) fn none() -> Self {
        Self(Vec::new())
    }

    fn catch(kinds: &[SignalKind]) -> io::Result<Self> {
        let streams = kinds.iter().map(|&kind| Ok((kind, signal(kind)?)));
        streams.collect::<io::Result<_>>().map(Self)
    }

    /// Waits for the next signal of the set.
    pub(crate) async fn next(&mut self) -> CaughtSignal {
        future::poll_fn(|cx| {
            for (kind, stream) in &mut self.0 {
                if stream.poll_recv(cx).is_ready() {
                    return Poll::Ready(CaughtSignal(kind.as_raw_value()));
                }
            }
            Poll::Pending
        })
        .await
    }
}

#[derive(Clone, Copy)]
pub(crate) struct CaughtSignal(c_int);

impl CaughtSignal {
    /// Ends the process as the signal would have done. A shell stops its script only if the
    /// command died of the signal, and not if it exited with a status.
    pub(crate) fn end_process(self) -> io::Result<()> {
        signal_hook::low_level::emulate_default_handler(self.0)
    }
}

/// Whether the process ignores a signal, or that cannot be told. This reads `/proc`, because
/// sigaction(2) would need `unsafe`.
fn may_be_ignored(kind: SignalKind) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask & (1 << (kind.as_raw_value() - 1)) != 0)
}

const INTERRUPT: SignalKind = SignalKind::interrupt();
const TERMINATE: SignalKind = SignalKind::terminate();
const HANGUP: SignalKind = SignalKind::hangup();
