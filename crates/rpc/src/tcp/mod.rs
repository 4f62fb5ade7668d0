//! RPC over TCP: each message is a record of one or more fragments (RFC 5531 §11).

mod reader;
mod writer;

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use flitfs_rdma::Pool;
use flitfs_rdma::capture::Flow;
use flitfs_xdr::Message;
use smallvec::SmallVec;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use crate::Error;
use crate::link::{Answer, RawReply, ReplySize, Requester, Responder};
use crate::message::reply_xid;
use reader::RecordReader;
use writer::RecordWriter;

/// Either end of a TCP connection.
pub(crate) struct TcpLink {
    stream: TcpStream,
    pool: Pool,
    reader: RecordReader,
    writer: RecordWriter,
    capture: Option<Flow>,
}

impl TcpLink {
    pub(crate) fn new(stream: TcpStream, pool: Pool, capture: Option<Flow>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new()
            .with_time(KEEPALIVE)
            .with_interval(KEEPALIVE / 4);
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(Self {
            stream,
            pool,
            reader: RecordReader::default(),
            writer: RecordWriter::default(),
            capture,
        })
    }

    fn poll_record(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Error>> {
        let record = std::task::ready!(self.reader.poll_record(cx, &mut self.stream, &self.pool))?;
        if let Some(flow) = &mut self.capture {
            flow.received(&marked(&record));
        }
        Poll::Ready(Ok(record))
    }

    fn push(&mut self, record: &Message) {
        // If a file in the record cannot be read, the connection is about to fail as well.
        if let Some(flow) = &mut self.capture
            && let Ok(bytes) = record.clone().into_bytes()
        {
            flow.sent(&marked(&bytes));
        }
        self.writer.push(record);
    }
}

impl Requester for TcpLink {
    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn window(&self) -> usize {
        CALLS_MAX
    }

    fn send(&mut self, _: u32, call: &Message, _: &ReplySize) -> Result<(), Error> {
        self.push(call);
        Ok(())
    }

    fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Answer, Error>> {
        self.writer.flush(cx, &self.stream)?;
        loop {
            let stream = std::task::ready!(self.poll_record(cx))?;
            if let Some(xid) = reply_xid(&stream) {
                let placed = SmallVec::new();
                let reply = Ok(RawReply {
                    stream,
                    placed,
                    delivery: None,
                });
                return Poll::Ready(Ok(Answer { xid, reply }));
            }
        }
    }
}

impl Responder for TcpLink {
    type Ticket = ();

    const TAKES_FILES: bool = true;

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn poll_call(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Bytes, ()), Error>> {
        self.poll_record(cx).map_ok(|call| (call, ()))
    }

    fn reply(&mut self, (): (), reply: &Message) -> Result<(), Error> {
        self.push(reply);
        Ok(())
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        self.writer.flush(cx, &self.stream)
    }

    fn is_congested(&self) -> bool {
        self.writer.queued_bytes() >= QUEUED_BYTES_MAX
    }
}

/// A record as a capture shows it: one fragment, however many it had.
fn marked(record: &[u8]) -> Vec<u8> {
    [&(LAST_FRAGMENT | record.len() as u32).to_be_bytes(), record].concat()
}

/// The bit of a record mark that ends the record; the others hold the fragment's length.
const LAST_FRAGMENT: u32 = 1 << 31;
const MARK_BYTES: usize = 4;

/// TCP has no credits. This many calls keep any server busy.
const CALLS_MAX: usize = 256;
/// The kernel's send buffer keeps the link full, so ours only needs to gather a batch.
const QUEUED_BYTES_MAX: usize = 256 * 1024;
/// Silence after which the kernel asks whether the peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);
