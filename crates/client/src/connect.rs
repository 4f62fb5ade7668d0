//! From a URL to a server: which address, and which transport.
//!
//! The URL's TCP port is what names the server, so the export is always looked for through it. The
//! RDMA port is only a guess, and another server on the same host may own it. An RDMA connection is
//! therefore kept only if it answers for the export's handle just as the TCP connection does. Where
//! there is no MOUNT service, the TCP port must instead know the NFSv4 session that was made over
//! RDMA.
//!
//! With no transport named, the fastest is taken: an adapter, then TCP, and RDMA in software only
//! from a server that has nothing else. The software transports are then tried side by side, so
//! that those whose packets vanish cost only one short wait in all.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_rpc::{self as rpc, rdma};
use futures_util::future::join_all;
use tracing::{debug, warn};

use crate::connection::Connection;
use crate::dial::{CONNECT_TIMEOUT, Dialer, addresses, connect_timeout};
use crate::mount::Mount;
use crate::mtu::MtuWatch;
use crate::negotiate::Discovery;
use crate::task::{Tasks, within};
use crate::v4::RenewedLease;
use crate::{Cause, Options, Transport, Url, Version, escape, v3};

/// A server, and the connection that carries our calls to it.
#[derive(Clone)]
pub(crate) struct ConnectedServer {
    dialer: Dialer,
    transport: Transport,
    connection: Connection,
    /// The lease, if NFSv4 is in use.
    lease: Option<RenewedLease>,
}

impl ConnectedServer {
    pub(crate) async fn connect(url: &Url, options: &Options) -> Result<(Self, Mount), Cause> {
        if !(1..=Options::CONNECTIONS_MAX).contains(&options.connections) {
            let why = format!(
                "cannot use {} connections; give a number from 1 to {}",
                options.connections,
                Options::CONNECTIONS_MAX
            );
            return Err(io::Error::new(ErrorKind::InvalidInput, why).into());
        }
        let (mut dialer, mut connection) = Dialer::reach(url, options, CONNECT_TIMEOUT).await?;
        let (server, mount) = loop {
            match Self::mount_first(dialer.clone(), connection, url.path()).await {
                Ok(mounted) => break mounted,
                Err(cause) => connection = dialer.strengthen(cause).await?,
            }
        };
        if let Err(cause) = server.connect_further().await {
            server.close().await;
            return Err(cause);
        }
        if options.hard {
            let log = Arc::new(rpc::client::OutageLog::new(server.addr()));
            for rpc in server.connection.clients() {
                rpc.make_hard(log.clone());
            }
        }
        debug!(
            "using NFS version {} over {}, for export {} of {}",
            mount.version(),
            server.transport(),
            escape(mount.export()),
            server.addr(),
        );
        Ok((server, mount))
    }

    /// Finds the export through the TCP `connection`, and mounts it over the best transport.
    async fn mount_first(
        dialer: Dialer,
        connection: Connection,
        path: &Path,
    ) -> Result<(Self, Mount), Cause> {
        let start = Instant::now();
        let discovery = Discovery::run(&dialer, &connection, path).await?;
        let tcp = Self {
            dialer,
            transport: Transport::Tcp,
            connection,
            lease: None,
        };
        let chosen = tcp.choose(&discovery, start.elapsed()).await;
        chosen.map_err(|cause| discovery.best_error(cause))
    }

    /// A further TCP connection, whatever carries the calls.
    pub(crate) async fn connect_tcp(&self) -> Result<(&Dialer, Connection), Cause> {
        Ok((&self.dialer, self.dialer.tcp(self.addr().port()).await?))
    }

    /// Mounts a further export, for use on the same connection.
    pub(crate) async fn mount_another(&self, path: &Path) -> Result<Mount, Cause> {
        let tcp = self.dialer.tcp(self.addr().port()).await?;
        let discovery = Discovery::run(&self.dialer, &tcp, path).await?;
        let mount = discovery.mount(&self.connection, self.lease.as_ref()).await;
        mount.map_err(|cause| discovery.best_error(cause))
    }

    /// Whether `url` leads to this server, and needs no proof of it that we have not had.
    pub(crate) async fn is_named_by(&self, url: &Url) -> bool {
        if !self.dialer.security.serves_for(url, self.options()) {
            return false;
        }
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
        // The connection may have moved to TCP since, after finding an MTU mismatch.
        match self.connection.rpc.transport() {
            rpc::Transport::Tcp => Transport::Tcp,
            _ => self.transport,
        }
    }

    pub(crate) async fn close(&self) {
        if let Some(lease) = &self.lease {
            lease.end().await;
        }
        self.connection.close().await;
    }

