//! Making calls.

mod call_auth;
mod callbacks;
mod calls;
mod connect;
mod control;
mod driver;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod kerberos;
mod one_shot;
mod outage;
mod request;
mod suspension;
#[cfg(test)]
mod tests;
mod thread;

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use call_auth::CallAuth;
pub use callbacks::Callbacks;
pub use calls::slow_call_timeout;
use connect::{Connector, RdmaConnector, TcpConnector, UnixConnector};
pub use control::{Control, RdmaPorts};
use driver::{Command, Driver};
use flitfs_rdma as rdma;
use flitfs_runtime::Pool;
use flitfs_xdr::Encode;
use futures_util::future::Either;
use kerberos::Kerberos;
pub use kerberos::KerberosConfig;
pub use one_shot::OneShot;
pub use outage::OutageLog;
use request::{ConnectionStatus, OutgoingCall, RequestSender};
use tokio::sync::{mpsc, oneshot, watch};

pub use crate::Error;
pub use crate::reply::Reply;
pub use crate::rpcrdma::{Delivery, Layout, Negotiated, Padding};
pub use crate::transport::ReplySize;
use crate::transport::Requester;
use crate::{Credential, Procedure, Transport};

/// A connection to one server, which reconnects by itself.
///
/// When the connection breaks or stays silent, the client makes a new one and sends the unanswered
/// calls again under the same XIDs. Clones share the connection, which ends with the last of them.
#[derive(Clone, Debug)]
pub struct Client(Arc<DriverHandle>);

#[derive(Debug)]
struct DriverHandle {
    sender: RequestSender,
    kerberos: Option<Kerberos>,
    /// Dropping this sender stops the driver too.
    commands: mpsc::Sender<Command>,
    counting: tokio::sync::Mutex<()>,
    has_switched_to_tcp: AtomicBool,
    pool: Pool,
    transport: Transport,
    has_privileged_port: bool,
    negotiated: Option<Negotiated>,
    callback_bytes_max: usize,
}

impl Client {
    /// Connects, and spawns the connection's task on the current tokio runtime, unless it is to
    /// have a thread of its own.
    ///
    /// Over TCP the source port is a privileged one if this process may bind one.
    pub async fn connect(addr: SocketAddr, config: Config) -> Result<Self, Error> {
        #[cfg(any(test, fuzzing))]
        if cfg!(fuzzing) {
            return fuzz::connect(&config).await;
        }
        match config.transport {
            Transport::Tcp => Self::start(TcpConnector::new(addr, &config), &config).await,
            Transport::Udp => {
                let cause = "the client makes no calls over UDP";
                Err(io::Error::new(io::ErrorKind::Unsupported, cause).into())
            }
            Transport::Rdma(provider) => {
                Self::start(RdmaConnector::new(provider, addr, &config), &config).await
            }
        }
    }

    /// Like [`Self::connect`], but to a Unix stream socket. That carries records as TCP does, and
    /// counts as [`Transport::Tcp`] whatever `config` says.
    pub async fn connect_unix(path: &Path, mut config: Config) -> Result<Self, Error> {
        config.transport = Transport::Tcp;
        Self::start(UnixConnector(path.to_owned()), &config).await
    }

    async fn start(connector: impl Connector, config: &Config) -> Result<Self, Error> {
        let connecting = Self::with_driver(connector, config.clone());
        if config.has_own_thread {
            return thread::start(connecting).await;
        }
        let (client, driver) = connecting.await?;
        tokio::spawn(driver);
        Ok(client)
    }

