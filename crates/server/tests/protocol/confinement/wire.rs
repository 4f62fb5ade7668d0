//! Calls as bytes, on a connection that shows every byte that the server sends or writes.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytes::Bytes;
use flitfs_nfs::v3::{self, Handle};
use flitfs_nfs::v4::Operation;
use flitfs_rpc::CallHeader;
use flitfs_rpc::rdma::{self, Completion, Provider, Segment};
use flitfs_rpc::rpcrdma::{Body, Chunk, ChunkLists, Header, ReadSegment};
use flitfs_server::{Server, Transport};
use flitfs_test_support::{TIMEOUT, read_record, record};
use flitfs_xdr::Message;

use super::Version;
use super::client::Client;
use crate::harness::procedure;
use crate::v4::harness::{COMPOUND_PROCEDURE, Ops, block_on, fh};

impl Client {
    /// A whole call in this client's version: the procedure, or the operation on `file`.
    pub(super) fn encode<P: v3::Procedure, O: Operation>(
        &self,
        v3: P,
        file: Handle,
        v4: O,
    ) -> Bytes {
        static XIDS: AtomicU32 = AtomicU32::new(0);
        let header = |procedure| CallHeader {
            xid: XIDS.fetch_add(1, Relaxed),
            procedure,
            credential: self.session.connection.credential.clone(),
        };
        let mut call = Message::new();
        let ops = Ops::on(fh(file)).op(v4);
        match self.route.version {
            Version::V3 => call.put(&header(procedure::<P>())).put(&v3),
            Version::V40 => call.put(&header(COMPOUND_PROCEDURE)).put(&ops.encode(0)),
            Version::V42 => {
                let ops = ops.after(self.session.next_sequence());
                call.put(&header(COMPOUND_PROCEDURE)).put(&ops.encode(2))
            }
        };
        call.into_bytes().unwrap()
    }
}

pub(super) enum RawConnection {
    Tcp(TcpStream),
    Rdma(rdma::Connection),
}

/// A reply, and all that was written to its Write chunk.
pub(super) struct RawReply {
    pub(super) stream: Vec<u8>,
    pub(super) placed: Option<Vec<u8>>,
}

impl RawConnection {
    pub(super) fn connect(server: &Server, transport: Transport) -> Self {
        match transport {
            Transport::Rdma(provider) => Self::Rdma(connect(server, provider)),
            Transport::Udp => unreachable!("NFS is not served over UDP"),
            Transport::Tcp => {
                let stream = TcpStream::connect((server.addresses()[0], server.ports().tcp));
                let stream = stream.unwrap();
                stream.set_read_timeout(Some(TIMEOUT)).unwrap();
                Self::Tcp(stream)
            }
        }
    }

    /// Over RDMA, offers a Reply chunk of `room` bytes, and perhaps a Write chunk of that size.
    pub(super) fn call(&mut self, call: Bytes, room: usize, offers_write_chunk: bool) -> RawReply {
        let connection = match self {
            Self::Rdma(connection) => connection,
            Self::Tcp(socket) => {
                socket.write_all(&record(&call)).unwrap();
                return RawReply {
                    stream: read_record(socket).unwrap().into(),
                    placed: None,
                };
            }
        };
        let source = connection.expose_readable(call.clone()).unwrap();
        let mut offer = || connection.expose_writable(connection.pool().take(room));
        let reply = offer().unwrap();
        let sink = offers_write_chunk.then(|| offer().unwrap());
        let mut lists = pulling(source);
        lists.reply = Some(chunk(reply));
        lists.writes.0.extend(sink.map(chunk));
        let (body, inline) = exchange(connection, &call, Body::NoMessage(lists), b"").unwrap();
        revoke(connection, source);
        let (long, placed) = (
            revoke(connection, reply),
            sink.map(|it| revoke(connection, it)),
        );
        let stream = match body {
            Body::Message(_) => {
                assert!(long.iter().all(|&byte| byte == 0));
                inline.into()
            }
            Body::NoMessage(lists) => trim(long, lists.reply.unwrap().bytes()),
            Body::Error(error) => panic!("{error:?}"),
        };
        RawReply { stream, placed }
    }
}

/// Checks that nothing was written after the first `len` bytes of a region, and returns those.
pub(super) fn trim(mut region: Vec<u8>, len: usize) -> Vec<u8> {
    assert!(region.drain(len..).all(|byte| byte == 0));
    region
}

pub(super) fn connect(server: &Server, provider: Provider) -> rdma::Connection {
    let ports = server.ports();
    let mut config = rdma::Config {
        udp_port: ports.udp.unwrap_or(0),
        connect_timeout: TIMEOUT,
        ..rdma::Config::default()
    };
    config.opa.udp_port = ports.opa.unwrap_or(0);
    let addr = SocketAddr::new(server.addresses()[0], ports.rdma.unwrap());
    block_on(rdma::Connection::connect(provider, addr, &config, b"")).unwrap()
}

/// The lists of a call that lies wholly in `source`.
pub(super) fn pulling(source: Segment) -> ChunkLists {
    let mut lists = ChunkLists::default();
    lists.reads.0.push(ReadSegment {
        position: 0,
        segment: source,
    });
    lists
}

pub(super) fn chunk(segment: Segment) -> Chunk {
    Chunk([segment].into())
}

/// The Send for `call`.
pub(super) fn send(call: &[u8], body: Body, inline: &[u8]) -> Bytes {
    let xid = u32::from_be_bytes(*call.first_chunk().unwrap());
    let credits = 1;
    let mut send = Header { xid, credits, body }.to_message();
    send.put_fixed(inline);
    send.into_bytes().unwrap()
}

/// Sends `call`, and returns the server's Send.
pub(super) fn exchange(
    connection: &mut rdma::Connection,
    call: &[u8],
    body: Body,
    inline: &[u8],
) -> Result<(Body, Bytes), rdma::Error> {
    connection.send(0, send(call, body, inline), None);
    let Completion::Received { data, .. } = next(connection)? else {
        panic!("nothing else is under way");
    };
    let (header, inline) = Header::parse(&data).unwrap();
    Ok((header.body, inline))
}

/// Takes a region back, with what the server wrote to it.
pub(super) fn revoke(connection: &mut rdma::Connection, segment: Segment) -> Vec<u8> {
    connection.revoke(0, segment.key);
    let Ok(Completion::Revoked { buffer, .. }) = next(connection) else {
        panic!("nothing else is under way");
    };
    buffer.map_or(Vec::new(), |buffer| buffer.to_vec())
}

/// The next completion that is not a `Sent`.
pub(super) fn next(connection: &mut rdma::Connection) -> Result<Completion, rdma::Error> {
    loop {
        let completion = async { tokio::time::timeout(TIMEOUT, connection.completion()).await };
        match block_on(completion).unwrap() {
            Ok(Completion::Sent { .. }) => {}
            other => return other,
        }
    }
}
