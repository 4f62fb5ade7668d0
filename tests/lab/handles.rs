//! File handles that the kernel holds stay good, and never come to name another file.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::harness::{FLITFS, Lab, Link, Server, User, give_to_user, host_script};

fn handles_survive_restart_and_rename(link: Link, user: User) {
    let lab = Lab::take(link);
    let mut server = Server::start(&lab, user);
    let export = server.export();
    host_script(
        &export,
        "mkdir a b; for f in a/moved a/linked a/inside; do echo $f >$f; done",
    );
    give_to_user(&export);
    let mount = server.mount("actimeo=0");
    mount.run_with_pause(User::Ordinary, script!("hold-handles"), || {
        server.restart(|| {
            host_script(
                &export,
                "mv a/moved b/; ln a/linked b/; rm a/linked; mv a b/c",
            );
        });
    });
    let written = host_script(&export, "cat b/moved b/linked b/c/created");
    assert_eq!(written, "a/moved\nafter\na/linked\nafter\nafter\n");
}

lab_tests! {
    fn an_unprivileged_server_keeps_handles_over_roce() {
        handles_survive_restart_and_rename(Link::ROCE, User::Ordinary);
    }

    fn an_unprivileged_server_keeps_handles_over_tcp() {
        handles_survive_restart_and_rename(Link::TCP, User::Ordinary);
    }

    fn a_root_server_keeps_handles() {
        handles_survive_restart_and_rename(Link::TCP, User::Root);
    }

    fn the_owner_writes_a_read_only_file_after_a_restart() {
        let lab = Lab::take(Link::ROCE);
        let mut server = Server::start(&lab, User::Ordinary);
        let mount = server.mount("");
        mount.run_with_pause(User::Ordinary, script!("write-read-only"), || server.restart(|| ()));
        let file = server.export().join("file");
        assert_eq!(fs::read_to_string(&file).unwrap(), "before\nafter\n");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o7777, 0o444);
    }

    /// Runs crates/fs/tests/back_ends/mounts.rs, which makes and mounts file systems, in the guest.
    fn the_back_end_keeps_handles_on_every_file_system() {
        let lab = Lab::take(Link::TCP);
        lab.install_test("back_ends");
        // On the guest's disk, each flush of an image would commit a second journal.
        lab.run("mount --mkdir -t tmpfs images /images");
        // Together they could outlast the time limit of one script.
        let list = lab.run("back_ends --ignored --list --format terse mounts::");
        assert!(!list.is_empty());
        for case in list.lines().map(|line| line.trim_end_matches(": test")) {
            let report = lab.run(&format!("TMPDIR=/images back_ends --ignored --exact {case}"));
            assert!(report.contains(" 1 passed"), "{report}");
        }
        lab.run("umount --lazy /images");
    }

    fn an_unprivileged_server_on_overlayfs_keeps_handles() {
        serve_overlayfs("user");
    }

    fn a_root_server_on_overlayfs_keeps_handles() {
        serve_overlayfs("root");
    }
}

fn serve_overlayfs(user: &str) {
    let lab = Lab::take(Link::TCP);
    lab.install(Path::new(FLITFS));
    lab.run(&format!("server_user={user}\n{}", script!("overlayfs")));
}
