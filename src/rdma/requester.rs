//! The connecting end, which asks for transfers, times them and checks their data.
//!
//! Answers arrive in the order of their requests. On UC, an answer therefore proves that every
//! earlier transfer still pending is lost. No answer follows the last transfers, so whenever the
//! connection falls silent this end requests a report, which serves as that proof. A transfer never
//! counts as lost merely for being late.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flitfs_rdma::{Completion, Config, Connection, Key, Segment};
use hdrhistogram::Histogram;

use super::protocol::{Operation, Parameters, Pattern, PeerCounters, REPORTS_MAX, Report, Request};

/// Makes room at the connecting end for `depth` answers.
pub(super) fn configure(config: &mut Config, parameters: Parameters, depth: usize) {
    let size_if =
        |operation| usize::from(parameters.operation == operation) * parameters.size as usize;
    config.receive_bytes = size_if(Operation::Send).max(Report::BYTES_MAX);
    config.receive_depth = depth + usize::from(config.unreliable) * REPORTS_MAX;
    config.expose_bytes = size_if(Operation::Write);
}

pub(super) struct Requester {
    pub(super) connection: Connection,
    parameters: Parameters,
    pattern: Pattern,
    timeout: Duration,
    /// The number of the next transfer.
    next: u32,
    /// The transfers that have not arrived yet, oldest first. Their numbers end just below `next`.
    pending: VecDeque<Transfer>,
    /// The number of Write targets whose revocation has not completed.
    revoking: usize,
    report: Option<Report>,
    latency_ns: Histogram<u64>,
    /// Transfers that arrived with the right data.
    pub(super) checked: u64,
    pub(super) lost: u64,
}

struct Transfer {
    start: Instant,
    /// The key of the target buffer, if the transfer is a Write.
    key: Option<Key>,
}

/// The transfers of one run that arrived, and how long the run took.
pub(super) struct Measurement {
    pub(super) latency_ns: Histogram<u64>,
    pub(super) elapsed: Duration,
}

impl Requester {
    /// Gives up if the peer answers nothing for as long as `timeout`.
    pub(super) async fn new(
        connection: Connection,
        parameters: Parameters,
        timeout: Duration,
    ) -> Result<Self> {
        ensure!(
            Parameters::decode(connection.peer_private_data()) == Some(parameters),
            "what listens there is not `flitfs rdma listen`"
        );
        let mut requester = Self {
            pattern: Pattern::new(connection.pool(), parameters.size),
            connection,
            parameters,
            timeout,
            next: 0,
            pending: VecDeque::new(),
            revoking: 0,
            report: None,
            latency_ns: Histogram::new(SIGNIFICANT_DIGITS)?,
            checked: 0,
            lost: 0,
        };
        requester.peer_counters().await?;
        Ok(requester)
    }

    /// Keeps `depth` transfers going for `duration`, and waits for the last.
    pub(super) async fn run(&mut self, depth: usize, duration: Duration) -> Result<Measurement> {
        self.latency_ns.reset();
        let start = Instant::now();
        self.start_transfer()?;
        loop {
            let is_running = start.elapsed() < duration;
            while is_running && self.in_flight() < depth && self.has_room() {
                self.start_transfer()?;
            }
            if self.in_flight() == 0 {
                return Ok(Measurement {
                    latency_ns: self.latency_ns.clone(),
                    elapsed: start.elapsed(),
                });
            }
            self.handle_completion().await?;
        }
    }

    /// What the listening end has counted.
    pub(super) async fn peer_counters(&mut self) -> Result<PeerCounters> {
        self.report = None;
        self.request(Request::Report(self.next));
        loop {
            match self.report {
                Some(report) if report.number == self.next => return Ok(report.counters),
                _ => self.handle_completion().await?,
            }
        }
    }

    fn in_flight(&self) -> usize {
        self.pending.len() + self.revoking
    }

    fn has_room(&self) -> bool {
        self.parameters.operation != Operation::Write
            || self.in_flight() == 0
            || self.connection.can_expose()
    }

