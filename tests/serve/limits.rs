//! A server that runs out of descriptors, that is idle, or that is told to stop while it is busy.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use flitfs_nfs::{Outcome, Request, mount, v3};
use flitfs_rpc::client::{Client, Config, ReplySize};
use flitfs_rpc::rdma::Provider;
use flitfs_rpc::{CallHeader, Credential, Procedure, ReplyHeader, Transport};
use flitfs_test_support::{TIMEOUT, read_record};
use flitfs_xdr::{Decode, Decoder, Encode};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit, setrlimit};

use super::{EXPORT, Home, Server};

#[test]
fn a_signal_lets_replies_in_flight_arrive_whole() {
    for signal in [Signal::TERM, Signal::INT] {
        let (_home, mut server, mut peer) = busy();
        kill_process(Pid::from_child(&server.0), signal).unwrap();
        // Calls that arrive now may go unanswered, but must not make the kernel reset the socket.
        peer.write_all(&record(&v3::Null)).unwrap();
        let mut wire = Vec::new();
        peer.read_to_end(&mut wire).unwrap();
        let mut rest = &wire[..];
        let mut reads = 0;
        while !rest.is_empty() {
            reads += usize::from(receive(&mut rest).len() > READ_BYTES);
        }
        assert!(reads > 0);
        drop(peer);
        assert!(server.0.wait().unwrap().success());
    }
}

#[test]
fn a_second_signal_does_not_wait_for_replies_to_be_taken() {
    let (home, mut server, _peer) = busy();
    for signal in [Signal::TERM, Signal::INT] {
        kill_process(Pid::from_child(&server.0), signal).unwrap();
    }
    assert_eq!(server.0.wait().unwrap().code(), Some(1));
    assert!(home.read("log").contains("second signal"));
    assert!(!home.0.path().join("ready").exists());
}

#[test]
fn without_descriptors_newcomers_are_turned_away_and_others_served() {
    let home = Home::new();
    let server = home.serve(&[]).unwrap();
    let [tcp, iwarp, _] = home.ports().map(Option::unwrap);
    let mut old = connect(tcp);
    let root = mount_root(&mut old);

    // As long as every lower number is in use, the lowest that is free is one too many.
    let is_free = |fd: &u64| fs::read_link(format!("/proc/{}/fd/{fd}", server.0.id())).is_err();
    let pid = Pid::from_child(&server.0);
    let usual = getrlimit(Resource::Nofile);
    let current = (0..).find(is_free);
    let usual = prlimit(Some(pid), Resource::Nofile, Rlimit { current, ..usual }).unwrap();
    for port in [tcp, iwarp, tcp, iwarp] {
        assert_eq!(connect(port).read(&mut [0]).unwrap(), 0);
    }
    old.write_all(&record(&v3::Null)).unwrap();
    receive(&mut old);

    prlimit(Some(pid), Resource::Nofile, usual).unwrap();
    assert_eq!(mount_root(&mut connect(tcp)), root);
    assert!(home.read("log").contains("Too many open files"));
}

#[tokio::test]
#[ignore = "a measurement, which takes five minutes or more"]
async fn a_thousand_idle_connections_cost_next_to_nothing() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    let providers = [Provider::Iwarp, Provider::Roce, Provider::Opa];
    for transport in providers
        .map(Transport::Rdma)
        .into_iter()
        .chain([Transport::Tcp])
    {
        let home = Home::new();
        let options = ["--transport", "tcp,iwarp,roce,opa", "--opa-port", "0"];
        let server = home.serve(&options).unwrap();
        let mut config = Config {
            transport,
            udp_port: home.port("udp_port"),
            ..Config::default()
        };
        config.opa.udp_port = home.port("opa_port");
        let port = home.port(if transport == Transport::Tcp {
            "tcp_port"
        } else {
            "rdma_port"
        });
        let mut clients = Vec::new();
        for _ in 0..1000 {
            let client = Client::connect((Ipv4Addr::LOCALHOST, port).into(), config.clone());
            let client = client.await.unwrap();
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
    let threads = fs::read_dir(format!("/proc/{}/task", server.0.id())).unwrap();
    let stats = threads.flat_map(|thread| fs::read_to_string(thread?.path().join("schedstat")));
    let nanos = stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap());
    Duration::from_nanos(nanos.sum())
}

/// A server that has more replies for a peer than their sockets can hold.
fn busy() -> (Home, Server, TcpStream) {
    let home = Home::new();
    fs::write(home.0.path().join(EXPORT).join("file"), vec![7; READ_BYTES]).unwrap();
    let server = home
        .serve(&["--all-squash", "--squash-to", &owner()])
        .unwrap();
    let mut peer = connect(home.ports()[0].unwrap());
    let dir = mount_root(&mut peer);
    let name = b"file";
    let entry = v3::DirOpArgs { dir, name };
    let read = v3::Read {
        file: ask::<v3::LookupOk>(&mut peer, &v3::Lookup { entry }).object,
        offset: 0,
        count: READ_BYTES as u32,
    };
    peer.write_all(&record(&read).repeat(64)).unwrap();
    peer.peek(&mut [0]).unwrap();
    (home, server, peer)
}

pub(super) fn owner() -> String {
    let uid = rustix::process::geteuid();
    let gid = rustix::process::getegid();
    format!("{}:{}", uid.as_raw(), gid.as_raw())
}

pub(super) fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

pub(super) fn mount_root(peer: &mut TcpStream) -> v3::Handle {
    ask::<mount::Mounted>(peer, &mount::Mount { path: b"/" }).handle
}

pub(super) fn ask<T: for<'a> Decode<'a>>(peer: &mut TcpStream, request: &impl Request) -> T {
    peer.write_all(&record(request)).unwrap();
    let reply = receive(peer);
    let mut reply = Decoder::new(&reply);
    reply.decode::<ReplyHeader>().unwrap().status.unwrap();
    reply.decode::<Outcome<T>>().unwrap().into_result().unwrap()
}

pub(super) fn procedure<R: Request>() -> Procedure {
    Procedure {
        program: R::PROGRAM,
        version: R::VERSION,
        number: R::NUMBER,
    }
}

pub(super) fn record<R: Request>(request: &R) -> Vec<u8> {
    let mut call = CallHeader {
        xid: 1,
        procedure: procedure::<R>(),
        credential: Credential::None,
    }
    .to_message();
    call.put(request);
    flitfs_test_support::record(&call.into_bytes().unwrap())
}

pub(super) fn receive(wire: &mut impl Read) -> Bytes {
    read_record(wire).expect("a reply is cut short")
}

const READ_BYTES: usize = 1 << 20;
