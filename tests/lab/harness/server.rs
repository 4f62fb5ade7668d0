//! `flitfs serve` at the host's end of the link.

use std::fs::{self, File};
use std::path::PathBuf;
use std::thread;

use flitfs_test_support::{KillOnDrop, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use super::{Lab, Mount, User, give_to_user};

/// One way to mount a server.
pub(crate) type Mounter = for<'a> fn(&Server<'a>) -> Mount<'a>;

/// `flitfs serve --rw` on the host, for the guest alone.
pub(crate) struct Server<'a> {
    lab: &'a Lab,
    /// The words before `flitfs`, and those after its usual arguments.
    prefix: String,
    arguments: String,
    process: KillOnDrop,
}

impl<'a> Server<'a> {
    /// Serves an empty directory. A root server does not squash root.
    pub(crate) fn start(lab: &'a Lab, user: User) -> Self {
        Self::start_with(lab, user, "")
    }

    /// Paths in `arguments` start from the scratch directory.
    pub(crate) fn start_with(lab: &'a Lab, user: User, arguments: &str) -> Self {
        let squash = match user {
            User::Root => "--no-root-squash",
            User::Ordinary => "",
        };
        Self::run(lab, user.prefix(), format!("{arguments} {squash}"))
    }

    /// A root server that NFSv3 clients can lock at. It answers on port 111, unless an rpcbind was
    /// started [`Lab::on_own_machine`].
    pub(crate) fn start_announced(lab: &'a Lab, arguments: &str) -> Self {
        let arguments = format!("{arguments} --no-root-squash --rpcbind");
        Self::run(lab, lab.own_machine_prefix().into(), arguments)
    }

    /// A root server, which runs after the words of `prefix`.
    pub(crate) fn start_under(lab: &'a Lab, prefix: &str, arguments: &str) -> Self {
        Self::run(lab, prefix.into(), arguments.into())
    }

    fn run(lab: &'a Lab, prefix: String, arguments: String) -> Self {
        let export = lab.scratch().join("export");
        fs::create_dir_all(&export).unwrap();
        give_to_user(&export);
        let mut server = Self {
            lab,
            process: spawn(lab, &prefix, &arguments),
            prefix,
            arguments,
        };
        server.await_ready();
        server
    }

    /// Kills the server without warning, calls `meanwhile`, and starts it again.
    pub(crate) fn restart(&mut self, meanwhile: impl FnOnce()) {
        self.process.kill_and_wait();
        meanwhile();
        self.process = spawn(self.lab, &self.prefix, &self.arguments);
        self.await_ready();
    }

    /// Sends SIGHUP.
    pub(crate) fn reload(&self) {
        kill_process(Pid::from_child(&self.process), Signal::HUP).unwrap();
    }

    /// Has the guest mount the export over NFSv3, with `options` beyond those that the link needs.
    pub(crate) fn mount(&self, options: &str) -> Mount<'a> {
        let options = format!("{},mountport=2049,{options}", self.lab.link.v3_options());
        self.mount_with(&options)
    }

    /// Without a `vers` in `options`, this is NFSv4.2.
    pub(crate) fn mount_with(&self, options: &str) -> Mount<'a> {
        Mount::new(self.lab, &self.source(), options)
    }

    /// Runs `script` as the ordinary user in a second mount, over NFSv3 and TCP.
    #[track_caller]
    pub(crate) fn through_v3(&self, script: &str) {
        let options = format!(
            "{},proto=tcp,port=2049,mountport=2049",
            self.lab.link.v3_options()
        );
        let source = self.source();
        self.lab
            .run(&format!("mount --mkdir -t nfs -o {options} '{source}' /v3"));
        self.lab
            .run_as(User::Ordinary, &format!("cd /v3\n{script}"));
        self.lab.run("umount /v3");
    }

    fn source(&self) -> String {
        format!("{}:/", self.lab.link.bracket(self.lab.link.host()))
    }

    /// The URL of `path` in the export, for a client in the guest.
    pub(crate) fn url(&self, path: &str) -> String {
        let link = self.lab.link;
        format!("nfs://{}{path}", link.bracket(link.host()))
    }

    pub(crate) fn export(&self) -> PathBuf {
        self.lab.scratch().join("export")
    }

    /// All that the server has printed.
    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.lab.scratch().join("log")).unwrap_or_default()
    }

    fn await_ready(&mut self) {
        wait_until(|| {
            assert_eq!(self.process.try_wait().unwrap(), None, "the server ended");
            fs::remove_file(self.lab.scratch().join("ready")).is_ok()
        });
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        self.process.kill_and_wait();
        let log = self.log();
        if thread::panicking() {
            eprintln!("---- server's log ----\n{log}");
        } else {
            // The kernel reconnects and retries, which would hide a task that panicked.
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}

fn spawn(lab: &Lab, prefix: &str, arguments: &str) -> KillOnDrop {
    let log = File::options()
        .create(true)
        .append(true)
        .open(lab.scratch().join("log"))
        .unwrap();
    let mut command = lab.flitfs(prefix);
    command
        .args("serve export --rw --state-dir state --ready-file ready".split(' '))
        .args(["--listen", lab.link.host(), "--allow", lab.link.guest()])
        .args(arguments.split_whitespace())
        .stdout(log.try_clone().unwrap())
        .stderr(log);
    KillOnDrop::spawn(&mut command)
}
