//! Calls to this machine's rpcbind, which accepts registrations only on its Unix socket.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use flitfs_nfs::Request;
use flitfs_nfs::rpcbind::{self, Dump, Mapping, Set, Unset};
use flitfs_rpc::client::{Client, Config, Reply, ReplySize};
use flitfs_rpc::{Credential, PAYLOAD_BYTES_MAX, Procedure};
use flitfs_xdr::List;
use tokio::net::TcpStream;

pub(super) struct SystemRpcbind(Client);

/// What rpcbind had registered at one moment.
pub(super) struct Listing(Reply);

impl SystemRpcbind {
    /// Connects to the rpcbind of this network namespace. The Unix socket could belong to the
    /// rpcbind of another namespace, so this first checks that port 111 is open here.
    pub(super) async fn connect() -> Option<Self> {
        let probe = TcpStream::connect((Ipv4Addr::LOCALHOST, rpcbind::PORT));
        tokio::time::timeout(TIMEOUT, probe).await.ok()?.ok()?;
        let config = Config {
            timeout: TIMEOUT,
            ..Config::default()
        };
        for socket in SOCKETS {
            if let Ok(client) = Client::connect_unix(Path::new(socket), config.clone()).await {
                return Some(Self(client));
            }
        }
        None
    }

    pub(super) async fn dump(&self) -> io::Result<Listing> {
        self.call(&Dump).await.map(Listing)
    }

    pub(super) async fn set(&self, mapping: Mapping<'_>) -> io::Result<()> {
        let reply = self.call(&Set(mapping)).await?;
        if reply.decode().map_err(io::Error::other)? {
            Ok(())
        } else {
            Err(io::Error::other("it refused"))
        }
    }

    pub(super) async fn unset(&self, mapping: Mapping<'_>) -> io::Result<()> {
        self.call(&Unset(mapping)).await.map(drop)
    }

    async fn call<R: Request>(&self, request: &R) -> io::Result<Reply> {
        let procedure = Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        };
        let reply_size = ReplySize::new(PAYLOAD_BYTES_MAX);
        let calling = self
            .0
            .call(procedure, &Credential::None, request, reply_size);
        tokio::time::timeout(TIMEOUT, calling)
            .await?
            .map_err(io::Error::other)
    }
}

impl Listing {
    pub(super) fn mappings(&self) -> io::Result<Vec<Mapping<'_>>> {
        let List(mappings) = self.0.decode().map_err(io::Error::other)?;
        Ok(mappings)
    }
}

const SOCKETS: [&str; 2] = ["/run/rpcbind.sock", "/var/run/rpcbind.sock"];
const TIMEOUT: Duration = Duration::from_secs(10);
