//! The task that moves a connection's bytes, and the owner's channel to it.
//!
//! The channel only queues work and takes completions. Between two turns of the driver every other
//! ready task of the loop runs, so what they post leaves in one batch.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use flitfs_runtime::{Pool, Spin, Watchdog};
use parking_lot::Mutex;
use tokio::runtime;

use super::connection::IwarpConnection;
use super::socket::Socket;
use super::stream::Stream;
use crate::config::Config;
use crate::connection::{Channel, Connection};
use crate::error::Error;
use crate::work::{Completion, Memory, Segment, Work};

/// An event loop, and what the iWARP connections on it share.
pub(super) struct IwarpLoop {
    pub(super) runtime: runtime::Handle,
    pub(super) config: Config,
    pub(super) pool: Pool,
}

impl IwarpLoop {
    pub(super) fn new(runtime: runtime::Handle, config: &Config) -> Self {
        Self {
            runtime,
            config: config.clone(),
            pool: config.pool.as_ref().map(Pool::child).unwrap_or_default(),
        }
    }
}

/// Puts a connection in full operation, on the loop that watches its socket.
pub(super) fn start(
    stream: Stream,
    socket: Socket,
    peer_private_data: Vec<u8>,
    event_loop: Arc<IwarpLoop>,
) -> Result<Connection, Error> {
    socket.reset_on_close()?;
    let peer_addr = socket.peer;
    let pool = event_loop.pool.clone();
    let driven = Arc::new(Mutex::new(DrivenConnection {
        connection: IwarpConnection::new(stream, socket, pool.clone()),
        watchdog: Watchdog::new(event_loop.config.peer_timeout),
        owner_waker: None,
        driver_waker: None,
    }));
    event_loop
        .runtime
        .spawn(Driver(driven.clone()).run(event_loop.clone()));
    Ok(Connection::new(
        IwarpChannel(driven),
        peer_addr,
        peer_private_data,
        pool,
    ))
}

/// A connection, with what its driver and its owner need to wake each other.
struct DrivenConnection {
    connection: IwarpConnection,
    watchdog: Watchdog,
    /// Each waker is set while its task sleeps.
    owner_waker: Option<Waker>,
    driver_waker: Option<Waker>,
}

/// Dropping it, as a runtime does when it shuts down, ends the connection.
struct Driver(Arc<Mutex<DrivenConnection>>);

impl Driver {
    async fn run(self, _load: Arc<IwarpLoop>) {
        // Repeat the ready-to-receive message until the peer sends an FPDU.
        for pause in (0..RTR_REPEATS_MAX).map(|count| RTR_REPEAT_PAUSE_MIN * 2_u32.pow(count)) {
            let ended =
                tokio::time::timeout(pause, self.run_until(IwarpConnection::is_ending)).await;
            if ended.is_ok() || !self.0.lock().connection.stream.repeat_rtr() {
                break;
            }
        }
        self.run_until(IwarpConnection::is_ending).await;
        let _ =
            tokio::time::timeout(CLOSE_TIMEOUT, self.run_until(IwarpConnection::is_closed)).await;
    }

    async fn run_until(&self, is_done: fn(&IwarpConnection) -> bool) {
        let mut spin = Spin::ADAPTIVE;
        while !poll_fn(|cx| self.poll_turn(cx, &mut spin, is_done)).await {
            tokio::task::yield_now().await;
        }
    }

    fn poll_turn(
        &self,
        cx: &mut Context<'_>,
        spin: &mut Spin,
        is_done: fn(&IwarpConnection) -> bool,
    ) -> Poll<bool> {
        let DrivenConnection {
            connection,
            watchdog,
            owner_waker,
            driver_waker,
        } = &mut *self.0.lock();
        *driver_waker = None;
        let received_bytes = connection.received_bytes;
        let turn = connection.poll_turn(cx);
        if turn.is_pending() && watchdog.has_stalled(cx, connection.progress_in_mid_message()) {
            connection.abort_stalled();
        }
        if connection.stream.has_completions() || connection.stream.error().is_some() {
            wake(owner_waker);
        }
        if spin.polls_while_idle(connection.received_bytes != received_bytes)
            || turn.is_ready()
            || is_done(connection)
        {
            return Poll::Ready(is_done(connection));
        }
        *driver_waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut driven = self.0.lock();
        driven.connection.stop();
        wake(&mut driven.owner_waker);
    }
}

/// Dropping it disconnects.
struct IwarpChannel(Arc<Mutex<DrivenConnection>>);

impl Channel for IwarpChannel {
    fn pipeline_bytes(&self) -> usize {
        // Work is finished once TCP has taken it, and TCP's own buffer keeps the link busy.
        1 << 20
    }

    fn supports_remote_invalidation(&self) -> bool {
        true
    }

    fn post(&mut self, work: Work) {
        let DrivenConnection {
            connection,
            owner_waker,
            driver_waker,
            ..
        } = &mut *self.0.lock();
        connection.stream.post(work);
        if connection.stream.has_completions() {
            wake(owner_waker);
        }
        if connection.stream.wants_to_send() || connection.is_ending() {
            wake(driver_waker);
        }
    }

    fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.0.lock().connection.stream.expose(memory)
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        let DrivenConnection {
            connection,
            owner_waker,
            driver_waker,
            ..
        } = &mut *self.0.lock();
        if !connection.stream.can_receive() {
            wake(driver_waker);
        }
        let outcome = connection.stream.poll_completion().map(Ok);
        if let Some(outcome) = outcome.or_else(|| connection.error().map(Err)) {
            return Poll::Ready(outcome);
        }
        *owner_waker = Some(cx.waker().clone());
        Poll::Pending
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let DrivenConnection {
            connection,
            owner_waker,
            driver_waker,
            ..
        } = &mut *self.0.lock();
        if connection.is_closed() {
            return Poll::Ready(());
        }
        if connection.close() {
            wake(driver_waker);
        }
        *owner_waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for IwarpChannel {
    fn drop(&mut self) {
        let mut driven = self.0.lock();
        driven.connection.abandon();
        wake(&mut driven.driver_waker);
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

const RTR_REPEAT_PAUSE_MIN: Duration = Duration::from_millis(50);
/// The pauses double, so these span six seconds.
const RTR_REPEATS_MAX: u32 = 7;
/// How long the peer gets to take what is left and to end its own direction.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
