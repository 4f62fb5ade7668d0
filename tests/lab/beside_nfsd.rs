//! Small cases in which flitfs must do as nfsd does.
//!
//! A [`Case`] is an exports file, a script that prepares `/srv`, and the steps to run. Each case
//! also asserts a part of the output, so that it cannot pass by failing alike on both servers. The
//! cases about ACLs and file sizes are in `file_systems.rs`.

use crate::harness::Case;
use crate::harness::Step::{Client, Server};

lab_tests! {
    fn subtree_check_needs_search_permission_on_the_directories_above_a_file() {
        // The user works in a directory while the one above it is closed.
        let printed = Case {
            exports: "/srv/a *(rw,subtree_check,no_root_squash)\n\
                      /srv/b *(rw,no_subtree_check,no_root_squash)",
            prepare: "mkdir -p /srv/{a,b}/top/in; touch /srv/{a,b}/top/in/f",
            steps: &[Client(
                r#"as_user='setpriv --reuid=1000 --regid=1000 --clear-groups'
                for v in 3,nolock 4.2; do for dir in a b; do
                  within vers=$v,noac /srv/$dir "ls; cd top/in; $as_user cat f; chmod 700 /mnt/top
                    $as_user cat f &>/dev/null && echo read || echo refused; chmod 755 /mnt/top"
                done; done"#,
            )],
            ..Case::default()
        }
        .matches_nfsd();
        for expected in ["/srv/a: top refused (exit 0)", "/srv/b: top read (exit 0)"] {
            assert_eq!(printed.matches(expected).count(), 2, "{printed}");
        }
    }

    fn nfsv3_mounts_below_a_private_directory_and_through_a_symlink() {
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check)\n/srv/b *(rw,subtree_check)",
            prepare: "cd /srv; mkdir -p {a,b}/{private/shared,v1} out
                touch {a,b}/{private/shared/f,v1/g}
                chown -R 1000:1000 {a,b}/private; chmod 750 {a,b}/private
                ln -s v1 a/latest; ln -s /srv/a/v1 a/absolute; ln -s ../out a/out",
            steps: &[Client(
                "for path in a/{private/shared,latest,absolute,out} b/private/shared; do
                  within vers=3,nolock /srv/$path ls
                done",
            )],
            ..Case::default()
        }
        .matches_nfsd();
        assert_eq!(printed.matches("(exit 0)").count(), 3, "{printed}");
    }

    fn an_nfsv4_0_mount_writes_and_locks() {
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check,no_root_squash)",
            prepare: "mkdir /srv/a; mkfifo /srv/a/fifo",
            steps: &[Client(
                r#"within vers=4.0 /srv/a "echo text >f; flock f cat f"
                within vers=4.0 /srv/a 'flock f flock -n f true; echo held $?; flock -n f echo free
                  (set -C; echo >f; echo >new); exec 3<f; rm f; cat <&3; ls; stat -c %F fifo'"#,
            )],
            ..Case::default()
        }
        .matches_nfsd();
        assert!(printed.contains(": text (exit 0)") && printed.contains("held 1 free"), "{printed}");
    }

    fn an_absent_directory_does_not_stop_the_other_exports() {
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check)\n/srv/gone *(rw,no_subtree_check)",
            prepare: "mkdir /srv/a; touch /srv/a/f",
            steps: &[Client("within vers=4.2 /srv/a ls; within vers=3,nolock /srv/gone ls")],
            ..Case::default()
        }
        .matches_nfsd();
        assert!(printed.contains("/srv/a: f (exit 0)"), "{printed}");
    }

    fn an_absent_disk_inside_an_export_does_not_spoil_its_listing() {
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check)\n/srv/a/disk *(rw,no_subtree_check,mountpoint)",
            prepare: "mkdir -p /srv/a/disk; echo text >/srv/a/f",
            steps: &[Client("for v in 3,nolock 4.2; do within vers=$v /srv/a 'echo *; cat f'; done")],
            ..Case::default()
        }
        .matches_nfsd();
        assert_eq!(printed.matches("disk f text (exit 0)").count(), 2, "{printed}");
    }

    fn a_disk_that_is_mounted_after_the_start_gets_the_writes() {
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check,no_root_squash,fsid=7)\n\
                      /srv/b *(rw,no_subtree_check,no_root_squash,fsid=8,mountpoint)",
            prepare: "mkdir /srv/a /srv/b",
            steps: &[
                Server("mount -t tmpfs none /srv/a; mount -t tmpfs none /srv/b; sleep 2"),
                Client("within vers=4.2 /srv/a 'touch new'; within vers=3,nolock /srv/b 'touch new'"),
                Server("echo /srv/*/*"),
            ],
            ..Case::default()
        }
        .matches_nfsd();
        assert!(printed.ends_with("/srv/a/new /srv/b/new\n"), "{printed}");
    }
}
