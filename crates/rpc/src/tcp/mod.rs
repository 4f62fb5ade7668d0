//! RPC over TCP: each message is a record of one or more fragments (RFC 5531 §11).
//!
//! A connection starts in clear text, and may then change to TLS (RFC 9289 §4.1). The client asks
//! for that with a NULL call of the flavor AUTH_TLS, and the server agrees with a verifier that says
//! `STARTTLS`.

mod reader;
mod stream;
mod tls;
mod writer;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use flitfs_capture::Flow;
use flitfs_runtime::{BoxFuture, Pool, Spin};
use flitfs_tls::{PeerIdentity, Session};
use flitfs_xdr::{Bulk, Decoder, Message};
use reader::Record;
pub(crate) use reader::RecordReader;
use socket2::{SockRef, TcpKeepalive};
use stream::Stream;
use tls::TlsStream;
use tokio::io::AsyncRead;
use writer::RecordWriter;

use crate::auth::{AUTH_TLS, Verifier};
use crate::memory_grant::MemoryGrant;
use crate::message::{call_xid, put_call_start, reply_xid};
use crate::transport::{
    CallHead, CallOutcome, FetchedCall, PeerProgress, RawReply, ReplySize, Requester,
    RequesterEvent, Responder, ResponderEvent,
};
use crate::{Error, MESSAGE_BYTES_MAX, Procedure, ReplyHeader};

/// Either end of a TCP connection, or the calling end of a Unix socket.
pub(crate) struct TcpEndpoint {
    stream: Stream,
    /// Once this is set, all bytes pass through it, and so does the capture.
    tls: Option<Box<TlsStream>>,
    pool: Pool,
    reader: RecordReader,
    writer: RecordWriter,
    capture: Option<Flow>,
    /// The memory of the long call that is being read, and the length of its buffer.
    fetching: Option<(MemoryGrant, usize)>,
    /// The head of the long call that is being skipped.
    skipping: Option<Bytes>,
    /// The memory grants of the queued replies, each with the value that the writer's `sent_bytes`
    /// will have once its reply has been sent.
    grants: VecDeque<(u64, MemoryGrant)>,
    /// Completes when the connection breaks. It is made when receiving is first paused.
    failure: Option<BoxFuture<'static, io::Error>>,
}

impl TcpEndpoint {
    pub(crate) fn new(stream: TcpStream, pool: Pool, capture: Option<Flow>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new()
            .with_time(KEEPALIVE)
            .with_interval(KEEPALIVE / 4);
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        // Replies that a peer never reads may all fit in the kernel's buffer, where only the kernel
        // can notice the stall.
        SockRef::from(&stream).set_tcp_user_timeout(Some(2 * KEEPALIVE))?;
        Ok(Self::on(Stream::new(stream.into())?, pool, capture))
    }

    pub(crate) fn unix(stream: UnixStream, pool: Pool) -> io::Result<Self> {
        Ok(Self::on(Stream::new(stream.into())?, pool, None))
    }

    fn on(stream: Stream, pool: Pool, capture: Option<Flow>) -> Self {
        Self {
            stream,
            tls: None,
            pool,
            reader: RecordReader::default(),
            writer: RecordWriter::default(),
            capture,
            fetching: None,
            skipping: None,
            grants: VecDeque::new(),
            failure: None,
        }
    }

    /// As the client, asks for TLS with a call of the NULL procedure `null`, and shakes hands.
    pub(crate) async fn request_tls(
        &mut self,
        null: Procedure,
        session: Session,
    ) -> Result<(), Error> {
        let xid = getrandom::u32().map_err(io::Error::from)?;
        let mut probe = Message::new();
        put_call_start(&mut probe, xid, null)
            .put(&AUTH_TLS)
            .put(&0u32)
            .put(&Verifier::NONE);
        self.send_now(&probe).await?;
        let reply = poll_fn(|cx| self.poll_whole_record(cx)).await?;
        // Linux agrees even if it lacks the version that was called, so the status does not count.
        let (header, verifier) = ReplyHeader::decode_with_verifier(&mut Decoder::new(&reply))?;
        if header.xid != xid || !verifier.is_some_and(|it| it.is(Verifier::START_TLS)) {
            return Err(Error::TlsDeclined);
        }
        self.handshake(session).await.map(drop)
    }

    /// As the server, agrees to the request for TLS that has this `xid`, and shakes hands.
    pub(crate) async fn accept_tls(
        &mut self,
        xid: u32,
        session: Session,
    ) -> Result<PeerIdentity, Error> {
        let mut reply = Message::new();
        let status = Ok(());
        ReplyHeader { xid, status }.encode_with(Verifier::START_TLS, &mut reply);
        self.send_now(&reply).await?;
        self.handshake(session).await
    }

