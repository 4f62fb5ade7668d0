//! `flitfs serve --exports`, beside the guest's nfsd with the same file.

use std::fs::{self, File};
use std::thread;

use flitfs_test_support::KillOnDrop;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::Step::Client;
use crate::harness::{Case, Lab, Link, host_script, in_namespaces};

lab_tests! {
    fn one_exports_file_gives_the_same_results_as_with_nfsd() {
        let lab = Lab::take(Link::ROCE);
        let server = ExportsServer::start(&lab);
        lab.run(&format!("{}\nexportfs -r 2>/dev/null", script!("exports-setup")));
        let probe = |server: &str, steps: &str| {
            lab.run(&format!("server={server}\n{}\n{steps}", script!("exports-probe")))
        };
        let both = |steps| {
            let ours = probe(lab.host_address(), steps);
            let theirs = probe(lab.guest_address(), steps);
            assert!(ours == theirs, "---- flitfs\n{ours}---- nfsd\n{theirs}");
            ours
        };
        let (clean, v3) = (both("listed; v4"), both("v3"));
        for expected in [
            "/srv/deep/er/extra\n/srv/other\n",
            "srv srv/a b srv/all srv/cross srv/deep srv/ro srv/root srv/rw srv/deep/er srv/rw/hidden/*\n",
            "0 makes in ro: Read-only file system\n",
            "0 makes in rw: 65534:65534\n",
            "0 makes in root: 0:0\n",
            "1000 makes in all: 1234:5678\n",
            "secret\ncat: rw/acl-denies: Permission denied\nsecret\n",
        ] {
            assert!(clean.contains(expected), "no {expected:?} in\n{clean}");
        }
        assert!(v3.contains("/srv/other\nrefused: access denied\n"), "{v3}");

        // With tabs, CRLF, a byte-order mark and no final newline.
        let text = fs::read_to_string(server.exports()).unwrap();
        let saved = text.replace("  ", "\t").replace('\n', "\r\n");
        server.reload(&format!("\u{feff}{}", saved.trim_end()));
        assert_eq!(probe(lab.host_address(), "listed; v4"), clean);

        let rooted = "/srv/cross *(rw,fsid=0)\n/srv/cross/own *(ro)\n/srv/ro *\n";
        server.reload(rooted);
        lab.run(&format!("echo '{rooted}' >/etc/exports; exportfs -r 2>/dev/null"));
        let root = both("within vers=4.2 / 'echo */*; try . own'; within vers=4.2 /srv/ro");
        assert!(root.contains("\nown/name\n"), "{root}");
        lab.run("exportfs -ua; exportfs -f; umount -l /etc /srv; exportfs -r");
    }

    fn a_reload_takes_effect_on_mounts_over_rdma() {
        let lab = Lab::take(Link::ROCE);
        let server = ExportsServer::start(&lab);
        let host = lab.host_address();
        let guest = lab.guest_address();
        fs::remove_dir_all(server.exports() + ".d").unwrap();
        server.reload(&format!("/srv/rw {guest}(rw,insecure)\n/srv/all {guest}(rw,insecure)\n"));
        lab.run(&format!(
            "mkdir -p /v3 /v4
            mount -t nfs -o vers=3,nolock,rdma,retry=0 {host}:/srv/all /v3
            mount -t nfs -o vers=4.2,rdma,lookupcache=pos,retry=0 {host}:/srv /v4
            same \"$(ls /v4 | xargs)\" 'all rw'; touch /v3/first /v4/rw/first"
        ));
        let writes = "for dir in /v3 /v4/rw; do { : >$dir/file; } 2>&1 | sed 's/.*: //' || true; done";
        server.reload(&format!("/srv/all {guest}(ro,insecure)\n/srv/ro *(insecure)\n/srv/rw 10.99.0.1"));
        // Told that a handle is stale, Linux looks the path up again, which is no longer there.
        assert_eq!(lab.run(writes), "Read-only file system\nNo such file or directory\n");
        server.reload("/srv/all *(rw,insecure)\n/srv/rw *(rw,insecure)\n");
        assert_eq!(lab.run(&format!("{writes}; umount --lazy /v3 /v4")), "");
    }

    fn showmount_and_rpcinfo_print_what_they_do_with_nfsd() {
        let printed = Case {
            exports: "/srv/shown *(rw,no_subtree_check)",
            prepare: "mkdir -p /srv/shown/dir; ln -s dir /srv/shown/link",
            steps: &[Client(script!("showmount"))],
            ..Case::default()
        }
        .matches_nfsd();
        for expected in ["10.77.0.2:/srv/shown/dir", "100005 1 udp", "version 2 ready"] {
            assert!(printed.contains(expected), "no {expected:?} in\n{printed}");
        }
    }

    fn the_server_follows_mounts_as_they_come_and_go() {
        in_namespaces(script!("follow-mounts"));
    }

    fn a_running_rpcbind_is_told_unless_another_server_is_registered() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        lab.run(script!("rpcbind"));
    }
}

/// Serves the exports of `exports-setup.sh` from a mount namespace of its own, and answers on the
/// lab's port 111.
struct ExportsServer<'a> {
    lab: &'a Lab,
    process: KillOnDrop,
}

impl<'a> ExportsServer<'a> {
    fn start(lab: &'a Lab) -> Self {
        let setup = [
            script!("prelude"),
            script!("exports-setup"),
            "cd \"$scratch\"; exec \"$@\"",
        ];
        let setup = format!("scratch=$PWD\n{}", setup.join("\n"));
        fs::write(lab.scratch().join("setup"), setup).unwrap();
        let mut command = lab.flitfs("unshare --mount bash setup");
        command
            .args("serve --exports /etc/exports --manage-gids --state-dir state".split(' '))
            .args(["--ready-file", "ready", "--listen", lab.host_address()])
            .stderr(File::create(lab.scratch().join("log")).unwrap());
        let process = KillOnDrop::spawn(&mut command);
        let server = Self { lab, process };
        host_script(lab.scratch(), "await test -e ready");
        server
    }

    fn exports(&self) -> String {
        format!("/proc/{}/root/etc/exports", self.process.id())
    }

    fn reload(&self, text: &str) {
        let reloads = self.log().matches("reloaded").count() + 1;
        fs::write(self.exports(), text).unwrap();
        kill_process(Pid::from_child(&self.process), Signal::HUP).unwrap();
        let is_done = format!("is_done() (( $(grep -c reloaded log) == {reloads} ))");
        host_script(self.lab.scratch(), &format!("{is_done}; await is_done"));
    }

    fn log(&self) -> String {
        fs::read_to_string(self.lab.scratch().join("log")).unwrap()
    }
}

impl Drop for ExportsServer<'_> {
    fn drop(&mut self) {
        self.process.kill_and_wait();
        if thread::panicking() {
            eprintln!("---- server's log ----\n{}", self.log());
        } else {
            assert!(!self.log().contains("panicked"), "{}", self.log());
        }
    }
}
