//! The server as TCP shows it: its versions, its exports, and the address at which it sees us.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::net::IpAddr;

use super::local::Route;
use super::report::{Aborted, Check, Checklist, Fact, Fault, Step};
use super::{Probe, diagnose};
use crate::diagnostics::{self, Connection, Dialer, Export, ListedExport, Mountd, within};
use crate::mount::{Follow, Mount, Node};
use crate::{Cause, Version, escape};

pub(super) const STEPS: &[Step] = &[
    Step::Tcp,
    Step::Versions,
    Step::Mountd,
    Step::Rpcbind,
    Step::Export,
    Step::Address,
    Step::Path,
];

/// A server that takes TCP connections, and all that is known of it.
pub(super) struct Target {
    pub(super) probe: Probe,
    pub(super) dialer: Dialer,
    pub(super) tcp: Connection,
    /// As it was before any RDMA packet could teach the kernel a smaller MTU.
    pub(super) route: Option<Route>,
    pub(super) mount_port: Option<u16>,
    pub(super) export: Option<Export>,
    /// The export over TCP, unless it is served over RDMA alone.
    pub(super) mount: Option<Mount>,
    /// Whether the server sees us at our own address.
    pub(super) source: Translation,
    /// Whether the server knows itself by the address that we call.
    pub(super) destination: Translation,
}

/// Whether an address is the same at both ends of the path.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Translation {
    None,
    Unknown,
    Likely,
    Certain,
}

impl Target {
    pub(super) async fn examine(probe: &Probe, checklist: &mut Checklist) -> Option<Self> {
        let reached = Dialer::reach(&probe.url, &probe.options, probe.step_timeout).await;
        let (dialer, tcp) = reached
            .map_err(|cause| checklist.push(unreached(&cause)))
            .ok()?;
        let addr = dialer.addr;
        let names = Fact::Names(vec![addr.to_string()]);
        checklist.push(
            Step::Tcp
                .passed(format_args!("connected to {addr}"))
                .with("addresses", names),
        );
        let mut target = Self {
            probe: probe.clone(),
            dialer,
            tcp,
            route: Route::to(addr).ok(),
            mount_port: None,
            export: None,
            mount: None,
            source: Translation::Unknown,
            destination: Translation::Unknown,
        };
        // RDMA is worth trying even without an export.
        let (Ok(()) | Err(Aborted)) = target.check_export(checklist).await;
        Some(target)
    }

    pub(super) fn is_local(&self) -> bool {
        let ip = self.dialer.addr.ip();
        ip.is_loopback() || self.route.is_some_and(|route| route.source.ip() == ip)
    }

    /// The file that the URL names.
    pub(super) async fn resolve(&self, mount: &Mount) -> Result<Node, Cause> {
        let resolved = mount.resolve(self.probe.url.path(), Follow::Yes);
        within(self.probe.disk_timeout(), resolved).await
    }

    async fn check_export(&mut self, checklist: &mut Checklist) -> Result<(), Aborted> {
        let has_nfs = self.versions(checklist).await?;
        let mountd = self.mountd(checklist).await?;
        let export = self.mount(&mountd, checklist).await?;
        self.export = Some(export.clone());
        if !has_nfs {
            checklist.push(
                Step::Path.skipped("the TCP port serves no NFS, so it is looked up over RDMA"),
            );
            return Ok(());
        }
        let found = async {
            let mount = self.tcp.mount_v3(&export);
            let mount = within(self.probe.disk_timeout(), mount).await?;
            Ok((self.resolve(&mount).await?, mount))
        };
        let (node, mount) = found.await.map_err(|cause| {
            self.export = None;
            checklist.abort(self.bad_path(Step::Path, &cause))
        })?;
        let path = escape(self.probe.url.path());
        checklist.push(Step::Path.passed(format_args!("{path} is a {}", node.metadata.file_type)));
        self.mount = Some(mount);
        Ok(())
    }

