//! Tells clients the server's port through rpcbind (RFC 1833). The server registers with the
//! machine's rpcbind, or else answers on port 111 itself.

mod builtin;
mod registration;

use std::io;
use std::net::{IpAddr, SocketAddr};

use flitfs_nfs::rpcbind::{Mapping, UniversalAddress};
use flitfs_nfs::{mount, v3, v4};

use self::builtin::BuiltinRpcbind;
use self::registration::Registration;
use crate::Server;

/// While this exists, `showmount` and NFSv3 mounts can find the server without being told its port.
#[must_use = "the server is withdrawn when this is dropped"]
pub struct Announcement(Mechanism);

enum Mechanism {
    Registration { _held: Registration },
    BuiltinRpcbind { _held: BuiltinRpcbind },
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
        let entries = ProgramEntry::all(self.addresses(), self.ports().tcp, self.serves_tcp);
        let owns_port_everywhere = self.addresses().iter().any(IpAddr::is_unspecified);
        let mechanism = match Registration::new(&entries, owns_port_everywhere)? {
            Some(registration) => Mechanism::Registration {
                _held: registration,
            },
            None => {
                let builtin = BuiltinRpcbind::start(self.rpc(), self.addresses(), entries)?;
                Mechanism::BuiltinRpcbind { _held: builtin }
            }
        };
        Ok(Announcement(mechanism))
    }
}

impl Announcement {
    /// Whether the server is registered with rpcbind, rather than answering in its place.
    pub fn is_registration(&self) -> bool {
        matches!(self.0, Mechanism::Registration { .. })
    }
}

/// One registration: a version of a program, on TCP over either IPv4 or IPv6.
#[derive(Clone)]
struct ProgramEntry {
    program: u32,
    version: u32,
    netid: &'static str,
    port: u16,
    /// The wildcard address and the port, in universal form.
    address: String,
}

impl ProgramEntry {
    fn all(addresses: &[IpAddr], port: u16, has_nfs: bool) -> Vec<Self> {
        let nfs = [(v3::PROGRAM, v3::VERSION), (v4::PROGRAM, v4::VERSION)];
        let nfs = nfs.into_iter().filter(|_| has_nfs);
        let has_ipv4 = addresses
            .iter()
            .any(|ip| ip.is_ipv4() || ip.is_unspecified());
        let has_ipv6 = addresses.iter().any(IpAddr::is_ipv6);
        let wildcards = [
            has_ipv4.then_some(IpAddr::from([0u8; 4])),
            has_ipv6.then_some(IpAddr::from([0u8; 16])),
        ];
        let on_each = |(program, version)| {
            wildcards.into_iter().flatten().map(move |ip| Self {
                program,
                version,
                netid: netid(ip),
                port,
                address: UniversalAddress::format((ip, port).into()),
            })
        };
        let programs = nfs.chain([(mount::PROGRAM, mount::VERSION)]);
        programs.flat_map(on_each).collect()
    }

    fn mapping(&self) -> Mapping<'_> {
        Mapping {
            program: self.program,
            version: self.version,
            netid: self.netid.as_bytes(),
            address: UniversalAddress(self.address.as_bytes()),
            owner: b"flitfs",
        }
    }
}

fn netid(ip: IpAddr) -> &'static str {
    if ip.is_ipv4() { "tcp" } else { "tcp6" }
}
