//! The MPA exchange, against peers that are scripted byte by byte.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle};

use super::*;
use crate::iwarp::listen::HANDSHAKES_MAX;
use crate::iwarp::mpa::{FrameKind, MpaFrame};
use crate::iwarp::negotiation::{self, Rtr};
use crate::{Connection, Error, Listener, Provider};

fn request(rest: &str) -> Vec<u8> {
    [b"MPA ID Req Frame", &*hex(rest)].concat()
}

fn reply(rest: &str) -> Vec<u8> {
    [b"MPA ID Rep Frame", &*hex(rest)].concat()
}

#[test]
fn an_mpa_reply_matches_the_revision_and_options_of_its_request() {
    #[rustfmt::skip]
    let cases = [
        // Revision 1, in which the S flag means nothing; then revision 2 without it.
        ("00 01 0000", "40 01 0000", 1, None),
        ("10 01 0004 00800000", "40 01 0000", 1, None),
        ("40 02 0000", "40 02 0000", 1, None),
        // Linux's NFS client on siw, and peers with other limits or none.
        ("10 02 0004 0080 0000", "50 02 0004 0000 0010", 16, None),
        ("10 02 0004 0002 1000", "50 02 0004 0080 0002", 2, None),
        ("10 02 0004 3fff 3fff", "50 02 0004 3fff 3fff", 1, None),
        // Each kind of RTR, all, none, and flags that do not count without peer-to-peer.
        ("50 02 0004 c004 0004", "50 02 0004 c004 0004", 4, Some(Rtr::Send)),
        ("50 02 0004 8004 8004", "50 02 0004 8004 8004", 4, Some(Rtr::Write)),
        ("50 02 0004 8004 4000", "50 02 0004 8001 4004", 4, Some(Rtr::Read)),
        ("50 02 0004 c004 c004", "50 02 0004 8004 8004", 4, Some(Rtr::Write)),
        ("50 02 0004 8004 0004", "50 02 0004 8004 8004", 4, Some(Rtr::Write)),
        ("50 02 0004 4004 c004", "50 02 0004 0004 0004", 4, None),
    ];
    for (asked, answered, ord, rtr) in cases {
        let (params, frame) =
            negotiation::reply(&MpaFrame::parse(FrameKind::Request, &request(asked)).unwrap());
        assert_eq!(frame.to_bytes(), reply(answered), "{asked}");
        assert_eq!(
            params,
            MpaParams {
                ord,
                rtr,
                ..RESPONDER
            },
            "{asked}"
        );
    }
    let marked = MpaFrame::parse(FrameKind::Request, &request("80 01 0000")).unwrap();
    assert!(negotiation::reply(&marked).0.sends_markers);
}

#[test]
fn each_kind_of_rtr_lets_the_responder_speak_and_is_not_delivered() {
    for (rtr, start) in [
        (Rtr::Write, "000e c140 00000001 0000000000000000 ebd34c5f"),
        (Rtr::Send, "0012 4143 00000000 00000000 00000001 00000000"),
        (Rtr::Read, "002e 4141 00000000 00000001 00000001 00000000"),
    ] {
        let rtr = Some(rtr);
        let mut a = stream(MpaParams { rtr, ..INITIATOR });
        let mut b = stream(MpaParams { rtr, ..RESPONDER });
        send(&mut b, "first");
        assert_eq!(output(&mut b), []);
        let wire = output(&mut a);
        assert!(wire.starts_with(&hex(start)), "{rtr:?}");
        input(&mut b, &wire);
        assert!(!b.has_completions() && !a.has_completions());
        input(&mut a, &output(&mut b));
        assert!(matches!(
            a.poll_completion(),
            Some(Completion::Received { .. })
        ));
        assert!(a.is_drained() && !a.has_completions());
        send(&mut a, "");
        input(&mut b, &output(&mut a));
        assert_eq!(received(&mut b), [""]);
    }
}

