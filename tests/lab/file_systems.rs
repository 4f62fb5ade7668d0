//! What the exported file system allows and forbids reaches clients, as it does through nfsd.

use std::fs;

use crate::harness::Step::{Client, Server as OnServer};
use crate::harness::{Case, FLITFS, Lab, Link, Server, User, give_to_user, host_script};

lab_tests! {
    fn the_umask_does_not_count_below_a_default_acl() {
        // Root is not squashed, since on NFSv3 nfsd clears the set-group-ID bit of a new directory
        // whose maker is not in its group. flitfs keeps it, as a local `mkdir` does.
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check,no_root_squash)",
            prepare: &format!("mkdir /srv/a; cd /srv/a; {MAKE_DIRECTORIES}"),
            steps: &[
                Client(&format!(
                    "for v in 3,nolock 4.1 4.2; do within vers=$v /srv/a \"v=$v; \"'{MAKE_FILES}'; done"
                )),
                OnServer(&format!("cd /srv/a; {DESCRIBE}")),
            ],
            ..Case::default()
        }
        .matches_nfsd();
        for expected in ["minimal/3,nolock/file 664", "minimal/4.2/file 664", "none/4.2/file 644"] {
            assert!(printed.contains(expected), "{printed}");
        }
    }

    fn an_unprivileged_server_makes_files_below_a_default_acl_as_a_local_process_does() {
        let lab = Lab::take(Link::ROCE);
        let server = Server::start(&lab, User::Ordinary);
        let export = server.export();
        let local = lab.scratch().join("local");
        fs::create_dir(&local).unwrap();
        host_script(&export, MAKE_DIRECTORIES);
        give_to_user(&export);
        server.mount("").run(User::Ordinary, &format!("v=3; {MAKE_FILES}"));
        server.mount_with("").run(User::Ordinary, &format!("v=4; {MAKE_FILES}"));
        host_script(&local, &format!("{MAKE_DIRECTORIES}; for v in 3 4; do {MAKE_FILES}; done"));
        assert_eq!(host_script(&export, DESCRIBE), host_script(&local, DESCRIBE));

        // On NFSv3 these set the mode by way of an ACL.
        let copies = "cd named/3; cp -p file copy; echo a >>copy; sed -i s/a/b/ copy; stat -c %a copy";
        assert_eq!(server.mount("").run(User::Ordinary, copies), "660\n");
    }

    fn programs_that_keep_acls_work_on_version_3() {
        let script = format!(
            "umask 027; cd none; echo a >plain; echo a >shared; mkdir dir
            setfattr -n system.posix_acl_access -v {NAMED} shared
            setfattr -n system.posix_acl_default -v {NAMED} dir
            cp -p shared copy; sed -i s/a/b/ shared; cp -a dir dir-copy; cp -p plain ../named
            setfattr -x system.posix_acl_default dir"
        );
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check,no_root_squash)",
            prepare: &format!("mkdir /srv/a; cd /srv/a; {MAKE_DIRECTORIES}"),
            steps: &[
                Client(&format!("within vers=3,nolock /srv/a 'set -e; {script}'")),
                OnServer(&format!("cd /srv/a; shopt -s nullglob; {DESCRIBE}")),
            ],
            ..Case::default()
        }
        .matches_nfsd();
        assert!(printed.contains(":  (exit 0)") && printed.contains("none/copy 770"), "{printed}");
    }

    fn a_write_beyond_the_largest_file_fails_at_once() {
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check,no_root_squash)",
            prepare: "cd /srv; mkdir a; mkfs.ext4 -q -b 4096 image 16M >/dev/null; mount -o loop image a",
            steps: &[Client(
                "for v in 3,nolock 4.2; do for block in 4294967294 4294967295; do
                   within vers=$v /srv/a \"dd if=/dev/zero of=f bs=4K count=1 seek=$block conv=notrunc status=none\"
                 done; done",
            )],
            ..Case::default()
        }
        .matches_nfsd();
        let counts = ["(exit 0)", "closing"].map(|text| printed.matches(text).count());
        assert_eq!(counts, [2, 0], "{printed}");
    }

    fn private_fuse_mounts_are_served_only_with_crossmnt() {
        let scratch = tempfile::tempdir().unwrap();
        let script = [script!("prelude"), script!("private-mounts")].concat();
        fs::write(scratch.path().join("script"), script).unwrap();
        let unshare = "unshare --net --pid --mount-proc --kill-child";
        host_script(scratch.path(), &format!("flitfs='{FLITFS}' {unshare} bash script"));
    }
}

/// The default ACL of `minimal` is `u::rwx,g::rwx,o::rx`, and that of `named` is
/// `u::rwx,u:7:rwx,g::rx,m::rwx,o::-`.
const MAKE_DIRECTORIES: &str = "mkdir -m 2777 none minimal named
    setfattr -n system.posix_acl_default minimal -v 0x0200000001000700ffffffff04000700ffffffff20000500ffffffff
    setfattr -n system.posix_acl_default named \
      -v 0x0200000001000700ffffffff020007000700000004000500ffffffff10000700ffffffff20000000ffffffff";

/// The same as the default ACL of `named`.
const NAMED: &str =
    "0x0200000001000700ffffffff020007000700000004000500ffffffff10000700ffffffff20000000ffffffff";

/// In each directory of [`MAKE_DIRECTORIES`], makes a directory `$v` with a file of each kind.
const MAKE_FILES: &str = "umask 022; for dir in {none,minimal,named}/$v; do
    mkdir $dir; touch $dir/file; mkfifo $dir/fifo; dd if=/dev/null of=$dir/exclusive conv=excl status=none
    done";

const DESCRIBE: &str =
    "stat -c '%n %a' */* */*/*; getfattr --dump --match posix_acl --encoding hex */* */*/*";
