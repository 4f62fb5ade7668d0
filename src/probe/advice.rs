//! The probe's findings, worded in terms of this command's options.

use flitfs_client::probe::{Check, Fact, Fault, MountNote, Problem, Remedy, SkipReason, Status};

/// What a check saw, or why it was skipped.
pub(super) fn summary(check: &Check) -> String {
    if let Status::Skipped(Some(reason)) = check.status {
        let text = skip_reason(reason);
        return match check.facts[..] {
            [("path_mtu", Fact::Number(mtu))] => format!("{text} (the path MTU is {mtu})"),
            _ => text.to_owned(),
        };
    }
    match &check.error {
        // That advice is the cure.
        _ if check
            .status
            .problem()
            .is_some_and(|it| it.remedy == Remedy::FixSecurity) =>
        {
            check.summary.clone()
        }
        Some(cause) => crate::advice::append(&check.summary, cause),
        None => check.summary.clone(),
    }
}

/// What to do about each of the causes that a problem may have.
pub(super) fn cure(check: &Check, problem: &Problem) -> String {
    if problem.remedy == Remedy::FixSecurity
        && let Some(advice) = check.error.as_deref().and_then(crate::advice::advice)
    {
        return advice;
    }
    let mut text = remedy(problem.remedy);
    for &other in &problem.alternatives {
        text += &format!(". Or else {other}: {}", remedy_for_alternative(other));
    }
    if let Remedy::StartIwarpListener { .. } = problem.remedy {
        text += ". If the server runs iwpmd, its iWARP adapter listens on a port that only iwpmd \
                 names: stop that, or use --transport verbs";
    }
    text
}

pub(super) fn mount_note(note: MountNote) -> String {
    const ROCE: &str = "a RoCE adapter or Soft-RoCE (rxe)";
    const IWARP: &str = "an iWARP adapter or Soft-iWARP (siw)";
    let mend = |why| format!("first mend this ({why})");
    match note {
        MountNote::Loopback => {
            "first put in another address of the server (Linux refuses RDMA on loopback)".into()
        }
        MountNote::RoceToOwnHost => mend("Linux does no RoCE to its own host"),
        MountNote::RoceUdpPort => mend("Linux sends RoCE to UDP port 4791 alone"),
        MountNote::MtuMismatch => mend("Linux does not go down to a smaller MTU"),
        MountNote::RoceDevice => format!("the kernel needs {ROCE}"),
        MountNote::IwarpDevice => format!("the kernel needs {IWARP}"),
        MountNote::RoceOrIwarpDevice => format!("the kernel needs {ROCE}, or {IWARP}"),
    }
}

fn skip_reason(reason: SkipReason) -> &'static str {
    match reason {
        SkipReason::OtherTransport => "--transport names another",
        SkipReason::Version3 => "--nfs-version names version 3",
        SkipReason::MountPortGiven => "not needed with --mount-port",
        SkipReason::NoScratchFile => "--write would also check the bytes that the server gets",
        SkipReason::NeedsWrite => "it takes a WRITE, and so --write and a directory to write in",
        SkipReason::NoFileToRead => {
            "found no file with data to read; name one in the URL, or give --write"
        }
        SkipReason::NoLongReply => {
            "found nothing long to read; name a file in the URL, or give --write"
        }
        SkipReason::NoLongCall => "this server takes no full-size packet inline; give --write",
    }
}

