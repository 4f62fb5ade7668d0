//! What a server says when it starts: what it serves, to whom, and how to reach it.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flitfs_server::tls::PublicKey;
use flitfs_server::{
    Announcement, Exports, Flavor, IpNet, Lid, LockService, OpaConfig, Provider, Server, Squash,
    User, XprtSec,
};

use super::advice;
use super::args::{Args, RDMA_PORT, ROCE_UDP_PORT, TCP_PORT};
use super::served::Source;
use crate::parse::Allowed;
use crate::shell::{self, Version};

pub(super) struct Banner<'a> {
    pub(super) source: &'a Source,
    pub(super) args: &'a Args,
    pub(super) server: &'a Server,
    pub(super) announcement: Option<&'a Announcement>,
    pub(super) metrics: Option<SocketAddr>,
    pub(super) certified_host: Option<String>,
}

impl Source {
    fn why_rdma_is_refused(&self) -> &'static str {
        match self {
            Self::Directory { .. } => {
                "RDMA has no privileged ports, so --secure refuses it; see --trust-rdma."
            }
            Self::Exports { .. } => {
                "RDMA has no privileged ports, so secure exports refuse it; \
                 export as insecure, or see --trust-rdma."
            }
        }
    }
}

impl Display for Banner<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.source {
            Source::Directory {
                dir,
                acts_as_caller,
            } => self.write_directory(f, dir, *acts_as_caller)?,
            Source::Exports { file, exports } => self.write_exports(f, file, exports)?,
        }
        if self.refuses_rdma() && self.server.ports().rdma.is_some() {
            writeln!(f, "{}", self.source.why_rdma_is_refused())?;
        }
        for error in self.server.skipped() {
            writeln!(f, "Note: {}.", advice::describe(error))?;
        }

        let allowed = Vec::from_iter(self.args.allowed_networks());
        let mut host = Host::new(self.server.addresses(), &allowed);
        // A certificate and a principal are for a name, and seldom for an address.
        if let Some(name) = &self.certified_host {
            host.name.clone_from(name);
        } else if self.args.security.keytab.is_some() {
            host.name = if host.is_loopback {
                "localhost".into()
            } else {
                node_name()
            };
        }
        if let Some(key) = self.server.public_key() {
            return self.write_key_commands(f, &host, key);
        }
        writeln!(f, "\nTo use it:")?;
        let ports = self.server.ports();
        let command = self.list_command(&host);
        if self.args.serves_tcp() || self.server.providers() != [Provider::Opa] {
            writeln!(f, "  {command}")?;
        }
        if ports.opa.is_some() && !self.refuses_rdma() {
            let port =
                port_unless_default(OpaConfig::default().udp_port, " --opa-port ", ports.opa);
            writeln!(f, "  {command} --transport opa{port}")?;
        }
        self.write_mount_commands(f, &host)
    }
}

