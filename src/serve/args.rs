//! The options of `flitfs serve`.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;

use flitfs_server::{Builder, IpNet, Lid, Provider, Server, Squash, Transport, User};

use super::advice;
use super::security::SecurityArgs;
use crate::parse;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory to export as /
    #[arg(required_unless_present = "exports")]
    pub(super) dir: Option<PathBuf>,
    /// Serve the directories of this exports(5) file and of FILE.d/*.exports; SIGHUP reloads them
    #[arg(long, value_name = "FILE", conflicts_with_all = SET_BY_EXPORTS)]
    pub(super) exports: Option<PathBuf>,
    /// Only check the exports file, and print each client's options
    #[arg(long, requires = "exports", conflicts_with = "dir")]
    pub(super) check: bool,
    /// Only print the drop-in that orders flitfs.service after the mounts of the exports
    #[arg(long, hide = true, requires = "exports", conflicts_with_all = ["dir", "check"])]
    pub(super) systemd_order: bool,
    /// Let clients change files
    #[arg(long)]
    pub(super) rw: bool,
    /// Also serve the FUSE mounts below DIR that are private to their owner, such as sshfs
    #[arg(long)]
    pub(super) crossmnt: bool,
    /// Let in this host or network, and trust every user there unless keys are required; may be repeated
    #[arg(long, value_name = "HOST|CIDR", value_parser = parse::allowed, value_delimiter = ',')]
    pub(super) allow: Vec<parse::Allowed>,
    /// Keep the key and the index of file handles here
    #[arg(long, value_name = "DIR")]
    pub(super) state_dir: Option<PathBuf>,
    /// Let a client's root be root here
    #[arg(long, conflicts_with_all = ["all_squash", "squash_to"])]
    no_root_squash: bool,
    /// Make every caller the squash user
    #[arg(long)]
    all_squash: bool,
    /// The squash user [default: nobody under a root server, otherwise the serving user]
    #[arg(long, value_name = "UID:GID", value_parser = parse::user)]
    squash_to: Option<User>,
    /// Demand a source port below 1024, which shuts RDMA out unless --trust-rdma is given
    #[arg(long)]
    pub(super) secure: bool,
    /// Count RDMA as a privileged port, as nfsd does, although any user of a client can use it
    #[arg(long)]
    pub(super) trust_rdma: bool,
    /// Look up each caller's groups on this machine; a call carries at most 16
    #[arg(long)]
    manage_gids: bool,
    /// How long a silent NFSv4 client keeps its opens and locks although others want them [default: 90]
    #[arg(long, value_name = "N")]
    lease_seconds: Option<NonZeroU16>,
    /// The memory for the buffers of all calls and replies, such as 64M or 1G [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// Answer HTTP here, to anybody: /metrics for Prometheus, and /health; port 0 takes any free one
    #[arg(long, value_name = "ADDR:PORT")]
    pub(super) metrics: Option<SocketAddr>,
    /// Write the bound ports to this file, as JSON, once clients can connect
    #[arg(long, value_name = "FILE")]
    pub(super) ready_file: Option<PathBuf>,
    /// Listen on this address; without --allow or --exports, only allowed keys get in [default: 127.0.0.1 and ::1]
    #[arg(help_heading = CONNECTION, long, value_name = "ADDR")]
    listen: Vec<IpAddr>,
    /// Port of NFS, MOUNT and the lock service; 0 takes any free one
    #[arg(help_heading = CONNECTION, long, default_value_t = TCP_PORT)]
    port: u16,
    /// RDMA service port, which for iWARP is a TCP port; 0 takes any free one
    #[arg(help_heading = CONNECTION, long, value_name = "PORT", default_value_t = RDMA_PORT)]
    rdma_port: u16,
    /// UDP port of RoCE; only flitfs clients reach any but 4791; 0 takes any free one
    #[arg(help_heading = CONNECTION, long, value_name = "PORT", default_value_t = ROCE_UDP_PORT)]
    udp_port: u16,
    /// UDP port of Omni-Path; 0 takes any free one [default: 4793]
    #[arg(help_heading = CONNECTION, long, value_name = "PORT")]
    opa_port: Option<u16>,
    /// The server's Omni-Path LID; 0xc000 or more at either end selects 16B packets [default: 1]
    #[arg(help_heading = CONNECTION, long)]
    pub(super) lid: Option<Lid>,
    /// Serve NFS over exactly these; MOUNT and locks are always on TCP and UDP [default: all that are available, except opa]
    #[arg(help_heading = CONNECTION, long, value_name = "T,...", value_delimiter = ',')]
    transport: Vec<ServedTransport>,
    /// Register with rpcbind or answer on port 111, or fail [default: tried with --exports on port 2049]
    #[arg(help_heading = CONNECTION, long)]
    pub(super) rpcbind: bool,
    /// Leave rpcbind and port 111 alone
    #[arg(help_heading = CONNECTION, long, conflicts_with = "rpcbind")]
    no_rpcbind: bool,
    #[command(flatten, next_help_heading = CONNECTION)]
    pub(super) capture: crate::capture::Args,
    #[command(flatten)]
    pub(super) security: SecurityArgs,
}

