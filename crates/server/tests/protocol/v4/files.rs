//! Reading and writing without an OPEN, and NFSv4.2's operations on ranges.

use std::fs;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;
use flitfs_nfs::v3::{self, Special};
use flitfs_nfs::v4::*;

use super::harness::*;

const MIB: u64 = 1 << 20;

pub(super) fn extent(offset: u64, length: u64) -> Extent {
    Extent {
        stateid: Stateid::ANONYMOUS,
        offset,
        length,
    }
}

pub(super) fn transfer(source_offset: u64, destination_offset: u64, count: u64) -> Transfer {
    Transfer {
        source_stateid: Stateid::ANONYMOUS,
        destination_stateid: Stateid::ANONYMOUS,
        source_offset,
        destination_offset,
        count,
    }
}

pub(super) fn copy(transfer: Transfer) -> CopyRange<'static> {
    CopyRange {
        transfer,
        requirements: CopyRequirements {
            consecutive: true,
            synchronous: false,
        },
        source_servers: Vec::new(),
    }
}

#[test]
fn a_long_read_does_not_show_what_a_later_operation_of_its_call_wrote() {
    let disk = DiskExport::new();
    let old = [1; 64 << 10];
    let new = [2; 64 << 10];
    let file = disk.file("file", &old);
    let reading = read(0, old.len() as u32);
    let ops = Ops::on(file).op(reading).op(ReadPlus(reading));
    let mut results = disk.session.run(ops.op(write(0, &new)));
    assert_eq!(results.status(), Ok(()));
    let plain = results.skip::<PutFh>().next::<Read>().unwrap();
    assert!(plain.data == Bytes::copy_from_slice(&old).into());
    let segments = results.next::<ReadPlus>().unwrap().segments;
    assert!(matches!(&segments[..], [Segment::Data { data, .. }] if data[..] == old));
}

#[test]
fn what_is_written_is_read_back_and_committed_under_its_verifier() {
    let (_server, v3, session) = start();
    let file = fh(v3.create(v3.root(), "a", 0o644).unwrap());
    let written = session.on(file, write(2, b"abc")).unwrap();
    assert_eq!((written.count, written.committed), (3, Stability::Unstable));
    let commit = Commit {
        offset: 0,
        count: 0,
    };
    assert_eq!(session.on(file, commit), Ok(written.verifier));
    for (offset, count, data, eof) in [
        (0, 4, "\0\0ab", false),
        (2, 3, "abc", true),
        (4, u32::MAX, "c", true),
        (u64::MAX, 1, "", true),
    ] {
        let data = Bytes::from(data).into();
        assert_eq!(
            session.on(file, read(offset, count)),
            Ok(ReadOk { eof, data })
        );
    }
}

#[test]
fn io_on_other_types_of_file_names_the_type() {
    let (_server, v3, session) = start();
    let link = v3.symlink(v3.root(), "link", b"target").unwrap();
    let fifo = Special::Fifo(v3::SetAttributes::default());
    let fifo = v3.mknod(v3.root(), "fifo", fifo).unwrap();
    for (file, status) in [
        (v3.root(), Status::ISDIR),
        (link, Status::SYMLINK),
        (fifo, Status::WRONG_TYPE),
    ] {
        assert_eq!(session.on(fh(file), read(0, 1)), Err(status));
        assert_eq!(session.on(fh(file), write(0, b"x")), Err(status));
        assert_eq!(session.on(fh(file), Allocate(extent(0, 1))), Err(status));
    }
    assert_eq!(
        session.on(fh(link), ReadLink),
        Ok(Bytes::from("target").into())
    );
    assert_eq!(session.on(fh(fifo), ReadLink), Err(Status::WRONG_TYPE));
}

/// A hole, a MiB of ones, and a hole.
fn sparse(disk: &DiskExport) -> Handle {
    let file = disk.file("a", &vec![1; 3 * MIB as usize]);
    for offset in [0, 2 * MIB] {
        disk.session
            .on(file, Deallocate(extent(offset, MIB)))
            .unwrap();
    }
    file
}