    /// Makes the connections beyond the first, and spreads the calls over all.
    async fn connect_further(&self) -> Result<(), Cause> {
        let count = self.options().connections;
        if count == 1 {
            return Ok(());
        }
        let mut further = Vec::new();
        let mut outcome = Ok(());
        for connected in join_all((1..count).map(|_| self.connect_again())).await {
            match connected {
                // A `secure` export would refuse just those calls that happen to go this way.
                Ok(other)
                    if self.connection.rpc.has_privileged_port()
                        && !other.rpc.has_privileged_port() =>
                {
                    warn!("using one connection less: no privileged source port is free");
                }
                Ok(other) => further.push(other),
                Err(cause) => outcome = Err(cause),
            }
        }
        debug!("using {} connections", further.len() + 1);
        self.connection.spread_over(further, self.options());
        outcome
    }

    /// A further connection like the first, which the server has answered.
    async fn connect_again(&self) -> Result<Connection, Cause> {
        let connection = match self.transport() {
            Transport::Tcp => self.dialer.tcp(self.addr().port()).await?,
            rdma => {
                let watch = self.connection.mtu_watch.as_deref();
                let may_use_tcp = watch.is_some_and(MtuWatch::may_use_tcp);
                self.dialer
                    .rdma(rdma, connect_timeout(rdma), may_use_tcp)
                    .await?
            }
        };
        if let Err(cause) = connection.ping().await {
            connection.close().await;
            return Err(connection.first_call_cause(cause));
        }
        Ok(connection)
    }

    /// Picks the transport. The discovery `took` a few round trips, which tells how far or how busy
    /// the server is.
    async fn choose(&self, discovery: &Discovery, took: Duration) -> Result<(Self, Mount), Cause> {
        match self.options().transport {
            Some(Transport::Tcp) => return self.mount_or_close(self.clone(), discovery).await,
            Some(named) => {
                return self
                    .mount_or_close(self.connect_named(named).await?, discovery)
                    .await;
            }
            None => {}
        }
        let wait_max = self
            .options()
            .rdma_wait
            .saturating_add(took.min(EXTRA_WAIT_MAX));
        if let Some(verbs) = self.try_adapter(discovery, wait_max).await {
            return Ok(verbs);
        }
        if discovery.has_nfs {
            debug!("not using RDMA in software: TCP is faster");
            return self.mount_or_close(self.clone(), discovery).await;
        }
        debug!("not using tcp: the server serves no NFS over it");
        // There is nothing to fall back on, so a second round waits as long as for a named
        // transport.
        for wait_max in [Some(wait_max), None] {
            if let Some(rdma) = self.connect_without_tcp(discovery, wait_max).await {
                return Ok(rdma);
            }
        }
        Err(Cause::NoVersion)
    }

    /// Mounts the export over this host's adapter, or logs why not.
    async fn try_adapter(
        &self,
        discovery: &Discovery,
        wait_max: Duration,
    ) -> Option<(Self, Mount)> {
        if !self.dialer.security.allows_rdma(self.options()) {
            debug!("not using RDMA: it has no TLS");
            return None;
        } else if !has_adapter() {
            debug!("not preferring verbs: this host has no RDMA adapter");
            return None;
        }
        let tried = async {
            let verbs = self
                .try_transport(Transport::Verbs, wait_max, discovery.has_nfs)
                .await?;
            self.mount_or_close(verbs, discovery).await
        };
        let (leads_there, why) = match tried.await {
            Ok(verbs) => return Some(verbs),
            Err(Cause::NoRdma(_, error)) => {
                let is_elsewhere =
                    matches!(error, rpc::Error::Rdma(rdma::Error::NoDeviceFor { .. }));
                (!is_elsewhere, error.to_string())
            }
            Err(cause) => (true, cause.to_string()),
        };
        let addr = self.addr();
        if leads_there && discovery.has_nfs && !addr.ip().is_loopback() {
            warn!("using TCP for {addr}, not the RDMA adapter: {why}");
        } else {
            debug!("not using verbs: {why}");
        }
        None
    }

    /// Mounts the export on `chosen`. If that fails, it closes `chosen`, because dropping an RDMA
    /// connection would not tell the server.
    async fn mount_or_close(
        &self,
        mut chosen: Self,
        discovery: &Discovery,
    ) -> Result<(Self, Mount), Cause> {
        match self.mount_on(&mut chosen, discovery).await {
            Ok(mount) => Ok((chosen, mount)),
            Err(cause) => {
                chosen.close().await;
                Err(cause)
            }
        }
    }

    async fn mount_on(&self, chosen: &mut Self, discovery: &Discovery) -> Result<Mount, Cause> {
        let transport = chosen.transport;
        let connection = &chosen.connection;
        // The server has named its ports over TLS, so they are sure to be its own.
        let is_joined = connection.control.is_some();
        if is_joined && self.options().nfs_version == Some(Version::V3) {
            let why = "RDMA in clear text can only join a session, which version 3 lacks";
            return Err(io::Error::new(ErrorKind::InvalidInput, why).into());
        }
        let is_unproven_rdma = transport != Transport::Tcp && !is_joined;
        if let Some(export) = discovery.export().filter(|_| is_unproven_rdma) {
            first_calls(
                transport,
                v3::check_same_server(&self.connection, connection, export),
            )
            .await?;
        }
        chosen.lease = discovery.lease(connection).await?;
        if let Some(lease) = &chosen.lease
            && is_unproven_rdma
            && discovery.export().is_none()
        {
            first_calls(transport, lease.check_same_server(&self.connection)).await?;
        }
        let mount = discovery.mount(connection, chosen.lease.as_ref()).await?;
        if is_unproven_rdma && discovery.export().is_none() {
            discovery.check_rdma_reaches(&mount).await?;
        }
        if let Some(lease) = chosen.lease.take_if(|_| mount.version() == Version::V3) {
            lease.end().await;
        }
        Ok(mount)
    }

