//! A table of every call that takes a handle or a name, each as a function of its target.

use std::convert::identity;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytes::Bytes;
use flitfs_nfs::nfsacl::{self, Acls, Entry};
use flitfs_nfs::nlm::NonMonitoredLock;
use flitfs_nfs::v3::{self, Handle, Special};
use flitfs_nfs::v4::{self, Bitmap, Claim, Opcode, Open, Stateid, Status};

use self::Effect::*;
use super::client::{Client, Outcome};
use super::sandbox::{Sandbox, targets};
use super::{Route, VERSIONS, Version, nlm, transports};
use crate::harness::{at, mode, size, write_call};
use crate::v4::harness::{Connection, Ops, Session, fh, list, read, write};

#[derive(Clone, Copy)]
pub(super) struct Call {
    /// The procedure or operation, and after a space which variant of it.
    pub(super) label: &'static str,
    pub(super) effect: Effect,
    pub(super) takes_name: bool,
    pub(super) run: Run,
}

type Run = fn(&Client, Target) -> Outcome;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    /// Needs nothing but the handle.
    Describes,
    Reads,
    Changes,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Target<'a> {
    pub(super) handle: Handle,
    /// For calls that look a name up in the directory `handle`.
    pub(super) name: &'a str,
    /// A populated directory and its file, for the other end of a rename, link or copy.
    pub(super) own_dir: Handle,
    pub(super) own_file: Handle,
}

#[rustfmt::skip]
pub(super) const V3: &[Call] = &[
    on_file("GETATTR", Describes, |c, t| c.v3(v3::GetAttr { object: t.handle })),
    on_file("ACCESS", Describes, |c, t| c.v3(v3::Access { object: t.handle, access: !0 })),
    on_file("FSSTAT", Describes, |c, t| c.v3(v3::FsStat { object: t.handle })),
    on_file("FSINFO", Describes, |c, t| c.v3(v3::FsInfo { object: t.handle })),
    on_file("PATHCONF", Describes, |c, t| c.v3(v3::PathConf { object: t.handle })),
    on_file("GETACL", Describes, |c, t| c.v3(nfsacl::GetAcl { object: t.handle, mask: 0xf })),
    on_file("SETACL", Changes, |c, t| c.v3(nfsacl::SetAcl { object: t.handle, acls: open_to_all() })),
    on_file("READLINK", Describes, |c, t| c.v3(v3::ReadLink { symlink: t.handle })),
    on_file("READ", Reads, |c, t| c.v3(v3::Read { file: t.handle, offset: 0, count: 99 })),
    on_file("READDIR", Reads, |c, t| {
        c.v3(v3::ReadDir { dir: t.handle, cookie: 0, verifier: [0; 8], count: 4000 })
    }),
    on_file("READDIRPLUS", Reads, |c, Target { handle: dir, .. }| {
        c.v3(v3::ReadDirPlus { dir, cookie: 0, verifier: [0; 8], dir_count: 0, max_count: 4000 })
    }),
    on_file("SETATTR mode", Changes, |c, t| set3(c, t, mode(0o777))),
    on_file("SETATTR size", Changes, |c, t| set3(c, t, size(4))),
    on_file("SETATTR time", Changes, |c, t| {
        set3(c, t, v3::SetAttributes { mtime: v3::SetTime::Server, ..Default::default() })
    }),
    on_file("WRITE", Changes, |c, t| c.v3(write_call(t.handle, 0, b"new"))),
    on_file("COMMIT", Changes, |c, t| c.v3(v3::Commit { file: t.handle, offset: 0, count: 0 })),
    on_file("LINK from", Changes, |c, t| c.v3(v3::Link { file: t.handle, entry: at(t.own_dir, "linked") })),
    on_name("LOOKUP", Reads, |c, t| c.v3(v3::Lookup { entry: t.entry() })),
    on_name("CREATE unchecked", Changes, |c, t| create3(c, t, v3::CreateHow::Unchecked(size(0)))),
    on_name("CREATE guarded", Changes, |c, t| create3(c, t, v3::CreateHow::Guarded(mode(0o666)))),
    on_name("CREATE exclusive", Changes, |c, t| create3(c, t, v3::CreateHow::Exclusive([1; 8]))),
    on_name("MKDIR", Changes, |c, t| c.v3(v3::MkDir { entry: t.entry(), attributes: mode(0o2777) })),
    on_name("SYMLINK", Changes, |c, t| {
        c.v3(v3::Symlink { entry: t.entry(), attributes: mode(0o777), target: Bytes::from(ESCAPE).into() })
    }),
    on_name("MKNOD", Changes, |c, t| c.v3(v3::MkNod { entry: t.entry(), what: Special::Fifo(mode(0o666)) })),
    on_name("LINK to", Changes, |c, t| c.v3(v3::Link { file: t.own_file, entry: t.entry() })),
    on_name("RENAME from", Changes, |c, t| c.v3(v3::Rename { from: t.entry(), to: at(t.own_dir, "taken") })),
    on_name("RENAME to", Changes, |c, t| c.v3(v3::Rename { from: at(t.own_dir, "spare"), to: t.entry() })),
    on_name("REMOVE", Changes, |c, t| c.v3(v3::Remove { entry: t.entry() })),
    on_name("RMDIR", Changes, |c, t| c.v3(v3::RmDir { entry: t.entry() })),
    on_file("NLM_TEST", Reads, |c, t| nlm::test(c, t.handle)),
    on_file("NLM_LOCK shared", Reads, |c, t| nlm::lock(c, t.handle, false, identity)),
    on_file("NLM_LOCK exclusive", Changes, |c, t| nlm::lock(c, t.handle, true, identity)),
    on_file("NLM_NM_LOCK", Changes, |c, t| nlm::lock(c, t.handle, true, NonMonitoredLock)),
    on_file("NLM_SHARE to read", Reads, |c, t| nlm::share(c, t.handle, Open::READ)),
    on_file("NLM_SHARE to write", Changes, |c, t| nlm::share(c, t.handle, Open::WRITE)),
];

