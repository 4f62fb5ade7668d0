//! Answers in place of rpcbind, for this server's programs alone.
//!
//! Anybody may call, so connections are limited in number and in lifetime. Over UDP only a host
//! that has an export gets a reply that is longer than its call, which makes the port useless for
//! amplifying traffic.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use flitfs_nfs::Request;
use flitfs_nfs::rpcbind::{
    self, Dump, GetPort, IPPROTO_TCP, IPPROTO_UDP, Mapping, UniversalAddress,
};
use flitfs_rpc::server::{Call, Demand, Listener, Origin, Peer, Program, Server, Service};
use flitfs_rpc::{Procedure, Refusal, Transport};
use flitfs_runtime::descriptor_limit;
use flitfs_xdr::{Decoder, Encode, List, Message};
use tokio::sync::watch;

use super::AnnounceError;
use super::entry::{ProgramEntry, netid};

/// Keeps port 111 served until it is dropped.
pub(super) struct BuiltinRpcbind {
    listeners: Vec<Listener>,
    /// Dropping this sender ends the open connections.
    _serving: watch::Sender<()>,
}

impl BuiltinRpcbind {
    /// Answers with `entries`, and with those of rpcbind itself, which `rpcinfo` asks for first.
    /// `nfs` says which hosts are known.
    pub(super) fn start(
        server: &Server,
        nfs: Arc<impl Service>,
        addresses: &[IpAddr],
        entries: Vec<ProgramEntry>,
    ) -> Result<Self, AnnounceError> {
        let own = ProgramEntry::all(PROGRAMS, addresses, rpcbind::PORT, rpcbind::PORT);
        let addrs = addresses.iter().map(|&ip| (ip, rpcbind::PORT).into());
        Self::listen(server, nfs, addrs, [own, entries].concat())
    }

    fn listen(
        server: &Server,
        nfs: Arc<impl Service>,
        addrs: impl Iterator<Item = SocketAddr>,
        entries: Vec<ProgramEntry>,
    ) -> Result<Self, AnnounceError> {
        let (_serving, serving) = watch::channel(());
        let service = Arc::new(RpcbindService {
            nfs,
            entries,
            serving,
        });
        let mut builtin = Self {
            listeners: Vec::new(),
            _serving,
        };
        for addr in addrs {
            let failed = |source| AnnounceError::Port { addr, source };
            let tcp = server.listen_tcp(service.clone(), addr);
            builtin.listeners.push(tcp.map_err(failed)?);
            let udp = server.listen_udp(service.clone(), addr);
            builtin.listeners.push(udp.map_err(failed)?);
        }
        Ok(builtin)
    }
}

impl Drop for BuiltinRpcbind {
    fn drop(&mut self) {
        self.listeners.drain(..).for_each(Listener::close);
    }
}

struct RpcbindService<S> {
    nfs: Arc<S>,
    entries: Vec<ProgramEntry>,
    serving: watch::Receiver<()>,
}

impl<S: Service> Service for RpcbindService<S> {
    type Session = Peer;
    type Handler = ();

    fn programs(&self) -> &[Program<()>] {
        PROGRAMS
    }

    async fn admit(&self, peer: &Peer) -> Option<Peer> {
        Some(*peer)
    }

    async fn is_known_host(&self, peer: &Peer) -> bool {
        match self.nfs.admit(peer).await {
            Some(session) => self.nfs.is_known_host(&session).await,
            None => false,
        }
    }

    async fn call(
        &self,
        peer: &Peer,
        (): (),
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        let (Origin::Tcp { local, .. } | Origin::Udp { local, .. }) = peer.origin else {
            return Err(Refusal::ProgramUnavailable);
        };
        let via = (peer.transport, local.ip().to_canonical());
        results.put(&answer(&self.entries, call.procedure, call.arguments, via)?);
        Ok(())
    }

    fn demand(&self, _: &Self::Session, (): (), _: Procedure, _: Decoder<'_>) -> Demand {
        Demand {
            account: None,
            reply_bytes: self.entries.len() * MAPPING_BYTES_MAX,
        }
    }

    async fn evicted(&self, _: &Self::Session) {
        _ = tokio::time::timeout(LIFETIME, self.serving.clone().changed()).await;
    }

