//! The connecting end, which asks for transfers, times them and checks their data.
//!
//! Answers come in the order of their requests, so on UC each one proves that all earlier ones
//! which have not come are lost. If the last ones are, nothing follows to prove it; so whenever
//! the connection falls silent we ask for a report, whose answer does. No transfer is given up
//! merely for being late.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flitfs_rdma::{Completion, Config, Connection, Key, Segment};
use hdrhistogram::Histogram;

use super::protocol::{Operation, Pattern, REPORTS_MAX, Report, Request, Tally, Terms};

/// Makes room at the connecting end for `depth` answers.
pub(super) fn configure(config: &mut Config, terms: Terms, depth: usize) {
    let size_if = |operation| usize::from(terms.operation == operation) * terms.size as usize;
    config.receive_bytes = size_if(Operation::Send).max(Report::BYTES_MAX);
    config.receive_depth = depth + usize::from(config.unreliable) * REPORTS_MAX;
    config.expose_bytes = size_if(Operation::Write);
}

pub(super) struct Meter {
    pub(super) connection: Connection,
    terms: Terms,
    pattern: Pattern,
    patience: Duration,
    /// The number of the next transfer.
    next: u32,
    /// The transfers just before it, which have not arrived.
    awaited: VecDeque<Transfer>,
    /// Writes whose buffers are on their way back to us.
    revoking: usize,
    report: Option<Report>,
    latency_ns: Histogram<u64>,
    /// Transfers that arrived with the right data.
    pub(super) checked: u64,
    pub(super) lost: u64,
}

struct Transfer {
    start: Instant,
    /// Of a Write's target.
    key: Option<Key>,
}

/// The transfers of one run that arrived, and how long the run took.
pub(super) struct Run {
    pub(super) latency_ns: Histogram<u64>,
    pub(super) elapsed: Duration,
}

impl Meter {
    /// Gives up if the peer answers nothing for as long as `patience`.
    pub(super) async fn new(
        connection: Connection,
        terms: Terms,
        patience: Duration,
    ) -> Result<Self> {
        ensure!(
            Terms::decode(connection.peer_private_data()) == Some(terms),
            "what listens there is not `flitfs rdma listen`"
        );
        let mut meter = Self {
            pattern: Pattern::new(connection.pool(), terms.size),
            connection,
            terms,
            patience,
            next: 0,
            awaited: VecDeque::new(),
            revoking: 0,
            report: None,
            latency_ns: Histogram::new(SIGNIFICANT_DIGITS)?,
            checked: 0,
            lost: 0,
        };
        meter.peer_tally().await?;
        Ok(meter)
    }

    /// Keeps `depth` transfers going for `duration`, and waits for the last.
    pub(super) async fn run(&mut self, depth: usize, duration: Duration) -> Result<Run> {
        self.latency_ns.reset();
        let start = Instant::now();
        self.ask()?;
        loop {
            let goes_on = start.elapsed() < duration;
            while goes_on && self.busy() < depth && self.has_room() {
                self.ask()?;
            }
            if self.busy() == 0 {
                return Ok(Run {
                    latency_ns: self.latency_ns.clone(),
                    elapsed: start.elapsed(),
                });
            }
            self.step().await?;
        }
    }

    /// What the listening end has counted.
    pub(super) async fn peer_tally(&mut self) -> Result<Tally> {
        self.report = None;
        self.request(Request::Report(self.next));
        loop {
            match self.report {
                Some(report) if report.number == self.next => return Ok(report.tally),
                _ => self.step().await?,
            }
        }
    }

    fn busy(&self) -> usize {
        self.awaited.len() + self.revoking
    }

    fn has_room(&self) -> bool {
        self.terms.operation != Operation::Write || self.busy() == 0 || self.connection.can_expose()
    }

    fn ask(&mut self) -> Result<()> {
        let (number, start, mut key) = (self.next, Instant::now(), None);
        let buffer = || self.connection.pool().take(self.terms.size as usize);
        match self.terms.operation {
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
                    len: self.terms.size,
                    ..source
                };
                self.connection.read(0, buffer(), vec![(0, part)]);
            }
        }
        self.awaited.push_back(Transfer { start, key });
        self.next = number.wrapping_add(1);
        Ok(())
    }

    fn request(&mut self, request: Request) {
        self.connection.send(0, request.encode(), None);
    }

    /// Handles the next piece of news.
    async fn step(&mut self) -> Result<()> {
        let is_awaited = self.connection.is_reliable() && !self.awaited.is_empty();
        match self.news().await? {
            Completion::Received { data, .. } if is_awaited => self.arrive(self.oldest(), &data),
            Completion::Read { buffer, .. } => self.arrive(self.oldest(), &buffer),
            Completion::ReceivedImmediate { data, immediate } => self.arrive(immediate, &data),
            Completion::Written { immediate, .. } => self.arrive(immediate, &[]),
            Completion::Received { data, .. } => {
                let report = Report::decode(&data).context("the peer's report is cut short")?;
                self.give_up_before(report.number);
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

    /// The next completion, other than those of our own requests.
    async fn news(&mut self) -> Result<Completion> {
        let (mut silence, mut pause) = (Duration::ZERO, SILENCE_MIN);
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
                    ensure!(silence < self.patience, "nothing arrived for {:?}", self.patience);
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
        self.next.wrapping_sub(self.awaited.len() as u32)
    }

    /// A Write's data is not in `data`, but in its target.
    fn arrive(&mut self, number: u32, data: &[u8]) -> Result<()> {
        self.give_up_before(number);
        let is_oldest = number == self.oldest();
        let transfer = self.awaited.pop_front_if(|_| is_oldest);
        let Transfer { start, key } =
            transfer.with_context(|| format!("transfer {number} arrived out of turn"))?;
        self.latency_ns.record(start.elapsed().as_nanos() as u64)?;
        match key {
            Some(key) => self.revoke(number.into(), key),
            None => self.check(number, data)?,
        }
        Ok(())
    }

    fn give_up_before(&mut self, number: u32) {
        while number.wrapping_sub(self.oldest()).cast_signed() > 0
            && let Some(transfer) = self.awaited.pop_front()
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

/// The ID of a revocation that is no transfer's number.
const LOST: u64 = u64::MAX;
const SILENCE_MIN: Duration = Duration::from_millis(10);
const SILENCE_MAX: Duration = Duration::from_secs(1);
const SIGNIFICANT_DIGITS: u8 = 3;
