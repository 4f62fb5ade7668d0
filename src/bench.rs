//! `flitfs bench`.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use clap::{ValueEnum, value_parser};
use flitfs_client::{Client, File, Url};
use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;

use crate::output;
use crate::session::{self, Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file to work on, or a directory in which to make a scratch file
    #[arg(value_parser = session::url())]
    url: Url,
    /// What to do: 1m goes through the file in order, and 4k at random
    #[arg(long)]
    workload: Workload,
    /// How many calls to keep in flight
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=256))]
    depth: u16,
    /// How long to run
    #[arg(long, value_name = "N", default_value = "5", value_parser = session::seconds)]
    seconds: Duration,
    /// The size of the scratch file; K, M and G are powers of 1024
    #[arg(long, value_name = "BYTES", default_value = "256M", value_parser = size)]
    size: u64,
    /// Let a write workload destroy the contents of the file that the URL names
    #[arg(long)]
    overwrite: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    #[value(name = "read-1m")]
    Read1m,
    #[value(name = "write-1m")]
    Write1m,
    #[value(name = "read-4k")]
    Read4k,
    #[value(name = "write-4k")]
    Write4k,
    Getattr,
}

impl Workload {
    fn writes(self) -> bool {
        matches!(self, Self::Write1m | Self::Write4k)
    }

    fn is_random(self) -> bool {
        matches!(self, Self::Read4k | Self::Write4k)
    }

    /// The bytes that each call moves, as far as the server allows.
    fn bytes(self, client: &Client) -> usize {
        match self {
            Self::Read1m => MIB.min(client.read_bytes_max()),
            Self::Write1m => MIB.min(client.write_bytes_max()),
            Self::Read4k => 4096.min(client.read_bytes_max()),
            Self::Write4k => 4096.min(client.write_bytes_max()),
            Self::Getattr => 0,
        }
    }
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let client = session.connect(&self.url).await?;
        let mut noise = vec![0; MIB];
        fastrand::fill(&mut noise);
        let noise = Bytes::from(noise);

        let file = self.open(session, &client, &noise).await?;
        let (bytes, size) = (self.workload.bytes(&client), file.metadata().await?.size);
        ensure!(
            size >= bytes as u64,
            "{}: the workload needs a file of at least {bytes} bytes",
            self.url
        );
        let load = Load {
            workload: self.workload,
            file,
            block: noise.slice(..bytes),
            blocks: size.checked_div(bytes as u64).unwrap_or(1),
            issued: Mutex::new((0, fastrand::Rng::with_seed(0))),
        };
        let figures = load.measure(self.depth, self.seconds).await?;
        output::write(self.describe(&client, bytes, &figures)).await
    }
}

impl Args {
    async fn open(
        &self,
        session: &Session,
        client: &Client,
        noise: &Bytes,
    ) -> anyhow::Result<File> {
        let path = self.url.path();
        if !client.metadata(path).await?.is_dir() {
            if self.workload.writes() && !self.overwrite {
                bail!(
                    "{}: this workload would destroy the file's contents; name a directory to use \
                     a scratch file, or give --overwrite",
                    self.url
                );
            }
            return Ok(client.open(path).await?);
        }
        let path = path.join(format!(".flitfs-bench-{:016x}", fastrand::u64(..)));
        session.remove_at_end(client, path.clone());
        let file = client.create_new(path, 0o600).await;
        let file = file.context("cannot make a scratch file (to measure reads, name a file)")?;
        if self.workload != Workload::Getattr {
            for offset in (0..self.size).step_by(MIB) {
                let len = (self.size - offset).min(MIB as u64) as usize;
                file.write_at(offset, noise.slice(..len)).await?;
            }
            file.sync().await?;
        }
        Ok(file)
    }

