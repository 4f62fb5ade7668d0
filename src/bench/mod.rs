//! `flitfs bench`.

mod load;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use clap::{ValueEnum, value_parser};
use flitfs_client::{Client, File, Url};
use load::{Load, MIB, Results, Workload};
use tracing::debug;

use crate::output;
use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file to work on, or a directory in which to make a scratch file
    #[arg(value_parser = parse::url())]
    url: Url,
    /// What to do: 1m goes through the file in order, and 4k at random; sync commits each write
    #[arg(long)]
    workload: Workload,
    /// How many calls each client keeps in flight
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=256))]
    depth: u16,
    /// How many clients to run, each with its own connection
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=4096))]
    clients: u16,
    /// How long to wait after each call
    #[arg(long, value_name = "SECONDS", value_parser = parse::seconds)]
    pause: Option<Duration>,
    /// How long to run before measuring
    #[arg(long, value_name = "SECONDS", value_parser = parse::seconds)]
    warm_up: Option<Duration>,
    /// How long to measure
    #[arg(long, value_name = "N", default_value = "5", value_parser = parse::seconds)]
    seconds: Duration,
    /// The size of the scratch file; K, M and G are powers of 1024
    #[arg(long, value_name = "BYTES", default_value = "256M", value_parser = parse::size)]
    size: u64,
    /// Let a write workload destroy the contents of the file that the URL names
    #[arg(long)]
    overwrite: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let client = session.connect(&self.url).await?;
        let mut random_data = vec![0; MIB];
        fastrand::fill(&mut random_data);
        let random_data = Bytes::from(random_data);

        let (file, path) = self.open(session, &client, &random_data).await?;
        let bytes = self.workload.bytes(&client);
        let size = file.metadata().await?.size;
        ensure!(
            size >= bytes as u64,
            "{}: the workload needs a file of at least {bytes} bytes",
            self.url
        );
        let mut files = vec![file];
        for _ in 1..self.clients {
            files.push(
                session
                    .connect_unshared(&self.url)
                    .await?
                    .open(&path)
                    .await?,
            );
        }
        debug!("measuring");
        let load = Load {
            workload: self.workload,
            files,
            block: random_data.slice(..bytes),
            blocks: size.checked_div(bytes as u64).unwrap_or(1),
            pause: self.pause,
            warm_up: self.warm_up.unwrap_or_default(),
        };
        let results = load.measure(self.depth, self.seconds).await?;
        output::write(self.describe(&client, bytes, &results)).await
    }
}

impl Args {
    async fn open(
        &self,
        session: &Session,
        client: &Client,
        random_data: &Bytes,
    ) -> anyhow::Result<(File, PathBuf)> {
        let path = self.url.path();
        if !client.metadata(path).await?.is_dir() {
            if self.workload.writes() && !self.overwrite {
                bail!(
                    "{}: this workload would destroy the file's contents; name a directory to use \
                     a scratch file, or give --overwrite",
                    self.url
                );
            }
            return Ok((client.open(path).await?, path.to_owned()));
        }
        let path = path.join(format!(".flitfs-bench-{:016x}", fastrand::u64(..)));
        session.remove_at_end(client, path.clone());
        let file = client.create_new(&path, 0o600).await;
        let file = file.context("cannot make a scratch file (to measure reads, name a file)")?;
        if self.workload != Workload::Getattr {
            for offset in (0..self.size).step_by(MIB) {
                let len = (self.size - offset).min(MIB as u64) as usize;
                file.write_at(offset, random_data.slice(..len)).await?;
            }
            file.sync().await?;
        }
        Ok((file, path))
    }

    fn describe(&self, client: &Client, bytes: usize, results: &Results) -> String {
        let seconds = results.elapsed.as_secs_f64();
        let rate = results.latency_ns.len() as f64 / seconds;
        let micros = |quantile| results.latency_ns.value_at_quantile(quantile) as f64 / 1e3;
        let workload = self
            .workload
            .to_possible_value()
            .unwrap_or_else(|| "".into());
        let fields = [
            ("workload", format!("\"{}\"", workload.get_name())),
            ("transport", format!("\"{}\"", client.transport())),
            ("nfs_version", format!("\"{}\"", client.nfs_version())),
            ("depth", self.depth.to_string()),
            ("clients", self.clients.to_string()),
            ("size", bytes.to_string()),
            ("seconds", format!("{seconds:.2}")),
            ("ops_per_s", format!("{rate:.1}")),
            (
                "mib_per_s",
                format!("{:.1}", rate * bytes as f64 / MIB as f64),
            ),
            ("p50_us", format!("{:.1}", micros(0.5))),
            ("p99_us", format!("{:.1}", micros(0.99))),
            ("max_us", format!("{:.1}", micros(1.0))),
            ("slowest_share", format!("{:.2}", results.slowest_share)),
            ("client_cpu_s", format!("{:.2}", results.cpu.as_secs_f64())),
        ];
        output::record(&fields, self.json)
    }
}
