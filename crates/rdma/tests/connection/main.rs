//! The conformance suite: what the connection API promises, checked on every provider.

mod allocation;
mod listeners;
mod operations;
mod tid;

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;
use std::{env, thread};

use bytes::Bytes;
use flitfs_rdma::{
    Completion, Config, Connection, Error, Fabric, Key, Lid, Listener, Origin, Provider,
    RejectReason, Segment, Status,
};
use flitfs_runtime::Buffer;
use flitfs_test_support::pattern;
use tokio::runtime::{Builder, Handle};

use self::listeners::*;

/// Runs groups of the functions below as the tests of one subject.
macro_rules! suite {
    (#[$attribute:meta] $name:ident, $subject:expr, $($group:ident),+) => {
        mod $name {
            use super::*;
            $(suite!(@$group #[$attribute] $subject);)+
        }
    };
    ($name:ident, $($rest:tt)+) => {
        suite!(#[cfg(test)] $name, $($rest)+);
    };
    (@connections #[$attribute:meta] $subject:expr) => {
        suite! { @tests #[$attribute] $subject;
            each_end_gets_the_others_private_data
            the_server_may_speak_first
            sends_beyond_the_receive_depth_wait_for_the_receiver
            a_send_longer_than_the_receive_buffer_ends_the_connection
            a_write_is_in_place_when_the_send_after_it_arrives
            a_read_gathers_its_parts
            both_ends_can_read_and_write_at_once
            a_key_is_no_good_on_another_connection
            a_region_is_reachable_only_as_exposed
            work_that_does_not_fit_its_memory_ends_the_connection
            what_was_sent_before_closing_or_dropping_arrives_before_the_end
        }
    };
    (@listeners #[$attribute:meta] $subject:expr) => {
        suite! { @tests #[$attribute] $subject;
            a_wildcard_listener_answers_from_the_address_that_was_asked
            many_connections_on_many_loops_outlive_their_listener
            a_port_is_free_as_soon_as_the_listener_and_its_connections_are_gone
            a_failure_to_connect_names_its_cause
            a_runtime_that_shuts_down_ends_its_connections
        }
    };
    (@tests #[$attribute:meta] $subject:expr; $($test:ident)+) => {$(
        #[tokio::test]
        #[$attribute]
        async fn $test() {
            super::$test($subject).await;
        }
    )+};
}

suite!(pair, Subject::Pair, connections);
suite!(
    roce_ipv4,
    Subject::At(Provider::Roce, "127.0.0.1"),
    connections,
    listeners
);
suite!(
    roce_ipv6,
    Subject::At(Provider::Roce, "::1"),
    connections,
    listeners
);
suite!(
    opa_9b,
    Subject::At(Provider::Opa, "127.0.0.1"),
    connections,
    listeners
);
suite!(
    opa_9b_with_grh,
    Subject::Opa("::1", [0xBFFF, 0xBFFE]),
    connections,
    listeners
);
suite!(
    opa_16b_by_the_server,
    Subject::Opa("127.0.0.1", [7, 0xC000]),
    connections,
    listeners
);
suite!(
    opa_16b_by_the_client,
    Subject::Opa("::1", [0xAB_CDEF, 7]),
    connections,
    listeners
);
suite!(
    iwarp_ipv4,
    Subject::At(Provider::Iwarp, "127.0.0.1"),
    connections,
    listeners
);
suite!(
    iwarp_ipv6,
    Subject::At(Provider::Iwarp, "::1"),
    connections,
    listeners
);
suite!(
    #[ignore = "needs an RDMA device, with its address in FLITFS_DEVICE_ADDRESS; run lab/test"]
    verbs,
    Subject::At(
        Provider::Verbs,
        env::var("FLITFS_DEVICE_ADDRESS").unwrap().leak()
    ),
    connections,
    listeners
);

/// What is under test.
#[derive(Clone, Copy)]
enum Subject {
    Pair,
    At(Provider, &'static str),
    /// With a global route, between the client's LID and the server's.
    Opa(&'static str, [u32; 2]),
}

impl Subject {
    /// Returns the client's end and the server's, after dropping their listener.
    async fn connect(self) -> (Connection, Connection) {
        match self {
            Self::Pair => Connection::pair(&config(), b"client", b"server"),
            _ => self.listen(2).connect().await,
        }
    }

    fn is_device(self) -> bool {
        matches!(self, Self::At(Provider::Verbs, _))
    }

    fn is_iwarp_device(self) -> bool {
        self.is_device() && flitfs_rdma::devices().unwrap()[0].fabric == Fabric::Iwarp
    }

    fn listen(self, loops: usize) -> Server {
        self.client().listen(loops).unwrap()
    }

    /// A client of a server that has no ports yet.
    fn client(self) -> Client {
        let (provider, ip, [lid, server_lid]) = match self {
            Self::Pair => panic!("a pair has no listener"),
            Self::At(provider, ip) => (provider, ip, [None; 2]),
            Self::Opa(ip, lids) => (Provider::Opa, ip, lids.map(Lid::new)),
        };
        let mut config = config();
        config.opa.udp_port = 0;
        config.opa.lid = lid;
        config.opa.global_route = lid.is_some();
        Client {
            provider,
            addr: SocketAddr::new(ip.parse().unwrap(), 0),
            config,
            server_lid,
        }
    }
}

struct Server {
    listener: Listener,
    client: Client,
}

impl Server {
    async fn connect(&mut self) -> (Connection, Connection) {
        let accept = async { self.listener.accept().await?.accept(b"server") };
        tokio::try_join!(self.client.connect(b"client"), accept).unwrap()
    }
}

/// How to reach a server.
#[derive(Clone)]
struct Client {
    provider: Provider,
    addr: SocketAddr,
    config: Config,
    server_lid: Option<Lid>,
}

impl Client {
    async fn connect(&self, private_data: &[u8]) -> Result<Connection, Error> {
        Connection::connect(self.provider, self.addr, &self.config, private_data).await
    }

    /// Starts the server that this client would reach.
    fn listen(&self, loops: usize) -> Result<Server, Error> {
        let loops = vec![Handle::current(); loops];
        let mut config = self.config.clone();
        config.opa.lid = self.server_lid;
        let listener = Listener::bind(self.provider, self.addr, &config, &loops)?;
        let mut client = self.clone();
        client.addr = listener.local_addr();
        client.config.udp_port = listener.udp_port().unwrap_or(0);
        client.config.opa.udp_port = client.config.udp_port;
        Ok(Server { listener, client })
    }

    fn is_over_udp(&self) -> bool {
        matches!(self.provider, Provider::Roce | Provider::Opa)
    }
}

fn config() -> Config {
    Config {
        udp_port: 0,
        receive_depth: 4,
        connect_timeout: TIMEOUT,
        ..Config::default()
    }
}

const TIMEOUT: Duration = Duration::from_secs(20);

/// The next completion that is not a `Sent`.
async fn next(connection: &mut Connection) -> Result<Completion, Error> {
    loop {
        match tokio::time::timeout(TIMEOUT, connection.completion())
            .await
            .unwrap()
        {
            Ok(Completion::Sent { .. }) => {}
            other => return other,
        }
    }
}

async fn received(connection: &mut Connection) -> (Bytes, Option<Key>) {
    match next(connection).await {
        Ok(Completion::Received { data, invalidated }) => (data, invalidated),
        other => panic!("{other:?}"),
    }
}

async fn assert_alive(a: &mut Connection, b: &mut Connection) {
    a.send(1, "ping".into(), None);
    assert_eq!(received(b).await.0, "ping");
    b.send(1, "pong".into(), None);
    assert_eq!(received(a).await.0, "pong");
}

async fn assert_fails(connection: &mut Connection, expected: Status) {
    match next(connection).await {
        Err(Error::Failed(status)) => assert_eq!(status, expected),
        other => panic!("{other:?}"),
    }
}

/// For the end that refused something. A device need not tell it why its connection ended.
async fn assert_refuses(subject: Subject, connection: &mut Connection, expected: Status) {
    if subject.is_device() {
        next(connection).await.unwrap_err();
    } else {
        assert_fails(connection, expected).await;
    }
}

/// For the end that was refused. An iWARP device may have completed the request already.
async fn assert_refused(subject: Subject, connection: &mut Connection, expected: Status) {
    if subject.is_iwarp_device() {
        next(connection).await.unwrap_err();
    } else {
        assert_fails(connection, expected).await;
    }
}

/// Sends the message that would carry `owner`'s keys, after which they work.
async fn publish_keys(owner: &mut Connection, peer: &mut Connection) {
    owner.send(1, "keys".into(), None);
    assert_eq!(received(peer).await.0, "keys");
}

async fn revoke(connection: &mut Connection, key: Key) -> Option<Buffer> {
    connection.revoke(2, key);
    match next(connection).await {
        Ok(Completion::Revoked { id: 2, buffer }) => buffer,
        other => panic!("{other:?}"),
    }
}

async fn each_end_gets_the_others_private_data(subject: Subject) {
    let (client, server) = subject.connect().await;
    assert!(client.peer_private_data().starts_with(b"server"));
    assert!(server.peer_private_data().starts_with(b"client"));
}

async fn the_server_may_speak_first(subject: Subject) {
    let (mut client, mut server) = subject.connect().await;
    assert_alive(&mut server, &mut client).await;
}

async fn sends_beyond_the_receive_depth_wait_for_the_receiver(subject: Subject) {
    let (mut a, mut b) = subject.connect().await;
    let lengths = (0..20).chain(4090..=4096);
    for len in lengths.clone() {
        a.send(len as u64, pattern(len), None);
    }
    // iWARP cannot say "not ready", so on a device the peer has to keep count.
    if subject.is_iwarp_device() {
        return drop(next(&mut a).await.unwrap_err());
    }
    for len in lengths.clone() {
        assert_eq!(received(&mut b).await, (pattern(len), None));
    }
    for len in lengths {
        assert!(matches!(a.completion().await, Ok(Completion::Sent { id }) if id == len as u64));
    }
}

async fn a_send_longer_than_the_receive_buffer_ends_the_connection(subject: Subject) {
    let (mut a, mut b) = subject.connect().await;
    a.send(1, pattern(config().receive_bytes + 1), None);
    assert_refuses(subject, &mut b, Status::ReceiveTooLong).await;
    // Soft-RoCE reports an overlong Send as the receiver's own failure.
    let expected = if subject.is_device() {
        Status::RemoteOperation
    } else {
        Status::RemoteInvalidRequest
    };
    assert_refused(subject, &mut a, expected).await;
}

async fn a_write_is_in_place_when_the_send_after_it_arrives(subject: Subject) {
    let (mut a, mut b) = subject.connect().await;
    for len in [0, 1, 4095, 4096, 4097, 8192, 70_001, 5 << 20] {
        let segment = b.expose_writable(b.pool().take(len)).unwrap();
        publish_keys(&mut b, &mut a).await;
        let key = b.supports_remote_invalidation().then_some(segment.key);
        a.write(pattern(len), segment);
        a.send(1, "done".into(), key);
        assert_eq!(received(&mut b).await.1, key);
        let buffer = revoke(&mut b, segment.key).await.unwrap();
        assert!(*buffer == pattern(len), "{len} bytes");
    }
}

async fn a_read_gathers_its_parts(subject: Subject) {
    let (mut a, mut b) = subject.connect().await;
    // More parts than either end lets be outstanding.
    let lengths = [3, 0, 4096, 3 << 20, 70_001].into_iter().chain(1..200);
    let sources = Vec::from_iter(lengths.map(pattern));
    let mut parts = Vec::new();
    let mut len = 0;
    for source in &sources {
        parts.push((len, a.expose_readable(source.clone()).unwrap()));
        len += source.len();
    }
    publish_keys(&mut a, &mut b).await;
    b.read(7, b.pool().take(len), parts);
    b.read(8, b.pool().take(0), Vec::new());
    let Ok(Completion::Read { id: 7, buffer }) = next(&mut b).await else {
        panic!()
    };
    assert!(*buffer == sources.concat());
    assert!(matches!(
        next(&mut b).await,
        Ok(Completion::Read { id: 8, .. })
    ));
}

async fn both_ends_can_read_and_write_at_once(subject: Subject) {
    let data = pattern(6 << 20);
    let (mut a, mut b) = subject.connect().await;
    let expose = |end: &mut Connection| {
        let source = end.expose_readable(data.clone()).unwrap();
        (
            source,
            end.expose_writable(end.pool().take(data.len())).unwrap(),
        )
    };
    let (of_a, of_b) = (expose(&mut a), expose(&mut b));
    assert_alive(&mut a, &mut b).await;
    for (end, (source, sink)) in [(&mut a, of_b), (&mut b, of_a)] {
        end.write(data.clone(), sink);
        end.read(1, end.pool().take(data.len()), vec![(0, source)]);
    }
    for end in [&mut a, &mut b] {
        assert!(matches!(next(end).await, Ok(Completion::Read { buffer, .. }) if *buffer == data));
    }
    for (end, (_, sink)) in [(&mut a, of_a), (&mut b, of_b)] {
        assert!(*revoke(end, sink.key).await.unwrap() == data);
    }
}

async fn a_key_is_no_good_on_another_connection(subject: Subject) {
    let [(mut owner, mut owner_peer), (mut a, mut b)] = match subject {
        Subject::Pair => [subject.connect().await, subject.connect().await],
        _ => {
            let mut server = subject.listen(1);
            [server.connect().await, server.connect().await]
        }
    };
    let segment = owner_peer.expose_readable("secret".into()).unwrap();
    publish_keys(&mut owner_peer, &mut owner).await;
    a.read(1, a.pool().take(6), vec![(0, segment)]);
    assert_refused(subject, &mut a, Status::RemoteAccess).await;
    assert_refuses(subject, &mut b, Status::LocalAccess).await;
    assert_alive(&mut owner, &mut owner_peer).await;
}

async fn a_region_is_reachable_only_as_exposed(subject: Subject) {
    for fault in ["read", "write", "beyond", "revoked", "invalidated"] {
        let (mut a, mut b) = subject.connect().await;
        let readable = b.expose_readable("original".into()).unwrap();
        let writable = b.expose_writable(b.pool().copy_from(b"original")).unwrap();
        publish_keys(&mut b, &mut a).await;
        // Soft-RoCE checks an access against the registration under a window, not the window.
        let is_window = subject.is_device() && b.supports_remote_invalidation();
        let addr = writable.addr + if is_window { 4096 } else { 1 };
        match fault {
            "read" => a.read(1, a.pool().take(8), vec![(0, writable)]),
            "write" => a.write("replaced".into(), readable),
            "beyond" => a.write("replaced".into(), Segment { addr, ..writable }),
            "revoked" => {
                assert!(revoke(&mut b, readable.key).await.is_none());
                a.read(1, a.pool().take(8), vec![(0, readable)]);
            }
            _ if !b.supports_remote_invalidation() => continue,
            _ => {
                a.send(1, "done".into(), Some(writable.key));
                received(&mut b).await;
                a.write("replaced".into(), writable);
            }
        }
        assert_refused(subject, &mut a, Status::RemoteAccess).await;
        assert_refuses(subject, &mut b, Status::LocalAccess).await;
        // The buffer holds neither the refused Write nor what it held before it was exposed.
        let left = revoke(&mut b, writable.key).await.unwrap();
        assert!(left.iter().all(|&byte| byte == 0), "{fault}: {:?}", &*left);
    }
}

async fn work_that_does_not_fit_its_memory_ends_the_connection(subject: Subject) {
    for is_read in [true, false] {
        let (mut a, mut b) = subject.connect().await;
        let segment = b.expose_writable(b.pool().take(4)).unwrap();
        if is_read {
            a.read(1, a.pool().take(4), vec![(1, segment)]);
        } else {
            a.write("five!".into(), segment);
        }
        assert_fails(&mut a, Status::LocalLength).await;
        assert!(next(&mut b).await.is_err());
    }
}

async fn what_was_sent_before_closing_or_dropping_arrives_before_the_end(subject: Subject) {
    for is_orderly in [true, false] {
        let (mut a, mut b) = subject.connect().await;
        let len = if is_orderly { 1 << 20 } else { 100 };
        let segment = b.expose_writable(b.pool().take(len)).unwrap();
        publish_keys(&mut b, &mut a).await;
        a.write(pattern(len), segment);
        a.send(1, "goodbye".into(), None);
        if is_orderly {
            a.close().await
        } else {
            drop(a)
        }
        assert_eq!(received(&mut b).await.0, "goodbye");
        assert!(*revoke(&mut b, segment.key).await.unwrap() == pattern(len));
        assert!(matches!(next(&mut b).await, Err(Error::Disconnected)));
    }
}