impl Banner<'_> {
    fn write_directory(&self, f: &mut Formatter, dir: &Path, acts_as_caller: bool) -> fmt::Result {
        let mode = if self.args.rw {
            "read-write"
        } else {
            "read-only"
        };
        writeln!(
            f,
            "Serving {dir:?} as /, {mode}, over NFSv4.2, 4.1, 4.0 and 3"
        )?;
        self.write_listeners(f)?;
        writeln!(f, "  clients:  {}", self.clients())?;
        writeln!(f, "  users:    {}", self.users())?;
        writeln!(f, "  writers:  {}", self.writers(acts_as_caller))?;
        let (reachable, unreachable) = self.allowed_by_reach();
        if !reachable.is_empty() && self.server.trusts_callers() {
            writeln!(f, "{AUTH_SYS_WARNING}")?;
        }
        write_unreachable(f, &unreachable)
    }

    /// The values of `--allow` whose hosts can connect to an address that the server listens on,
    /// and the others.
    fn allowed_by_reach(&self) -> (Vec<&Allowed>, Vec<&Allowed>) {
        let is_reachable = |network| self.server.is_reachable_from(network);
        let allowed = self.args.allow.iter();
        allowed.partition(|allowed| allowed.networks.iter().any(is_reachable))
    }

    fn write_exports(&self, f: &mut Formatter, file: &Path, exports: &Exports) -> fmt::Result {
        let count = super::exports::count(exports);
        writeln!(
            f,
            "Serving {count} from {file:?}, over NFSv4.2, 4.1, 4.0 and 3"
        )?;
        self.write_listeners(f)?;
        for line in exports.to_string().lines() {
            writeln!(f, "  export:   {line}")?;
        }
        for path in exports.left_out() {
            writeln!(
                f,
                "  left out: {path:?}, for some or all clients; see above"
            )?;
        }
        if self.server.addresses().iter().all(IpAddr::is_loopback) {
            writeln!(
                f,
                "Only this machine can connect; to serve others, add --listen ADDR or --listen ::"
            )?;
        } else if self.server.trusts_callers() {
            writeln!(f, "{AUTH_SYS_WARNING}")?;
        }
        write_unreachable(f, &self.server.unreachable_clients(exports))?;
        Ok(())
    }

    fn write_listeners(&self, f: &mut Formatter) -> fmt::Result {
        let addresses = list(self.server.addresses());
        writeln!(f, "  on:       {addresses}: {}", self.ports())?;
        if let Some(own) = self.server.public_key() {
            writeln!(f, "  key:      {own}, yours")?;
            for (key, User { uid, gid }) in
                self.args.security.allow_key.iter().filter(|it| it.0 != own)
            {
                writeln!(f, "  key:      {key}, as {uid}:{gid}")?;
            }
        }
        if let Some(addr) = self.metrics {
            writeln!(f, "  metrics:  http://{addr}/metrics and /health")?;
        }
        match self.announcement.map(Announcement::is_registration) {
            Some(true) => writeln!(f, "  rpcbind:  registered"),
            Some(false) => writeln!(
                f,
                "  rpcbind:  none is running, so flitfs answers on port 111"
            ),
            None => Ok(()),
        }
    }

    fn is_secure(&self) -> bool {
        match self.source {
            _ if !self.server.trusts_callers() => false,
            Source::Directory { .. } => self.args.secure,
            Source::Exports { exports, .. } => exports.has_secure(),
        }
    }

    /// Whether some export refuses RDMA.
    fn refuses_rdma(&self) -> bool {
        self.is_secure() && !self.args.trust_rdma
    }

    /// A path that an NFSv3 client can mount. An NFSv4 client can always mount `/`.
    fn first_export(&self) -> &Path {
        match self.source {
            Source::Directory { .. } => None,
            Source::Exports { exports, .. } => exports.paths().next(),
        }
        .unwrap_or(Path::new("/"))
    }

    /// The flavor and the kind of connection to use for the first export.
    fn security(&self) -> (Flavor, XprtSec) {
        let preferred = self.server.preferred_security(self.first_export());
        preferred.unwrap_or((Flavor::Sys, XprtSec::None))
    }

    /// The kernel's client has no keys, so only flitfs's own commands are shown.
    fn write_key_commands(&self, f: &mut Formatter, host: &Host, own: PublicKey) -> fmt::Result {
        let url = self.url(host);
        let mut rdma = String::new();
        if self.args.security.clear_rdma {
            writeln!(f, "{CLEAR_RDMA_WARNING}")?;
            rdma += " --clear-rdma";
        }
        writeln!(f, "\nTo use it, wherever your home directory is the same:")?;
        writeln!(f, "  flitfs ls {url}{rdma}\n  flitfs mount {url} DIR{rdma}")?;
        writeln!(
            f,
            "Elsewhere, or as a colleague, once --allow-key has what `flitfs key` prints there:"
        )?;
        writeln!(f, "  flitfs ls {url}{rdma} --server-key {own}")
    }

    fn write_mount_commands(&self, f: &mut Formatter, host: &Host) -> fmt::Result {
        let ports = self.server.ports();
        // Linux refuses RDMA on loopback, and sends RoCE only to the standard UDP port.
        let is_standard = |provider: &Provider| match provider {
            Provider::Roce => ports.udp == Some(ROCE_UDP_PORT),
            Provider::Opa => false,
            _ => true,
        };
        let is_mountable = self.server.providers().iter().any(is_standard) && !host.is_loopback;
        let security = self.security();
        let rdma = ports
            .rdma
            .filter(|_| is_mountable && !self.refuses_rdma() && security.1 == XprtSec::None)
            .map(|port| ("rdma", port));
        let tcp = self.args.serves_tcp().then_some(("tcp", ports.tcp));

        for (netid, port) in rdma.into_iter().chain(tcp) {
            let version = Version::V4 { minor: 2 };
            writeln!(
                f,
                "  {}",
                host.mount_command(Path::new("/"), netid, port, version, security)
            )?;
        }
        if let Some((netid, port)) = rdma.or(tcp) {
            let why_no_locks = self.why_no_locks();
            let version = Version::V3 {
                mount_port: ports.tcp,
                has_locks: why_no_locks.is_none(),
            };
            match why_no_locks {
                None => writeln!(f, "Or with NFSv3:")?,
                Some(why) => writeln!(
                    f,
                    "Or with NFSv3, whose locks then protect nothing between machines, as {why}:"
                )?,
            }
            let export = self.first_export();
            writeln!(
                f,
                "  {}",
                host.mount_command(export, netid, port, version, security)
            )?;
        }
        Ok(())
    }

    /// Why NFSv3 clients cannot find the lock service, for which they always ask rpcbind.
    fn why_no_locks(&self) -> Option<&'static str> {
        match self.announcement.map(Announcement::lock_service) {
            None | Some(LockService::NoRpcbind) => {
                Some("clients find the lock service only through rpcbind (see --rpcbind)")
            }
            Some(LockService::Taken(_)) => {
                Some("rpcbind sends clients to another lock service (see above)")
            }
            Some(LockService::Announced) => None,
        }
    }

    fn ports(&self) -> String {
        let ports = self.server.ports();
        let only = if self.args.serves_tcp() {
            ""
        } else {
            " (MOUNT and locks only)"
        };
        let tcp = format!("TCP port {}{only}", ports.tcp);
        let rdma = ports.rdma.into_iter().flat_map(|port| {
            let name = move |provider: &Provider| match (provider, ports.udp, ports.opa) {
                (Provider::Roce, Some(udp), _) => format!("RoCE port {port} (UDP {udp})"),
                (Provider::Opa, _, Some(udp)) => {
                    let lid = self.args.lid.unwrap_or(Lid::SERVER);
                    format!("Omni-Path port {port} (UDP {udp}, LID {lid})")
                }
                (Provider::Iwarp, ..) => format!("iWARP port {port}"),
                _ => format!("{provider} port {port}"),
            };
            self.server.providers().iter().map(name)
        });
        list(&Vec::from_iter(rdma.chain([tcp])))
    }

    fn clients(&self) -> String {
        let (networks, _) = self.allowed_by_reach();
        if self.server.public_key().is_some() {
            let hosts = match &networks[..] {
                [] if self.args.allow.is_empty() => "any host".to_owned(),
                [] => "this machine".to_owned(),
                networks => format!("this machine and {}", list(networks)),
            };
            return format!("holders of those keys, over TLS, on {hosts}");
        }
        let mut clients = match User::current().uid {
            0 => "root on this machine".to_owned(),
            uid => format!("root and user {uid} on this machine"),
        };
        if !networks.is_empty() {
            clients += &format!(", and everyone on {}", list(&networks));
        }
        if self.security().1 != XprtSec::None {
            clients += "; over TLS only";
        }
        if self.args.secure {
            clients += "; over TCP, from privileged ports only";
        }
        clients
    }

    fn users(&self) -> String {
        let User { uid, gid } = self.server.squash_user();
        let is_keyed = self.server.public_key().is_some();
        match self.args.squash() {
            Squash::None | Squash::Root if is_keyed => {
                "each key counts as one user, whatever its calls claim".to_owned()
            }
            Squash::None | Squash::Root
                if !self.server.trusts_callers() && self.args.security.keytab.is_some() =>
            {
                "a Kerberos principal counts as the local user of its name, or else as nobody"
                    .to_owned()
            }
            Squash::None => "everyone counts as who they claim to be, root included".to_owned(),
            Squash::Root => format!("root counts as {uid}:{gid}, others as who they claim to be"),
            Squash::All => format!("everyone counts as {uid}:{gid}"),
        }
    }

    fn writers(&self, acts_as_caller: bool) -> String {
        let squash = self.server.squash_user().uid;
        if !self.args.rw {
            "none (add --rw to allow changes)".to_owned()
        } else if self.args.squash() == Squash::All {
            format!("every client, wherever user {squash} may write")
        } else if acts_as_caller {
            "every user, as the files' modes allow".to_owned()
        } else {
            let serving = User::current().uid;
            format!(
                "every user, as the files' modes allow; new files only as user {serving} (see --all-squash)"
            )
        }
    }

    /// The URL of the first export, quoted.
    fn url(&self, host: &Host) -> String {
        let port = port_unless_default(TCP_PORT, ":", Some(self.server.ports().tcp));
        let server = format!("nfs://{}{port}", host.name);
        shell::quote(
            [
                server.as_bytes(),
                self.first_export().as_os_str().as_bytes(),
            ]
            .concat(),
        )
    }

    fn list_command(&self, host: &Host) -> String {
        let ports = self.server.ports();
        let tls = match self.security().1 {
            XprtSec::None => "",
            XprtSec::Tls => " --tls-ca FILE",
            XprtSec::Mtls => " --tls-ca FILE --tls-cert FILE --tls-key FILE",
        };
        format!(
            "{}flitfs ls {}{}{}{tls}",
            if self.is_secure() { "sudo " } else { "" },
            self.url(host),
            port_unless_default(RDMA_PORT, " --rdma-port ", ports.rdma),
            port_unless_default(ROCE_UDP_PORT, " --udp-port ", ports.udp),
        )
    }
}

