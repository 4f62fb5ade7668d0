//! A server and the hosts of its clients, which take turns as time passes.

mod faults;

use std::mem::{self, ManuallyDrop};
use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use flitfs_client::{Client, Options, Url, Version};
use flitfs_server::fs::StateDir;
use flitfs_server::{Builder, Clients, Export, IpNet, Server};
use tokio::task::JoinHandle;

use self::faults::FaultPeriod;
use crate::counters::{count, happens};
use crate::disk::Disk;
use crate::environment::Environment;
use crate::host::Host;
use crate::kernel::{self, Network, SERVER, clock, clock::now};
use crate::plan::{Plan, Sabotage};

/// Tokio keeps a task's panic to itself, so the panic hook tells of it here.
pub(crate) static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

pub(crate) struct World {
    pub(crate) environment: Arc<Environment>,
    pub(crate) rng: Rng,
    builder: Builder,
    pub(crate) hosts: Vec<Host>,
    /// When the server starts again, if it is down.
    restart_at: Option<Duration>,
    fault_period: Option<FaultPeriod>,
    /// When the faults stopped or the latest wait for a job began.
    progress_awaited_since: Duration,
    turns: u64,
}

impl World {
    /// Takes this thread over, and starts the server. Its state directory lies in `scratch`.
    pub(crate) fn new(plan: Plan, scratch: &Path) -> Self {
        let mut rng = Rng::with_seed(plan.detail_seed);
        let mut network = Network::new(rng.fork());
        network.changes_client_addresses = plan.sabotage == Some(Sabotage::ReplyCache);
        kernel::boot(rng.u64(..), network, plan.hosts());
        flitfs_runtime::confine_to_this_thread(worker_lag);
        tracing::info!("{plan:#?}");

        let disk = Arc::new(Disk::new(rng.fork()));
        disk.state().skips_flushes = plan.sabotage == Some(Sabotage::Fsync);
        let noise = noise(&mut rng);
        // Only a file that is longer than a call is copied by unstable writes.
        let longest = if rng.u8(..8) == 0 {
            noise.len()
        } else {
            30_000
        };
        let lens = [rng.usize(..100), rng.usize(..10_000), longest];
        let sources = lens.map(|len| noise.slice(noise.len() - len..)).to_vec();
        disk.put("/main/source", None);
        disk.put("/main/minor0", None);
        for (n, data) in sources.iter().enumerate() {
            disk.put(&format!("/main/source/{n}"), Some(data));
        }
        disk.put("/main/shared", Some(b""));
        for n in 0..plan.clients * plan.users_per_client {
            disk.put(&format!("/main/home{n}"), None);
        }
        clock::advance_to(Duration::from_secs(10));

        let mut world = Self {
            builder: builder(&plan, scratch),
            hosts: (0..plan.hosts()).map(Host::new).collect(),
            environment: Arc::new(Environment {
                plan,
                disk,
                other_disk: Arc::new(Disk::new(rng.fork())),
                noise,
                sources,
                lock_holders: 0.into(),
            }),
            rng,
            restart_at: None,
            fault_period: None,
            progress_awaited_since: now(),
            turns: 0,
        };
        world.start_server();
        world
    }

