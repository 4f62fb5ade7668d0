//! Exports that a program describes, and replaces while the server runs.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use flitfs_nfs::v3::{self, Status};
use flitfs_nfs::{mount, v4};
use flitfs_rpc::{AuthStatus, Credential, Refusal};
use flitfs_server::fs::{self, Attributes, Context, FileSystem, LocalFs, MemoryFs, StateDir};
use flitfs_server::{
    Builder, Clients, Export, IpNet, Options, Server, Squash, StartError, Transport, User,
};
use flitfs_test_support::wait_until;

use crate::harness::{ALICE, BOB, Client, at};
use crate::v4::harness::{Connection, Session, fh, read};

fn builder() -> Builder {
    Server::builder().any_ports().transports([Transport::Tcp])
}

fn serve(exports: impl IntoIterator<Item = Export>) -> (Server, Client) {
    let server = builder().start_with(exports).unwrap();
    let client = Client::connect(&server);
    (server, client)
}

fn memory(path: &str) -> Export {
    Export::new(path, Arc::new(MemoryFs::new())).acts_as_caller(true)
}

fn writable() -> Options {
    Options::new().writable(true).squash(Squash::None)
}

fn open_to_us(export: Export) -> Export {
    export.client(Clients::OwnUsers, writable())
}

fn walk(session: &Session, path: &str) -> Result<v4::Handle, v4::Status> {
    let mut names = path.split('/').skip(1);
    names.try_fold(session.root(), |dir, name| session.lookup(dir, name))
}

fn local(dir: &Path, state: &Path) -> Arc<LocalFs> {
    let state = StateDir::open(dir, Some(state), true).unwrap();
    Arc::new(LocalFs::open(dir, state).unwrap())
}

/// A back end that is one empty directory, with the given ctime. All have the same id and fsid.
struct Empty(i64);

impl FileSystem for Empty {
    type Node = ();

    fn root(&self) -> fs::FileId {
        1.into()
    }

    async fn resolve(&self, cx: &Context<'_>, _: &fs::FileId) -> fs::Result<((), Attributes)> {
        Ok(((), self.attributes(cx, &()).await?))
    }

    async fn attributes(&self, _: &Context<'_>, (): &()) -> fs::Result<Attributes> {
        let mut attributes = Attributes::new(fs::FileType::Directory, 1, 0o555);
        attributes.ctime.seconds = self.0;
        Ok(attributes)
    }

    async fn lookup(&self, _: &Context<'_>, (): &(), _: fs::Name<'_>) -> fs::Result<fs::Entry> {
        Err(fs::Error::NotFound)
    }

    async fn parent(&self, cx: &Context<'_>, (): &()) -> fs::Result<fs::Entry> {
        let id = self.root();
        let attributes = self.attributes(cx, &()).await?;
        Ok(fs::Entry { id, attributes })
    }

    async fn read_dir(
        &self,
        _: &Context<'_>,
        (): &(),
        _: fs::Cookie,
        _: &mut fs::Listing,
    ) -> fs::Result<()> {
        Ok(())
    }

    async fn read(&self, _: &Context<'_>, (): &(), _: u64, _: usize) -> fs::Result<Bytes> {
        Err(fs::Error::IsDirectory)
    }
}

fn empty(path: &str, ctime: i64) -> Export {
    Export::new(path, Arc::new(Empty(ctime)))
}

#[test]
fn back_ends_with_equal_ids_have_their_own_handles_fsids_and_change_attributes() {
    // The server has to remember the change attribute of a file whose ctime is not in the past.
    let (server, client) = serve([empty("/a", 1 << 32), empty("/b", 1 << 33)]);
    let session = Session::new(Connection::tcp(&server));
    let tops = ["/a", "/b"].map(|path| client.mount(path).unwrap());
    assert_ne!(tops[0], tops[1]);
    assert_ne!(client.stat(tops[0]).fsid, client.stat(tops[1]).fsid);
    let changes = || tops.map(|top| session.change(fh(top)));
    assert_eq!(changes(), changes());
}

