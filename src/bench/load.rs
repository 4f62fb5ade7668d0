//! Keeps calls in flight, and times them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use clap::ValueEnum;
use flitfs_client::{Client, File};
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Workload {
    #[value(name = "read-1m")]
    Read1m,
    #[value(name = "write-1m")]
    Write1m,
    #[value(name = "read-4k")]
    Read4k,
    #[value(name = "write-4k")]
    Write4k,
    #[value(name = "sync-4k")]
    Sync4k,
    Getattr,
}

impl Workload {
    pub(super) fn writes(self) -> bool {
        matches!(self, Self::Write1m | Self::Write4k | Self::Sync4k)
    }

    fn is_random(self) -> bool {
        matches!(self, Self::Read4k | Self::Write4k | Self::Sync4k)
    }

    /// The bytes that each call moves, as far as the server allows.
    pub(super) fn bytes(self, client: &Client) -> usize {
        match self {
            Self::Read1m => MIB.min(client.read_bytes_max()),
            Self::Write1m => MIB.min(client.write_bytes_max()),
            Self::Read4k => 4096.min(client.read_bytes_max()),
            Self::Write4k | Self::Sync4k => 4096.min(client.write_bytes_max()),
            Self::Getattr => 0,
        }
    }
}

pub(super) struct Load {
    pub(super) workload: Workload,
    /// The same file, through each client.
    pub(super) files: Vec<File>,
    /// The data of each write. Each read is of the same length.
    pub(super) block: Bytes,
    /// The length of the file, in blocks.
    pub(super) blocks: u64,
    /// How long to wait after each call.
    pub(super) pause: Option<Duration>,
    /// Calls that end within this of the start are not counted.
    pub(super) warm_up: Duration,
}

pub(super) struct Results {
    pub(super) latency_ns: Histogram<u64>,
    /// The number of calls of the slowest client, divided by the mean of all clients.
    pub(super) slowest_share: f64,
    pub(super) elapsed: Duration,
    pub(super) cpu: Duration,
}

impl Load {
    pub(super) async fn measure(self, depth: u16, duration: Duration) -> anyhow::Result<Results> {
        let start = Instant::now() + self.warm_up;
        let run = Arc::new(Benchmark {
            load: self,
            start,
            end: start + duration,
            samples: Mutex::new(Samples {
                issued: 0,
                random: fastrand::Rng::with_seed(0),
                latency_ns: Histogram::new(SIGNIFICANT_DIGITS)?,
            }),
        });
        let mut calls = vec![0; run.load.files.len()];
        let mut callers = JoinSet::new();
        for client in (0..depth).flat_map(|_| 0..calls.len()) {
            let run = run.clone();
            callers.spawn(async move { (client, run.call_until_end(client).await) });
        }
        tokio::time::sleep_until(start.into()).await;
        let cpu_before = cpu_time();
        while let Some(caller) = callers.join_next().await {
            let (client, count) = caller?;
            calls[client] += count?;
        }
        let latency_ns = run.samples.lock().latency_ns.clone();
        let fewest = calls.iter().copied().min().unwrap_or(0);
        Ok(Results {
            slowest_share: fewest as f64 * calls.len() as f64 / latency_ns.len() as f64,
            latency_ns,
            elapsed: start.elapsed(),
            cpu: cpu_time() - cpu_before,
        })
    }
}

struct Benchmark {
    load: Load,
    start: Instant,
    end: Instant,
    samples: Mutex<Samples>,
}

struct Samples {
    issued: u64,
    /// The source of random offsets, which is the same in every run.
    random: fastrand::Rng,
    latency_ns: Histogram<u64>,
}

impl Benchmark {
    /// Returns the number of calls.
    async fn call_until_end(&self, client: usize) -> anyhow::Result<u64> {
        let mut start = Instant::now();
        let mut calls = 0;
        while calls == 0 || start < self.end {
            self.call(&self.load.files[client]).await?;
            let now = Instant::now();
            if now >= self.start {
                self.samples
                    .lock()
                    .latency_ns
                    .record((now - start).as_nanos() as u64)?;
                calls += 1;
            }
            start = now;
            if let Some(pause) = self.load.pause {
                tokio::time::sleep_until(self.end.min(now + pause).into()).await;
                start = Instant::now();
            }
        }
        Ok(calls)
    }

    /// Only `sync-4k` commits: the others measure the path to the server, not its disk.
    async fn call(&self, file: &File) -> anyhow::Result<()> {
        let Load {
            workload, block, ..
        } = &self.load;
        if *workload == Workload::Getattr {
            file.metadata().await?;
        } else if workload.writes() {
            file.write_at(self.next_offset(), block.clone()).await?;
            if *workload == Workload::Sync4k {
                file.sync().await?;
            }
        } else {
            let data = file.read_at(self.next_offset(), block.len()).await?;
            ensure!(data.len() == block.len(), "the file shrank during the run");
        }
        Ok(())
    }

    fn next_offset(&self) -> u64 {
        let mut samples = self.samples.lock();
        let block = if self.load.workload.is_random() {
            samples.random.u64(..self.load.blocks)
        } else {
            samples.issued % self.load.blocks
        };
        samples.issued += 1;
        block * self.load.block.len() as u64
    }
}

fn cpu_time() -> Duration {
    let used = clock_gettime(ClockId::ProcessCPUTime);
    used.try_into().unwrap_or_default()
}

pub(super) const MIB: usize = 1 << 20;
const SIGNIFICANT_DIGITS: u8 = 3;
