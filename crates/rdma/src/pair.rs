//! Two connected ends in one process: real queue pairs, back to back, on a perfect link.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use flitfs_runtime::Pool;
use parking_lot::Mutex;

use crate::config::Config;
use crate::connection::{Channel, Connection};
use crate::counters::Counters;
use crate::error::{Error, Status};
use crate::ib::packet::Service;
use crate::ib::qp::QueuePair;
use crate::ib::rc::Attributes;
use crate::ib::{Mtu, Psn, Qpn};
use crate::work::{Completion, Memory, Segment, Work};

pub(crate) fn new(config: &Config, data_a: &[u8], data_b: &[u8]) -> (Connection, Connection) {
    let attributes = Attributes {
        peer_qp: Qpn::default(),
        mtu: Mtu::MAX,
        send_psn: Psn::default(),
        receive_psn: Psn::default(),
        initiator_depth: 16,
        responder_resources: 16,
        rnr_retry: config.rnr_retry.min(7),
        peer_timeout: config.peer_timeout,
        receive_bytes: config.receive_bytes,
        receive_depth: config.receive_depth,
        credits_are_window: false,
        paces_responses: false,
    };
    let pool = Pool::default();
    let loopback = Arc::new(Mutex::new(Loopback {
        qps: [(); 2].map(|()| QueuePair::new(Service::of(config), attributes, pool.clone())),
        wakers: [None, None],
        now: Instant::now(),
    }));
    let end = |side, peer_data: &[u8]| {
        let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        Connection::new(
            PairChannel {
                loopback: loopback.clone(),
                side,
            },
            addr,
            peer_data.to_vec(),
            pool.clone(),
        )
    };
    (end(0, data_b), end(1, data_a))
}

struct Loopback {
    qps: [QueuePair; 2],
    wakers: [Option<Waker>; 2],
    /// A virtual clock.
    now: Instant,
}

impl Loopback {
    /// Delivers packets until neither queue pair has one to send.
    fn run_until_idle(&mut self) {
        let [a, b] = &mut self.qps;
        // Nothing is lost, so the only timer left running is the wait after an RNR NAK.
        self.now = a
            .poll_timeout()
            .max(b.poll_timeout())
            .unwrap_or(self.now)
            .max(self.now);
        a.handle_timeout(self.now);
        b.handle_timeout(self.now);
        while deliver_one(a, b, self.now) | deliver_one(b, a, self.now) {}
        if a.error().or(b.error()).is_some() {
            a.flush();
            b.flush();
        }
        for (qp, waker) in self.qps.iter().zip(&mut self.wakers) {
            if let Some(waker) = waker.take_if(|_| qp.has_completions() || qp.error().is_some()) {
                waker.wake();
            }
        }
    }
}

fn deliver_one(from: &mut QueuePair, to: &mut QueuePair, now: Instant) -> bool {
    from.poll_transmit(now)
        .map(|packet| to.handle_packet(&packet.borrowed(), now))
        .is_some()
}

struct PairChannel {
    loopback: Arc<Mutex<Loopback>>,
    side: usize,
}

impl Channel for PairChannel {
    fn supports_remote_invalidation(&self) -> bool {
        true
    }

    fn is_reliable(&self) -> bool {
        self.loopback.lock().qps[self.side].is_reliable()
    }

    fn counters(&self) -> Option<Counters> {
        Some(self.loopback.lock().qps[self.side].counters())
    }

    fn post(&mut self, work: Work) {
        let mut loopback = self.loopback.lock();
        loopback.qps[self.side].post(work);
        loopback.run_until_idle();
    }

    fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.loopback.lock().qps[self.side].expose(memory)
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        let mut loopback = self.loopback.lock();
        let qp = &mut loopback.qps[self.side];
        match (qp.poll_completion(), qp.error()) {
            (Some(completion), _) => {
                loopback.run_until_idle();
                Poll::Ready(Ok(completion))
            }
            (_, Some(Status::Flushed)) => Poll::Ready(Err(Error::Disconnected)),
            (_, Some(status)) => Poll::Ready(Err(Error::Failed(status))),
            (_, None) => {
                loopback.wakers[self.side] = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    fn poll_close(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
}

impl Drop for PairChannel {
    fn drop(&mut self) {
        let mut loopback = self.loopback.lock();
        loopback.qps[self.side].flush();
        loopback.run_until_idle();
    }
}
