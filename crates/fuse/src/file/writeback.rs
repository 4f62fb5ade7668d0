//! Write-behind: the writes to one file that the server has not yet committed.
//!
//! write(2) returns once its data is in the file's log. Small writes that follow one another are
//! first joined in the log's tail. A task sends the log in order, several WRITEs at a time, but
//! never two that overlap. It sends COMMIT when somebody waits for that, when enough has piled up,
//! and a few seconds after a write.
//!
//! A write leaves the log only from the front, and only once it is on stable storage or has failed.
//! If COMMIT returns another verifier than a WRITE did, the server may have lost that write
//! (RFC 1813 §3.3.7). The log is then *rewound*: all that it still has is sent again, in order, so
//! that later data still replaces earlier. An expired ticket or a refused key fails no write: it is
//! waited out, as an outage is.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use flitfs_client::mount::{OpenFile, Stability, Verifier};
use flitfs_runtime::Pool;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use crate::Result;
use crate::convert::{PAGE_BYTES, REQUEST_BYTES_MAX};
use crate::moment::Moment;

/// The memory that the logs of all files share.
pub(crate) struct WriteBudget {
    bytes: Arc<Semaphore>,
    /// Tells every log to commit, because a write is waiting for memory.
    shortage: watch::Sender<()>,
}

/// The data of one write, with its share of the [`WriteBudget`].
pub(crate) struct Reserved {
    data: Bytes,
    permit: OwnedSemaphorePermit,
    shortage: watch::Receiver<()>,
}

#[derive(Default)]
pub(crate) struct Writeback {
    log: Mutex<Log>,
    /// Wakes the task.
    work: Notify,
    /// Wakes those who wait for the task.
    progress: Notify,
    /// Whether the user has been told that the writes wait for a ticket or key.
    lacks_credentials: AtomicBool,
}

/// The writes that have failed for good.
#[derive(Clone, Copy, Default)]
pub(crate) struct Failures {
    pub(crate) count: u64,
    pub(crate) last_errno: i32,
}

/// Writes are numbered in their order, from the first that the log ever had.
#[derive(Default)]
struct Log {
    writes: VecDeque<Write>,
    tail: Option<Tail>,
    /// The number of the front of `writes`.
    first: u64,
    first_unsent: u64,
    in_flight: BTreeMap<u64, Range<u64>>,
    /// The writes before this one are to be committed as soon as they are answered.
    commit_until: u64,
    /// Whether all is to be sent again, once nothing is in flight.
    needs_rewind: bool,
    /// How many bytes have ever been put in `writes`.
    total_bytes: u64,
    /// The highest offset that was written since the log was last empty.
    end: u64,
    last_answer_at: Moment,
    failures: Failures,
    has_task: bool,
}

struct Write {
    file: OpenFile,
    offset: u64,
    data: Bytes,
    /// The log's `total_bytes` before this write.
    bytes_before: u64,
    /// The verifier of the answer, if the write needs a COMMIT.
    verifier: Option<Verifier>,
    _permit: OwnedSemaphorePermit,
}

struct Tail {
    file: OpenFile,
    offset: u64,
    data: Vec<u8>,
    permit: OwnedSemaphorePermit,
}

impl WriteBudget {
    pub(crate) fn new() -> Self {
        Self {
            bytes: Arc::new(Semaphore::new(BUDGET_BYTES)),
            shortage: watch::Sender::default(),
        }
    }

    /// Waits until there is room for `data`.
    pub(crate) async fn reserve(&self, data: Bytes) -> Reserved {
        let bytes = Pool::capacity_for(data.len()) as u32;
        if self.bytes.available_permits() < bytes as usize {
            self.shortage.send_replace(());
        }
        let permit = self.bytes.clone().acquire_many_owned(bytes).await;
        Reserved {
            data,
            permit: permit.expect("the semaphore is never closed"),
            shortage: self.shortage.subscribe(),
        }
    }
}