#[test]
fn back_ends_of_several_kinds_are_served_apart_under_their_paths() {
    let [dir, state] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    std::fs::write(dir.path().join("file"), "disk").unwrap();
    let disk = Export::new("/disk/", local(dir.path(), state.path()));
    let (server, client) = serve([memory("/m/a"), memory("/m/b"), disk].map(open_to_us));
    let session = Session::new(Connection::tcp(&server));
    let paths = ["/m/a", "/m/b", "/disk"];
    let [a, b, disk] = paths.map(|path| client.mount(path).unwrap());
    assert_eq!(
        paths.map(|it| walk(&session, it)),
        [a, b, disk].map(|it| Ok(fh(it)))
    );
    assert_eq!(client.mount("/m"), Err(Status::ACCES));

    let [in_a, in_b] = [a, b].map(|top| client.create(top, "file", 0o644).unwrap());
    let unchanged = session.change(fh(in_b));
    client.write(in_a, 0, b"a").unwrap();
    let files = [in_a, in_b, client.lookup(disk, "file").unwrap()];
    let texts = files.map(|file| client.read(file, 0, 9).unwrap().0);
    assert_eq!(texts, [&b"a"[..], b"", b"disk"]);
    assert_eq!(session.change(fh(in_b)), unchanged);
    assert_eq!(client.rename(at(a, "file"), at(b, "x")), Err(Status::XDEV));

    let [of_a, of_b, of_disk] = files.map(|file| client.stat(file));
    assert_eq!((of_a.fileid, of_a.fsid), (of_b.fileid, client.stat(a).fsid));
    assert!(of_a.fsid != of_b.fsid && of_b.fsid != of_disk.fsid);
}

#[test]
fn by_default_an_export_is_read_only_and_needs_credentials() {
    let (_server, mut client) = serve([memory("/a")]);
    let top = client.mount("/a").unwrap();
    assert_eq!(client.create(top, "file", 0o644), Err(Status::ROFS));
    client.credential = Credential::None;
    assert_eq!(client.call(v3::GetAttr { object: top }), Err(Status::ACCES));
}

#[test]
fn a_host_gets_the_options_of_the_first_client_that_names_it() {
    let [elsewhere, loopback] =
        ["192.0.2.0/24", "127.0.0.0/8"].map(|it| it.parse::<IpNet>().unwrap());
    let (_server, client) = serve([
        memory("/rw")
            .client(elsewhere, Options::new())
            .client(loopback, writable()),
        memory("/ro")
            .client(loopback, Options::new())
            .client(Clients::Anyone, writable()),
        memory("/other").client(elsewhere, writable()),
    ]);
    let create = |path| client.create(client.mount(path)?, "file", 0o644).map(drop);
    let outcomes = ["/rw", "/ro", "/other"].map(create);
    assert_eq!(outcomes, [Ok(()), Err(Status::ROFS), Err(Status::ACCES)]);
}

#[test]
fn root_and_anonymous_callers_become_the_users_that_the_options_name() {
    let fs = Arc::new(MemoryFs::new());
    let export = |options| {
        let export = Export::new("/", fs.clone()).acts_as_caller(true);
        [export.client(Clients::OwnUsers, options)]
    };
    let (server, root) = serve(export(writable()));
    let dir = root.mkdir(root.root(), "dir", 0o777).unwrap();
    let user = |uid| User { uid, gid: uid };
    let options = Options::new().writable(true).needs_credentials(false);
    let options = options.squash_to(user(ALICE)).anonymous(user(BOB));
    server.set_exports(export(options)).unwrap();

    let mut nameless = root.user(0, &[]);
    nameless.credential = Credential::None;
    let owner = |client: &Client, name| root.stat(client.create(dir, name, 0o644).unwrap()).uid;
    assert_eq!([owner(&root, "a"), owner(&nameless, "b")], [ALICE, BOB]);
}

#[test]
fn an_export_that_stays_keeps_its_handles_verifier_and_opens() {
    let [stays, goes] = ["/stays", "/goes"].map(memory).map(open_to_us);
    let (server, client) = serve([stays.clone(), goes]);
    let create = |path| client.create(client.mount(path).unwrap(), "file", 0o644);
    let [kept, lost] = ["/stays", "/goes"].map(|path| create(path).unwrap());
    let verifier = client.write(kept, 0, b"kept").unwrap().verifier;
    let session = Session::new(Connection::tcp(&server));
    let open = |owner, deny| v4::Open {
        seqid: 0,
        access: v4::Open::READ,
        deny,
        owner: v4::StateOwner { client: 0, owner },
        create: None,
        claim: v4::Claim::Fh,
    };
    let stateid = session
        .on(fh(kept), open(b"first", v4::Open::READ))
        .unwrap()
        .stateid;

    server.set_exports([memory("/new"), stays]).unwrap();
    assert_eq!(client.commit(kept), Ok(verifier));
    session
        .on(
            fh(kept),
            v4::Read {
                stateid,
                ..read(0, 9)
            },
        )
        .unwrap();
    let second = session.on(fh(kept), open(b"second", 0));
    assert_eq!(second.err(), Some(v4::Status::SHARE_DENIED));
    assert_eq!(client.read(lost, 0, 9), Err(Status::STALE));
    assert_eq!(walk(&session, "/goes"), Err(v4::Status::NOENT));
    client.mount("/new").unwrap();
}

