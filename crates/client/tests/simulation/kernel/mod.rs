//! Stands in for Linux: the clock, randomness, sockets and epoll of several hosts.
//!
//! This binary defines the C library's [functions](calls) for them, so the linker binds std, tokio
//! and flitfs to ours, and the code under test is the code that ships. No socket is real.

mod calls;
pub(crate) mod clock;
mod network;
mod tcp;
mod udp;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::RawFd;
use std::task::Waker;
use std::time::Duration;

use libc::{EPOLLERR, EPOLLIN, epoll_event};
use rustix::io::Errno;

use self::clock::now;
pub(crate) use self::network::{Network, NetworkFaults};

/// The hosts are numbered, and host `n` has the addresses 127.0.n.0/24.
pub(crate) const SERVER: usize = 0;

thread_local! {
    static KERNEL: RefCell<Option<Kernel>> = const { RefCell::new(None) };
    /// The host whose code is running.
    pub(crate) static HOST: Cell<usize> = const { Cell::new(SERVER) };
}

/// Puts this thread under a new kernel. The thread must not have made a hash map yet, since that
/// would have drawn its keys from the real `getrandom`.
pub(crate) fn boot(seed: u64, network: Network, hosts: usize) {
    clock::start(seed);
    KERNEL.set(Some(Kernel {
        network,
        due: vec![Duration::MAX; hosts],
        on_idle: None,
        sockets: BTreeMap::new(),
        descriptors: BTreeMap::new(),
        events: BTreeMap::new(),
        serial: 0,
    }));
}

pub(crate) fn with<T>(work: impl FnOnce(&mut Kernel) -> T) -> T {
    KERNEL.with_borrow_mut(|kernel| work(kernel.as_mut().expect("this thread is simulated")))
}

pub(crate) struct Kernel {
    pub(crate) network: Network,
    /// When each host next has something to do.
    pub(crate) due: Vec<Duration>,
    /// Woken when the running host calls `epoll_wait`, which ends its turn.
    pub(crate) on_idle: Option<Waker>,
    sockets: BTreeMap<Id, Socket>,
    descriptors: BTreeMap<RawFd, Id>,
    events: BTreeMap<(Duration, u64), Event>,
    serial: u64,
}

/// Names a socket. Unlike a descriptor, it is never reused and is the same in every run.
type Id = u64;

struct Socket {
    host: usize,
    local: SocketAddrV4,
    peer: Option<SocketAddrV4>,
    kind: Kind,
    /// Fails the next call.
    error: Option<Errno>,
    /// The token under which the socket is registered with epoll.
    token: Option<u64>,
    has_event: bool,
}

enum Kind {
    Udp(udp::Queues),
    Stream(tcp::Stream),
    Listener(VecDeque<Id>),
}

enum Event {
    GsoBatch(udp::GsoBatch),
    IcmpError(udp::GsoBatch),
    Carry(Id),
    Probe(Id),
    Reset(Id),
}

/// What the simulation does to the hosts.
impl Kernel {
    pub(crate) fn next_event(&self) -> Option<Duration> {
        self.events.first_key_value().map(|(&(time, _), _)| time)
    }

    pub(crate) fn handle_events(&mut self) {
        while self.next_event().is_some_and(|time| time <= now()) {
            match self.events.pop_first().unwrap().1 {
                Event::GsoBatch(batch) => self.deliver(batch),
                Event::IcmpError(batch) => self.deliver_icmp_error(batch),
                Event::Carry(id) => self.carry(id),
                Event::Probe(id) => self.probe(id),
                Event::Reset(id) => self.abort(id, Errno::CONNRESET),
            }
        }
    }

    /// Closes the sockets of a host whose process has died. If the host has lost its power too, they
    /// vanish without a packet.
    pub(crate) fn kill(&mut self, host: usize) {
        let ids = self.sockets_of(host);
        self.descriptors.retain(|_, id| !ids.contains(id));
        for id in ids {
            if self.network.is_unplugged(host) {
                self.sockets.remove(&id);
            } else {
                self.close(id);
            }
        }
        self.due[host] = Duration::MAX;
    }

    /// Breaks a client's connections, as a firewall does that forgets them.
    pub(crate) fn disconnect(&mut self, host: usize) {
        for id in self.sockets_of(host) {
            let Socket { kind, local, .. } = &self.sockets[&id];
            match kind {
                // A host's own services stay within reach.
                _ if local.port() < FIRST_EPHEMERAL_PORT && !matches!(kind, Kind::Stream(_)) => {}
                Kind::Udp(_) => self.network.block(*local),
                _ => {
                    // The server may never hear of it.
                    if self.network.rng.bool() {
                        self.reset_peer(id);
                    }
                    self.abort(id, Errno::CONNRESET);
                }
            }
        }
    }