impl Reserved {
    pub(crate) fn len(&self) -> usize {
        self.data.len()
    }
}

impl Writeback {
    /// Takes a write that is to be sent through `file`.
    pub(crate) fn push(self: &Arc<Self>, file: &OpenFile, offset: u64, write: Reserved) {
        let mut log = self.log.lock();
        log.push(file, offset, write.data, write.permit);
        if !log.has_task {
            log.has_task = true;
            tokio::spawn(self.clone().run(write.shortage));
        } else if log.first_unsent < log.next_number() {
            self.work.notify_one();
        }
    }

    /// Returns once the server has answered every write so far.
    pub(crate) async fn send(&self) {
        let until = self.log.lock().seal_tail();
        self.wait_for(|log| log.first_unanswered() >= until).await;
    }

    /// Returns once every write so far is on stable storage, or has failed.
    pub(crate) async fn commit(&self) {
        let until = self.log.lock().request_commit();
        self.wait_for(|log| log.first >= until).await;
    }

    pub(crate) fn failures(&self) -> Failures {
        self.log.lock().failures
    }

    /// Whether the server had answered every write by `moment`.
    pub(crate) fn was_sent_by(&self, moment: Moment) -> bool {
        let log = self.log.lock();
        let is_sent = log.tail.is_none() && log.first_unanswered() == log.next_number();
        is_sent && log.last_answer_at <= moment
    }

    /// The size that the uncommitted writes give the file at least, which is 0 if there are none.
    pub(crate) fn end(&self) -> u64 {
        self.log.lock().end
    }

    /// The uncommitted data within `range`, each piece with its offset, oldest first.
    pub(crate) fn within(&self, range: &Range<u64>) -> Vec<(u64, Bytes)> {
        let overlap = |offset: u64, len: usize| {
            let start = offset.max(range.start);
            let end = range.end.min(offset + len as u64);
            (start < end).then(|| (start, (start - offset) as usize..(end - offset) as usize))
        };
        let log = self.log.lock();
        let sealed = log.writes.iter().filter_map(|write| {
            let (start, part) = overlap(write.offset, write.data.len())?;
            Some((start, write.data.slice(part)))
        });
        let tail = log.tail.iter().filter_map(|tail| {
            let (start, part) = overlap(tail.offset, tail.data.len())?;
            Some((start, Bytes::copy_from_slice(&tail.data[part])))
        });
        sealed.chain(tail).collect()
    }

    async fn wait_for(&self, is_done: impl Fn(&Log) -> bool) {
        loop {
            let progress = self.progress.notified();
            if is_done(&self.log.lock()) {
                return;
            }
            self.work.notify_one();
            progress.await;
        }
    }

    /// Sends and commits until the log is empty.
    async fn run(self: Arc<Self>, mut shortage: watch::Receiver<()>) {
        let mut sends = FuturesUnordered::new();
        let mut commits = FuturesUnordered::new();
        let mut timer = pin!(sleep(COMMIT_DELAY));
        loop {
            {
                let mut log = self.log.lock();
                if log.writes.is_empty() && log.tail.is_none() && commits.is_empty() {
                    log.has_task = false;
                    return;
                }
                while let Some((number, stability)) = log.start_write() {
                    let write = log.write(number);
                    let sent = self.write_all(
                        write.file.clone(),
                        write.offset,
                        write.data.clone(),
                        stability,
                    );
                    sends.push(async move { (number, sent.await) });
                }
                if commits.is_empty()
                    && let Some(until) = log.commit_due()
                {
                    let file = log.write(until - 1).file.clone();
                    let committed = self.once_authenticated(move || {
                        let file = file.clone();
                        async move { file.commit_once().await }
                    });
                    commits.push(async move { (until, committed.await) });
                }
            }
            tokio::select! {
                Some((number, answer)) = sends.next() => {
                    self.log.lock().finish_write(number, answer);
                    self.progress.notify_waiters();
                }
                Some((until, answer)) = commits.next() => {
                    self.log.lock().finish_commit(until, answer);
                    self.progress.notify_waiters();
                }
                () = self.work.notified() => {}
                Ok(()) = shortage.changed() => {
                    self.log.lock().request_commit();
                }
                () = &mut timer => {
                    self.log.lock().request_commit();
                    timer.as_mut().reset(Instant::now() + COMMIT_DELAY);
                }
            }
        }
    }

