//! How the directories above a file affect access to it: in MOUNT, and under `subtree_check`.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::symlink;

use super::*;

#[test]
fn mount_follows_symlinks_only_inside_the_export() {
    let tree = ExportTree::new();
    let link = |name: &str, target: PathBuf| symlink(target, tree.path("a").join(name)).unwrap();
    fs::create_dir(tree.path("a/v1")).unwrap();
    link("relative", "v1".into());
    link("absolute", tree.path("a/v1"));
    link("around", "../a/in/../relative".into());
    link("nested", "in".into());
    link("out", tree.path("deep/c"));
    link("up", "..".into());
    link("nowhere", tree.path("lost"));
    link("loop", "loop".into());
    let (_server, client) = tree.serve("~/a US(rw)\n~/a/in US(ro)\n~/deep/c US()");
    let mount = |name| tree.mount(&client, &format!("a/{name}"));
    let v1 = mount("v1").unwrap();
    assert_eq!(["relative", "absolute", "around"].map(mount), [Ok(v1); 3]);
    assert_eq!(mount("nested").unwrap(), mount("in").unwrap());
    assert_eq!(["out", "up", "nowhere"].map(mount), [Err(Status::ACCES); 3]);
    assert_eq!(mount("loop"), Err(Status::NOENT));
}

#[test]
fn a_private_directory_tells_an_unprivileged_mounter_nothing() {
    let tree = ExportTree::new();
    tree.chmod("deep", 0o700);
    let (_server, client) = tree.serve(&format!("~/deep US(anonuid={ALICE})"));
    for caller in [client.user(0, &[]), client.user(BOB, &[])] {
        let mounted = ["deep/c", "deep/lost"].map(|it| tree.mount(&caller, it));
        assert_eq!(mounted, [Err(Status::ACCES); 2]);
    }
}

#[test]
#[ignore = "needs root, for a privileged port"]
fn the_clients_root_mounts_below_a_private_directory_unless_subtrees_are_checked() {
    let tree = ExportTree::new();
    tree.chmod("deep", 0o700);
    let (server, _) = tree.serve("~/deep US()");
    let root = from_privileged_port(&server);
    let file = tree.file(&root, "deep/c");
    assert_eq!(root.read(file, 0, 9).unwrap().0, b"deep/c");
    assert_eq!(
        tree.mount(&root.user(BOB, &[]), "deep/c"),
        Err(Status::ACCES)
    );
    server
        .reload(&tree.exports("~/deep US(subtree_check)"))
        .unwrap();
    assert_eq!(tree.mount(&root, "deep/c"), Err(Status::ACCES));
}

fn from_privileged_port(server: &Server) -> Client {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    let at = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into();
    assert!((700..1024).any(|port| socket.bind(&at(port)).is_ok()));
    socket.connect(&at(server.ports().tcp)).unwrap();
    Client::over(socket.into(), Credential::None).user(0, &[])
}

#[test]
fn subtree_check_makes_handles_stale_below_a_directory_that_the_caller_cannot_search() {
    for (option, closed) in [
        ("subtree_check", Err(Status::STALE)),
        ("no_subtree_check", Ok(())),
    ] {
        let tree = ExportTree::new();
        let (server, owner) = tree.serve(&format!("~/deep US(rw,no_root_squash,{option})"));
        let dir = tree.mount(&owner, "deep/c").unwrap();
        let file = tree.file(&owner, "deep/c");
        let bob = owner.user(BOB, &[]);
        let read = |client: &Client| client.read(file, 0, 9).map(drop);
        tree.chmod("deep", 0o711);
        assert_eq!(read(&bob), Ok(()));

        tree.chmod("deep", 0o700);
        assert_eq!([read(&bob), bob.lookup(dir, "file").map(drop)], [closed; 2]);
        assert_eq!(read(&owner), Ok(()));
        let mut session = Session::new(Connection::tcp(&server));
        session.connection.credential = bob.credential.clone();
        let asked = session.on(fh(file), v4::GetAttr(v4::Bitmap::SIZE));
        assert_eq!(asked.err(), closed.err().map(|_| v4::Status::STALE));

        tree.chmod("deep", 0o711);
        assert_eq!(read(&bob), Ok(()));
    }
}

#[test]
fn subtree_check_follows_a_file_through_renames_and_hard_links() {
    let tree = ExportTree::new();
    let (_server, owner) = tree.serve("~/a US(rw,no_root_squash,subtree_check)");
    let top = tree.mount(&owner, "a").unwrap();
    let file = tree.file(&owner, "a");
    let bob = owner.user(BOB, &[]);
    let read = || bob.read(file, 0, 9).map(drop);
    tree.chmod("a/in", 0o700);
    fs::rename(tree.path("a/file"), tree.path("a/in/moved")).unwrap();
    assert_eq!(read(), Err(Status::STALE));
    fs::hard_link(tree.path("a/in/moved"), tree.path("a/link")).unwrap();
    assert_eq!(bob.lookup(top, "link"), Ok(file));
    assert_eq!(read(), Ok(()));
    fs::remove_file(tree.path("a/in/moved")).unwrap();
    assert_eq!(read(), Ok(()));
}

#[test]
fn a_file_whose_path_is_longer_than_path_max_passes_the_subtree_checks() {
    for text in ["~/a US(rw,subtree_check)", "~/a US(rw)\n~/a/absent US()"] {
        let tree = ExportTree::new();
        let (_server, client) = tree.serve(text);
        let top = tree.mount(&client, "a").unwrap();
        let name = "n".repeat(255);
        let deepest = (0..20).try_fold(top, |dir, _| client.mkdir(dir, &name, 0o777));
        let file = client.create(deepest.unwrap(), "file", 0o666).unwrap();
        assert_eq!(client.read(file, 0, 9).map(drop), Ok(()), "{text}");
    }
}
