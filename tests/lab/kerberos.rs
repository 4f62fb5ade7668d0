//! RPCSEC_GSS between flitfs and Linux, in both directions.

use std::fs;
use std::time::Duration;

use flitfs_test_support::{pattern, wait_until};

use crate::harness::Step::{Client, Server as OnServer};
use crate::harness::{
    Case, Checked, Lab, Link, Mount, Realm, Server, User, host_script, write_pattern,
};
use crate::workloads;

const FLAVORS: [&str; 3] = ["krb5", "krb5i", "krb5p"];

lab_tests! {
    fn linux_mounts_with_each_flavor_over_tcp() { linux_mounts(Link::TCP, &FLAVORS, "krb5p") }
    fn linux_mounts_with_each_flavor_over_roce() { linux_mounts(Link::ROCE, &FLAVORS, "krb5i") }
    fn linux_mounts_over_iwarp() { linux_mounts(Link::IWARP, &["krb5p"], "krb5") }

    fn the_client_reaches_nfsd_over_tcp() { the_client_reaches_nfsd(Link::TCP) }
    fn the_client_reaches_nfsd_over_roce() { the_client_reaches_nfsd(Link::ROCE) }

    fn a_mount_outlives_a_restart_and_its_users_ticket() {
        let lab = Lab::take(Link::ROCE);
        let realm = Realm::start(&lab);
        let mut server = serve(&lab);
        let export = server.export();
        let locally = |script: &str| host_script(&export, script);

        // A restart loses every context, so Linux must make new ones to reclaim its lock.
        let mount = server.mount_with("sec=krb5p");
        let is_locked = r#"grep -q "OFDLCK.* WRITE .*:$(stat -c %i file) 0 EOF" /proc/locks"#;
        let script = "exec 3<>file; flock 3; echo before >&3; pause_calling; echo after >&3; sync file";
        mount.run_with_pause(User::Ordinary, script, || {
            locally(is_locked);
            server.restart(|| _ = locally(&format!("if {is_locked}; then false; fi")));
            locally(&format!("await {is_locked} || await {is_locked}"));
        });
        assert_eq!(locally("cat file"), "before\nafter\n");

        locally("chmod 777 .");
        outlive_a_ticket(&realm, &mount);
        assert_eq!(locally("stat -c %u with-first with-second"), "1000\n1000\n");
    }

    fn flavors_and_principals_get_what_nfsd_gives_them() {
        let lab = Lab::take(Link::ROCE);
        let realm = Realm::start(&lab);
        for (uid, principal) in [(1, "stranger"), (2, "root"), (4, "user/admin")] {
            realm.give_ticket(uid, principal, Realm::LIFETIME);
        }
        let printed = Case {
            exports: "/srv/any *(no_subtree_check,sec=krb5:krb5i:krb5p,rw,no_root_squash,anonuid=70,anongid=71)\n\
                      /srv/krb5i *(no_subtree_check,sec=krb5i,rw)\n\
                      /srv/plain *(no_subtree_check,rw)\n\
                      /srv/mixed *(no_subtree_check,sec=krb5p,rw,sec=sys,ro)\n\
                      /srv/carried *(no_subtree_check,rw,sec=krb5p,no_root_squash,sec=krb5i,sec=sys,all_squash)",
            prepare: "mkdir -m 777 /srv/{any,krb5i,plain,mixed,carried}; install -d -m 770 -g 50 /srv/any/staff",
            options: "--keytab host.keytab",
            steps: &[
                Client(script!("flavors")),
                OnServer("cd /srv; stat -c '%n %u:%g' */by-* any/staff/*"),
            ],
        }
        .matches_nfsd_under(&lab, Realm::PREFIX);
        for expected in [
            "vers=4.2 /srv/krb5i: sec=krb5i (exit 0)",
            "vers=3,nolock /srv/mixed: sec=krb5p (exit 0)",
            "vers=4.0,sec=krb5 /srv/krb5i: no mount",
            "vers=4.2,sec=sys /srv/mixed: read-only (exit 0)",
            "vers=4.2,sec=krb5i,noresvport /srv/krb5i: written (exit 0)",
            "vers=3,sec=krb5i /srv/krb5i: locked (exit 0)",
            "any/by-0 70:71\nany/by-1 70:71\nany/by-1000 1000:1000\nany/by-2 0:0\nany/by-4 70:71\n",
            "any/staff/file 1000:50\n",
        ] {
            assert!(printed.contains(expected), "no {expected:?} in\n{printed}");
        }
    }
}