/// The server as its clients should name it.
struct Host {
    /// In brackets if it is an IPv6 address.
    name: String,
    is_loopback: bool,
}

impl Host {
    fn new(addresses: &[IpAddr], allowed: &[IpNet]) -> Self {
        // Commands with a loopback address would work on no other host.
        let outward = addresses.iter().find(|ip| !ip.is_loopback());
        let ip = match *outward.unwrap_or(&addresses[0]) {
            wildcard if wildcard.is_unspecified() => allowed
                .iter()
                .find_map(|network| source_toward(wildcard, network)),
            ip => Some(ip),
        };
        Self {
            name: match ip {
                Some(IpAddr::V4(ip)) => ip.to_string(),
                Some(IpAddr::V6(ip)) => format!("[{ip}]"),
                None => node_name(),
            },
            is_loopback: ip.is_some_and(|ip| ip.is_loopback()),
        }
    }

    fn mount_command(
        &self,
        export: &Path,
        netid: &str,
        port: u16,
        version: Version,
        (flavor, xprtsec): (Flavor, XprtSec),
    ) -> String {
        let mount = shell::Mount {
            host: &self.name,
            export,
            netid,
            port,
            version,
            flavor,
            xprtsec,
        };
        mount.command()
    }
}

fn node_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_bytes().escape_ascii().to_string()
}

