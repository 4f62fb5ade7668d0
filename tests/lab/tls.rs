//! RPC-with-TLS between flitfs and Linux, in both directions.

use std::fs;

use flitfs_test_support::{pattern, wait_until};

use crate::harness::Step::Client;
use crate::harness::{
    Case, Checked, Lab, Link, Realm, Server, Tlshd, User, give_to_user, host_script, write_pattern,
};
use crate::workloads;

const HOST_CERTIFICATE: &str = "--tls-cert tls/host.pem --tls-key tls/host.key";
const AUTHORITY: &str = "--tls-ca tls/ca.pem";

lab_tests! {
    fn linux_mounts_with_tls_and_mtls() {
        let lab = Lab::take(Link::TCP);
        let _tlshd = Tlshd::start(&lab);
        let arguments = format!("{HOST_CERTIFICATE} {AUTHORITY} --xprtsec tls:mtls");
        let mut server = Server::start_with(&lab, User::Ordinary, &arguments);
        let export = server.export();
        let locally = |script: &str| host_script(&export, script);
        workloads::write_brief_originals(&export);
        give_to_user(&export);

        // After a restart, Linux makes a new handshake by itself.
        let script = "exec 3<>file; flock 3; pause; echo after >&3; sync file";
        server.mount_with("xprtsec=mtls").run_with_pause(User::Ordinary, script, || server.restart(|| ()));
        assert_eq!(locally("cat file"), "after\n");

        for options in ["xprtsec=tls", "xprtsec=mtls", "vers=4.0,xprtsec=mtls"] {
            let mount = server.mount_with(options);
            workloads::run_briefly(&mount, locally);
            workloads::lock(&mount, locally);
        }
        workloads::run_briefly(&server.mount("xprtsec=tls"), locally);
        assert!(!can_list(&lab, "none"));
    }

    fn sighup_replaces_the_certificate_and_a_foreign_one_gets_nothing() {
        let lab = Lab::take(Link::TCP);
        let tlshd = Tlshd::start(&lab);
        let install = |name: &str| {
            let script = format!("for end in pem key; do cp -p tls/{name}.$end server.$end; done");
            host_script(lab.scratch(), &script);
        };
        install("other-host");
        let arguments = format!("--tls-cert server.pem --tls-key server.key {AUTHORITY} --xprtsec mtls");
        let server = Server::start_with(&lab, User::Ordinary, &arguments);
        assert!(!can_list(&lab, "mtls"));

        install("host");
        server.reload();
        wait_until(|| can_list(&lab, "mtls"));
        assert!(!can_list(&lab, "tls"));

        tlshd.show("other-guest");
        assert!(!can_list(&lab, "mtls"));
    }

    fn the_client_reaches_nfsd_with_tls_and_mtls() {
        let lab = Lab::take(Link::TCP);
        let _tlshd = Tlshd::start(&lab);
        for size in workloads::BRIEF_SIZES {
            write_pattern(&lab.scratch().join(format!("tree/{size}")), size);
        }
        let client = |subcommand: &str, options: &str| {
            let mut command = lab.client(User::Ordinary, subcommand);
            command.args(options.split_whitespace());
            command
        };
        let mutual = format!("{AUTHORITY} {HOST_CERTIFICATE}");
        let case = Case {
            exports: "/srv/tls *(no_subtree_check,insecure,rw,xprtsec=tls)\n\
                      /srv/mtls *(no_subtree_check,insecure,rw,xprtsec=mtls)",
            prepare: "mkdir -m 777 /srv/{tls,mtls}",
            ..Case::default()
        };
        case.while_nfsd_serves(&lab, || {
            for (mode, options) in [("tls", AUTHORITY), ("mtls", &mutual)] {
                for version in ["3", "4.2"] {
                    let url = lab.url(&format!("/srv/{mode}/{version}"));
                    let back = format!("back-{mode}-{version}");
                    let options = format!("{options} --nfs-version {version} -r");
                    client("cp", &options).args(["tree", &url]).succeeds();
                    client("cp", &options).args([&url, &back]).succeeds();
                    for size in workloads::BRIEF_SIZES {
                        let copied = fs::read(lab.scratch().join(format!("{back}/{size}"))).unwrap();
                        assert!(copied == pattern(size), "{back}/{size}");
                    }
                }
            }

            let foreign = format!("{AUTHORITY} --tls-cert tls/other-host.pem --tls-key tls/other-host.key");
            for (options, path) in [
                ("", "/srv/tls"),
                ("--tls-ca tls/other-ca.pem", "/srv/tls"),
                (AUTHORITY, "/srv/mtls"),
                (&foreign, "/srv/mtls"),
            ] {
                // An error of the command line, or the harness's time limit, has another status.
                let output = client("ls", options).arg(lab.url(path)).output().unwrap();
                assert_eq!(output.status.code(), Some(1), "{options} {path}: {output:?}");
            }
        });
    }

    fn xprtsec_admits_whom_nfsd_admits() {
        let lab = Lab::take(Link::TCP);
        let _realm = Realm::start(&lab);
        let _tlshd = Tlshd::start(&lab);
        let printed = Case {
            exports: "/srv/any *(no_subtree_check,rw)\n\
                      /srv/tls *(no_subtree_check,rw,xprtsec=tls)\n\
                      /srv/mtls *(no_subtree_check,rw,xprtsec=mtls)\n\
                      /srv/clear *(no_subtree_check,rw,xprtsec=none)\n\
                      /srv/krb5 *(no_subtree_check,sec=krb5,rw,xprtsec=tls,xprtsec=mtls)",
            prepare: "for export in any tls mtls clear krb5; do install -D -m 666 /dev/null /srv/$export/f; done",
            options: &format!("{HOST_CERTIFICATE} {AUTHORITY} --keytab host.keytab"),
            steps: &[Client(
                "for v in 3,nolock 4.2; do for mode in none tls mtls; do
                  for export in any tls mtls clear; do within vers=$v,xprtsec=$mode /srv/$export ls; done
                done; done
                for mode in none tls mtls; do within vers=4.2,sec=krb5,xprtsec=$mode /srv/krb5 ls; done
                within vers=4.2,sec=sys,xprtsec=tls /srv/krb5 ls
                within vers=4.2,sec=sys /srv 'echo *; ls tls &>/dev/null || echo refused'
                # Linux's lock manager has no TLS.
                within vers=3,xprtsec=tls /srv/tls 'flock f echo locked'",
            )],
        }
        .matches_nfsd_under(&lab, Realm::PREFIX);
        assert_eq!(printed.matches(": f (exit 0)").count(), 14, "{printed}");
        assert!(printed.ends_with(": locked (exit 0)\n"), "{printed}");
    }
}

/// Whether the guest can mount the host's server with that `xprtsec=`, and list it.
fn can_list(lab: &Lab, mode: &str) -> bool {
    let said = lab.run(&format!(
        "server={}\n{}\nwithin vers=4.2,xprtsec={mode} / ls",
        lab.host_address(),
        script!("within")
    ));
    said.ends_with("(exit 0)\n")
}
