//! An entry that cannot be served is left out, and nothing wider takes its place.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;

#[test]
fn a_host_that_is_left_out_does_not_get_a_wider_clients_options() {
    let tree = ExportTree::new();
    let (server, client) = tree.serve("~/a US(sec=des) 127.0.0.0/8(insecure,rw)\n~/deep/c US()");
    assert_eq!(tree.mount(&client, "a"), Err(Status::ACCES));
    let session = Session::new(Connection::tcp(&server));
    assert_eq!(tree.walk(&session, "a"), Err(v4::Status::NOENT));
    assert_eq!(names(&session, tree.walk(&session, "").unwrap()), ["deep"]);
    tree.mount(&client, "deep/c").unwrap();
}

#[test]
fn a_path_that_is_left_out_is_not_reached_through_an_outer_export() {
    let tree = ExportTree::new();
    let (server, client) = tree.serve("~/a US(rw,no_root_squash)");
    let [top, inner] = ["a", "a/in"].map(|it| tree.mount(&client, it).unwrap());
    let file = tree.file(&client, "a/in");
    let text = "~/a US(rw,no_root_squash)\n~/a/in US(bogus)\n~/a/disk/absent US()";
    server.reload(&tree.exports(text)).unwrap();

    let session = Session::new(Connection::tcp(&server));
    assert_eq!(tree.walk(&session, "a/in"), Err(v4::Status::ACCESS));
    let disk = client.mkdir(top, "disk", 0o777).unwrap();
    let refusals = [
        tree.mount(&client, "a/in").err(),
        client.lookup(top, "in").err(),
        client.lookup(inner, "file").err(),
        client.read(file, 0, 9).err(),
        client.write(file, 0, b"x").err(),
        client.rename(at(top, "in"), at(top, "moved")).err(),
        client.rename(at(top, "disk"), at(top, "moved")).err(),
        client.mkdir(disk, "absent", 0o777).err(),
    ];
    assert_eq!(refusals, [Some(Status::ACCES); 8]);
    let listing = client.call(v3::ReadDirPlus {
        dir: top,
        cookie: 0,
        verifier: [0; 8],
        dir_count: 0,
        max_count: 4096,
    });
    let entries = listing.unwrap().entries.0;
    let listed = entries.iter().find(|it| it.entry.name == b"in").unwrap();
    assert!(listed.handle.is_none() && listed.attributes.is_none());
    assert_eq!(client.read(tree.file(&client, "a"), 0, 9).unwrap().0, b"a");

    // A bad entry for another host does not affect this host.
    let text = "~/a US(rw,no_root_squash)\n~/a/in 192.0.2.1(bogus)";
    server.reload(&tree.exports(text)).unwrap();
    assert_eq!(client.read(file, 0, 9).unwrap().0, b"a/in");
}

#[test]
fn an_export_inside_one_that_is_left_out_keeps_its_path() {
    let tree = ExportTree::new();
    let (server, client) = tree.serve("~/ US()\n~/deep US(bogus)\n~/deep/c US()");
    let inner = fh(tree.mount(&client, "deep/c").unwrap());
    assert_eq!(
        tree.walk(&Session::new(Connection::tcp(&server)), "deep/c"),
        Ok(inner)
    );

    server
        .reload(&tree.exports("~/deep US(bogus,fsid=0)\n~/deep/c US()"))
        .unwrap();
    let session = Session::new(Connection::tcp(&server));
    assert_eq!(session.lookup(session.root(), "c"), Ok(inner));
}

/// An export's state stays locked while its back end closes.
#[test]
fn an_export_can_be_taken_away_and_given_back_under_load() {
    let tree = ExportTree::new();
    let (server, client) = tree.serve("~/a US()\n~/deep/c US()");
    let file = tree.file(&client, "a");
    let [with, without] = ["~/a US()\n~/deep/c US()", "~/deep/c US()"].map(|it| tree.exports(it));
    let is_done = AtomicBool::new(false);
    let errors = std::thread::scope(|scope| {
        for busy in [(); 3].map(|()| Client::connect(&server)) {
            let is_done = &is_done;
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    _ = busy.read(file, 0, 9);
                }
            });
        }
        let reload = |_| {
            _ = server.reload(&without).and(server.reload(&with));
            server.exports().unwrap().errors().to_vec()
        };
        let errors = Vec::from_iter((0..300).flat_map(reload));
        is_done.store(true, Relaxed);
        errors
    });
    assert_eq!(errors, []);
    assert_eq!(client.read(file, 0, 9).unwrap().0, b"a");
}