#[test]
fn seek_finds_the_holes_that_deallocate_made() {
    let disk = DiskExport::new();
    let file = sparse(&disk);
    let seek = |offset, what| {
        let stateid = Stateid::ANONYMOUS;
        let found = disk.session.on(
            file,
            Seek {
                stateid,
                offset,
                what,
            },
        );
        found.map(|found| (found.offset, found.eof))
    };
    assert_eq!(seek(0, Content::Data), Ok((MIB, false)));
    assert_eq!(seek(MIB, Content::Hole), Ok((2 * MIB, false)));
    assert_eq!(seek(2 * MIB, Content::Data), Err(Status::NXIO));
    assert_eq!(seek(u64::MAX, Content::Hole), Err(Status::NXIO));
    disk.session.on(file, write(3 * MIB - 1, b"x")).unwrap();
    assert_eq!(seek(3 * MIB - 1, Content::Hole), Ok((3 * MIB, true)));
}

#[test]
fn read_plus_describes_a_hole_instead_of_sending_it() {
    let disk = DiskExport::new();
    let file = sparse(&disk);
    let hole = |offset, length| Segment::Hole { offset, length };
    let ones = |offset| Segment::Data {
        offset,
        data: &[1u8; 3][..],
    };
    for (offset, count, segments, eof) in [
        (5, 10, vec![hole(5, 10)], false),
        (MIB - 2, 5, vec![hole(MIB - 2, 2), ones(MIB)], false),
        (MIB + 1, 3, vec![ones(MIB + 1)], false),
        (2 * MIB, u32::MAX, vec![hole(2 * MIB, MIB)], true),
        (MIB, 0, vec![], false),
        (u64::MAX, 1, vec![], true),
    ] {
        let got = disk.session.on(file, ReadPlus(read(offset, count)));
        assert_eq!(got, Ok(ReadPlusOk { eof, segments }));
    }
}

#[test]
fn allocate_extends_a_file_and_reserves_its_space() {
    let disk = DiskExport::new();
    let file = disk.file("a", b"");
    disk.session.on(file, Allocate(extent(MIB, MIB))).unwrap();
    let metadata = fs::metadata(disk.dir.path().join("a")).unwrap();
    assert_eq!(metadata.len(), 2 * MIB);
    assert!(metadata.blocks() * 512 >= MIB);
}

#[test]
fn copy_is_done_and_durable_when_it_returns() {
    let disk = DiskExport::new();
    let from = disk.file("from", b"abcdef");
    let to = disk.file("to", b"1234");
    let run = |call| disk.session.between(from, to, call);
    let copied = run(copy(transfer(2, 3, 0))).unwrap();
    assert_eq!((copied.count, copied.callback_id), (4, None));
    assert_eq!(copied.committed, Stability::FileSync);
    assert_eq!(run(copy(transfer(2, 0, 5))), Err(Status::INVAL));
    let mut from_afar = copy(transfer(0, 0, 1));
    from_afar
        .source_servers
        .push(NetLocation::Name(b"other.example"));
    assert_eq!(run(from_afar), Err(Status::NOTSUPP));
    assert_eq!(fs::read(disk.dir.path().join("to")).unwrap(), b"123cdef");
}

#[test]
fn clone_does_all_or_says_that_the_file_system_cannot() {
    let disk = DiskExport::new();
    let from = disk.file("from", b"abc");
    let to = disk.file("to", b"");
    let expected: &[u8] = match disk
        .session
        .between(from, to, CloneRange(transfer(0, 0, 0)))
    {
        Ok(()) => b"abc",
        Err(Status::NOTSUPP) => b"",
        Err(status) => panic!("{status:?}"),
    };
    assert_eq!(fs::read(disk.dir.path().join("to")).unwrap(), expected);
}
