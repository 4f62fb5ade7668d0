use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use flitfs_rpc::rdma::Provider;
use flitfs_rpc::server::Origin;

use super::*;
use crate::export::{Export, Store};
use crate::fs::MemoryFs;
use crate::policy::tests::{Lab, TIMES_OUT, lab_hosts, rule};
use crate::policy::{Clients, System};
use crate::{Builder, IpNet, Server};

fn tcp(local: SocketAddr, peer: SocketAddr) -> Peer {
    Peer {
        transport: Transport::Tcp,
        addr: peer,
        origin: Origin::Tcp { local, peer },
    }
}

fn roce(peer: SocketAddr) -> Peer {
    roce_answered_at(peer, peer)
}

fn roce_answered_at(peer: SocketAddr, answered: SocketAddr) -> Peer {
    let origin = Origin::Udp {
        local: addr("127.0.0.1:4791"),
        peer,
        answered,
    };
    Peer {
        transport: Transport::Rdma(Provider::Roce),
        addr: peer,
        origin,
    }
}

fn addr(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

struct Admission(Arc<Table<MemoryFs>>);

impl Admission {
    fn new(builder: Builder) -> Self {
        Self(Arc::new(builder.table(Arc::new(MemoryFs::new())).unwrap()))
    }

    fn check(&self, peer: &Peer) -> Result<(), Denial> {
        let verdict = Verdict::new(self.0.clone(), peer, port_of(peer, false), &System);
        verdict.denial.map_or(Ok(()), Err)
    }
}

fn allowing(network: &str, secure: bool) -> Admission {
    let network: IpNet = network.parse().unwrap();
    Admission::new(Server::builder().allow(network).secure(secure))
}

#[test]
fn only_allowed_networks_get_in() {
    let admission = allowing("198.51.100.0/25", false);
    assert_eq!(admission.check(&roce(addr("198.51.100.127:5000"))), Ok(()));
    let outsider = addr("198.51.100.128:5000");
    assert_eq!(
        admission.check(&roce(outsider)),
        Err(Denial::Host(outsider.ip()))
    );
}

#[test]
fn a_lookup_that_fails_does_not_open_a_directory_by_way_of_an_outer_export() {
    let is_kept_out = |host: u8, outer_writable, inner_writable| {
        let export = |path: &str, key, rule| Export {
            paths: vec![path.into()],
            rules: vec![rule],
            store: Arc::new(Store::new(Arc::new(MemoryFs::new()), [key; 16], true).unwrap()),
        };
        let exports = vec![
            export("/a", 1, rule(Clients::Anyone, outer_writable)),
            export("/a/in", 2, lab_hosts(inner_writable)),
        ];
        let table = Arc::new(Table::new(exports, [0; 16], Source::File).unwrap());
        let peer = roce(SocketAddr::from(([192, 0, 2, host], 5000)));
        let verdict = Verdict::new(table, &peer, Port::Privileged, &Lab::default());
        verdict.view.has_exclusions()
    };
    assert!(is_kept_out(TIMES_OUT, true, false));
    assert!(!is_kept_out(TIMES_OUT, false, true));
    assert!(!is_kept_out(1, true, false));
}

#[test]
fn secure_demands_a_privileged_port_which_rdma_never_has() {
    let admission = allowing("127.0.0.1/32", true);
    let from = |peer| admission.check(&tcp(addr("127.0.0.1:2049"), addr(peer)));
    assert_eq!(from("127.0.0.1:1023"), Ok(()));
    assert_eq!(from("127.0.0.1:1024"), Err(Denial::UnprivilegedPort(1024)));
    let over_rdma = admission.check(&roce(addr("127.0.0.1:1023")));
    assert_eq!(over_rdma, Err(Denial::RdmaToSecureDirectory));
}

#[test]
fn our_own_tcp_socket_gets_in_until_it_is_closed() {
    let admission = Admission::new(Server::builder());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (accepted, from) = listener.accept().unwrap();
    let peer = tcp(accepted.local_addr().unwrap(), from);
    assert_eq!(admission.check(&peer), Ok(()));
    drop(client);
    assert_eq!(admission.check(&peer), Err(Denial::UnknownUser(from.ip())));
}

#[test]
fn a_udp_peer_must_own_both_the_socket_that_asks_and_the_one_that_is_answered() {
    let admission = Admission::new(Server::builder());
    let sockets = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let [asks, hears] = sockets.each_ref().map(|it| it.local_addr().unwrap());
    let check = |peer, answered| admission.check(&roce_answered_at(peer, answered));
    assert_eq!(check(asks, hears), Ok(()));
    // While we have the port at one address, no other test's socket has it at all of them.
    let closed = SocketAddr::from(([127, 0, 0, 78], hears.port()));
    assert_eq!(check(asks, closed), Err(Denial::UnknownUser(asks.ip())));
    assert_eq!(check(closed, hears), Err(Denial::UnknownUser(closed.ip())));
}

#[test]
fn a_wildcard_udp_socket_vouches_for_local_addresses_only() {
    let admission = Admission::new(Server::builder());
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    let port = socket.local_addr().unwrap().port();
    assert_eq!(
        admission.check(&roce(([127, 0, 0, 1], port).into())),
        Ok(())
    );
    let remote = SocketAddr::from(([198, 51, 100, 1], port));
    assert_eq!(
        admission.check(&roce(remote)),
        Err(Denial::Host(remote.ip()))
    );
}
