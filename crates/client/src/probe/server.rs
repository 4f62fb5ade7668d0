//! The checks over TCP: the server's versions, its exports, and the address that it sees for this
//! host.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt::Display;
use std::io::ErrorKind;
use std::net::IpAddr;

use super::host::Route;
use super::remedy::{Remedy, SkipReason};
use super::report::{Aborted, Check, Checklist, Fact, Fault, Step};
use super::target::{Location, Target, Translation};
use super::{Probe, diagnose, tree};
use crate::diagnostics::{
    self, Connection, Dialer, Export, ListedExport, Mountd, Security, within,
};
use crate::mount::Node;
use crate::{Cause, Version, escape};

pub(super) const STEPS: &[Step] = &[
    Step::Tcp,
    Step::Security,
    Step::Versions,
    Step::Mountd,
    Step::Rpcbind,
    Step::Export,
    Step::Address,
    Step::Path,
];

impl Target {
    pub(super) async fn examine(probe: &Probe, checklist: &mut Checklist) -> Option<Self> {
        let reached = Dialer::reach(&probe.url, &probe.options, probe.step_timeout).await;
        let (mut dialer, mut tcp) = reached.map_err(|cause| unreached(cause, checklist)).ok()?;
        let addr = dialer.addr;
        let names = Fact::Names(vec![addr.to_string()]);
        checklist.push(
            Step::Tcp
                .passed(format_args!("connected to {addr}"))
                .with("addresses", names),
        );
        loop {
            let mut checks = Checklist::default();
            let target = Self::examine_over(probe, dialer.clone(), tcp, &mut checks).await;
            let stronger = match checks.wrong_security() {
                Some(cause) => dialer.strengthen(cause).await.ok(),
                None => None,
            };
            let Some(stronger) = stronger else {
                checklist.append(checks);
                return target;
            };
            tcp = stronger;
        }
    }

    /// The steps from [`Step::Security`] on, which start again if the export demands Kerberos.
    async fn examine_over(
        probe: &Probe,
        mut dialer: Dialer,
        tcp: Connection,
        checklist: &mut Checklist,
    ) -> Option<Self> {
        let addr = dialer.addr;
        let secured = within(probe.disk_timeout(), secure(&mut dialer, tcp.clone())).await;
        let tcp = match secured {
            Ok(tcp) => {
                checklist.push(describe_security(&dialer.security));
                tcp
            }
            Err(cause) if diagnose::security_fault(&cause).is_some() => {
                checklist.push(diagnose::call(Step::Security, cause));
                return None;
            }
            Err(_) => {
                checklist.push(Step::Security.skipped("the server does not answer"));
                tcp
            }
        };
        let mut target = Self {
            probe: probe.clone(),
            dialer,
            tcp,
            route: Route::to(addr).ok(),
            location: None,
            mount: None,
            source: Translation::Unknown,
            destination: Translation::Unknown,
        };
        // RDMA is worth trying even without an export.
        let (Ok(()) | Err(Aborted)) = target.check_export(checklist).await;
        Some(target)
    }

