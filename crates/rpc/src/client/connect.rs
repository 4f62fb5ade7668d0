//! Makes a client's connections.

use std::future;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flitfs_capture::{Flow, Opener};
use flitfs_rdma::{self as rdma, Connection, Provider};
use flitfs_runtime::Pool;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio::time::{Instant, sleep, timeout_at};

use super::control::{Control, RdmaPorts};
use super::{Config, TlsConfig};
use crate::Error;
use crate::rpcrdma::{Padding, RdmaRequester, private_data};
use crate::tcp::TcpEndpoint;
use crate::transport::Requester;

/// Makes each of the connections to one server.
pub(super) trait Connector: Send + 'static {
    type Requester: Requester;

    fn connect(&mut self) -> impl Future<Output = Result<Self::Requester, Error>> + Send;

    fn close(requester: Self::Requester) -> impl Future<Output = ()> + Send;

    /// Returns once the present connection must no longer be used, although it seems to work.
    fn invalidated(&self) -> impl Future<Output = ()> + Send {
        future::pending()
    }

    fn has_privileged_port(&self) -> bool {
        false
    }
}

pub(super) struct RdmaConnector {
    provider: Provider,
    addr: SocketAddr,
    config: rdma::Config,
    padding: Padding,
    control: Option<Arc<dyn Control>>,
}

impl RdmaConnector {
    pub(super) fn new(provider: Provider, addr: SocketAddr, config: &Config) -> Self {
        let &Config {
            udp_port,
            opa,
            connect_timeout,
            padding,
            ref control,
            ..
        } = config;
        let config = rdma::Config {
            udp_port,
            opa,
            connect_timeout,
            ..RdmaRequester::config()
        };
        Self {
            provider,
            addr,
            config,
            padding,
            control: control.clone(),
        }
    }
}

impl Connector for RdmaConnector {
    type Requester = RdmaRequester;

    async fn connect(&mut self) -> Result<RdmaRequester, Error> {
        if let Some(control) = &self.control {
            let RdmaPorts { port, udp_port } = control.rdma_ports().await?;
            self.addr.set_port(port);
            if let Some(udp_port) = udp_port {
                self.config.udp_port = udp_port;
                self.config.opa.udp_port = udp_port;
            }
        }
        let params = private_data(self.provider.supports_remote_invalidation());
        let connection =
            Connection::connect(self.provider, self.addr, &self.config, &params).await?;
        Ok(RdmaRequester::new(connection, self.padding))
    }

    async fn invalidated(&self) {
        match &self.control {
            Some(control) => control.disconnected().await,
            None => future::pending().await,
        }
    }

    async fn close(requester: RdmaRequester) {
        requester.close().await;
    }
}

pub(super) struct TcpConnector {
    addr: SocketAddr,
    timeout: Duration,
    tls: Option<TlsConfig>,
    pool: Pool,
    /// The source port of the last connection. It is reused, because Linux's reply cache identifies
    /// a client by its port as well as its address.
    source_port: Option<u16>,
}

impl TcpConnector {
    pub(super) fn new(addr: SocketAddr, config: &Config) -> Self {
        Self {
            addr,
            timeout: config.connect_timeout,
            tls: config.tls.clone(),
            pool: Pool::default(),
            source_port: None,
        }
    }

    async fn connect_clear(&mut self) -> io::Result<TcpEndpoint> {
        let stream = self.connect_stream().await?;
        let local = stream.local_addr()?;
        self.source_port = Some(local.port());
        let capture = Flow::open(local, self.addr, Opener::Local);
        TcpEndpoint::new(stream.into_std()?, self.pool.clone(), capture)
    }

    /// Connects from the last port, else from a privileged one, else from any.
    async fn connect_stream(&self) -> io::Result<TcpStream> {
        let first = getrandom::u32()? as usize % PRIVILEGED_PORTS.len();
        let privileged = PRIVILEGED_PORTS
            .cycle()
            .skip(first)
            .take(PRIVILEGED_PORTS.len());
        for port in self.source_port.into_iter().chain(privileged) {
            match self.bound_socket(port) {
                Ok(socket) => return socket.connect(self.addr).await,
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied => break,
                Err(error) => return Err(error),
            }
        }
        self.bound_socket(0)?.connect(self.addr).await
    }

    fn bound_socket(&self, port: u16) -> io::Result<TcpSocket> {
        let (socket, any) = match self.addr {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
        };
        // A reset leaves no TIME_WAIT behind, so the port is free again at once, and no stale
        // call can follow its retransmission out of the old socket's buffer.
        SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        socket.bind(SocketAddr::new(any, port))?;
        Ok(socket)
    }
}

impl Connector for TcpConnector {
    type Requester = TcpEndpoint;

    async fn connect(&mut self) -> Result<TcpEndpoint, Error> {
        let deadline = Instant::now() + self.timeout;
        let mut pauses = HANDSHAKE_PAUSES.into_iter();
        loop {
            let connecting = timeout_at(deadline, self.connect_clear());
            let mut endpoint = connecting.await.map_err(io::Error::from)??;
            let Some(tls) = &self.tls else {
                return Ok(endpoint);
            };
            let handshake = timeout_at(
                deadline,
                endpoint.request_tls(tls.null, tls.client.start()?),
            );
            match handshake.await.map_err(io::Error::from)? {
                Ok(()) => return Ok(endpoint),
                // A server that many clients reach at once ends some of their handshakes.
                Err(Error::Io(_) | Error::Disconnected | Error::HandshakeAborted) => {}
                Err(error) => return Err(error),
            }
            drop(endpoint);
            sleep(pauses.next().ok_or(Error::HandshakeAborted)?).await;
        }
    }

    async fn close(_: TcpEndpoint) {}

    fn has_privileged_port(&self) -> bool {
        self.source_port
            .is_some_and(|port| port < PRIVILEGED_PORTS.end)
    }
}

pub(super) struct UnixConnector(pub(super) PathBuf);

impl Connector for UnixConnector {
    type Requester = TcpEndpoint;

    async fn connect(&mut self) -> Result<TcpEndpoint, Error> {
        let stream = UnixStream::connect(&self.0).await?;
        Ok(TcpEndpoint::unix(stream.into_std()?, Pool::default())?)
    }

    async fn close(_: TcpEndpoint) {}
}

/// The range that the Linux client draws from; well-known services crowd the ports below it.
const PRIVILEGED_PORTS: Range<u16> = 665..1024;
/// The pauses before further tries of a TLS handshake that the server has broken off.
const HANDSHAKE_PAUSES: [Duration; 3] = [
    Duration::from_millis(50),
    Duration::from_millis(250),
    Duration::from_secs(1),
];
