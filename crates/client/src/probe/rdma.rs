//! One RDMA transport: its connection, its terms, and its packets.

use std::time::Instant;

use flitfs_rpc as rpc;
use flitfs_rpc::client::Negotiated;

use super::local::{self, Route};
use super::report::{Aborted, Check, Checklist, Fact, Fault, Step};
use super::server::Target;
use super::{EARLIER_FAILURE, chunks, diagnose};
use crate::diagnostics::{
    Connection, Export, IWPMD_DELAY, NFS_RDMA_PORT, check_same_server, within,
};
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

pub(super) fn skip(transport: Transport, reason: &str) -> Vec<Check> {
    Checklist::default().complete(STEPS, Some(transport), reason)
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
    if let Ok(link) = &connected {
        let checks = ConnectionChecks {
            target,
            transport,
            link,
        };
        let (Ok(()) | Err(Aborted)) = checks.run(&mut checklist).await;
        link.rpc.close().await;
    }
    let reason = connected.map_or("there is no connection", |_| EARLIER_FAILURE);
    checklist.complete(STEPS, Some(transport), reason)
}

async fn connect(
    target: &Target,
    transport: Transport,
    checklist: &mut Checklist,
) -> Result<Connection, Aborted> {
    let (port, start) = (target.probe.options.rdma_port, Instant::now());
    let asks_iwpmd = local::asks_iwpmd(transport);
    let (mut dialer, mut step_timeout) = (target.dialer.clone(), target.probe.step_timeout);
    if asks_iwpmd {
        step_timeout = step_timeout.saturating_add(IWPMD_DELAY);
        dialer.options.timeout = dialer.options.timeout.max(step_timeout);
    }
    let cause = match dialer.dial(transport, port, step_timeout).await {
        Ok(link) => {
            let took = start.elapsed();
            let summary = format!("to port {port} in {took:.1?}");
            let check = if asks_iwpmd && took >= IWPMD_DELAY {
                Step::Connection.warning(summary, Fault::Iwpmd.cure(IWPMD_CURE))
            } else {
                Step::Connection.passed(summary)
            };
            checklist.push(check.with("port", Fact::Number(port.into())));
            return Ok(link);
        }
        Err(cause) => cause,
    };
    let mut check = diagnose::connection(target, transport, &cause);
    let may_be_port = check.status.problem().is_some_and(|problem| {
        problem.cause == Fault::WrongPort || problem.alternatives.contains(&Fault::WrongPort)
    });
    if may_be_port && let Some(right) = find_port(target, transport).await {
        let summary = format!(
            "port {port} fails ({}), but the server listens on port {right}",
            check.summary
        );
        let cure = Fault::WrongPort.cure(format_args!(
            "use --rdma-port {right}, and port={right} to mount"
        ));
        check = Step::Connection
            .failed(summary, cure)
            .with("port", Fact::Number(right.into()));
    }
    Err(checklist.abort(check))
}

/// Looks for the same server on the ports that are customary. Nothing announces an RDMA port.
async fn find_port(target: &Target, transport: Transport) -> Option<u16> {
    let step_timeout = target.probe.step_timeout;
    // Service ports over UDP are not TCP's, so there NFS may have the same number on both.
    let shared =
        matches!(transport, Transport::Roce | Transport::Opa).then_some(target.dialer.addr.port());
    let ports = [NFS_RDMA_PORT].into_iter().chain(shared);
    for port in ports.filter(|&port| port != target.probe.options.rdma_port) {
        let Ok(link) = target.dialer.dial(transport, port, step_timeout).await else {
            continue;
        };
        let checked = match &target.export {
            Some(export) => {
                within(step_timeout, check_same_server(&target.tcp, &link, export)).await
            }
            None => within(step_timeout, link.ping()).await.map(drop),
        };
        link.rpc.close().await;
        if checked.is_ok() {
            return Some(port);
        }
    }
    None
}

/// The checks on a connection. Short calls come first, so that the silence of long ones tells.
struct ConnectionChecks<'a> {
    target: &'a Target,
    transport: Transport,
    link: &'a Connection,
}

