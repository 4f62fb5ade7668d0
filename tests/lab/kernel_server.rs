//! The client commands, run by an ordinary user against Linux nfsd.

use std::path::PathBuf;

use crate::harness::{Checked, Lab, Link, User, give_to_user, host_script, write_pattern};

on_every_link!(a_tree_goes_up_and_comes_back_identical + iwarp: IWARP + roce_ipv6: ROCE_IPV6);

fn a_tree_goes_up_and_comes_back_identical(link: Link) {
    let lab = Lab::take(link);
    let tree = make_tree(&lab);
    let describe = script!("describe-tree");
    let original = host_script(&tree, describe);

    let url = lab.url("/export/tree");
    lab.client(User::Ordinary, "cp")
        .args(["--nfs-version", "3", "-r", "tree", &url])
        .succeeds();
    assert_same(&original, &lab.run(&format!("cd /export/tree\n{describe}")));
    lab.client(User::Ordinary, "cp")
        .args(["--nfs-version", "3", "-r", &url, "back"])
        .succeeds();
    assert_same(
        &original,
        &host_script(&lab.scratch().join("back"), describe),
    );
}

/// Makes `tree` in the scratch directory.
pub(crate) fn make_tree(lab: &Lab) -> PathBuf {
    let tree = lab.scratch().join("tree");
    for size in [0, 1, 4095, 131_073, (9 << 20) + 2] {
        write_pattern(&tree.join(format!("noise/{size}")), size);
    }
    host_script(&tree, script!("real-tree"));
    give_to_user(&tree);
    tree
}

#[track_caller]
fn assert_same(original: &str, copy: &str) {
    for (original, copy) in original.lines().zip(copy.lines()) {
        assert_eq!(original, copy);
    }
    assert_eq!(original.lines().count(), copy.lines().count());
}