    async fn handshake(&mut self, session: Session) -> Result<PeerIdentity, Error> {
        // Anybody could have sent these bytes, and they would pass for part of the session.
        if self.reader.progress().is_some() {
            return Err(Error::HandshakeAborted);
        }
        let tls = TlsStream::new(
            session,
            self.stream.clone(),
            self.pool.clone(),
            self.capture.take(),
        );
        self.tls.insert(Box::new(tls)).handshake().await
    }

    async fn send_now(&mut self, record: &Message) -> Result<(), Error> {
        self.push(record)?;
        poll_fn(|cx| {
            Responder::flush(self, cx)?;
            match self.writer.queued_bytes() {
                0 => Poll::Ready(Ok(())),
                _ => Poll::Pending,
            }
        })
        .await
    }

    fn capture_received(&mut self, record: &[u8]) {
        if let Some(flow) = &mut self.capture {
            flow.received(&marked(record));
        }
    }

    fn push(&mut self, record: &Message) -> Result<(), Error> {
        if let Some(flow) = &mut self.capture
            && let Ok(bytes) = record.clone().into_bytes()
        {
            flow.sent(&marked(&bytes));
        }
        match &self.tls {
            Some(_) if record.bulks().any(|bulk| matches!(bulk, Bulk::File(_))) => {
                self.writer.push(&record.clone().into_owned()?);
            }
            _ => self.writer.push(record),
        }
        Ok(())
    }

    /// Sends what it can of the queued records, and arranges a wake-up for the rest.
    fn send_queued(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        match &mut self.tls {
            Some(tls) => self.writer.flush_tls(cx, tls),
            None => self.writer.flush(cx, &self.stream),
        }
    }

    fn poll_whole_record(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Error>> {
        let source = source(&mut self.stream, &mut self.tls);
        let record = ready!(self.reader.poll_whole(cx, source, &self.pool))?;
        self.capture_received(&record);
        Poll::Ready(Ok(record))
    }
}

/// Where an endpoint's records come from.
fn source<'a>(
    stream: &'a mut Stream,
    tls: &'a mut Option<Box<TlsStream>>,
) -> &'a mut (dyn AsyncRead + Unpin) {
    match tls {
        Some(tls) => tls,
        None => stream,
    }
}

impl Requester for TcpEndpoint {
    const SPIN: Spin = Spin::ADAPTIVE;

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn credits(&self) -> usize {
        CALLS_MAX
    }

    fn send(&mut self, _: u32, call: &Message, _: &ReplySize) -> Result<(), Error> {
        self.push(call)
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<RequesterEvent, Error>> {
        self.send_queued(cx)?;
        loop {
            let record = ready!(self.poll_whole_record(cx))?;
            if let Some(xid) = reply_xid(&record) {
                return Poll::Ready(Ok(RequesterEvent::Ended(answer(xid, record))));
            }
            if let Some(xid) = call_xid(&record) {
                return Poll::Ready(Ok(RequesterEvent::Callback(record, xid)));
            }
        }
    }

    fn reverse_bytes_max(&self) -> usize {
        REVERSE_BYTES_MAX
    }

    fn answer_callback(&mut self, _: u32, reply: &Message) -> Result<(), Error> {
        // Our own calls cannot queue this much, so the server is sending callbacks without reading
        // the replies.
        if self.writer.queued_bytes() > (CALLS_MAX + 1) * MESSAGE_BYTES_MAX {
            return Err(Error::CreditsExceeded);
        }
        self.push(reply)
    }
}

impl Responder for TcpEndpoint {
    type ReplyContext = ();

    const HALF_CLOSES: bool = true;
    const SPIN: Spin = Spin::ADAPTIVE;

    fn pool(&self) -> &Pool {
        &self.pool
    }