/// Connects to a peer that answers one request after another with `answers`. Returns the requests
/// too, and the peer's last socket.
async fn connect_to(answers: &[Vec<u8>]) -> (Result<Connection, Error>, Vec<Vec<u8>>, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addr = listener.local_addr().unwrap();
    let config = Config::default();
    let peer = async {
        let mut requests = Vec::new();
        let mut last = None;
        for answer in answers {
            let mut tcp = listener.accept().await.unwrap().0;
            let mut request = Vec::new();
            tcp.read_buf(&mut request).await.unwrap();
            tcp.write_all(answer).await.unwrap();
            if answer.is_empty() {
                tcp.shutdown().await.unwrap();
            }
            requests.push(request);
            last = Some(tcp);
        }
        (requests, last.unwrap())
    };
    let connect = Connection::connect(Provider::Iwarp, addr, &config, b"\xAA");
    let (connection, (requests, tcp)) = tokio::join!(connect, peer);
    (connection, requests, tcp)
}

#[tokio::test]
async fn the_initiator_falls_back_to_revision_1_and_sends_markers_when_asked() {
    for first in [Vec::new(), reply("60 01 0000"), reply("40 01 0000")] {
        let (connection, requests, mut tcp) = connect_to(&[first, reply("80 01 0001 bb")]).await;
        assert_eq!(
            requests,
            [request("50 02 0005 0080 0010 aa"), request("40 01 0001 aa")]
        );
        assert_eq!(connection.as_ref().unwrap().peer_private_data(), [0xBB]);
        let mut wire = [0; 12];
        tcp.read_exact(&mut wire).await.unwrap();
        assert_eq!(*hex("00000000 000e c140 00000001"), wire);
    }
}

#[tokio::test]
async fn the_rtr_is_repeated_until_the_responder_sends_an_fpdu() {
    let (_connection, _, mut tcp) = connect_to(&[reply("50 02 0004 0000 0000")]).await;
    let mut wire = [0; 40];
    let read = tokio::time::timeout(Duration::from_secs(20), tcp.read_exact(&mut wire));
    read.await.unwrap().unwrap();
    assert_eq!(wire[..20], wire[20..]);

    let mut a = stream(MpaParams {
        rtr: Some(Rtr::Write),
        ..INITIATOR
    });
    assert!(a.repeat_rtr());
    input(&mut a, &wire[..20]);
    assert!(!a.repeat_rtr());
}

#[tokio::test]
async fn another_kind_of_service_is_named_as_the_cause() {
    let http = b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec();
    for answers in [vec![http], vec![Vec::new(); 2]] {
        assert!(matches!(
            connect_to(&answers).await.0,
            Err(Error::NotIwarp { .. })
        ));
    }
}

#[tokio::test]
async fn an_mpa_reply_that_cannot_be_met_draws_a_terminate() {
    for (params, code, words) in [
        ("0000 0081", "2006", "129 RDMA Reads"),
        ("8000 0001", "2007", "ready-to-receive"),
    ] {
        let (connection, _, mut tcp) = connect_to(&[reply(&format!("50 02 0004 {params}"))]).await;
        assert!(connection.unwrap_err().to_string().contains(words));
        let mut wire = [0; 28];
        tcp.read_exact(&mut wire).await.unwrap();
        let expected = format!("4147 00000000 00000002 00000001 00000000 {code} 0000");
        assert_eq!(unframe(&wire), hex(&expected));
    }
}

fn listen(connect_timeout: Duration, loops: &[Handle]) -> (Listener, SocketAddr) {
    let config = Config {
        connect_timeout,
        ..Config::default()
    };
    let any = "127.0.0.1:0".parse().unwrap();
    let listener = Listener::bind(Provider::Iwarp, any, &config, loops).unwrap();
    let addr = listener.local_addr();
    (listener, addr)
}

/// Sends `bytes`, and waits for the listener to hang up without an answer or a request.
async fn assert_dropped(listener: &mut Listener, tcp: &mut TcpStream, bytes: &[u8]) {
    tcp.write_all(bytes).await.unwrap();
    tokio::select! {
        request = listener.accept() => panic!("{request:?}"),
        read = tcp.read_u8() => assert!(read.is_err()),
    }
}