fn remedy(remedy: Remedy) -> String {
    match remedy {
        Remedy::CheckHostName => "check the name, or give an address".into(),
        Remedy::CheckServerRuns => {
            "check that the server runs and listens on that address (flitfs serve: \
             --listen), and that no firewall is in the way; name any other port as \
             nfs://HOST:PORT/"
                .into()
        }
        Remedy::CheckNfsPort => "check that the URL's port is the NFS server's".into(),
        Remedy::EnableNfs3 => {
            "flitfs cannot use version 4.0: enable version 3 or 4.1 on the server (Linux: \
             vers3=y or vers4.1=y under [nfsd] in /etc/nfs.conf)"
                .into()
        }
        Remedy::CheckMountService => {
            "check that rpcbind and mountd run, and that TCP port 111 and mountd's are \
             open; or give --mount-port"
                .into()
        }
        Remedy::CorrectMountPort => "give the right --mount-port, or none".into(),
        Remedy::UseExportedPath => {
            "use a path in one of its exports, or export this one (Linux: /etc/exports, \
             then exportfs -ra)"
                .into()
        }
        Remedy::UseExistingPath => {
            "the export is there, but this path is not in it; `flitfs serve DIR` exports \
             DIR as /"
                .into()
        }
        Remedy::AllowClient { addr } => {
            let us = addr.map_or("this host".into(), |ip| ip.to_string());
            format!(
                "allow {us} on the server (Linux: /etc/exports, then exportfs -ra; flitfs \
                 serve: --allow), or behind NAT the address that it sees"
            )
        }
        Remedy::UsePrivilegedPort => {
            "run as root, as mount does, or have the export marked `insecure` (flitfs \
             serve: leave out --secure)"
                .into()
        }
        Remedy::TrustRdma => {
            "use TCP, or have the export marked `insecure` (flitfs serve: leave out \
             --secure), or start flitfs serve with --trust-rdma"
                .into()
        }
        Remedy::FixSecurity => "see the error, and the server's log".into(),
        Remedy::CheckOwnerAndMode => {
            "check the owner and mode on the server, or give --uid and --gid".into()
        }
        Remedy::FixDeviceOrUseSoftware => "until then, flitfs does RDMA in software".into(),
        Remedy::BringPortUp => "bring a port up; InfiniBand also needs a subnet manager".into(),
        Remedy::UseRdmaAddress => {
            "use the address of the server's RDMA interface, or a software transport".into()
        }
        Remedy::RaiseLockedMemory => {
            "raise it with `ulimit -l`, or memlock in /etc/security/limits.conf".into()
        }
        Remedy::RaiseSocketBuffers { bytes } => format!(
            "for full speed: sudo sysctl net.core.rmem_max={bytes} \
             net.core.wmem_max={bytes}"
        ),
        Remedy::UseAdapter => {
            "this host's RoCE adapter takes UDP port 4791 before software RoCE can see \
             it: use --transport verbs"
                .into()
        }
        Remedy::FreeUdpPort => {
            "software RoCE needs it for any server but flitfs. If the kernel's rxe \
             driver has it, use --transport verbs; otherwise stop what `ss -ulpn` shows \
             there"
                .into()
        }
        Remedy::FreeReplyPort => {
            "stop what holds it, or use --transport verbs if that is the kernel".into()
        }
        Remedy::StopIwpmd => {
            "this host's iwpmd gets no answer from the server's, and `auto` takes TCP \
             rather than wait: stop iwpmd here, or run it on the server and let UDP port \
             3935 through"
                .into()
        }
        Remedy::StartListener { port } | Remedy::StartIwarpListener { port } => format!(
            "start one (Linux: `echo rdma {port} >/proc/fs/nfsd/portlist`, on a host \
             with an RDMA device; flitfs serve: see its first lines)"
        ),
        Remedy::ServeOmniPath => {
            "start flitfs serve with --transport opa, and give both ends the same \
             --opa-port"
                .into()
        }
        Remedy::CorrectRdmaPort => "give the server's own with --rdma-port".into(),
        Remedy::UseRdmaPort { port } => format!("use --rdma-port {port}, and port={port} to mount"),
        Remedy::CorrectUdpPort => "give the --udp-port that the server was given, or none".into(),
        Remedy::UseThisServersPorts => {
            "give this server's --rdma-port and --udp-port, as this host reaches them".into()
        }
        Remedy::OpenFirewall { protocol, port } => format!(
            "let {protocol} port {port} through every firewall, in both directions \
             (whether a listener is behind them cannot be seen)"
        ),
        Remedy::CheckFabric => {
            "check that the server's address is that of an RDMA port on the same fabric, \
             with rping for example"
                .into()
        }
        Remedy::AvoidNat => {
            "RoCE cannot cross NAT, since its checksum covers addresses and ports: use \
             iWARP or TCP, or a path without NAT (for a container, the host's network)"
                .into()
        }
        Remedy::EqualizeMtu { local_mtu } => {
            let ours = local_mtu.map_or(String::new(), |mtu| format!(" (this host's is {mtu})"));
            format!(
                "give both hosts and every switch between them the same MTU{ours}, or lower this \
                 host's to the smallest"
            )
        }
        Remedy::RaiseCredits => "for speed, raise the server's limit (Linux: sysctl \
             sunrpc.svc_rdma.max_requests)"
            .into(),
        Remedy::UseTcpForLongCalls => {
            "only a few calls need that, such as one that sets a large ACL: use TCP for \
             those"
                .into()
        }
        Remedy::UseTcpOrPad => {
            "use TCP with this server, see its log, and try --xdr-padding always".into()
        }
        Remedy::AllowAnyVersion => "leave out --nfs-version".into(),
        Remedy::NameRdmaTransport => "name an RDMA transport, or none".into(),
        Remedy::RemoveScratchFile => "remove it".into(),
        Remedy::UseWritableDirectory => "name a directory in which this user may write".into(),
        Remedy::WaitLonger => {
            "see the server's log; if it is merely slow, give a longer --timeout".into()
        }
        Remedy::TraceClient => "run again with -vv, and see the server's log".into(),
        Remedy::SeeServerLog => "see the server's log".into(),
    }
}

fn remedy_for_alternative(fault: Fault) -> &'static str {
    match fault {
        Fault::WrongPort => {
            "give the server's own with --rdma-port (Linux lists it in /proc/fs/nfsd/portlist)"
        }
        Fault::UdpFiltered => "let it through every firewall, in both directions",
        Fault::NoRdmaListener => {
            "check that the server has an RDMA device of this kind, and listens on it"
        }
        Fault::Nat => "RoCE cannot cross it, so use iWARP or TCP",
        Fault::ClientNotAllowed => {
            "allow this host on the server (Linux: /etc/exports; flitfs serve: --allow)"
        }
        Fault::UnprivilegedPort => "probing as root tells the two apart",
        Fault::MtuMismatch => "give them all the same",
        _ => "see the server's log",
    }
}