    fn connections_max(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new((descriptor_limit() / 64).clamp(1, CONNECTIONS_MAX))
    }
}

/// Answers a call that came on `transport` to the address `local`.
fn answer(
    entries: &[ProgramEntry],
    procedure: Procedure,
    mut arguments: Decoder,
    (transport, local): (Transport, IpAddr),
) -> Result<Message, Refusal> {
    // Like rpcbind, ignore the version that is asked for, so that the program itself can tell the
    // client which versions it has.
    let port = |program, netid| {
        let is_wanted = |entry: &&ProgramEntry| entry.program == program && entry.netid == netid;
        entries.iter().find(is_wanted).map(|entry| entry.port)
    };
    Ok(match (procedure.version, procedure.number) {
        (_, NULL) => Message::new(),
        (_, SET | UNSET) => false.to_message(),
        // These are broadcast, and only a host that forwards them may reply (RFC 1833 §2.2.1).
        (_, CALLIT) => return Err(Refusal::Dropped),
        (2, GetPort::NUMBER) => {
            let query: GetPort = arguments.decode()?;
            let known = PROTOCOLS
                .iter()
                .find(|(_, protocol)| *protocol == query.protocol);
            let port = known.and_then(|&(netid, _)| port(query.program, netid));
            u32::from(port.unwrap_or(0)).to_message()
        }
        // The answer is for the transport that the question came on (RFC 1833 §2.2.1).
        (3 | 4, GETADDR) | (4, GETVERSADDR) => {
            let query: Mapping = arguments.decode()?;
            let is_asked = |entry: &ProgramEntry| {
                (entry.program, entry.version) == (query.program, query.version)
            };
            let port = port(query.program, netid(transport, local))
                .filter(|_| procedure.number == GETADDR || entries.iter().any(is_asked));
            let address = port.map(|port| UniversalAddress::format((local, port).into()));
            address.unwrap_or_default().as_bytes().to_message()
        }
        (2, Dump::NUMBER) => {
            let on_ipv4 = entries.iter().filter_map(|entry| {
                let &(_, protocol) = PROTOCOLS.iter().find(|(netid, _)| *netid == entry.netid)?;
                Some(GetPort {
                    program: entry.program,
                    version: entry.version,
                    protocol,
                    port: entry.port.into(),
                })
            });
            List(on_ipv4.collect()).to_message()
        }
        (3 | 4, Dump::NUMBER) => {
            List(entries.iter().map(ProgramEntry::mapping).collect()).to_message()
        }
        _ => return Err(Refusal::ProcedureUnavailable),
    })
}

const PROGRAMS: &[Program<()>] = &[Program {
    number: rpcbind::PROGRAM,
    versions: 2..=4,
    transports: |_| true,
    handler: (),
}];
/// The transports that version 2 knows, and its numbers for them.
const PROTOCOLS: [(&str, u32); 2] = [("tcp", IPPROTO_TCP), ("udp", IPPROTO_UDP)];

const NULL: u32 = 0;
const SET: u32 = rpcbind::Set::NUMBER;
const UNSET: u32 = rpcbind::Unset::NUMBER;
const GETADDR: u32 = rpcbind::GetAddr::<3>::NUMBER;
/// Version 4 calls it BCAST.
const CALLIT: u32 = 5;
/// Like GETADDR, but for that very version.
const GETVERSADDR: u32 = 9;

