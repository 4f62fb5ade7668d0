//! Runs the same case on the guest's nfsd and on flitfs. Whatever nfsd prints is the right answer.

use std::fs::{self, File};
use std::process::Command;

use flitfs_test_support::KillOnDrop;

use super::{Checked, Lab, Link, host_script};

/// An exports file, and what is done with it. Its paths lie under `/srv`, which starts empty.
#[derive(Default)]
pub(crate) struct Case<'a> {
    pub(crate) exports: &'a str,
    /// A script that runs on the server before it starts.
    pub(crate) prepare: &'a str,
    /// Further options of `flitfs serve`.
    pub(crate) options: &'a str,
    pub(crate) steps: &'a [Step<'a>],
}

/// A script that runs as root.
pub(crate) enum Step<'a> {
    Server(&'a str),
    /// `$server` is the server's address, and `within OPTIONS PATH COMMAND` runs a command in a
    /// fresh kernel mount.
    Client(&'a str),
}

impl Case<'_> {
    /// Asserts that the steps print the same with both servers, and returns what they print.
    #[track_caller]
    pub(crate) fn matches_nfsd(&self) -> String {
        self.matches_nfsd_under(&Lab::take(Link::ROCE), "env")
    }

    /// The same in a lab that the test has prepared, where flitfs runs after the words of `prefix`.
    #[track_caller]
    pub(crate) fn matches_nfsd_under(&self, lab: &Lab, prefix: &str) -> String {
        let theirs = self.with_nfsd(lab);
        let ours = self.with_flitfs_under(lab, prefix);
        let log = fs::read_to_string(lab.scratch().join("log")).unwrap();
        assert!(
            ours == theirs && !log.contains("panicked"),
            "---- nfsd\n{theirs}---- flitfs\n{ours}---- its log\n{log}"
        );
        ours
    }

    /// Returns what the steps print with nfsd.
    pub(crate) fn with_nfsd(&self, lab: &Lab) -> String {
        let steps = || self.run_steps(lab, lab.guest_address(), |script| lab.run(script));
        self.while_nfsd_serves(lab, steps)
    }

    /// Calls `test` in place of the steps.
    pub(crate) fn while_nfsd_serves<T>(&self, lab: &Lab, test: impl FnOnce() -> T) -> T {
        fs::write(lab.share().join("exports"), format!("{}\n", self.exports)).unwrap();
        // Under crossmnt, mountd crashes without /etc/mtab. exportfs fails if one entry does.
        lab.run(&format!(
            "{EMPTY_SRV}\n{}
            ln -sf /proc/mounts /etc/mtab
            mount --bind /share/exports /etc/exports
            exportfs -r 2>/dev/null || true",
            self.prepare
        ));
        let outcome = test();
        lab.run("exportfs -ua; exportfs -f; umount -l /etc/exports /srv; exportfs -r");
        outcome
    }

    /// Returns what the steps print with flitfs.
    pub(crate) fn with_flitfs(&self, lab: &Lab) -> String {
        self.with_flitfs_under(lab, "env")
    }

    fn with_flitfs_under(&self, lab: &Lab, prefix: &str) -> String {
        // An empty /run hides the host's rpcbind, so that the server answers on port 111 itself.
        let site = format!(
            "{}\n{EMPTY_SRV}\nmount -t tmpfs run /run\n(\n{}\n)\nexec \"$@\"",
            script!("prelude"),
            self.prepare
        );
        fs::write(lab.scratch().join("site"), site).unwrap();
        fs::write(lab.scratch().join("exports"), self.exports).unwrap();
        let mut command = lab.flitfs(&format!("{prefix} unshare --mount bash site"));
        command
            .args("serve --exports exports --state-dir state --ready-file ready".split(' '))
            .args(["--listen", lab.host_address()])
            .args(self.options.split_whitespace())
            .stderr(File::create(lab.scratch().join("log")).unwrap());
        let mut server = KillOnDrop::spawn(&mut command);
        host_script(lab.scratch(), "await test -e ready || { cat log; false; }");
        let printed = self.run_steps(lab, lab.host_address(), |script| {
            Command::new("nsenter")
                .args(["--mount", "--net", "--target", &server.id().to_string()])
                .args(["bash", "-c", &format!("{}\n{script}", script!("prelude"))])
                .succeeds()
        });
        assert_eq!(server.try_wait().unwrap(), None, "the server ended");
        printed
    }

    fn run_steps(&self, lab: &Lab, address: &str, on_server: impl Fn(&str) -> String) -> String {
        let run = |step: &Step| match step {
            Step::Server(script) => on_server(script),
            Step::Client(script) => lab.run(&format!(
                "server={address}\n{}\n{script}",
                script!("within")
            )),
        };
        self.steps.iter().map(run).collect()
    }
}

const EMPTY_SRV: &str = "mount -t tmpfs -o mode=755 site /srv";
