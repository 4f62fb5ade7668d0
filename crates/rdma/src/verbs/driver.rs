//! The task that keeps a connection moving, and the owner's channel to it.
//!
//! A busy owner polls the device itself, and makes no system call. The driver does the rest: it
//! posts work when the owner yields, keeps polling briefly when traffic pauses, and then arms the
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

use super::connection::{TICKS_PER_TIMEOUT, VerbsConnection};
use super::ffi::{CompletionChannel, EventChannel};
use super::resources::DeviceResources;
use crate::config::Config;
use crate::connection::{Channel, Connection};
use crate::error::Error;
use crate::work::{Completion, Memory, Segment, Work};

/// The other end of a new connection.
pub(super) struct PeerInfo {
    pub(super) addr: SocketAddr,
    pub(super) private_data: Vec<u8>,
    pub(super) has_confirmed: bool,
}

/// Starts a connection on `resources`, with a driver on the current runtime. The driver holds
/// `event_loop` until it ends, so that the connection counts towards that loop's load.
pub(super) fn start(
    mut resources: DeviceResources,
    peer: PeerInfo,
    config: &Config,
    event_loop: impl Send + 'static,
) -> Result<Connection, Error> {
    if capture::is_on() {
        static WARNING: Once = Once::new();
        WARNING
            .call_once(|| tracing::warn!("the capture cannot see the traffic of an RDMA device"));
    }
    let events = resources.qp.id().watch()?;
    let notifications = resources.qp.watch()?;
    let period = (config.peer_timeout / TICKS_PER_TIMEOUT).clamp(TICK_MIN, TICK_MAX);
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let pool = resources.domain.pool.clone();
    let has_windows = resources.qp.limits().has_windows;
    let connection = Arc::new(Mutex::new(VerbsConnection::new(
        resources,
        peer.has_confirmed,
    )));
    let driver = Driver {
        connection: connection.clone(),
        events,
        notifications,
        ticks,
        spin: Spin::ADAPTIVE,
        is_armed: false,
        is_ticking_slowly: false,
    };
    tokio::spawn(async move {
        let _held = event_loop;
        driver.await;
    });
    let channel = VerbsChannel {
        connection,
        has_windows,
    };
    Ok(Connection::new(channel, peer.addr, peer.private_data, pool))
}

struct Driver {
    connection: Arc<Mutex<VerbsConnection>>,
    events: AsyncFd<Arc<EventChannel>>,
    notifications: AsyncFd<Arc<CompletionChannel>>,
    ticks: Interval,
    spin: Spin,
    is_armed: bool,
    /// The connection is quiescent, so the next tick comes only after `QUIESCENT_TICKS` periods.
    is_ticking_slowly: bool,
}

impl Driver {
    fn drive(&mut self, cx: &mut Context<'_>) -> io::Result<Poll<()>> {
        let mut connection = self.connection.lock();
        while let Poll::Ready(mut ready) = self.notifications.poll_read_ready(cx)? {
            ready.clear_ready();
            connection.take_notifications()?;
            self.is_armed = false;
        }
        while let Poll::Ready(mut ready) = self.events.poll_read_ready(cx)? {
            ready.clear_ready();
            connection.take_cm_events()?;
        }
        while self.ticks.poll_tick(cx).is_ready() {
            connection.tick();
            self.is_ticking_slowly = false;
        }
        connection.turn();
        if connection.has_ended() {
            return Ok(Poll::Ready(()));
        }
        if self
            .spin
            .polls_again(connection.take_traffic(), Instant::now())
        {
            cx.waker().wake_by_ref();
            return Ok(Poll::Pending);
        }
        connection.set_driver(cx.waker());
        if !self.is_armed {
            connection.arm()?;
            self.is_armed = true;
            connection.turn();
        }
        if self.is_ticking_slowly != connection.is_quiescent() {
            self.is_ticking_slowly = !self.is_ticking_slowly;
            let ticks = if self.is_ticking_slowly {
                QUIESCENT_TICKS
            } else {
                1
            };
            self.ticks.reset_after(ticks * self.ticks.period());
        }
        Ok(Poll::Pending)
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.drive(cx).unwrap_or_else(|error| {
            self.connection.lock().end(error.into());
            Poll::Ready(())
        })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.connection.lock().end(Error::LoopStopped);
    }
}

struct VerbsChannel {
    connection: Arc<Mutex<VerbsConnection>>,
    has_windows: bool,
}

impl Channel for VerbsChannel {
    fn supports_remote_invalidation(&self) -> bool {
        self.has_windows
    }

    fn post(&mut self, work: Work) {
        self.connection.lock().post(work);
    }

    fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.connection.lock().expose(memory)
    }

    fn can_expose(&self) -> bool {
        self.connection.lock().can_expose()
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        self.connection.lock().poll_completion(cx)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.connection.lock().poll_close(cx)
    }
}

impl Drop for VerbsChannel {
    fn drop(&mut self) {
        self.connection.lock().close();
    }
}

const QUIESCENT_TICKS: u32 = 60;
const TICK_MIN: Duration = Duration::from_millis(1);
const TICK_MAX: Duration = Duration::from_secs(3600);
