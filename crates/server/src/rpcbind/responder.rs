//! Answers in place of rpcbind, for this server's programs alone.
//!
//! Over UDP no reply is longer than its call, so the port is of no use for amplifying traffic.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use flitfs_nfs::Request;
use flitfs_nfs::rpcbind::{self, Dump, GetPort, IPPROTO_TCP, Mapping, UniversalAddress};
use flitfs_rpc::{CallHeader, Procedure, Refusal, ReplyHeader};
use flitfs_xdr::{Decoder, Encode, List, Message};
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::oneshot;
use tokio::task::JoinHandle as Task;
use tokio::time::{sleep, timeout};

use super::{AnnounceError, LAST_FRAGMENT, Service, netid, record};

/// A thread that answers until this is dropped.
pub(super) struct Responder(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Responder {
    pub(super) fn start(
        addresses: &[IpAddr],
        services: Vec<Service>,
    ) -> Result<Self, AnnounceError> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let (runtime, services) = (builder.enable_all().build()?, Arc::<[_]>::from(services));
        let entered = runtime.enter();
        for &ip in addresses {
            let addr = SocketAddr::new(ip, rpcbind::PORT);
            let (tcp, udp) = bind(addr).map_err(|source| AnnounceError::Port { addr, source })?;
            runtime.spawn(accept(tcp, services.clone()));
            runtime.spawn(serve_datagrams(udp, services.clone()));
        }
        drop(entered);
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("flitfs-rpcbind".to_owned());
        let thread = thread.spawn(move || _ = runtime.block_on(stopped))?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

fn bind(addr: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let open = |kind: Type| {
        let socket = Socket::new(Domain::for_address(addr), kind.nonblocking(), None)?;
        if addr.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // On UDP this would share the port with whoever has it.
        socket.set_reuse_address(kind == Type::STREAM)?;
        socket.bind(&addr.into()).map(|()| socket)
    };
    let (tcp, udp) = (open(Type::STREAM)?, open(Type::DGRAM)?);
    tcp.listen(CONNECTIONS_MAX as i32)?;
    let tcp = TcpListener::from_std(tcp.into())?;
    Ok((tcp, UdpSocket::from_std(udp.into())?))
}

/// A newcomer takes the place of the oldest connection, so that idle ones keep nobody out.
async fn accept(listener: TcpListener, services: Arc<[Service]>) {
    let mut tasks: Vec<Task<_>> = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        tasks.retain(|task| !task.is_finished());
        if tasks.len() == CONNECTIONS_MAX {
            tasks.remove(0).abort();
        }
        let serving = timeout(LIFETIME, serve_stream(stream, services.clone()));
        tasks.push(tokio::spawn(serving));
    }
}

async fn serve_stream(mut stream: TcpStream, services: Arc<[Service]>) -> Option<()> {
    let local = stream.local_addr().ok()?.ip().to_canonical();
    loop {
        // No call of this protocol is long enough to be sent in fragments.
        let len = (stream.read_u32().await.ok()? ^ LAST_FRAGMENT) as usize;
        let mut call = (len <= CALL_BYTES_MAX).then(|| vec![0; len])?;
        stream.read_exact(&mut call).await.ok()?;
        let reply = answer(&services, &call.into(), Some(local))?;
        stream.write_all(&record(reply.reduced())).await.ok()?;
    }
}

async fn serve_datagrams(socket: UdpSocket, services: Arc<[Service]>) {
    let mut call = [0; CALL_BYTES_MAX];
    loop {
        if let Ok((len, peer)) = socket.recv_from(&mut call).await
            && let Some(reply) = answer(&services, &Bytes::copy_from_slice(&call[..len]), None)
            && reply.len() <= len
        {
            _ = socket.send_to(reply.reduced(), peer).await;
        }
    }
}

/// `local` is the address that a call over TCP came to.
fn answer(services: &[Service], call: &Bytes, local: Option<IpAddr>) -> Option<Message> {
    let mut arguments = Decoder::new(call);
    let CallHeader { xid, procedure, .. } = match CallHeader::decode(&mut arguments).ok()? {
        Ok(header) => header,
        Err(refusal) => return Some(refusal.to_message()),
    };
    let results = run(services, procedure, arguments, local);
    let status = results.as_ref().map(drop).map_err(|&refusal| refusal);
    let mut reply = ReplyHeader { xid, status }.to_message();
    reply.put(&results.unwrap_or_else(|_| Message::new()));
    Some(reply)
}

fn run(
    services: &[Service],
    procedure: Procedure,
    mut arguments: Decoder,
    local: Option<IpAddr>,
) -> Result<Message, Refusal> {
    if procedure.program != rpcbind::PROGRAM {
        return Err(Refusal::ProgramUnavailable);
    }
    let garbage = |_| Refusal::GarbageArguments;
    // Like rpcbind, this gives any version's port, so that the program can say which it has.
    let port = |program, netid| {
        let is_it = |it: &&Service| it.program == program && it.netid == netid;
        services.iter().find(is_it).map(|it| it.port)
    };
    Ok(match (procedure.version, procedure.number) {
        (2..=4, NULL) => Message::new(),
        (2..=4, SET | UNSET) => false.to_message(),
        (2, GetPort::NUMBER) => {
            let query: GetPort = arguments.decode().map_err(garbage)?;
            let port = port(query.program, "tcp").filter(|_| query.protocol == IPPROTO_TCP);
            u32::from(port.unwrap_or(0)).to_message()
        }
        // The answer is for the transport that the question came on (RFC 1833 §2.2.1).
        (3 | 4, GETADDR) => {
            let query: Mapping = arguments.decode().map_err(garbage)?;
            let addr = local.and_then(|ip| Some((ip, port(query.program, netid(ip))?).into()));
            let address = addr.map(UniversalAddress::spell).unwrap_or_default();
            address.as_bytes().to_message()
        }
        (2, Dump::NUMBER) => {
            let on_ipv4 = services.iter().filter(|it| it.netid == "tcp");
            let ports = on_ipv4.map(|it| GetPort {
                port: it.port.into(),
                ..GetPort::tcp(it.program, it.version)
            });
            List(ports.collect()).to_message()
        }
        (3 | 4, Dump::NUMBER) => List(services.iter().map(Service::mapping).collect()).to_message(),
        (2..=4, _) => return Err(Refusal::ProcedureUnavailable),
        _ => return Err(Refusal::ProgramMismatch { low: 2, high: 4 }),
    })
}

const NULL: u32 = 0;
const SET: u32 = rpcbind::Set::NUMBER;
const UNSET: u32 = rpcbind::Unset::NUMBER;
const GETADDR: u32 = rpcbind::GetAddr::<3>::NUMBER;

const CALL_BYTES_MAX: usize = 2048;
const CONNECTIONS_MAX: usize = 256;
const LIFETIME: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[cfg(test)]
mod tests {
    use flitfs_nfs::rpcbind::{GetAddr, Set};
    use flitfs_nfs::{mount, v3};
    use flitfs_rpc::Credential;

    use super::*;

    const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

    fn services() -> Vec<Service> {
        Service::all(&[HERE], 2049, true)
    }

    fn call<R: Request>(request: &R) -> Bytes {
        let procedure = Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        };
        let (xid, credential) = (7, Credential::None);
        let mut call = CallHeader {
            xid,
            procedure,
            credential,
        }
        .to_message();
        call.put(request);
        call.into_bytes().unwrap()
    }

    fn results(request: impl Request, local: Option<IpAddr>) -> Vec<u8> {
        let reply = answer(&services(), &call(&request), local).unwrap();
        reply.reduced()[24..].to_vec()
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
        assert_eq!(results(query, Some(HERE)), b"\0\0\0\x0d192.0.2.1.8.1\0\0\0");
        assert_eq!(results(query, None), [0; 4]);
        assert_eq!(results(Set(services()[0].mapping()), Some(HERE)), [0; 4]);
    }

    #[test]
    fn a_call_that_is_cut_short_is_ignored_or_refused() {
        let call = call(&GetAddr::<3>::new(v3::PROGRAM, 3, "tcp"));
        for len in 0..call.len() {
            if let Some(reply) = answer(&services(), &call.slice(..len), Some(HERE)) {
                let reply = reply.into_bytes().unwrap();
                let header: ReplyHeader = Decoder::new(&reply).decode().unwrap();
                assert!(header.status.is_err());
            }
        }
    }
}
