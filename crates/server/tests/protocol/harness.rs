//! A blocking client that leaves everything to the test, XIDs included.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use flitfs_nfs::v3::{
    self, Attributes, CreateHow, DirOpArgs, Handle, SetAttributes, Stability, Status,
};
use flitfs_nfs::{Outcome, Request, mount};
use flitfs_rpc::{CallHeader, Credential, Procedure, Refusal, ReplyHeader, SysCredential};
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Builder, Server, Squash, Transport, User};
use flitfs_test_support::{TIMEOUT, read_record, record};
use flitfs_xdr::{Decode, Decoder, Encode};

pub(crate) const ALICE: u32 = 70_001;
pub(crate) const BOB: u32 = 70_002;
pub(crate) const STAFF: u32 = 70_100;

/// A writable server that squashes nobody, and behaves the same whoever runs the tests.
pub(crate) fn builder() -> Builder {
    let builder = Server::builder().any_ports().transports([Transport::Tcp]);
    builder
        .rpcbind_port(0)
        .writable(true)
        .squash(Squash::None)
        .acts_as_caller(true)
}

/// Serves an empty file system, and connects to it as root.
pub(crate) fn start(builder: Builder) -> (Server, Client) {
    let server = builder.start(Arc::new(MemoryFs::new())).unwrap();
    let client = Client::connect(&server);
    (server, client)
}

pub(crate) fn procedure<R: Request>() -> Procedure {
    Procedure {
        program: R::PROGRAM,
        version: R::VERSION,
        number: R::NUMBER,
    }
}

/// A user whose group has the same ID.
pub(crate) fn user(id: u32) -> User {
    User { uid: id, gid: id }
}

pub(crate) fn mode(mode: u32) -> SetAttributes {
    SetAttributes {
        mode: Some(mode),
        ..Default::default()
    }
}

pub(crate) fn size(size: u64) -> SetAttributes {
    SetAttributes {
        size: Some(size),
        ..Default::default()
    }
}

pub(crate) fn at(dir: Handle, name: &str) -> DirOpArgs<'_> {
    DirOpArgs {
        dir,
        name: name.as_bytes(),
    }
}

pub(crate) fn write_call(file: Handle, offset: u64, data: &[u8]) -> v3::Write {
    let count = data.len() as u32;
    let data = Bytes::copy_from_slice(data).into();
    v3::Write {
        file,
        offset,
        count,
        stable: Stability::Unstable,
        data,
    }
}

pub(crate) struct Client {
    stream: TcpStream,
    pub(crate) credential: Credential,
    /// The XID of the next call.
    pub(crate) xid: Cell<u32>,
}

impl Client {
    pub(crate) fn connect(server: &Server) -> Self {
        Self::connect_to((server.addresses()[0], server.ports().tcp).into())
    }

    pub(crate) fn connect_to(addr: SocketAddr) -> Self {
        Self::over(TcpStream::connect(addr).unwrap(), Credential::None).user(0, &[])
    }

    /// A client on the same connection that claims to be `uid`, with a primary group of that number.
    pub(crate) fn user(&self, uid: u32, groups: &[u32]) -> Self {
        let claim = SysCredential {
            uid,
            gid: uid,
            groups: groups.into(),
        };
        Self::over(self.stream.try_clone().unwrap(), Credential::Sys(claim))
    }

    pub(crate) fn over(stream: TcpStream, credential: Credential) -> Self {
        static XIDS: AtomicU32 = AtomicU32::new(0);
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let xid = Cell::new(XIDS.fetch_add(1 << 16, Ordering::Relaxed));
        Self {
            stream,
            credential,
            xid,
        }
    }

    /// Waits for the server to close the connection.
    pub(crate) fn is_closed_by_server(&self) -> bool {
        matches!((&self.stream).read(&mut [0]), Ok(0))
    }

    /// Returns the encoded results. They are leaked, so that what is decoded can borrow from them.
    pub(crate) fn raw(
        &self,
        procedure: Procedure,
        arguments: &impl Encode,
    ) -> Result<&'static Bytes, Refusal> {
        let xid = self.xid.replace(self.xid.get() + 1);
        let mut call = CallHeader {
            xid,
            procedure,
            credential: self.credential.clone(),
        }
        .to_message();
        call.put(arguments);
        let call = record(&call.into_bytes().unwrap());
        (&self.stream).write_all(&call).unwrap();

