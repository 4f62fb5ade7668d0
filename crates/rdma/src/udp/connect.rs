//! The active side, and its choice of a UDP port.
//!
//! A standard RoCE server sends its answers to UDP port 4791, which only one socket for each
//! address can bind. A flitfs server answers a flitfs client at whichever port the client sent
//! from. We cannot tell the two kinds apart in advance, so we send the request from port 4791, on a
//! socket that all connections of the process share. A standard server accepts. A flitfs server
//! rejects with "port redirect", and we release port 4791 and ask again from an ephemeral port.
//!
//! We use an ephemeral port from the start if the server is on this host, if port 4791 is taken, or
//! on Omni-Path, where every server is flitfs.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use flitfs_runtime::Spin;
use parking_lot::Mutex;
use tokio::runtime;

use super::Framing;
use super::channel::UdpChannel;
use super::connection::UdpConnection;
use super::driver::{self, Driver};
use super::endpoint::{Endpoint, SharedEndpoint};
use super::socket::{self, Socket};
use crate::addr::Path;
use crate::config::Config;
use crate::connection::Connection;
use crate::error::{Error, RejectReason};
use crate::ib::Mtu;
use crate::ib::cm::message::Route;
use crate::ib::packet::Service;

pub(crate) async fn connect(
    framing: Framing,
    server: SocketAddr,
    config: &Config,
    private_data: &[u8],
) -> Result<Connection, Error> {
    let mut udp_addr = server;
    udp_addr.set_port(framing.udp_port(config));
    let (path, mtu) = socket::route(framing, udp_addr)?;
    let mut attempt = ConnectAttempt {
        framing,
        server,
        path,
        mtu: mtu.ok_or(Error::PathMtuTooSmall)?,
        config: config.clone(),
    };
    let mut standard = path.source;
    standard.set_port(config.udp_port);
    let mut wants_standard = framing.is_standard() && path.source.ip() != path.destination.ip();
    let mut is_taken = false;
    let start = Instant::now();
    loop {
        attempt.config.connect_timeout = config.connect_timeout.saturating_sub(start.elapsed());
        let shared = if wants_standard {
            attempt.on_shared_socket(standard)?
        } else {
            None
        };
        if wants_standard && shared.is_none() {
            // Only a flitfs server can answer now, and it would not take long.
            attempt.config.connect_timeout = attempt.config.connect_timeout.min(TAKEN_TIMEOUT);
            is_taken = true;
        }
        let channel = shared.map_or_else(|| attempt.on_own_socket(), Ok)?;
        channel.change(|connection| {
            connection
                .cm
                .connect(attempt.route(connection), private_data, Instant::now())
        })?;
        match poll_fn(|cx| channel.poll_connected(cx)).await {
            Ok(()) => return Ok(channel.into_connection()),
            Err(Error::Rejected(RejectReason::PORT_REDIRECT)) if wants_standard => {
                wants_standard = false
            }
            Err(error @ Error::Rejected(RejectReason::BAD_MTU)) => {
                attempt.mtu = Mtu::within(attempt.mtu.bytes() - 1).ok_or(error)?;
            }
            Err(Error::ConnectTimeout { .. }) if is_taken => {
                return Err(Error::ReplyPortTaken { addr: standard });
            }
            Err(Error::ConnectTimeout { .. }) => {
                return Err(Error::ConnectTimeout {
                    after: config.connect_timeout,
                });
            }
            Err(error) => return Err(error),
        }
    }
}

struct ConnectAttempt {
    framing: Framing,
    server: SocketAddr,
    /// The path to the server's UDP port. Its source port is still 0.
    path: Path,
    mtu: Mtu,
    config: Config,
}

impl ConnectAttempt {
    fn route(&self, connection: &UdpConnection) -> Route {
        let destination = connection.path.destination.ip();
        Route {
            source: connection.path.source,
            destination,
            port: Some(self.server.port()),
            mtu: Some(connection.cm.mtu()),
            service: Some(Service::of(&self.config)),
        }
    }