#[rustfmt::skip]
pub(super) const V4: &[Call] = &[
    on_file("GETATTR", Describes, |c, t| c.v4(t.handle, v4::GetAttr(ATTRIBUTES))),
    on_file("ACCESS", Describes, |c, t| c.v4(t.handle, v4::Access(0x3f))),
    on_file("VERIFY", Describes, |c, t| {
        c.v4(t.handle, v4::Verify(v4::Attributes { size: Some(8), ..Default::default() }))
    }),
    on_file("NVERIFY", Describes, |c, t| c.v4(t.handle, v4::NVerify(truncation()))),
    on_file("SECINFO_NO_NAME", Describes, |c, t| c.v4(t.handle, v4::SecInfoNoName::Parent)),
    on_file("READLINK", Describes, |c, t| c.v4(t.handle, v4::ReadLink)),
    on_file("LOOKUPP", Reads, |c, t| c.compound(Ops::on(fh(t.handle)).op(v4::LookupParent).op(v4::GetAttr(ATTRIBUTES)))),
    on_file("READDIR", Reads, |c, t| c.v4(t.handle, list(0, 4000, ATTRIBUTES))),
    on_file("READ", Reads, |c, t| c.v4(t.handle, read(0, 99))),
    on_file("READ bypass", Reads, |c, t| c.v4(t.handle, v4::Read { stateid: Stateid::READ_BYPASS, ..read(0, 99) })),
    on_file("READ_PLUS", Reads, |c, t| c.v4(t.handle, v4::ReadPlus(read(0, 99)))),
    on_file("SEEK", Reads, |c, t| c.v4(t.handle, v4::Seek { stateid: ANYONE, offset: 0, what: v4::Content::Hole })),
    on_file("GETXATTR", Reads, |c, t| c.v4(t.handle, v4::GetXattr(b"x"))),
    on_file("LISTXATTRS", Reads, |c, t| c.v4(t.handle, v4::ListXattrs { cookie: 0, maxcount: 999 })),
    on_file("LOCKT", Reads, |c, t| {
        c.v4(t.handle, v4::LockTest { kind: v4::LockKind::Read, range: RANGE, owner: owner(c, b"owner") })
    }),
    on_file("OPEN to read", Reads, |c, t| open(c, t, Open::READ, None, Claim::Fh)),
    on_file("OPEN to write", Changes, |c, t| open(c, t, Open::WRITE, None, Claim::Fh)),
    on_file("SETATTR mode", Changes, |c, t| set4(c, t, v4::Attributes { mode: Some(0o777), ..Default::default() })),
    on_file("SETATTR size", Changes, |c, t| set4(c, t, v4::Attributes { size: Some(4), ..Default::default() })),
    on_file("SETATTR time", Changes, |c, t| {
        set4(c, t, v4::Attributes { time_modify_set: Some(v4::SetTime::Server), ..Default::default() })
    }),
    on_file("WRITE", Changes, |c, t| c.v4(t.handle, write(0, b"new"))),
    on_file("COMMIT", Changes, |c, t| c.v4(t.handle, v4::Commit { offset: 0, count: 0 })),
    on_file("ALLOCATE", Changes, |c, t| c.v4(t.handle, v4::Allocate(EXTENT))),
    on_file("DEALLOCATE", Changes, |c, t| c.v4(t.handle, v4::Deallocate(EXTENT))),
    on_file("COPY from", Changes, |c, t| c.v4_between(t.handle, t.own_file, copy())),
    on_file("COPY to", Changes, |c, t| c.v4_between(t.own_file, t.handle, copy())),
    on_file("CLONE from", Changes, |c, t| c.v4_between(t.handle, t.own_file, v4::CloneRange(WHOLE))),
    on_file("CLONE to", Changes, |c, t| c.v4_between(t.own_file, t.handle, v4::CloneRange(WHOLE))),
    on_file("SETXATTR", Changes, |c, t| {
        c.v4(t.handle, v4::SetXattr { how: v4::SetXattrHow::Either, name: b"x", value: b"new" })
    }),
    on_file("REMOVEXATTR", Changes, |c, t| c.v4(t.handle, v4::RemoveXattr(b"x"))),
    on_file("LINK from", Changes, |c, t| c.v4_between(t.handle, t.own_dir, v4::Link(b"linked"))),
    on_name("LOOKUP", Reads, |c, t| c.compound(Ops::on(fh(t.handle)).op(v4::Lookup(t.name())).op(v4::GetAttr(ATTRIBUTES)))),
    on_name("SECINFO", Reads, |c, t| c.v4(t.handle, v4::SecInfo(t.name()))),
    on_name("OPEN by name", Reads, |c, t| open(c, t, Open::READ, None, Claim::Null(t.name()))),
    on_name("OPEN by name, to write", Changes, |c, t| open(c, t, Open::WRITE, None, Claim::Null(t.name()))),
    on_name("OPEN unchecked", Changes, |c, t| create4(c, t, Open::BOTH, v4::CreateHow::Unchecked(truncation()))),
    on_name("OPEN unchecked, to read", Changes, |c, t| create4(c, t, Open::READ, v4::CreateHow::Unchecked(truncation()))),
    on_name("OPEN guarded", Changes, |c, t| create4(c, t, Open::READ, v4::CreateHow::Guarded(Default::default()))),
    on_name("OPEN exclusive", Changes, |c, t| create4(c, t, Open::READ, v4::CreateHow::Exclusive([1; 8]))),
    on_name("OPEN exclusive, with attributes", Changes, |c, t| create4(c, t, Open::READ, v4::CreateHow::Exclusive41([1; 8], Default::default()))),
    on_name("CREATE directory", Changes, |c, t| make(c, t, v4::CreateKind::Directory)),
    on_name("CREATE symlink", Changes, |c, t| make(c, t, v4::CreateKind::Symlink(Bytes::from(ESCAPE).into()))),
    on_name("CREATE FIFO", Changes, |c, t| make(c, t, v4::CreateKind::Fifo)),
    on_name("LINK to", Changes, |c, t| c.v4_between(t.own_file, t.handle, v4::Link(t.name()))),
    on_name("RENAME from", Changes, |c, t| c.v4_between(t.handle, t.own_dir, v4::Rename { from: t.name(), to: b"taken" })),
    on_name("RENAME to", Changes, |c, t| c.v4_between(t.own_dir, t.handle, v4::Rename { from: b"spare", to: t.name() })),
    on_name("REMOVE", Changes, |c, t| c.v4(t.handle, v4::Remove(t.name()))),
];

