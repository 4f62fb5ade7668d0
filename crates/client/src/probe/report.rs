//! What a probe found.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use super::remedy::{MountNote, Remedy, SkipReason};
use crate::{Cause, Flavor, Transport, Version};

/// The checks of one probe. All text in it is safe to show on a terminal.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Every check, after the checks that it depends on.
    pub checks: Vec<Check>,
    /// The conclusion from the checks.
    pub verdict: Verdict,
}

/// Whether NFS over RDMA works.
#[derive(Clone, Debug)]
pub enum Verdict {
    /// NFS over RDMA works.
    Works(Working),
    /// NFS over RDMA does not work. This is the most informative of the checks that failed.
    Broken(Check),
}

/// How the export can be reached over RDMA.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Working {
    /// The transports that work, best first.
    pub transports: Vec<Transport>,
    /// The server's address, with its RDMA port.
    pub addr: SocketAddr,
    /// The highest version that reaches the export over all of `transports`.
    pub nfs_version: Version,
    /// The TCP port of its MOUNT service, unless the export was found over version 4.
    pub mount_port: Option<u16>,
    /// Whether a mount of `nfs_version` can lock files. Version 3 must reach the lock service,
    /// which it finds through the server's rpcbind.
    pub has_locks: bool,
    /// The export. Version 4 does not tell where one begins, so there it is the URL's directory.
    pub export: PathBuf,
    /// What Linux needs in order to mount it from this host, if there is anything.
    pub mount_note: Option<MountNote>,
    /// The flavor with which it was reached.
    pub flavor: Flavor,
    /// Whether RDMA has joined a session that was made with keys.
    pub has_keys: bool,
}

impl Working {
    /// Whether Linux could mount it over one of the transports. Only flitfs speaks our Omni-Path, and
    /// has keys.
    pub fn is_mountable(&self) -> bool {
        self.transports != [Transport::Opa] && !self.has_keys
    }
}

/// One step of a probe, and how it went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// The RDMA transport, if the step concerns only one.
    pub transport: Option<Transport>,
    /// What was checked.
    pub step: Step,
    /// How it went.
    pub status: Status,
    /// What was seen, or why the step was skipped.
    pub summary: String,
    /// The error whose text ends the summary, if there is one.
    pub error: Option<Arc<Cause>>,
    /// The figures and names in the summary, for programs.
    pub facts: Vec<(&'static str, Fact)>,
}

/// How a step went.
#[derive(Clone, Debug)]
pub enum Status {
    /// It was tried, and worked.
    Passed,
    /// It was not tried. The reason is given if other options would change that.
    Skipped(Option<SkipReason>),
    /// Something is amiss, but does not by itself keep NFS over RDMA from working.
    Warning(Problem),
    /// It was tried, and did not work.
    Failed(Problem),
}

/// A diagnosis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// The likeliest cause.
    pub cause: Fault,
    /// Other causes that would look just the same from here.
    pub alternatives: Vec<Fault>,
    /// What to do about `cause`.
    pub remedy: Remedy,
}

/// Something that a check found out.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Fact {
    /// A count, size or port.
    Number(usize),
    /// Yes or no.
    Flag(bool),
    /// Names, addresses or versions.
    Names(Vec<String>),
}

/// Declares an enum whose variants each have a name for programs and words for people.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($variant:ident $name:literal $words:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        #[non_exhaustive]
        pub enum $type {
            $(#[doc = $words] $variant,)*
        }

        impl $type {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name for programs, which never changes.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $words,)* })
            }
        }
    };
}

named! {
    /// What a check is about.
    Step {
        Devices "devices" "RDMA devices",
        LockedMemory "locked_memory" "locked memory",
        SocketBuffers "socket_buffers" "socket buffers",
        UdpPort "udp_port" "RoCE's UDP port",
        Tcp "tcp" "TCP",
        Security "security" "security",
        Versions "nfs_versions" "NFS versions",
        Mountd "mountd" "MOUNT service",
        Rpcbind "rpcbind" "rpcbind",
        Export "export" "export",
        Address "address" "our address",
        Path "path" "path",
        Connection "connection" "connection",
        PrivateData "private_data" "private data",
        Credits "credits" "credits",
        SameServer "same_server" "same server",
        MtuOut "mtu_to_server" "MTU to server",
        MtuBack "mtu_from_server" "MTU from server",
        Inline "inline" "inline sizes",
        PositionZero "position_zero_chunk" "position zero",
        ReplyChunk "reply_chunk" "Reply chunk",
        ReadChunk "read_chunk" "Read chunk",
        WriteChunk "write_chunk" "Write chunk",
        ScratchFile "scratch_file" "scratch file",
        Session "session" "NFSv4 session",
    }
}

