//! Calls to the lock manager and the status monitor of a client, or of this machine.
//!
//! Each call asks the host's rpcbind for the port anew, because macOS starts those services on
//! demand. It leaves from the address that the client called, because that is how Linux tells which
//! server it is from.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use flitfs_nfs::rpcbind::{self, GetAddr, GetPort, UniversalAddress};
use flitfs_nfs::{Request, nlm};
use flitfs_rpc::client::{OneShot, Reply};
use flitfs_rpc::{Credential, Error, Procedure, SysCredential, Transport};
use flitfs_xdr::{Encode, Message};
use tokio::time::timeout;

use super::slots::{Slot, Slots};
use crate::state::NlmRoute;

pub(super) struct Remote {
    rpcbind_port: u16,
    /// Each call in flight has one socket.
    sockets: Slots,
}

/// A program whose port is known.
pub(super) struct Service {
    path: OneShot,
    _socket: Slot,
}

impl Remote {
    pub(super) fn new(rpcbind_port: u16) -> Self {
        Self {
            rpcbind_port,
            sockets: Slots::new(SOCKETS_MAX, HOST_SOCKETS_MAX),
        }
    }

    /// Finds the program of `R` at the client's end of `route`, on either transport.
    pub(super) async fn find<R: Request>(&self, route: NlmRoute) -> Result<Service, Error> {
        let transport = match route.transport {
            Transport::Udp => Transport::Tcp,
            _ => Transport::Udp,
        };
        match self.find_exactly::<R>(route).await {
            Err(_) => {
                self.find_exactly::<R>(NlmRoute { transport, ..route })
                    .await
            }
            found => found,
        }
    }

    /// Like [`Self::find`], but only on the transport of `route`.
    pub(super) async fn find_exactly<R: Request>(&self, route: NlmRoute) -> Result<Service, Error> {
        if self.rpcbind_port == 0 {
            return Err(io::Error::other("calls to other hosts are turned off").into());
        }
        let mut service = Service {
            path: OneShot {
                transport: route.transport,
                local: route.server,
                peer: route.client,
            },
            _socket: self.sockets.take(route.client.ip()).await,
        };
        service.path.peer.set_port(self.rpcbind_port);
        let port = service.look_up::<R>().await?.filter(|&port| port != 0);
        let unknown =
            || io::Error::new(ErrorKind::NotFound, "its rpcbind does not list the service");
        service.path.peer.set_port(port.ok_or_else(unknown)?);
        Ok(service)
    }

    /// Sends encoded results to a `_RES` procedure. If they are lost, the client asks again.
    pub(super) async fn respond(&self, route: NlmRoute, number: u32, results: &[u8]) {
        let responding = async {
            let lock_manager = self.find::<nlm::Null>(route).await?;
            lock_manager.send(number, &Encoded(results)).await
        };
        if let Err(error) = responding.await {
            tracing::debug!("cannot send NLM results to {}: {error}", route.client.ip());
        }
    }
}

impl Service {
    pub(super) fn port(&self) -> u16 {
        self.path.peer.port()
    }

    pub(super) async fn call<R: Request + Sync>(&self, request: &R) -> Result<Reply, Error> {
        let procedure = Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        };
        in_time(self.path.call(procedure, &root(), request)).await
    }

    /// Calls one of NLM's asynchronous procedures, to which some clients send no reply.
    pub(super) async fn send(
        &self,
        number: u32,
        arguments: &(impl Encode + Sync),
    ) -> Result<(), Error> {
        let procedure = Procedure {
            program: nlm::PROGRAM,
            version: nlm::VERSION,
            number,
        };
        in_time(self.path.send(procedure, &root(), arguments)).await
    }

    /// Asks this service, which is rpcbind, for the port of the program of `R`.
    async fn look_up<R: Request>(&self) -> Result<Option<u16>, Error> {
        let (protocol, netid) = match self.path.transport {
            Transport::Udp => (rpcbind::IPPROTO_UDP, "udp6"),
            _ => (rpcbind::IPPROTO_TCP, "tcp6"),
        };
        if let SocketAddr::V6(_) = self.path.peer {
            let query = GetAddr::<3>::new(R::PROGRAM, R::VERSION, netid);
            let reply = self.call(&query).await?;
            return Ok(reply.decode::<UniversalAddress>()?.port());
        }
        let query = GetPort {
            protocol,
            ..GetPort::tcp(R::PROGRAM, R::VERSION)
        };
        let port: u32 = self.call(&query).await?.decode()?;
        Ok(port.try_into().ok())
    }
}

/// Bytes that are XDR already.
struct Encoded<'a>(&'a [u8]);

impl Encode for Encoded<'_> {
    fn encode(&self, message: &mut Message) {
        message.put_fixed(self.0);
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(CALL_TIMEOUT, call).await.map_err(io::Error::from)?
}

/// The credential that Linux's lockd calls with.
fn root() -> Credential {
    Credential::Sys(SysCredential {
        uid: 0,
        gid: 0,
        groups: Default::default(),
    })
}

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const SOCKETS_MAX: usize = 128;
const HOST_SOCKETS_MAX: usize = 4;