#[tokio::test]
async fn a_listener_hangs_up_on_anything_but_an_mpa_request() {
    let (mut listener, addr) = listen(Duration::from_millis(100), &[]);
    for bytes in [
        reply("40 01 0000"),
        request("40 00 0000"),
        request("40 03 0000"),
        request("40 01 0201"),
        request("50 02 0002 0000"),
        request("40 01 0008 00"),
        Vec::new(),
    ] {
        let mut tcp = TcpStream::connect(addr).await.unwrap();
        assert_dropped(&mut listener, &mut tcp, &bytes).await;
    }
}

#[tokio::test]
async fn a_full_listener_drops_its_oldest_silent_peer() {
    let (mut listener, addr) = listen(Duration::from_secs(3600), &[]);
    let mut silent = Vec::new();
    for _ in 0..HANDSHAKES_MAX {
        silent.push(TcpStream::connect(addr).await.unwrap());
    }
    let mut tcp = TcpStream::connect(addr).await.unwrap();
    tcp.write_all(&request("40 01 0000")).await.unwrap();
    assert_eq!(
        listener.accept().await.unwrap().peer_addr(),
        tcp.local_addr().unwrap()
    );
    assert_dropped(&mut listener, &mut silent[0], &[]).await;
}

#[tokio::test]
async fn connections_are_spread_over_the_loops() {
    let other = Builder::new_current_thread().enable_all().build().unwrap();
    let loops = [Handle::current(), other.handle().clone()];
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let thread = std::thread::spawn(move || _ = other.block_on(stopped));
    let (mut listener, addr) = listen(Duration::from_secs(20), &loops);
    let mut open = Vec::new();
    for expected in loops.iter().cycle().take(4) {
        let mut tcp = TcpStream::connect(addr).await.unwrap();
        tcp.write_all(&request("40 01 0000")).await.unwrap();
        let request = listener.accept().await.unwrap();
        assert_eq!(request.runtime().id(), expected.id());
        open.push((tcp, request.accept(b"").unwrap()));
    }
    drop(stop);
    thread.join().unwrap();
}

#[tokio::test]
async fn a_peer_that_takes_no_data_counts_as_gone() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = Config {
        peer_timeout: Duration::from_millis(300),
        ..Config::default()
    };
    let connect = Connection::connect(
        Provider::Iwarp,
        listener.local_addr().unwrap(),
        &config,
        b"",
    );
    let peer = async {
        let (mut tcp, _) = listener.accept().await.unwrap();
        tcp.write_all(&reply("50 02 0004 0000 0000")).await.unwrap();
        tcp
    };
    let (connection, _tcp) = tokio::join!(connect, peer);
    let mut connection = connection.unwrap();
    connection.send(1, vec![0; 256 << 20].into(), None);
    let end = tokio::time::timeout(Duration::from_secs(60), connection.completion()).await;
    assert!(matches!(end, Ok(Err(Error::PeerVanished))), "{end:?}");
}

#[tokio::test]
async fn a_peer_that_stops_in_mid_message_counts_as_gone() {
    let config = Config {
        peer_timeout: Duration::from_millis(300),
        ..Config::default()
    };
    let addr = "127.0.0.1:0".parse().unwrap();
    let mut listener = Listener::bind(Provider::Iwarp, addr, &config, &[]).unwrap();
    let first_segment = frame(&hex("0143 00000000 00000000 00000001 00000000 abcd"));
    for start in [&first_segment[..5], &first_segment] {
        let mut tcp = TcpStream::connect(listener.local_addr()).await.unwrap();
        tcp.write_all(&request("40 01 0000")).await.unwrap();
        let mut connection = listener.accept().await.unwrap().accept(b"").unwrap();
        tcp.write_all(start).await.unwrap();
        let end = tokio::time::timeout(Duration::from_secs(60), connection.completion()).await;
        assert!(matches!(end, Ok(Err(Error::PeerVanished))), "{end:?}");
    }
}