    /// Prefers version 3, because MOUNT tells more about a refusal and about NAT than version 4.
    async fn check_export(&mut self, checklist: &mut Checklist) -> Result<(), Aborted> {
        let offered = self.versions(checklist).await?;
        let options = &self.probe.options;
        // Only a session can be joined by RDMA in clear text.
        let has_keys = self.dialer.security.has_keys();
        if offered.has_v4 && (!offered.has_v3 || options.nfs_version.is_some() || has_keys) {
            checklist.push(Step::Mountd.skipped(tree::NEEDLESS));
            return self.find_in_tree(checklist).await;
        }
        let found = Mountd::find(&self.dialer, &self.tcp);
        let mountd = match within(self.probe.disk_timeout(), found).await {
            Ok(mountd) => mountd,
            Err(_) if offered.has_v4 && options.mount_port.is_none() => {
                checklist.push(Step::Mountd.skipped("it cannot be reached, so version 4 is used"));
                return self.find_in_tree(checklist).await;
            }
            Err(cause) => return Err(checklist.abort(no_mountd(cause))),
        };
        self.found_mountd(mountd.port, checklist).await;
        let export = self.mount(&mountd, checklist).await?;
        if offered.has_v3 {
            let found = async {
                let mount = within(self.probe.disk_timeout(), self.tcp.mount_v3(&export)).await?;
                Ok((self.resolve(&mount, self.probe.url.path()).await?, mount))
            };
            let found = found.await;
            let (node, mount) =
                found.map_err(|cause| checklist.abort(self.bad_path(Step::Path, cause)))?;
            checklist.push(self.found_path(&node));
            self.mount = Some(mount);
        } else {
            checklist.push(
                Step::Path.skipped("the TCP port serves no NFS, so it is looked up over RDMA"),
            );
        }
        let mount_port = mountd.port;
        self.location = Some(Location::Export { export, mount_port });
        Ok(())
    }

    async fn versions(&self, checklist: &mut Checklist) -> Result<Offered, Aborted> {
        let step = Step::Versions;
        let versions = within(self.probe.disk_timeout(), versions(&self.tcp)).await;
        let versions = versions.map_err(|cause| {
            let problem = Fault::NoServer.remedy(Remedy::CheckNfsPort);
            checklist.abort(
                step.failed(
                    format_args!("the port does not answer as NFS does: {cause}"),
                    problem,
                )
                .with_error(cause),
            )
        })?;
        let list = versions.join(", ");
        let names = versions.iter().map(|&name| name.into());
        let named = self.probe.options.nfs_version;
        let has = |version: Version| versions.contains(&version.name());
        let is_usable = |version| has(version) && named.is_none_or(|named| named == version);
        let offered = Offered {
            has_v3: has(Version::V3),
            has_v4: is_usable(Version::V4_1) || is_usable(Version::V4_2),
        };
        let check = if offered.has_v3 || offered.has_v4 {
            step.passed(list)
        } else if versions.is_empty() {
            step.skipped("the TCP port serves no NFS; it may be on RDMA alone")
        } else {
            let has_sessions = has(Version::V4_1) || has(Version::V4_2);
            let problem = match named {
                Some(Version::V3) if has_sessions => Fault::NoNfs3.remedy(Remedy::AllowAnyVersion),
                _ if has_sessions => Fault::Other.remedy(Remedy::AllowAnyVersion),
                _ => Fault::NoNfs3.remedy(Remedy::EnableNfs3),
            };
            step.failed(format_args!("only {list}"), problem)
        };
        checklist.require(check.with("versions", Fact::Names(names.collect())))?;
        Ok(offered)
    }

    async fn found_mountd(&mut self, port: u16, checklist: &mut Checklist) {
        let check = Step::Mountd.passed(format_args!("on TCP port {port}"));
        checklist.push(check.with("port", Fact::Number(port.into())));
        // rpcbind is not asked unless it was needed: it may describe another server on the same
        // host.
        checklist.push(match self.probe.options.mount_port {
            Some(_) => Step::Rpcbind.skipped_for(SkipReason::MountPortGiven),
            None if port == self.dialer.addr.port() => {
                Step::Rpcbind.skipped("not needed, since MOUNT is on the NFS port")
            }
            None => self.rpcbind().await,
        });
    }

    async fn rpcbind(&mut self) -> Check {
        let own = within(
            self.probe.step_timeout,
            diagnostics::own_address(&self.dialer),
        )
        .await;
        let Ok(Some(own)) = own else {
            return Step::Rpcbind.passed("it names the MOUNT port");
        };
        // A server with several interfaces may name another of them.
        self.destination = if own == self.dialer.addr.ip() {
            Translation::None
        } else {
            Translation::Likely
        };
        let check = Step::Rpcbind.passed(format_args!(
            "it names the MOUNT port, and the server as {own}"
        ));
        check.with("addresses", Fact::Names(vec![own.to_string()]))
    }

