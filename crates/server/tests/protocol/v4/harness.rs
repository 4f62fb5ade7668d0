//! A blocking NFSv4 client, over any transport, that leaves each operation to the test.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use flitfs_nfs::v3;
use flitfs_nfs::v4::{self, *};
use flitfs_rpc::client::{self, Config, Delivery, ReplySize};
use flitfs_rpc::{Credential, PAYLOAD_BYTES_MAX, Procedure, SysCredential};
use flitfs_server::fs::{LocalFs, StateDir};
use flitfs_server::{Builder, Server, Transport, User};
use flitfs_xdr::{self as xdr, Decode, Decoder, Encode, Message};
use tempfile::TempDir;
use tokio::runtime;

use crate::harness::{Client, builder};

/// Serves an empty file system, and connects to it as root in both versions.
pub(crate) fn start() -> (Server, Client, Session) {
    start_with(builder())
}

pub(crate) fn start_with(builder: Builder) -> (Server, Client, Session) {
    let (server, v3) = crate::harness::start(builder);
    let session = Session::new(Connection::tcp(&server));
    (server, v3, session)
}

/// A real directory, served to this process's user.
pub(crate) struct DiskExport {
    pub(crate) session: Session,
    pub(crate) server: Server,
    pub(crate) dir: TempDir,
    _state: TempDir,
}

impl DiskExport {
    pub(crate) fn new() -> Self {
        let [dir, state] = [(); 2].map(|()| TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let handles = StateDir::open(dir.path(), Some(state.path()), true).unwrap();
        let fs = LocalFs::open(dir.path(), handles).unwrap();
        let server = builder().start(Arc::new(fs)).unwrap();
        let mut session = Session::new(Connection::tcp(&server));
        session.connection.claim(User::current().uid);
        Self {
            session,
            server,
            dir,
            _state: state,
        }
    }

    /// Makes a file behind the server's back.
    pub(crate) fn file(&self, name: &str, contents: &[u8]) -> Handle {
        std::fs::write(self.dir.path().join(name), contents).unwrap();
        self.session.lookup(self.session.root(), name).unwrap()
    }
}

/// The handle that NFSv4 has for the same file.
pub(crate) fn fh(handle: v3::Handle) -> Handle {
    Handle::new(handle.as_bytes()).unwrap()
}

pub(crate) fn read(offset: u64, count: u32) -> Read {
    Read {
        stateid: Stateid::ANONYMOUS,
        offset,
        count,
    }
}

pub(crate) fn mode(mode: u32) -> Attributes<'static> {
    Attributes {
        mode: Some(mode),
        ..Default::default()
    }
}

pub(crate) fn write(offset: u64, data: &[u8]) -> Write {
    Write {
        stateid: Stateid::ANONYMOUS,
        offset,
        stable: Stability::Unstable,
        data: Bytes::copy_from_slice(data).into(),
    }
}

pub(crate) fn list(cookie: u64, maxcount: u32, attributes: Bitmap) -> ReadDir {
    ReadDir {
        cookie,
        verifier: [0; 8],
        dircount: 0,
        maxcount,
        attributes,
    }
}

/// A new `run` means that the client has restarted.
pub(crate) fn set_client_id(name: &str, run: u8) -> SetClientId<'_> {
    SetClientId {
        verifier: [run; 8],
        owner: name.as_bytes(),
        callback_program: callback::PROGRAM,
        callback_address: ClientAddress {
            netid: b"tcp",
            address: b"0.0.0.0.0.0",
        },
        callback_ident: 1,
    }
}

/// The operations of one COMPOUND.
#[derive(Clone)]
pub(crate) struct Ops {
    message: Message,
    count: u32,
    reply_size: ReplySize,
}

impl Ops {
    pub(crate) fn new() -> Self {
        Self {
            message: Message::new(),
            count: 0,
            reply_size: ReplySize::new(512),
        }
    }

    /// Starts with a PUTFH.
    pub(crate) fn on(file: Handle) -> Self {
        Self::new().op(PutFh(file))
    }

    pub(crate) fn op<O: Operation>(self, operation: O) -> Self {
        self.raw(O::OPCODE, &operation)
    }

    pub(crate) fn raw(mut self, opcode: Opcode, arguments: &impl Encode) -> Self {
        self.message.put(&opcode).put(arguments);
        self.count += 1;
        self
    }

