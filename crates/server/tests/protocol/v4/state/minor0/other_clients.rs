//! The COMPOUNDs that default mounts by macOS (NFS-339) and libnfs send, as their sources build
//! them.

use flitfs_nfs::v4::*;

use super::client::Client40;
use crate::v4::harness::*;
use crate::v4::state::client::{WHOLE, range};

#[test]
fn macos_mounts_and_lists() {
    let (server, v3, _) = start();
    v3.mkdir(v3.root(), "dir", 0o777).unwrap();
    let session = Session::minor0(Connection::tcp(&server));
    let without_callbacks = SetClientId {
        callback_program: 0,
        callback_address: ClientAddress::default(),
        ..set_client_id("\0\x1c\x42\0\0\x01\x10\x02", 1)
    };
    let given = session.connection.alone(without_callbacks).unwrap();
    session.connection.alone(given).unwrap();

    let asked = bitmap(MACOS_MOUNT) | Bitmap::FILEHANDLE;
    let mut results = session.run(Ops::new().op(PutRootFh).op(GetAttr(asked)));
    let found = results.skip::<PutRootFh>().next::<GetAttr>().unwrap();
    // `archive`, `hidden`, `time_backup` and `time_create` are optional for macOS too.
    assert!(found.mask().contains(asked - bitmap(&[14, 25, 49, 50])));
    assert_eq!(found.named_attr, Some(false));
    let root = found.filehandle.unwrap();

    let getattr = GetAttr(bitmap(MACOS_FILE));
    let lookup = Ops::on(root).op(getattr).op(Lookup(b"dir"));
    assert_eq!(session.run(lookup.op(GetFh).op(getattr)).status(), Ok(()));
    let flavors = session.on(root, SecInfo(b"dir")).unwrap();
    assert_eq!(flavors[0], Flavor::Sys);
    let of_entries = getattr.0 | Bitmap::FILEHANDLE | Bitmap::RDATTR_ERROR;
    let listing = Ops::on(root).op(getattr).op(list(0, 32768, of_entries));
    assert_eq!(session.run(listing).status(), Ok(()));
    assert_eq!(session.connection.alone(Renew(given.client)), Ok(()));
}

#[test]
fn macos_creates_writes_locks_and_closes() {
    let (server, ..) = start();
    let client = Client40::new(&server, "mac");
    let [opener, locker] = ["\0\0\x01\x75", "process"].map(|name| client.owner(name));
    let getattr = GetAttr(bitmap(MACOS_FILE));
    let run = |ops| {
        let mut results = client.run(ops);
        assert_eq!(results.status(), Ok(()));
        results.skip::<PutFh>();
        results
    };

    let create = Open {
        create: Some(CreateHow::Exclusive([7; 8])),
        ..opener.open_call("file")
    };
    let ops = Ops::on(client.root()).op(SaveFh).op(create);
    let ops = ops.op(GetAttr(getattr.0 | Bitmap::FILEHANDLE));
    let mut results = run(ops.op(RestoreFh).op(getattr));
    let stateid = results.skip::<SaveFh>().next::<Open>().unwrap().stateid;
    let file = results.next::<GetAttr>().unwrap().filehandle.unwrap();
    let on_file = || Ops::on(file);

    let seqid = opener.next();
    let mut results = run(on_file().op(OpenConfirm { stateid, seqid }).op(getattr));
    let stateid = results.next::<OpenConfirm>().unwrap();
    let attributes = mode(0o644);
    let set_mode = SetAttr {
        stateid,
        attributes,
    };
    run(on_file().op(set_mode).op(getattr));

    let lock = opener.lock_call(stateid, &locker, WHOLE);
    let mut results = run(on_file().op(getattr).op(lock));
    let held = results.skip::<GetAttr>().next::<Lock>().unwrap();
    let write = Write {
        stateid: held,
        ..write(0, b"data")
    };
    run(on_file().op(write).op(getattr));
    run(on_file().op(COMMIT).op(getattr));
    run(on_file().op(getattr).op(locker.unlock_call(held, WHOLE)));
    run(on_file().op(ReleaseLockOwner(locker.name)));

    let seqid = opener.next();
    let mut results = run(on_file().op(Close { seqid, stateid }).op(getattr));
    let found = results.skip::<Close>().next::<GetAttr>().unwrap();
    assert_eq!((found.size, found.mode), (Some(4), Some(0o644)));
}

#[test]
fn libnfs_walks_a_deep_path_and_closes_a_file_with_the_number_of_its_lock() {
    let (server, v3, _) = start();
    (0..100).fold(v3.root(), |dir, _| v3.mkdir(dir, "d", 0o777).unwrap());
    let client = Client40::new(&server, "Libnfs pid:1 1");
    let [opener, locker] = ["\0\0\0\0", "Libnfs pid:1 1"].map(|name| client.owner(name));

    let walk = (0..100).fold(Ops::new().op(PutRootFh), |ops, _| ops.op(Lookup(b"d")));
    let ops = walk.op(GetAttr(bitmap(LIBNFS))).op(Access(0x5));
    let mut results = client.run(ops.op(opener.open_call("file")).op(GetFh));
    results.skip::<PutRootFh>();
    (0..100).for_each(|_| _ = results.skip::<Lookup>());
    assert_eq!(results.next::<GetAttr>().unwrap().mask(), bitmap(LIBNFS));
    let stateid = results.skip::<Access>().next::<Open>().unwrap().stateid;
    let file = results.next::<GetFh>().unwrap();
    let seqid = opener.next();
    let stateid = client.on(file, OpenConfirm { stateid, seqid }).unwrap();

    let seqid = opener.seqid.get();
    let lock = opener.lock_call(stateid, &locker, WHOLE);
    client.on(file, lock).unwrap();
    let close = Ops::on(file).op(COMMIT).op(Close { seqid, stateid });
    assert_eq!(client.run(close).status(), Ok(()));
    let test = LockTest {
        kind: LockKind::Write,
        range: range(WHOLE),
        owner: client.owner("another").name,
    };
    assert_eq!(client.on(file, test), Ok(()));
}

fn bitmap(numbers: &[u32]) -> Bitmap {
    let bits = numbers.iter().map(|&number| Bitmap::bit(number));
    bits.fold(Bitmap::EMPTY, |all, bit| all | bit)
}

const COMMIT: Commit = Commit {
    offset: 0,
    count: 0,
};
/// The attributes that macOS asks for at a mount (`NFS4_DEFAULT_ATTRIBUTES`).
const MACOS_MOUNT: &[u32] = &[
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 14, 16, 17, 18, 20, 21, 22, 23, 25, 26, 27, 28, 29, 30,
    31, 33, 34, 35, 36, 37, 41, 42, 43, 44, 45, 47, 49, 50, 52, 53, 55,
];
/// The part of those that describes one file.
const MACOS_FILE: &[u32] = &[
    1, 3, 4, 7, 8, 14, 20, 25, 28, 33, 35, 36, 37, 41, 45, 47, 49, 50, 52, 53, 55,
];
/// The attributes that libnfs asks for in nearly every call (`standard_attributes`).
const LIBNFS: &[u32] = &[1, 4, 8, 20, 33, 35, 36, 37, 41, 45, 47, 52, 53];