    /// Tries the transports of [`RDMA_ONLY_ORDER`] side by side, and takes the first in that order
    /// that works. Without `wait_max`, each gets as long as if it were named.
    async fn connect_without_tcp(
        &self,
        discovery: &Discovery,
        wait_max: Option<Duration>,
    ) -> Option<(Self, Mount)> {
        let mut attempts = Vec::new();
        for transport in RDMA_ONLY_ORDER {
            let wait_max = wait_max.unwrap_or(connect_timeout(transport));
            let mut task = Tasks::new();
            let tcp = self.clone();
            task.spawn(async move { tcp.try_transport(transport, wait_max, false).await });
            attempts.push((transport, task));
        }
        let mut attempts = attempts.into_iter();
        while let Some((transport, mut task)) = attempts.next() {
            let attempt = task.next().await.expect("one task was spawned");
            let checked = match attempt {
                Ok(rdma) => self.mount_or_close(rdma, discovery).await,
                Err(cause) => Err(cause),
            };
            match checked {
                Ok(rdma) => {
                    attempts.for_each(|(other, _)| {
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

    /// Connects over a transport that was not named. The connection must answer a short call and a
    /// long one within about `wait_max`.
    async fn try_transport(
        &self,
        transport: Transport,
        wait_max: Duration,
        has_tcp: bool,
    ) -> Result<Self, Cause> {
        let rdma = self.with_connection(
            transport,
            self.dialer.rdma(transport, wait_max, has_tcp).await?,
        );
        let start = Instant::now();
        within(ANSWER_TIMEOUT, rdma.connection.ping()).await?;
        // A long call takes a few round trips, each about as slow as the NULL call was.
        let wait_max = wait_max.saturating_add(4 * start.elapsed());
        match within(wait_max, rdma.connection.send_long()).await {
            Ok(_) => Ok(rdma),
            Err(Cause::Rpc(rpc::Error::TimedOut { .. })) => Err(Cause::LongCallUnanswered),
            Err(cause) => Err(cause),
        }
    }

    /// Connects over the transport that was named. There is no other to fall back on, so the long
    /// call gets no time limit here: the connection's MTU watch decides when it is lost.
    async fn connect_named(&self, transport: Transport) -> Result<Self, Cause> {
        let wait_max = connect_timeout(transport);
        let rdma = self.with_connection(
            transport,
            self.dialer.rdma(transport, wait_max, false).await?,
        );
        first_calls(transport, rdma.connection.ping()).await?;
        match rdma.connection.send_long().await {
            Ok(_) => {}
            Err(Cause::LongCallUnanswered | Cause::Rpc(rpc::Error::TimedOut { .. })) => {
                return Err(Cause::LongCallUnanswered);
            }
            // The server may reject this test call, and yet take real calls.
            Err(cause) => debug!("cannot try full-size packets: {cause}"),
        }
        Ok(rdma)
    }

    /// The same server, on another connection.
    fn with_connection(&self, transport: Transport, connection: Connection) -> Self {
        Self {
            dialer: self.dialer.clone(),
            transport,
            connection,
            lease: None,
        }
    }
}

/// Awaits the first `calls` on a new RDMA connection. If they get no reply, the transport is
/// blamed.
async fn first_calls<T>(
    transport: Transport,
    calls: impl Future<Output = Result<T, Cause>>,
) -> Result<T, Cause> {
    match within(CONNECT_TIMEOUT, calls).await {
        Err(Cause::Rpc(error)) => Err(Cause::NoRdma(transport, error)),
        answered => answered,
    }
}

/// Whether an RDMA device has hardware behind it, as `rxe` and `siw` do not.
fn has_adapter() -> bool {
    let mut devices = fs::read_dir("/sys/class/infiniband").into_iter().flatten();
    devices.any(|entry| entry.is_ok_and(|entry| entry.path().join("device").exists()))
}

/// The transports to try for a server that has no NFS over TCP, fastest first.
const RDMA_ONLY_ORDER: [Transport; 3] = [Transport::Iwarp, Transport::Roce, Transport::Verbs];
/// The most that a slow server adds to [`Options::rdma_wait`].
const EXTRA_WAIT_MAX: Duration = Duration::from_secs(1);
/// How long to wait for the first reply on a transport that has connected.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
