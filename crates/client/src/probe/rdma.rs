//! The checks of one RDMA transport: its connection, what that negotiated, and its packet sizes.

use std::time::Instant;

use flitfs_rpc as rpc;
use flitfs_rpc::client::Negotiated;

use super::host::{self, Route};
use super::remedy::{Remedy, SkipReason};
use super::report::{Aborted, Check, Checklist, Fact, Fault, Step};
use super::target::{Location, Target};
use super::{EARLIER_FAILURE, chunks, diagnose};
use crate::diagnostics::{Connection, Export, IWPMD_DELAY, NFS_RDMA_PORT, within};
use crate::mount::Mount;
use crate::task::Tasks;
use crate::{Cause, Transport, Version};

const STEPS: &[Step] = &[
    Step::Connection,
    Step::PrivateData,
    Step::Credits,
    Step::SameServer,
    Step::MtuOut,
    Step::MtuBack,
    Step::Inline,
    Step::PositionZero,
    Step::ReplyChunk,
    Step::ReadChunk,
    Step::WriteChunk,
    Step::ScratchFile,
    Step::Session,
];

pub(super) fn skip(transport: Transport, skipped: impl Fn(Step) -> Check) -> Vec<Check> {
    Checklist::default().complete(STEPS, Some(transport), skipped)
}

/// The highest version that `checks` show to reach the export over `transport`.
pub(super) fn version(checks: &[Check], transport: Transport) -> Version {
    let shows = |version: &Version| {
        let own =
            |check: &&Check| (check.step, check.transport) == (Step::Session, Some(transport));
        let mut facts = checks.iter().filter(own).flat_map(|check| &check.facts);
        facts.any(|(_, fact)| matches!(fact, Fact::Names(names) if *names == [version.name()]))
    };
    let shown = [Version::V4_2, Version::V4_1].into_iter().find(shows);
    shown.unwrap_or(Version::V3)
}

pub(super) async fn examine(target: &Target, transport: Transport) -> Vec<Check> {
    let mut checklist = Checklist::default();
    let connected = connect(target, transport, &mut checklist).await;
    if let Ok(connection) = &connected {
        let checks = ConnectionChecks {
            target,
            transport,
            connection,
        };
        let (Ok(()) | Err(Aborted)) = checks.run(&mut checklist).await;
        connection.rpc.close().await;
    }
    let reason = connected.map_or("there is no connection", |_| EARLIER_FAILURE);
    checklist.complete(STEPS, Some(transport), |step| step.skipped(reason))
}

async fn connect(
    target: &Target,
    transport: Transport,
    checklist: &mut Checklist,
) -> Result<Connection, Aborted> {
    let port = target.probe.options.rdma_port;
    let start = Instant::now();
    let asks_iwpmd = host::asks_iwpmd(transport);
    let mut dialer = target.dialer.clone();
    let mut step_timeout = target.probe.step_timeout;
    if asks_iwpmd {
        step_timeout = step_timeout.saturating_add(IWPMD_DELAY);
        dialer.options.timeout = dialer.options.timeout.max(step_timeout);
    }
    let cause = match dialer.dial(transport, port, step_timeout).await {
        Ok(connection) => {
            let took = start.elapsed();
            if dialer.security.has_tls() {
                let summary = format!("to the port that the server has named, in {took:.1?}");
                checklist.push(Step::Connection.passed(summary));
                return Ok(connection);
            }
            let summary = format!("to port {port} in {took:.1?}");
            let check = if asks_iwpmd && took >= IWPMD_DELAY {
                Step::Connection.warning(summary, Fault::Iwpmd.remedy(Remedy::StopIwpmd))
            } else {
                Step::Connection.passed(summary)
            };
            checklist.push(check.with("port", Fact::Number(port.into())));
            return Ok(connection);
        }
        Err(cause) if diagnose::security_fault(&cause).is_some() => {
            return Err(checklist.abort(diagnose::call(Step::Connection, cause)));
        }
        Err(cause) => cause,
    };
    let mut check = diagnose::connection(target, transport, cause);
    let may_be_port = check.status.problem().is_some_and(|problem| {
        problem.cause == Fault::WrongPort || problem.alternatives.contains(&Fault::WrongPort)
    });
    if may_be_port && let Some(right) = find_port(target, transport).await {
        let summary = format!(
            "port {port} fails ({}), but the server listens on port {right}",
            check.summary
        );
        let problem = Fault::WrongPort.remedy(Remedy::UseRdmaPort { port: right });
        check = Step::Connection
            .failed(summary, problem)
            .with("port", Fact::Number(right.into()));
    }
    Err(checklist.abort(check))
}