fn serve(lab: &Lab) -> Server<'_> {
    Server::start_under(lab, Realm::PREFIX, "--keytab host.keytab")
}

/// Mounts NFSv4.2 with each of `flavors`, and versions 3 and 4.0 with `older`.
fn linux_mounts(link: Link, flavors: &[&str], older: &str) {
    let lab = Lab::take(link);
    let _realm = Realm::start(&lab);
    let server = serve(&lab);
    let export = server.export();
    let locally = |script: &str| host_script(&export, script);
    workloads::write_brief_originals(&export);

    let current = flavors.iter().map(|flavor| format!("sec={flavor}"));
    for options in current.chain([format!("vers=4.0,sec={older}")]) {
        let mount = server.mount_with(&options);
        workloads::run_briefly(&mount, locally);
        workloads::lock(&mount, locally);
    }
    workloads::run_briefly(&server.mount(&format!("sec={older}")), locally);

    let refused = lab.run(&format!(
        "server={}\n{}\nwithin vers=4.2,sec=sys / ls",
        lab.host_address(),
        script!("within")
    ));
    assert!(refused.ends_with("no mount\n"), "{refused}");
}

/// Creates a file as `user`, waits until the ticket has expired, and creates one with a new ticket.
fn outlive_a_ticket(realm: &Realm, mount: &Mount) {
    // The ordinary user already has a context, so `daemon` is given the tickets.
    let touch = |name: &str| {
        let script = format!(
            "setpriv --reuid=1 --regid=1 --clear-groups touch {name} 2>/dev/null && echo done || true"
        );
        mount.run(User::Root, &script) == "done\n"
    };
    // On a busy machine, a ticket this short may end before it is first used.
    wait_until(|| {
        realm.give_ticket(1, "user", Duration::from_secs(8));
        touch("with-first")
    });
    wait_until(|| !touch("with-first"));
    realm.give_ticket(1, "user", Realm::LIFETIME);
    wait_until(|| touch("with-second"));
}

fn the_client_reaches_nfsd(link: Link) {
    let lab = Lab::take(link);
    let realm = Realm::start(&lab);
    for size in workloads::BRIEF_SIZES {
        write_pattern(&lab.scratch().join(format!("tree/{size}")), size);
    }
    // Each export takes one flavor, so a call that arrives with another fails.
    let exports = FLAVORS
        .map(|flavor| format!("/srv/{flavor} *(no_subtree_check,insecure,sec={flavor},rw)\n"));
    let case = Case {
        exports: &format!(
            "{}/srv/secure *(no_subtree_check,sec=krb5p,rw)",
            exports.concat()
        ),
        prepare: "mkdir -m 777 /srv/{krb5,krb5i,krb5p,secure}",
        ..Case::default()
    };
    case.while_nfsd_serves(&lab, || {
        for flavor in FLAVORS {
            for version in ["3", "4.2"] {
                let path = format!("/srv/{flavor}/{version}");
                let (url, back) = (lab.url(&path), format!("back-{flavor}-{version}"));
                let options = ["--nfs-version", version, "-r"];
                let copy = || realm.client("user", "cp");
                copy()
                    .args(options)
                    .args(["--sec", flavor, "tree", &url])
                    .succeeds();
                assert_eq!(lab.run(&format!("stat -c %u:%g {path}/1")), "1000:1000\n");
                // Without --sec, the client asks the server.
                copy().args(options).args([&url, &back]).succeeds();
                for size in workloads::BRIEF_SIZES {
                    let copied = fs::read(lab.scratch().join(format!("{back}/{size}"))).unwrap();
                    assert!(copied == pattern(size), "{back}/{size}");
                }
            }
        }

        // nfsd sends owners as names to a Kerberos caller.
        let shown = realm
            .client("user", "stat")
            .arg(lab.url("/srv/krb5p/4.2/1"))
            .succeeds();
        assert!(
            shown.contains("uid:      1000\ngid:      1000\n"),
            "{shown}"
        );

        // The principal decides who the caller is, and needs no privileged port.
        realm
            .client("stranger", "mkdir")
            .arg(lab.url("/srv/secure/made"))
            .succeeds();
        assert_eq!(lab.run("stat -c %u /srv/secure/made"), "65534\n");

        for version in ["3", "4.2"] {
            let mut list = realm.client("user", "ls");
            list.args([
                "--nfs-version",
                version,
                "--sec",
                "krb5",
                &lab.url("/srv/krb5p"),
            ]);
            // The message names the flavor that would work, apart from the path.
            let said = list.fails().replace("/srv/krb5p", "");
            assert!(said.contains("krb5p"), "{said}");
        }
    });
}
