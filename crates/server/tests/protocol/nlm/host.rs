//! Hosts that take locks, each on a loopback address of its own.

use std::cell::Cell;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;

use bytes::Bytes;
use flitfs_nfs::nlm::{self, Holder, Netobj, Region, Status};
use flitfs_nfs::{Request, nsm, v3};
use flitfs_rpc::{CallHeader, Credential, Procedure, Refusal, ReplyHeader, SysCredential};
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Builder, IpNet, Server, Transport};
use flitfs_test_support::{TIMEOUT, eventually, read_record, record};
use flitfs_xdr::{Decoder, Encode};
use socket2::{Domain, Socket, Type};

use super::services::Services;
use crate::harness::{Client, builder, decode, procedure};

/// The hosts 127.0.0.x, whose rpcbind is on a port that they share. The first is the server's.
pub(crate) struct Network {
    pub(super) server_host: Services,
}

impl Network {
    pub(crate) fn new() -> Self {
        // The hosts that start later need the same port. The kernel hands out none in this range,
        // so only another network could take it, and that would have to bind it here first.
        let server_host = eventually(|| Services::start(address(1), fastrand::u16(21000..32768)));
        server_host.answers.lock().ports.clear();
        Self { server_host }
    }

    /// Lets a server admit these hosts and call them back.
    pub(crate) fn join(&self, builder: Builder) -> Builder {
        let hosts: IpNet = "127.0.0.0/24".parse().unwrap();
        builder.allow(hosts).rpcbind_port(self.rpcbind_port())
    }

    pub(crate) fn rpcbind_port(&self) -> u16 {
        self.server_host.port
    }

    /// The host 127.0.0.`number`, which is called `host<number>.example`.
    pub(crate) fn host(&self, number: u8, server: &Server, transport: Transport) -> Host {
        let ip = address(number);
        Host {
            name: format!("host{number}.example"),
            uid: 0,
            state: 1,
            xid: Cell::new(u32::from(number) << 16),
            services: Services::start(ip, self.server_host.port).unwrap(),
            connection: Connection::new(server, transport, (ip, 0).into()).unwrap(),
        }
    }
}

/// A server with one file, which anybody may write.
pub(super) struct Site {
    pub(super) server: Server,
    pub(super) network: Network,
    pub(super) file: File,
}

impl Site {
    pub(super) fn new() -> Self {
        Self::with(builder())
    }

    pub(super) fn with(builder: Builder) -> Self {
        let network = Network::new();
        let server = network.join(builder).start(Arc::new(MemoryFs::new()));
        let server = server.unwrap();
        Self {
            file: File::create(&server, "file", 0o666),
            server,
            network,
        }
    }

    /// Hosts with the numbers from 2 up.
    pub(super) fn hosts<const N: usize>(&self, transport: Transport) -> [Host; N] {
        std::array::from_fn(|index| self.network.host(index as u8 + 2, &self.server, transport))
    }
}

