//! Decides which reply to evict.
//!
//! The replies that matter are the last ones of a connection that broke, and they grow old while
//! other connections stay busy. Evicting the oldest reply of all would lose exactly those. So the
//! victim is the oldest reply of the connection that has the most, on the host that has the most.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Instant;

use foldhash::HashMap;

use super::{CallKey, ConnectionId};

/// The answered calls, grouped by host and by connection.
#[derive(Default)]
pub(super) struct EvictionQueue {
    hosts: HashMap<IpAddr, Host>,
    len: usize,
}

#[derive(Default)]
struct Host {
    /// The calls of each connection, oldest first. No queue is empty.
    connections: HashMap<ConnectionId, VecDeque<(Instant, CallKey)>>,
    len: usize,
}

impl EvictionQueue {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push(&mut self, connection: ConnectionId, key: CallKey, now: Instant) {
        let host = self.hosts.entry(key.client).or_default();
        let calls = host.connections.entry(connection).or_default();
        calls.push_back((now, key));
        host.len += 1;
        self.len += 1;
    }

    /// Removes the call that is to be evicted next.
    pub(super) fn pop(&mut self) -> Option<CallKey> {
        let host = self.hosts.values_mut().max_by_key(|host| host.len)?;
        let (&connection, calls) = host
            .connections
            .iter_mut()
            .max_by_key(|(_, calls)| (calls.len(), Reverse(calls[0].0)))?;
        let (_, key) = calls.pop_front()?;
        if calls.is_empty() {
            host.connections.remove(&connection);
        }
        host.len -= 1;
        if host.len == 0 {
            self.hosts.remove(&key.client);
        }
        self.len -= 1;
        Some(key)
    }

    /// Removes the calls whose time `is_over` and passes them to `forget`. It also shrinks the
    /// queues that have too much spare capacity.
    pub(super) fn expire(
        &mut self,
        is_over: impl Fn(Instant) -> bool,
        mut forget: impl FnMut(CallKey),
    ) {
        self.hosts.retain(|_, host| {
            host.connections.retain(|_, calls| {
                while let Some((_, key)) = calls.pop_front_if(|(at, _)| is_over(*at)) {
                    forget(key);
                    host.len -= 1;
                    self.len -= 1;
                }
                calls.shrink_to(2 * calls.len());
                !calls.is_empty()
            });
            host.connections.shrink_to(2 * host.connections.len());
            host.len > 0
        });
    }
}
