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

use super::host;
use super::remedy::Remedy;
use super::report::{Check, Fault, Problem, Step};
use super::target::{Target, Translation};
use crate::{Cause, Flavor, Transport};

/// The check for a call that failed.
pub(super) fn call(step: Step, cause: Cause) -> Check {
    use rpc::Error::{ChunkMismatch, Dropped, Malformed, RpcOverRdma, TimedOut};
    if let Some(fault) = security_fault(&cause) {
        return step
            .failed(&cause, fault.remedy(Remedy::FixSecurity))
            .with_error(cause);
    }
    let (summary, problem) = match &cause {
        Cause::NeedsPrivilegedPort => (
            "the server refuses our source port".into(),
            Fault::UnprivilegedPort.remedy(Remedy::UsePrivilegedPort),
        ),
        Cause::SecureExport => (
            "the server refuses the export over RDMA, which has no privileged ports".into(),
            Fault::SecureExport.remedy(Remedy::TrustRdma),
        ),
        Cause::Denied(uid) | Cause::CreationRefused(uid) | Cause::NotPermitted(uid) => (
            format!("permission denied to uid {uid}"),
            Fault::PermissionDenied.remedy(Remedy::CheckOwnerAndMode),
        ),
        Cause::NoMountService => (
            "that port does not serve MOUNT version 3".into(),
            Fault::NoMountService.remedy(Remedy::CorrectMountPort),
        ),
        Cause::OtherServer => (
            "it does not answer for the export as the TCP port does".into(),
            Fault::OtherServer.remedy(Remedy::UseThisServersPorts),
        ),
        Cause::Rpc(TimedOut { .. }) => (
            cause.to_string(),
            Fault::NoAnswer.remedy(Remedy::WaitLonger),
        ),
        Cause::Rpc(ChunkMismatch | RpcOverRdma(_) | Dropped(_) | Malformed(_))
        | Cause::Protocol(_) => (cause.to_string(), bad_transfer()),
        _ => {
            let problem = Fault::Other.remedy(Remedy::SeeServerLog);
            return step.failed(&cause, problem).with_error(cause);
        }
    };
    step.failed(summary, problem)
}

/// The fault, if `cause` has to do with keys, certificates or Kerberos.
pub(super) fn security_fault(cause: &Cause) -> Option<Fault> {
    use rpc::Error::{
        Altered, HandshakeAborted, Kerberos, KerberosDeclined, TicketRejected, Tls, TlsDeclined,
    };
    use rpc::gss::ErrorKind::{NoCredentials, NoLibrary};
    Some(match cause {
        Cause::WrongSecurity {
            used: Flavor::Sys,
            accepted,
        } if !accepted.is_empty() && !accepted.contains(&Flavor::Sys) => Fault::NeedsKerberos,
        Cause::Rpc(Kerberos(error)) if matches!(error.kind(), NoCredentials | NoLibrary) => {
            Fault::NeedsKerberos
        }
        Cause::WrongSecurity { .. } => Fault::WrongSecurity,
        Cause::NeedsKey
        | Cause::KeyRefused(_)
        | Cause::UnknownServerKey(_)
        | Cause::ServerKeyChanged { .. } => Fault::Key,
        Cause::KeyFile(_) | Cause::Rpc(Tls(_) | TlsDeclined | HandshakeAborted) => Fault::Tls,
        Cause::Rpc(Kerberos(_) | TicketRejected(_) | KerberosDeclined | Altered) => Fault::Kerberos,
        Cause::RdmaLacksTls { .. } | Cause::NoClearRdma(_) => Fault::TlsOnly,
        _ => return None,
    })
}

pub(super) fn bad_transfer() -> Problem {
    Fault::BadTransfer.remedy(Remedy::UseTcpOrPad)
}

