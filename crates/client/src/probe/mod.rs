//! Checks an NFS server step by step, and says where NFS over RDMA breaks and what to do.
//!
//! The probe checks this host, then the server over TCP, and then every RDMA transport
//! concurrently. TCP supplies the evidence for the rest: whether the server is there at all, which
//! address it sees for this host, and what its answers over RDMA should be. The checks use NFSv3
//! where the server has it, and otherwise NFSv4.1 or 4.2.
//!
//! ```no_run
//! use flitfs_client::probe::{Probe, Verdict};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let report = Probe::new("nfs://server/export".parse()?, Default::default()).run().await;
//! if let Verdict::Broken(check) = report.verdict {
//!     println!("{}: {}", check.step, check.summary);
//! }
//! # Ok(()) }
//! ```

mod chunks;
mod diagnose;
mod host;
mod local;
mod rdma;
mod remedy;
mod report;
mod server;
mod target;
mod tree;

use std::sync::Arc;
use std::time::Duration;

use flitfs_nfs::nlm;
pub use remedy::{MountNote, Remedy, SkipReason};
use report::Checklist;
pub use report::{Check, Fact, Fault, Problem, Report, Status, Step, Verdict, Working};
use target::{Location, Target};

use crate::diagnostics::{ask_rpcbind, within};
use crate::task::Tasks;
use crate::{Options, Transport, Url, Version};

/// A probe of one server.
#[derive(Clone, Debug)]
pub struct Probe {
    url: Url,
    options: Options,
    step_timeout: Duration,
    writes: bool,
}

impl Probe {
    /// How long a step waits for an answer, unless told otherwise.
    pub const DEFAULT_STEP_TIMEOUT: Duration = Duration::from_secs(2);

    /// A probe of the export that holds the URL's path, over the transport that `options` name, or
    /// else over all but Omni-Path. Their `timeout` is not used.
    pub fn new(url: Url, options: Options) -> Self {
        Self {
            url,
            options,
            step_timeout: Self::DEFAULT_STEP_TIMEOUT,
            writes: false,
        }
    }

    /// How long a step waits for an answer. A step that may wait for a disk waits three times as
    /// long.
    #[must_use]
    pub fn step_timeout(mut self, step_timeout: Duration) -> Self {
        self.step_timeout = step_timeout;
        self
    }

    /// Whether to make a scratch file for each transport, check its contents, and remove it.
    #[must_use]
    pub fn write(mut self, writes: bool) -> Self {
        self.writes = writes;
        self
    }

    /// Makes the checks. If the future is dropped, a scratch file may be left.
    pub async fn run(mut self) -> Report {
        // Keep the client from reconnecting before a step has timed out, which would hide the
        // fault.
        self.options.timeout = self.disk_timeout().saturating_mul(4);
        let mut checklist = Checklist::default();
        let target = Target::examine(&self, &mut checklist).await.map(Arc::new);
        let mut checks = local::examine(target.as_deref());
        checks
            .extend(checklist.complete(server::STEPS, None, |step| step.skipped(EARLIER_FAILURE)));

        let transports = self.transports();
        let mut tasks = Tasks::new();
        for (index, &transport) in transports.iter().enumerate() {
            let target = target.clone();
            let is_wanted = self
                .options
                .transport
                .is_none_or(|named| named == transport);
            tasks.spawn(async move {
                let checks = match target {
                    Some(target) if is_wanted => rdma::examine(&target, transport).await,
                    Some(_) => rdma::skip(transport, |step| {
                        step.skipped_for(SkipReason::OtherTransport)
                    }),
                    None => {
                        rdma::skip(transport, |step| step.skipped("the server was not reached"))
                    }
                };
                (index, checks)
            });
        }
        let mut by_transport = vec![Vec::new(); transports.len()];
        while let Some((index, found)) = tasks.next().await {
            by_transport[index] = found;
        }
        checks.extend(by_transport.into_iter().flatten());
        if let Some(target) = &target
            && let Some(mount) = &target.mount
        {
            target.unmount(mount).await;
        }
        let verdict = verdict(&checks, transports, target.as_deref()).await;
        Report { checks, verdict }
    }

    /// The transports that the report has steps for, best first.
    fn transports(&self) -> Vec<Transport> {
        let opa = self
            .options
            .transport
            .filter(|&named| named == Transport::Opa);
        [Transport::Verbs, Transport::Roce, Transport::Iwarp]
            .into_iter()
            .chain(opa)
            .collect()
    }

