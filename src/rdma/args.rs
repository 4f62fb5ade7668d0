//! The options of `flitfs rdma`.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum, value_parser};
use flitfs_client::Capture;
use flitfs_rdma::{Config, Lid, Provider};

use super::protocol::{DEPTH_MAX, Operation, Parameters, SIZE_MAX};
use crate::{capture, parse};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(super) role: Role,
}

#[derive(Subcommand)]
pub(super) enum Role {
    /// Supply data to `flitfs rdma connect`, and print that command
    Listen(Listen),
    /// Measure the connection to `flitfs rdma listen`
    Connect(Connect),
    /// Measure with both ends in this process
    Loopback(Loopback),
}

impl Args {
    pub(super) fn fabric(&self) -> &ProviderArgs {
        match &self.role {
            Role::Listen(Listen { fabric, .. })
            | Role::Connect(Connect { fabric, .. })
            | Role::Loopback(Loopback { fabric, .. }) => fabric,
        }
    }
}

#[derive(clap::Args)]
pub(super) struct Listen {
    /// Listen on this address; any but loopback needs --allow
    #[arg(long, value_name = "ADDR", default_value_t = Ipv4Addr::LOCALHOST.into())]
    pub(super) listen: IpAddr,
    /// Let in this host or network; may be repeated
    #[arg(long, value_name = "HOST|CIDR", value_parser = parse::allowed, value_delimiter = ',')]
    pub(super) allow: Vec<parse::Allowed>,
    #[command(flatten)]
    pub(super) fabric: ProviderArgs,
    #[command(flatten)]
    pub(super) ports: PortArgs,
}

#[derive(clap::Args)]
pub(super) struct Connect {
    /// The name or address of the listening end
    pub(super) host: String,
    #[command(flatten)]
    pub(super) load: LoadArgs,
    #[command(flatten)]
    pub(super) fabric: ProviderArgs,
    #[command(flatten)]
    pub(super) ports: PortArgs,
}

#[derive(clap::Args)]
pub(super) struct Loopback {
    #[command(flatten)]
    pub(super) load: LoadArgs,
    #[command(flatten)]
    pub(super) fabric: ProviderArgs,
}

#[derive(clap::Args)]
pub(super) struct LoadArgs {
    /// The kind of connection: reliable or unreliable
    #[arg(long, value_enum, default_value_t = Service::Rc)]
    pub(super) service: Service,
    /// What moves the data
    #[arg(long, value_enum, default_value_t = Operation::Write)]
    operation: Operation,
    /// The size of a transfer, up to 16M; K and M are powers of 1024
    #[arg(long, value_name = "BYTES", default_value = "1M", value_parser = size)]
    size: u32,
    /// How many transfers to keep in flight for the bandwidth; latency is measured with one
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=DEPTH_MAX.into()))]
    pub(super) depth: u16,
    /// How long to measure latency, and then bandwidth
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse::seconds)]
    pub(super) seconds: Duration,
    /// How long to wait when nothing arrives
    #[arg(long, value_name = "SECONDS", default_value = "15", value_parser = parse::seconds)]
    pub(super) timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Service {
    Rc,
    Uc,
}

impl LoadArgs {
    pub(super) fn is_unreliable(&self) -> bool {
        self.service == Service::Uc
    }

    pub(super) fn parameters(&self) -> Result<Parameters> {
        let Self {
            operation, size, ..
        } = *self;
        ensure!(
            !(self.is_unreliable() && operation == Operation::Read),
            "UC has no RDMA Read; use --service rc, or --operation send or write"
        );
        Ok(Parameters { operation, size })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connection options")]
pub(super) struct ProviderArgs {
    /// The RDMA transport
    #[arg(long, value_enum, default_value_t = TransportName::Roce)]
    transport: TransportName,
    /// This end's Omni-Path LID; 0xc000 or more at either end selects 16B packets [default: listening 1, connecting 2]
    #[arg(long)]
    lid: Option<Lid>,
    #[command(flatten)]
    capture: capture::Args,
}

#[derive(Clone, Copy, ValueEnum)]
enum TransportName {
    Verbs,
    Roce,
    Iwarp,
    Opa,
}

impl ProviderArgs {
    pub(super) fn provider(&self) -> Provider {
        match self.transport {
            TransportName::Verbs => Provider::Verbs,
            TransportName::Roce => Provider::Roce,
            TransportName::Iwarp => Provider::Iwarp,
            TransportName::Opa => Provider::Opa,
        }
    }

    pub(super) fn start_capture(&self) -> Result<Option<Capture>> {
        self.capture.start(self.provider() == Provider::Opa, false)
    }

    /// The option that sets the provider's UDP port.
    pub(super) fn port_option(&self) -> &'static str {
        match self.transport {
            TransportName::Opa => "--opa-port",
            _ => "--udp-port",
        }
    }

    pub(super) fn config(&self, udp_port: u16, opa_port: u16) -> Config {
        let mut config = Config {
            udp_port,
            ..Config::default()
        };
        config.opa.udp_port = opa_port;
        config.opa.lid = self.lid;
        config
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Ports of the listening end, where 0 takes any free one")]
pub(super) struct PortArgs {
    /// The RDMA service port, which for iWARP is a TCP port
    #[arg(long, value_name = "PORT", default_value_t = RDMA_PORT)]
    pub(super) rdma_port: u16,
    /// The UDP port of RoCE
    #[arg(long, value_name = "PORT", default_value_t = Config::default().udp_port)]
    udp_port: u16,
    /// The UDP port of Omni-Path
    #[arg(long, value_name = "PORT", default_value_t = Config::default().opa.udp_port)]
    opa_port: u16,
}

impl PortArgs {
    pub(super) fn config(&self, fabric: &ProviderArgs) -> Config {
        fabric.config(self.udp_port, self.opa_port)
    }
}

/// A value as the command line spells it.
pub(super) fn name(value: impl ValueEnum) -> String {
    let value = value.to_possible_value();
    value.map_or_else(String::new, |value| value.get_name().into())
}

fn size(text: &str) -> Result<u32> {
    let size = parse::size(text)?;
    // Zero is refused: the verbs provider completes an empty Read without a round trip.
    ensure!(
        (1..=SIZE_MAX.into()).contains(&size),
        "expected 1 byte to {}M",
        SIZE_MAX >> 20
    );
    Ok(size as u32)
}

/// One above the RDMA port of NFS, so that a host can serve both at once.
const RDMA_PORT: u16 = 20050;