/// The calls of [`V4`] that NFSv4.0 has.
pub(super) static V40: LazyLock<Vec<Call>> = LazyLock::new(|| {
    let later_forms = [
        "OPEN to read",
        "OPEN to write",
        "OPEN exclusive, with attributes",
    ];
    let is_in_4_0 = |call: &&Call| {
        let mut opcodes = (0..=Opcode::RELEASE_LOCKOWNER.0).map(Opcode);
        opcodes.any(|opcode| opcode.name() == Some(call.operation()))
            && !later_forms.contains(&call.label)
    };
    V4.iter().filter(is_in_4_0).copied().collect()
});

impl Call {
    fn operation(&self) -> &'static str {
        self.label.split(' ').next().unwrap()
    }
}

impl<'a> Target<'a> {
    fn name(self) -> &'a [u8] {
        self.name.as_bytes()
    }

    fn entry(self) -> v3::DirOpArgs<'a> {
        at(self.handle, self.name)
    }
}

const fn on_file(label: &'static str, effect: Effect, run: Run) -> Call {
    Call {
        label,
        effect,
        takes_name: false,
        run,
    }
}

const fn on_name(label: &'static str, effect: Effect, run: Run) -> Call {
    Call {
        takes_name: true,
        ..on_file(label, effect, run)
    }
}

