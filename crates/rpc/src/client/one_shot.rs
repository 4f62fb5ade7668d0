//! Single short calls, each from a socket of its own.

use std::io;
use std::net::SocketAddr;

use bytes::Bytes;
use flitfs_xdr::Encode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

use crate::message::reply_xid;
use crate::reply::Reply;
use crate::tcp::LAST_FRAGMENT;
use crate::transport::RawReply;
use crate::{CallHeader, Credential, Error, Procedure, Transport};

/// The way to a service that is called too seldom to keep a [`Client`](super::Client) for.
///
/// A call is sent exactly once and never times out, so that the caller decides on both.
#[derive(Clone, Copy, Debug)]
pub struct OneShot {
    /// UDP, or else TCP.
    pub transport: Transport,
    /// The address to call from.
    pub local: SocketAddr,
    /// The address to call.
    pub peer: SocketAddr,
}

impl OneShot {
    /// Calls a procedure, and waits for its results.
    pub async fn call(
        &self,
        procedure: Procedure,
        credential: &Credential,
        arguments: &(impl Encode + Sync),
    ) -> Result<Reply, Error> {
        let (xid, call) = encode(procedure, credential, arguments)?;
        let mut socket = self.transmit(&call).await?;
        loop {
            let message = socket.receive().await?;
            if reply_xid(&message) == Some(xid) {
                return Reply::new(RawReply::whole(message), false);
            }
        }
    }

    /// Calls a procedure that may send no reply.
    pub async fn send(
        &self,
        procedure: Procedure,
        credential: &Credential,
        arguments: &(impl Encode + Sync),
    ) -> Result<(), Error> {
        let (_, call) = encode(procedure, credential, arguments)?;
        self.transmit(&call).await?;
        Ok(())
    }

    async fn transmit(&self, call: &[u8]) -> io::Result<Socket> {
        if self.transport == Transport::Udp {
            let socket = UdpSocket::bind(self.local).await?;
            socket.connect(self.peer).await?;
            socket.send(call).await?;
            return Ok(Socket::Udp(socket));
        }
        let socket = match self.peer {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.bind(self.local)?;
        let mut stream = socket.connect(self.peer).await?;
        let marker = (LAST_FRAGMENT | call.len() as u32).to_be_bytes();
        stream.write_all(&[&marker, call].concat()).await?;
        Ok(Socket::Tcp(stream))
    }
}

enum Socket {
    Udp(UdpSocket),
    Tcp(TcpStream),
}

impl Socket {
    async fn receive(&mut self) -> Result<Bytes, Error> {
        match self {
            Self::Udp(socket) => {
                let mut message = Vec::with_capacity(REPLY_BYTES_MAX);
                socket.recv_buf(&mut message).await?;
                Ok(message.into())
            }
            Self::Tcp(stream) => {
                let record = read_record(stream).await?;
                // A reset leaves no TIME_WAIT behind, which would use up the ports of a busy caller.
                stream.set_zero_linger()?;
                Ok(record)
            }
        }
    }
}

async fn read_record(stream: &mut TcpStream) -> Result<Bytes, Error> {
    let mut record = Vec::new();
    loop {
        let marker = stream.read_u32().await?;
        let start = record.len();
        let bytes = start + (marker & !LAST_FRAGMENT) as usize;
        if bytes > REPLY_BYTES_MAX {
            let max = REPLY_BYTES_MAX;
            return Err(Error::TooLong { bytes, max });
        }
        record.resize(bytes, 0);
        stream.read_exact(&mut record[start..]).await?;
        if marker & LAST_FRAGMENT != 0 {
            return Ok(record.into());
        }
    }
}

fn encode(
    procedure: Procedure,
    credential: &Credential,
    arguments: &impl Encode,
) -> io::Result<(u32, Bytes)> {
    let xid = getrandom::u32()?;
    let header = CallHeader {
        xid,
        procedure,
        credential: credential.clone(),
    };
    let mut call = header.to_message();
    call.put(arguments);
    Ok((xid, call.into_bytes()?))
}

const REPLY_BYTES_MAX: usize = 4096;