/// The check for an RDMA connection that could not be made.
pub(super) fn connection(target: &Target, transport: Transport, cause: Cause) -> Check {
    let step = Step::Connection;
    let Cause::NoRdma(_, rpc::Error::Rdma(error)) = &cause else {
        return call(step, cause);
    };
    let port = target.probe.options.rdma_port;
    let udp_port = target.probe.options.udp_port;
    let no_listener = || Fault::NoRdmaListener.remedy(Remedy::StartListener { port });
    let is_translated = transport == Transport::Roce && target.source == Translation::Certain;
    let problem = match error {
        rdma::Error::NoVerbs(_) | rdma::Error::NoDeviceFor { .. } => {
            match target.probe.options.transport {
                Some(_) => Fault::NoDevice.remedy(Remedy::UseRdmaAddress),
                None => return step.skipped(error),
            }
        }
        rdma::Error::LockedMemory { .. } => Fault::LockedMemory.remedy(Remedy::RaiseLockedMemory),
        rdma::Error::Rewritten => Fault::Nat.remedy(Remedy::AvoidNat),
        rdma::Error::Rejected(RejectReason::NO_LISTENER) => no_listener().or(Fault::WrongPort),
        rdma::Error::TcpRefused { .. } => Fault::NoRdmaListener
            .remedy(Remedy::StartIwarpListener { port })
            .or(Fault::WrongPort),
        rdma::Error::NotIwarp { .. } => Fault::WrongPort
            .remedy(Remedy::CorrectRdmaPort)
            .or(Fault::NoRdmaListener),
        rdma::Error::Rejected(RejectReason::BAD_MTU) | rdma::Error::PathMtuTooSmall => {
            mtu_mismatch(target)
        }
        rdma::Error::Rejected(RejectReason::REFUSED) => Fault::Rejected
            .remedy(Remedy::SeeServerLog)
            .or(Fault::ClientNotAllowed),
        rdma::Error::Rejected(_) => Fault::Rejected.remedy(Remedy::SeeServerLog),
        rdma::Error::Refused { .. } | rdma::Error::ReplyPortTaken { .. } if is_translated => {
            Fault::Nat.remedy(Remedy::AvoidNat)
        }
        rdma::Error::Refused { .. } if udp_port != rdma::Config::default().udp_port => {
            Fault::WrongPort
                .remedy(Remedy::CorrectUdpPort)
                .or(Fault::NoRdmaListener)
        }
        rdma::Error::Refused { .. } => no_listener().or(Fault::UdpFiltered),
        rdma::Error::OpaRefused { .. } => Fault::NoRdmaListener
            .remedy(Remedy::ServeOmniPath)
            .or(Fault::WrongPort),
        rdma::Error::ReplyPortTaken { .. } => Fault::UdpPortTaken.remedy(Remedy::FreeReplyPort),
        rdma::Error::ConnectTimeout { .. } => blocked(target, transport),
        // A firewall has answered "administratively prohibited", or this host's firewall has
        // refused the packet.
        rdma::Error::Io(error)
            if matches!(
                error.kind(),
                ErrorKind::HostUnreachable | ErrorKind::PermissionDenied
            ) =>
        {
            blocked(target, transport)
        }
        _ => Fault::Other.remedy(Remedy::TraceClient),
    };
    step.failed(error, problem)
}

/// Diagnoses a transport whose packets get no answer although TCP does.
fn blocked(target: &Target, transport: Transport) -> Problem {
    let options = &target.probe.options;
    let filter = |protocol, port| Remedy::OpenFirewall { protocol, port };
    if transport == Transport::Opa {
        return Fault::UdpFiltered.remedy(filter("UDP", options.opa.udp_port));
    }
    if transport == Transport::Roce && target.roce_adapter().is_some() {
        return Fault::UdpPortTaken.remedy(Remedy::UseAdapter);
    }
    let filtered = match host::fabric(transport) {
        Some(Fabric::Iwarp) => {
            return Fault::TcpFiltered
                .remedy(filter("TCP", options.rdma_port))
                .or(Fault::WrongPort);
        }
        Some(Fabric::Roce) => Fault::UdpFiltered.remedy(filter("UDP", options.udp_port)),
        _ => return Fault::NoAnswer.remedy(Remedy::CheckFabric),
    };
    // A device does not hear the ICMP error of a server that has no RoCE.
    let filtered = match transport {
        Transport::Verbs => filtered.or(Fault::NoRdmaListener),
        _ => filtered,
    };
    match (target.source, target.destination) {
        _ if target.is_local() => filtered,
        (Translation::Certain, _) => Fault::Nat.remedy(Remedy::AvoidNat),
        (Translation::Likely, _) | (_, Translation::Likely) => {
            Fault::Nat.remedy(Remedy::AvoidNat).or(Fault::UdpFiltered)
        }
        (Translation::None, Translation::None) => filtered,
        _ => filtered.or(Fault::Nat),
    }
}

pub(super) fn mtu_mismatch(target: &Target) -> Problem {
    let local_mtu = target.route.map(|route| route.mtu);
    Fault::MtuMismatch.remedy(Remedy::EqualizeMtu { local_mtu })
}

/// The check for a call with full-size packets that got no answer, where short ones did.
pub(super) fn large_packets_lost(target: &Target, step: Step) -> Check {
    let summary = match step {
        Step::MtuOut => "short calls are answered, but one with full-size packets is not",
        _ => "short replies arrive, but one with full-size packets does not",
    };
    step.failed(summary, mtu_mismatch(target))
}

/// Ranks a transport's failure by how informative it is. Few servers have every transport, so a
/// missing one ranks lowest, and a failure on an established connection ranks highest.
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
