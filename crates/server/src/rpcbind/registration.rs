//! Keeps the server registered with this machine's rpcbind.
//!
//! Others change our entries. The kernel's lockd and rpc.statd replace those of the lock service when
//! they start, and remove them when they stop. An rpcbind that restarts may forget them all. So a
//! thread looks every few seconds, and registers each of our programs that nobody else has.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use flitfs_nfs::rpcbind::Mapping;
use flitfs_nfs::{mount, nlm, v3};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::system::{Listing, SystemRpcbind};
use super::{AnnounceError, LockService, ProgramEntry};

/// Withdraws the server's entries when it is dropped.
pub(super) struct Registration {
    /// The thread, and the sender whose drop ends it.
    running: Option<(JoinHandle<()>, oneshot::Sender<()>)>,
    lock_service: Arc<Mutex<LockService>>,
}

impl Registration {
    /// Registers `entries`. Returns `None` if no rpcbind is running.
    ///
    /// rpcbind may already have an entry for our port. It is either left from a server that was
    /// killed, or belongs to a server on another address. With `owns_port_everywhere` there can be
    /// no such other server, so only then do we withdraw that entry when we stop.
    pub(super) fn new(
        entries: &[ProgramEntry],
        tcp_port: u16,
        owns_port_everywhere: bool,
    ) -> Result<Option<Self>, AnnounceError> {
        let lock_service = Arc::new(Mutex::new(LockService::Announced));
        let registrar = Registrar {
            entries: entries.to_vec(),
            tcp_port,
            owned: Vec::from_iter(entries.iter().filter(|_| owns_port_everywhere).cloned()),
            missing: entries.to_vec(),
            lock_service: lock_service.clone(),
        };
        let (report, started) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        // The calling thread may already be in a runtime, so this one is made by its own thread.
        let run = move || match tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
        {
            Ok(runtime) => runtime.block_on(registrar.run(report, stopped)),
            Err(error) => _ = report.send(Err(error.into())),
        };
        let thread = thread::Builder::new()
            .name("flitfs-rpcbind".into())
            .spawn(run)?;
        let registration = Self {
            running: Some((thread, stop)),
            lock_service,
        };
        let is_running = started.recv().map_err(io::Error::other)??;
        Ok(is_running.then_some(registration))
    }

