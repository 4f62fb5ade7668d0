//! From an error to its cause.
//!
//! Several causes give the same error. Where other evidence tells them apart it is used, and where
//! it does not, all are named.
//!
//! | A connection request gets | Because |
//! |---|---|
//! | A rejection for want of a listener, or a TCP reset | There is none, or it has another port |
//! | An ICMP error | The server has no RoCE, or a firewall rejects |
//! | Silence, while TCP works | A firewall drops, or NAT broke the ICRC and the server drops |

use std::io::ErrorKind;

use flitfs_rpc as rpc;
use flitfs_rpc::rdma::{self, Fabric, RejectReason};

use super::local;
use super::report::{Check, Fault, Problem, Step};
use super::server::{Target, Translation};
use crate::{Cause, Transport};

/// The check for a call that failed.
pub(super) fn call(step: Step, cause: &Cause) -> Check {
    use rpc::Error::{ChunkMismatch, Complaint, Dropped, Malformed, TimedOut};
    let (summary, problem) = match cause {
        Cause::NeedsPrivilegedPort => (
            "the server refuses our source port".into(),
            Fault::UnprivilegedPort.cure(PORT_CURE),
        ),
        Cause::SecureExport => (
            "the server refuses the export over RDMA, which has no privileged ports".into(),
            Fault::SecureExport.cure(
                "use TCP, or have the export marked `insecure` (flitfs serve: leave out --secure), \
                 or start flitfs serve with --trust-rdma",
            ),
        ),
        Cause::NeedsKerberos => (
            "the export does not take AUTH_SYS".into(),
            Fault::NeedsKerberos.cure("add sec=sys to the export for this client"),
        ),
        Cause::Denied(uid) | Cause::NotPermitted(uid) => (
            format!("permission denied to uid {uid}"),
            Fault::PermissionDenied
                .cure("check the owner and mode on the server, or give --uid and --gid"),
        ),
        Cause::NoMountService => (
            "that port does not serve MOUNT version 3".into(),
            Fault::NoMountService.cure("give the right --mount-port, or none"),
        ),
        Cause::OtherServer => (
            "it does not answer for the export as the TCP port does".into(),
            Fault::OtherServer
                .cure("give this server's --rdma-port and --udp-port, as this host reaches them"),
        ),
        Cause::Rpc(TimedOut { .. }) => (
            cause.to_string(),
            Fault::NoAnswer
                .cure("see the server's log; if it is merely slow, give a longer --timeout"),
        ),
        Cause::Rpc(ChunkMismatch | Complaint(_) | Dropped(_) | Malformed(_))
        | Cause::Protocol(_) => (cause.to_string(), bad_transfer()),
        _ => (cause.to_string(), Fault::Other.cure("see the server's log")),
    };
    step.failed(summary, problem)
}

pub(super) fn bad_transfer() -> Problem {
    Fault::BadTransfer.cure("use TCP with this server, see its log, and try --xdr-padding always")
}

/// The check for an RDMA connection that could not be made.
pub(super) fn connection(target: &Target, transport: Transport, cause: &Cause) -> Check {
    let step = Step::Connection;
    let Cause::NoRdma(_, rpc::Error::Rdma(error)) = cause else {
        return call(step, cause);
    };
    let (port, udp_port) = (
        target.probe.options.rdma_port,
        target.probe.options.udp_port,
    );
    let no_listener = || {
        Fault::NoRdmaListener.cure(format_args!(
            "start one (Linux: `echo rdma {port} >/proc/fs/nfsd/portlist`, on a host with an RDMA device; flitfs serve: see its first lines)"
        ))
    };
    let is_translated = transport == Transport::Roce && target.source == Translation::Certain;
    let problem = match error {
        rdma::Error::NoVerbs(_) | rdma::Error::NoDeviceFor { .. } => {
            match target.probe.options.transport {
                Some(_) => Fault::NoDevice.cure(
                    "use the address of the server's RDMA interface, or a software transport",
                ),
                None => return step.skipped(error),
            }
        }
        rdma::Error::LockedMemory { .. } => Fault::LockedMemory.cure(LOCKED_MEMORY_CURE),
        rdma::Error::Rewritten => Fault::Nat.cure(NAT_CURE),
        rdma::Error::Rejected(RejectReason::NO_LISTENER) => no_listener().or(Fault::WrongPort),
        rdma::Error::TcpRefused { .. } => {
            let mut problem = no_listener().or(Fault::WrongPort);
            problem.cure += ". If the server runs iwpmd, its iWARP adapter listens on a port that \
                             only iwpmd names: stop that, or use --transport verbs";
            problem
        }
        rdma::Error::NotIwarp { .. } => Fault::WrongPort
            .cure("give the server's own with --rdma-port")
            .or(Fault::NoRdmaListener),
        rdma::Error::Rejected(RejectReason::BAD_MTU) | rdma::Error::PathMtuTooSmall => {
            mtu_mismatch(target)
        }
        rdma::Error::Rejected(RejectReason::REFUSED) => Fault::Rejected
            .cure("see the server's log")
            .or(Fault::ClientNotAllowed),
        rdma::Error::Rejected(_) => Fault::Rejected.cure("see the server's log"),
        rdma::Error::Refused { .. } | rdma::Error::ReplyPortTaken { .. } if is_translated => {
            Fault::Nat.cure(NAT_CURE)
        }
        rdma::Error::Refused { .. } if udp_port != rdma::Config::default().udp_port => {
            Fault::WrongPort
                .cure("give the --udp-port that the server was given, or none")
                .or(Fault::NoRdmaListener)
        }
        rdma::Error::Refused { .. } => no_listener().or(Fault::UdpFiltered),
        rdma::Error::OpaRefused { .. } => Fault::NoRdmaListener
            .cure("start flitfs serve with --transport opa, and give both ends the same --opa-port")
            .or(Fault::WrongPort),
        rdma::Error::ReplyPortTaken { .. } => Fault::UdpPortTaken
            .cure("stop what holds it, or use --transport verbs if that is the kernel"),
        rdma::Error::ConnectTimeout { .. } => blocked(target, transport),
        // A firewall's "administratively prohibited", or one on this host.
        rdma::Error::Io(error)
            if matches!(
                error.kind(),
                ErrorKind::HostUnreachable | ErrorKind::PermissionDenied
            ) =>
        {
            blocked(target, transport)
        }
        _ => Fault::Other.cure("run again with -vv, and see the server's log"),
    };
    step.failed(error, problem)
}

