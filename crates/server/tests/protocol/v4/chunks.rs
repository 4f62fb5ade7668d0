//! Bulk data in the middle of a COMPOUND (RFC 8267 §6.4), on every transport.

use bytes::Bytes;
use flitfs_nfs::v4::*;
use flitfs_rpc::client::{Config, Padding};
use flitfs_server::{Provider, Transport};
use flitfs_test_support::pattern;

use super::harness::*;
use crate::harness::{Client, builder};

/// Too long to go inline.
const LONG: usize = 20_000;

fn contents() -> Bytes {
    pattern(2 * LONG)
}

/// Runs `test` in NFSv4.2 and 4.0.
fn in_every_version(test: impl Fn(&Client, &Session, Handle)) {
    on_every_transport(Session::new, &test);
    on_every_transport(Session::minor0, &test);
}

/// Runs `test` on a file that holds [`contents`], with and without padding in the chunks.
fn on_every_transport(begin: fn(Connection) -> Session, test: impl Fn(&Client, &Session, Handle)) {
    let transports = [
        Transport::Tcp,
        Transport::Rdma(Provider::Iwarp),
        Transport::Rdma(Provider::Roce),
    ];
    for transport in transports {
        for padding in [Padding::Auto, Padding::Always] {
            let (server, v3) = crate::harness::start(builder().transports(transports));
            let file = v3.create(v3.root(), "a", 0o644).unwrap();
            v3.write(file, 0, &contents()).unwrap();
            let config = Config {
                transport,
                padding,
                ..Config::default()
            };
            test(&v3, &begin(Connection::new(&server, config)), fh(file));
        }
    }
}

#[track_caller]
fn assert_placed(results: &Results, bytes: usize) {
    if let Some(delivery) = results.delivery {
        assert_eq!(delivery.write_chunk_bytes, bytes);
    }
}

#[track_caller]
fn next_data(results: &mut Results) -> Bytes {
    results.next::<Read>().unwrap().data.into_bytes().unwrap()
}

#[test]
fn each_read_fills_its_own_chunk_even_if_it_is_empty_or_fails() {
    in_every_version(|v3, session, file| {
        let link = fh(v3.symlink(v3.root(), "link", b"target").unwrap());
        // Each chunk is too short for the next READ, so one that is not used up is noticed.
        let ops = Ops::on(file)
            .op(read(1, 5))
            .chunk(5)
            .op(read(u64::MAX, 9))
            .chunk(9)
            .op(read(2, LONG as u32 + 1))
            .chunk(LONG + 1)
            .op(PutFh(link))
            .op(ReadLink)
            .chunk(64)
            .op(read(0, 100))
            .chunk(100);
        let mut results = session.run(ops);
        assert_placed(&results, 5 + LONG + 1 + 6);
        results.skip::<PutFh>();
        assert_eq!(next_data(&mut results), contents()[1..6]);
        assert_eq!(next_data(&mut results), "");
        assert_eq!(next_data(&mut results), contents()[2..LONG + 3]);
        let target = results.skip::<PutFh>().next::<ReadLink>();
        assert_eq!(target, Ok(Bytes::from("target").into()));
        assert_eq!(results.next::<Read>(), Err(Status::SYMLINK));
        assert_eq!(results.rest.rest(), b"");
    });
}

#[test]
fn reads_beyond_the_chunks_and_read_plus_come_inline() {
    on_every_transport(Session::new, |_, session, file| {
        let ops = Ops::on(file).op(ReadPlus(read(0, 3)));
        let ops = ops.op(read(0, LONG as u32)).chunk(LONG).op(read(0, 7));
        let mut results = session.run(ops);
        assert_placed(&results, LONG);
        let segments = results.skip::<PutFh>().next::<ReadPlus>().unwrap().segments;
        let data = &contents()[..3];
        assert_eq!(segments, [Segment::Data { offset: 0, data }]);
        assert_eq!(next_data(&mut results), contents()[..LONG]);
        assert_eq!(next_data(&mut results), contents()[..7]);
    });
}

#[test]
fn operations_follow_a_chunk_of_any_length() {
    in_every_version(|_, session, file| {
        for len in LONG..LONG + 4 {
            let end = (2 * LONG + len) as u64;
            let ops = Ops::on(file).op(write(2 * LONG as u64, &pattern(len)));
            let ops = ops.op(read(2 * LONG as u64, len as u32)).chunk(len);
            let mut results = session.run(ops.op(GetAttr(Bitmap::SIZE)).op(GetFh));
            assert_placed(&results, len);
            let written = results.skip::<PutFh>().next::<Write>().unwrap();
            assert_eq!(written.count as usize, len);
            assert_eq!(next_data(&mut results), pattern(len));
            assert_eq!(results.next::<GetAttr>().unwrap().size, Some(end));
            assert_eq!(results.next::<GetFh>(), Ok(file));
        }
    });
}

#[test]
fn several_long_writes_share_a_call() {
    in_every_version(|v3, session, file| {
        let ops = Ops::on(file).op(write(0, &[1; LONG + 1]));
        let ops = ops.op(write(LONG as u64 + 1, &[2; LONG + 2]));
        assert_eq!(session.run(ops).status(), Ok(()));
        let file = v3.lookup(v3.root(), "a").unwrap();
        let expected = [&[1; LONG + 1][..], &[2; LONG + 2]].concat();
        assert_eq!(v3.read(file, 0, u32::MAX), Ok((expected, true)));
    });
}

#[test]
fn a_replayed_read_fills_the_chunk_of_the_retry() {
    on_every_transport(Session::new, |_, session, file| {
        let sequence = Sequence {
            cache_this: true,
            ..session.next_sequence()
        };
        let ops = Ops::on(file)
            .op(read(0, 101))
            .chunk(LONG)
            .op(GetFh)
            .after(sequence);
        for _ in 0..2 {
            let mut results = session.connection.run(ops.clone());
            assert_placed(&results, 101);
            results.skip::<Sequence>().skip::<PutFh>();
            assert_eq!(next_data(&mut results), contents()[..101]);
            assert_eq!(results.next::<GetFh>(), Ok(file));
        }
    });
}
