//! From a URL to a server: which address, and which transport.
//!
//! The URL's TCP port is what names the server, so the export is always looked for through it. The
//! RDMA port is only a guess, and another server on the same host may own it. An RDMA connection is
//! therefore kept only if it answers for the export's handle just as the TCP one does or, where
//! there is no MOUNT, if the TCP port knows the session that was made on it.
//!
//! With no transport named, all kinds of RDMA are tried at once, so that those whose packets vanish
//! cost one short wait between them. The best that works is taken, and TCP if none does.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use flitfs_rpc as rpc;
use tracing::debug;

use crate::dial::{CONNECT_TIMEOUT, Dialer, addresses};
use crate::link::Link;
use crate::mount::Mount;
use crate::negotiate::Inquiry;
use crate::task::{Tasks, within};
use crate::v4::Keeper;
use crate::{Cause, Options, Transport, Url, Version, escape, v3};

/// A server, and the connection that carries our calls to it.
#[derive(Clone)]
pub(crate) struct Server {
    dialer: Dialer,
    transport: Transport,
    link: Link,
    /// If version 4 is in use.
    lease: Option<Keeper>,
}

impl Server {
    pub(crate) async fn connect(url: &Url, options: &Options) -> Result<(Self, Mount), Cause> {
        let (dialer, link) = Dialer::reach(url, options, CONNECT_TIMEOUT).await?;
        let start = Instant::now();
        let inquiry = Inquiry::make(&dialer, &link, url.path()).await?;
        let tcp = Self {
            dialer,
            transport: Transport::Tcp,
            link,
            lease: None,
        };
        let chosen = tcp.choose(&inquiry, start.elapsed()).await;
        let (server, mount) = chosen.map_err(|cause| inquiry.blame(cause))?;
        debug!(
            "using NFS version {} over {}, for export {} of {}",
            mount.version(),
            server.transport,
            escape(mount.export()),
            server.addr(),
        );
        Ok((server, mount))
    }

    /// Mounts a further export, for use on the same connection.
    pub(crate) async fn attach(&self, path: &Path) -> Result<Mount, Cause> {
        let tcp = self.dialer.tcp(self.addr().port()).await?;
        let inquiry = Inquiry::make(&self.dialer, &tcp, path).await?;
        let mount = inquiry.mount(&self.link, self.lease.as_ref()).await;
        mount.map_err(|cause| inquiry.blame(cause))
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
        if let Some(lease) = &self.lease {
            lease.end().await;
        }
        self.link.rpc.close().await;
    }

    /// Picks the transport. The inquiry `took` a few round trips, which tells how far or how busy
    /// the server is.
    async fn choose(&self, inquiry: &Inquiry, took: Duration) -> Result<(Self, Mount), Cause> {
        match self.options().transport {
            Some(Transport::Tcp) => return self.settle_on(self.clone(), inquiry).await,
            Some(named) => {
                let rdma = self.dial(named, CONNECT_TIMEOUT).await?;
                return self.settle_on(rdma, inquiry).await;
            }
            None => {}
        }
        let patience = (self.options().rdma_wait).saturating_add(took.min(GUESS_EXTRA_MAX));
        if let Some(rdma) = self.best_rdma(inquiry, patience).await {
            return Ok(rdma);
        }
        if inquiry.export().is_none() || self.link.serves(flitfs_nfs::v3::VERSION).await? {
            return self.settle_on(self.clone(), inquiry).await;
        }
        // There is nothing to fall back on, and so no hurry.
        let rdma = self.best_rdma(inquiry, CONNECT_TIMEOUT).await;
        rdma.ok_or(Cause::NoVersion)
    }

    /// Mounts the export on `chosen`, or else disconnects that: nothing else would tell the server.
    async fn settle_on(&self, mut chosen: Self, inquiry: &Inquiry) -> Result<(Self, Mount), Cause> {
        match self.mount_on(&mut chosen, inquiry).await {
            Ok(mount) => Ok((chosen, mount)),
            Err(cause) => {
                chosen.close().await;
                Err(cause)
            }
        }
    }

    async fn mount_on(&self, chosen: &mut Self, inquiry: &Inquiry) -> Result<Mount, Cause> {
        let (transport, link) = (chosen.transport, &chosen.link);
        let is_rdma = transport != Transport::Tcp;
        if let Some(export) = inquiry.export().filter(|_| is_rdma) {
            check_same(transport, v3::check_same_server(&self.link, link, export)).await?;
        }
        chosen.lease = inquiry.lease(link).await?;
        if let Some(lease) = &chosen.lease
            && is_rdma
            && inquiry.export().is_none()
        {
            check_same(transport, lease.check_same_server(&self.link)).await?;
        }
        let mount = inquiry.mount(link, chosen.lease.as_ref()).await?;
        if let Some(lease) = chosen.lease.take_if(|_| mount.version() == Version::V3) {
            lease.end().await;
        }
        Ok(mount)
    }

    async fn best_rdma(&self, inquiry: &Inquiry, patience: Duration) -> Option<(Self, Mount)> {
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
                Ok(rdma) => self.settle_on(rdma, inquiry).await,
                Err(cause) => Err(cause),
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
            lease: None,
        })
    }
}

async fn check_same(
    transport: Transport,
    check: impl Future<Output = Result<(), Cause>>,
) -> Result<(), Cause> {
    match within(CONNECT_TIMEOUT, check).await {
        Err(Cause::Rpc(error)) => Err(Cause::NoRdma(transport, error)),
        checked => checked,
    }
}

/// The most that a slow server adds to [`Options::rdma_wait`].
const GUESS_EXTRA_MAX: Duration = Duration::from_secs(1);
/// What a transport can cost if it connects, and then answers no call.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
