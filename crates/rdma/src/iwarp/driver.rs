//! The task that moves a connection's bytes, and the owner's handle on it.
//!
//! The handle only queues work and takes completions. Between two turns of the driver every other
//! ready task of the loop runs, so what they post leaves in one batch.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use flitfs_runtime::{Pool, Spin, Watchdog};
use parking_lot::Mutex;
use tokio::runtime;

use super::link::Link;
use super::socket::Socket;
use super::stream::Stream;
use crate::config::Config;
use crate::connection::{Channel, Connection};
use crate::error::Error;
use crate::work::{Completion, Memory, Segment, Work};

/// A loop, and what the connections on it share. Its load is the number of references to it.
pub(super) struct Place {
    pub(super) runtime: runtime::Handle,
    pub(super) config: Config,
    pub(super) pool: Pool,
}

impl Place {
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
    place: Arc<Place>,
) -> Result<Connection, Error> {
    socket.reset_on_close()?;
    let peer_addr = socket.peer;
    let pool = place.pool.clone();
    let shared = Arc::new(Mutex::new(Shared {
        link: Link::new(stream, socket, pool.clone()),
        watchdog: Watchdog::new(place.config.peer_timeout),
        owner: None,
        driver: None,
    }));
    place
        .runtime
        .spawn(Driver(shared.clone()).run(place.clone()));
    Ok(Connection::new(
        Handle(shared),
        peer_addr,
        peer_private_data,
        pool,
    ))
}

struct Shared {
    link: Link,
    watchdog: Watchdog,
    /// Each while it sleeps.
    owner: Option<Waker>,
    driver: Option<Waker>,
}

/// Dropping it, as a runtime does when it shuts down, ends the connection.
struct Driver(Arc<Mutex<Shared>>);

impl Driver {
    async fn run(self, _load: Arc<Place>) {
        // Until the peer has spoken, it may need a nudge.
        for pause in (0..NUDGES_MAX).map(|count| FIRST_NUDGE * 2_u32.pow(count)) {
            let ended = tokio::time::timeout(pause, self.run_until(Link::is_ending)).await;
            if ended.is_ok() || !self.0.lock().link.stream.nudge() {
                break;
            }
        }
        self.run_until(Link::is_ending).await;
        let _ = tokio::time::timeout(WIND_UP_TIMEOUT, self.run_until(Link::is_over)).await;
    }

    async fn run_until(&self, is_done: fn(&Link) -> bool) {
        let mut spin = Spin::ADAPTIVE;
        while !poll_fn(|cx| self.poll_turn(cx, &mut spin, is_done)).await {
            tokio::task::yield_now().await;
        }
    }

    fn poll_turn(
        &self,
        cx: &mut Context<'_>,
        spin: &mut Spin,
        is_done: fn(&Link) -> bool,
    ) -> Poll<bool> {
        let Shared {
            link,
            watchdog,
            owner,
            driver,
        } = &mut *self.0.lock();
        *driver = None;
        let received_bytes = link.received_bytes;
        let turn = link.poll_turn(cx);
        if turn.is_pending() && watchdog.has_stalled(cx, link.progress_in_mid_message()) {
            link.give_up();
        }
        if link.stream.has_completions() || link.stream.error().is_some() {
            wake(owner);
        }
        if spin.polls_while_idle(link.received_bytes != received_bytes)
            || turn.is_ready()
            || is_done(link)
        {
            return Poll::Ready(is_done(link));
        }
        *driver = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut shared = self.0.lock();
        shared.link.stop();
        wake(&mut shared.owner);
    }
}

/// Dropping it disconnects.
struct Handle(Arc<Mutex<Shared>>);

impl Channel for Handle {
    fn pipeline_bytes(&self) -> usize {
        // Work is finished once TCP has taken it, and TCP's own buffer keeps the link busy.
        1 << 20
    }

    fn supports_remote_invalidation(&self) -> bool {
        true
    }

    fn post(&mut self, work: Work) {
        let Shared {
            link,
            owner,
            driver,
            ..
        } = &mut *self.0.lock();
        link.stream.post(work);
        if link.stream.has_completions() {
            wake(owner);
        }
        if link.stream.wants_to_send() || link.is_ending() {
            wake(driver);
        }
    }

    fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.0.lock().link.stream.expose(memory)
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        let Shared {
            link,
            owner,
            driver,
            ..
        } = &mut *self.0.lock();
        if !link.stream.can_receive() {
            wake(driver);
        }
        let outcome = link.stream.poll_completion().map(Ok);
        if let Some(outcome) = outcome.or_else(|| link.error().map(Err)) {
            return Poll::Ready(outcome);
        }
        *owner = Some(cx.waker().clone());
        Poll::Pending
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Shared {
            link,
            owner,
            driver,
            ..
        } = &mut *self.0.lock();
        if link.is_over() {
            return Poll::Ready(());
        }
        if link.close() {
            wake(driver);
        }
        *owner = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut shared = self.0.lock();
        shared.link.abandon();
        wake(&mut shared.driver);
    }
}

fn wake(sleeper: &mut Option<Waker>) {
    if let Some(waker) = sleeper.take() {
        waker.wake();
    }
}

const FIRST_NUDGE: Duration = Duration::from_millis(50);
/// The pauses double, so these span six seconds.
const NUDGES_MAX: u32 = 7;
/// How long the peer gets to take what is left and to end its own direction.
const WIND_UP_TIMEOUT: Duration = Duration::from_secs(2);