    /// Offers a Write chunk for the next READ or READLINK, if the call goes over RDMA.
    pub(crate) fn chunk(mut self, bytes: usize) -> Self {
        self.reply_size = self.reply_size.with_bulk(bytes);
        self
    }

    /// Puts the operation `first` before these.
    pub(crate) fn after(mut self, first: impl Operation) -> Self {
        let mut message = Self::new().op(first).message;
        message.put(&self.message);
        self.message = message;
        self.count += 1;
        self
    }

    /// The arguments of a COMPOUND of these operations.
    pub(crate) fn encode(&self, minor_version: u32) -> Message {
        let header = Compound {
            tag: TAG,
            minor_version,
            count: self.count,
        };
        let mut message = header.to_message();
        message.put(&self.message);
        message
    }
}

/// A reply, to be read from its first results to its last.
pub(crate) struct Results {
    pub(crate) header: CompoundResults<'static>,
    pub(crate) delivery: Option<Delivery>,
    pub(crate) rest: Decoder<'static>,
}

impl Results {
    pub(crate) fn status(&self) -> Result<(), Status> {
        self.header.status.0
    }

    #[track_caller]
    pub(crate) fn next<O: Operation>(&mut self) -> Result<O::Ok<'static>, Status> {
        let OpResult { opcode, status } = self.rest.decode().unwrap();
        assert_eq!(opcode, O::OPCODE);
        status.0.map(|()| self.rest.decode().unwrap())
    }

    /// Passes over the results of an operation that must have succeeded.
    #[track_caller]
    pub(crate) fn skip<O: Operation>(&mut self) -> &mut Self {
        self.next::<O>().unwrap();
        self
    }
}

/// Takes the decoder itself out of a reply.
struct Rest<'a>(Decoder<'a>);

impl<'a> Decode<'a> for Rest<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, xdr::Error> {
        Ok(Self(decoder.clone()))
    }
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) rpc: client::Client,
    pub(crate) credential: Credential,
    pub(crate) minor_version: u32,
}

impl Connection {
    pub(crate) fn tcp(server: &Server) -> Self {
        Self::new(server, Config::default())
    }

    /// Connects as root. The ports come from `server`.
    pub(crate) fn new(server: &Server, mut config: Config) -> Self {
        let ports = server.ports();
        let port = match config.transport {
            Transport::Tcp | Transport::Udp => ports.tcp,
            Transport::Rdma(_) => ports.rdma.unwrap(),
        };
        config.udp_port = ports.udp.unwrap_or(0);
        let addr = SocketAddr::new(server.addresses()[0], port);
        let mut connection = Self {
            rpc: block_on(client::Client::connect(addr, config)).unwrap(),
            credential: Credential::None,
            minor_version: 2,
        };
        connection.claim(0);
        connection
    }

    /// Claims to be `uid` from now on, with a primary group of that number.
    pub(crate) fn claim(&mut self, uid: u32) {
        self.credential = Credential::Sys(SysCredential {
            uid,
            gid: uid,
            groups: Default::default(),
        });
    }

    /// The reply is leaked, so that what is decoded can borrow from it.
    pub(crate) fn try_run(&self, ops: Ops) -> Result<Results, flitfs_rpc::Error> {
        let message = ops.encode(self.minor_version);
        let call = self.rpc.call(
            COMPOUND_PROCEDURE,
            &self.credential,
            &message,
            ops.reply_size,
        );
        let reply = &*Box::leak(Box::new(block_on(call)?));
        let Rest(mut rest) = reply.decode().unwrap();
        let results = Results {
            header: rest.decode().unwrap(),
            delivery: reply.delivery(),
            rest,
        };
        assert_eq!(results.header.tag, TAG);
        Ok(results)
    }

    pub(crate) fn run(&self, ops: Ops) -> Results {
        self.try_run(ops).unwrap()
    }

    /// Sends an operation by itself.
    pub(crate) fn alone<O: Operation>(&self, operation: O) -> Result<O::Ok<'static>, Status> {
        self.run(Ops::new().op(operation)).next::<O>()
    }
}

/// A new client, which uses slot 0 of its only session.
pub(crate) struct Session {
    pub(crate) connection: Connection,
    pub(crate) id: SessionId,
    /// The sequence number of the last call.
    pub(crate) sequence: Cell<u32>,
}

impl Session {
    pub(crate) fn new(connection: Connection) -> Self {
        Self::with_limits(connection, CHANNEL)
    }

