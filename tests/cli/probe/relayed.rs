//! Paths and servers that mishandle some messages, played by an iWARP relay in front of our server.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use flitfs_rpc::rpcrdma::{Body, Header};
use flitfs_test_support::pattern;
use parking_lot::Mutex;

use super::Report;
use crate::fixture::Fixture;

#[test]
fn long_calls_that_vanish_are_found_when_connecting() {
    let (fixture, options) = black_hole(Direction::Call, PrivateData::Kept);
    Report::of(&fixture, &format!("@/ {options} --timeout 2"))
        .fails("mtu_to_server", &["mtu_mismatch"]);
    fixture.fails(&format!("ls @/ {options} --timeout 9999"), MISMATCH);
}

#[test]
fn long_calls_that_vanish_are_found_by_the_first_write_if_none_fits_inline() {
    let (fixture, options) = black_hole(Direction::Call, PrivateData::Hidden);
    let probe = format!("@/ {options} --timeout 2 --write");
    Report::of(&fixture, &probe).fails("mtu_to_server", &["mtu_mismatch"]);
    let upload = format!("cp export/file @/new {options} --timeout 9999 --nfs-version 3");
    fixture.fails(&upload, MISMATCH);
}

#[test]
fn long_replies_that_vanish_are_found_by_the_first_read() {
    let (fixture, options) = black_hole(Direction::Reply, PrivateData::Kept);
    Report::of(&fixture, &format!("@/ {options} --timeout 2"))
        .fails("mtu_from_server", &["mtu_mismatch"]);
    // The file takes more READs than the server grants credits.
    let file = std::fs::File::create(fixture.path("export/large")).unwrap();
    file.set_len(200 << 20).unwrap();
    fixture.fails(
        &format!("cat @/large {options} --timeout 9999 --nfs-version 3"),
        MISMATCH,
    );
}

#[test]
fn long_replies_that_vanish_are_found_by_the_first_listing() {
    let (fixture, options) = black_hole(Direction::Reply, PrivateData::Kept);
    for n in 0..30 {
        fixture.put(format!("export/{n:0200}"), "");
    }
    fixture.fails(&format!("ls @/ {options} --timeout 9999"), MISMATCH);
}

#[test]
fn long_calls_that_vanish_are_found_among_many_short_ones() {
    let (fixture, options) = black_hole(Direction::Call, PrivateData::Hidden);
    for n in 0..200 {
        fixture.put(
            format!("tree/{n}"),
            pattern(if n % 50 == 0 { 9000 } else { 1 }),
        );
    }
    let upload = format!("cp -r tree @/ {options} --timeout 20 --nfs-version 3");
    fixture.fails(&upload, MISMATCH);
}

#[test]
fn long_replies_that_vanish_are_found_within_a_short_timeout() {
    let (fixture, options) = black_hole(Direction::Reply, PrivateData::Kept);
    // The connection is given up and made again while the path is being tested.
    for version in ["3", "4.2"] {
        let cat = format!("cat @/file {options} --timeout 5 --nfs-version {version}");
        fixture.fails(&cat, MISMATCH);
    }
}

/// A link MTU of 4096 has no room for a full-size packet's headers.
#[test]
fn a_reply_that_is_nearly_full_size_does_not_vouch_for_the_path() {
    let fixture = Fixture::new("iwarp");
    fixture.put("export/file", pattern(100_000));
    for n in 0..8 {
        fixture.put(format!("export/{n:0200}"), "");
    }
    let longest = Arc::new(AtomicUsize::new(0));
    let seen = longest.clone();
    let options = relay(&fixture, PrivateData::Kept, move |direction, segment| {
        let passes = direction == Direction::Call || segment.len() <= 4000;
        if passes && direction == Direction::Reply {
            seen.fetch_max(segment.len(), Ordering::Relaxed);
        }
        passes
    });
    let download = format!("cp -r @/ copy {options} --timeout 20 --nfs-version 3");
    fixture.fails(&download, MISMATCH);
    let listing_bytes = longest.load(Ordering::Relaxed);
    assert!(listing_bytes > 3200, "{listing_bytes}");
}

#[test]
fn a_long_queue_of_replies_is_not_taken_for_a_mismatch() {
    copy_over_slow_link(12, 1_500_000, Duration::ZERO);
}

#[test]
fn one_slow_reply_is_not_taken_for_a_mismatch() {
    copy_over_slow_link(1, 150_000, Duration::from_millis(50));
}

fn copy_over_slow_link(files: usize, bytes_per_second: u32, latency: Duration) {
    let fixture = Fixture::new("iwarp");
    for n in 0..files {
        fixture.put(format!("export/tree/{n}"), pattern(1 << 20));
    }
    let options = relay(&fixture, PrivateData::Kept, move |direction, segment| {
        // The link is slow in real time, because the client is another process.
        thread::sleep(match direction {
            Direction::Call => latency,
            Direction::Reply => Duration::from_secs(segment.len() as u64) / bytes_per_second,
        });
        true
    });
    fixture.ok(&format!("cp -r @/tree copy {options} --nfs-version 3"));
    assert!(fixture.snapshot("copy") == fixture.snapshot("export/tree"));
}

