//! The task that moves an endpoint's packets.
//!
//! A turn sends one batch, then reads one. Between turns every other ready task of the loop runs,
//! so a quick reply and the ACK of its request leave together. When traffic stops the driver may
//! [spin](Spin) for a moment; then it sleeps until a packet, an error, a deadline or a post.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use flitfs_runtime::Spin;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Sleep;

use super::endpoint::{Endpoint, ICMP_ERRORS_MAX, SharedEndpoint};
use super::registered_socket::RegisteredSocket;
use super::socket::{ReceiveBuffer, Socket};

/// Makes an endpoint of `socket`, which `runtime` will watch. A [`Driver`] must follow.
pub(super) fn register(socket: Socket, runtime: &Handle) -> io::Result<SharedEndpoint> {
    let _context = runtime.enter();
    let endpoint = Endpoint::new(RegisteredSocket::new(socket)?)?;
    Ok(Arc::new(Mutex::new(endpoint)))
}

/// Dropping it, as a runtime does when it shuts down, ends the endpoint's connections.
pub(super) struct Driver {
    pub(super) endpoint: SharedEndpoint,
    /// Every endpoint on the same port, this one included.
    pub(super) group: Vec<SharedEndpoint>,
    pub(super) spin: Spin,
}

impl Driver {
    /// The driver of an endpoint that has its UDP port to itself.
    pub(super) fn single(endpoint: &SharedEndpoint, spin: Spin) -> Self {
        Self {
            endpoint: endpoint.clone(),
            group: vec![endpoint.clone()],
            spin,
        }
    }

    pub(super) async fn run(mut self) {
        let mut receive_buffer = ReceiveBuffer::new();
        let mut sleep = pin!(tokio::time::sleep(Duration::ZERO));
        loop {
            let now = Instant::now();
            let Some(had_traffic) = self.turn(&mut receive_buffer, now) else {
                return;
            };
            if self.spin.polls_again(had_traffic, now) {
                tokio::task::yield_now().await;
            } else if self.wait(sleep.as_mut()).await.is_err() {
                return;
            }
        }
    }

    /// Takes one turn. Returns whether there was traffic, or `None` once the socket has closed.
    fn turn(&self, receive_buffer: &mut ReceiveBuffer, now: Instant) -> Option<bool> {
        let mut endpoint = self.endpoint.lock();
        let had_traffic = endpoint.transmit(now) | endpoint.receive(receive_buffer);
        endpoint.handle_timeouts(now);
        let has_errors = std::mem::take(&mut endpoint.has_errors);
        let socket = endpoint.registered.as_ref()?.socket();
        if has_errors {
            let icmp_errors: Vec<_> = std::iter::from_fn(|| socket.next_icmp_error())
                .take(ICMP_ERRORS_MAX)
                .collect();
            endpoint.has_errors = icmp_errors.len() == ICMP_ERRORS_MAX;
            drop(endpoint);
            // The kernel does not steer ICMP errors, so each may concern any endpoint of the group.
            for member in &self.group {
                let mut member = member.lock();
                icmp_errors
                    .iter()
                    .for_each(|error| member.queue_icmp_error(*error));
            }
        }
        Some(had_traffic || has_errors)
    }

    /// Waits until a turn is worth taking.
    async fn wait(&self, mut sleep: Pin<&mut Sleep>) -> io::Result<()> {
        // A full socket is retried after a pause. Watching it for writability would wake us for
        // every packet that leaves it.
        let retry = Instant::now() + BACKED_UP_PAUSE;
        poll_fn(|cx| {
            let endpoint = &mut *self.endpoint.lock();
            let has_work = endpoint.has_work();
            let Some(registered) = endpoint.registered.as_mut().filter(|_| !has_work) else {
                return Poll::Ready(Ok(()));
            };
            if let Poll::Ready(ready) = registered.poll_ready(cx) {
                return Poll::Ready(ready.map(|ready| endpoint.has_errors = ready.is_error()));
            }
            endpoint.driver_waker = Some(cx.waker().clone());
            let deadlines = endpoint
                .poll_timeout()
                .into_iter()
                .chain(endpoint.is_backed_up().then_some(retry));
            let Some(deadline) = deadlines.min() else {
                return Poll::Pending;
            };
            if sleep.deadline() != deadline.into() {
                sleep.as_mut().reset(deadline.into());
            }
            sleep.as_mut().poll(cx).map(Ok)
        })
        .await
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.endpoint.lock().stop();
    }
}

const BACKED_UP_PAUSE: Duration = Duration::from_micros(100);