    /// Connects, and returns the client with the future that drives it.
    async fn with_driver(
        mut connector: impl Connector,
        config: Config,
    ) -> Result<(Self, impl Future<Output = ()> + Send), Error> {
        let requester = suspension::connect(&mut connector).await?;
        let (requests, request_receiver) = mpsc::channel(REQUESTS_QUEUED_MAX);
        let (commands, command_receiver) = mpsc::channel(4);
        // Servers remember replies by XID, so a new client must not repeat an old one's.
        let first_xid = getrandom::u32().map_err(io::Error::from)?;
        let status = Arc::new(ConnectionStatus::new(&requester, first_xid));
        let handle = DriverHandle {
            sender: RequestSender { requests, status },
            kerberos: config.kerberos.clone().map(Kerberos::new),
            commands,
            counting: tokio::sync::Mutex::default(),
            has_switched_to_tcp: AtomicBool::new(false),
            pool: requester.pool().clone(),
            negotiated: requester.negotiated(),
            transport: config.transport,
            has_privileged_port: connector.has_privileged_port(),
            callback_bytes_max: requester.reverse_bytes_max(),
        };
        let driver = Driver::new(
            connector,
            requester,
            request_receiver,
            &config,
            handle.sender.status.clone(),
        );
        Ok((Self(Arc::new(handle)), driver.run(command_receiver)))
    }

    /// Calls a procedure. Any number of calls may be under way at once.
    ///
    /// Dropping the future abandons the reply; a call that was already sent may still run.
    pub fn call<'a, A: Encode + ?Sized>(
        &'a self,
        procedure: Procedure,
        credential: &Credential,
        arguments: &A,
        reply_size: ReplySize,
    ) -> impl Future<Output = Result<Reply, Error>> + Send + use<'a, A> {
        let DriverHandle {
            sender, kerberos, ..
        } = &*self.0;
        let xid = sender.new_xid();
        let arguments = arguments.to_message();
        match (kerberos, credential) {
            (Some(kerberos), Credential::Sys(_)) => {
                let call = kerberos.call(sender, xid, procedure, arguments, reply_size);
                Either::Left(Box::pin(call))
            }
            (None, _) | (Some(_), Credential::None) => Either::Right(sender.call(OutgoingCall {
                xid,
                procedure,
                auth: CallAuth::Plain(credential.clone()),
                arguments,
                reply_size,
            })),
        }
    }

    /// Where to take buffers for bulk arguments.
    pub fn pool(&self) -> Pool {
        self.0.pool.clone()
    }

    /// What carries the calls.
    pub fn transport(&self) -> Transport {
        if self.0.has_switched_to_tcp.load(Ordering::Relaxed) {
            Transport::Tcp
        } else {
            self.0.transport
        }
    }

    /// Gives up RDMA for good, and continues at the same server's TCP address. Unanswered calls are
    /// sent again there, as after any broken connection. Of `config`, only `connect_timeout` and
    /// `tls` are used.
    pub fn switch_to_tcp(&self, addr: SocketAddr, config: &Config) {
        if !self.0.has_switched_to_tcp.swap(true, Ordering::Relaxed) {
            let connector = TcpConnector::new(addr, config);
            // If the channel is full or closed, the driver is stopping.
            let _ = self.0.commands.try_send(Command::UseTcp(connector));
        }
    }

    /// Lets no call fail from now on for want of a reply, as on a `hard` mount. The client goes on
    /// reconnecting and retransmitting for as long as a caller waits, and tells `log` of outages.
    pub fn make_hard(&self, log: Arc<OutageLog>) {
        _ = self.0.sender.status.hard.set(log);
    }

    /// Whether [`Self::make_hard`] has been called.
    pub fn is_hard(&self) -> bool {
        self.0.sender.status.hard.get().is_some()
    }

    /// Whether the server has stayed silent or could not be reached, and has not replied since.
    pub fn is_server_away(&self) -> bool {
        self.0.sender.status.is_server_away.load(Ordering::Relaxed)
    }

    /// Returns once the client has no connection.
    pub async fn disconnected(&self) {
        let mut is_connected = self.0.sender.status.is_connected.subscribe();
        _ = is_connected.wait_for(|is_connected| !is_connected).await;
    }

    /// Whether the first connection came from a TCP port below 1024.
    pub fn has_privileged_port(&self) -> bool {
        self.0.has_privileged_port
    }

    /// What the first connection negotiated, if it was over RDMA.
    pub fn negotiated(&self) -> Option<Negotiated> {
        self.0.negotiated
    }

    /// The longest callback, and the longest reply to one, with their RPC headers.
    pub fn callback_bytes_max(&self) -> usize {
        self.0.callback_bytes_max
    }

    /// How many connections have been made. When this changes, whatever the server had bound to the
    /// old connection, such as a backchannel, is lost.
    pub fn connections(&self) -> watch::Receiver<u64> {
        self.0.sender.status.connections.subscribe()
    }

    /// How many calls the transport lets us have outstanding: over RDMA, the server's last grant.
    pub fn credits(&self) -> usize {
        self.0.sender.status.credits.load(Ordering::Relaxed)
    }

    /// The RDMA provider's counters for the present connection, if it keeps any. Between two
    /// connections they are all zero.
    pub async fn counters(&self) -> Option<rdma::Counters> {
        // One query at a time leaves room in the channel for the other commands.
        let _only_query = self.0.counting.lock().await;
        let (sender, counters) = oneshot::channel();
        self.0.commands.send(Command::Count(sender)).await.ok()?;
        counters.await.ok()?
    }

    /// Drops the connection, and repeats its unanswered calls on a new one.
    pub async fn reconnect(&self) {
        // This fails only if the client is closed.
        _ = self.0.commands.send(Command::Reconnect).await;
    }

    /// Fails the calls under way and disconnects in order, for all clones.
    ///
    /// Call this before the process exits: nothing else tells an RDMA server that we are gone.
    pub async fn close(&self) {
        if let Some(kerberos) = &self.0.kerberos
            && !self.is_server_away()
        {
            kerberos.destroy(&self.0.sender).await;
        }
        // If the channel is closed, the driver has stopped already.
        let _ = self.0.commands.send(Command::Stop).await;
        self.0.commands.closed().await;
    }
}