/// TCP gets through, and this transport's packets do not.
fn blocked(target: &Target, transport: Transport) -> Problem {
    let options = &target.probe.options;
    let filter = |protocol, port| {
        format!(
            "let {protocol} port {port} through every firewall, in both directions (whether a listener is behind them cannot be seen)"
        )
    };
    if transport == Transport::Opa {
        return Fault::UdpFiltered.cure(filter("UDP", options.opa.udp_port));
    }
    if transport == Transport::Roce && local::roce_adapter(target).is_some() {
        return Fault::UdpPortTaken.cure(ADAPTER_CURE);
    }
    let filtered = match local::fabric(transport) {
        Some(Fabric::Iwarp) => return Fault::TcpFiltered.cure(filter("TCP", options.rdma_port)).or(Fault::WrongPort),
        Some(Fabric::Roce) => Fault::UdpFiltered.cure(filter("UDP", options.udp_port)),
        _ => return Fault::NoAnswer.cure("check that the server's address is that of an RDMA port on the same fabric, with rping for example"),
    };
    // A device does not hear the ICMP error of a server that has no RoCE.
    let filtered = match transport {
        Transport::Verbs => filtered.or(Fault::NoRdmaListener),
        _ => filtered,
    };
    match (target.source, target.destination) {
        _ if target.is_local() => filtered,
        (Translation::Certain, _) => Fault::Nat.cure(NAT_CURE),
        (Translation::Likely, _) | (_, Translation::Likely) => {
            Fault::Nat.cure(NAT_CURE).or(Fault::UdpFiltered)
        }
        (Translation::None, Translation::None) => filtered,
        _ => filtered.or(Fault::Nat),
    }
}

pub(super) fn mtu_mismatch(target: &Target) -> Problem {
    let ours = target
        .route
        .map(|route| format!(" (this host's is {})", route.mtu));
    Fault::MtuMismatch.cure(format_args!(
        "give both hosts and every switch between them the same MTU{}, or lower this host's to the smallest",
        ours.unwrap_or_default()
    ))
}

/// The check for a call with full-size packets that got no answer, where short ones did.
pub(super) fn large_packets_lost(target: &Target, step: Step) -> Check {
    let summary = match step {
        Step::MtuOut => "short calls are answered, but one with full-size packets is not",
        _ => "short replies arrive, but one with full-size packets does not",
    };
    step.failed(summary, mtu_mismatch(target))
}

/// How much a transport's failure tells. Few servers have every transport, so the absence of one
/// tells least, and a failure on a connection that was made tells most.
pub(super) fn significance(check: &Check) -> u8 {
    let Some(problem) = check.status.problem() else {
        return 0;
    };
    let is_certain = problem.alternatives.is_empty();
    match problem.cause {
        _ if check.step != Step::Connection => 8,
        Fault::WrongPort if is_certain => 7,
        Fault::MtuMismatch | Fault::Rejected | Fault::LockedMemory => 6,
        Fault::Nat => 5,
        // The server's RDMA device has answered, which no firewall would do.
        Fault::NoRdmaListener
            if check.transport != Some(Transport::Iwarp)
                && problem.alternatives == [Fault::WrongPort] =>
        {
            4
        }
        Fault::UdpFiltered | Fault::TcpFiltered | Fault::NoAnswer => 3,
        Fault::UdpPortTaken | Fault::WrongPort | Fault::Other => 2,
        _ => 1,
    }
}

pub(super) const ADAPTER_CURE: &str = "this host's RoCE adapter takes UDP port 4791 before software RoCE \
     can see it: use --transport verbs";
pub(super) const LOCKED_MEMORY_CURE: &str =
    "raise it with `ulimit -l`, or memlock in /etc/security/limits.conf";
pub(super) const NAT_CURE: &str = "RoCE cannot cross NAT, since its checksum covers addresses and ports: use iWARP or TCP, \
     or a path without NAT (for a container, the host's network)";
pub(super) const PORT_CURE: &str = "run as root, as mount does, or have the export marked `insecure` (flitfs serve: leave out --secure)";
