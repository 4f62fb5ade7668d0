//! The entry points of the API, which pass each call to the provider that the caller names.

use std::net::SocketAddr;

use tokio::runtime::Handle;

use crate::config::Config;
use crate::connection::Connection;
use crate::device::Device;
use crate::error::Error;
use crate::lid::Lid;
use crate::listener::Listener;
use crate::provider::Provider;
use crate::udp::{self, Framing};
use crate::{iwarp, pair, verbs};

impl Connection {
    /// Connects to the service port in `addr` (20049 for NFS).
    ///
    /// The current runtime, which needs I/O and timers enabled, must keep running for the
    /// connection to live.
    pub async fn connect(
        provider: Provider,
        addr: SocketAddr,
        config: &Config,
        private_data: &[u8],
    ) -> Result<Self, Error> {
        config.check(provider)?;
        match provider {
            Provider::Verbs => verbs::connect(addr, config, private_data).await,
            Provider::Roce => udp::connect(Framing::Roce, addr, config, private_data).await,
            Provider::Opa => {
                let framing = Framing::Opa(config.opa.lid.unwrap_or(Lid::CLIENT));
                udp::connect(framing, addr, config, private_data).await
            }
            Provider::Iwarp => iwarp::connect(addr, config, private_data).await,
        }
    }

    /// Two connected ends in this process, with no sockets or timers, for testing what runs on top.
    /// Keys, bounds, rights and receive buffers are checked as on any other connection.
    pub fn pair(config: &Config, private_data_a: &[u8], private_data_b: &[u8]) -> (Self, Self) {
        pair::new(config, private_data_a, private_data_b)
    }
}

impl Listener {
    /// Listens on the service port in `addr`, and spreads connections over `loops`.
    ///
    /// `[::]` takes IPv4 as well. With no loops, the current runtime is the only one. Service port
    /// 0 picks a free port. The loops need I/O and timers enabled.
    pub fn bind(
        provider: Provider,
        addr: SocketAddr,
        config: &Config,
        loops: &[Handle],
    ) -> Result<Self, Error> {
        config.check(provider)?;
        let loops = match loops {
            [] => &[Handle::current()],
            loops => loops,
        };
        match provider {
            Provider::Verbs => verbs::listen(addr, config, loops),
            Provider::Roce => udp::listen(Framing::Roce, addr, config, loops),
            Provider::Opa => {
                let framing = Framing::Opa(config.opa.lid.unwrap_or(Lid::SERVER));
                udp::listen(framing, addr, config, loops)
            }
            Provider::Iwarp => iwarp::listen(addr, config, loops),
        }
    }
}

impl Provider {
    /// Whether a peer can invalidate our keys on every connection that this provider might make.
    ///
    /// An application has to announce that to the peer before it knows which device it connects
    /// through.
    pub fn supports_remote_invalidation(self) -> bool {
        let has_windows = |devices: Vec<Device>| devices.iter().all(|device| device.has_windows);
        self != Self::Verbs || verbs::devices().is_ok_and(has_windows)
    }
}

impl Config {
    /// Fails if `provider` does not support these settings.
    fn check(&self, provider: Provider) -> Result<(), Error> {
        if self.unreliable && !provider.supports_unreliable() {
            Err(Error::NoUnreliable { provider })
        } else {
            Ok(())
        }
    }
}