/// A file's handle.
#[derive(Clone, Copy)]
pub(crate) struct File(pub(super) &'static [u8]);

impl File {
    pub(crate) fn new(handle: &[u8]) -> Self {
        Self(handle.to_vec().leak())
    }

    pub(super) fn create(server: &Server, name: &str, mode: u32) -> Self {
        let root = Client::connect(server);
        Self::new(root.create(root.root(), name, mode).unwrap().as_bytes())
    }

    pub(super) fn handle(self) -> v3::Handle {
        v3::Handle::new(self.0).unwrap()
    }
}

pub(crate) struct Host {
    pub(super) name: String,
    pub(super) uid: u32,
    /// The NSM state that its LOCK calls claim.
    pub(super) state: i32,
    /// The XID of the next call.
    pub(super) xid: Cell<u32>,
    pub(super) services: Services,
    pub(super) connection: Connection,
}

/// An offset and a length.
type Range = (u64, u64);
pub(crate) const ALL: Range = (0, 0);

impl Host {
    /// Connects anew from `port`. Returns `None` if that is taken.
    pub(crate) fn reconnect(&mut self, server: &Server, port: u16) -> Option<()> {
        let (transport, local) = match &self.connection {
            Connection::Tcp(stream) => (Transport::Tcp, stream.local_addr()),
            Connection::Udp(socket) => (Transport::Udp, socket.local_addr()),
        };
        self.connection = Connection::new(server, transport, (local.unwrap().ip(), port).into())?;
        Some(())
    }

    pub(super) fn region(&self, file: File, (offset, length): Range) -> Region<'_> {
        Region {
            caller: Netobj(self.name.as_bytes()),
            file: Netobj(file.0),
            owner: Netobj(b"7@host"),
            svid: 7,
            offset,
            length,
        }
    }

    /// An exclusive LOCK that does not wait.
    pub(crate) fn lock_call(&self, file: File, range: Range) -> nlm::Lock<'_> {
        nlm::Lock {
            cookie: COOKIE,
            block: false,
            exclusive: true,
            region: self.region(file, range),
            reclaim: false,
            state: self.state,
        }
    }

    pub(crate) fn lock_with(
        &self,
        file: File,
        range: Range,
        change: impl FnOnce(&mut nlm::Lock<'_>),
    ) -> Status {
        let mut call = self.lock_call(file, range);
        change(&mut call);
        let results = self.request(call);
        assert_eq!(results.cookie, COOKIE);
        results.status
    }

    pub(crate) fn lock(&self, file: File, range: Range) -> Status {
        self.lock_with(file, range, |_| {})
    }

    pub(crate) fn lock_shared(&self, file: File, range: Range) -> Status {
        self.lock_with(file, range, |call| call.exclusive = false)
    }

    pub(crate) fn lock_blocking(&self, file: File, range: Range) -> Status {
        self.lock_with(file, range, |call| call.block = true)
    }

    pub(crate) fn reclaim(&self, file: File, range: Range) -> Status {
        // Linux leaves its state out of a reclaim.
        self.lock_with(file, range, |call| (call.reclaim, call.state) = (true, 0))
    }

    pub(crate) fn unlock(&self, file: File, range: Range) -> Status {
        let call = nlm::Unlock {
            cookie: COOKIE,
            region: self.region(file, range),
        };
        self.request(call).status
    }

    pub(super) fn cancel(&self, file: File, range: Range) -> Status {
        let call = nlm::Cancel {
            cookie: COOKIE,
            block: true,
            exclusive: true,
            region: self.region(file, range),
        };
        self.request(call).status
    }

    /// A lock that is in the way of an exclusive one.
    pub(crate) fn holder(&self, file: File, range: Range) -> Option<Holder<'static>> {
        let found = self.request(nlm::Test {
            cookie: COOKIE,
            exclusive: true,
            region: self.region(file, range),
        });
        assert!([Status::GRANTED, Status::DENIED].contains(&found.results.status));
        found.holder
    }

    pub(super) fn share_call(&self, file: File, access: u32, deny: u32) -> nlm::Share<'_> {
        nlm::Share {
            cookie: COOKIE,
            caller: Netobj(self.name.as_bytes()),
            file: Netobj(file.0),
            owner: Netobj(b"program"),
            deny,
            access,
            reclaim: false,
        }
    }

    pub(crate) fn share(&self, file: File, access: u32, deny: u32) -> Status {
        let call = self.share_call(file, access, deny);
        self.request(call).results.status
    }

    pub(crate) fn unshare(&self, file: File) -> Status {
        let call = nlm::Unshare(self.share_call(file, 0, 0));
        self.request(call).results.status
    }

    /// Waits for GRANTED, and returns its range.
    #[track_caller]
    pub(crate) fn granted(&self) -> Range {
        let call: nlm::Test = self.services.expect(nlm::PROGRAM, nlm::Granted::NUMBER);
        let range = (call.region.offset, call.region.length);
        assert_eq!(
            call.region,
            self.region(File::new(call.region.file.0), range)
        );
        range
    }

    /// Waits for the server's SM_NOTIFY, and returns its state.
    #[track_caller]
    pub(crate) fn notified(&self) -> i32 {
        let notice: nsm::Notify = self.services.expect(nsm::PROGRAM, nsm::Notify::NUMBER);
        assert_eq!(notice.host.0, b"127.0.0.1");
        notice.state
    }

    /// Takes the next NSM state, without telling anybody.
    pub(super) fn reboot(&mut self) {
        self.state += 2;
        self.services.answers.lock().nsm_state = self.state;
    }

    pub(super) fn notify(&self, name: &str, state: i32) {
        let host = Netobj(name.as_bytes());
        self.request(nsm::Notify { host, state });
    }

    pub(super) fn request<R: Request>(&self, request: R) -> R::Results<'static> {
        decode(self.call(procedure::<R>(), &request).unwrap())
    }

    /// Calls a procedure of NLM that has no results.
    pub(super) fn send(&self, number: u32, arguments: &impl Encode) {
        let procedure = Procedure {
            number,
            ..procedure::<nlm::Null>()
        };
        assert!(self.call(procedure, arguments).unwrap().is_empty());
    }

    pub(super) fn call(
        &self,
        procedure: Procedure,
        arguments: &impl Encode,
    ) -> Result<&'static Bytes, Refusal> {
        self.receive(self.transmit(procedure, arguments))
    }

    /// The status in the next reply, which must be to the call with this XID.
    pub(crate) fn finish_call(&self, xid: u32) -> Status {
        decode::<nlm::Results>(self.receive(xid).unwrap()).status
    }

    fn receive(&self, xid: u32) -> Result<&'static Bytes, Refusal> {
        let reply = self.connection.receive();
        let mut decoder = Decoder::new(&reply);
        let header: ReplyHeader = decoder.decode().unwrap();
        assert_eq!(header.xid, xid);
        header.status?;
        Ok(Box::leak(Box::new(reply.slice_ref(decoder.rest()))))
    }

    /// Makes a call without waiting for its reply, and returns its XID.
    pub(crate) fn start_call<R: Request>(&self, request: &R) -> u32 {
        self.transmit(procedure::<R>(), request)
    }

    /// Returns the call's XID.
    fn transmit(&self, procedure: Procedure, arguments: &impl Encode) -> u32 {
        let xid = self.xid.replace(self.xid.get() + 1);
        let credential = Credential::Sys(SysCredential {
            uid: self.uid,
            gid: self.uid,
            groups: Default::default(),
        });
        let header = CallHeader {
            xid,
            procedure,
            credential,
        };
        self.connection
            .send(header.to_message().put(arguments).reduced());
        xid
    }
}