    /// Lets nothing reach the sockets that a client has now, and tells neither end.
    pub(crate) fn block(&mut self, host: usize) {
        for id in self.sockets_of(host) {
            self.network.block(self.sockets[&id].local);
        }
    }

    fn sockets_of(&self, host: usize) -> Vec<Id> {
        let own = self.sockets.iter().filter(|(_, it)| it.host == host);
        own.map(|(&id, _)| id).collect()
    }

    fn schedule(&mut self, after: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((now() + after, self.serial), event);
    }
}

/// What all kinds of socket have in common.
impl Kernel {
    fn open(&mut self, host: usize, kind: Kind) -> Id {
        self.serial += 1;
        let socket = Socket {
            host,
            local: SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0),
            peer: None,
            kind,
            error: None,
            token: None,
            has_event: false,
        };
        self.sockets.insert(self.serial, socket);
        self.serial
    }

    fn socket(&mut self, id: Id) -> &mut Socket {
        self.sockets.get_mut(&id).expect("the socket is open")
    }

    fn bind(&mut self, id: Id, mut addr: SocketAddrV4) -> Result<(), Errno> {
        let Socket { host, ref kind, .. } = self.sockets[&id];
        // A client that got RoCE's own port would drive it from another thread.
        if host != SERVER && matches!(kind, Kind::Udp(_)) && udp::RDMA_PORTS.contains(&addr.port())
        {
            return Err(Errno::ADDRINUSE);
        }
        if addr.ip().is_unspecified() {
            addr.set_ip(self.network.address(host));
        }
        if addr.port() == 0 {
            addr.set_port(FIRST_EPHEMERAL_PORT + (id % 32768) as u16);
        }
        self.socket(id).local = addr;
        Ok(())
    }

    fn connect(&mut self, id: Id, peer: SocketAddrV4) -> Result<(), Errno> {
        let local = self.socket(id).local;
        if local.port() == 0 {
            self.bind(id, local)?;
        }
        self.socket(id).peer = Some(peer);
        match self.socket(id).kind {
            Kind::Udp(_) => Ok(()),
            _ => self.start_handshake(id),
        }
    }

    fn find(&self, addr: SocketAddrV4, fits: fn(&Kind) -> bool) -> Option<Id> {
        let mut sockets = self.sockets.iter();
        let found = sockets.find(|(_, it)| it.local == addr && fits(&it.kind));
        found.map(|(&id, _)| id)
    }

    fn close(&mut self, id: Id) {
        let Some(socket) = self.sockets.get_mut(&id) else {
            return;
        };
        socket.token = None;
        match &mut socket.kind {
            Kind::Stream(_) => return self.close_stream(id),
            Kind::Listener(backlog) => {
                for unaccepted in std::mem::take(backlog) {
                    self.close(unaccepted);
                }
            }
            Kind::Udp(_) => {}
        }
        self.sockets.remove(&id);
    }

    fn notify(&mut self, id: Id) {
        let socket = self.socket(id);
        socket.has_event = true;
        let host = socket.host;
        if socket.token.is_some() {
            self.due[host] = now();
        }
    }

    /// An edge-triggered `epoll_wait` that, in place of sleeping, notes when the host is due again.
    fn poll(&mut self, count_max: usize, timeout: Option<Duration>) -> Vec<epoll_event> {
        let host = HOST.get();
        let own = self.sockets.values_mut().filter(|it| it.host == host);
        let ready: Vec<_> = own.filter_map(Socket::take_event).take(count_max).collect();
        self.due[host] = match timeout {
            _ if !ready.is_empty() => now(),
            Some(timeout) => now() + timeout,
            None => Duration::MAX,
        };
        self.on_idle.take().expect("a host has a turn").wake();
        ready
    }
}

impl Socket {
    fn take_event(&mut self) -> Option<epoll_event> {
        let token = self.token.filter(|_| std::mem::take(&mut self.has_event))?;
        let readiness = match &self.kind {
            Kind::Udp(queues) => queues.readiness(),
            Kind::Stream(stream) => stream.readiness(),
            Kind::Listener(backlog) => flag(EPOLLIN, !backlog.is_empty()),
        };
        let events = readiness | flag(EPOLLERR, self.error.is_some());
        (events != 0).then_some(epoll_event { events, u64: token })
    }

    fn check(&mut self) -> Result<(), Errno> {
        self.error.take().map_or(Ok(()), Err)
    }
}

fn flag(bits: i32, is_set: bool) -> u32 {
    if is_set { bits as u32 } else { 0 }
}

const FIRST_EPHEMERAL_PORT: u16 = 32768;
