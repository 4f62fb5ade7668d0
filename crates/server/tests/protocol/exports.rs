//! Several exports from a file. What needs mounts or root is compared with nfsd in the lab.

mod left_out;
mod subtree;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use flitfs_nfs::v3::{self, Status};
use flitfs_nfs::{mount, v4};
use flitfs_rpc::client::{Config, ReplySize};
use flitfs_rpc::{AuthStatus, Credential, Refusal};
use flitfs_server::fs::SharedState;
use flitfs_server::{Builder, Exports, Provider, Server, StartError, Transport, User};
use flitfs_test_support::set_acl;
use tempfile::TempDir;

use crate::harness::*;
use crate::v4::harness::{Connection, Ops, Session, block_on, fh, list};

/// The directories `a`, `a/in`, `b` and `deep/c`, each with a `file`, all open to everybody.
struct ExportTree(TempDir);

impl ExportTree {
    fn new() -> Self {
        let tree = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        for dir in ["a", "a/in", "b", "deep/c"] {
            fs::create_dir_all(tree.path(dir)).unwrap();
            fs::write(tree.path(dir).join("file"), dir).unwrap();
            tree.chmod(dir, 0o777);
            tree.chmod(&format!("{dir}/file"), 0o666);
        }
        tree
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn chmod(&self, name: &str, bits: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(bits)).unwrap();
    }

    /// In `text`, `~/` stands for the top of the tree, and `US` for 127.0.0.1 with `insecure`.
    fn exports(&self, text: &str) -> Exports {
        let text = text.replace("~/", self.path("").to_str().unwrap());
        let text = text.replace("US(", "127.0.0.1(insecure,");
        fs::write(self.path("exports"), text).unwrap();
        Exports::read(self.path("exports")).unwrap()
    }

    fn try_serve(&self, builder: Builder, text: &str) -> Result<Server, StartError> {
        let state = SharedState::open(Some(&self.path("b/state"))).unwrap();
        builder
            .any_ports()
            .start_exports(&self.exports(text), state)
    }

    fn serve(&self, text: &str) -> (Server, Client) {
        let server = self
            .try_serve(Server::builder().transports([Transport::Tcp]), text)
            .unwrap();
        let client = Client::connect(&server).user(User::current().uid, &[]);
        (server, client)
    }

    fn mount(&self, client: &Client, name: &str) -> Result<v3::Handle, Status> {
        client.mount(self.path(name).to_str().unwrap())
    }

    fn file(&self, client: &Client, dir: &str) -> v3::Handle {
        client
            .lookup(self.mount(client, dir).unwrap(), "file")
            .unwrap()
    }

    /// Looks `name` up from the root of NFSv4.
    fn walk(&self, session: &Session, name: &str) -> Result<v4::Handle, v4::Status> {
        let path = self.path(name);
        let mut names = path.iter().skip(1).map(|it| it.to_str().unwrap());
        names.try_fold(session.root(), |dir, name| session.lookup(dir, name))
    }
}

fn names(session: &Session, dir: v4::Handle) -> Vec<String> {
    let mut names = Vec::new();
    let mut cookie = 0;
    loop {
        // There is room for one entry at a time.
        let page = session
            .on(dir, list(cookie, 72, v4::Bitmap::FILEID))
            .unwrap();
        for entry in &page.entries.0 {
            names.push(String::from_utf8(entry.name.to_vec()).unwrap());
            cookie = entry.cookie;
        }
        if page.eof {
            names.sort();
            return names;
        }
    }
}

