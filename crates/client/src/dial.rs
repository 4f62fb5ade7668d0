//! Makes single connections to one server.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use flitfs_rpc as rpc;
use flitfs_rpc::client::{Client, Config, Padding};
use flitfs_runtime::canonical;
use rustix::process;
use tracing::debug;

use crate::connection::{CallbackDispatcher, Connection};
use crate::control::ControlConnection;
use crate::credential::Credential;
use crate::mtu::MtuWatch;
use crate::security::Security;
use crate::{Cause, Options, Transport, Url};

/// One address of a server, and how to connect to it.
#[derive(Clone)]
pub struct Dialer {
    /// The address, with the TCP port for NFS.
    pub addr: SocketAddr,
    /// The options for each connection.
    pub options: Options,
    /// The security of the connections to NFS. Other services, such as rpcbind, get none.
    pub security: Arc<Security>,
}

impl Dialer {
    pub(crate) async fn tcp(&self, port: u16) -> Result<Connection, Cause> {
        self.dial(Transport::Tcp, port, CONNECT_TIMEOUT).await
    }

    /// Connects to `port` over `transport`, within `wait_max`. A server with keys names its RDMA port
    /// itself.
    pub async fn dial(
        &self,
        transport: Transport,
        port: u16,
        wait_max: Duration,
    ) -> Result<Connection, Cause> {
        Ok(self.dial_at(transport, port, wait_max).await?.0)
    }

    /// Connects to the RDMA port, with a watch for a path that drops full-size packets.
    pub(crate) async fn rdma(
        &self,
        transport: Transport,
        wait_max: Duration,
        may_use_tcp: bool,
    ) -> Result<Connection, Cause> {
        let (mut connection, addr, mut config) = self
            .dial_at(transport, self.options.rdma_port, wait_max)
            .await?;
        config.connect_timeout = connect_timeout(transport).min(self.options.timeout);
        let tcp_fallback = may_use_tcp.then_some(self.addr);
        let watch = MtuWatch::new(&connection.rpc, addr, config, tcp_fallback);
        connection.mtu_watch = Some(Arc::new(watch));
        Ok(connection)
    }

    /// Like [`Self::dial`], but also returns where and how it has connected.
    async fn dial_at(
        &self,
        transport: Transport,
        port: u16,
        wait_max: Duration,
    ) -> Result<(Connection, SocketAddr, Config), Cause> {
        let mut addr = self.addr;
        addr.set_port(port);
        let mut config = self.config(transport, wait_max);
        if transport == Transport::Tcp && port != self.addr.port() {
            (config.tls, config.kerberos) = (None, None);
        }
        let mut control = None;
        if transport != Transport::Tcp && self.security.has_tls() {
            let connection = self.control(transport).await?;
            control = Some(connection.tls.clone());
            config.control = Some(Arc::new(connection));
        }
        let callbacks = control
            .as_ref()
            .map_or_else(Arc::default, |it| it.callbacks.clone());
        let mut connection = self
            .connect(addr, config.clone(), transport, callbacks)
            .await?;
        connection.control = control.map(|control| control.rpc);
        Ok((connection, addr, config))
    }

    async fn connect(
        &self,
        addr: SocketAddr,
        mut config: Config,
        transport: Transport,
        callbacks: Arc<CallbackDispatcher>,
    ) -> Result<Connection, Cause> {
        config.callbacks = Some(callbacks.clone());
        let credential = self.credential()?;
        let security = self.security.clone();
        match (Client::connect(addr, config).await, transport) {
            (Ok(rpc), _) => Ok(Connection::new(
                rpc,
                callbacks,
                credential,
                security,
                &self.options,
            )),
            (Err(rpc::Error::Io(error)), Transport::Tcp) => Err(Cause::Unreachable(addr, error)),
            (Err(error), Transport::Tcp) => Err(self.security.handshake_cause(error)),
            (Err(error), _) => Err(Cause::NoRdma(transport, error)),
        }
    }