    /// `sendfile` is used neither with TLS nor during a capture. Both would have to read the file on
    /// the event loop.
    fn takes_files(&self) -> bool {
        self.capture.is_none() && self.tls.is_none()
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponderEvent<()>, Error>> {
        if self.reader.is_at_long_record() {
            self.pause_receiving(cx)?;
            return Poll::Pending;
        }
        let call_head = |head, buffer_bytes| {
            ResponderEvent::Head(CallHead {
                head,
                buffer_bytes,
                reply_context: (),
            })
        };
        let source = source(&mut self.stream, &mut self.tls);
        let message = match ready!(self.reader.poll_record(cx, source, &self.pool))? {
            Record::Long { head, buffer_bytes } => {
                return Poll::Ready(Ok(call_head(head, Some(buffer_bytes))));
            }
            Record::Skipped => {
                let head = self.skipping.take().expect("a call is being skipped");
                self.capture_received(&head);
                return Poll::Ready(Ok(ResponderEvent::Skipped(CallHead {
                    head,
                    buffer_bytes: None,
                    reply_context: (),
                })));
            }
            Record::Whole(message) => message,
        };
        self.capture_received(&message);
        Poll::Ready(Ok(match (reply_xid(&message), self.fetching.take()) {
            (Some(xid), _) => ResponderEvent::Ended(answer(xid, message)),
            (None, None) => call_head(reader::detach(message), None),
            (None, Some((grant, buffer_bytes))) => ResponderEvent::Whole(FetchedCall {
                message,
                buffer_bytes,
                reply_context: (),
                grant,
            }),
        }))
    }

    fn pause_receiving(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        self.reader.release_batch();
        self.tls.iter_mut().for_each(|tls| tls.release_batch());
        let failure = self
            .failure
            .get_or_insert_with(|| Box::pin(self.stream.clone().failure()));
        match failure.as_mut().poll(cx) {
            Poll::Ready(error) => Err(error.into()),
            Poll::Pending => Ok(()),
        }
    }

    fn fetch(&mut self, _: CallHead<()>, grant: MemoryGrant) {
        self.fetching = Some((grant, self.reader.begin_long_record(&self.pool)));
    }

    /// The call is answered only at the end of its record, so that the client has finished sending
    /// it when the reply arrives.
    fn skip(&mut self, call_head: CallHead<()>) {
        self.reader.skip_long_record();
        self.skipping = Some(call_head.head);
    }

    fn reply(&mut self, (): (), reply: &Message, grant: MemoryGrant) -> Result<(), Error> {
        self.push(reply)?;
        let end = self.writer.sent_bytes() + self.writer.queued_bytes() as u64;
        self.grants.push_back((end, grant));
        Ok(())
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        self.send_queued(cx)?;
        let sent = self.writer.sent_bytes();
        while self.grants.pop_front_if(|(end, _)| *end <= sent).is_some() {}
        Ok(())
    }

    fn is_reading_file(&self) -> bool {
        self.writer.is_reading_file()
    }

    fn is_congested(&self) -> bool {
        self.writer.queued_bytes() >= QUEUED_BYTES_MAX
    }

    fn peer_progress(&self) -> PeerProgress {
        PeerProgress {
            calls: self.reader.progress(),
            replies: self.writer.progress(),
        }
    }

    /// Reads to the end of the stream before it closes the socket. A socket that is closed with
    /// calls unread is reset, and loses the replies that it still holds.
    async fn close(mut self) {
        let graceful_close = async {
            if let Some(tls) = &mut self.tls {
                tls.close().await?;
            }
            self.stream.socket().shutdown(Shutdown::Write)?;
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, graceful_close).await;
    }

    fn abort(self) {
        // This fails only if the connection is gone already.
        let _ = self.stream.socket().set_linger(Some(Duration::ZERO));
    }

    fn reverse_window(&self) -> usize {
        REVERSE_CALLS_MAX
    }

    fn reverse_bytes_max(&self) -> usize {
        REVERSE_BYTES_MAX
    }

    fn send_callback(&mut self, _: u32, call: &Message) -> Result<(), Error> {
        self.push(call)
    }
}

fn answer(xid: u32, record: Bytes) -> CallOutcome {
    let reply = Ok(RawReply::whole(record));
    CallOutcome { xid, reply }
}

/// A record as a capture shows it: one fragment, however many it had.
fn marked(record: &[u8]) -> Vec<u8> {
    [&(LAST_FRAGMENT | record.len() as u32).to_be_bytes(), record].concat()
}

/// The bit of a record mark that ends the record; the others hold the fragment's length.
pub(crate) const LAST_FRAGMENT: u32 = 1 << 31;
const MARK_BYTES: usize = 4;

/// TCP has no credits. This many calls keep any server busy.
const CALLS_MAX: usize = 256;
/// Callbacks are few and small, as they must be over RDMA.
const REVERSE_CALLS_MAX: usize = 8;
const REVERSE_BYTES_MAX: usize = 8 * 1024;
/// The kernel's send buffer keeps the link full, so ours only needs to gather a batch.
const QUEUED_BYTES_MAX: usize = 256 * 1024;
/// How long the peer gets to take what is left and to shut down its own direction.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Silence after which the kernel asks whether the peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);
