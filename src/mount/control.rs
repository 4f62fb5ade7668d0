//! The Unix socket on which `flitfs unmount` learns how a mount's daemon ended.
//!
//! Its name is abstract (unix(7)), and holds the mount's device number. Such a name has no
//! permissions, so each end asks the kernel who is at the other.
//!
//! The daemon greets with one byte. The client unmounts, and sends one byte to have the daemon end
//! even if another mount namespace has a copy of the mount. The daemon's last act is to send a line,
//! which is empty if all data is safe and otherwise the error.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use anyhow::bail;
use flitfs_fuse::Mounted;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;

/// The daemon's end.
pub(super) struct Listener {
    accepting: JoinHandle<()>,
    end: Arc<Notify>,
    outcome: watch::Sender<String>,
}

impl Listener {
    pub(super) fn bind(mount: &Mounted) -> io::Result<Self> {
        // The random part keeps another user from taking the name first.
        let listener = UnixListener::bind(format!("\0{}{}", prefix(mount), fastrand::u64(..)))?;
        let end = Arc::new(Notify::new());
        let outcome = watch::Sender::default();
        let accepting = tokio::spawn(accept(listener, end.clone(), outcome.subscribe()));
        Ok(Self {
            accepting,
            end,
            outcome,
        })
    }

    /// Returns when a client has unmounted.
    pub(super) async fn end_requested(&self) {
        self.end.notified().await;
    }

    /// Gives up the name, since the next mount may get the same device number.
    pub(super) fn stop_accepting(&self) {
        self.accepting.abort();
    }

    /// Tells the clients how the mount has ended.
    pub(super) async fn report(self, error: Option<String>) {
        self.stop_accepting();
        self.outcome.send_replace(error.unwrap_or_default() + "\n");
        self.outcome.closed().await;
    }
}

async fn accept(listener: UnixListener, end: Arc<Notify>, outcome: watch::Receiver<String>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let peer = stream.peer_cred();
        if peer.is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid())) {
            tokio::spawn(answer(stream, end.clone(), outcome.clone()));
        }
    }
}

async fn answer(
    mut stream: tokio::net::UnixStream,
    end: Arc<Notify>,
    mut outcome: watch::Receiver<String>,
) -> io::Result<()> {
    stream.write_u8(0).await?;
    loop {
        tokio::select! {
            byte = stream.read_u8() => byte.map(|_| end.notify_one())?,
            _ = outcome.changed() => break,
        }
    }
    let line = outcome.borrow().clone();
    stream.write_all(line.as_bytes()).await?;
    // The client takes the end of the connection to mean that this process has exited.
    mem::forget(stream);
    Ok(())
}

/// A connection to a mount's daemon.
pub(super) struct Daemon {
    stream: UnixStream,
    /// A pidfd, unless the kernel is too old or the daemon is in another PID namespace.
    process: Option<OwnedFd>,
}

impl Daemon {
    /// Returns `None` if the mount has no daemon in this network namespace.
    pub(super) fn connect(mount: &Mounted) -> Option<Self> {
        let (mut stream, pid) = dial(mount)?;
        let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        stream.read_exact(&mut [0]).ok()?;
        Some(Self { stream, process })
    }

    /// Has the daemon save everything, and waits for its process to end.
    pub(super) fn end(mut self) -> anyhow::Result<()> {
        // The daemon may have ended by itself, and has then sent its line.
        _ = self.stream.write_all(&[0]);
        let mut stream = BufReader::new(self.stream);
        let mut line = String::new();
        _ = stream.read_line(&mut line);
        _ = stream.read(&mut [0]);
        if let Some(process) = self.process {
            let mut exit = [PollFd::new(process.as_fd(), PollFlags::POLLIN)];
            while poll(&mut exit, PollTimeout::NONE) == Err(nix::Error::EINTR) {}
        }
        match line.strip_suffix('\n') {
            Some("") => Ok(()),
            Some(error) => bail!("{error}"),
            None => bail!("the mount's process was killed, so data may not have been saved"),
        }
    }
}

/// Whether a mount has a daemon in this network namespace.
pub(super) fn is_listening(mount: &Mounted) -> bool {
    dial(mount).is_some()
}

/// Connects to the socket for `mount` that belongs to the mount's owner.
///
/// Any user can listen under such a name and never accept, so no attempt to connect may block.
fn dial(mount: &Mounted) -> Option<(UnixStream, Option<Pid>)> {
    let mut names = socket_names(mount);
    for _ in 0..CONNECT_ATTEMPTS_MAX {
        for name in mem::take(&mut names) {
            match connect_at_once(&name) {
                Ok(stream) => {
                    let peer = getsockopt(&stream, PeerCredentials).ok()?;
                    if peer.uid() == mount.owner {
                        return Some((stream, Pid::from_raw(peer.pid())));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => names.push(name),
                Err(_) => {}
            }
        }
        if names.is_empty() {
            break;
        }
        thread::sleep(CONNECT_RETRY_DELAY);
    }
    None
}

/// The abstract names in this network namespace that look like that of the mount's daemon.
fn socket_names(mount: &Mounted) -> Vec<String> {
    let mut names = crate::abstract_sockets::names().unwrap_or_default();
    let prefix = prefix(mount);
    names.retain(|name| name.starts_with(&prefix));
    names
}

/// Fails with [`io::ErrorKind::WouldBlock`] if the listener's backlog is full.
fn connect_at_once(name: &str) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    connect(
        &socket,
        &SocketAddrUnix::new_abstract_name(name.as_bytes())?,
    )?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    Ok(stream)
}

fn prefix(mount: &Mounted) -> String {
    format!("flitfs-mount/{}/", mount.device)
}

const CONNECT_ATTEMPTS_MAX: u32 = 100;
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(10);
/// The pause after `accept` fails, as it does while the process has run out of descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
