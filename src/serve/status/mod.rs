//! Answers `flitfs status`.

mod json;
mod text;

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use flitfs_server::{Admin, Announcement, LockService, Status};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::served::Served;
use crate::status::socket::{Request, SocketName};

/// Binds the socket, on the current runtime. A server whose socket cannot be bound still serves.
pub(super) fn bind(state_dir: Option<&Path>) -> Option<UnixListener> {
    let bind = || UnixListener::bind(SocketName::new(state_dir)?.path());
    let warn =
        |error: &io::Error| tracing::warn!("flitfs status will not find this server: {error}");
    bind().inspect_err(warn).ok()
}

/// What the answers are made of.
pub(super) struct Responder<'a> {
    pub(super) admin: Admin,
    pub(super) served: &'a Served,
    pub(super) announcement: Option<&'a Announcement>,
}

/// A server's state at one moment.
struct Report<'a> {
    served: &'a Served,
    /// `None` if the server does not use rpcbind.
    lock_service: Option<LockService>,
    status: Status,
}

impl Responder<'_> {
    /// Answers one request after another. Only the server's own users get to send one.
    pub(super) async fn run(&self, listener: Option<UnixListener>) -> Infallible {
        let Some(listener) = listener else {
            return std::future::pending().await;
        };
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            if stream
                .peer_cred()
                .is_ok_and(|peer| Admin::is_own_user(peer.uid()))
                && let Err(error) = self.answer(stream).await
            {
                tracing::debug!("cannot answer flitfs status: {error}");
            }
        }
    }

    async fn answer(&self, mut stream: UnixStream) -> io::Result<()> {
        let mut request = String::new();
        let mut limited = (&mut stream).take(REQUEST_BYTES_MAX);
        timeout(PEER_TIMEOUT, limited.read_to_string(&mut request)).await??;
        let answer = match Request::parse(&request).ok_or(io::ErrorKind::InvalidData)? {
            Request::Text => self.report().await?.to_string(),
            Request::Json => self.report().await?.to_json().to_string(),
            Request::Evict(target) => self.admin.evict(target).await.to_string(),
        };
        timeout(PEER_TIMEOUT, stream.write_all(answer.as_bytes())).await?
    }

    async fn report(&self) -> io::Result<Report<'_>> {
        Ok(Report {
            served: self.served,
            lock_service: self.announcement.map(Announcement::lock_service),
            status: self
                .admin
                .status()
                .await
                .ok_or(io::ErrorKind::NotConnected)?,
        })
    }
}

/// A path of the command line, for a reader who has another working directory.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

const REQUEST_BYTES_MAX: u64 = 256;
/// How long a peer that neither sends nor reads can hold up the next.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
