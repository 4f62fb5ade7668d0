//! Answers in place of rpcbind, for this server's programs alone.
//!
//! Anybody may call, so connections are limited in number and in lifetime. Over UDP no reply is
//! longer than its call, which makes the port useless for amplifying traffic.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use flitfs_nfs::Request;
use flitfs_nfs::rpcbind::{self, Dump, GetPort, IPPROTO_TCP, Mapping, UniversalAddress};
use flitfs_rpc::server::{Call, Demand, Listener, Origin, Peer, Program, Server, Service};
use flitfs_rpc::{Procedure, Refusal};
use flitfs_runtime::descriptor_limit;
use flitfs_xdr::{Decoder, Encode, List, Message};
use tokio::sync::watch;

use super::{AnnounceError, ProgramEntry, netid};

/// Keeps port 111 served until it is dropped.
pub(super) struct BuiltinRpcbind {
    listeners: Vec<Listener>,
    /// Dropping this sender ends the open connections.
    _serving: watch::Sender<()>,
}

impl BuiltinRpcbind {
    pub(super) fn start(
        server: &Server,
        addresses: &[IpAddr],
        entries: Vec<ProgramEntry>,
    ) -> Result<Self, AnnounceError> {
        let addrs = addresses.iter().map(|&ip| (ip, rpcbind::PORT).into());
        Self::listen(server, addrs, entries)
    }

    fn listen(
        server: &Server,
        addrs: impl Iterator<Item = SocketAddr>,
        entries: Vec<ProgramEntry>,
    ) -> Result<Self, AnnounceError> {
        let (_serving, serving) = watch::channel(());
        let service = Arc::new(RpcbindService { entries, serving });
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

struct RpcbindService {
    entries: Vec<ProgramEntry>,
    serving: watch::Receiver<()>,
}

impl Service for RpcbindService {
    /// The local address of a TCP connection. `None` for UDP.
    type Session = Option<IpAddr>;
    type Handler = ();

    fn programs(&self) -> &[Program<()>] {
        &[Program {
            number: rpcbind::PROGRAM,
            versions: 2..=4,
            transports: |_| true,
            handler: (),
        }]
    }

    async fn admit(&self, peer: &Peer) -> Option<Self::Session> {
        Some(match peer.origin {
            Origin::Tcp { local, .. } => Some(local.ip()),
            _ => None,
        })
    }

    async fn call(
        &self,
        &local: &Self::Session,
        (): (),
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        results.put(&answer(
            &self.entries,
            call.procedure,
            call.arguments,
            local,
        )?);
        Ok(())
    }

    fn demand(&self, _: &Self::Session, (): (), _: Procedure, _: Decoder<'_>) -> Demand {
        Demand::SMALL
    }

    async fn evicted(&self, _: &Self::Session) {
        _ = tokio::time::timeout(LIFETIME, self.serving.clone().changed()).await;
    }

    fn connections_max(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new((descriptor_limit() / 64).clamp(1, CONNECTIONS_MAX))
    }
}

fn answer(
    entries: &[ProgramEntry],
    procedure: Procedure,
    mut arguments: Decoder,
    local: Option<IpAddr>,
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
        (2, GetPort::NUMBER) => {
            let query: GetPort = arguments.decode()?;
            let port = port(query.program, "tcp").filter(|_| query.protocol == IPPROTO_TCP);
            u32::from(port.unwrap_or(0)).to_message()
        }
        // The answer is for the transport that the question came on (RFC 1833 §2.2.1).
        (3 | 4, GETADDR) => {
            let query: Mapping = arguments.decode()?;
            let addr = local.and_then(|ip| Some((ip, port(query.program, netid(ip))?).into()));
            let address = addr.map(UniversalAddress::format).unwrap_or_default();
            address.as_bytes().to_message()
        }
        (2, Dump::NUMBER) => {
            let on_ipv4 = entries.iter().filter(|entry| entry.netid == "tcp");
            let ports = on_ipv4.map(|entry| GetPort {
                port: entry.port.into(),
                ..GetPort::tcp(entry.program, entry.version)
            });
            List(ports.collect()).to_message()
        }
        (3 | 4, Dump::NUMBER) => {
            List(entries.iter().map(ProgramEntry::mapping).collect()).to_message()
        }
        _ => return Err(Refusal::ProcedureUnavailable),
    })
}

const NULL: u32 = 0;
const SET: u32 = rpcbind::Set::NUMBER;
const UNSET: u32 = rpcbind::Unset::NUMBER;
const GETADDR: u32 = rpcbind::GetAddr::<3>::NUMBER;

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

    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    fn entries() -> Vec<ProgramEntry> {
        ProgramEntry::all(&[LOOPBACK], 2049, true)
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

    fn results(request: impl Request, local: Option<IpAddr>) -> Vec<u8> {
        let arguments = encoded(&request);
        let results = answer(
            &entries(),
            procedure(&request),
            Decoder::new(&arguments),
            local,
        );
        results.unwrap().reduced().to_vec()
    }

    #[test]
    fn only_our_programs_have_a_port_and_only_on_tcp() {
        let port = |query| results(query, None);
        assert_eq!(port(GetPort::tcp(mount::PROGRAM, 3)), [0, 0, 8, 1]);
        assert_eq!(port(GetPort::tcp(100_021, 4)), [0; 4]);
        let on_udp = GetPort {
            protocol: 17,
            ..GetPort::tcp(v3::PROGRAM, 3)
        };
        assert_eq!(port(on_udp), [0; 4]);
        let query = GetAddr::<4>::new(v3::PROGRAM, 3, "tcp");
        assert_eq!(
            results(query, Some(LOOPBACK)),
            b"\0\0\0\x0d127.0.0.1.8.1\0\0\0"
        );
        assert_eq!(results(query, None), [0; 4]);
        assert_eq!(results(Set(entries()[0].mapping()), Some(LOOPBACK)), [0; 4]);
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
                Some(LOOPBACK),
            );
            assert_eq!(outcome, Err(Refusal::GarbageArguments));
        }
    }

    #[tokio::test]
    async fn the_builtin_rpcbind_serves_tcp_and_udp_until_it_is_dropped() {
        let server = Server::new().unwrap();
        let any_port = std::iter::once((LOOPBACK, 0).into());
        let builtin = BuiltinRpcbind::listen(&server, any_port, entries()).unwrap();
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
            3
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
        // The list would be longer than the call for it, so only the second call is answered.
        socket
            .send_to(header(1, procedure(&Dump)).reduced(), udp)
            .unwrap();
        socket
            .send_to(header(2, procedure(&query)).put(&query).reduced(), udp)
            .unwrap();
        let mut reply = [0; 512];
        assert_eq!(socket.recv(&mut reply).unwrap(), 28);
        assert_eq!((reply[3], &reply[24..28]), (2, &[0, 0, 8, 1][..]));

        drop(builtin);
        TcpListener::bind(tcp).unwrap();
        idle.set_read_timeout(Some(LIFETIME / 2)).unwrap();
        assert_eq!(idle.read(&mut reply).unwrap(), 0);
    }
}
