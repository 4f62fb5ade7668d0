//! The `acl` attribute. `tests/lab/acls.rs` compares what is stored with what nfsd stores.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use flitfs_fs::{self as fs, Context, FileSystem, MemoryFs, MemoryNode};
use flitfs_nfs::v4::*;
use flitfs_test_support::{set_acl, stored_acl};

use super::set;
use crate::harness::{ALICE, BOB, builder};
use crate::v4::harness::*;

#[test]
fn an_acl_that_is_set_shows_in_getattr_verify_and_listings() {
    let disk = DiskExport::new();
    let session = &disk.session;
    let file = disk.file("a", b"");
    let lists = Bitmap::SUPPORTED_ATTRS | Bitmap::SUPPATTR_EXCLCREAT | Bitmap::ACLSUPPORT;
    let lists = session.on(file, GetAttr(lists)).unwrap();
    assert!(lists.supported_attrs.unwrap().contains(Bitmap::ACL));
    assert!(lists.suppattr_exclcreat.unwrap().contains(Bitmap::ACL));
    assert_eq!(lists.aclsupport, Some(3));

    let plain = session.on(file, GetAttr(Bitmap::ACL)).unwrap();
    let listing = session.on(session.root(), list(0, 4096, Bitmap::ACL));
    assert_eq!(listing.unwrap().entries.0[0].attributes, plain);
    // The ACL decides the permission bits, and the mode only the others.
    let asked = with_alice(0o4777);
    assert_eq!(session.on(file, set(asked.clone())), Ok(asked.mask()));
    assert_eq!(session.on(file, Verify(mode(0o4640))), Ok(()));
    for special in [0o1000, 0] {
        session.on(file, set(with_alice(special))).unwrap();
        assert_eq!(session.on(file, Verify(mode(special | 0o640))), Ok(()));
    }

    let shown = session.on(file, GetAttr(Bitmap::ACL)).unwrap();
    let summary = shown
        .acl
        .iter()
        .flatten()
        .map(|it| (it.who, it.mode_bits()));
    let expected = [
        (Ace::OWNER, 6),
        (Owner::Id(ALICE), 4),
        (Ace::GROUP, 0),
        (Ace::EVERYONE, 0),
    ];
    assert_eq!(Vec::from_iter(summary), expected);
    assert_eq!(session.on(file, Verify(shown.clone())), Ok(()));
    assert_eq!(session.on(file, Verify(plain)), Err(Status::NOT_SAME));
    let listing = session.on(session.root(), list(0, 4096, Bitmap::ACL));
    assert_eq!(listing.unwrap().entries.0[0].attributes, shown);
}

#[test]
fn each_name_among_the_numbers_of_an_acl_gets_its_own_id() {
    let disk = DiskExport::new();
    let file = disk.file("a", b"");
    // A number with leading zeros is a name that every machine knows.
    let acl = vec![
        allow(Owner::Name(b"07"), 4),
        allow(Owner::Id(8), 2),
        allow(Ace::OWNER, 6),
        allow(Owner::Name(b"09"), 1),
    ];
    let asked = Attributes {
        acl: Some(acl),
        ..Attributes::default()
    };
    disk.session.on(file, set(asked)).unwrap();
    let shown = disk.session.on(file, GetAttr(Bitmap::ACL)).unwrap().acl;
    for (id, bits) in [(7, 4), (8, 2), (9, 1)] {
        let is_it = |ace: &Ace| (ace.who, ace.mode_bits()) == (Owner::Id(id), bits);
        assert!(shown.iter().flatten().any(is_it), "{id}: {shown:?}");
    }
}

