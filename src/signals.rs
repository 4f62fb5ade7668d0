//! The signals that would end a command.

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

/// SIGINT, SIGTERM and SIGHUP, which no longer end the process by themselves.
pub(crate) struct Signals(Vec<(c_int, Signal)>);

impl Signals {
    pub(crate) fn new() -> io::Result<Self> {
        // A handler would undo what nohup(1) has arranged.
        Self::catch(Some(SignalKind::hangup()).filter(|&kind| !may_be_ignored(kind)))
    }

    /// For a command to which SIGHUP means something else.
    pub(crate) fn without_hangup() -> io::Result<Self> {
        Self::catch(None)
    }

    fn catch(hangup: Option<SignalKind>) -> io::Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()];
        let catch = |kind: SignalKind| Ok((kind.as_raw_value(), signal(kind)?));
        let caught = kinds.into_iter().chain(hangup).map(catch);
        caught.collect::<io::Result<_>>().map(Self)
    }

    /// The number of the next one to arrive.
    pub(crate) async fn next(&mut self) -> c_int {
        future::poll_fn(|cx| {
            let mut signals = self.0.iter_mut();
            let arrived = signals
                .find_map(|(number, signal)| signal.poll_recv(cx).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// It asks `/proc`, since sigaction(2) is not to be had without `unsafe`.
fn may_be_ignored(kind: SignalKind) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask & (1 << (kind.as_raw_value() - 1)) != 0)
}
