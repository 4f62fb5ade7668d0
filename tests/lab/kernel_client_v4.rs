//! Linux mounts an unprivileged `flitfs serve` over NFSv4.0, 4.1 and 4.2.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::harness::{GuestServer, Lab, Link, Server, USUAL_LIMIT_KIB, User, host_script};
use crate::workloads;

lab_tests! {
    fn the_workloads_pass_over_roce() { workloads_pass(Link::ROCE, ["nconnect=2", ""]) }
    fn the_workloads_pass_over_iwarp() { workloads_pass(Link::IWARP, ["", ""]) }
    fn the_workloads_pass_over_tcp() { workloads_pass(Link::TCP, ["", "nconnect=4"]) }

    fn the_workloads_pass_in_4_0_over_roce() { workloads_pass_in_4_0(Link::ROCE) }
    fn the_workloads_pass_in_4_0_over_iwarp() { workloads_pass_in_4_0(Link::IWARP) }
    fn the_workloads_pass_in_4_0_over_tcp() { workloads_pass_in_4_0(Link::TCP) }

    fn mounts_in_4_0_over_rdma_and_tcp_keep_their_transports_and_reclaim_their_locks() {
        let lab = Lab::take(Link::ROCE);
        let mut server = Server::start(&lab, User::Ordinary);
        let export = server.export();
        let mount = server.mount_with("vers=4.0");
        lab.run(&format!(
            "mount --mkdir -t nfs -o vers=4.0,proto=tcp,retry=0 {}:/ /tcp
            grep -q ' /mnt .*proto=rdma' /proc/mounts; grep -q ' /tcp .*proto=tcp' /proc/mounts",
            lab.host_address()
        ));
        // Each `sync` makes Linux notice the restart. Its next OPEN ends its reclaims.
        let script = "exec 3>>rdma 4>>/tcp/tcp; flock 3; flock 4; pause
            echo kept >&3; echo kept >&4; sync rdma /tcp/tcp; touch one /tcp/two
            for name in rdma tcp; do
              if flock -n $name true || flock -n /tcp/$name true; then false; fi
            done
            exec 3>&- 4>&-; flock -n tcp true; flock -n /tcp/rdma true";
        mount.run_with_pause(User::Ordinary, script, || server.restart(|| {}));
        assert_eq!(host_script(&export, "cat rdma tcp"), "kept\nkept\n");
        let dmesg = lab.run("umount /tcp; dmesg");
        assert!(!dmesg.contains("lost"), "{dmesg}");
    }

    fn holes_copies_and_xattrs_work_over_roce() { the_additions_of_4_2_work(Link::ROCE) }
    // Here Linux reads with READ_PLUS.
    fn holes_copies_and_xattrs_work_over_tcp() { the_additions_of_4_2_work(Link::TCP) }

    fn a_file_is_cloned_on_xfs() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        lab.run("cd ~user/work; truncate -s 320M image; mkfs.xfs -q image; mount --mkdir image export; chown user: export");
        let server = GuestServer::start(&lab, USUAL_LIMIT_KIB);
        let clone = "head -c 100001 /dev/urandom >file; cp --reflink=always file clone; cmp file clone";
        server.mount_with("").run(User::Ordinary, clone);
        server.locally("cmp file clone; xfs_io -rc 'fiemap -v' clone | grep 0x200");
        drop(server);
        lab.run("umount ~user/work/export");
    }

    fn an_open_file_outlives_its_mode_and_name() {
        let lab = Lab::take(Link::ROCE);
        let server = Server::start(&lab, User::Root);
        let export = server.export();
        host_script(&export, "echo old >file; chmod 666 file");
        let script = r#"exec 3<>file 4<file; pause
            echo after | dd conv=fsync status=none >&3
            same "$(dd iflag=direct count=1 status=none <&4)" after"#;
        server.mount_with("actimeo=0").run_with_pause(User::Ordinary, script, || {
            host_script(&export, "chmod 0 file; rm file");
        });
    }

    fn linux_sees_changes_made_on_the_server() {
        let lab = Lab::take(Link::ROCE);
        let server = Server::start(&lab, User::Ordinary);
        crate::kernel_client::sees_local_changes(&server, &server.mount_with("actimeo=0"));
    }
}

/// `options` are for 4.1 and for a mount that names no version.
fn workloads_pass(link: Link, options: [&str; 2]) {
    workloads_pass_in(
        link,
        &[("vers=4.1", "4.1", options[0]), ("", "4.2", options[1])],
    );
}

fn workloads_pass_in_4_0(link: Link) {
    workloads_pass_in(link, &[("vers=4.0", "4.0", "")]);
}

/// Each of `mounts` is the version to ask for, the one to expect, and further options.
fn workloads_pass_in(link: Link, mounts: &[(&str, &str, &str)]) {
    let lab = Lab::take(link);
    let server = Server::start(&lab, User::Ordinary);
    let export = server.export();
    workloads::write_originals(&export.join("original"));
    host_script(&export, script!("large-directory"));
    for (asked, version, options) in mounts {
        let mount = server.mount_with(&format!("{asked},{options}"));
        let mounted = lab.run("grep ' /mnt ' /proc/mounts");
        assert!(mounted.contains(&format!("vers={version},")), "{mounted}");
        assert!(mounted.contains(options), "{mounted}");
        workloads::run(&mount, |script| host_script(&export, script));
    }
}

fn the_additions_of_4_2_work(link: Link) {
    let lab = Lab::take(link);
    let server = Server::start(&lab, User::Ordinary);
    let export = server.export();
    let mount = server.mount_with("");
    mount.run(User::Ordinary, script!("extents"));
    mount.run(User::Ordinary, script!("xattrs"));

    let stored_kib = |name| fs::metadata(export.join(name)).unwrap().blocks() / 2;
    assert!(stored_kib("sparse") < 3072 && stored_kib("reserved") >= 1024);
    host_script(
        &export,
        "cmp sparse whole; cmp sparse copy; setfattr -n user.local -v 1 tagged",
    );
    mount.remount();
    let describe = "md5sum sparse reserved; getfattr -d tagged directory";
    let seen = mount.run(User::Ordinary, describe);
    let expected = "user.empty=\"\"\nuser.kept=\"new\"\nuser.local=\"1\"\n\n";
    assert!(seen.contains(expected) && seen.contains("0007\""), "{seen}");
    assert_eq!(seen, host_script(&export, describe));
}