    pub(super) fn lock_service(&self) -> LockService {
        *self.lock_service.lock()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some((thread, stop)) = self.running.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

struct Registrar {
    entries: Vec<ProgramEntry>,
    tcp_port: u16,
    /// The entries to withdraw at the end.
    owned: Vec<ProgramEntry>,
    /// The entries that nobody had at the last look.
    missing: Vec<ProgramEntry>,
    lock_service: Arc<Mutex<LockService>>,
}

impl Registrar {
    /// Registers, and reports whether there is an rpcbind. Then keeps the entries until `stopped`.
    async fn run(
        mut self,
        report: mpsc::Sender<Result<bool, AnnounceError>>,
        stopped: oneshot::Receiver<()>,
    ) {
        let Some(rpcbind) = SystemRpcbind::connect().await else {
            _ = report.send(Ok(false));
            return;
        };
        let registered = self.register_first(&rpcbind).await;
        let is_taken = matches!(registered, Err(AnnounceError::Taken { .. }));
        _ = report.send(registered.map(|()| true));
        if is_taken {
            return;
        }
        tokio::select! {
            _ = stopped => {}
            () = self.keep_registered(rpcbind) => {}
        }
        if let Err(error) = self.withdraw().await {
            warn!("cannot withdraw from rpcbind: {error}");
        }
    }

    /// Registers, unless rpcbind has another NFS server.
    async fn register_first(&mut self, rpcbind: &SystemRpcbind) -> Result<(), AnnounceError> {
        let listing = rpcbind.dump().await.map_err(AnnounceError::Rpcbind)?;
        let present = listing.mappings().map_err(AnnounceError::Rpcbind)?;
        for program in [v3::PROGRAM, mount::PROGRAM] {
            if let Some(other) = other_server(&present, program, self.tcp_port) {
                return Err(AnnounceError::Taken {
                    program,
                    version: other.version,
                    port: other.address.port().unwrap_or(0),
                });
            }
        }
        let registered = self.register(rpcbind, &listing).await;
        registered.map_err(AnnounceError::Rpcbind)
    }

    async fn keep_registered(&mut self, mut rpcbind: SystemRpcbind) {
        loop {
            sleep(CHECK_INTERVAL).await;
            let mut listing = rpcbind.dump().await;
            if listing.is_err()
                && let Some(restarted) = SystemRpcbind::connect().await
            {
                rpcbind = restarted;
                listing = rpcbind.dump().await;
            }
            let Ok(listing) = listing else {
                self.note_lock_service(LockService::NoRpcbind);
                continue;
            };
            if let Err(error) = self.register(&rpcbind, &listing).await {
                debug!("cannot renew the registration with rpcbind: {error}");
            }
        }
    }

    /// Registers the entries that are missing now, and were at the last look too. lockd and statd
    /// remove our entry just before they set their own, and would fail if we came in between.
    async fn register(&mut self, rpcbind: &SystemRpcbind, listing: &Listing) -> io::Result<()> {
        let present = listing.mappings()?;
        let missed_before = mem::take(&mut self.missing);
        for entry in &self.entries {
            if entry.is_in(&present)
                || other_server(&present, entry.program, self.tcp_port).is_some()
            {
                continue;
            }
            if !missed_before.contains(entry) {
                self.missing.push(entry.clone());
                continue;
            }
            // A killed server may have had our TCP port, but another UDP port.
            if let Some(stale) = entry.find(&present) {
                rpcbind.unset(stale).await?;
            }
            if !self.owned.contains(entry) {
                self.owned.push(entry.clone());
            }
            rpcbind.set(entry.mapping()).await?;
        }
        if let Some(other) = other_server(&present, nlm::PROGRAM, self.tcp_port) {
            self.note_lock_service(LockService::Taken(other.address.port().unwrap_or(0)));
        } else if !self.missing.iter().any(|it| it.program == nlm::PROGRAM) {
            self.note_lock_service(LockService::Announced);
        }
        Ok(())
    }

    /// Records the state of the lock service, and logs it if it has changed.
    fn note_lock_service(&self, now: LockService) {
        let before = mem::replace(&mut *self.lock_service.lock(), now);
        match now {
            _ if mem::discriminant(&now) == mem::discriminant(&before) => {}
            LockService::Announced => {
                info!("rpcbind names this server again, so NFSv3 clients can lock files")
            }
            LockService::NoRpcbind => warn!(
                "rpcbind has stopped answering; until it is back, NFSv3 clients must name the \
                 ports and cannot lock files"
            ),
            LockService::Taken(port) => warn!(
                "NFSv3 clients cannot lock files: rpcbind sends them to port {port} for program \
                 {}. The kernel's lockd takes that program while nfsd runs, or while this machine \
                 has an NFSv3 mount without nolock",
                nlm::PROGRAM
            ),
        }
    }

    /// Withdraws our entries, except those that another server has replaced meanwhile.
    async fn withdraw(&self) -> io::Result<()> {
        let Some(rpcbind) = SystemRpcbind::connect().await else {
            return Ok(());
        };
        let listing = rpcbind.dump().await?;
        let present = listing.mappings()?;
        for entry in self.owned.iter().filter(|entry| entry.is_in(&present)) {
            rpcbind.unset(entry.mapping()).await?;
        }
        Ok(())
    }
}

/// A mapping which shows that `program` belongs to a server that does not have our `tcp_port`. A
/// mapping for UDP alone shows that only if the program has none at that port.
fn other_server<'a>(present: &[Mapping<'a>], program: u32, tcp_port: u16) -> Option<Mapping<'a>> {
    let of_program = || present.iter().filter(|mapping| mapping.program == program);
    let is_at_our_port = |mapping: &Mapping| mapping.address.port() == Some(tcp_port);
    let has_our_port = of_program().any(is_at_our_port);
    let mut others = of_program().filter(|mapping| !is_at_our_port(mapping));
    others
        .find(|mapping| !has_our_port || mapping.netid.starts_with(b"tcp"))
        .copied()
}

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