/// How to reach a server.
#[derive(Clone, Debug)]
pub struct Config {
    /// What carries the calls.
    pub transport: Transport,
    /// The TLS that every TCP connection must use. RDMA has none.
    pub tls: Option<TlsConfig>,
    /// With this, each call that is given an AUTH_SYS credential is made with Kerberos instead.
    pub kerberos: Option<KerberosConfig>,
    /// For RDMA: the connection that names the server's ports, in place of those given here.
    pub control: Option<Arc<dyn Control>>,
    /// The server's UDP port, for software RoCE.
    pub udp_port: u16,
    /// The settings of software Omni-Path.
    pub opa: rdma::OpaConfig,
    /// How long one attempt to connect may take.
    pub connect_timeout: Duration,
    /// How long the server may be silent before calls fail. The client reconnects and retransmits
    /// after each third of this. While the server answers NULL calls, a slow call is waited for 15
    /// times as long, and at least 15 minutes. Time in which this process is suspended does not
    /// count.
    pub timeout: Duration,
    /// When RDMA chunks include XDR padding.
    pub padding: Padding,
    /// The most calls to have in flight, if fewer than the server allows.
    pub calls_max: Option<NonZeroUsize>,
    /// What answers the server's calls. Without it they are refused.
    pub callbacks: Option<Arc<dyn Callbacks>>,
    /// Whether the connection is driven by a thread of its own, which ends with the client.
    pub has_own_thread: bool,
}

/// How to protect a TCP connection.
#[derive(Clone, Debug)]
pub struct TlsConfig {
    /// What to show to the server, and what to expect of it.
    pub client: flitfs_tls::Client,
    /// The NULL procedure of a program on the server's port, which is called to ask for TLS.
    pub null: Procedure,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transport: Transport::Tcp,
            tls: None,
            kerberos: None,
            control: None,
            udp_port: rdma::Config::default().udp_port,
            opa: rdma::OpaConfig::default(),
            connect_timeout: Duration::from_secs(10),
            timeout: Duration::from_secs(60),
            padding: Padding::default(),
            calls_max: None,
            callbacks: None,
            has_own_thread: false,
        }
    }
}

/// How many calls may queue for the connection's window. Further callers wait to join the queue.
const REQUESTS_QUEUED_MAX: usize = 256;