impl ConnectionChecks<'_> {
    async fn run(&self, checklist: &mut Checklist) -> Result<(), Aborted> {
        let negotiated = self.link.rpc.negotiated().expect("the connection is RDMA");
        checklist.push(private_data(negotiated));
        checklist.require(
            self.credits()
                .await
                .unwrap_or_else(|cause| diagnose::call(Step::Credits, &cause)),
        )?;
        checklist.require(self.same_server().await)?;
        checklist.require(self.mtu_out(negotiated).await)?;
        checklist.push(inline(negotiated));
        let export = self.target.export.as_ref().ok_or(Aborted)?;
        chunks::examine(self.target, self.link, export, checklist).await?;
        checklist.require(self.session(export).await)
    }

    /// Whether version 4 reaches the export too. Only if it was named must it.
    async fn session(&self, export: &Export) -> Check {
        let (step, named) = (Step::Session, self.target.probe.options.nfs_version);
        if named == Some(Version::V3) {
            return step.skipped("--nfs-version names version 3");
        }
        let reached = self.link.try_v4(export, named);
        let reached = within(self.target.probe.disk_timeout(), reached);
        let why = match reached.await {
            Ok(version) => {
                let check = step.passed(format_args!("version {version} reaches the export"));
                return check.with("versions", Fact::Names(vec![version.to_string()]));
            }
            Err(Cause::NoVersion) => "the server does not offer it here".into(),
            Err(cause) => cause.to_string(),
        };
        let summary = format!("version 4 does not reach the export by this path: {why}");
        match named {
            Some(_) => step.failed(summary, Fault::Other.cure("leave out --nfs-version")),
            None => step.skipped(summary),
        }
    }

    /// Asks for the grant, and then uses all of it.
    async fn credits(&self) -> Result<Check, Cause> {
        let (step, step_timeout) = (Step::Credits, self.target.probe.step_timeout);
        let Some(delivery) = within(step_timeout, self.link.ping()).await? else {
            return Ok(step.skipped("the server answers, but refuses NFS version 3"));
        };
        let (credits, mut calls) = (delivery.credits as usize, Tasks::new());
        let count = credits.clamp(1, CALLS_MAX);
        for _ in 0..count {
            let link = self.link.clone();
            calls.spawn(async move { link.ping().await });
        }
        while within(step_timeout, async { calls.next().await.transpose() })
            .await?
            .is_some()
        {}
        let summary = format!("{credits} granted, and {count} calls at once were answered");
        let check = match credits < CREDITS_MIN {
            true => step.warning(summary, Fault::FewCredits.cure("for speed, raise the server's limit (Linux: sysctl sunrpc.svc_rdma.max_requests)")),
            false => step.passed(summary),
        };
        Ok(check.with("credits", Fact::Number(credits)))
    }

    async fn same_server(&self) -> Check {
        let step = Step::SameServer;
        let Some(export) = &self.target.export else {
            return step.skipped(EARLIER_FAILURE);
        };
        let checked = check_same_server(&self.target.tcp, self.link, export);
        match within(self.target.probe.disk_timeout(), checked).await {
            Ok(()) if self.target.mount.is_some() => {
                step.passed("it answers for the export as the TCP port does")
            }
            Ok(()) => step.passed("it knows the export's handle"),
            Err(cause) => diagnose::call(step, &cause),
        }
    }

    async fn mtu_out(&self, negotiated: Negotiated) -> Check {
        let step = Step::MtuOut;
        let sent = match within(self.target.probe.step_timeout, self.link.send_long()).await {
            Ok(Some(bytes)) => step.passed(format_args!("a call of {bytes} bytes arrives")),
            Ok(None) => step.skipped("this server takes no full-size packet inline; give --write"),
            Err(Cause::Rpc(rpc::Error::TimedOut { .. })) => {
                return diagnose::large_packets_lost(self.target, step);
            }
            Err(cause) => return diagnose::call(step, &cause),
        };
        let Some((mtu, route)) = negotiated.path_mtu.zip(self.target.route) else {
            return sent;
        };
        // The server may have asked for less, or a router, which flitfs obeys and Linux does not.
        let now = Route::to(self.target.dialer.addr).unwrap_or(route);
        let (mtu, wanted) = match self.transport {
            // Linux is no peer here.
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

fn private_data(negotiated: Negotiated) -> Check {
    let summary = match (negotiated.has_private_data, negotiated.remote_invalidation) {
        (true, true) => "sent (RFC 8797), with remote invalidation",
        (true, false) => "sent (RFC 8797), without remote invalidation",
        (false, _) => "none sent, so the defaults hold",
    };
    (Step::PrivateData.passed(summary))
        .with("present", Fact::Flag(negotiated.has_private_data))
        .with(
            "remote_invalidation",
            Fact::Flag(negotiated.remote_invalidation),
        )
}

fn inline(negotiated: Negotiated) -> Check {
    let (call, reply) = (negotiated.call_inline_bytes, negotiated.reply_inline_bytes);
    (Step::Inline.passed(format_args!("{call} bytes for calls, {reply} for replies")))
        .with("call_bytes", Fact::Number(call))
        .with("reply_bytes", Fact::Number(reply))
}

/// As many as the client ever has in flight.
const CALLS_MAX: usize = 128;
/// Fewer calls than this in flight leave a fast link idle.
const CREDITS_MIN: usize = 8;
const IWPMD_CURE: &str = "this host's iwpmd gets no answer from the server's, and `auto` takes TCP \
     rather than wait: stop iwpmd here, or run it on the server and let UDP port 3935 through";