    /// A connection on a new socket with an ephemeral port, driven by the caller's runtime.
    fn on_own_socket(&self) -> Result<UdpChannel, Error> {
        let socket = Socket::bind(self.framing, self.path.source, 1)?.remove(0);
        let endpoint = driver::register(socket, &runtime::Handle::current())?;
        tokio::spawn(Driver::single(&endpoint, Spin::ADAPTIVE).run());
        self.on_endpoint(endpoint).ok_or(Error::LoopStopped)
    }

    /// A connection on the process's shared socket at `addr`. `None` if another socket has that
    /// address.
    fn on_shared_socket(&self, addr: SocketAddr) -> Result<Option<UdpChannel>, Error> {
        let mut shared = SharedSockets::of_process().bound.lock();
        shared.retain(|(_, endpoint)| endpoint.strong_count() > 0);
        let mut known = shared.iter().filter(|(bound, _)| *bound == addr);
        if let Some(channel) = known.find_map(|(_, endpoint)| self.on_endpoint(endpoint.upgrade()?))
        {
            return Ok(Some(channel));
        }
        let endpoint = match Socket::bind(self.framing, addr, 1) {
            Ok(mut sockets) => drive_on_own_thread(sockets.remove(0))?,
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        shared.push((addr, Arc::downgrade(&endpoint)));
        Ok(self.on_endpoint(endpoint))
    }

    fn on_endpoint(&self, endpoint: SharedEndpoint) -> Option<UdpChannel> {
        let qpn = {
            let mut endpoint = endpoint.lock();
            let source = endpoint.registered.as_ref()?.socket().local_addr();
            let is_shared = self.framing.is_standard() && source.port() == self.config.udp_port;
            let mtu = if is_shared {
                self.mtu.min(endpoint.shares.mtu_for_standard_peer())
            } else {
                self.mtu
            };
            endpoint
                .insert(
                    Path {
                        source,
                        ..self.path
                    },
                    self.framing.initial_link_address(&self.config),
                    mtu,
                    &self.config,
                )?
                .0
        };
        Some(UdpChannel {
            endpoint,
            qpn,
            peer_addr: self.server,
        })
    }
}

/// The sockets that the connections of one process share.
struct SharedSockets {
    pid: u32,
    bound: Mutex<Vec<(SocketAddr, Weak<Mutex<Endpoint>>)>>,
    /// The table of a forked child. The child cannot use ours, because it lacks the threads that
    /// drive these sockets, and that may hold the lock.
    of_child: OnceLock<Box<Self>>,
}

impl SharedSockets {
    fn of_process() -> &'static Self {
        static FIRST: OnceLock<Box<SharedSockets>> = OnceLock::new();
        let mut next = &FIRST;
        let pid = std::process::id();
        loop {
            let sockets = next.get_or_init(|| {
                Box::new(Self {
                    pid,
                    bound: Mutex::default(),
                    of_child: OnceLock::new(),
                })
            });
            if sockets.pid == pid {
                return sockets;
            }
            next = &sockets.of_child;
        }
    }
}

/// Starts a thread to drive a shared socket, which must not depend on the runtime of whichever
/// connection came first. The thread ends when the socket closes.
fn drive_on_own_thread(socket: Socket) -> Result<SharedEndpoint, Error> {
    let (sender, receiver) = mpsc::channel();
    let serve = move || {
        let started = runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .and_then(|runtime| Ok((driver::register(socket, runtime.handle())?, runtime)));
        match started {
            Ok((endpoint, runtime)) => {
                // Spinning would only keep the lock from the threads that have work to post.
                let driver = Driver::single(&endpoint, Spin::NEVER);
                if sender.send(Ok(endpoint)).is_ok() {
                    runtime.block_on(driver.run());
                }
            }
            Err(error) => drop(sender.send(Err(error))),
        }
    };
    thread::Builder::new()
        .name("flitfs-roce".into())
        .spawn(serve)?;
    Ok(receiver.recv().map_err(|_| Error::LoopStopped)??)
}

const TAKEN_TIMEOUT: Duration = Duration::from_secs(2);