    fn describe(&self, client: &Client, bytes: usize, figures: &Figures) -> String {
        let seconds = figures.elapsed.as_secs_f64();
        let rate = figures.latency_ns.len() as f64 / seconds;
        let micros = |quantile| figures.latency_ns.value_at_quantile(quantile) as f64 / 1e3;
        let workload = self
            .workload
            .to_possible_value()
            .unwrap_or_else(|| "".into());
        let fields = [
            ("workload", format!("\"{}\"", workload.get_name())),
            ("transport", format!("\"{}\"", client.transport())),
            ("nfs_version", format!("\"{}\"", client.nfs_version())),
            ("depth", self.depth.to_string()),
            ("size", bytes.to_string()),
            ("seconds", format!("{seconds:.2}")),
            ("ops_per_s", format!("{rate:.1}")),
            (
                "mib_per_s",
                format!("{:.1}", rate * bytes as f64 / MIB as f64),
            ),
            ("p50_us", format!("{:.1}", micros(0.5))),
            ("p99_us", format!("{:.1}", micros(0.99))),
            ("client_cpu_s", format!("{:.2}", figures.cpu.as_secs_f64())),
        ];
        output::record(&fields, self.json)
    }
}

struct Load {
    workload: Workload,
    file: File,
    /// What each write sends, and as long as each read.
    block: Bytes,
    /// How many of those the file has room for.
    blocks: u64,
    /// The count of calls, and the source of random offsets, which is the same in every run.
    issued: Mutex<(u64, fastrand::Rng)>,
}

struct Figures {
    latency_ns: Histogram<u64>,
    elapsed: Duration,
    cpu: Duration,
}

impl Load {
    async fn measure(self, depth: u16, duration: Duration) -> anyhow::Result<Figures> {
        let (load, start, cpu_before) = (Arc::new(self), Instant::now(), cpu_time());
        let mut callers = JoinSet::new();
        for _ in 0..depth {
            callers.spawn(load.clone().call_until(start + duration));
        }
        let mut latency_ns = Histogram::new(SIGNIFICANT_DIGITS)?;
        while let Some(part) = callers.join_next().await {
            latency_ns.add(part??)?;
        }
        Ok(Figures {
            latency_ns,
            elapsed: start.elapsed(),
            cpu: cpu_time() - cpu_before,
        })
    }

    async fn call_until(self: Arc<Self>, end: Instant) -> anyhow::Result<Histogram<u64>> {
        let mut latency_ns = Histogram::new(SIGNIFICANT_DIGITS)?;
        let mut start = Instant::now();
        loop {
            self.call().await?;
            let now = Instant::now();
            latency_ns.record((now - start).as_nanos() as u64)?;
            if now >= end {
                return Ok(latency_ns);
            }
            start = now;
        }
    }

    /// Writes are unstable and never committed: this measures the path to the server, not its disk.
    async fn call(&self) -> anyhow::Result<()> {
        if self.workload == Workload::Getattr {
            self.file.metadata().await?;
        } else if self.workload.writes() {
            let (offset, data) = (self.next_offset(), self.block.clone());
            self.file.write_at(offset, data).await?;
        } else {
            let (offset, len) = (self.next_offset(), self.block.len());
            let data = self.file.read_at(offset, len).await?;
            ensure!(data.len() == len, "the file shrank during the run");
        }
        Ok(())
    }

    fn next_offset(&self) -> u64 {
        let (count, random) = &mut *self.issued.lock().expect("nothing panics under the lock");
        let block = match self.workload.is_random() {
            true => random.u64(..self.blocks),
            false => *count % self.blocks,
        };
        *count += 1;
        block * self.block.len() as u64
    }
}

fn cpu_time() -> Duration {
    let used = clock_gettime(ClockId::ProcessCPUTime);
    used.try_into().unwrap_or_default()
}

pub(crate) fn size(text: &str) -> anyhow::Result<u64> {
    let units = [(['K', 'k'], 10), (['M', 'm'], 20), (['G', 'g'], 30)];
    let scaled = units.map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (digits, shift) = scaled.into_iter().flatten().next().unwrap_or((text, 0));
    let count: u64 = digits.parse()?;
    count.checked_mul(1 << shift).context("too large")
}

const MIB: usize = 1 << 20;
const SIGNIFICANT_DIGITS: u8 = 3;