    /// Returns whether the TCP port serves NFS at all.
    async fn versions(&self, checklist: &mut Checklist) -> Result<bool, Aborted> {
        let step = Step::Versions;
        let versions = within(self.probe.disk_timeout(), versions(&self.tcp)).await;
        let versions = versions.map_err(|cause| {
            let cure = Fault::NoServer.cure("check that the URL's port is the NFS server's");
            checklist.abort(step.failed(
                format_args!("the port does not answer as NFS does: {cause}"),
                cure,
            ))
        })?;
        let (list, names) = (
            versions.join(", "),
            versions.iter().map(|&name| name.into()),
        );
        let check = match versions.contains(&Version::V3.name()) {
            true => step.passed(list),
            false if versions.is_empty() => {
                step.skipped("the TCP port serves no NFS; it may be on RDMA alone")
            }
            false => {
                let cure = "the probe needs it, though other commands do not: enable it on the server (Linux: vers3=y under [nfsd] in /etc/nfs.conf)";
                step.failed(format_args!("only {list}"), Fault::NoNfs3.cure(cure))
            }
        };
        checklist.require(check.with("versions", Fact::Names(names.collect())))?;
        Ok(!versions.is_empty())
    }

    async fn mountd(&mut self, checklist: &mut Checklist) -> Result<Mountd, Aborted> {
        let found = within(
            self.probe.disk_timeout(),
            Mountd::find(&self.dialer, &self.tcp),
        )
        .await;
        let mountd = found.map_err(|cause| {
            let summary = match cause {
                Cause::Unreachable(addr, error) => format!("cannot connect to {addr}: {error}"),
                Cause::NoMountService => "not on the NFS port, and rpcbind does not name it".into(),
                cause => cause.to_string(),
            };
            let cure = "check that rpcbind and mountd run, and that TCP port 111 and mountd's are open; or give --mount-port";
            checklist.abort(Step::Mountd.failed(summary, Fault::NoMountService.cure(cure)))
        })?;
        let port = mountd.port;
        self.mount_port = Some(port);
        let check = Step::Mountd.passed(format_args!("on TCP port {port}"));
        checklist.push(check.with("port", Fact::Number(port.into())));
        // Where it was not needed, it may well speak for another server of the same host.
        checklist.push(match self.probe.options.mount_port {
            Some(_) => Step::Rpcbind.skipped("not needed with --mount-port"),
            None if port == self.dialer.addr.port() => {
                Step::Rpcbind.skipped("not needed, since MOUNT is on the NFS port")
            }
            None => self.rpcbind().await,
        });
        Ok(mountd)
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
        self.destination = match own == self.dialer.addr.ip() {
            true => Translation::None,
            false => Translation::Likely,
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
        let (step_timeout, mut listed) = (self.probe.disk_timeout(), Vec::new());
        let mounted = within(step_timeout, async {
            listed = mountd.exports().await?;
            let before = mountd.mounts().await;
            let export = mountd.mount(&listed, self.probe.url.path()).await?;
            Ok((before, export))
        });
        let mounted = mounted.await;
        let paths = listed.iter().map(|export| escape(&export.path).to_string());
        let exports = Fact::Names(paths.collect());
        let (before, export) = mounted.map_err(|cause| {
            let check = self.refusal(&cause, &listed, mountd.has_privileged_port());
            checklist.abort(check.with("exports", exports.clone()))
        })?;
        let check = Step::Export.passed(format_args!("mounted {}", escape(&export.path)));
        checklist.push(check.with("exports", exports));

        let after = within(step_timeout, async { Ok(mountd.mounts().await) })
            .await
            .unwrap_or_default();
        checklist.push(self.address(&before.hosts(&export), &after.hosts(&export)));
        if let Err(cause) = within(step_timeout, mountd.restore(&export, &before)).await {
            tracing::debug!("the server may still list our mount: {cause}");
        }
        Ok(export)
    }

    /// Judges by the hosts that the server lists as mounting the export, before and after we did.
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
        let (seen, cure) = (names.join(" or "), Fault::Nat.cure(diagnose::NAT_CURE));
        let check = match translation {
            Translation::None => {
                step.passed(format_args!("the server sees us as {ours}, which we are"))
            }
            Translation::Unknown => step.skipped("the server's list of mounts does not tell"),
            Translation::Likely => step.warning(
                format_args!("we are {ours}, but the server lists only {seen}"),
                cure,
            ),
            Translation::Certain => step.warning(
                format_args!("we are {ours}, but the server sees us as {seen}"),
                cure,
            ),
        };
        check.with("addresses", Fact::Names(names))
    }