#[test]
fn another_file_system_at_the_same_path_does_not_take_the_old_handles() {
    let (server, client) = serve([memory("/a")]);
    let object = client.mount("/a").unwrap();
    server.set_exports([memory("/a")]).unwrap();
    assert_eq!(client.call(v3::GetAttr { object }), Err(Status::STALE));
}

#[test]
fn an_export_with_a_key_keeps_its_handles_and_fsid_on_another_server() {
    let export = memory("/a").key([7; 16]);
    let top_of = |exports: Vec<Export>| {
        let (_server, client) = serve(exports);
        let top = client.mount("/a").unwrap();
        (top, client.stat(top).fsid)
    };
    assert_eq!(
        top_of(vec![export.clone()]),
        top_of(vec![memory("/0"), export])
    );
}

#[test]
fn a_back_end_is_closed_once_it_is_withdrawn_or_the_server_is_dropped() {
    let [withdrawn, last] = [(); 2].map(|()| Arc::new(MemoryFs::new()));
    let stays = Export::new("/last", last.clone());
    let is_there = Arc::downgrade(&withdrawn);
    let (server, client) = serve([Export::new("/withdrawn", withdrawn), stays.clone()]);
    client.mount("/withdrawn").unwrap();
    server.set_exports([stays]).unwrap();
    wait_until(|| is_there.upgrade().is_none());
    drop(server);
    assert!(Arc::into_inner(last).is_some());
}

#[test]
fn a_bad_set_of_exports_is_refused_with_its_cause_and_changes_nothing() {
    let (server, client) = serve([memory("/good")]);
    let uid = u32::MAX;
    let gid = 0;
    let no_user = Options::new().squash_to(User { uid, gid });
    let all_squash = writable()
        .squash(Squash::All)
        .squash_to(User { uid: ALICE, gid });
    for (exports, expected) in [
        (vec![memory("a")], "not absolute"),
        (vec![memory("/a/../b")], "has \"..\""),
        (vec![memory("/a\0")], "NUL"),
        (vec![memory("/a"), memory("//a/.")], "the same path"),
        (vec![memory("/a/b"), memory("/")], "inside the export \"/\""),
        (
            ["/a", "/b"].map(|it| empty(it, 0).key([1; 16])).into(),
            "give it a new key",
        ),
        (
            vec![memory("/a").client(Clients::Anyone, no_user)],
            "is not a user",
        ),
        (
            vec![
                memory("/a")
                    .acts_as_caller(false)
                    .client(Clients::Anyone, all_squash),
            ],
            "cannot create files",
        ),
    ] {
        let Err(StartError::Export { source, .. }) = server.set_exports(exports) else {
            panic!("no {expected:?}");
        };
        assert!(source.to_string().contains(expected), "{source}");
        client.mount("/good").unwrap();
    }
}

#[test]
fn exports_with_real_paths_can_be_nested() {
    let [dir, outer_state, inner_state] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let outer = dir.path().canonicalize().unwrap();
    let inner = outer.join("in");
    std::fs::create_dir(&inner).unwrap();
    let export = |path, state| Export::new(path, local(path, state)).real_path(true);
    let exports = [
        export(&outer, outer_state.path()),
        export(&inner, inner_state.path()),
    ];
    let (_server, client) = serve(exports.map(open_to_us));
    let [outer, inner] = [&outer, &inner].map(|it| client.mount(it.to_str().unwrap()).unwrap());
    let through_outer = client.lookup(outer, "in").unwrap();
    assert_ne!(through_outer, inner);
    assert_eq!(client.stat(through_outer).fileid, client.stat(inner).fileid);
}

#[test]
fn the_list_of_exports_is_public_only_if_asked_for() {
    let list = |builder: Builder| {
        let export = memory("/a").client(IpAddr::from([192, 0, 2, 1]), Options::new());
        let server = builder.start_with([export]).unwrap();
        Client::connect(&server).encoded(&mount::Exports).map(drop)
    };
    assert_eq!(list(builder()), Err(Refusal::Auth(AuthStatus::TOO_WEAK)));
    assert_eq!(list(builder().list_exports_to_all(true)), Ok(()));
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let error = |builder: Builder| builder.start_with([memory("/a")]).err().unwrap();
    assert!(matches!(
        error(builder().writable(true)),
        StartError::TwoPolicies
    ));
    assert!(matches!(
        error(builder().transports([Transport::Udp])),
        StartError::Udp
    ));
    assert!(
        error(builder().memory(1 << 20))
            .to_string()
            .contains("at least 16 MiB")
    );
}
