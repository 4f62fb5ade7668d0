//! Tells clients the server's port through rpcbind (RFC 1833). The server registers with the
//! machine's rpcbind, or else answers on port 111 itself.

mod builtin;
mod entry;
mod registration;
mod system;

use std::io;
use std::net::{IpAddr, SocketAddr};

use flitfs_rpc::server::Service;

use self::builtin::BuiltinRpcbind;
use self::entry::ProgramEntry;
use self::registration::Registration;
use crate::Server;

/// While this exists, `showmount` and NFSv3 mounts can find the server without being told its port,
/// and NFSv3 clients can find its lock service.
#[must_use = "the server is withdrawn when this is dropped"]
pub struct Announcement(Mechanism);

enum Mechanism {
    Registration(Registration),
    BuiltinRpcbind { _held: BuiltinRpcbind },
}

/// Whether rpcbind sends NFSv3 clients to this server's lock service. If not, they cannot lock.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LockService {
    /// It does.
    Announced,
    /// rpcbind has stopped, or does not answer.
    NoRpcbind,
    /// It sends them to this port of another lock service. The kernel's lockd takes that place
    /// while this machine has an NFSv3 mount with locks.
    Taken(u16),
}

/// Why a server cannot be found through port 111.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AnnounceError {
    /// Another NFS server is registered, and was left alone.
    #[error("rpcbind has another server's program {program}, version {version}, on port {port}")]
    Taken {
        /// NFS or MOUNT.
        program: u32,
        /// The version of the program.
        version: u32,
        /// The port of the other server.
        port: u16,
    },
    /// rpcbind is running, but the registration failed.
    #[error("cannot register with rpcbind")]
    Rpcbind(#[source] io::Error),
    /// No rpcbind is running, and port 111 cannot be bound.
    #[error("no rpcbind is running, and {addr} cannot be bound")]
    Port {
        /// The address.
        addr: SocketAddr,
        /// The cause.
        source: io::Error,
    },
    /// The system could not provide a thread or a descriptor.
    #[error("cannot look for rpcbind")]
    System(#[from] io::Error),
}

impl Server {
    /// Registers with this machine's rpcbind. If none is running, the server answers on port 111 of
    /// its own addresses, which needs privilege. Another server's registration is never replaced.
    pub fn announce(&self) -> Result<Announcement, AnnounceError> {
        let (addresses, ports) = (self.addresses(), self.ports());
        let programs = self.service().programs();
        let entries = ProgramEntry::all(programs, addresses, ports.tcp, ports.mount_udp);
        let owns_port_everywhere = addresses.iter().any(IpAddr::is_unspecified);
        let mechanism = match Registration::new(&entries, ports.tcp, owns_port_everywhere)? {
            Some(registration) => Mechanism::Registration(registration),
            None => {
                let service = self.service().clone();
                let builtin = BuiltinRpcbind::start(self.rpc(), service, addresses, entries)?;
                Mechanism::BuiltinRpcbind { _held: builtin }
            }
        };
        Ok(Announcement(mechanism))
    }
}

impl Announcement {
    /// Whether the server is registered with rpcbind, rather than answering in its place.
    pub fn is_registration(&self) -> bool {
        matches!(self.0, Mechanism::Registration(_))
    }

    /// Whether NFSv3 clients could find the lock service at the last look, a few seconds ago at
    /// most.
    pub fn lock_service(&self) -> LockService {
        match &self.0 {
            Mechanism::Registration(registration) => registration.lock_service(),
            Mechanism::BuiltinRpcbind { .. } => LockService::Announced,
        }
    }
}