    async fn mount(
        &mut self,
        mountd: &Mountd,
        checklist: &mut Checklist,
    ) -> Result<Export, Aborted> {
        let disk_timeout = self.probe.disk_timeout();
        let mut listed = Vec::new();
        let mounted = within(disk_timeout, async {
            listed = mountd.exports().await?;
            let before = mountd.mounts().await;
            let export = mountd.mount(&listed, self.probe.url.path()).await?;
            Ok((before, export))
        });
        let mounted = mounted.await;
        let paths = listed.iter().map(|export| escape(&export.path).to_string());
        let exports = Fact::Names(paths.collect());
        let (before, export) = mounted.map_err(|cause| {
            let check = self.refusal(cause, &listed, mountd.has_privileged_port());
            checklist.abort(check.with("exports", exports.clone()))
        })?;
        let check = Step::Export.passed(format_args!("mounted {}", escape(&export.path)));
        checklist.push(check.with("exports", exports));

        let after = within(disk_timeout, async { Ok(mountd.mounts().await) })
            .await
            .unwrap_or_default();
        checklist.push(self.address(&before.hosts(&export), &after.hosts(&export)));
        if let Err(cause) = within(disk_timeout, mountd.restore(&export, &before)).await {
            tracing::debug!("the server may still list our mount: {cause}");
        }
        Ok(export)
    }

    /// Looks for NAT by comparing the server's lists of the hosts that mount the export, from
    /// before and after the probe mounted it.
    fn address(&mut self, before: &BTreeSet<&OsStr>, after: &BTreeSet<&OsStr>) -> Check {
        let step = Step::Address;
        let Some(ours) = self.route.map(|route| route.source.ip()) else {
            return step.skipped("this host has no route to the server");
        };
        let (translation, seen) = translation(ours, before, after);
        self.source = translation;
        let names: Vec<_> = seen
            .iter()
            .take(NAMES_SHOWN_MAX)
            .map(IpAddr::to_string)
            .collect();
        let seen = names.join(" or ");
        let problem = Fault::Nat.remedy(Remedy::AvoidNat);
        let check = match translation {
            Translation::None => {
                step.passed(format_args!("the server sees us as {ours}, which we are"))
            }
            Translation::Unknown => step.skipped("the server's list of mounts does not tell"),
            Translation::Likely => step.warning(
                format_args!("we are {ours}, but the server lists only {seen}"),
                problem,
            ),
            Translation::Certain => step.warning(
                format_args!("we are {ours}, but the server sees us as {seen}"),
                problem,
            ),
        };
        check.with("addresses", Fact::Names(names))
    }

    fn refusal(&self, cause: Cause, listed: &[ListedExport], privileged: bool) -> Check {
        let step = Step::Export;
        let (summary, clients) = match &cause {
            Cause::NotExported(paths) => {
                let path = escape(self.probe.url.path());
                let exports = diagnostics::list_exports(paths);
                return step.failed(
                    format_args!("{path} is not exported; the server {exports}"),
                    Fault::NoSuchExport.remedy(Remedy::UseExportedPath),
                );
            }
            Cause::ExportRefused { export, .. } => {
                let clients = listed
                    .iter()
                    .find(|listed| listed.path == *export)
                    .map(|listed| &listed.clients[..]);
                (format!("the server refuses {}", escape(export)), clients)
            }
            Cause::NotAdmitted { .. } => {
                ("the server refuses even to list its exports".into(), None)
            }
            _ => return diagnose::call(step, cause),
        };
        let ours = self.route.map(|route| route.source.ip());
        let names = clients.iter().copied().flatten().take(NAMES_SHOWN_MAX);
        let names: Vec<_> = names.map(|name| escape(name).to_string()).collect();
        let summary = if names.is_empty() {
            summary
        } else {
            format!("{summary}, which it exports to {}", names.join(", "))
        };

        let not_allowed = Fault::ClientNotAllowed.remedy(Remedy::AllowClient { addr: ours });
        let problem = match clients.and_then(|clients| admits(clients, ours?)) {
            _ if privileged => not_allowed,
            Some(false) => not_allowed,
            Some(true) => Fault::UnprivilegedPort.remedy(Remedy::UsePrivilegedPort),
            None => not_allowed.or(Fault::UnprivilegedPort),
        };
        step.failed(summary, problem)
    }

