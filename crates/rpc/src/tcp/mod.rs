//! RPC over TCP: each message is a record of one or more fragments (RFC 5531 §11).

mod reader;
mod writer;

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use flitfs_rdma::capture::Flow;
use flitfs_rdma::{Pool, Spin};
use flitfs_xdr::Message;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::link::{Answer, Awaited, Incoming, RawReply, ReplySize, Requester, Responder};
use crate::message::{call_xid, reply_xid};
use crate::{Error, MESSAGE_BYTES_MAX};
pub(crate) use reader::RecordReader;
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
        // What a peer never reads may all fit in the kernel's buffer, where we cannot see it.
        SockRef::from(&stream).set_tcp_user_timeout(Some(2 * KEEPALIVE))?;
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
    const SPIN: Spin = Spin::ADAPTIVE;

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn credits(&self) -> usize {
        CALLS_MAX
    }

    fn send(&mut self, _: u32, call: &Message, _: &ReplySize) -> Result<(), Error> {
        self.push(call);
        Ok(())
    }

    fn poll_incoming(&mut self, cx: &mut Context<'_>) -> Poll<Result<Incoming<u32>, Error>> {
        self.writer.flush(cx, &self.stream)?;
        loop {
            let record = std::task::ready!(self.poll_record(cx))?;
            if let Some(xid) = reply_xid(&record) {
                return Poll::Ready(Ok(answer(xid, record)));
            }
            if let Some(xid) = call_xid(&record) {
                return Poll::Ready(Ok(Incoming::Call(record, xid)));
            }
        }
    }

    fn reverse_bytes_max(&self) -> usize {
        REVERSE_BYTES_MAX
    }

    fn answer_callback(&mut self, _: u32, reply: &Message) -> Result<(), Error> {
        // Our own calls cannot queue this much, so the server is calling without listening.
        if self.writer.queued_bytes() > (CALLS_MAX + 1) * MESSAGE_BYTES_MAX {
            return Err(Error::CreditsExceeded);
        }
        self.push(reply);
        Ok(())
    }
}

impl Responder for TcpLink {
    type Ticket = ();

    const TAKES_FILES: bool = true;
    const HALF_CLOSES: bool = true;
    const SPIN: Spin = Spin::ADAPTIVE;

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn poll_incoming(&mut self, cx: &mut Context<'_>) -> Poll<Result<Incoming<()>, Error>> {
        self.poll_record(cx)
            .map_ok(|record| match reply_xid(&record) {
                Some(xid) => answer(xid, record),
                None => Incoming::Call(record, ()),
            })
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

    fn awaited(&self) -> Awaited {
        Awaited {
            calls: self.reader.progress(),
            replies: self.writer.progress(),
        }
    }

    /// A socket that is closed with calls unread is reset, and loses the replies that it still holds.
    async fn close(mut self) {
        let wind_up = async {
            self.stream.shutdown().await?;
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(WIND_UP_TIMEOUT, wind_up).await;
    }

    fn abort(self) {
        // This fails only if the connection is gone already.
        let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
    }

    fn reverse_window(&self) -> usize {
        REVERSE_CALLS_MAX
    }

    fn reverse_bytes_max(&self) -> usize {
        REVERSE_BYTES_MAX
    }

    fn call_back(&mut self, _: u32, call: &Message) -> Result<(), Error> {
        self.push(call);
        Ok(())
    }
}

fn answer<T>(xid: u32, record: Bytes) -> Incoming<T> {
    let reply = Ok(RawReply::whole(record));
    Incoming::Answer(Answer { xid, reply })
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
/// Callbacks are few and small, as they must be over RDMA.
const REVERSE_CALLS_MAX: usize = 8;
const REVERSE_BYTES_MAX: usize = 8 * 1024;
/// The kernel's send buffer keeps the link full, so ours only needs to gather a batch.
const QUEUED_BYTES_MAX: usize = 256 * 1024;
/// How long the peer gets to take what is left and to end its own direction.
const WIND_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// Silence after which the kernel asks whether the peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);