fn write_unreachable(f: &mut Formatter, clients: &[impl Display]) -> fmt::Result {
    if clients.is_empty() {
        return Ok(());
    }
    writeln!(
        f,
        "{} cannot connect to any address that the server listens on; \
         add --listen ADDR or --listen ::",
        list(clients)
    )
}

/// This machine's address on the route to `network`. Connecting a UDP socket sends nothing.
fn source_toward(wildcard: IpAddr, network: &IpNet) -> Option<IpAddr> {
    let client = network
        .hosts()
        .next()
        .filter(|_| network.prefix_len() > 0)?;
    let socket = UdpSocket::bind((wildcard, 0)).ok()?;
    socket.connect(SocketAddr::new(client, TCP_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip().to_canonical())
}

/// `prefix` and the port, if there is one and it is not the default.
fn port_unless_default(default: u16, prefix: &str, port: Option<u16>) -> String {
    match port {
        Some(port) if port != default => format!("{prefix}{port}"),
        _ => String::new(),
    }
}

fn list(items: &[impl Display]) -> String {
    items
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}

const AUTH_SYS_WARNING: &str =
    "Any user of an allowed host can claim any user ID: AUTH_SYS takes a caller's word.";
const CLEAR_RDMA_WARNING: &str = "RDMA is not encrypted: whoever can read the fabric sees the data, and can act as the user who moves it.";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_mount_names_its_family_and_is_quoted() {
        let host = Host::new(&["2001:db8::1".parse().unwrap()], &[]);
        assert_eq!(
            host.mount_command(
                Path::new("/"),
                "rdma",
                20049,
                Version::V4 { minor: 2 },
                (Flavor::Sys, XprtSec::None)
            ),
            "sudo mount -t nfs -o vers=4.2,proto=rdma6,port=20049 '[2001:db8::1]:/' /mnt"
        );
        assert_eq!(
            host.mount_command(
                Path::new("/"),
                "rdma",
                20049,
                Version::V3 {
                    mount_port: 2049,
                    has_locks: false
                },
                (Flavor::Sys, XprtSec::None)
            ),
            "sudo mount -t nfs -o vers=3,proto=rdma6,port=20049,mountproto=tcp6,mountport=2049,\
             nolock '[2001:db8::1]:/' /mnt"
        );
    }

    #[test]
    fn a_wildcard_is_named_by_the_address_that_clients_reach() {
        let host = Host::new(
            &["0.0.0.0".parse().unwrap()],
            &["127.0.0.0/8".parse().unwrap()],
        );
        assert_eq!(host.name, "127.0.0.1");
    }

    #[test]
    fn loopback_is_named_only_if_there_is_nothing_else() {
        let host = |addresses: [&str; 2]| Host::new(&addresses.map(|ip| ip.parse().unwrap()), &[]);
        let both = host(["127.0.0.1", "10.0.0.1"]);
        assert_eq!((&*both.name, both.is_loopback), ("10.0.0.1", false));
        assert_eq!(host(["127.0.0.1", "::1"]).name, "127.0.0.1");
    }
}