fn set3(client: &Client, target: Target, attributes: v3::SetAttributes) -> Outcome {
    client.v3(v3::SetAttr {
        object: target.handle,
        attributes,
        guard: None,
    })
}

fn create3(client: &Client, target: Target, how: v3::CreateHow) -> Outcome {
    let entry = target.entry();
    client.v3(v3::Create { entry, how })
}

fn set4(client: &Client, target: Target, attributes: v4::Attributes) -> Outcome {
    let stateid = ANYONE;
    client.v4(
        target.handle,
        v4::SetAttr {
            stateid,
            attributes,
        },
    )
}

/// Opens, looks at what was opened, and closes it.
fn open(
    client: &Client,
    target: Target,
    access: u32,
    create: Option<v4::CreateHow>,
    claim: Claim,
) -> Outcome {
    static OWNERS: AtomicU32 = AtomicU32::new(0);
    let name = OWNERS.fetch_add(1, Relaxed).to_be_bytes();
    let is_minor0 = client.route.version == Version::V40;
    let ops = Ops::on(fh(target.handle)).op(Open {
        seqid: 0,
        access: access | if is_minor0 { 0 } else { Open::WANT_NO_DELEG },
        deny: 0,
        owner: owner(client, &name),
        create,
        claim,
    });
    let mut results = client.results(ops.op(v4::GetFh).op(v4::GetAttr(ATTRIBUTES)))?;
    let mut stateid = results.skip::<v4::PutFh>().next::<Open>()?.stateid;
    let file = results.next::<v4::GetFh>()?;
    let session = &client.session;
    if is_minor0 {
        stateid = session
            .on(file, v4::OpenConfirm { stateid, seqid: 1 })
            .unwrap();
    }
    session.on(file, v4::Close { seqid: 2, stateid }).unwrap();
    Ok(())
}

fn owner<'a>(client: &Client, name: &'a [u8]) -> v4::StateOwner<'a> {
    v4::StateOwner {
        client: client.id,
        owner: name,
    }
}

fn create4(client: &Client, target: Target, access: u32, how: v4::CreateHow) -> Outcome {
    let claim = Claim::Null(target.name());
    open(client, target, access, Some(how), claim)
}

fn make(client: &Client, target: Target, kind: v4::CreateKind) -> Outcome {
    let create = v4::Create {
        kind,
        name: target.name(),
        attributes: Default::default(),
    };
    client.v4(target.handle, create)
}

fn open_to_all() -> Acls {
    let tags = [Entry::USER_OBJ, Entry::GROUP_OBJ, Entry::MASK, Entry::OTHER];
    let id = 0;
    let permissions = 7;
    let entries = tags
        .map(|tag| Entry {
            tag,
            id,
            permissions,
        })
        .into();
    Acls {
        mask: Acls::ACCESS,
        access: nfsacl::Acl { count: 4, entries },
        default: nfsacl::Acl::default(),
    }
}