    pub(crate) fn start<T: Send + 'static>(
        &self,
        host: usize,
        job: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.hosts[host].enter(|| tokio::spawn(job))
    }

    /// Lets the world run until `job` has ended.
    pub(crate) fn finish<T>(&mut self, job: JoinHandle<T>) -> T {
        self.progress_awaited_since = now();
        self.run_until(|| job.is_finished());
        let Poll::Ready(outcome) = pin!(job).poll(&mut Context::from_waker(Waker::noop())) else {
            unreachable!("it is finished");
        };
        outcome.unwrap()
    }

    pub(crate) fn run<T: Send + 'static>(
        &mut self,
        host: usize,
        job: impl Future<Output = T> + Send + 'static,
    ) -> T {
        self.finish(self.start(host, job))
    }

    pub(crate) fn wait(&mut self, length: Duration) {
        let end = now() + length;
        self.run_until(|| now() >= end);
    }

    /// Connects, which under faults may take several tries.
    pub(crate) fn connect(&mut self, host: usize) -> Client {
        let plan = self.environment.plan.clone();
        let mut options = Options::default();
        options.transport = Some(plan.transport);
        options.nfs_version = Some(plan.version);
        options.uid = Some(1000);
        options.gid = Some(1000);
        options.timeout = plan.timeout;
        let url: Url = "nfs://127.0.0.1/main".parse().unwrap();
        self.run(host, async move {
            loop {
                match Client::connect(&url, &options).await {
                    Ok(client) => return client,
                    Err(error) => assert!(plan.connects_during_faults, "cannot connect: {error}"),
                }
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        })
    }

    fn run_until(&mut self, is_done: impl Fn() -> bool) {
        while !is_done() {
            self.step();
            assert!(!HAS_PANICKED.load(Ordering::Relaxed), "a task panicked");
            self.check_repeats();
            let is_late =
                self.fault_period.is_none() && now() > self.progress_awaited_since + RECOVERY_MAX;
            assert!(!is_late, "the work never ends, though the faults have");
            assert!(self.turns < TURNS_MAX, "the hosts never rest");
        }
    }

    /// Advances the clock to the next event or the next host that is due, and runs that.
    fn step(&mut self) {
        let faults_end = self.fault_period.as_ref().map(|period| period.end);
        let times = [
            kernel::with(|it| it.next_event()),
            self.restart_at,
            faults_end,
        ];
        let next = self
            .hosts
            .iter()
            .map(Host::due)
            .chain(times.into_iter().flatten());
        clock::advance_to(next.min().unwrap());
        kernel::with(|kernel| kernel.handle_events());
        if faults_end.is_some_and(|end| end <= now()) {
            self.end_faults();
        }
        if self.restart_at.is_some_and(|at| at <= now()) {
            self.start_server();
        }

        let due: Vec<_> = self.hosts.iter().filter(|it| it.due() <= now()).collect();
        if let Some(host) = self.rng.choice(due) {
            host.take_turn();
            self.turns += 1;
            // A turn takes time, or a task that spins would never stop.
            clock::advance_to(now() + Duration::from_micros(self.rng.u64(10..60)));
        }
        if self.environment.disk.state().has_lost_power {
            count("power cuts in a call");
            self.crash(false);
        }
        self.inject_if_triggered();
    }

    /// NFSv3's reply cache covers writes too. A session covers the changes that ask for it, and
    /// lasts at least a lease.
    fn check_repeats(&self) {
        let plan = &self.environment.plan;
        let disks = [&self.environment.disk, &self.environment.other_disk];
        let repeats = disks.map(|disk| mem::take(&mut disk.state().repeats));
        for (change, apart) in repeats.concat() {
            let is_allowed = match plan.version {
                Version::V3 => apart >= REPLY_LIFETIME,
                _ => change.starts_with("write") || apart >= plan.lease,
            };
            assert!(is_allowed, "a call ran twice, {apart:?} apart: {change}");
        }
    }

    pub(crate) fn crash(&mut self, has_power: bool) {
        tracing::info!("the server crashes");
        kernel::with(|kernel| {
            kernel.network.unplug((!has_power).then_some(SERVER));
            kernel.kill(SERVER);
        });
        self.environment.disk.crash(has_power);
        self.restart_at = Some(now() + self.outage());
    }

    pub(crate) fn start_server(&mut self) {
        tracing::info!("the server starts");
        self.restart_at = None;
        kernel::with(|kernel| kernel.network.unplug(None));
        self.hosts[SERVER] = Host::new(SERVER);
        let exports = [
            export("/main", &self.environment.disk),
            export("/other", &self.environment.other_disk),
        ];
        let server = self.hosts[SERVER].enter(|| self.builder.start_with(exports));
        let _ends_only_by_a_crash = ManuallyDrop::new(server.unwrap());
    }
}

fn builder(plan: &Plan, scratch: &Path) -> Builder {
    let rdma = plan.rdma_provider();
    let transports = [flitfs_server::Transport::Tcp].into_iter();
    let builder = Server::builder()
        .listen(Ipv4Addr::LOCALHOST.into())
        .transports(transports.chain(rdma.map(flitfs_server::Transport::Rdma)))
        .key([7; 16])
        .lease_seconds(NonZeroU16::new(plan.lease.as_secs() as u16).unwrap());
    if plan.version == Version::V3 && !plan.has_lockers || !plan.keeps_records {
        return builder;
    }
    let state = StateDir::open(scratch, Some(&scratch.join("state")), true).unwrap();
    builder.client_records(state.client_records().unwrap().unwrap())
}

fn export(path: &str, disk: &Arc<Disk>) -> Export {
    let clients = Clients::from("127.0.0.0/8".parse::<IpNet>().unwrap());
    let export = Export::new(path, disk.clone()).key([path.len() as u8; 16]);
    let options = flitfs_server::Options::new().writable(true);
    export.acts_as_caller(true).client(clients, options)
}

fn worker_lag() -> Duration {
    kernel::with(|kernel| {
        let network = &mut kernel.network;
        let stalls = happens(&mut network.rng, network.faults.stall, "stalled workers");
        Duration::from_millis(if stalls {
            1 << network.rng.u32(..14)
        } else {
            network.rng.u64(..3)
        })
    })
}

/// A little more data than one call carries. Its period is a prime, so a shift by pages shows.
fn noise(rng: &mut Rng) -> Bytes {
    let mut period = vec![0; 65_537];
    rng.fill(&mut period);
    period.repeat(17).into()
}

/// Room for a client's timeout, a lease and a grace period, one after the other.
const RECOVERY_MAX: Duration = Duration::from_secs(400);
const TURNS_MAX: u64 = 500_000;
const REPLY_LIFETIME: Duration = Duration::from_secs(120);