/// Chimera sends no private data, ignores a call that is all in a chunk, aborts on a chunk of more
/// than 16 segments, and is harmed by a long WRITE that it was meant to refuse.
#[test]
fn a_server_as_strict_as_chimera_is_used_and_probed_unharmed() {
    let fixture = Fixture::new("iwarp");
    fixture.put("export/file", pattern(100_000));
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    let options = relay(&fixture, PrivateData::Hidden, move |direction, segment| {
        if direction == Direction::Call && segment[1] & 0xf == RDMAP_SEND {
            let send = &mut segment[DDP_HEADER_BYTES..];
            let (header, _) = Header::parse(&send.to_vec().into()).unwrap();
            if let Body::NoMessage(_) = header.body {
                // Our server ignores an RDMA_DONE.
                send[15] = 3;
            }
            seen.lock().push(header.body);
        }
        true
    });
    // Counts the calls since the last count that were ignored, and those that had a Read chunk.
    let count = || {
        let (mut ignored, mut writes) = (0, 0);
        for body in calls.lock().drain(..) {
            let Body::Message(lists) = body else {
                ignored += 1;
                continue;
            };
            let mut chunks = lists.writes.0.iter().chain(&lists.reply);
            assert!(chunks.all(|chunk| chunk.0.len() <= 16) && lists.reads.0.len() <= 16);
            writes += usize::from(!lists.reads.0.is_empty());
        }
        (ignored, writes)
    };

    for version in ["3", "4.2"] {
        let options = format!("{options} --nfs-version {version}");
        fixture.ok(&format!("cp @/file copy{version} {options}"));
        assert_eq!(count(), (0, 0));
        fixture.ok(&format!("cp copy{version} @/ {options}"));
        assert_eq!(count(), (0, 1));
        let copy = std::fs::read(fixture.path(format!("export/copy{version}")));
        assert!(copy.unwrap() == pattern(100_000));
    }

    // Long paths and symlinks must not make a call too long to go inline.
    let deep = vec!["d".repeat(100); 16].join("/");
    fixture.put(format!("export/{deep}/file"), "deep");
    fixture.put("links/file", "");
    std::os::unix::fs::symlink(&deep, fixture.path("links/long")).unwrap();
    for version in ["3", "4.2"] {
        let options = format!("{options} --nfs-version {version}");
        assert_eq!(fixture.ok(&format!("cat @/{deep}/file {options}")), "deep");
        fixture.ok(&format!("cp -r links @/links{version} {options}"));
        assert_eq!(count(), (0, 1));
    }

    let report = Report::of(&fixture, &format!("@/ {options} --timeout 4"));
    assert_eq!(report.0["works"], true, "{:#}", report.0);
    assert_eq!(
        report.check("iwarp", "position_zero_chunk")["status"],
        "warning"
    );
    assert_eq!(report.check("iwarp", "session")["status"], "passed");
    assert_eq!(count(), (1, 0));
}

/// A server behind a path that drops long segments in one direction, and the options that take it.
fn black_hole(lossy: Direction, private_data: PrivateData) -> (Fixture, String) {
    let fixture = Fixture::new("iwarp");
    fixture.put("export/file", pattern(100_000));
    let options = relay(&fixture, private_data, move |direction, segment| {
        direction != lossy || segment.len() <= 1500
    });
    (fixture, options)
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Call,
    Reply,
}

/// What the relay does with the private data, without which both inline thresholds are 1024 bytes.
#[derive(Clone, Copy, PartialEq)]
enum PrivateData {
    Kept,
    Hidden,
}

/// Starts a relay, and returns the options that connect through it. `passes` may change each DDP
/// segment. Once it returns false, nothing more gets through in that direction.
fn relay(
    fixture: &Fixture,
    private_data: PrivateData,
    passes: impl Fn(Direction, &mut [u8]) -> bool + Clone + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own_port = listener.local_addr().unwrap().port();
    let port = fixture.server.ports().rdma.unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            for (direction, from, to) in [
                (Direction::Call, &client, &server),
                (Direction::Reply, &server, &client),
            ] {
                let from = from.try_clone().unwrap();
                let to = to.try_clone().unwrap();
                let passes = passes.clone();
                thread::spawn(move || {
                    // The pump ends with an error when either end hangs up.
                    let _ = pump(&from, &to, private_data, |segment| {
                        passes(direction, segment)
                    });
                    to.shutdown(Shutdown::Write)
                });
            }
        }
    });
    format!("--rdma-port {own_port}")
}

/// The start-up frame has its length after 18 bytes, and every FPDU at its start (RFC 5044).
fn pump(
    mut from: &TcpStream,
    mut to: &TcpStream,
    private_data: PrivateData,
    passes: impl Fn(&mut [u8]) -> bool,
) -> io::Result<u64> {
    let mut frame = vec![0; 20];
    from.read_exact(&mut frame)?;
    frame.resize(
        20 + usize::from(u16::from_be_bytes([frame[18], frame[19]])),
        0,
    );
    from.read_exact(&mut frame[20..])?;
    if private_data == PrivateData::Hidden {
        frame.last_chunk_mut::<8>().unwrap().fill(0);
    }
    to.write_all(&frame)?;
    loop {
        let mut fpdu = vec![0; 2];
        from.read_exact(&mut fpdu)?;
        let end = 2 + usize::from(u16::from_be_bytes([fpdu[0], fpdu[1]]));
        fpdu.resize(end.next_multiple_of(4) + 4, 0);
        from.read_exact(&mut fpdu[2..])?;
        if !passes(&mut fpdu[2..end]) {
            return io::copy(&mut from, &mut io::sink());
        }
        let (covered, crc) = fpdu.split_last_chunk_mut().unwrap();
        *crc = crc32c::crc32c(covered).to_le_bytes();
        to.write_all(&fpdu)?;
    }
}

const MISMATCH: &str = "check every link's MTU";
const RDMAP_SEND: u8 = 3;
const DDP_HEADER_BYTES: usize = 18;