#[test]
fn a_new_file_gets_its_own_acl_in_place_of_an_inherited_one() {
    let disk = DiskExport::new();
    let session = &disk.session;
    let path = |name| disk.dir.path().join(name);
    disk.file("expected", b"");
    set_acl(path("expected"), "access", "u::6,u:70001:4,g::0,m::4,o::0");
    set_acl(path(""), "default", "u::7,u:9:7,g::7,m::7,o::7");

    let asked = || with_alice(0o777);
    let root = session.root();
    for (name, how) in [
        ("unchecked", CreateHow::Unchecked(asked())),
        ("exclusive", CreateHow::Exclusive41([1; 8], asked())),
    ] {
        let opened = session.on(root, crate::default_acl::open(name, how));
        assert!(opened.unwrap().set.contains(Bitmap::ACL | Bitmap::MODE));
    }
    for (name, kind) in [("dir", CreateKind::Directory), ("fifo", CreateKind::Fifo)] {
        let ops = Ops::on(root).op(create(name, kind, asked()));
        assert_eq!(session.run(ops.op(Verify(mode(0o640)))).status(), Ok(()));
    }
    for name in ["unchecked", "exclusive", "dir", "fifo"] {
        let expected = stored_acl(path("expected"), "access");
        assert_eq!(stored_acl(path(name), "access"), expected, "{name}");
        assert_eq!(stored_acl(path(name), "default"), None, "{name}");
    }
}

#[test]
fn a_new_file_is_private_until_its_acl_is_stored() {
    let server = builder().start(Arc::new(FailingAcls::default())).unwrap();
    let session = Session::new(Connection::tcp(&server));
    let root = session.root();
    let made = session.on(root, create("a", CreateKind::Fifo, with_alice(0o666)));
    assert_eq!(made.unwrap().set, Bitmap::EMPTY);
    let file = session.lookup(root, "a").unwrap();
    assert_eq!(session.on(file, Verify(mode(0o600))), Ok(()));

    assert!(session.on(file, set(with_alice(0o666))).is_err());
    assert_eq!(session.on(file, Verify(mode(0o600))), Ok(()));
}

#[test]
fn a_new_group_or_set_id_bit_never_meets_the_permissions_that_the_acl_replaces() {
    let server = builder().start(Arc::new(FailingAcls::default())).unwrap();
    let mut session = Session::new(Connection::tcp(&server));
    session.connection.claim(0);
    let root = session.root();
    let regrouped = |bits| Attributes {
        owner_group: Some(Owner::Id(BOB)),
        ..with_alice(bits)
    };
    for (name, before, asked, left) in [
        ("setuid", 0o755, with_alice(0o4700), 0o755),
        ("no longer setuid", 0o4700, with_alice(0o700), 0o700),
        ("sticky", 0o700, with_alice(0o1700), 0o1700),
        ("no longer sticky", 0o1777, with_alice(0o700), 0o1777),
        ("regrouped", 0o660, regrouped(0o600), 0o600),
        ("regrouped setgid", 0o2770, regrouped(0o2700), 0o700),
    ] {
        let made = create(name, CreateKind::Fifo, mode(before));
        session.on(root, made).unwrap();
        let file = session.lookup(root, name).unwrap();
        assert_eq!(session.on(file, set(asked)), Err(Status::NOTSUPP), "{name}");
        assert_eq!(session.on(file, Verify(mode(left))), Ok(()), "{name}");
    }
}

#[test]
fn an_acl_that_is_refused_changes_nothing() {
    let mut disk = DiskExport::new();
    let file = disk.file("a", b"data");
    disk.session.on(file, set(mode(0o666))).unwrap();
    let emptied_with = |acl| Attributes {
        size: Some(0),
        acl: Some(acl),
        ..Attributes::default()
    };
    let audit = Ace {
        kind: 2,
        ..allow(Ace::OWNER, 4)
    };
    let named = |count| Vec::from_iter((0..count).map(|id| allow(Owner::Id(id), 4)));
    for (acl, status) in [
        (vec![audit], Status::ATTRNOTSUPP),
        (vec![allow(Owner::Name(b"NETWORK@"), 4)], Status::BADOWNER),
        (named(1021), Status::FBIG),
        (named(5000), Status::FBIG),
    ] {
        let session = &disk.session;
        let asked = emptied_with(acl);
        assert_eq!(session.on(file, set(asked.clone())), Err(status));
        let made = session.on(session.root(), create("b", CreateKind::Fifo, asked));
        assert_eq!(made, Err(status));
    }
    disk.session.connection.claim(BOB);
    let by_other = disk.session.on(file, set(emptied_with(named(1))));
    assert_eq!(by_other, Err(Status::PERM));

    let found = disk.dir.path().join("a").metadata().unwrap();
    assert_eq!((found.mode() & 0o777, found.len()), (0o666, 4));
    assert!(!disk.dir.path().join("b").exists());
}