#[test]
fn mount_takes_full_paths_at_or_below_the_clients_exports() {
    let tree = ExportTree::new();
    std::os::unix::fs::symlink("deep/c", tree.path("link")).unwrap();
    let (_server, client) = tree.serve("~/a US()\n~/b 192.0.2.0/24 ::2\n~/link US()");
    let mount = |name| tree.mount(&client, name);
    let top = mount("a").unwrap();
    assert_eq!(mount("./a//in/"), client.lookup(top, "in"));
    assert_eq!([mount("a/.."), client.lookup(top, "..")], [Ok(top); 2]);
    assert_eq!(mount("link").unwrap(), mount("deep/c").unwrap());
    assert_eq!(["b", "", "lost", "ab"].map(mount), [Err(Status::ACCES); 4]);
    assert_eq!(["a/lost", "a/../b"].map(mount), [Err(Status::NOENT); 2]);

    let listed = client.request(mount::Exports).0;
    assert_eq!(listed.len(), 3);
    assert_eq!(
        listed[1].path,
        tree.path("b").as_os_str().as_encoded_bytes()
    );
    assert_eq!(listed[1].groups.0, [&b"::2"[..], b"192.0.2.0/24"]);
}

#[test]
fn the_pseudo_file_system_shows_only_what_the_connection_can_use() {
    let tree = ExportTree::new();
    let (server, v3) = tree.serve("~/a US()\n~/b 192.0.2.1\n~/deep/c US(rw)");
    let session = Session::new(Connection::tcp(&server));
    let walk = |name| tree.walk(&session, name);
    let top = walk("").unwrap();
    let deep = walk("deep").unwrap();
    assert_eq!(names(&session, top), ["a", "deep"]);
    assert_eq!(["b", "exports"].map(walk), [Err(v4::Status::NOENT); 2]);
    assert_eq!(walk("deep/c/file"), Ok(fh(tree.file(&v3, "deep/c"))));
    let up = |dir| session.follow(dir, v4::LookupParent);
    assert_eq!([up(walk("deep/c").unwrap()), up(deep)], [Ok(deep), Ok(top)]);
    assert_eq!(up(session.root()), Err(v4::Status::NOENT));
    assert_eq!(
        session.on(deep, v4::Remove(b"c")).err(),
        Some(v4::Status::ROFS)
    );
    let fsid = |file| {
        session
            .on(file, v4::GetAttr(v4::Bitmap::FSID))
            .unwrap()
            .fsid
    };
    assert!(fsid(top) == fsid(deep) && fsid(top) != fsid(walk("a").unwrap()));

    server
        .reload(&tree.exports("~/a US()\n~/b 127.0.0.1(secure)"))
        .unwrap();
    // Run by root, this client takes a privileged port.
    let (shown, found): (&[_], _) = if session.connection.rpc.has_privileged_port() {
        (&["a", "b"], Ok(()))
    } else {
        (&["a"], Err(v4::Status::PERM))
    };
    assert_eq!(names(&session, top), shown);
    assert_eq!(walk("b").map(drop), found);
    assert_eq!(session.lookup(deep, "c"), Err(v4::Status::STALE));
    assert_eq!(tree.mount(&v3, "b"), Err(Status::ACCES));
}

#[test]
fn fsid_names_a_file_system_and_zero_makes_it_the_root() {
    let tree = ExportTree::new();
    let (server, v3) = tree.serve("~/a US(fsid=0)\n~/b US(fsid=7)");
    let session = Session::new(Connection::tcp(&server));
    assert_eq!(session.root(), fh(tree.mount(&v3, "a").unwrap()));
    assert_eq!(
        session.follow(session.root(), v4::LookupParent),
        Err(v4::Status::NOENT)
    );
    assert_eq!(
        ["a", "b"].map(|dir| v3.stat(tree.file(&v3, dir)).fsid),
        [0, 7]
    );
    server
        .reload(&tree.exports("~/a 192.0.2.1(fsid=0)\n~/b US()"))
        .unwrap();
    assert_eq!(
        session.run(Ops::new().op(v4::PutRootFh)).status(),
        Err(v4::Status::NOENT)
    );
}

