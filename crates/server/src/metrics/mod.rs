//! A server's metrics, which it keeps if it is [asked to](crate::Builder::metrics). Counting takes
//! no lock.

mod names;
mod timing;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use flitfs_nfs::v4::Opcode;
pub use flitfs_rpc::server::Totals;
use flitfs_rpc::server::{Striped, Traffic};
use flitfs_rpc::{Procedure, Refusal, Transport};
use flitfs_xdr::Message;
use parking_lot::Mutex;

pub use self::timing::Timing;
use self::timing::Timings;

/// A server's counters. Every name in them is from a fixed set, so no client can add one.
#[derive(Debug, Default)]
pub struct Metrics {
    pub(crate) traffic: Arc<Traffic>,
    calls: Timings<{ names::CALLS }>,
    operations: Timings<{ names::OPERATIONS }>,
    events: Striped<[AtomicU64; Event::COUNT]>,
    exports: Mutex<Option<ExportCounts>>,
    stalled_exports: AtomicUsize,
}

/// How much of an exports file is served.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct ExportCounts {
    /// The directories that are served, to some or all of their clients.
    pub served: usize,
    /// The directories that are left out, for some or all of their clients.
    pub left_out: usize,
    /// How many [errors](crate::Exports::errors) the file has at present.
    pub errors: usize,
}

/// Something that is counted and not timed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A retransmitted call got its first reply again, from a reply cache or an NFSv4 slot.
    ReplyCacheHit,
    /// An event loop read a file's data without waiting.
    ReadCacheHit,
    /// A read had to wait for its back end.
    ReadCacheMiss,
    /// A TLS handshake succeeded.
    TlsHandshake,
    /// A TLS handshake failed, or a client asked for TLS where there is none.
    TlsFailure,
    /// A Kerberos ticket was not accepted, or a client tried Kerberos where there is none.
    KerberosFailure,
    /// A call under Kerberos was a replay, or had been altered.
    KerberosForgery,
    /// A call was refused for want of an allowed key.
    KeyRefusal,
    /// An export refused a call for its flavor, or for its lack of TLS.
    WrongSecurity,
}

impl Event {
    const COUNT: usize = Self::WrongSecurity as usize + 1;
}

impl Metrics {
    /// The protocol, the name and the timing of each procedure.
    pub fn calls(&self) -> impl Iterator<Item = (&'static str, &'static str, Timing)> {
        names::calls()
            .zip(self.calls.read())
            .map(|((protocol, name), timing)| (protocol, name, timing))
            .filter(|(_, name, _)| !name.is_empty())
    }

    /// The name and the timing of each NFSv4 operation.
    pub fn operations(&self) -> impl Iterator<Item = (&'static str, Timing)> {
        names::operations().zip(self.operations.read())
    }

    /// The connections and bytes of each transport.
    pub fn transports(&self) -> impl Iterator<Item = (Transport, Totals)> {
        self.traffic.totals()
    }

    /// How often `event` has happened.
    pub fn events(&self, event: Event) -> u64 {
        self.events.sum(|events| &events[event as usize])
    }

    /// How much of the exports file is served, or `None` if the server has no such file.
    pub fn exports(&self) -> Option<ExportCounts> {
        *self.exports.lock()
    }

    /// How many exports are [stalled](crate::Stalls).
    pub fn stalled_exports(&self) -> usize {
        self.stalled_exports.load(Relaxed)
    }

    pub(crate) fn set_stalled_exports(&self, count: usize) {
        self.stalled_exports.store(count, Relaxed);
    }

    pub(crate) fn set_exports(&self, counts: ExportCounts) {
        *self.exports.lock() = Some(counts);
    }

    pub(crate) fn count(&self, event: Event) {
        self.events.local()[event as usize].fetch_add(1, Relaxed);
    }

    /// Starts to time a call whose `results` are about to be appended.
    pub(crate) fn start_call(&self, procedure: Procedure, results: &Message) -> CallTimer<'_> {
        CallTimer {
            metrics: self,
            procedure,
            status_at: results.reduced().len(),
            start: Instant::now(),
        }
    }

    /// Counts an operation of a COMPOUND.
    pub(crate) fn count_operation(&self, opcode: Opcode, took: Duration, has_failed: bool) {
        self.operations
            .record(names::operation_index(opcode), took, has_failed);
    }
}

/// Times one call.
pub(crate) struct CallTimer<'a> {
    metrics: &'a Metrics,
    procedure: Procedure,
    /// The offset in the results at which the call's results will be encoded.
    status_at: usize,
    start: Instant,
}

impl CallTimer<'_> {
    pub(crate) fn finish(self, results: &Message, outcome: &Result<(), Refusal>) {
        let status = names::status(self.procedure, &results.reduced()[self.status_at..]);
        let has_failed = outcome.is_err() || status.is_some_and(|status| *status != [0; 4]);
        let index = names::call_index(self.procedure);
        self.metrics
            .calls
            .record(index, self.start.elapsed(), has_failed);
    }
}