    /// The check for the URL's path, which leads to `node`.
    pub(super) fn found_path(&self, node: &Node) -> Check {
        let path = escape(self.probe.url.path());
        Step::Path.passed(format_args!("{path} is a {}", node.metadata.file_type))
    }

    /// The check for a path that could not be looked up.
    pub(super) fn bad_path(&self, step: Step, cause: Cause) -> Check {
        let summary = format!("{}: {cause}", escape(self.probe.url.path()));
        if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
            return step.failed(summary, Fault::NoSuchExport.remedy(Remedy::UseExistingPath));
        }
        diagnose::call(step, cause)
    }
}

/// Which versions the probe can use on the TCP port.
struct Offered {
    has_v3: bool,
    /// Version 4.1 or 4.2, and the one that was named if any was.
    has_v4: bool,
}

/// The versions of NFS that a port serves.
async fn versions(connection: &Connection) -> Result<Vec<&'static str>, Cause> {
    let mut versions = Vec::new();
    if connection.serves(flitfs_nfs::v3::VERSION).await? {
        versions.push(Version::V3.name());
    }
    for (minor, name) in (0..).zip(["4.0", Version::V4_1.name(), Version::V4_2.name()]) {
        if connection.serves_minor_version(minor).await? {
            versions.push(name);
        }
    }
    Ok(versions)
}

/// Makes a first call, which shows whether the server wants a key, and whether it accepts ours or our
/// ticket. Returns the connection to go on with.
async fn secure(dialer: &mut Dialer, mut tcp: Connection) -> Result<Connection, Cause> {
    loop {
        match tcp.serves(flitfs_nfs::v4::VERSION).await {
            Ok(_) => return Ok(tcp),
            Err(cause) => tcp = dialer.strengthen(tcp.first_call_cause(cause)).await?,
        }
    }
}

fn describe_security(security: &Security) -> Check {
    let flavor = security.flavor();
    let (name, summary) = match security.server_key() {
        Some(key) => ("key", format!("TLS with keys; the server's is {key}")),
        None if security.has_tls() => ("tls", format!("TLS with a certificate, and sec={flavor}")),
        None => ("none", format!("no TLS, and sec={flavor}")),
    };
    Step::Security
        .passed(summary)
        .with("xprtsec", Fact::Names(vec![name.into()]))
        .with("sec", Fact::Names(vec![flavor.to_string()]))
}

fn unreached(cause: Cause, checklist: &mut Checklist) {
    let check = match cause {
        Cause::UnknownHost(error) => {
            Step::Tcp.failed(error, Fault::UnknownHost.remedy(Remedy::CheckHostName))
        }
        Cause::Unreachable(addr, error) => Step::Tcp.failed(
            format_args!("cannot connect to {addr}: {error}"),
            Fault::NoServer.remedy(Remedy::CheckServerRuns),
        ),
        Cause::KeyFile(_) => diagnose::call(Step::Security, cause),
        _ if diagnose::security_fault(&cause).is_some() => {
            checklist.push(Step::Tcp.passed("connected"));
            diagnose::call(Step::Security, cause)
        }
        cause => diagnose::call(Step::Tcp, cause),
    };
    checklist.push(check);
}

fn no_mountd(cause: Cause) -> Check {
    let problem = Fault::NoMountService.remedy(Remedy::CheckMountService);
    let failed = |summary: &dyn Display| Step::Mountd.failed(summary, problem);
    match cause {
        Cause::NoMountService => failed(&"not on the NFS port, and rpcbind does not name it"),
        Cause::Unreachable(..) => failed(&cause),
        _ => failed(&cause).with_error(cause),
    }
}

