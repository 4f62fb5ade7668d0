//! From a URL to a server: which address, and which transport.
//!
//! The URL's TCP port is what names the server, so the export is always mounted through it. The
//! RDMA port is only a guess, and another server on the same host may own it. An RDMA connection is
//! therefore kept only if it answers for the export's handle just as the TCP one does.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use tokio::time::timeout;
use tracing::debug;

use crate::dial::{CONNECT_TIMEOUT, Dialer};
use crate::v3::{self, Export, Fingerprint, Link, Session};
use crate::{Cause, Options, Transport, Url, escape};

/// What is tried, in this order, when no transport is named. TCP comes after them.
const PREFERRED: [Transport; 1] = [Transport::Roce];

/// A server, and the connection that carries our calls to it.
#[derive(Clone)]
pub(crate) struct Server {
    dialer: Dialer,
    transport: Transport,
    link: Link,
}

impl Server {
    pub(crate) async fn connect(url: &Url, options: &Options) -> Result<(Self, Session), Cause> {
        let tcp = Self::reach(url, options).await?;
        let export = v3::mount(&tcp.dialer, &tcp.link, url.path()).await?;
        let server = match options.transport {
            Some(Transport::Tcp) => tcp,
            Some(named) => tcp.switch_to(named, &export, CONNECT_TIMEOUT).await?,
            None => tcp.switch_to_best(&export).await,
        };
        let (addr, transport) = (server.addr(), server.transport);
        let session = server.or_close(Session::new(server.link.clone(), export).await);
        let session = session.await?;
        debug!(
            "using NFS version {} over {transport}, for export {} of {addr}",
            v3::VERSION,
            escape(session.export()),
        );
        Ok((server, session))
    }

    /// Mounts a further export, for use on the same connection.
    pub(crate) async fn attach(&self, path: &Path) -> Result<Session, Cause> {
        let tcp = self.dialer.tcp(self.addr().port()).await?;
        let export = v3::mount(&self.dialer, &tcp, path).await?;
        Session::new(self.link.clone(), export).await
    }

    pub(crate) async fn is_named_by(&self, url: &Url) -> bool {
        let addrs = addresses(url).await;
        addrs.is_ok_and(|addrs| addrs.contains(&self.addr()))
    }

    pub(crate) fn addr(&self) -> SocketAddr {
        self.dialer.addr
    }

    pub(crate) fn options(&self) -> &Options {
        &self.dialer.options
    }

    pub(crate) fn transport(&self) -> Transport {
        self.transport
    }

    pub(crate) async fn close(&self) {
        self.link.rpc.close().await;
    }

    /// Connects over TCP, to the first of the host's addresses that lets us.
    async fn reach(url: &Url, options: &Options) -> Result<Self, Cause> {
        let addrs = addresses(url).await?;
        let mut failure = Cause::UnknownHost(io::ErrorKind::NotFound.into());
        for (index, &addr) in addrs.iter().enumerate() {
            let patience = match index + 1 == addrs.len() {
                true => CONNECT_TIMEOUT,
                false => NEXT_ADDRESS_TIMEOUT,
            };
            let options = options.clone();
            let (dialer, transport) = (Dialer { addr, options }, Transport::Tcp);
            match dialer.dial(transport, addr.port(), patience).await {
                Ok(link) => {
                    return Ok(Self {
                        dialer,
                        transport,
                        link,
                    });
                }
                Err(cause) => failure = cause,
            }
            debug!("{failure}");
        }
        Err(failure)
    }

    async fn switch_to_best(self, export: &Export) -> Self {
        for transport in PREFERRED {
            match self.switch_to(transport, export, GUESS_TIMEOUT).await {
                Ok(server) => return server,
                Err(Cause::NoRdma(_, error)) => debug!("not using {transport}: {error}"),
                Err(cause) => debug!("not using {transport}: {cause}"),
            }
        }
        self
    }

    async fn switch_to(
        &self,
        transport: Transport,
        export: &Export,
        patience: Duration,
    ) -> Result<Self, Cause> {
        let expected = match Fingerprint::take(&self.link, export).await {
            // It serves NFS over RDMA alone. That the handle is known there must do.
            Err(Cause::NoVersion) => None,
            taken => Some(taken?),
        };
        let port = self.options().rdma_port;
        let rdma = Self {
            dialer: self.dialer.clone(),
            transport,
            link: self.dialer.dial(transport, port, patience).await?,
        };
        let checked = match timeout(
            patience.max(ANSWER_TIMEOUT),
            Fingerprint::take(&rdma.link, export),
        )
        .await
        {
            Ok(Ok(found)) if expected.is_none_or(|tcp| tcp == found) => Ok(()),
            Ok(Err(Cause::Rpc(error))) if !matches!(error, flitfs_rpc::Error::Refused(_)) => {
                Err(Cause::NoRdma(transport, error))
            }
            Ok(_) => Err(Cause::OtherServer),
            Err(_) => {
                let silence = io::Error::from(io::ErrorKind::TimedOut);
                Err(Cause::NoRdma(transport, silence.into()))
            }
        };
        rdma.or_close(checked).await?;
        Ok(rdma)
    }

    /// Disconnects if `result` is a failure: nothing else would tell an RDMA server.
    async fn or_close<T>(&self, result: Result<T, Cause>) -> Result<T, Cause> {
        if result.is_err() {
            self.close().await;
        }
        result
    }
}

async fn addresses(url: &Url) -> Result<Vec<SocketAddr>, Cause> {
    let found = tokio::net::lookup_host((url.host(), url.port())).await;
    let canonical = |mut addr: SocketAddr| {
        addr.set_ip(addr.ip().to_canonical());
        addr
    };
    Ok(found.map_err(Cause::UnknownHost)?.map(canonical).collect())
}

/// What a transport that the server may not have can cost, when its packets just vanish.
const GUESS_TIMEOUT: Duration = Duration::from_millis(400);
/// What it can cost if it connects, and then answers no call.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// What an address can cost while there are others to try.
const NEXT_ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);
