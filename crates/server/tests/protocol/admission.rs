//! Which hosts and local users a server lets in.

use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::thread;

use flitfs_nfs::mount;
use flitfs_nfs::v3::{self, Status};
use flitfs_rpc::client::Config;
use flitfs_rpc::{AuthStatus, Refusal};
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Provider, Server, StartError, Transport};
use rustix::process::Uid;

use crate::harness::*;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const ROCE: Transport = Transport::Rdma(Provider::Roce);

/// Runs `work` on a thread whose sockets belong to another user.
pub(crate) fn as_other_user<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let thread = scope.spawn(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(BOB)).unwrap();
            work()
        });
        thread.join().unwrap()
    })
}

/// Whether RoCE gets in, and whether iWARP does.
fn connects_over_rdma(server: &Server, ip: IpAddr) -> [bool; 2] {
    [ROCE, Transport::Rdma(Provider::Iwarp)].map(|transport| connects(server, ip, transport))
}

pub(crate) fn connects(server: &Server, ip: IpAddr, transport: Transport) -> bool {
    let ports = server.ports();
    let mut config = Config {
        transport,
        udp_port: ports.udp.unwrap_or(0),
        ..Config::default()
    };
    config.opa.udp_port = ports.opa.unwrap_or(0);
    let connect = flitfs_rpc::client::Client::connect((ip, ports.rdma.unwrap()).into(), config);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(connect).is_ok()
}

#[test]
fn by_default_every_loopback_address_serves_our_own_user() {
    let (server, _) = start(Server::builder().any_ports());
    assert!(server.addresses().contains(&LOOPBACK));
    for &ip in server.addresses() {
        assert!(ip.is_loopback());
        assert!(
            Client::connect_to((ip, server.ports().tcp).into())
                .mount("/")
                .is_ok()
        );
        assert_eq!(connects_over_rdma(&server, ip), [true; 2]);
    }
}

#[test]
fn listening_beyond_loopback_needs_a_list_of_clients() {
    let exposed = builder().listen(Ipv4Addr::UNSPECIFIED.into());
    assert!(matches!(
        exposed.check(),
        Err(StartError::NobodyAllowed { .. })
    ));
}

#[test]
fn a_refused_client_is_told_so_and_a_stolen_handle_does_not_help() {
    let fs = Arc::new(MemoryFs::new());
    let open = builder().key([1; 16]).start(fs.clone()).unwrap();
    let object = Client::connect(&open).root();

    let secure = builder().key([1; 16]).secure(true).start(fs).unwrap();
    let client = Client::connect(&secure);
    let denied = Err(Refusal::Auth(AuthStatus::TOO_WEAK));
    assert!(client.encoded(&v3::Null).is_ok());
    assert_eq!(client.mount("/"), Err(Status::ACCES));
    assert_eq!(client.encoded(&mount::Exports), denied);
    assert_eq!(client.encoded(&v3::GetAttr { object }), denied);
}

#[test]
fn refused_clients_that_linger_make_way_for_the_next() {
    let (server, first) = start(builder().secure(true));
    assert_eq!(first.mount("/"), Err(Status::ACCES));
    let mut lingering = Vec::new();
    for _ in 0..40 {
        let client = Client::connect(&server);
        assert_eq!(client.mount("/"), Err(Status::ACCES));
        lingering.push(client);
    }
    assert!(first.is_closed_by_server());
}

#[test]
fn mount_is_served_on_tcp_even_when_nfs_is_not() {
    let (_server, root) = start(builder().transports([ROCE]));
    assert_eq!(
        root.encoded(&v3::GetAttr {
            object: root.root()
        }),
        Err(Refusal::ProgramUnavailable)
    );
}

#[test]
fn dropping_the_server_closes_its_port() {
    // An address that no other test uses, so that none can take the port over.
    let ip = Ipv4Addr::new(127, 0, 0, 77);
    let port = builder()
        .listen(ip.into())
        .start(Arc::new(MemoryFs::new()))
        .unwrap()
        .ports()
        .tcp;
    assert!(TcpStream::connect((ip, port)).is_err());
}

#[test]
#[ignore = "needs root, to become a second user"]
fn another_local_user_is_refused_on_every_transport() {
    let (server, _) = start(Server::builder().any_ports());
    for &ip in server.addresses() {
        let client = as_other_user(|| Client::connect_to((ip, server.ports().tcp).into()));
        assert_eq!(client.mount("/"), Err(Status::ACCES));
        assert_eq!(
            as_other_user(|| connects_over_rdma(&server, ip)),
            [false; 2]
        );
    }
}

#[test]
#[ignore = "needs root, to become a second user"]
fn omni_path_admits_our_own_user_and_no_other() {
    let opa = Transport::Rdma(Provider::Opa);
    let (server, _) = start(Server::builder().any_ports().transports([opa]));
    for &ip in server.addresses() {
        assert!(connects(&server, ip, opa));
        assert!(!as_other_user(|| connects(&server, ip, opa)));
    }
}

#[test]
#[ignore = "needs root, to become a second user"]
fn allowing_this_machines_address_lets_its_users_in() {
    let (server, _) = start(Server::builder().any_ports().allow(LOOPBACK));
    assert!(
        as_other_user(|| Client::connect(&server))
            .mount("/")
            .is_ok()
    );
    assert_eq!(
        as_other_user(|| connects_over_rdma(&server, LOOPBACK)),
        [true; 2]
    );
}
