//! Registers with a running rpcbind, which takes that only on its Unix socket.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bytes::Bytes;
use flitfs_nfs::rpcbind::{self, Dump, Mapping, Set, Unset};
use flitfs_nfs::{Request, mount, v3};
use flitfs_rpc::{CallHeader, Credential, Procedure, ReplyHeader};
use flitfs_xdr::{Decode, Decoder, Encode, List};

use super::{AnnounceError, LAST_FRAGMENT, Service, record};

/// The services that are to be withdrawn when this is dropped.
pub(super) struct Registration(Vec<Service>);

/// Reaches the rpcbind of this network namespace. The socket alone could be another one's.
pub(super) fn connect() -> Option<UnixStream> {
    TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, rpcbind::PORT).into(), TIMEOUT).ok()?;
    let stream = SOCKETS.iter().find_map(|it| UnixStream::connect(it).ok())?;
    stream.set_read_timeout(Some(TIMEOUT)).ok()?;
    Some(stream)
}

impl Registration {
    /// An entry for our own port is left from a server that was killed, or is that of one on another
    /// address. It becomes ours to withdraw only if we `has_port_alone`.
    pub(super) fn new(
        rpcbind: &UnixStream,
        services: Vec<Service>,
        has_port_alone: bool,
    ) -> Result<Self, AnnounceError> {
        let dump = call(rpcbind, &Dump).map_err(AnnounceError::Rpcbind)?;
        let List::<Mapping>(present) = decode(&dump).map_err(AnnounceError::Rpcbind)?;
        let is_nfs = |it: &&Mapping| [v3::PROGRAM, mount::PROGRAM].contains(&it.program);
        let is_foreign = |it: &&Mapping| it.address.port() != Some(services[0].port);
        if let Some(other) = present.iter().filter(is_nfs).find(is_foreign) {
            return Err(AnnounceError::Taken {
                program: other.program,
                version: other.version,
                port: other.address.port().unwrap_or(0),
            });
        }
        let mut registration = Self(Vec::new());
        for service in services {
            let is_new = !present.iter().any(|it| is_same(it, &service));
            if is_new {
                set(rpcbind, &service).map_err(AnnounceError::Rpcbind)?;
            }
            (registration.0).extend((is_new || has_port_alone).then_some(service));
        }
        Ok(registration)
    }

    /// Leaves what another server has put in our place meanwhile.
    fn withdraw(&self, rpcbind: &UnixStream) -> io::Result<()> {
        let dump = call(rpcbind, &Dump)?;
        let List::<Mapping>(present) = decode(&dump)?;
        for service in &self.0 {
            let is_ours =
                |it: &Mapping| is_same(it, service) && it.address.port() == Some(service.port);
            if present.iter().any(is_ours) {
                call(rpcbind, &Unset(service.mapping()))?;
            }
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(Err(error)) = connect().map(|rpcbind| self.withdraw(&rpcbind)) {
            tracing::warn!("cannot withdraw from rpcbind: {error}");
        }
    }
}

fn is_same(mapping: &Mapping, service: &Service) -> bool {
    (mapping.program, mapping.version, mapping.netid)
        == (service.program, service.version, service.netid.as_bytes())
}

fn set(rpcbind: &UnixStream, service: &Service) -> io::Result<()> {
    let is_set: bool = decode(&call(rpcbind, &Set(service.mapping()))?)?;
    (is_set.then_some(())).ok_or_else(|| io::Error::other("it refused"))
}

/// Returns the encoded results.
fn call<R: Request>(mut rpcbind: &UnixStream, request: &R) -> io::Result<Bytes> {
    let header = CallHeader {
        xid: 1,
        procedure: Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        },
        credential: Credential::None,
    };
    rpcbind.write_all(&record(header.to_message().put(request).reduced()))?;
    let (mut reply, mut mark) = (Vec::new(), [0; 4]);
    while u32::from_be_bytes(mark) & LAST_FRAGMENT == 0 {
        rpcbind.read_exact(&mut mark)?;
        let start = reply.len();
        let end = start + (u32::from_be_bytes(mark) & !LAST_FRAGMENT) as usize;
        if end > REPLY_BYTES_MAX {
            return Err(io::Error::other("its reply is too long"));
        }
        reply.resize(end, 0);
        rpcbind.read_exact(&mut reply[start..])?;
    }
    let reply = Bytes::from(reply);
    let mut decoder = Decoder::new(&reply);
    let header: ReplyHeader = decoder.decode().map_err(io::Error::other)?;
    header.status.map_err(io::Error::other)?;
    Ok(reply.slice_ref(decoder.rest()))
}

fn decode<'a, T: Decode<'a>>(results: &'a Bytes) -> io::Result<T> {
    Decoder::new(results).decode().map_err(io::Error::other)
}

const SOCKETS: [&str; 2] = ["/run/rpcbind.sock", "/var/run/rpcbind.sock"];
const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_BYTES_MAX: usize = 1 << 20;
