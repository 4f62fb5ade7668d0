//! The initiator's side of setting up a connection.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use flitfs_capture::Opener;
use tokio::net::TcpStream;
use tokio::runtime::Handle;

use super::cause::TerminateCause;
use super::driver::{self, IwarpLoop};
use super::mpa::{FrameKind, MpaFrame};
use super::negotiation::{self, MpaParams};
use super::socket::{Socket, is_hang_up};
use super::stream::Stream;
use crate::config::Config;
use crate::connection::Connection;
use crate::error::{Error, RejectReason};

pub(crate) async fn connect(
    addr: SocketAddr,
    config: &Config,
    private_data: &[u8],
) -> Result<Connection, Error> {
    let after = config.connect_timeout;
    let exchange = tokio::time::timeout(after, exchange(addr, config, private_data));
    let (socket, reply) = exchange
        .await
        .map_err(|_| Error::ConnectTimeout { after })??;
    if reply.rejects {
        return Err(Error::Rejected(RejectReason::REFUSED));
    }
    let event_loop = Arc::new(IwarpLoop::new(Handle::current(), config));
    let (params, error) = MpaParams::of_reply(&reply);
    let mut stream = Stream::new(params, config, event_loop.pool.clone());
    match error {
        Some(Error::NoReadyToReceive) => stream.terminate(TerminateCause::NoMatchingRtr, &[]),
        Some(_) => stream.terminate(TerminateCause::TooLittleIrd, &[]),
        None => {}
    }
    let connection = driver::start(stream, socket, reply.private_data, event_loop)?;
    // Dropping the connection sends the Terminate.
    error.map_or(Ok(connection), Err)
}

/// Sends an MPA request, and returns the reply. A responder that knows only revision 1 hangs up on
/// an enhanced request, or answers in its own revision, and is then asked again (RFC 6581 §10, RFC
/// 5044 §7.1.1).
async fn exchange(
    addr: SocketAddr,
    config: &Config,
    private_data: &[u8],
) -> Result<(Socket, MpaFrame), Error> {
    for revision in [2, 1] {
        let request = negotiation::request(revision).with_private_data(private_data)?;
        let ask = async {
            let tcp = TcpStream::connect(addr).await?;
            let mut socket = Socket::new(tcp, Opener::Local, config.peer_timeout)?;
            socket.send_frame(&request)?;
            let reply = socket.receive_frame(FrameKind::Reply).await?;
            Ok(reply.map(|reply| (socket, reply)))
        };
        match ask.await {
            Ok(Some((socket, reply))) if reply.revision == revision => return Ok((socket, reply)),
            Ok(Some(_)) => {}
            Ok(None) => break,
            Err(error) if is_hang_up(&error) => {}
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                return Err(Error::TcpRefused { addr });
            }
            Err(error) => return Err(error.into()),
        }
    }
    Err(Error::NotIwarp { addr })
}