named! {
    /// A cause of trouble.
    Fault {
        UnknownHost "unknown_host" "the host's name has no address",
        NoServer "no_server" "no NFS server answers on the TCP port",
        NoNfs3 "no_nfs3" "the server does not offer NFS version 3",
        NoMountService "no_mount_service" "the MOUNT service cannot be reached",
        NoSuchExport "no_such_export" "there is no such export",
        ClientNotAllowed "client_not_allowed" "the server does not allow this client",
        UnprivilegedPort "unprivileged_port" "the server wants a privileged source port",
        SecureExport "secure_export" "the export is `secure`, and the server does not trust RDMA",
        NeedsKerberos "needs_kerberos" "the export demands Kerberos",
        WrongSecurity "wrong_security" "the export demands another flavor, or TLS",
        Key "key" "one end does not accept the other's key",
        Tls "tls" "the TLS handshake fails",
        Kerberos "kerberos" "Kerberos fails",
        TlsOnly "tls_only" "the server is reached over TLS, which RDMA lacks",
        PermissionDenied "permission_denied" "this user may not reach the path",
        NoDevice "no_device" "this host has no usable RDMA device",
        LockedMemory "locked_memory" "the locked-memory limit is too low",
        SmallSocketBuffers "small_socket_buffers" "socket buffers are small",
        UdpPortTaken "udp_port_taken" "RoCE's UDP port is taken on this host",
        Iwpmd "iwpmd" "the iWARP port mapper (iwpmd) delays each connection",
        NoRdmaListener "no_rdma_listener" "the server has no RDMA listener",
        WrongPort "wrong_port" "the RDMA port is wrong",
        UdpFiltered "udp_filtered" "RoCE's UDP port is filtered",
        TcpFiltered "tcp_filtered" "iWARP's TCP port is filtered",
        Nat "nat" "there is NAT in the path",
        Rejected "rejected" "the server rejects the RDMA connection",
        OtherServer "other_server" "the RDMA port belongs to another server",
        MtuMismatch "mtu_mismatch" "the links on the path have different MTUs",
        NoAnswer "no_answer" "the server does not answer a call",
        BadTransfer "bad_transfer" "the server mishandles an RDMA transfer",
        FewCredits "few_credits" "the server grants few credits",
        CannotWrite "cannot_write" "the scratch file cannot be made or removed",
        Other "other" "an unexpected error occurred",
    }
}

impl Status {
    /// The diagnosis of a warning or a failure.
    pub fn problem(&self) -> Option<&Problem> {
        match self {
            Self::Passed | Self::Skipped(_) => None,
            Self::Warning(problem) | Self::Failed(problem) => Some(problem),
        }
    }
}

impl Step {
    pub(super) fn passed(self, summary: impl ToString) -> Check {
        self.ended(Status::Passed, summary)
    }

    pub(super) fn skipped(self, reason: impl ToString) -> Check {
        self.ended(Status::Skipped(None), reason)
    }

    pub(super) fn skipped_for(self, reason: SkipReason) -> Check {
        self.ended(Status::Skipped(Some(reason)), reason)
    }

    pub(super) fn warning(self, summary: impl ToString, problem: Problem) -> Check {
        self.ended(Status::Warning(problem), summary)
    }

    pub(super) fn failed(self, summary: impl ToString, problem: Problem) -> Check {
        self.ended(Status::Failed(problem), summary)
    }

    fn ended(self, status: Status, summary: impl ToString) -> Check {
        Check {
            transport: None,
            step: self,
            status,
            summary: summary.to_string(),
            error: None,
            facts: Vec::new(),
        }
    }
}

impl Check {
    pub(super) fn with(mut self, name: &'static str, fact: Fact) -> Self {
        self.facts.push((name, fact));
        self
    }

    /// Records the error whose text ends the summary.
    pub(super) fn with_error(mut self, error: Cause) -> Self {
        self.error = Some(Arc::new(error));
        self
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.status, Status::Failed(_))
    }

    pub(super) fn cause(&self) -> Option<Fault> {
        self.status.problem().map(|problem| problem.cause)
    }
}

impl Fault {
    pub(super) fn remedy(self, remedy: Remedy) -> Problem {
        Problem {
            cause: self,
            alternatives: Vec::new(),
            remedy,
        }
    }
}

impl Problem {
    /// Adds another cause that fits the same evidence.
    pub(super) fn or(mut self, other: Fault) -> Self {
        self.alternatives.push(other);

        self
    }
}

/// The checks made so far.
#[derive(Default)]
pub(super) struct Checklist(Vec<Check>);

/// A check has failed that the following ones depend on.
pub(super) struct Aborted;

impl Checklist {
    pub(super) fn push(&mut self, check: Check) {
        self.0.push(check);
    }

    pub(super) fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// The refusal of a flavor, if a check has met one.
    pub(super) fn wrong_security(&self) -> Option<Cause> {
        self.0
            .iter()
            .find_map(|check| match check.error.as_deref()? {
                Cause::WrongSecurity { used, accepted } => Some(Cause::WrongSecurity {
                    used: *used,
                    accepted: accepted.clone(),
                }),
                _ => None,
            })
    }

    /// Records later evidence for a step. It replaces a skip, and a failure replaces anything.
    pub(super) fn update(&mut self, check: Check) {
        match self.0.iter_mut().find(|known| known.step == check.step) {
            Some(known) if matches!(known.status, Status::Skipped(_)) || check.has_failed() => {
                known.status = check.status;
                known.summary = check.summary;
                known.error = check.error;
            }
            Some(_) => {}
            None => self.push(check),
        }
    }

    /// Records a check that the following ones depend on.
    pub(super) fn require(&mut self, check: Check) -> Result<(), Aborted> {
        if check.has_failed() {
            return Err(self.abort(check));
        }
        self.push(check);
        Ok(())
    }

    /// Records a failed check that the following ones depend on.
    pub(super) fn abort(&mut self, check: Check) -> Aborted {
        self.push(check);
        Aborted
    }

    /// One check for each of `steps`, in that order. `skip` makes those that were never reached.
    pub(super) fn complete(
        self,
        steps: &[Step],
        transport: Option<Transport>,
        skip: impl Fn(Step) -> Check,
    ) -> Vec<Check> {
        let find = |step: &Step| self.0.iter().find(|check| check.step == *step).cloned();
        let checks = steps
            .iter()
            .map(|step| find(step).unwrap_or_else(|| skip(*step)));
        checks.map(|check| Check { transport, ..check }).collect()
    }
}