pub(super) enum Connection {
    Tcp(TcpStream),
    Udp(UdpSocket),
}

impl Connection {
    fn new(server: &Server, transport: Transport, local: SocketAddr) -> Option<Self> {
        let (kind, port) = match transport {
            Transport::Udp => (Type::DGRAM, server.ports().mount_udp),
            _ => (Type::STREAM, server.ports().tcp),
        };
        let socket = Socket::new(Domain::IPV4, kind, None).unwrap();
        socket.bind(&local.into()).ok()?;
        let peer = SocketAddr::new(address(1), port);
        socket.connect(&peer.into()).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Some(match transport {
            Transport::Udp => Self::Udp(socket.into()),
            _ => {
                socket.set_tcp_nodelay(true).unwrap();
                Self::Tcp(socket.into())
            }
        })
    }

    fn send(&self, call: &[u8]) {
        match self {
            Self::Tcp(stream) => (&*stream).write_all(&record(call)).unwrap(),
            Self::Udp(socket) => _ = socket.send(call).unwrap(),
        }
    }

    fn receive(&self) -> Bytes {
        match self {
            Self::Tcp(stream) => read_record(stream).unwrap(),
            Self::Udp(socket) => {
                let mut reply = [0; 4096];
                let len = socket.recv(&mut reply).unwrap();
                Bytes::copy_from_slice(&reply[..len])
            }
        }
    }
}

fn address(number: u8) -> IpAddr {
    Ipv4Addr::new(127, 0, 0, number).into()
}

pub(super) const COOKIE: Netobj = Netobj(b"abcd");
pub(super) const TRANSPORTS: [Transport; 2] = [Transport::Tcp, Transport::Udp];