/// The most that an entry takes in the results of DUMP.
const MAPPING_BYTES_MAX: usize = 64;
const CONNECTIONS_MAX: usize = 256;
const LIFETIME: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};

    use bytes::Bytes;
    use flitfs_nfs::rpcbind::{GetAddr, Set};
    use flitfs_nfs::{mount, v3};
    use flitfs_rpc::client::{Client, Config, ReplySize};
    use flitfs_rpc::{CallHeader, Credential};

    use super::*;
    use crate::service::NfsService;

    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    fn service() -> Arc<NfsService> {
        let fs = Arc::new(flitfs_fs::MemoryFs::new());
        Arc::new(crate::Server::builder().secure(true).service(fs).unwrap())
    }

    fn entries() -> Vec<ProgramEntry> {
        ProgramEntry::all(service().programs(), &[LOOPBACK], 2049, 2050)
    }

    fn procedure<R: Request>(_: &R) -> Procedure {
        Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        }
    }

    fn encoded(request: &impl Request) -> Bytes {
        request.to_message().into_bytes().unwrap()
    }

    fn results(request: impl Request, transport: Transport) -> Vec<u8> {
        let arguments = encoded(&request);
        let results = answer(
            &entries(),
            procedure(&request),
            Decoder::new(&arguments),
            (transport, LOOPBACK),
        );
        results.unwrap().reduced().to_vec()
    }

    #[test]
    fn a_program_has_a_port_on_each_transport_that_serves_it() {
        let port = |query| results(query, Transport::Udp);
        let on_udp = |program| GetPort {
            protocol: IPPROTO_UDP,
            ..GetPort::tcp(program, 3)
        };
        assert_eq!(port(GetPort::tcp(mount::PROGRAM, 3)), [0, 0, 8, 1]);
        assert_eq!(port(on_udp(mount::PROGRAM)), [0, 0, 8, 2]);
        assert_eq!(port(on_udp(v3::PROGRAM)), [0; 4]);
        assert_eq!(port(GetPort::tcp(100_011, 1)), [0; 4]);
        let query = GetAddr::<4>::new(v3::PROGRAM, 3, "tcp");
        assert_eq!(
            results(query, Transport::Tcp),
            b"\0\0\0\x0d127.0.0.1.8.1\0\0\0"
        );
        assert_eq!(results(query, Transport::Udp), [0; 4]);
        assert_eq!(results(Set(entries()[0].mapping()), Transport::Tcp), [0; 4]);
    }

    #[test]
    fn arguments_that_are_cut_short_are_refused() {
        let query = GetAddr::<3>::new(v3::PROGRAM, 3, "tcp");
        for len in 0..encoded(&query).len() {
            let arguments = encoded(&query).slice(..len);
            let outcome = answer(
                &entries(),
                procedure(&query),
                Decoder::new(&arguments),
                (Transport::Tcp, LOOPBACK),
            );
            assert_eq!(outcome, Err(Refusal::GarbageArguments));
        }
    }

    #[tokio::test]
    async fn the_builtin_rpcbind_serves_tcp_and_udp_until_it_is_dropped() {
        let server = Server::new().unwrap();
        let any_port = std::iter::once((LOOPBACK, 0).into());
        let builtin = BuiltinRpcbind::listen(&server, service(), any_port, entries()).unwrap();
        let [tcp, udp] = [0, 1].map(|at| builtin.listeners[at].local_addr());

        let mut idle = TcpStream::connect(tcp).unwrap();
        let client = Client::connect(tcp, Config::default()).await.unwrap();
        let dump = client.call(
            procedure(&Dump),
            &Credential::None,
            &Dump,
            ReplySize::new(512),
        );
        assert_eq!(
            dump.await
                .unwrap()
                .decode::<List<Mapping>>()
                .unwrap()
                .0
                .len(),
            entries().len()
        );

        let socket = UdpSocket::bind((LOOPBACK, 0)).unwrap();
        let query = GetPort::tcp(v3::PROGRAM, 3);
        let header = |xid, procedure| {
            let credential = Credential::None;
            CallHeader {
                xid,
                procedure,
                credential,
            }
            .to_message()
        };
        let broadcast = Procedure {
            number: CALLIT,
            ..procedure(&query)
        };
        socket.send_to(header(1, broadcast).reduced(), udp).unwrap();
        socket
            .send_to(header(2, procedure(&query)).put(&query).reduced(), udp)
            .unwrap();
        let mut reply = [0; 4096];
        assert_eq!(socket.recv(&mut reply).unwrap(), 28);
        assert_eq!((reply[3], &reply[24..28]), (2, &[0, 0, 8, 1][..]));
        // The serving user is known, although `secure` refuses its port.
        let dump = header(3, procedure(&Dump));
        socket.send_to(dump.reduced(), udp).unwrap();
        assert!(socket.recv(&mut reply).unwrap() > dump.len());

        drop(builtin);
        TcpListener::bind(tcp).unwrap();
        idle.set_read_timeout(Some(LIFETIME / 2)).unwrap();
        assert_eq!(idle.read(&mut reply).unwrap(), 0);
    }
}