    fn disk_timeout(&self) -> Duration {
        self.step_timeout.saturating_mul(3)
    }
}

async fn verdict(
    checks: &[Check],
    mut transports: Vec<Transport>,
    target: Option<&Target>,
) -> Verdict {
    let failures = checks.iter().filter(|check| check.has_failed());
    if let Some(check) = failures.clone().find(|check| check.transport.is_none()) {
        return Verdict::Broken(check.clone());
    }
    let works = |transport: &Transport| {
        let mut own = checks
            .iter()
            .filter(|check| check.transport == Some(*transport));
        let is_proof = |check: &Check| {
            check.step == Step::PositionZero && !matches!(check.status, Status::Skipped(_))
        };
        own.clone().any(is_proof) && !own.any(Check::has_failed)
    };
    transports.retain(works);
    if let Some(target) = target
        && let Some(location) = &target.location
        && !transports.is_empty()
    {
        let mut addr = target.dialer.addr;
        addr.set_port(target.probe.options.rdma_port);
        let mount_note = mount_note(&transports, checks, target);
        let versions = transports.iter().map(|&over| rdma::version(checks, over));
        let nfs_version = versions.min().unwrap_or(Version::V3);
        let mount_port = match location {
            Location::Export { mount_port, .. } => Some(*mount_port),
            Location::Tree(_) => None,
        };
        return Verdict::Works(Working {
            nfs_version,
            has_locks: nfs_version != Version::V3 || has_lock_service(target, mount_port).await,
            transports,
            addr,
            mount_port,
            export: location.path().into(),
            mount_note,
            flavor: target.dialer.security.flavor(),
            has_keys: target.dialer.security.has_keys(),
        });
    }
    // Among equally significant failures, take that of the preferred transport, which comes first.
    let best = failures
        .rev()
        .max_by_key(|check| diagnose::significance(check))
        .cloned();
    Verdict::Broken(best.unwrap_or_else(|| {
        let problem = Fault::Other.remedy(Remedy::NameRdmaTransport);
        Step::Connection.failed("no RDMA transport was tried", problem)
    }))
}

/// Whether Linux would reach this server's NFSv3 lock service.
async fn has_lock_service(target: &Target, mount_port: Option<u16>) -> bool {
    let addr = target.dialer.addr;
    // Linux cannot mount this address over RDMA, and another one may have another rpcbind.
    if addr.ip().is_loopback() {
        return false;
    }
    let asked = ask_rpcbind(&target.dialer, nlm::PROGRAM, nlm::VERSION);
    let Ok(Some(port)) = within(target.probe.step_timeout, asked).await else {
        return false;
    };
    // If MOUNT is on the NFS port, so are the server's locks. Any other port is another server's.
    if mount_port == Some(addr.port()) {
        return port == addr.port();
    }
    // lockd's port changes from boot to boot, so a firewall often hides it.
    let connected = target
        .dialer
        .dial(Transport::Tcp, port, target.probe.step_timeout);
    connected.await.is_ok()
}

/// What the kernel needs in order to mount. It cannot use the software RDMA that worked for flitfs.
fn mount_note(transports: &[Transport], checks: &[Check], target: &Target) -> Option<MountNote> {
    if transports == [Transport::Opa] {
        return None;
    }
    if target.dialer.addr.ip().is_loopback() {
        return Some(MountNote::Loopback);
    }
    let roce_obstacle = if target.is_local() {
        Some(MountNote::RoceToOwnHost)
    } else if target.probe.options.udp_port != Options::default().udp_port {
        Some(MountNote::RoceUdpPort)
    } else if checks
        .iter()
        .any(|check| check.cause() == Some(Fault::MtuMismatch))
    {
        Some(MountNote::MtuMismatch)
    } else {
        None
    };
    if transports.contains(&Transport::Verbs) {
        return None;
    }
    let has_roce = transports.contains(&Transport::Roce) && roce_obstacle.is_none();
    match (has_roce, transports.contains(&Transport::Iwarp)) {
        (true, true) => Some(MountNote::RoceOrIwarpDevice),
        (true, false) => Some(MountNote::RoceDevice),
        (false, true) => Some(MountNote::IwarpDevice),
        (false, false) => roce_obstacle,
    }
}

const EARLIER_FAILURE: &str = "an earlier step failed";