    pub(crate) fn with_limits(connection: Connection, fore: Channel) -> Self {
        static CLIENTS: AtomicU32 = AtomicU32::new(0);
        let client = connection.alone(ExchangeId {
            verifier: [0; 8],
            owner: &CLIENTS.fetch_add(1, Relaxed).to_be_bytes(),
            flags: 0,
            protection: Protection::None,
            implementation: None,
        });
        let client = client.unwrap();
        let created = connection.alone(CreateSession {
            client: client.client,
            sequence: client.sequence,
            flags: 0,
            fore,
            back: CHANNEL,
            callbacks: BackchannelCtl {
                program: callback::PROGRAM,
                security: vec![CallbackSecurity::None],
            },
        });
        let session = Self {
            connection,
            id: created.unwrap().session,
            sequence: Cell::new(0),
        };
        let done = session.run(Ops::new().op(ReclaimComplete { one_fs: false }));
        done.status().unwrap();
        session
    }

    /// Stands in for a session in NFSv4.0, which has none. Its calls have no SEQUENCE.
    pub(crate) fn minor0(mut connection: Connection) -> Self {
        connection.minor_version = 0;
        Self {
            connection,
            id: SessionId::default(),
            sequence: Cell::new(0),
        }
    }

    /// The SEQUENCE of the next call.
    pub(crate) fn next_sequence(&self) -> Sequence {
        self.sequence.set(self.sequence.get() + 1);
        Sequence {
            session: self.id,
            sequence: self.sequence.get(),
            slot: 0,
            highest_slot: 0,
            cache_this: false,
        }
    }

    /// Runs `ops` behind a SEQUENCE, and returns their results.
    #[track_caller]
    pub(crate) fn run(&self, ops: Ops) -> Results {
        if self.connection.minor_version == 0 {
            return self.connection.run(ops);
        }
        let mut results = self.connection.run(ops.after(self.next_sequence()));
        results.skip::<Sequence>();
        results
    }

    /// Runs one operation on a file.
    #[track_caller]
    pub(crate) fn on<O: Operation>(&self, file: Handle, op: O) -> Result<O::Ok<'static>, Status> {
        let mut results = self.run(Ops::on(file).op(op));
        results.next::<PutFh>()?;
        results.next::<O>()
    }

    /// Runs one operation from a saved file to a current one.
    #[track_caller]
    pub(crate) fn between<O: Operation>(
        &self,
        saved: Handle,
        current: Handle,
        op: O,
    ) -> Result<O::Ok<'static>, Status> {
        let mut results = self.run(Ops::on(saved).op(SaveFh).op(PutFh(current)).op(op));
        results.skip::<PutFh>().skip::<SaveFh>().skip::<PutFh>();
        results.next::<O>()
    }

    /// Where an operation on a file leaves the current filehandle.
    #[track_caller]
    pub(crate) fn follow<O: Operation>(&self, from: Handle, op: O) -> Result<Handle, Status> {
        let mut results = self.run(Ops::on(from).op(op).op(GetFh));
        results.skip::<PutFh>().next::<O>()?;
        results.next::<GetFh>()
    }

    pub(crate) fn root(&self) -> Handle {
        let mut results = self.run(Ops::new().op(PutRootFh).op(GetFh));
        results.skip::<PutRootFh>().next::<GetFh>().unwrap()
    }

    pub(crate) fn lookup(&self, dir: Handle, name: &str) -> Result<Handle, Status> {
        self.follow(dir, Lookup(name.as_bytes()))
    }

    pub(crate) fn change(&self, file: Handle) -> u64 {
        self.on(file, GetAttr(Bitmap::CHANGE))
            .unwrap()
            .change
            .unwrap()
    }
}

/// Waits for `future`. Connections live on one thread for all tests, so they run between calls too.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<runtime::Handle> = LazyLock::new(|| {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let handle = runtime.handle().clone();
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        handle
    });
    RUNTIME.block_on(future)
}

const TAG: &[u8] = b"tag";

pub(crate) const COMPOUND_PROCEDURE: Procedure = Procedure {
    program: v4::PROGRAM,
    version: v4::VERSION,
    number: v4::COMPOUND,
};

/// About what Linux asks for.
pub(crate) const CHANNEL: Channel = Channel {
    header_pad_bytes: 0,
    request_bytes_max: PAYLOAD_BYTES_MAX as u32 + 1024,
    response_bytes_max: PAYLOAD_BYTES_MAX as u32 + 1024,
    cached_bytes_max: 2048,
    operations_max: 16,
    slots: 8,
    rdma_ird: None,
};
