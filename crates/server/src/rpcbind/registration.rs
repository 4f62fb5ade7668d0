//! Registers with a running rpcbind, which accepts registrations only on its Unix socket.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;
use std::{io, panic, thread};

use flitfs_nfs::rpcbind::{self, Dump, Mapping, Set, Unset};
use flitfs_nfs::{Request, mount, v3};
use flitfs_rpc::client::{Client, Config, Reply, ReplySize};
use flitfs_rpc::{Credential, PAYLOAD_BYTES_MAX, Procedure};
use flitfs_xdr::List;
use tokio::net::TcpStream;

use super::{AnnounceError, ProgramEntry};

/// The entries that are to be withdrawn when this is dropped.
pub(super) struct Registration(Vec<ProgramEntry>);

impl Registration {
    /// Registers `entries`. Returns `None` if no rpcbind is running.
    ///
    /// rpcbind may already have an entry for our port. It is either left from a server that was
    /// killed, or belongs to a server on another address. With `owns_port_everywhere` there can be
    /// no such other server, so only then do we withdraw that entry when we stop.
    pub(super) fn new(
        entries: &[ProgramEntry],
        owns_port_everywhere: bool,
    ) -> Result<Option<Self>, AnnounceError> {
        let mut registration = Self(Vec::new());
        let is_running = block_on(async {
            let Some(rpcbind) = connect().await else {
                return Ok(false);
            };
            registration
                .register(&rpcbind, entries, owns_port_everywhere)
                .await
                .map(|()| true)
        })??;
        Ok(is_running.then_some(registration))
    }

    async fn register(
        &mut self,
        rpcbind: &Client,
        entries: &[ProgramEntry],
        owns_port_everywhere: bool,
    ) -> Result<(), AnnounceError> {
        let dump = call(rpcbind, &Dump).await.map_err(AnnounceError::Rpcbind)?;
        let present = mappings(&dump).map_err(AnnounceError::Rpcbind)?;
        let is_nfs = |mapping: &&Mapping| [v3::PROGRAM, mount::PROGRAM].contains(&mapping.program);
        let is_foreign = |mapping: &&Mapping| mapping.address.port() != Some(entries[0].port);
        if let Some(other) = present.iter().filter(is_nfs).find(is_foreign) {
            return Err(AnnounceError::Taken {
                program: other.program,
                version: other.version,
                port: other.address.port().unwrap_or(0),
            });
        }
        for entry in entries {
            let is_new = !present.iter().any(|mapping| is_same(mapping, entry));
            if is_new {
                set(rpcbind, entry).await.map_err(AnnounceError::Rpcbind)?;
            }
            if is_new || owns_port_everywhere {
                self.0.push(entry.clone());
            }
        }
        Ok(())
    }

    /// Withdraws our entries, except those that another server has replaced meanwhile.
    async fn withdraw(&self, rpcbind: &Client) -> io::Result<()> {
        let dump = call(rpcbind, &Dump).await?;
        let present = mappings(&dump)?;
        for entry in &self.0 {
            let is_ours = |mapping: &Mapping| {
                is_same(mapping, entry) && mapping.address.port() == Some(entry.port)
            };
            if present.iter().any(is_ours) {
                call(rpcbind, &Unset(entry.mapping())).await?;
            }
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.0.is_empty() {
            return;
        }
        let withdrawing = async {
            match connect().await {
                Some(rpcbind) => self.withdraw(&rpcbind).await,
                None => Ok(()),
            }
        };
        if let Err(error) = block_on(withdrawing).flatten() {
            tracing::warn!("cannot withdraw from rpcbind: {error}");
        }
    }
}

/// Runs `work` on a thread of its own, because the calling thread may already be in a runtime.
fn block_on<T: Send>(work: impl Future<Output = T> + Send) -> io::Result<T> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        Ok(runtime.block_on(work))
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, run)?;
        thread
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

/// Connects to the rpcbind of this network namespace. The Unix socket could belong to the rpcbind
/// of another namespace, so this first checks that port 111 is open here.
async fn connect() -> Option<Client> {
    let probe = TcpStream::connect((Ipv4Addr::LOCALHOST, rpcbind::PORT));
    tokio::time::timeout(TIMEOUT, probe).await.ok()?.ok()?;
    let config = Config {
        timeout: TIMEOUT,
        ..Config::default()
    };
    for socket in SOCKETS {
        if let Ok(client) = Client::connect_unix(Path::new(socket), config.clone()).await {
            return Some(client);
        }
    }
    None
}

fn is_same(mapping: &Mapping, entry: &ProgramEntry) -> bool {
    (mapping.program, mapping.version, mapping.netid)
        == (entry.program, entry.version, entry.netid.as_bytes())
}

async fn set(rpcbind: &Client, entry: &ProgramEntry) -> io::Result<()> {
    let reply = call(rpcbind, &Set(entry.mapping())).await?;
    if reply.decode().map_err(io::Error::other)? {
        Ok(())
    } else {
        Err(io::Error::other("it refused"))
    }
}

async fn call<R: Request>(rpcbind: &Client, request: &R) -> io::Result<Reply> {
    let procedure = Procedure {
        program: R::PROGRAM,
        version: R::VERSION,
        number: R::NUMBER,
    };
    let reply_size = ReplySize::new(PAYLOAD_BYTES_MAX);
    let calling = rpcbind.call(procedure, &Credential::None, request, reply_size);
    tokio::time::timeout(TIMEOUT, calling)
        .await?
        .map_err(io::Error::other)
}

fn mappings(dump: &Reply) -> io::Result<Vec<Mapping<'_>>> {
    let List(mappings) = dump.decode().map_err(io::Error::other)?;
    Ok(mappings)
}

const SOCKETS: [&str; 2] = ["/run/rpcbind.sock", "/var/run/rpcbind.sock"];
const TIMEOUT: Duration = Duration::from_secs(10);
