//! ACLs that a client sets and reads, beside nfsd.

use crate::harness::Step::{Client, Server};
use crate::harness::{Case, Lab, Link};

lab_tests! {
    fn posix_acls_are_set_and_inherited_on_version_3() {
        let script = "set -e; umask 027; touch file; mkdir dir
            setfacl -m u:7:rw,g:8:r file; setfacl -m d:u:7:rwx,d:o::r,g:8:rx dir
            touch dir/heir; mkdir dir/subdir; cp -p file copy; cp -a dir tree
            cp -p file narrowed; chmod g-w narrowed; cp -p file bare; setfacl -b bare
            setfacl -k dir/subdir; getfacl -n *";
        let printed = Case {
            exports: WRITABLE,
            prepare: "mkdir /srv/a",
            steps: &[Client(&format!("within vers=3,nolock /srv/a '{script}'")), Server(DESCRIBE)],
            ..Case::default()
        }
        .matches_nfsd();
        assert!(printed.contains("(exit 0)"), "{printed}");
        assert_has(&printed, "narrowed", "user:7:rw- #effective:r--");
        assert_has(&printed, "tree/heir", "user:7:rwx #effective:rw-");
    }

    fn nfs4_acls_are_set_and_inherited_on_version_4() {
        // Debian 12's cp copies an NFSv4 ACL only as an extended attribute, and only if
        // /etc/xattr.conf does not list it.
        let script = "set -e; umask 027; touch file denied; mkdir dir
            nfs4_setfacl -a A::7:RW,A:g:8:R file
            nfs4_setfacl -s D::7:w,A:g:8:RWX,D:g:9:x,A::OWNER@:RW,A::EVERYONE@:RWX denied
            nfs4_setfacl -a A:fd:7:RWX,A:fdig:8:RX dir
            touch dir/heir; mkdir dir/subdir; cp -p file by_mode
            mount --bind /dev/null /etc/xattr.conf; trap \"umount /etc/xattr.conf\" EXIT
            cp -a file copy; cp -a dir tree; cp -a local kept
            cp -a file narrowed; chmod g-w narrowed; cp -a plain dir/plain
            nfs4_getfacl * dir/*";
        let printed = Case {
            exports: WRITABLE,
            prepare: "mkdir /srv/a; cd /srv/a; touch plain local
                setfacl -m u::r,u:7:rwx,g::-,g:8:w,g:9:rx,m::rw,o::r local",
            steps: &[
                Client(&format!("within vers=4.2 /srv/a '{script}'")),
                Client("within vers=4.0 /srv/a 'touch old; nfs4_getfacl local | nfs4_setfacl -S - old; nfs4_getfacl old'"),
                Server(DESCRIBE),
            ],
            ..Case::default()
        }
        .matches_nfsd();
        assert_eq!(printed.matches("(exit 0)").count(), 2, "{printed}");
        assert!(printed.contains("A:fdig:8:rxtcy"), "{printed}");
        assert_has(&printed, "old", "user:7:rw-");
        assert_has(&printed, "copy", "user:7:rw- group::r-- group:8:r--");
        assert_has(&printed, "narrowed", "user:7:rw- #effective:r--");
        assert_has(&printed, "dir/heir", "user:7:rwx #effective:rw-");
        assert_has(&printed, "tree", "default:group:8:r-x");
    }

    fn colleagues_can_write_what_is_made_below_a_default_acl() {
        // On tmpfs, nfsd would drop the set-group-ID bit of the directory that version 3 makes.
        let prepare = format!(
            "if {IS_GUEST}; then mount --bind $(mktemp -d -p /var/tmp) /srv; chmod 755 /srv; fi
            mkdir -m 2777 /srv/a; setfacl -m d:g::rwx /srv/a"
        );
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check)",
            prepare: &prepare,
            steps: &[Client(
                "for v in 3,nolock 4.2; do
                    within vers=$v /srv/a \"umask 022; touch f$v; mkdir d$v; stat -c %a f$v d$v\"
                done",
            )],
            ..Case::default()
        }
        .matches_nfsd();
        assert_eq!(printed.matches("666 2777 (exit 0)").count(), 2, "{printed}");
    }

    fn only_the_owner_sets_an_acl_and_only_on_a_writable_export() {
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check,fsid=1)\n/srv/b *(ro,no_subtree_check,fsid=2)",
            prepare: "cd /srv; mkdir a b; install -m 666 /dev/null a/theirs
                install -o 65534 -m 444 /dev/null a/ours; cp -p a/ours b",
            steps: &[
                Client(
                    "v3='setfacl -m u:7:r' v4='nfs4_setfacl -a A::8:R'
                    within vers=3,nolock /srv/a \"$v3 ours theirs\"; within vers=3,nolock /srv/b \"$v3 ours\"
                    within vers=4.2 /srv/a \"$v4 ours; $v4 theirs\"; within vers=4.2 /srv/b \"$v4 ours\"",
                ),
                Server(DESCRIBE),
            ],
            ..Case::default()
        }
        .matches_nfsd();
        let refusals = ["not permitted", "Read-only"].map(|text| printed.matches(text).count());
        assert_eq!(refusals, [2, 2], "{printed}");
        assert_has(&printed, "ours", "user:7:r-- user:8:r--");
    }

    fn copies_keep_their_modes_on_a_file_system_without_acls() {
        // nfsd cannot export ramfs, and the host may have no btrfs.
        let prepare = format!(
            "cd /srv; mkdir a; if {IS_GUEST}; then
                truncate -s 32M image; mkfs.btrfs -q --mixed image >/dev/null; mount -o noacl image a
            else mount -t ramfs a a; fi"
        );
        let printed = Case {
            exports: WRITABLE,
            prepare: &prepare,
            steps: &[Client(
                "copy='mkdir -m 750 d; install -m 640 /dev/null d/f; cp -p d/f d/g; cp -a d e; stat -c %a e e/*'
                within vers=3,nolock /srv/a \"$copy; setfacl -m u:7:r e; rm -r d e\"
                within vers=4.2 /srv/a \"$copy; nfs4_setfacl -s A::7:R e\"",
            )],
            ..Case::default()
        }
        .matches_nfsd();
        assert_eq!(printed.matches("/srv/a: 750 640 640 ").count(), 2, "{printed}");
    }

    fn flitfs_keeps_out_users_whom_nfsds_mapping_lets_in() {
        let script = "touch file; mkdir dir; as_7() { setpriv --reuid 7 --regid 7 --clear-groups \"$@\"; }
            nfs4_setfacl -s A::OWNER@:RW,D::7:r,D::GROUP@:r,A::EVERYONE@:R file; as_7 cat file && echo read
            nfs4_setfacl -a A:fd:7:RWX dir; nfs4_setfacl -s A::OWNER@:RWX,A::EVERYONE@:RX dir
            touch dir/file; as_7 tee dir/file </dev/null && echo written
            mkdir -m 700 files; nfs4_setfacl -a A::7:X,A:fi:7:RX files; nfs4_setfacl -a A::7:X files
            mkdir files/subdir; chmod o= files/subdir; as_7 ls files/subdir && echo inherited";
        let case = Case {
            exports: WRITABLE,
            prepare: "mkdir /srv/a",
            steps: &[Client(&format!("within vers=4.2 /srv/a '{script}'"))],
            ..Case::default()
        };
        let lab = Lab::take(Link::ROCE);
        let theirs = case.with_nfsd(&lab);
        assert!(theirs.contains("read written inherited"), "{theirs}");
        let ours = case.with_flitfs(&lab);
        assert_eq!(ours.matches("Permission denied").count(), 3, "{ours}");
    }

    fn owners_and_principals_may_be_names_of_the_servers_domain() {
        // The guest's domain is the default one. Its idmapd serves both the client and nfsd.
        let prepare = format!(
            "cd /srv; mkdir a etc; echo $'[General]\\nDomain = localdomain' >etc/idmapd.conf
            {IS_GUEST} || mount -t overlay -o lowerdir=/srv/etc:/etc etc /etc"
        );
        let printed = Case {
            exports: WRITABLE,
            prepare: &prepare,
            steps: &[
                Client(
                    "switch=/sys/module/nfs/parameters/nfs4_disable_idmapping
                    modprobe nfsv4; rpc.idmapd -p /run/rpc_pipefs; echo N >$switch
                    within vers=4.2 /srv/a 'touch file; chown daemon:bin file; stat -c %u:%g file
                        for who in :bin@LocalDomain g:sys@localdomain :root@example.org :root :none@localdomain
                        do nfs4_setfacl -a A:$who:R file; done'
                    echo Y >$switch; kill $(pidof rpc.idmapd)",
                ),
                Server(DESCRIBE),
            ],
            ..Case::default()
        }
        .matches_nfsd();
        assert_eq!(printed.matches("Invalid argument").count(), 3, "{printed}");
        assert_has(&printed, "file", "# owner: 1 # group: 2 user::rw- user:2:r-- group::r-- group:3:r--");
    }
}

/// Asserts that what [`DESCRIBE`] printed of `file` includes `entries`.
#[track_caller]
fn assert_has(printed: &str, file: &str, entries: &str) {
    let start = format!("# file: {file} ");
    let mut lines = printed.lines();
    let is_there = lines.any(|line| line.starts_with(&start) && line.contains(entries));
    assert!(is_there, "{printed}");
}

const WRITABLE: &str = "/srv/a *(rw,no_subtree_check,no_root_squash,fsid=1)";
/// Prints the ACLs of each file on a line.
const DESCRIBE: &str =
    "cd /srv/a; shopt -s nullglob; for file in * */*; do getfacl -n $file | xargs; done";
const IS_GUEST: &str = "[[ $HOSTNAME == lab-guest ]]";