impl Args {
    pub(super) fn builder(&self) -> Builder {
        let advice = match self.exports {
            Some(_) => &advice::FOR_EXPORTS_FILE,
            None => &advice::FOR_DIRECTORY,
        };
        let mut builder = Server::builder()
            .advice(advice)
            .writable(self.rw)
            .secure(self.secure)
            .trust_rdma(self.trust_rdma)
            .manage_gids(self.manage_gids)
            .metrics(self.metrics.is_some())
            .squash(self.squash())
            .tcp_port(self.port)
            .rdma_port(self.rdma_port)
            .udp_port(self.udp_port);
        builder = self.listen.iter().copied().fold(builder, Builder::listen);
        builder = self.allowed_networks().fold(builder, Builder::allow);
        if let Some(port) = self.opa_port {
            builder = builder.opa_port(port);
        }
        if let Some(lid) = self.lid {
            builder = builder.lid(lid);
        }
        if let Some(seconds) = self.lease_seconds {
            builder = builder.lease_seconds(seconds);
        }
        if let Some(bytes) = self.memory {
            builder = builder.memory(bytes);
        }
        if let Some(user) = self.squash_to {
            builder = builder.squash_to(user);
        }
        if !self.transport.is_empty() {
            builder = builder.transports(self.transport.iter().map(|name| match name {
                ServedTransport::Verbs => Transport::Rdma(Provider::Verbs),
                ServedTransport::Roce => Transport::Rdma(Provider::Roce),
                ServedTransport::Iwarp => Transport::Rdma(Provider::Iwarp),
                ServedTransport::Opa => Transport::Rdma(Provider::Opa),
                ServedTransport::Tcp => Transport::Tcp,
            }));
        }
        builder
    }

    /// Whether only holders of an allowed key get in. That is so unless the options say whom else to
    /// trust, or the server stays on this machine.
    pub(super) fn requires_keys(&self) -> bool {
        let security = &self.security;
        let names_clients = !self.allow.is_empty() || self.exports.is_some();
        let has_other_proof = security.tls_cert.is_some() || security.keytab.is_some();
        let is_exposed = self
            .listen
            .iter()
            .any(|ip| !ip.to_canonical().is_loopback());
        !security.allow_key.is_empty() || is_exposed && !names_clients && !has_other_proof
    }

    pub(super) fn allowed_networks(&self) -> impl Iterator<Item = IpNet> {
        self.allow
            .iter()
            .flat_map(|allowed| &allowed.networks)
            .copied()
    }

    pub(super) fn squash(&self) -> Squash {
        if self.all_squash {
            Squash::All
        } else if self.no_root_squash {
            Squash::None
        } else {
            Squash::Root
        }
    }

    /// Refuses options that would have no effect.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.serves_opa() || (self.lid.is_none() && self.opa_port.is_none()),
            "--lid and --opa-port need opa in --transport"
        );
        Ok(())
    }

    /// Whether to register with rpcbind. By default only a server of an exports file on the
    /// standard port does, since any other is not the machine's main NFS server.
    pub(super) fn announces(&self) -> bool {
        self.rpcbind || self.exports.is_some() && self.port == TCP_PORT && !self.no_rpcbind
    }

    pub(super) fn serves_opa(&self) -> bool {
        self.transport.contains(&ServedTransport::Opa)
    }

    pub(super) fn serves_tcp(&self) -> bool {
        self.transport.is_empty() || self.transport.contains(&ServedTransport::Tcp)
    }
}

#[derive(Clone, Copy, Eq, PartialEq, clap::ValueEnum)]
enum ServedTransport {
    Verbs,
    Roce,
    Iwarp,
    Opa,
    Tcp,
}

fn parse_size(text: &str) -> anyhow::Result<usize> {
    Ok(parse::size(text)?.try_into()?)
}

const CONNECTION: &str = "Connection options";

/// The arguments whose job an exports file does.
const SET_BY_EXPORTS: [&str; 8] = [
    "dir",
    "rw",
    "crossmnt",
    "allow",
    "secure",
    "no_root_squash",
    "all_squash",
    "squash_to",
];

pub(super) const TCP_PORT: u16 = 2049;
pub(super) const RDMA_PORT: u16 = 20049;
pub(super) const ROCE_UDP_PORT: u16 = 4791;
