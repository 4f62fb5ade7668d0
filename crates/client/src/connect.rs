//! From a URL to a server: which address, and which transport.
//!
//! The URL's TCP port is what names the server, so the export is always mounted through it. The
//! RDMA port is only a guess, and another server on the same host may own it. An RDMA connection is
//! therefore kept only if it answers for the export's handle just as the TCP one does.
//!
//! With no transport named, all kinds of RDMA are tried at once, so that those whose packets vanish
//! cost one short wait between them. The best that works is taken, and TCP if none does.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use flitfs_rpc as rpc;
use tracing::debug;

use crate::dial::{CONNECT_TIMEOUT, Dialer, addresses};
use crate::task::{Tasks, within};
use crate::v3::{self, Export, Link, Session};
use crate::{Cause, Options, Transport, Url, escape};

/// A server, and the connection that carries our calls to it.
#[derive(Clone)]
pub(crate) struct Server {
    dialer: Dialer,
    transport: Transport,
    link: Link,
}

impl Server {
    pub(crate) async fn connect(url: &Url, options: &Options) -> Result<(Self, Session), Cause> {
        let (dialer, link) = Dialer::reach(url, options, CONNECT_TIMEOUT).await?;
        let start = Instant::now();
        let export = v3::mount(&dialer, &link, url.path()).await?;
        let tcp = Self {
            dialer,
            transport: Transport::Tcp,
            link,
        };
        let server = match options.transport {
            Some(Transport::Tcp) => tcp,
            Some(named) => tcp.switch_to(named, &export).await?,
            None => {
                // Mounting took a few round trips, which tells how far or how busy the server is.
                let extra = start.elapsed().min(GUESS_EXTRA_MAX);
                match tcp
                    .best_rdma(&export, options.rdma_wait.saturating_add(extra))
                    .await
                {
                    Some(rdma) => rdma,
                    None if tcp.link.serves_v3().await? => tcp,
                    // There is nothing to fall back on, and so no hurry.
                    None => tcp
                        .best_rdma(&export, CONNECT_TIMEOUT)
                        .await
                        .ok_or(Cause::NoVersion)?,
                }
            }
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

    async fn switch_to(&self, transport: Transport, export: &Export) -> Result<Self, Cause> {
        let rdma = self.dial(transport, CONNECT_TIMEOUT).await?;
        rdma.or_close(self.check_same(&rdma, export).await).await?;
        Ok(rdma)
    }

    async fn best_rdma(&self, export: &Export, patience: Duration) -> Option<Self> {
        let mut guesses = Transport::RDMA
            .map(|transport| {
                let (mut task, tcp) = (Tasks::new(), self.clone());
                task.spawn(async move { tcp.guess(transport, patience).await });
                (transport, task)
            })
            .into_iter();
        while let Some((transport, mut task)) = guesses.next() {
            let guess = task.next().await.expect("one task was spawned");
            let checked = match guess {
                Ok(rdma) => self.check_same(&rdma, export).await.map(|()| rdma),
                failure => failure,
            };
            match checked {
                Ok(rdma) => {
                    guesses.for_each(|(other, _)| {
                        debug!("not using {other}: {transport} comes first")
                    });
                    return Some(rdma);
                }
                Err(Cause::NoRdma(_, error)) => debug!("not using {transport}: {error}"),
                Err(cause) => debug!("not using {transport}: {cause}"),
            }
        }
        None
    }

    /// A connection that has carried full-size packets both ways.
    async fn guess(&self, transport: Transport, patience: Duration) -> Result<Self, Cause> {
        let rdma = self.dial(transport, patience).await?;
        let start = Instant::now();
        within(ANSWER_TIMEOUT, rdma.link.ping()).await?;
        // Two long calls take a few round trips, each about as slow as that one.
        let patience = patience.saturating_add(4 * start.elapsed());
        let long_messages = async {
            rdma.link.send_long().await?;
            rdma.link.receive_long().await
        };
        match within(patience, long_messages).await {
            Ok(_) => Ok(rdma),
            Err(Cause::Rpc(rpc::Error::TimedOut { .. })) => Err(Cause::LongCallUnanswered),
            Err(cause) => Err(cause),
        }
    }

    async fn dial(&self, transport: Transport, patience: Duration) -> Result<Self, Cause> {
        let (dialer, port) = (self.dialer.clone(), self.options().rdma_port);
        let link = dialer.dial(transport, port, patience).await?;
        Ok(Self {
            dialer,
            transport,
            link,
        })
    }

    async fn check_same(&self, rdma: &Self, export: &Export) -> Result<(), Cause> {
        let check = v3::check_same_server(&self.link, &rdma.link, export);
        match within(CONNECT_TIMEOUT, check).await {
            Err(Cause::Rpc(error)) => Err(Cause::NoRdma(rdma.transport, error)),
            checked => checked,
        }
    }

    /// Disconnects if `result` is a failure: nothing else would tell an RDMA server.
    async fn or_close<T>(&self, result: Result<T, Cause>) -> Result<T, Cause> {
        if result.is_err() {
            self.close().await;
        }
        result
    }
}

/// The most that a slow server adds to [`Options::rdma_wait`].
const GUESS_EXTRA_MAX: Duration = Duration::from_secs(1);
/// What a transport can cost if it connects, and then answers no call.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