    /// Writes all of `data`. Returns the verifier of the first WRITE that needs a COMMIT. That is
    /// enough to notice a restart during a later one, since a verifier is never used again.
    async fn write_all(
        &self,
        file: OpenFile,
        mut offset: u64,
        mut data: Bytes,
        stability: Stability,
    ) -> Result<Option<Verifier>> {
        let mut verifier = None;
        while !data.is_empty() {
            let write = || file.write_once(offset, &data, stability);
            let written = self.once_authenticated(write).await?;
            verifier = verifier.or(written.uncommitted);
            offset += written.count as u64;
            data = data.slice(written.count..);
        }
        Ok(verifier)
    }

    /// Repeats `call` for as long as it lacks a ticket or key that the server accepts.
    async fn once_authenticated<T, F>(&self, call: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            match call().await {
                Err(cause) if cause.lacks_credentials() => {
                    if !self.lacks_credentials.swap(true, Relaxed) {
                        warn!(
                            "{cause}; what was written is kept until you run kinit, or the server \
                             allows your key"
                        );
                    }
                }
                outcome => {
                    self.lacks_credentials.store(false, Relaxed);
                    return outcome;
                }
            }
            sleep(CREDENTIALS_PAUSE).await;
        }
    }
}

impl Log {
    fn push(&mut self, file: &OpenFile, offset: u64, data: Bytes, permit: OwnedSemaphorePermit) {
        self.end = self.end.max(offset + data.len() as u64);
        if let Some(tail) = &mut self.tail
            && tail.can_take(file, offset, data.len())
        {
            tail.take(&data, permit);
            if tail.data.len() == REQUEST_BYTES_MAX as usize {
                self.seal_tail();
            }
            return;
        }
        self.seal_tail();
        let file = file.clone();
        if data.len() > JOINED_BYTES_MAX {
            self.append(file, offset, data, permit);
        } else {
            let data = data.to_vec();
            self.tail = Some(Tail {
                file,
                offset,
                data,
                permit,
            });
        }
    }

    /// Lets the tail be sent. Returns the number that the next write will have.
    fn seal_tail(&mut self) -> u64 {
        if let Some(tail) = self.tail.take() {
            self.append(tail.file, tail.offset, tail.data.into(), tail.permit);
        }
        self.next_number()
    }

    fn append(&mut self, file: OpenFile, offset: u64, data: Bytes, permit: OwnedSemaphorePermit) {
        let bytes_before = self.total_bytes;
        self.total_bytes += data.len() as u64;
        self.writes.push_back(Write {
            file,
            offset,
            data,
            bytes_before,
            verifier: None,
            _permit: permit,
        });
    }

    fn request_commit(&mut self) -> u64 {
        self.commit_until = self.seal_tail();
        self.commit_until
    }

    /// Takes the next write as sent, if it may be sent now.
    fn start_write(&mut self) -> Option<(u64, Stability)> {
        if self.needs_rewind && self.in_flight.is_empty() {
            self.needs_rewind = false;
            self.first_unsent = self.first;
        }
        let number = self.first_unsent;
        if self.needs_rewind || number == self.next_number() {
            return None;
        }
        let write = self.write(number);
        let range = write.offset..write.offset + write.data.len() as u64;
        let overlaps = |other: &Range<u64>| other.start < range.end && range.start < other.end;
        if self.in_flight.len() == IN_FLIGHT_MAX || self.in_flight.values().any(overlaps) {
            return None;
        }
        self.in_flight.insert(number, range);
        self.first_unsent += 1;
        // A lone write that is to be committed anyway saves the COMMIT by being stable.
        if self.writes.len() == 1 && number < self.commit_until {
            return Some((number, Stability::Stable));
        }
        Some((number, Stability::Unstable))
    }