lab_tests! {
    fn mkdir_mv_cat_ls_stat_df_and_rm_work_against_nfsd() {
        let lab = Lab::take(Link::ROCE);
        lab.run("cd /export; echo hello >file; chown user file; ln -s made link");
        let flitfs = |subcommand, paths: &[&str]| {
            let urls = paths.iter().map(|path| lab.url(&format!("/export/{path}")));
            lab.client(User::Ordinary, subcommand).args(urls).succeeds()
        };
        flitfs("mkdir", &["made"]);
        flitfs("mv", &["file", "made/moved"]);
        assert_eq!(lab.run("cat /export/made/moved"), "hello\n");
        assert_eq!(flitfs("cat", &["link/moved"]), "hello\n");
        assert_eq!(flitfs("ls", &["made"]), "moved\n");
        let inode = lab.run("stat --printf %i /export/made/moved");
        assert!(flitfs("stat", &["made/moved"]).contains(&inode));
        let inodes = lab.run("stat --file-system --printf %c /export");
        assert!(flitfs("df", &[""]).contains(&inodes));
        flitfs("rm", &["made/moved"]);
        assert_eq!(lab.run("ls /export/made"), "");
    }

    fn the_acls_that_nfsd_shows_narrow_the_modes_of_copies() {
        let lab = Lab::take(Link::ROCE);
        lab.run(script!("acl-tree"));
        for version in ["3", "4.2"] {
            let cp = |operands: [&str; 2]| {
                lab.client(User::Root, "cp").args(["-r", "--nfs-version", version]).args(operands).succeeds()
            };
            cp([&lab.url("/export/tree"), version]);
            // This finds every file in place, and must judge its ACL alike.
            let operands = ["--nfs-version", version, &lab.url("/export/tree"), version];
            lab.client(User::Root, "sync").args(operands).succeeds();
            let modes = host_script(&lab.scratch().join(version), "stat -c '%n %a' *");
            // In version 3, nfsd cannot send so long an ACL.
            let crowded = if version == "3" { 600 } else { 640 };
            assert_eq!(modes, format!("crowded {crowded}\ndenies 600\ndir 700\ngrants 600\nplain 640\n"));

            cp([&format!("{version}/plain"), &lab.url(&format!("/export/shared/{version}"))]);
            cp([&format!("{version}/plain"), &lab.url(&format!("/export/{version}"))]);
            let modes = lab.run(&format!("stat -c '%a %g' /export/{{shared/,}}{version}"));
            assert_eq!(modes, "600 5001\n640 5001\n");
        }
    }

    fn an_archive_comes_from_nfsd_and_goes_back_with_its_acls_links_and_owners() {
        let lab = Lab::take(Link::TCP);
        lab.run(script!("acl-tree"));
        lab.run(
            "cd /export/tree; rm crowded; mv ../shared .; mkdir shared/inherits; ln grants dir/link
            chown 4001 denies; setfattr -n user.note -v note plain; mkdir ../3 ../4.2 ../handed-down
            setfacl -m u:4002:rwx ../3 ../4.2; setfacl -d -m u:4002:rwx ../3 ../handed-down
            mkdir -p ../{3,4.2}/gone/dir",
        );
        let describe = |top: &str| {
            lab.run(&format!("cd /export/{top}; find . -printf '%p %n\\n' | sort; getfacl -n $(find . | sort)"))
        };
        for version in ["3", "4.2"] {
            let sync = |operands: [&str; 2]| {
                let options = ["-ai", "--delete", "--nfs-version", version];
                lab.client(User::Root, "sync").args(options).args(operands).succeeds()
            };
            let back = lab.url(&format!("/export/{version}"));
            sync([&lab.url("/export/tree/"), version]);
            sync([version, &back]);
            assert_same(&describe("tree"), &describe(version));
            assert_eq!(sync([version, &back]), "");
        }
        assert_eq!(lab.run("cd /export; getfattr --only-values -n user.note 4.2/plain"), "note");

        let operands = ["-a", "--nfs-version", "4.2", "4.2", &lab.url("/export/handed-down")];
        let output = lab.client(User::Root, "sync").args(operands).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let has_stayed = lab.run("getfacl -n /export/handed-down").contains("default:");
        assert_eq!(stderr.contains("lack of a default ACL"), has_stayed, "{stderr}");
    }

    fn a_nested_export_is_copied_and_not_removed() {
        let lab = Lab::take(Link::TCP);
        lab.run(
            "mkdir -p /export/tree/inner; mount -t tmpfs inner /export/tree/inner
            echo inner >/export/tree/inner/file
            exportfs -o rw,insecure,no_root_squash,fsid=4 '*:/export/tree/inner'",
        );
        let url = lab.url("/export/tree");
        for version in ["3", "4.2"] {
            let client = |subcommand| {
                let mut command = lab.client(User::Root, subcommand);
                command.args(["-r", "--nfs-version", version, &url]);
                command
            };
            client("cp").arg(version).succeeds();
            assert_eq!(host_script(&lab.scratch().join(version), "cat inner/file"), "inner\n");
            let error = client("rm").fails();
            assert!(error.contains("/inner: this is the top of the export"), "{error}");
        }
        lab.run("test -s /export/tree/inner/file; exportfs -u '*:/export/tree/inner'; exportfs -f; umount -l /export/tree/inner");
    }

    /// Each connection races with siw, which starts to watch its socket only after its MPA reply.
    fn many_short_iwarp_connections_all_work() {
        let lab = Lab::take(Link::IWARP);
        for _ in 0..30 {
            lab.client(User::Ordinary, "stat").arg(lab.url("/export")).succeeds();
        }
    }

    fn a_secure_export_asks_for_a_privileged_port() {
        let lab = Lab::take(Link::TCP);
        let url = export(&lab, "secure", "secure,fsid=2");
        let error = lab.client(User::Ordinary, "ls").arg(&url).fails();
        assert!(error.contains("privileged"), "{error}");
        assert_eq!(lab.client(User::Root, "ls").arg(&url).succeeds(), "file\n");
    }

    fn a_read_only_export_is_named_as_the_cause() {
        let lab = Lab::take(Link::ROCE);
        let url = export(&lab, "archive", "ro,insecure,fsid=3");
        let error = lab.client(User::Ordinary, "mkdir").arg(format!("{url}/new")).fails();
        assert!(error.contains("read-only") && error.contains("/archive/new"), "{error}");
    }

    fn a_path_that_is_not_exported_is_named_as_the_cause() {
        let lab = Lab::take(Link::ROCE);
        let error = lab.client(User::Ordinary, "ls").arg(lab.url("/etc")).fails();
        assert!(error.contains("not exported") && error.contains("/export"), "{error}");
    }
}

/// Has nfsd export a directory that holds `file`, and returns its URL.
fn export(lab: &Lab, name: &str, options: &str) -> String {
    lab.run(&format!(
        "install -d -m 777 /{name}; touch /{name}/file; exportfs -o {options} '*:/{name}'"
    ));
    lab.url(&format!("/{name}"))
}