/// Whether the server knows us by another address than `ours`, and the addresses that may be us.
fn translation(
    ours: IpAddr,
    before: &BTreeSet<&OsStr>,
    after: &BTreeSet<&OsStr>,
) -> (Translation, Vec<IpAddr>) {
    let parse = |host: &&OsStr| Some(host.to_str()?.parse::<IpAddr>().ok()?.to_canonical());
    let new: Vec<_> = after.difference(before).map(parse).collect();
    let is_new = !new.is_empty();
    // If no host is new, one of the old ones is us, unless the server has stopped keeping its list.
    let hosts = if is_new {
        new
    } else {
        after.iter().map(parse).collect()
    };
    if hosts.contains(&Some(ours)) {
        // An old entry with our address may date from another route, or be a host of another
        // private network.
        return if is_new || hosts.len() == 1 {
            (Translation::None, vec![ours])
        } else {
            (Translation::Unknown, Vec::new())
        };
    }
    // A host that is listed by name may be us.
    match hosts.into_iter().collect::<Option<Vec<_>>>() {
        Some(hosts) if is_new => (Translation::Certain, hosts),
        Some(hosts) if !hosts.is_empty() => (Translation::Likely, hosts),
        _ => (Translation::Unknown, Vec::new()),
    }
}

/// Whether an export's list of clients covers `ip`, if that can be told without names or netgroups.
fn admits(clients: &[impl AsRef<OsStr>], ip: IpAddr) -> Option<bool> {
    let covers = |client: &OsStr| match client.to_str()? {
        "*" | "(everyone)" => Some(true),
        text => match text.parse::<IpAddr>() {
            Ok(host) => Some(host == ip),
            Err(_) => Some(text.parse::<ipnet::IpNet>().ok()?.contains(&ip)),
        },
    };
    let answers: Vec<_> = clients
        .iter()
        .map(|client| covers(client.as_ref()))
        .collect();
    if answers.is_empty() || answers.contains(&Some(true)) {
        return Some(true);
    }
    (!answers.contains(&None)).then_some(false)
}

const NAMES_SHOWN_MAX: usize = 8;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nat_is_certain_only_if_our_own_mount_appears_under_another_address() {
        let hosts = |list: &'static str| list.split_whitespace().map(OsStr::new).collect();
        for (before, after, expected) in [
            ("", "10.0.0.1", Translation::None),
            ("", "10.0.0.2 ::ffff:10.0.0.1", Translation::None),
            ("10.0.0.2", "10.0.0.2 10.0.0.3", Translation::Certain),
            ("10.0.0.1", "10.0.0.1 10.0.0.3", Translation::Certain),
            ("10.0.0.1", "10.0.0.1", Translation::None),
            (
                "10.0.0.1 10.0.0.3",
                "10.0.0.1 10.0.0.3",
                Translation::Unknown,
            ),
            ("10.0.0.2", "10.0.0.2", Translation::Likely),
            ("10.0.0.2", "10.0.0.2 client.example", Translation::Unknown),
            ("", "", Translation::Unknown),
        ] {
            let (found, _) = translation([10, 0, 0, 1].into(), &hosts(before), &hosts(after));
            assert_eq!(found, expected, "{before} then {after}");
        }
    }

    #[test]
    fn a_list_of_clients_decides_only_if_it_is_all_addresses_or_covers_us() {
        let admits = |list: &[&str]| admits(list, [10, 0, 0, 1].into());
        assert_eq!(admits(&[]), Some(true));
        assert_eq!(admits(&["@group", "10.0.0.0/8"]), Some(true));
        assert_eq!(admits(&["10.0.0.2", "fd00::/8"]), Some(false));
        assert_eq!(admits(&["10.0.0.2", "*.example"]), None);
    }
}