    fn finish_write(&mut self, number: u64, answer: Result<Option<Verifier>>) {
        self.in_flight.remove(&number);
        self.last_answer_at = Moment::now();
        self.write(number).verifier = answer.unwrap_or_else(|cause| {
            self.fail(&cause);
            None
        });
        self.drop_finished();
    }

    /// The end of the writes that a COMMIT is to cover, if it is time for one.
    fn commit_due(&mut self) -> Option<u64> {
        let until = self.first_unanswered();
        if until == self.first {
            return None;
        }
        let bytes = self.write(until - 1).bytes_before - self.writes[0].bytes_before;
        let is_requested = self.first < self.commit_until && self.commit_until <= until;
        let has_piled_up = bytes >= COMMIT_BYTES || until - self.first >= COMMIT_WRITES;
        (is_requested || has_piled_up).then_some(until)
    }

    fn finish_commit(&mut self, until: u64, answer: Result<Verifier>) {
        let committed = answer.inspect_err(|cause| self.fail(cause)).ok();
        for number in self.first..until {
            let write = self.write(number);
            if committed.is_none() || write.verifier == committed {
                write.verifier = None;
            }
        }
        self.drop_finished();
        if self.first < until {
            debug!("the server may have lost uncommitted writes; sending them again");
            self.needs_rewind = true;
        }
    }

    fn drop_finished(&mut self) {
        while self.first < self.first_unanswered() && self.writes[0].verifier.is_none() {
            self.writes.pop_front();
            self.first += 1;
        }
        if self.writes.is_empty() && self.tail.is_none() {
            self.end = 0;
        }
    }

    fn fail(&mut self, cause: &flitfs_client::Cause) {
        let errno = cause.errno();
        if errno != self.failures.last_errno && errno != Errno::STALE.raw_os_error() {
            warn!("data that was written could not be saved: {cause}");
        }
        self.failures.count += 1;
        self.failures.last_errno = errno;
    }

    fn first_unanswered(&self) -> u64 {
        if self.needs_rewind {
            return self.first;
        }
        let oldest_in_flight = self.in_flight.keys().next();
        oldest_in_flight.copied().unwrap_or(self.first_unsent)
    }

    fn next_number(&self) -> u64 {
        self.first + self.writes.len() as u64
    }

    fn write(&mut self, number: u64) -> &mut Write {
        &mut self.writes[(number - self.first) as usize]
    }
}

impl Tail {
    fn can_take(&self, file: &OpenFile, offset: u64, len: usize) -> bool {
        self.file.is(file)
            && offset == self.offset + self.data.len() as u64
            && len <= JOINED_BYTES_MAX
            && self.data.len() + len <= REQUEST_BYTES_MAX as usize
    }

    /// Appends `data`, and keeps as much of its share of the budget as the copy needs.
    fn take(&mut self, data: &[u8], mut permit: OwnedSemaphorePermit) {
        self.data.extend_from_slice(data);
        let needed = permit.split(data.len());
        self.permit.merge(needed.unwrap_or(permit));
    }
}

const BUDGET_BYTES: usize = 96 << 20;
/// A longer write is sent by itself, which saves copying it.
const JOINED_BYTES_MAX: usize = 64 * PAGE_BYTES as usize;
const IN_FLIGHT_MAX: usize = 16;
/// This much is committed while the rest of the budget takes further writes.
const COMMIT_BYTES: u64 = 32 << 20;
/// Each read searches the log, so it is kept short.
const COMMIT_WRITES: u64 = 1024;
const COMMIT_DELAY: Duration = Duration::from_secs(3);
const CREDENTIALS_PAUSE: Duration = Duration::from_secs(1);