    fn refusal(&self, cause: &Cause, listed: &[ListedExport], privileged: bool) -> Check {
        let step = Step::Export;
        let (summary, clients) = match cause {
            Cause::NotExported(paths) => {
                let (path, exports) = (
                    escape(self.probe.url.path()),
                    diagnostics::list_exports(paths),
                );
                let cure = "use a path in one of its exports, or export this one (Linux: /etc/exports, then exportfs -ra)";
                return step.failed(
                    format_args!("{path} is not exported; the server {exports}"),
                    Fault::NoSuchExport.cure(cure),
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
            cause => return diagnose::call(step, cause),
        };
        let ours = self.route.map(|route| route.source.ip());
        let names = clients.iter().copied().flatten().take(NAMES_SHOWN_MAX);
        let names: Vec<_> = names.map(|name| escape(name).to_string()).collect();
        let summary = match names.is_empty() {
            true => summary,
            false => format!("{summary}, which it exports to {}", names.join(", ")),
        };
        let us = ours.map_or("this host".into(), |ip| ip.to_string());
        let not_allowed = Fault::ClientNotAllowed.cure(format_args!(
            "allow {us} on the server (Linux: /etc/exports, then exportfs -ra; flitfs serve: --allow), or behind NAT the address that it sees"
        ));
        let problem = match clients.and_then(|clients| admits(clients, ours?)) {
            _ if privileged => not_allowed,
            Some(false) => not_allowed,
            Some(true) => Fault::UnprivilegedPort.cure(diagnose::PORT_CURE),
            None => not_allowed.or(Fault::UnprivilegedPort),
        };
        step.failed(summary, problem)
    }

    /// The check for a path that could not be looked up.
    pub(super) fn bad_path(&self, step: Step, cause: &Cause) -> Check {
        let summary = format!("{}: {cause}", escape(self.probe.url.path()));
        if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
            let cure = "the export is there, but this path is not in it; `flitfs serve DIR` exports DIR as /";
            return step.failed(summary, Fault::NoSuchExport.cure(cure));
        }
        diagnose::call(step, cause)
    }
}

/// The versions of NFS that a port serves.
async fn versions(link: &Connection) -> Result<Vec<&'static str>, Cause> {
    let mut versions = Vec::new();
    if link.serves(flitfs_nfs::v3::VERSION).await? {
        versions.push(Version::V3.name());
    }
    for (minor, name) in (0..).zip(["4.0", Version::V4_1.name(), Version::V4_2.name()]) {
        if link.serves_minor_version(minor).await? {
            versions.push(name);
        }
    }
    Ok(versions)
}

fn unreached(cause: &Cause) -> Check {
    match cause {
        Cause::UnknownHost(error) => Step::Tcp.failed(
            error,
            Fault::UnknownHost.cure("check the name, or give an address"),
        ),
        Cause::Unreachable(addr, error) => {
            let cure = "check that the server runs and listens on that address (flitfs serve: --listen), \
                            and that no firewall is in the way; name any other port as nfs://HOST:PORT/";
            Step::Tcp.failed(
                format_args!("cannot connect to {addr}: {error}"),
                Fault::NoServer.cure(cure),
            )
        }
        cause => diagnose::call(Step::Tcp, cause),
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
        // An old entry may be from when the path was another, or from another private network.
        return match is_new || hosts.len() == 1 {
            true => (Translation::None, vec![ours]),
            false => (Translation::Unknown, Vec::new()),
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