fn truncation() -> v4::Attributes<'static> {
    v4::Attributes {
        size: Some(0),
        ..Default::default()
    }
}

fn copy() -> v4::CopyRange<'static> {
    v4::CopyRange {
        transfer: WHOLE,
        requirements: v4::CopyRequirements {
            consecutive: true,
            synchronous: true,
        },
        source_servers: Vec::new(),
    }
}

/// Where new symlinks lead, from a directory at the top of the export.
pub(super) const ESCAPE: &str = "../../outside/file";

const ATTRIBUTES: Bitmap = Bitmap::of(&[Bitmap::FILEHANDLE, Bitmap::TIME_MODIFY]);
const ANYONE: Stateid = Stateid::ANONYMOUS;
const RANGE: v4::LockRange = v4::LockRange {
    offset: 0,
    length: 1,
};
const EXTENT: v4::Extent = v4::Extent {
    stateid: ANYONE,
    offset: 0,
    length: 99,
};
const WHOLE: v4::Transfer = v4::Transfer {
    source_stateid: ANYONE,
    destination_stateid: ANYONE,
    source_offset: 0,
    destination_offset: 0,
    count: 0,
};

/// If a call always failed, its refusals in the other tests would prove nothing.
#[test]
fn each_call_succeeds_where_it_is_allowed() {
    for version in VERSIONS {
        let sandbox = Sandbox::new();
        let transport = transports()[0];
        let (_server, client) = sandbox.start(Route { transport, version });
        for (number, call) in client.calls().iter().enumerate() {
            let dir = number.to_string();
            let own = format!("own/{number}");
            sandbox.populate(&format!("export/{dir}"));
            sandbox.populate(&format!("export/{own}"));
            let own_dir = client.find(&own);
            let own_file = client.find(&format!("{own}/file"));
            let is_optional = call.operation() == "CLONE" || call.label.contains("XATTR");
            let works = |target| {
                let target = Target {
                    own_dir,
                    own_file,
                    ..target
                };
                let outcome = (call.run)(&client, target);
                outcome.is_ok() || is_optional && outcome == Err(Status::NOTSUPP)
            };
            let mut targets = targets(&client, &dir).into_iter();
            assert!(targets.any(works), "{version:?} {}", call.label);
        }
    }
}

#[test]
fn the_table_of_calls_has_every_procedure_and_operation() {
    let mut procedures: Vec<_> = V3.iter().map(Call::operation).collect();
    procedures.sort_unstable();
    procedures.dedup();
    // NLM's other procedures look at no file, and only release what their caller holds.
    assert_eq!(procedures.len(), 23 + 4);

    let without_effect_on_files = "PUTFH PUTROOTFH PUTPUBFH GETFH SAVEFH RESTOREFH SEQUENCE \
        EXCHANGE_ID CREATE_SESSION BIND_CONN_TO_SESSION BACKCHANNEL_CTL DESTROY_SESSION \
        DESTROY_CLIENTID RECLAIM_COMPLETE SET_SSV TEST_STATEID FREE_STATEID SETCLIENTID \
        SETCLIENTID_CONFIRM RENEW RELEASE_LOCKOWNER";
    let only_after_an_open = "CLOSE OPEN_CONFIRM OPEN_DOWNGRADE DELEGRETURN LOCK LOCKU";
    let exempt = [without_effect_on_files, only_after_an_open].join(" ");
    let mut known = Vec::from_iter(exempt.split(' '));
    for call in V4 {
        known.push(call.operation());
    }
    let (server, _, session) = crate::v4::harness::start();
    let minor0 = Session::minor0(Connection::tcp(&server));
    for opcode in (0..200).map(Opcode) {
        if opcode.name().is_some_and(|name| !known.contains(&name)) {
            for session in [&session, &minor0] {
                if opcode.is_defined_in(session.connection.minor_version) {
                    let status = session
                        .run(Ops::on(session.root()).raw(opcode, &()))
                        .status();
                    assert_eq!(status, Err(Status::NOTSUPP), "add {opcode:?} to `V4`");
                }
            }
        }
    }
}
