//! The calls of the port mapper and rpcbind (RFC 1833) that find and register a program's port.

use std::net::{IpAddr, SocketAddr};

use flitfs_xdr::{Decode, Encode, List};

use crate::request::requests;

/// The RPC program number, shared by every version.
pub const PROGRAM: u32 = 100_000;
/// The well-known port.
pub const PORT: u16 = 111;
/// The value of [`GetPort::protocol`] for TCP.
pub const IPPROTO_TCP: u32 = 6;
/// The value of [`GetPort::protocol`] for UDP.
pub const IPPROTO_UDP: u32 = 17;

requests! { 2; 3: GetPort => u32; }
requests! { 3;
    1: Set<'_> => bool;
    2: Unset<'_> => bool;
    3: GetAddr<'_, 3> => UniversalAddress<'r>;
    4: Dump => List<Mapping<'r>>;
}
requests! { 4; 3: GetAddr<'_, 4> => UniversalAddress<'r>; }

/// GETPORT (version 2, IPv4 only) returns a program's port, or 0 if it has none.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct GetPort {
    /// The program sought.
    pub program: u32,
    /// Its version.
    pub version: u32,
    /// The IP protocol.
    pub protocol: u32,
    /// Ignored in a query.
    pub port: u32,
}

impl GetPort {
    /// Asks for a program's TCP port.
    pub fn tcp(program: u32, version: u32) -> Self {
        Self {
            program,
            version,
            protocol: IPPROTO_TCP,
            port: 0,
        }
    }
}

/// GETADDR, in rpcbind version `V` (3 or 4), returns a program's address.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct GetAddr<'a, const V: u32> {
    /// The program sought.
    pub program: u32,
    /// Its version.
    pub version: u32,
    /// The transport, such as `tcp` or `tcp6`.
    pub netid: &'a [u8],
    /// Ignored in a query.
    pub address: UniversalAddress<'a>,
    /// Ignored in a query.
    pub owner: &'a [u8],
}

impl<'a, const V: u32> GetAddr<'a, V> {
    /// Asks for a program's address on the transport `netid`.
    pub fn new(program: u32, version: u32, netid: &'a str) -> Self {
        Self {
            program,
            version,
            netid: netid.as_bytes(),
            address: UniversalAddress(b""),
            owner: b"",
        }
    }
}

/// Where a version of a program is served on one transport.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Mapping<'a> {
    /// The program.
    pub program: u32,
    /// Its version.
    pub version: u32,
    /// The transport, such as `tcp` or `tcp6`.
    pub netid: &'a [u8],
    /// The address and port.
    pub address: UniversalAddress<'a>,
    /// Who registered it.
    pub owner: &'a [u8],
}

/// SET registers a program. It fails if that version has an address on that transport already.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Set<'a>(pub Mapping<'a>);

/// UNSET withdraws a program from a transport, whatever its address there.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Unset<'a>(pub Mapping<'a>);

/// DUMP lists all that is registered.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Dump;

/// An IP address followed by the two bytes of a port, as in `::1.8.1` (RFC 5665 §5.2.3).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct UniversalAddress<'a>(pub &'a [u8]);

impl UniversalAddress<'_> {
    /// The text that stands for `addr`.
    pub fn format(addr: SocketAddr) -> String {
        let [high, low] = addr.port().to_be_bytes();
        format!("{}.{high}.{low}", addr.ip())
    }

    /// The IP address.
    pub fn ip(self) -> Option<IpAddr> {
        str::from_utf8(self.0)
            .ok()?
            .rsplitn(3, '.')
            .nth(2)?
            .parse()
            .ok()
    }

    /// The port. There is none in the empty address, which stands for an unregistered program.
    pub fn port(self) -> Option<u16> {
        let mut parts = str::from_utf8(self.0).ok()?.rsplit('.');
        let mut byte = || parts.next()?.parse().ok();
        Some(u16::from_le_bytes([byte()?, byte()?]))
    }
}