#[test]
fn each_handle_gets_the_options_of_its_own_export() {
    let tree = ExportTree::new();
    let (_server, client) = tree.serve("~/a US(ro)\n~/a/in US(rw)\n~/b US(rw,all_squash)");
    let [outer, inner, other] = ["a", "a/in", "b"].map(|it| tree.mount(&client, it).unwrap());
    let by_outer = client
        .lookup(client.lookup(outer, "in").unwrap(), "file")
        .unwrap();
    let by_inner = tree.file(&client, "a/in");
    assert_eq!(client.write(by_outer, 0, b"no").err(), Some(Status::ROFS));
    client.write(by_inner, 0, b"done").unwrap();
    assert_eq!(client.read(by_outer, 0, 9).unwrap().0, b"done");
    assert_eq!(
        client.rename(at(inner, "file"), at(other, "moved")),
        Err(Status::XDEV)
    );
    let link = v3::Link {
        file: by_outer,
        entry: at(inner, "link"),
    };
    assert_eq!(client.call(link).err(), Some(Status::XDEV));
    assert_eq!(client.lookup(other, "state"), Err(Status::ACCES));

    let mut anonymous = client.user(0, &[]);
    anonymous.credential = Credential::None;
    assert_eq!(anonymous.read(by_outer, 0, 9), Err(Status::ACCES));
}

#[test]
fn a_reload_holds_from_the_next_call_of_an_open_connection() {
    let tree = ExportTree::new();
    let (server, client) = tree.serve("~/a US(rw)\n~/b US(rw)");
    let [a, b] = ["a", "b"].map(|dir| tree.file(&client, dir));
    let reload = |text| server.reload(&tree.exports(text));
    let write = |file| client.write(file, 0, b"x").map(|it| it.verifier);
    let verifier = write(a).unwrap();

    reload("~/a US(ro)\n~/b 192.0.2.1(rw)").unwrap();
    assert_eq!([a, b].map(write), [Err(Status::ROFS), Err(Status::STALE)]);
    reload("~/a US(ro)\n~/b/state US()").unwrap();
    assert_eq!(tree.mount(&client, "b/state"), Err(Status::ACCES));
    assert_eq!(write(a), Err(Status::ROFS));
    reload("~/a 192.0.2.1").unwrap();
    let refusal = client.encoded(&v3::GetAttr { object: a });
    assert_eq!(refusal, Err(Refusal::Auth(AuthStatus::TOO_WEAK)));
    assert_eq!(client.request(mount::Exports).0.len(), 1);
    reload("~/b US(rw)\n~/a US(rw)").unwrap();
    assert_eq!(write(a), Ok(verifier));
    assert!(write(b).is_ok());
}

#[test]
fn handles_outlive_a_restart_with_another_file() {
    let tree = ExportTree::new();
    let (server, client) = tree.serve("~/a/in US(ro)\n~/deep/c US(ro)");
    let file = tree.file(&client, "a/in");
    let pseudo = tree.walk(&Session::new(Connection::tcp(&server)), "deep");
    drop(server);
    let (server, client) = tree.serve("~/deep/c US()\n~/a US()\n~/a/in/ ::2 US(rw,fsid=3)");
    assert_eq!(client.read(file, 0, 9).unwrap().0, b"a/in");
    assert_eq!(
        tree.walk(&Session::new(Connection::tcp(&server)), "deep"),
        pseudo
    );
}

#[test]
fn a_secure_export_takes_nfsv4_over_rdma_only_if_that_is_trusted() {
    let tree = ExportTree::new();
    let transport = Transport::Rdma(Provider::Iwarp);
    for (trusts, expected) in [(false, Err(v4::Status::PERM)), (true, Ok(()))] {
        let builder = Server::builder().transports([transport]).trust_rdma(trusts);
        let server = tree
            .try_serve(builder, "~/a 127.0.0.1\n~/deep/c US()")
            .unwrap();
        let config = Config {
            transport,
            ..Config::default()
        };
        let session = Session::new(Connection::new(&server, config));
        assert_eq!(tree.walk(&session, "a").map(drop), expected);
    }
}