    fn start_transfer(&mut self) -> Result<()> {
        let number = self.next;
        let start = Instant::now();
        let mut key = None;
        let buffer = || self.connection.pool().take(self.parameters.size as usize);
        match self.parameters.operation {
            Operation::Send => self.request(Request::Transfer(number, None)),
            Operation::Write => {
                let target = self.connection.expose_writable(buffer())?;
                key = Some(target.key);
                self.request(Request::Transfer(number, Some(target)));
            }
            Operation::Read => {
                let source = self.report.and_then(|report| report.source);
                let source = source.context("the peer offers nothing to read")?;
                let part = Segment {
                    addr: source.addr.wrapping_add(Pattern::offset(number).into()),
                    len: self.parameters.size,
                    ..source
                };
                self.connection.read(0, buffer(), vec![(0, part)]);
            }
        }
        self.pending.push_back(Transfer { start, key });
        self.next = number.wrapping_add(1);
        Ok(())
    }

    fn request(&mut self, request: Request) {
        self.connection.send(0, request.encode(), None);
    }

    /// Waits for one completion, and handles it.
    async fn handle_completion(&mut self) -> Result<()> {
        let expects_data = self.connection.is_reliable() && !self.pending.is_empty();
        match self.next_completion().await? {
            Completion::Received { data, .. } if expects_data => {
                self.complete_transfer(self.oldest(), &data)
            }
            Completion::Read { buffer, .. } => self.complete_transfer(self.oldest(), &buffer),
            Completion::ReceivedImmediate { data, immediate } => {
                self.complete_transfer(immediate, &data)
            }
            Completion::Written { immediate, .. } => self.complete_transfer(immediate, &[]),
            Completion::Received { data, .. } => {
                let report = Report::decode(&data).context("the peer's report is cut short")?;
                self.mark_lost_before(report.number);
                self.report = Some(report);
                Ok(())
            }
            Completion::Revoked { id, buffer } => {
                self.revoking -= 1;
                match id {
                    LOST => Ok(()),
                    _ => self.check(id as u32, buffer.as_deref().unwrap_or_default()),
                }
            }
            _ => bail!("the peer sent something other than an answer"),
        }
    }

    /// The next completion, other than those of the requests that this end has sent.
    async fn next_completion(&mut self) -> Result<Completion> {
        let mut silence = Duration::ZERO;
        let mut pause = SILENCE_MIN;
        let mut timer = pin!(tokio::time::sleep(pause));
        loop {
            tokio::select! {
                biased;
                completion = self.connection.completion() => match completion? {
                    Completion::Sent { .. } => {}
                    completion => return Ok(completion),
                },
                () = &mut timer => {
                    silence += pause;
                    ensure!(silence < self.timeout, "nothing arrived for {:?}", self.timeout);
                    if !self.connection.is_reliable() {
                        self.request(Request::Report(self.next));
                    }
                    pause = silence.min(SILENCE_MAX);
                    timer.set(tokio::time::sleep(pause));
                }
            }
        }
    }

    fn oldest(&self) -> u32 {
        self.next.wrapping_sub(self.pending.len() as u32)
    }

    /// Records the arrival of a transfer. For a Write, `data` is empty: the target buffer is
    /// checked once its key has been revoked.
    fn complete_transfer(&mut self, number: u32, data: &[u8]) -> Result<()> {
        self.mark_lost_before(number);
        let is_oldest = number == self.oldest();
        let transfer = self.pending.pop_front_if(|_| is_oldest);
        let Transfer { start, key } =
            transfer.with_context(|| format!("transfer {number} arrived out of turn"))?;
        self.latency_ns.record(start.elapsed().as_nanos() as u64)?;
        match key {
            Some(key) => self.revoke(number.into(), key),
            None => self.check(number, data)?,
        }
        Ok(())
    }

    fn mark_lost_before(&mut self, number: u32) {
        while number.wrapping_sub(self.oldest()).cast_signed() > 0
            && let Some(transfer) = self.pending.pop_front()
        {
            self.lost += 1;
            if let Some(key) = transfer.key {
                self.revoke(LOST, key);
            }
        }
    }

    fn revoke(&mut self, id: u64, key: Key) {
        self.revoking += 1;
        self.connection.revoke(id, key);
    }

    fn check(&mut self, number: u32, data: &[u8]) -> Result<()> {
        ensure!(
            data == self.pattern.slice(number),
            "transfer {number} arrived with wrong data"
        );
        self.checked += 1;
        Ok(())
    }
}

/// The work ID with which the target of a lost Write is revoked. No transfer has this number.
const LOST: u64 = u64::MAX;
const SILENCE_MIN: Duration = Duration::from_millis(10);
const SILENCE_MAX: Duration = Duration::from_secs(1);
const SIGNIFICANT_DIGITS: u8 = 3;
