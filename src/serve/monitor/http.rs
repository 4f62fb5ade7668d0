//! Just enough HTTP for a scraper: one GET or HEAD on each connection, bounded in size and time.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::time::Duration;

use flitfs_runtime::TcpListener;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

pub(super) struct Response {
    status: &'static str,
    content_type: &'static str,
    body: String,
}

impl Response {
    pub(super) fn new(status: &'static str, body: impl Into<String>) -> Self {
        Self {
            status,
            content_type: "text/plain",
            body: body.into(),
        }
    }

    pub(super) fn with_type(self, content_type: &'static str) -> Self {
        Self {
            content_type,
            ..self
        }
    }
}

/// Answers each request with what `get` makes of its path.
pub(super) async fn serve<F: Future<Output = Response> + Send + 'static>(
    mut listener: TcpListener,
    get: impl FnOnce(String) -> F + Clone + Send + 'static,
) {
    let mut open: VecDeque<JoinHandle<io::Result<()>>> = VecDeque::new();
    loop {
        let accepted = poll_fn(|cx| listener.poll_accept(cx)).await;
        let Ok(stream) = accepted.and_then(TcpStream::from_std) else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        // At the limit, close the oldest connection, so that idle peers cannot block health checks.
        open.retain(|connection| !connection.is_finished());
        if open.len() >= CONNECTIONS_MAX
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        open.push_back(tokio::spawn(exchange(stream, get.clone())));
    }
}

async fn exchange<F: Future<Output = Response>>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    get: impl FnOnce(String) -> F,
) -> io::Result<()> {
    let exchange = async {
        let (response, is_head) = match read_request(&mut stream).await? {
            Ok(HttpRequest { path, is_head }) => (get(path).await, is_head),
            Err(status) => (Response::new(status, format!("{status}\n")), false),
        };
        let Response {
            status,
            content_type,
            body,
        } = response;
        let text = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
            body.len(),
            if is_head { "" } else { &body },
        );
        stream.write_all(text.as_bytes()).await?;
        stream.shutdown().await?;
        // Closing on unread bytes would reset the connection, and could lose the response.
        copy(&mut stream.take(IGNORED_BYTES_MAX), &mut sink()).await?;
        Ok(())
    };
    timeout(EXCHANGE_TIMEOUT, exchange).await?
}

struct HttpRequest {
    /// Without the query.
    path: String,
    is_head: bool,
}

/// The request, or the status that refuses it.
async fn read_request(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<Result<HttpRequest, &'static str>> {
    let mut head = vec![0; HEAD_BYTES_MAX];
    let mut filled = 0;
    while filled < head.len() {
        match stream.read(&mut head[filled..]).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut request = httparse::Request::new(&mut headers);
        return Ok(match (request.parse(&head[..filled]), request.method) {
            (Ok(httparse::Status::Partial), _) => continue,
            (Ok(_), Some(method @ ("GET" | "HEAD"))) => Ok(HttpRequest {
                path: request
                    .path
                    .iter()
                    .flat_map(|it| it.split('?'))
                    .take(1)
                    .collect(),
                is_head: method == "HEAD",
            }),
            (Ok(_), _) => Err("405 Method Not Allowed"),
            (Err(httparse::Error::TooManyHeaders), _) => break,
            (Err(_), _) => Err("400 Bad Request"),
        });
    }
    Ok(Err("431 Request Header Fields Too Large"))
}

const CONNECTIONS_MAX: usize = 32;
const HEAD_BYTES_MAX: usize = 8 * 1024;
const HEADERS_MAX: usize = 64;
const IGNORED_BYTES_MAX: u64 = 64 * 1024;
/// The default scrape timeout of Prometheus.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);
/// `accept` usually fails for lack of descriptors, and would fail again if retried at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_sends_or_reads_too_slowly_is_cut_off() {
        for request in ["", "GET /metr", "GET / HTTP/1.1\r\n\r\n"] {
            let (mut peer, stream) = tokio::io::duplex(32);
            peer.write_all(request.as_bytes()).await.unwrap();
            let start = tokio::time::Instant::now();
            let end = exchange(stream, async |_| Response::new("200 OK", "")).await;
            assert_eq!(end.unwrap_err().kind(), io::ErrorKind::TimedOut);
            assert_eq!(start.elapsed(), EXCHANGE_TIMEOUT);
        }
    }
}
