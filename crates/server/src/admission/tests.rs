use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use flitfs_rpc::TransportSecurity;
use flitfs_rpc::rdma::Provider;
use flitfs_rpc::server::Origin;
use futures_util::FutureExt;

use super::*;
use crate::fs::MemoryFs;
use crate::policy::tests::{FakeResolver, TIMES_OUT, rule, wildcard_rule};
use crate::policy::{Clients, Rule, SystemResolver};
use crate::{Builder, Export, IpNet, Server};

fn tcp(local: SocketAddr, peer: SocketAddr) -> Peer {
    Peer {
        transport: Transport::Tcp,
        addr: peer,
        origin: Origin::Tcp { local, peer },
        security: TransportSecurity::None,
    }
}

pub(super) fn roce(peer: SocketAddr) -> Peer {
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
        security: TransportSecurity::None,
    }
}

pub(super) fn addr(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

struct TestExports(Arc<ExportTable>);

impl TestExports {
    fn new(builder: Builder) -> Self {
        Self(Arc::new(builder.table(Arc::new(MemoryFs::new())).unwrap()))
    }

    fn check(&self, peer: &Peer) -> Result<(), DenialReason> {
        let port = port_of(peer, false, false);
        let check_user = || check_local_user(peer, false);
        let admission = Admission::new(self.0.clone(), peer, port, &SystemResolver, &check_user);
        admission.denial.map_or(Ok(()), |denial| Err(denial.reason))
    }
}

pub(super) fn export(path: &str, rule: Rule) -> crate::export::ServedExport {
    let export = Export::new(path, Arc::new(MemoryFs::new())).client(rule.clients, rule.options);
    export.served_from(Arc::new(export.open(None, None).unwrap()))
}

fn allowing(network: &str, secure: bool) -> TestExports {
    let network: IpNet = network.parse().unwrap();
    TestExports::new(Server::builder().allow(network).secure(secure))
}

#[test]
fn only_allowed_networks_get_in() {
    let admission = allowing("198.51.100.0/25", false);
    assert_eq!(admission.check(&roce(addr("198.51.100.127:5000"))), Ok(()));
    let outsider = addr("198.51.100.128:5000");
    assert_eq!(
        admission.check(&roce(outsider)),
        Err(DenialReason::Unlisted)
    );
}

#[test]
fn a_lookup_that_fails_does_not_open_a_directory_by_way_of_an_outer_export() {
    let is_kept_out = |host: u8, outer_writable, inner_writable| {
        let exports = vec![
            export("/a", rule(Clients::Anyone, outer_writable)),
            export("/a/in", wildcard_rule(inner_writable)),
        ];
        let table = Arc::new(ExportTable::new(exports, [0; 16], Advice::LIBRARY).unwrap());
        let peer = roce(([192, 0, 2, host], 700).into());
        let resolver = FakeResolver::default();
        let admission = Admission::new(table, &peer, Port::Privileged, &resolver, &|| Ok(()));
        admission.view.has_exclusions()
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
    assert_eq!(
        from("127.0.0.1:1024"),
        Err(DenialReason::UnprivilegedPort(1024))
    );
    let over_rdma = admission.check(&roce(addr("127.0.0.1:1023")));
    assert_eq!(over_rdma, Err(DenialReason::RdmaToSecure));
}

#[test]
fn our_own_tcp_socket_gets_in_until_it_is_closed() {
    let admission = TestExports::new(Server::builder());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (accepted, from) = listener.accept().unwrap();
    let peer = tcp(accepted.local_addr().unwrap(), from);
    assert_eq!(admission.check(&peer), Ok(()));
    drop(client);
    assert_eq!(admission.check(&peer), Err(DenialReason::UnknownUser));
}

#[test]
fn a_udp_peer_must_own_both_the_socket_that_asks_and_the_one_that_is_answered() {
    let admission = TestExports::new(Server::builder());
    let sockets = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let [asks, hears] = sockets
        .each_ref()
        .map(|socket| socket.local_addr().unwrap());
    let check = |peer, answered| admission.check(&roce_answered_at(peer, answered));
    assert_eq!(check(asks, hears), Ok(()));
    // We hold this port on one address, so no other test can have bound it on the wildcard address.
    let closed = SocketAddr::from(([127, 0, 0, 78], hears.port()));
    assert_eq!(check(asks, closed), Err(DenialReason::UnknownUser));
    assert_eq!(check(closed, hears), Err(DenialReason::UnknownUser));
}

#[test]
fn a_wildcard_udp_socket_vouches_for_local_addresses_only() {
    let admission = TestExports::new(Server::builder());
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    let port = socket.local_addr().unwrap().port();
    assert_eq!(
        admission.check(&roce(([127, 0, 0, 1], port).into())),
        Ok(())
    );
    let remote = SocketAddr::from(([198, 51, 100, 1], port));
    assert_eq!(admission.check(&roce(remote)), Err(DenialReason::Unlisted));
}

pub(super) fn access_control(exports: Vec<crate::export::ServedExport>) -> AccessControl {
    AccessControl::new(
        ExportTable::new(exports, [0; 16], Advice::LIBRARY).unwrap(),
        true,
        false,
    )
}

#[test]
fn an_admission_that_needs_no_lookup_is_ready_at_once() {
    let peer = roce(addr("192.0.2.1:5000"));
    let mut export = export("/a", rule(peer.addr.ip().into(), true));
    export
        .rules
        .extend([wildcard_rule(true), rule(Clients::OwnUsers, true)]);
    let access_control = access_control(vec![export]);
    let admission = access_control
        .evaluate(&access_control.register(peer))
        .now_or_never()
        .unwrap();
    assert!(admission.denial.is_none());
}

#[test]
fn only_the_calls_on_an_export_that_is_reopening_wait_for_the_next_table() {
    let exports = ["/a", "/b"].map(|path| export(path, rule(Clients::Anyone, true)));
    let [a, b] = exports.each_ref().map(|export| Some(export.tag()));
    let access_control = access_control(exports.into());
    let whole = access_control.table();
    let peer_access = access_control.register(roce(addr("192.0.2.1:5000")));
    access_control.replace(whole.reopening(&["/a".as_ref()]));
    let admission = access_control
        .evaluate(&peer_access)
        .now_or_never()
        .unwrap();
    let [mut on_a, on_b] = [a, b]
        .map(|tag| Box::pin(access_control.await_reopening(&peer_access, admission.clone(), tag)));
    assert!(on_b.now_or_never().is_some() && on_a.as_mut().now_or_never().is_none());
    access_control.replace(ExportTable::clone(&whole));
    assert!(!on_a.now_or_never().unwrap().view.table.is_reopening(None));
}