#[test]
fn an_nfsv3_handle_of_a_secure_export_is_refused_over_rdma() {
    let tree = ExportTree::new();
    let transport = Transport::Rdma(Provider::Iwarp);
    let builder = Server::builder().transports([Transport::Tcp, transport]);
    let server = tree.try_serve(builder, "~/a US()\n~/deep/c US()").unwrap();
    let object = tree.mount(&Client::connect(&server), "a").unwrap();
    let config = Config {
        transport,
        ..Config::default()
    };
    let rdma = Connection::new(&server, config);
    let get_attr = || {
        let call = v3::GetAttr { object };
        let size = ReplySize::new(512);
        let reply =
            block_on(
                rdma.rpc
                    .call(procedure::<v3::GetAttr>(), &rdma.credential, &call, size),
            );
        reply.map(|reply| Status::new(reply.decode().unwrap()))
    };
    assert_eq!(get_attr().unwrap(), None);
    let mixed = tree.exports("~/a 127.0.0.1\n~/deep/c US()");
    server.reload(&mixed).unwrap();
    assert_eq!(get_attr().unwrap(), Some(Status::PERM));
    server.reload(&tree.exports("~/a 127.0.0.1")).unwrap();
    assert!(matches!(get_attr(), Err(flitfs_rpc::Error::Refused(_))));
}

#[test]
fn an_acl_grants_as_well_as_denies() {
    let tree = ExportTree::new();
    let acl = format!("u::6,u:{ALICE}:6,g::0,g:{STAFF}:4,m::6,o::0");
    set_acl(tree.path("a/file"), "access", &acl);
    let (_server, client) = tree.serve("~/a US(rw)");
    let file = tree.file(&client, "a");
    let may = |uid, groups| {
        let user = client.user(uid, groups);
        let access = user.access(file);
        let done = [
            user.read(file, 0, 1).is_ok(),
            user.write(file, 0, b"a").is_ok(),
        ];
        assert_eq!(
            [v3::Access::READ, v3::Access::MODIFY].map(|it| access & it != 0),
            done
        );
        done
    };
    assert_eq!(may(ALICE, &[]), [true, true]);
    assert_eq!(may(BOB, &[STAFF]), [true, false]);
    assert_eq!(may(BOB, &[]), [false, false]);
}

#[test]
fn managed_groups_take_the_place_of_those_that_are_claimed() {
    for (manages, expected) in [(false, Ok(())), (true, Err(Status::ACCES))] {
        let (_server, root) = start(builder().manage_gids(manages));
        let file = root.create(root.root(), "file", 0o040).unwrap();
        root.set(
            file,
            v3::SetAttributes {
                gid: Some(STAFF),
                ..Default::default()
            },
        )
        .unwrap();
        assert_eq!(
            root.user(BOB, &[STAFF]).read(file, 0, 1).map(drop),
            expected
        );
    }
}

#[test]
fn a_builders_export_settings_and_an_exports_file_exclude_each_other() {
    let tree = ExportTree::new();
    let mixed = tree.try_serve(Server::builder().secure(true), "~/a *");
    assert!(matches!(mixed, Err(StartError::TwoPolicies)));
    let reloaded = start(builder()).0.reload(&tree.exports("~/a *"));
    assert!(matches!(reloaded, Err(StartError::TwoPolicies)));
}

#[test]
#[ignore = "needs root, to become a second user"]
fn on_loopback_a_star_lets_in_no_other_local_user() {
    let tree = ExportTree::new();
    let (server, own) = tree.serve("~/a *(insecure)\n~/deep/c US()");
    let other_user = crate::admission::as_other_user(|| Client::connect(&server));
    assert!(tree.mount(&own, "a").is_ok() && tree.mount(&other_user, "deep/c").is_ok());
    assert_eq!(tree.mount(&other_user, "a"), Err(Status::ACCES));
}
