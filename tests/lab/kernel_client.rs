//! Linux mounts an unprivileged `flitfs serve` over NFSv3.

use std::fs;
use std::os::unix::fs::symlink;

use crate::harness::{Lab, Link, Mount, Server, User, host_script, write_pattern};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

on_every_link!(
    files_come_back_identical + iwarp: IWARP,
    long_symlinks_come_back_identical + iwarp: IWARP + roce_ipv6: ROCE_IPV6,
    a_large_directory_lists_whole + iwarp_ipv6: IWARP_IPV6,
    git_commits_and_passes_fsck + iwarp: IWARP,
    the_printed_mount_command_works + iwarp_ipv6: IWARP_IPV6 + roce_ipv6: ROCE_IPV6
);

fn files_come_back_identical(link: Link) {
    let lab = Lab::take(link);
    let server = Server::start(&lab, User::Ordinary);
    for size in file_sizes() {
        write_pattern(&server.export().join(format!("original/{size}")), size);
    }
    let mount = server.mount("");
    mount.run(User::Ordinary, script!("copy-sizes"));

    let compare = "diff -r original buffered; diff -r original direct";
    host_script(&server.export(), compare);
    mount.remount();
    mount.run(User::Ordinary, compare);
}

/// The inline threshold of 4096 bytes counts headers too, so Linux moves a READ or a WRITE to a
/// chunk a few hundred bytes below it.
pub(crate) fn file_sizes() -> impl Iterator<Item = usize> {
    [
        0..=8,
        KIB - 2..=KIB + 2,
        3580..=3790,
        4 * KIB - 4..=4 * KIB + 4,
        128 * KIB - 1..=128 * KIB + 2,
        MIB - 1..=MIB + 1,
        5 * MIB + 3..=5 * MIB + 3,
    ]
    .into_iter()
    .flatten()
}

fn long_symlinks_come_back_identical(link: Link) {
    let lab = Lab::take(link);
    let server = Server::start(&lab, User::Ordinary);
    let mount = server.mount("");
    for length in [1, 4001, 4002, 4003, 4004, 4095] {
        let target: String = ('a'..='y').chain(['/']).cycle().take(length).collect();
        let export = server.export();
        symlink(&target, export.join(format!("local-{length}"))).unwrap();
        let script = format!("ln -s {target} remote-{length}; readlink -n local-{length}");
        assert_eq!(mount.run(User::Ordinary, &script), target);
        let stored = fs::read_link(export.join(format!("remote-{length}"))).unwrap();
        assert_eq!(stored.as_os_str(), target.as_str());
    }
}

fn a_large_directory_lists_whole(link: Link) {
    let lab = Lab::take(link);
    let server = Server::start(&lab, User::Ordinary);
    host_script(&server.export(), script!("large-directory"));
    let names = "ls -f large | sort";
    let sizes = "find large -type f -printf '%p %s\n' | sort";
    for (options, list) in [("nordirplus", names), ("rdirplus", sizes)] {
        let listed = server.mount(options).run(User::Ordinary, list);
        assert!(listed.lines().count() >= 5000, "{options}: {listed}");
        assert!(
            listed == host_script(&server.export(), list),
            "{options}: {listed}"
        );
    }
}

fn git_commits_and_passes_fsck(link: Link) {
    let lab = Lab::take(link);
    let server = Server::start(&lab, User::Ordinary);
    let mount = server.mount("");
    mount.run(User::Ordinary, script!("git"));
    mount.remount();
    let check = "cd repository; git fsck --strict; git status --short; git log --format=%s";
    assert_eq!(mount.run(User::Ordinary, check), "second\nfirst\n");
}

fn the_printed_mount_command_works(link: Link) {
    let lab = Lab::take(link);
    let server = Server::start(&lab, User::Ordinary);
    fs::write(server.export().join("file"), "hello\n").unwrap();
    let wants_rdma = link.transport != "tcp";
    let log = server.log();
    let commands = log.lines().filter(|line| line.contains("mount -t nfs"));
    let find = |version, rdma| {
        let mut commands = commands.clone();
        let command = commands.find(|it| it.contains(version) && it.contains("rdma") == rdma);
        command.expect("no mount command was printed")
    };
    // For NFSv3 only the best transport is printed.
    for (version, rdma) in [("vers=4.2,", wants_rdma), ("vers=3,", true)] {
        let command = find(version, rdma);
        let printed = lab.run(&format!(
            "{command}\ncat /mnt/file; grep /mnt /proc/mounts; umount /mnt"
        ));
        assert!(
            printed.starts_with("hello\n") && printed.contains(version),
            "{printed}"
        );
        assert_eq!(printed.contains(",proto=rdma"), rdma, "{printed}");
    }
}

lab_tests! {
    fn a_directory_can_be_emptied_while_it_is_listed() {
        let lab = Lab::take(Link::ROCE);
        let server = Server::start(&lab, User::Ordinary);
        host_script(&server.export(), script!("large-directory"));
        // Unlike `rm -r`, this removes each entry as soon as it has read it.
        let script = r#"perl -e 'chdir "large"; opendir D, "."; unlink while readdir D'; rmdir large"#;
        server.mount("").run(User::Ordinary, script);
        assert!(!server.export().join("large").exists());
    }

    fn linux_sees_changes_made_on_the_server() {
        let lab = Lab::take(Link::ROCE);
        let server = Server::start(&lab, User::Ordinary);
        sees_local_changes(&server, &server.mount("actimeo=0"));
    }
}

pub(crate) fn sees_local_changes(server: &Server<'_>, mount: &Mount<'_>) {
    let export = server.export();
    let describe = script!("describe-tree");
    for change in [
        "mkdir directory; echo one | tee rewritten grown replaced removed >directory/moved",
        "echo two 1<>rewritten; echo more >>grown; chmod 604 grown",
        "echo new >new; mv new replaced; rm removed; ln -s grown removed",
        "mv directory/moved .; mv directory renamed; : >grown",
    ] {
        host_script(&export, change);
        assert_eq!(
            mount.run(User::Ordinary, describe),
            host_script(&export, describe)
        );
    }
}