/// Looks for the same server on the ports that are customary. Nothing announces an RDMA port.
async fn find_port(target: &Target, transport: Transport) -> Option<u16> {
    let step_timeout = target.probe.step_timeout;
    // The service ports of RoCE and Omni-Path are separate from TCP's, so NFS may use the same
    // number for both.
    let shared =
        matches!(transport, Transport::Roce | Transport::Opa).then_some(target.dialer.addr.port());
    let ports = [NFS_RDMA_PORT].into_iter().chain(shared);
    for port in ports.filter(|&port| port != target.probe.options.rdma_port) {
        let Ok(connection) = target.dialer.dial(transport, port, step_timeout).await else {
            continue;
        };
        let checked = within(target.probe.disk_timeout(), async {
            let Some(location) = &target.location else {
                return connection.ping().await.map(drop);
            };
            let mount = target.mount_on(&connection, location).await?;
            target.unmount(&mount).await;
            Ok(())
        });
        let checked = checked.await;
        connection.rpc.close().await;
        if checked.is_ok() {
            return Some(port);
        }
    }
    None
}

/// The checks on an established connection. Short calls come first, so that a long call that gets
/// no answer points to the MTU.
struct ConnectionChecks<'a> {
    target: &'a Target,
    transport: Transport,
    connection: &'a Connection,
}

