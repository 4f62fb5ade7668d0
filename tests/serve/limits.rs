//! A server that runs out of descriptors, that is idle, or that is told to stop while it is busy.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use flitfs_nfs::v3;
use flitfs_rpc::client::{Client, ReplySize};
use flitfs_rpc::rdma::Provider;
use flitfs_rpc::{Credential, Transport};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, prlimit};

use crate::home::{EXPORT, Home, Server, own_user};
use crate::raw_rpc::{
    ask, call_record, connect, mount_root, procedure, raise_descriptor_limit, receive,
};

#[test]
fn a_stop_signal_lets_replies_in_flight_arrive_whole() {
    for signal in [Signal::TERM, Signal::INT] {
        let (_home, mut server, mut peer) = busy_server();
        server.signal(signal);
        // Calls that arrive now may go unanswered, but must not make the kernel reset the socket.
        peer.write_all(&call_record(&v3::Null)).unwrap();
        let mut wire = Vec::new();
        peer.read_to_end(&mut wire).unwrap();
        let mut rest = &wire[..];
        let mut reads = 0;
        while !rest.is_empty() {
            reads += usize::from(receive(&mut rest).len() > READ_BYTES);
        }
        assert!(reads > 0);
        drop(peer);
        assert!(server.wait().success());
    }
}

#[test]
fn a_second_signal_does_not_wait_for_replies_to_be_taken() {
    let (home, mut server, _peer) = busy_server();
    for signal in [Signal::TERM, Signal::INT] {
        server.signal(signal);
    }
    assert_eq!(server.wait().code(), Some(1));
    assert!(home.read("log").contains("second signal"));
    assert!(!home.path("ready").exists());
}

#[test]
fn without_descriptors_new_connections_are_closed_and_old_ones_served() {
    let home = Home::new();
    let server = home.serve(&[]).unwrap();
    let [tcp, iwarp, _] = home.ports().map(Option::unwrap);
    let mut old = connect(tcp);
    let root = mount_root(&mut old);

    // With the limit set to its lowest free descriptor number, the server can open nothing more.
    let is_free = |fd: &u64| fs::read_link(server.proc_path(format!("fd/{fd}"))).is_err();
    let pid = server.pid();
    let usual = getrlimit(Resource::Nofile);
    let current = (0..).find(is_free);
    let usual = prlimit(Some(pid), Resource::Nofile, Rlimit { current, ..usual }).unwrap();
    for port in [tcp, iwarp, tcp, iwarp] {
        assert_eq!(connect(port).read(&mut [0]).unwrap(), 0);
    }
    old.write_all(&call_record(&v3::Null)).unwrap();
    receive(&mut old);

    prlimit(Some(pid), Resource::Nofile, usual).unwrap();
    assert_eq!(mount_root(&mut connect(tcp)), root);
    assert!(home.read("log").contains("Too many open files"));
}

#[tokio::test]
#[ignore = "a measurement, which takes five minutes or more"]
async fn a_thousand_idle_connections_cost_next_to_nothing() {
    raise_descriptor_limit();
    let providers = [Provider::Iwarp, Provider::Roce, Provider::Opa];
    for transport in providers
        .map(Transport::Rdma)
        .into_iter()
        .chain([Transport::Tcp])
    {
        let home = Home::new();
        let options = ["--transport", "tcp,iwarp,roce,opa", "--opa-port", "0"];
        let server = home.serve(&options).unwrap();
        let (addr, config) = home.endpoint(transport);
        let mut clients = Vec::new();
        for _ in 0..1000 {
            let client = Client::connect(addr, config.clone()).await.unwrap();
            let null = procedure::<v3::Null>();
            let call = client.call(null, &Credential::None, &(), ReplySize::new(0));
            call.await.unwrap();
            clients.push(client);
        }
        // Worker threads end after ten idle seconds, and their CPU time then leaves the sum.
        tokio::time::sleep(Duration::from_secs(12)).await;
        let before = cpu_time(&server);
        let period = Duration::from_secs(60);
        tokio::time::sleep(period).await;
        let share = (cpu_time(&server) - before).div_duration_f64(period);
        println!("{transport}: {:.3}% of a core", 100.0 * share);
        assert!(share < 0.01);
    }
}

fn cpu_time(server: &Server) -> Duration {
    let threads = fs::read_dir(server.proc_path("task")).unwrap();
    let stats = threads.flat_map(|thread| fs::read_to_string(thread?.path().join("schedstat")));
    let nanos = stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap());
    Duration::from_nanos(nanos.sum())
}

/// Starts a server that has more replies for a peer than their sockets can hold.
fn busy_server() -> (Home, Server, TcpStream) {
    let home = Home::new();
    fs::write(home.path(EXPORT).join("file"), vec![7; READ_BYTES]).unwrap();
    let server = home
        .serve(&["--all-squash", "--squash-to", &own_user()])
        .unwrap();
    let mut peer = connect(home.port("tcp_port"));
    let dir = mount_root(&mut peer);
    let name = b"file";
    let entry = v3::DirOpArgs { dir, name };
    let read = v3::Read {
        file: ask::<v3::LookupOk>(&mut peer, &v3::Lookup { entry }).object,
        offset: 0,
        count: READ_BYTES as u32,
    };
    peer.write_all(&call_record(&read).repeat(64)).unwrap();
    peer.peek(&mut [0]).unwrap();
    (home, server, peer)
}

const READ_BYTES: usize = 1 << 20;