        let reply = read_record(&self.stream).unwrap();
        let mut decoder = Decoder::new(&reply);
        let header: ReplyHeader = decoder.decode().unwrap();
        assert_eq!(header.xid, xid);
        header
            .status
            .map(|()| &*Box::leak(Box::new(reply.slice_ref(decoder.rest()))))
    }

    pub(crate) fn encoded<R: Request>(&self, request: &R) -> Result<&'static Bytes, Refusal> {
        self.raw(procedure::<R>(), request)
    }

    pub(crate) fn request<R: Request>(&self, request: R) -> R::Results<'static> {
        decode(self.encoded(&request).unwrap())
    }

    pub(crate) fn call<P: v3::Procedure>(&self, request: P) -> Result<P::Ok<'static>, Status> {
        decode::<v3::Results<P>>(self.encoded(&request).unwrap()).into_result()
    }

    pub(crate) fn mount(&self, path: &str) -> Result<Handle, Status> {
        let outcome: Outcome<_> = self.request(mount::Mount {
            path: path.as_bytes(),
        });
        outcome.into_result().map(|mounted| mounted.handle)
    }

    pub(crate) fn root(&self) -> Handle {
        self.mount("/").unwrap()
    }

    pub(crate) fn stat(&self, object: Handle) -> Attributes {
        self.call(v3::GetAttr { object }).unwrap()
    }

    pub(crate) fn set(&self, object: Handle, attributes: SetAttributes) -> Result<(), Status> {
        self.call(v3::SetAttr {
            object,
            attributes,
            guard: None,
        })
        .map(drop)
    }

    pub(crate) fn access(&self, object: Handle) -> u32 {
        self.call(v3::Access {
            object,
            access: u32::MAX,
        })
        .unwrap()
        .access
    }

    pub(crate) fn lookup(&self, dir: Handle, name: &str) -> Result<Handle, Status> {
        self.call(v3::Lookup {
            entry: at(dir, name),
        })
        .map(|found| found.object)
    }

    pub(crate) fn create_how(
        &self,
        dir: Handle,
        name: &str,
        how: CreateHow,
    ) -> Result<Handle, Status> {
        self.call(v3::Create {
            entry: at(dir, name),
            how,
        })
        .map(|made| made.object.unwrap())
    }

    pub(crate) fn create(&self, dir: Handle, name: &str, bits: u32) -> Result<Handle, Status> {
        self.create_how(dir, name, CreateHow::Guarded(mode(bits)))
    }

    pub(crate) fn mkdir(&self, dir: Handle, name: &str, bits: u32) -> Result<Handle, Status> {
        self.call(v3::MkDir {
            entry: at(dir, name),
            attributes: mode(bits),
        })
        .map(|made| made.object.unwrap())
    }

    pub(crate) fn symlink(&self, dir: Handle, name: &str, target: &[u8]) -> Result<Handle, Status> {
        let attributes = mode(0o777);
        let target = Bytes::copy_from_slice(target).into();
        self.call(v3::Symlink {
            entry: at(dir, name),
            attributes,
            target,
        })
        .map(|made| made.object.unwrap())
    }

    pub(crate) fn mknod(
        &self,
        dir: Handle,
        name: &str,
        what: v3::Special,
    ) -> Result<Handle, Status> {
        self.call(v3::MkNod {
            entry: at(dir, name),
            what,
        })
        .map(|made| made.object.unwrap())
    }

    pub(crate) fn remove(&self, dir: Handle, name: &str) -> Result<(), Status> {
        self.call(v3::Remove {
            entry: at(dir, name),
        })
        .map(drop)
    }

    pub(crate) fn rmdir(&self, dir: Handle, name: &str) -> Result<(), Status> {
        self.call(v3::RmDir {
            entry: at(dir, name),
        })
        .map(drop)
    }

    pub(crate) fn rename(&self, from: DirOpArgs, to: DirOpArgs) -> Result<(), Status> {
        self.call(v3::Rename { from, to }).map(drop)
    }

    pub(crate) fn write(
        &self,
        file: Handle,
        offset: u64,
        data: &[u8],
    ) -> Result<v3::WriteOk, Status> {
        self.call(write_call(file, offset, data))
    }

    pub(crate) fn commit(&self, file: Handle) -> Result<v3::Verifier, Status> {
        self.call(v3::Commit {
            file,
            offset: 0,
            count: 0,
        })
        .map(|done| done.verifier)
    }

    /// Returns the data and `eof`.
    pub(crate) fn read(
        &self,
        file: Handle,
        offset: u64,
        count: u32,
    ) -> Result<(Vec<u8>, bool), Status> {
        let read = self.call(v3::Read {
            file,
            offset,
            count,
        })?;
        assert!(
            read.attributes.is_some(),
            "Linux corrupts RDMA reads without them"
        );
        assert_eq!(read.count as usize, read.data.len());
        Ok((read.data.into_bytes().unwrap().into(), read.eof))
    }
}

pub(crate) fn decode<T: Decode<'static>>(bytes: &'static Bytes) -> T {
    let mut decoder = Decoder::new(bytes);
    let value = decoder.decode().unwrap();
    assert_eq!(decoder.rest(), b"");
    value
}