impl ConnectionChecks<'_> {
    async fn run(&self, checklist: &mut Checklist) -> Result<(), Aborted> {
        let negotiated = self
            .connection
            .rpc
            .negotiated()
            .expect("the connection is RDMA");
        checklist.push(private_data(negotiated));
        checklist.require(
            self.credits()
                .await
                .unwrap_or_else(|cause| diagnose::call(Step::Credits, cause)),
        )?;
        let Some(location) = &self.target.location else {
            return self.packet_sizes(negotiated, checklist).await;
        };
        let mount = self.same_server(location, checklist).await?;
        let outcome = async {
            self.packet_sizes(negotiated, checklist).await?;
            chunks::examine(self.target, self.connection, &mount, location, checklist).await?;
            checklist.require(match location {
                Location::Export { export, .. } => self.session(export).await,
                Location::Tree(_) => has_session(mount.version()),
            })
        };
        let outcome = outcome.await;
        self.target.unmount(&mount).await;
        outcome
    }

    async fn packet_sizes(
        &self,
        negotiated: Negotiated,
        checklist: &mut Checklist,
    ) -> Result<(), Aborted> {
        checklist.require(self.mtu_out(negotiated).await)?;
        checklist.push(inline(negotiated));
        Ok(())
    }

    /// Checks whether NFSv4 reaches the export too. That is required only if version 4 was named.
    async fn session(&self, export: &Export) -> Check {
        let step = Step::Session;
        let named = self.target.probe.options.nfs_version;
        if named == Some(Version::V3) {
            return step.skipped_for(SkipReason::Version3);
        }
        let reached = self.connection.try_v4(export, named);
        let reached = within(self.target.probe.disk_timeout(), reached);
        let cause = match reached.await {
            Ok(version) => return has_session(version),
            Err(cause) => cause,
        };
        let why = match &cause {
            Cause::NoVersion => "the server does not offer it here".into(),
            cause => cause.to_string(),
        };
        let summary = format!("version 4 does not reach the export by this path: {why}");
        let check = match named {
            Some(_) => step.failed(summary, Fault::Other.remedy(Remedy::AllowAnyVersion)),
            None => step.skipped(summary),
        };
        check.with_error(cause)
    }

    /// Learns the server's credit grant from one call, and then makes that many calls at once.
    async fn credits(&self) -> Result<Check, Cause> {
        let step = Step::Credits;
        let step_timeout = self.target.probe.step_timeout;
        let Some(credits) = within(step_timeout, self.connection.credits()).await? else {
            return Ok(step.skipped("the server answers, but refuses NFS"));
        };
        let credits = credits as usize;
        let mut calls = Tasks::new();
        let count = credits.clamp(1, CALLS_MAX);
        for _ in 0..count {
            let connection = self.connection.clone();
            calls.spawn(async move { connection.ping().await });
        }
        while within(step_timeout, async { calls.next().await.transpose() })
            .await?
            .is_some()
        {}
        let summary = format!("{credits} granted, and {count} calls at once were answered");
        let check = if credits < CREDITS_MIN {
            step.warning(summary, Fault::FewCredits.remedy(Remedy::RaiseCredits))
        } else {
            step.passed(summary)
        };
        Ok(check.with("credits", Fact::Number(credits)))
    }

    async fn same_server(
        &self,
        location: &Location,
        checklist: &mut Checklist,
    ) -> Result<Mount, Aborted> {
        let step = Step::SameServer;
        let mounted = self.target.mount_on(self.connection, location);
        let mounted = within(self.target.probe.disk_timeout(), mounted).await;
        let mount = mounted.map_err(|cause| checklist.abort(diagnose::call(step, cause)))?;
        checklist.push(step.passed(match (location, &self.target.mount) {
            (Location::Tree(_), _) => "the TCP port knows the session that was made here",
            (_, Some(_)) => "it answers for the export as the TCP port does",
            (_, None) => "it knows the export's handle",
        }));
        Ok(mount)
    }

    async fn mtu_out(&self, negotiated: Negotiated) -> Check {
        let step = Step::MtuOut;
        let sent = match within(self.target.probe.step_timeout, self.connection.send_long()).await {
            Ok(Some(bytes)) => step.passed(format_args!("a call of {bytes} bytes arrives")),
            Ok(None) => step.skipped_for(SkipReason::NoLongCall),
            Err(Cause::Rpc(rpc::Error::TimedOut { .. })) => {
                return diagnose::large_packets_lost(self.target, step);
            }
            Err(cause) => return diagnose::call(step, cause),
        };
        let Some((mtu, route)) = negotiated.path_mtu.zip(self.target.route) else {
            return sent;
        };
        // The server or a router may have asked for a smaller MTU, which flitfs obeys and Linux
        // does not.
        let now = Route::to(self.target.dialer.addr).unwrap_or(route);
        let (mtu, wanted) = match self.transport {
            // Linux cannot mount over this transport, so its limits do not matter.
            Transport::Opa => (mtu, mtu),
            _ => (mtu.min(now.roce_mtu()), route.roce_mtu()),
        };
        let check = if mtu < wanted {
            step.warning(
                format_args!("packets of {wanted} bytes do not fit; flitfs went down to {mtu}, which Linux would not"),
                diagnose::mtu_mismatch(self.target),
            )
        } else {
            let summary = format!("{} (the path MTU is {mtu})", sent.summary);
            Check { summary, ..sent }
        };
        check.with("path_mtu", Fact::Number(mtu))
    }
}

fn has_session(version: Version) -> Check {
    let check = Step::Session.passed(format_args!("version {version} reaches the export"));
    check.with("versions", Fact::Names(vec![version.to_string()]))
}

fn private_data(negotiated: Negotiated) -> Check {
    let summary = match (negotiated.has_private_data, negotiated.remote_invalidation) {
        (true, true) => "sent (RFC 8797), with remote invalidation",
        (true, false) => "sent (RFC 8797), without remote invalidation",
        (false, _) => "none sent, so the defaults hold",
    };
    Step::PrivateData
        .passed(summary)
        .with("present", Fact::Flag(negotiated.has_private_data))
        .with(
            "remote_invalidation",
            Fact::Flag(negotiated.remote_invalidation),
        )
}

fn inline(negotiated: Negotiated) -> Check {
    let call = negotiated.call_inline_bytes;
    let reply = negotiated.reply_inline_bytes;
    Step::Inline
        .passed(format_args!("{call} bytes for calls, {reply} for replies"))
        .with("call_bytes", Fact::Number(call))
        .with("reply_bytes", Fact::Number(reply))
}

/// The most calls that the client ever has in flight.
const CALLS_MAX: usize = 128;
/// Fewer calls than this in flight leave a fast link idle.
const CREDITS_MIN: usize = 8;
