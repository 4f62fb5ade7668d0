//! The options with which every client command reaches a server.

use std::num::NonZeroUsize;
use std::path::{self, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{ValueEnum, value_parser};
use flitfs_client::{Flavor, Lid, Options, PublicKey, Transport, Version};

use crate::parse;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection options")]
pub(crate) struct ConnectionArgs {
    /// What carries the calls; a named transport is used or the command fails
    #[arg(long, value_enum, default_value_t = TransportChoice::Auto)]
    transport: TransportChoice,
    /// How long `auto` waits for an RDMA transport before it takes the next [default: 0.4]
    #[arg(long, value_name = "SECONDS", value_parser = parse::seconds)]
    rdma_wait: Option<Duration>,
    /// The version of NFS to use or fail [default: the highest that reaches the path]
    #[arg(long, value_name = "VERSION", value_parser = version())]
    nfs_version: Option<Version>,
    /// The server's RDMA port
    #[arg(long, value_name = "N", default_value_t = Options::default().rdma_port, value_parser = port())]
    rdma_port: u16,
    /// The UDP port on which a flitfs server takes RoCE
    #[arg(long, value_name = "N", default_value_t = Options::default().udp_port, value_parser = port())]
    udp_port: u16,
    /// The UDP port on which a flitfs server takes Omni-Path [default: 4793]
    #[arg(long, value_name = "N", value_parser = port())]
    opa_port: Option<u16>,
    /// This end's Omni-Path LID; 0xc000 or more at either end selects 16B packets [default: 2]
    #[arg(long)]
    lid: Option<Lid>,
    /// The TCP port of the MOUNT service [default: the NFS port, or what rpcbind says]
    #[arg(long, value_name = "N", value_parser = port())]
    mount_port: Option<u16>,
    /// The user to act as [default: yours]
    #[arg(long, value_name = "N")]
    uid: Option<u32>,
    /// The group to act as [default: yours]
    #[arg(long, value_name = "N")]
    gid: Option<u32>,
    /// How long to go on trying while the server does not answer [default: 60; probe: 2 for each step]
    #[arg(long, value_name = "SECONDS", value_parser = parse::seconds)]
    timeout: Option<Duration>,
    /// How many connections to spread the calls over, each with a thread of its own
    #[arg(long, value_name = "N", default_value_t = Options::default().connections, value_parser = connections())]
    connections: usize,
    /// The most calls in flight at once [default: as many as the server allows]
    #[arg(long, value_name = "N")]
    max_calls: Option<NonZeroUsize>,
    /// When RDMA chunks include XDR padding
    #[arg(long, value_name = "WHEN", value_enum, default_value_t = Padding::Auto)]
    xdr_padding: Padding,
    /// Trust the server that has this key, and remember it [default: trust your own key]
    #[arg(help_heading = SECURITY, long, value_name = "KEY", conflicts_with = "tls_ca")]
    server_key: Option<PublicKey>,
    /// With keys, let the data travel over RDMA, unencrypted; the server must allow that too
    #[arg(help_heading = SECURITY, long, conflicts_with = "tls_ca")]
    clear_rdma: bool,
    /// Use TLS or fail, and trust the authorities in this PEM file
    #[arg(help_heading = SECURITY, long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Show the certificate in this PEM file to the server
    #[arg(help_heading = SECURITY, long, value_name = "FILE", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,
    /// The private key of that certificate
    #[arg(help_heading = SECURITY, long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The security flavor to use or fail [default: sys, or Kerberos if the export demands it]
    #[arg(help_heading = SECURITY, long, value_name = "FLAVOR", value_parser = flavor())]
    sec: Option<Flavor>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TransportChoice {
    Auto,
    Verbs,
    Roce,
    Iwarp,
    Opa,
    Tcp,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Padding {
    Auto,
    Always,
}

impl ConnectionArgs {
    /// The client's options. `default_timeout` replaces the library's default.
    pub(crate) fn options(&self, default_timeout: Option<Duration>) -> anyhow::Result<Options> {
        anyhow::ensure!(
            self.transport == TransportChoice::Opa
                || (self.lid.is_none() && self.opa_port.is_none()),
            "--lid and --opa-port need --transport opa"
        );
        let mut options = Options::default();
        options.transport = match self.transport {
            TransportChoice::Auto => None,
            TransportChoice::Verbs => Some(Transport::Verbs),
            TransportChoice::Roce => Some(Transport::Roce),
            TransportChoice::Iwarp => Some(Transport::Iwarp),
            TransportChoice::Opa => Some(Transport::Opa),
            TransportChoice::Tcp => Some(Transport::Tcp),
        };
        options.rdma_wait = self.rdma_wait.unwrap_or(options.rdma_wait);
        options.nfs_version = self.nfs_version;
        options.rdma_port = self.rdma_port;
        options.udp_port = self.udp_port;
        options.opa.udp_port = self.opa_port.unwrap_or(options.opa.udp_port);
        options.opa.lid = self.lid;
        options.mount_port = self.mount_port;
        options.uid = self.uid;
        options.gid = self.gid;
        options.timeout = self.timeout.or(default_timeout).unwrap_or(options.timeout);
        options.connections = self.connections;
        options.calls_max = self.max_calls;
        options.always_pad = self.xdr_padding == Padding::Always;
        options.server_key = self.server_key;
        options.clear_rdma = self.clear_rdma;
        // A mount changes its directory before it is done with these.
        let absolute = |file: &Option<PathBuf>| file.as_ref().map(path::absolute).transpose();
        options.tls_ca = absolute(&self.tls_ca)?;
        options.tls_cert = absolute(&self.tls_cert)?;
        options.tls_key = absolute(&self.tls_key)?;
        options.sec = self.sec;
        Ok(options)
    }
}

fn version() -> impl TypedValueParser<Value = Version> {
    let versions = [Version::V3, Version::V4_1, Version::V4_2];
    PossibleValuesParser::new(versions.map(Version::name)).try_map(move |name| {
        let named = versions.into_iter().find(|version| version.name() == name);
        named.ok_or("no such version")
    })
}

fn flavor() -> impl TypedValueParser<Value = Flavor> {
    PossibleValuesParser::new(["sys", "krb5", "krb5i", "krb5p"])
        .try_map(|name| Flavor::named(&name).ok_or("no such flavor"))
}

fn connections() -> impl TypedValueParser<Value = usize> {
    RangedU64ValueParser::new().range(1..=Options::CONNECTIONS_MAX as u64)
}

fn port() -> impl TypedValueParser<Value = u16> {
    value_parser!(u16).range(1..)
}

const SECURITY: &str = "Security options";
