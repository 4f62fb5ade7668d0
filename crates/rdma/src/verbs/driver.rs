//! The task that keeps a connection moving, and the owner's handle on it.
//!
//! A busy owner polls the device itself, and makes no system call. The driver covers for it: it
//! posts work when the owner yields, polls on briefly when traffic pauses, and then arms the
//! completion queue and sleeps. It sleeps only after finding the armed queue empty, so no
//! completion goes unnoticed.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Once};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use flitfs_capture as capture;
use flitfs_runtime::Spin;
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::time::{Interval, MissedTickBehavior};

use super::engine::{Engine, TICKS_PER_TIMEOUT};
use super::ffi::{CompletionChannel, EventChannel};
use super::link::Link;
use crate::config::Config;
use crate::connection::{Channel, Connection};
use crate::error::Error;
use crate::work::{Completion, Memory, Segment, Work};

/// The other end of a new connection.
pub(super) struct Peer {
    pub(super) addr: SocketAddr,
    pub(super) private_data: Vec<u8>,
    pub(super) has_confirmed: bool,
}

/// Makes a connection of `link`, with a driver on the current runtime. `seat` lives as long.
pub(super) fn start(
    mut link: Link,
    peer: Peer,
    config: &Config,
    seat: impl Send + 'static,
) -> Result<Connection, Error> {
    if capture::is_on() {
        static WARNING: Once = Once::new();
        WARNING
            .call_once(|| tracing::warn!("the capture cannot see the traffic of an RDMA device"));
    }
    let events = link.pair.id().watch()?;
    let notifications = link.pair.watch()?;
    let period = (config.peer_timeout / TICKS_PER_TIMEOUT).clamp(TICK_MIN, TICK_MAX);
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let pool = link.domain.pool.clone();
    let has_windows = link.pair.limits().has_windows;
    let engine = Arc::new(Mutex::new(Engine::new(link, peer.has_confirmed)));
    let driver = Driver {
        engine: engine.clone(),
        events,
        notifications,
        ticks,
        spin: Spin::ADAPTIVE,
        is_armed: false,
        is_resting: false,
    };
    tokio::spawn(async move {
        let _held = seat;
        driver.await;
    });
    let handle = Handle {
        engine,
        has_windows,
    };
    Ok(Connection::new(handle, peer.addr, peer.private_data, pool))
}

struct Driver {
    engine: Arc<Mutex<Engine>>,
    events: AsyncFd<Arc<EventChannel>>,
    notifications: AsyncFd<Arc<CompletionChannel>>,
    ticks: Interval,
    spin: Spin,
    is_armed: bool,
    /// The next tick has been put off.
    is_resting: bool,
}

impl Driver {
    fn drive(&mut self, cx: &mut Context<'_>) -> io::Result<Poll<()>> {
        let mut engine = self.engine.lock();
        while let Poll::Ready(mut ready) = self.notifications.poll_read_ready(cx)? {
            ready.clear_ready();
            engine.take_notifications()?;
            self.is_armed = false;
        }
        while let Poll::Ready(mut ready) = self.events.poll_read_ready(cx)? {
            ready.clear_ready();
            engine.take_cm_events()?;
        }
        while self.ticks.poll_tick(cx).is_ready() {
            engine.tick();
            self.is_resting = false;
        }
        engine.turn();
        if engine.has_ended() {
            return Ok(Poll::Ready(()));
        }
        if self.spin.polls_again(engine.take_traffic(), Instant::now()) {
            cx.waker().wake_by_ref();
            return Ok(Poll::Pending);
        }
        engine.set_driver(cx.waker());
        if !self.is_armed {
            engine.arm()?;
            self.is_armed = true;
            engine.turn();
        }
        if self.is_resting != engine.may_rest() {
            self.is_resting = !self.is_resting;
            let ticks = if self.is_resting { REST_TICKS } else { 1 };
            self.ticks.reset_after(ticks * self.ticks.period());
        }
        Ok(Poll::Pending)
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.drive(cx).unwrap_or_else(|error| {
            self.engine.lock().end(error.into());
            Poll::Ready(())
        })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.engine.lock().end(Error::LoopStopped);
    }
}

struct Handle {
    engine: Arc<Mutex<Engine>>,
    has_windows: bool,
}

impl Channel for Handle {
    fn supports_remote_invalidation(&self) -> bool {
        self.has_windows
    }

    fn post(&mut self, work: Work) {
        self.engine.lock().post(work);
    }

    fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.engine.lock().expose(memory)
    }

    fn can_expose(&self) -> bool {
        self.engine.lock().can_expose()
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        self.engine.lock().poll_completion(cx)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.engine.lock().poll_close(cx)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.engine.lock().close();
    }
}

const REST_TICKS: u32 = 60;
const TICK_MIN: Duration = Duration::from_millis(1);
const TICK_MAX: Duration = Duration::from_secs(3600);