    /// Fails unless both ends allow `transport` in clear text.
    async fn control(&self, transport: Transport) -> Result<ControlConnection, Cause> {
        if !self.security.allows_rdma(&self.options) {
            let has_keys = self.security.has_keys();
            return Err(Cause::RdmaLacksTls { has_keys });
        }
        let config = self.config(Transport::Tcp, CONNECT_TIMEOUT);
        let tls = self
            .connect(self.addr, config, Transport::Tcp, Arc::default())
            .await?;
        let control = ControlConnection { tls, transport };
        control.ports().await?;
        Ok(control)
    }

    /// Connects again with stronger security, if the server has asked for that by `cause`. Otherwise
    /// that is the error.
    pub async fn strengthen(&mut self, cause: Cause) -> Result<Connection, Cause> {
        let Some(stronger) = self.security.stronger(&cause, &self.options)? else {
            return Err(cause);
        };
        debug!("trying other security, as {cause}");
        self.security = Arc::new(stronger);
        let connection = self.tcp(self.addr.port()).await?;
        self.security.remember_server();
        Ok(connection)
    }

    /// Connects over TCP, to the first of the host's addresses that accepts the connection.
    pub async fn reach(
        url: &Url,
        options: &Options,
        wait_max: Duration,
    ) -> Result<(Self, Connection), Cause> {
        let security = Arc::new(Security::new(url, options)?);
        let addrs = addresses(url).await?;
        let mut failure = Cause::UnknownHost(io::ErrorKind::NotFound.into());
        for (index, &addr) in addrs.iter().enumerate() {
            let wait_max = if index + 1 == addrs.len() {
                wait_max
            } else {
                wait_max.min(NEXT_ADDRESS_TIMEOUT)
            };
            let options = options.clone();
            let security = security.clone();
            let dialer = Self {
                addr,
                options,
                security,
            };
            match dialer.dial(Transport::Tcp, addr.port(), wait_max).await {
                Ok(connection) => {
                    dialer.security.remember_server();
                    return Ok((dialer, connection));
                }
                Err(cause @ Cause::Unreachable(..)) => failure = cause,
                Err(cause) => return Err(cause),
            }
            debug!("{failure}");
        }
        Err(failure)
    }

    fn config(&self, transport: Transport, wait_max: Duration) -> Config {
        Config {
            callbacks: None,
            control: None,
            has_own_thread: self.options.connections > 1,
            transport: transport.to_rpc(),
            tls: self.security.tls_config(&self.options),
            kerberos: self.security.kerberos_config(),
            udp_port: self.options.udp_port,
            opa: self.options.opa,
            connect_timeout: wait_max.min(self.options.timeout),
            timeout: self.options.timeout,
            calls_max: self.options.calls_max,
            padding: if self.options.always_pad {
                Padding::Always
            } else {
                Padding::Auto
            },
        }
    }

    fn credential(&self) -> io::Result<Credential> {
        let Options { uid, gid, .. } = self.options;
        let groups = match (uid, gid) {
            (None, None) => process::getgroups()?,
            _ => Vec::new(),
        };
        let groups: Vec<_> = groups.into_iter().map(process::Gid::as_raw).collect();
        let uid = uid.unwrap_or(process::geteuid().as_raw());
        let gid = gid.unwrap_or(process::getegid().as_raw());
        Ok(Credential::new(uid, gid, &groups))
    }
}

pub(crate) async fn addresses(url: &Url) -> Result<Vec<SocketAddr>, Cause> {
    let found = tokio::net::lookup_host((url.host(), url.port())).await;
    Ok(found.map_err(Cause::UnknownHost)?.map(canonical).collect())
}

/// How long to wait for a connection when there is nothing to fall back on.
pub(crate) fn connect_timeout(transport: Transport) -> Duration {
    match transport {
        Transport::Verbs => CONNECT_TIMEOUT + IWPMD_DELAY,
        _ => CONNECT_TIMEOUT,
    }
}

/// Where `iwpmd` runs, an iWARP device asks the server's port mapper first. Linux waits this long
/// for an answer before it connects without one (`IWPM_NL_TIMEOUT`).
pub const IWPMD_DELAY: Duration = Duration::from_secs(10);
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for an address while there are others to try.
const NEXT_ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);
