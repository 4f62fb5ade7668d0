//! Hosts and local users that are not let in, even with a stolen handle or session.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use flitfs_nfs::v3::{self, Handle};
use flitfs_rpc::rpcrdma::{Body, ChunkLists};
use flitfs_rpc::{AuthStatus, Refusal};
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Provider, Server, Transport};
use flitfs_test_support::{Checked, record, wait_until};
use flitfs_xdr::padding;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::memory::write_of;
use super::sandbox::Sandbox;
use super::wire;
use super::{Route, device_address, transports};
use crate::admission::{as_other_user, connects};
use crate::harness::{Client, builder};
use crate::v4::harness::COMPOUND_PROCEDURE;

#[test]
#[ignore = "needs root, to make a second host or to use the lab's device"]
fn a_host_outside_allow_gets_nothing() {
    // A device is not told who owns a connection, so to it even this machine is another host.
    let hosts = device_address().is_none().then(Host::pair);
    let (ours, theirs) = device_address().map_or((SERVER, CLIENT), |address| (address, address));
    let on = |host: usize, work: &(dyn Fn() -> Vec<bool> + Sync)| match &hosts {
        Some(hosts) => hosts[host].run(work),
        None => work(),
    };
    let fs = Arc::new(MemoryFs::new());
    let stolen = Client::connect(&builder().key([1; 16]).start(fs.clone()).unwrap()).root();
    for (allowed, gets_in) in [(theirs, true), (THIRD_HOST, false)] {
        let served = on(0, &|| {
            let builder = builder().key([1; 16]).listen(ours).allow(allowed);
            let server = builder.transports(transports()).start(fs.clone()).unwrap();
            on(1, &|| served(&server, ours, stolen))
        });
        assert_eq!(served, vec![gets_in; served.len()]);
    }
}

#[test]
#[ignore = "needs root, to become a second user"]
fn another_local_user_gets_nothing() {
    let builder = builder().transports(transports());
    let server = builder.start(Arc::new(MemoryFs::new())).unwrap();
    let stolen = Client::connect(&server).root();
    for &ip in server.addresses() {
        assert_eq!(served(&server, ip, stolen), [true; 6]);
        assert_eq!(as_other_user(|| served(&server, ip, stolen)), [false; 6]);
    }
}

/// Linux reports a closed TCP socket as root's. The transports over UDP are not at risk, because
/// they cannot send a call until the server has accepted the connection.
#[test]
#[ignore = "needs root, to become a second user"]
fn another_local_user_that_sends_and_closes_at_once_changes_nothing() {
    for transport in [Transport::Tcp, Transport::Rdma(Provider::Iwarp)] {
        for version in super::VERSIONS {
            // Shown if the test fails.
            println!("{transport} {version:?}");
            let sandbox = Sandbox::new();
            let (server, client) = sandbox.start(Route { transport, version });
            let file = client.find("own/file");
            let path = sandbox.path("export/own/file");
            let call = write_of(&client, file, b"another user's");
            let (port, bytes) = match transport {
                Transport::Tcp => (server.ports().tcp, record(&call)),
                _ => (server.ports().rdma.unwrap(), iwarp_stream(&call)),
            };
            let send = || {
                let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
                stream.write_all(&bytes).unwrap();
                stream
            };
            for resets in [false, true].repeat(20) {
                as_other_user(|| {
                    let linger = resets.then_some(Duration::ZERO);
                    rustix::net::sockopt::set_socket_linger(send(), linger).unwrap();
                });
            }
            // Once a later connection has been served, the server has dealt with the earlier ones.
            super::client::Client::connect(&server, client.route);
            assert_eq!(fs::read(&path).unwrap(), b"ordinary");

            // The same bytes do write the file when the server's own user sends them.
            let _open = send();
            wait_until(|| fs::read(&path).unwrap() == b"another user's");
        }
    }
}

/// Whether each transport lets this thread in. TCP takes anyone's connection, and so is asked for
/// MOUNT, NFSv3 and NFSv4 in turn.
fn served(server: &Server, ip: IpAddr, object: Handle) -> Vec<bool> {
    let mut served = Vec::new();
    for transport in transports() {
        if transport != Transport::Tcp {
            served.push(connects(server, ip, transport));
            continue;
        }
        let client = Client::connect_to(SocketAddr::new(ip, server.ports().tcp));
        let refused = Err(Refusal::Auth(AuthStatus::TOO_WEAK));
        let empty = flitfs_nfs::v4::Compound {
            tag: b"",
            minor_version: 2,
            count: 0,
        };
        served.push(client.mount("/").is_ok());
        served.push(client.encoded(&v3::GetAttr { object }) != refused);
        served.push(client.raw(COMPOUND_PROCEDURE, &empty) != refused);
    }
    served
}

/// An MPA request and, without waiting for its reply, the first Send (RFC 5044 §7.1, §4.1).
fn iwarp_stream(call: &[u8]) -> Vec<u8> {
    let send = wire::send(call, Body::Message(ChunkLists::default()), call);
    // The last segment of an untagged Send; queue 0, message 1, offset 0.
    let ddp = [0x41, 0x43, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0];
    let len = ddp.len() + send.len();
    let frame = [
        &(len as u16).to_be_bytes(),
        &ddp[..],
        &send,
        padding(2 + len),
    ]
    .concat();
    let halve = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    let crc = !frame
        .iter()
        .fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), halve));
    [
        b"MPA ID Req Frame\x40\x01\0\0",
        &frame[..],
        &crc.to_le_bytes(),
    ]
    .concat()
}

/// A network namespace, which lasts as long as the child process inside it.
struct Host(Child);

impl Host {
    /// The hosts of [`SERVER`] and [`CLIENT`], joined by a link and to nothing else.
    fn pair() -> [Self; 2] {
        let hosts = [Self::new(), Self::new()];
        let far = hosts[1].0.id();
        hosts[0].ip(&format!(
            "link add wire type veth peer name wire netns {far}"
        ));
        for (host, address) in hosts.iter().zip([SERVER, CLIENT]) {
            host.ip(&format!("address add {address}/24 dev wire"));
            host.ip("link set wire up");
        }
        hosts
    }

    fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "sh", "-c", "echo; exec cat"]);
        let child = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut host = Self(child.unwrap());
        let stdout = host.0.stdout.as_mut().unwrap();
        stdout.read_exact(&mut [0]).unwrap();
        host
    }

    fn ip(&self, arguments: &str) {
        self.run(&|| Command::new("ip").args(arguments.split(' ')).succeeds());
    }

    /// Runs `work` on a thread whose sockets, threads and children are on this host.
    fn run<T: Send>(&self, work: &(dyn Fn() -> T + Sync)) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.0.id())).unwrap();
        let enter_and_work = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join()).unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // `wait` closes the child's standard input, which ends it.
        _ = self.0.wait();
    }
}

const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
const THIRD_HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 3));