#[test]
fn a_back_end_without_acls_shows_modes_and_takes_no_acl() {
    let (_server, v3, session) = start();
    let file = fh(v3.create(v3.root(), "a", 0o640).unwrap());
    let support = session.on(file, GetAttr(Bitmap::ACLSUPPORT)).unwrap();
    assert_eq!(support.aclsupport, Some(0));
    let shown = session.on(file, GetAttr(Bitmap::ACL)).unwrap();
    let bits = shown.acl.iter().flatten().map(Ace::mode_bits);
    assert_eq!(Vec::from_iter(bits), [6, 4, 0]);

    let refused = Some(Status::ATTRNOTSUPP);
    assert_eq!(session.on(file, set(shown.clone())).err(), refused);
    assert_eq!(session.on(file, Verify(shown.clone())).err(), refused);
    let made = session.on(session.root(), create("b", CreateKind::Fifo, shown));
    assert_eq!(made.err(), refused);
}

fn allow(who: Owner<'static>, mode_bits: u32) -> Ace<'static> {
    Ace {
        mask: Ace::rights(mode_bits, true),
        who,
        ..Ace::default()
    }
}

/// A mode, and an ACL by which the owner may read and write, and [`ALICE`] may read.
fn with_alice(bits: u32) -> Attributes<'static> {
    Attributes {
        acl: Some(vec![allow(Ace::OWNER, 6), allow(Owner::Id(ALICE), 4)]),
        ..mode(bits)
    }
}

fn create<'a>(name: &'a str, kind: CreateKind, attributes: Attributes<'a>) -> Create<'a> {
    Create {
        kind,
        name: name.as_bytes(),
        attributes,
    }
}

/// A file system that claims to have ACLs, and fails to store any.
#[derive(Default)]
struct FailingAcls(MemoryFs);

/// Passes methods on to the [`MemoryFs`].
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(async fn $name(&self, cx: &Context<'_>, $($argument: $type),*) -> fs::Result<$result> {
            self.0.$name(cx, $($argument),*).await
        })*
    };
}

impl FileSystem for FailingAcls {
    type Node = MemoryNode;

    fn root(&self) -> fs::FileId {
        self.0.root()
    }

    async fn limits(&self, _: &Context<'_>, _: &MemoryNode) -> fs::Result<fs::Limits> {
        let mut limits = fs::Limits::default();
        limits.has_acls = true;
        Ok(limits)
    }

    forward! {
        resolve(id: &fs::FileId) -> (MemoryNode, fs::Attributes);
        attributes(node: &MemoryNode) -> fs::Attributes;
        set_attributes(node: &MemoryNode, set: &fs::SetAttributes) -> ();
        lookup(dir: &MemoryNode, name: fs::Name<'_>) -> fs::Entry;
        parent(dir: &MemoryNode) -> fs::Entry;
        read_dir(dir: &MemoryNode, after: fs::Cookie, listing: &mut fs::Listing) -> ();
        read(file: &MemoryNode, offset: u64, len: usize) -> fs::Bytes;
        create(dir: &MemoryNode, name: fs::Name<'_>, new: fs::NewFile<'_>, set: &fs::SetAttributes)
            -> fs::Entry;
    }
}
