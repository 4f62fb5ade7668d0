//! What rpcbind is to say about a server.

use std::net::IpAddr;

use flitfs_nfs::rpcbind::{Mapping, UniversalAddress};
use flitfs_rpc::Transport;
use flitfs_rpc::server::Program;

/// One registration: a version of a program, on TCP or UDP, over either IPv4 or IPv6.
#[derive(Clone, Eq, PartialEq)]
pub(super) struct ProgramEntry {
    pub(super) program: u32,
    pub(super) version: u32,
    pub(super) netid: &'static str,
    pub(super) port: u16,
    /// The wildcard address and the port, in universal form.
    address: String,
}

impl ProgramEntry {
    /// The entries of `programs`, for a server that has these ports on each of its `addresses`.
    pub(super) fn all<H>(
        programs: &[Program<H>],
        addresses: &[IpAddr],
        tcp_port: u16,
        udp_port: u16,
    ) -> Vec<Self> {
        let has_ipv4 = addresses
            .iter()
            .any(|ip| ip.is_ipv4() || ip.is_unspecified());
        let has_ipv6 = addresses.iter().any(IpAddr::is_ipv6);
        let wildcards = [
            has_ipv4.then_some(IpAddr::from([0u8; 4])),
            has_ipv6.then_some(IpAddr::from([0u8; 16])),
        ];
        let ports = [(Transport::Tcp, tcp_port), (Transport::Udp, udp_port)];
        let mut entries = Vec::new();
        for program in programs {
            for (transport, port) in ports {
                if !(program.transports)(transport) {
                    continue;
                }
                for ip in wildcards.into_iter().flatten() {
                    entries.extend(program.versions.clone().map(|version| Self {
                        program: program.number,
                        version,
                        netid: netid(transport, ip),
                        port,
                        address: UniversalAddress::format((ip, port).into()),
                    }));
                }
            }
        }
        entries
    }

    pub(super) fn mapping(&self) -> Mapping<'_> {
        Mapping {
            program: self.program,
            version: self.version,
            netid: self.netid.as_bytes(),
            address: UniversalAddress(self.address.as_bytes()),
            owner: b"flitfs",
        }
    }

    /// The mapping in `present` for this entry's program, version and transport, at whatever port.
    pub(super) fn find<'a>(&self, present: &[Mapping<'a>]) -> Option<Mapping<'a>> {
        let key = (self.program, self.version, self.netid.as_bytes());
        let is_same = |other: &&Mapping| (other.program, other.version, other.netid) == key;
        present.iter().find(is_same).copied()
    }

    pub(super) fn is_in(&self, present: &[Mapping]) -> bool {
        self.find(present)
            .is_some_and(|mapping| mapping.address.port() == Some(self.port))
    }
}

/// rpcbind's name for TCP or UDP in the family of `ip` (RFC 5665 §5.1).
pub(super) fn netid(transport: Transport, ip: IpAddr) -> &'static str {
    match (transport, ip) {
        (Transport::Udp, IpAddr::V4(_)) => "udp",
        (Transport::Udp, IpAddr::V6(_)) => "udp6",
        (_, IpAddr::V4(_)) => "tcp",
        (_, IpAddr::V6(_)) => "tcp6",
    }
}
