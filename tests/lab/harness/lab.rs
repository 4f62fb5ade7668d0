//! Guests, and a test's turn with one.
//!
//! A RoCE peer owns UDP port 4791 of its address, so a guest serves one test at a time. Booting is
//! slow, so a test that passes hands its guest on; one that fails may have left a hung mount, and
//! takes its guest down with it. Idle guests end when this process does, because `lab hold` then
//! sees its standard input close.

use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, thread};

use parking_lot::Mutex;
use tempfile::TempDir;

use super::{Checked, FLITFS, Link, PROJECT, User, cargo, give_to_user, shell};

static IDLE: Mutex<Vec<Guest>> = Mutex::new(Vec::new());

/// One test's exclusive use of a guest and of the network namespace at its other end.
pub(crate) struct Lab {
    guest: Option<Guest>,
    scratch: TempDir,
    pub(super) link: Link,
}

impl Lab {
    pub(crate) fn take(link: Link) -> Self {
        let idle = IDLE
            .lock()
            .extract_if(.., |guest| guest.driver == link.driver)
            .next();
        Self::on(idle.unwrap_or_else(|| Guest::boot(link.driver)), link)
    }

    /// For a test that deletes the guest's RDMA device, which can hang once nfsd has been stopped.
    ///
    /// Linux 6.12 closes nfsd's listener without freeing the requests in its accept queue
    /// (`sc_accept_q`), and a client that reconnects while nfsd stops can leave one there. The
    /// deletion then waits for ever in `cma_remove_one`, for that request's `rdma_cm_id`.
    pub(crate) fn boot(link: Link) -> Self {
        Self::on(Guest::boot(link.driver), link)
    }

    fn on(guest: Guest, link: Link) -> Self {
        guest.lab().args(["mtu", &link.mtu.to_string()]).succeeds();
        let scratch = TempDir::new_in(guest.share.parent().unwrap()).unwrap();
        give_to_user(scratch.path());
        let lab = Self {
            guest: Some(guest),
            scratch,
            link,
        };
        lab.run("dmesg --clear; find /export -mindepth 1 -delete");
        lab
    }

    /// A directory on the host for this test alone, which the ordinary user owns.
    pub(crate) fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// The directory that the guest sees as `/share`.
    pub(crate) fn share(&self) -> &Path {
        &self.guest().share
    }

    /// Runs `script` as root in the guest, and returns all that it printed.
    #[track_caller]
    pub(crate) fn run(&self, script: &str) -> String {
        self.run_as(User::Root, script)
    }

    #[track_caller]
    pub(crate) fn run_as(&self, user: User, script: &str) -> String {
        self.guest()
            .lab()
            .args(["guest", &shell(user, script)])
            .succeeds()
    }

    /// Returns whatever `script` prints, or why it did not run. A failing test collects logs with
    /// this.
    pub(super) fn try_run(&self, script: &str) -> String {
        self.guest().try_run(script)
    }

    /// Puts a program from the host on the guest's path.
    pub(crate) fn install(&self, program: &Path) {
        Command::new("install")
            .arg("-s")
            .arg(program)
            .arg(self.share())
            .succeeds();
        let name = program.file_name().unwrap().display();
        self.run(&format!("mv /share/{name} /usr/bin/"));
    }

    /// Puts one of the workspace's own test programs on the guest's path.
    pub(crate) fn install_test(&self, name: &str) {
        // Cargo hands the test program to its runner, which here only copies it.
        let program = self.scratch().join(name);
        let runner = format!(r#"["sh", "-c", 'cp "$1" "$0"', {program:?}]"#);
        cargo()
            .args(["test", "--locked", "--test", name, "--config"])
            .arg(format!("target.'cfg(unix)'.runner = {runner}"))
            .succeeds();
        self.install(&program);
    }

    /// Puts one of the test suites that `lab/test` built on the guest's path.
    pub(crate) fn install_tool(&self, name: &str) {
        self.install(&tools().join("bin").join(name));
    }

    /// The URL of `path` on the guest's nfsd.
    pub(crate) fn url(&self, path: &str) -> String {
        format!("nfs://{}{path}", self.link.bracket(self.link.guest()))
    }

    /// A client command over this lab's link, run on the host in the scratch directory.
    pub(crate) fn client(&self, user: User, subcommand: &str) -> Command {
        let mut command = self.flitfs(&format!("timeout 300 {}", user.prefix()));
        command.args([subcommand, "--transport", self.link.transport]);
        command
    }

    /// Runs `script` as root at the host's end of the link.
    #[track_caller]
    pub(crate) fn on_host(&self, script: &str) {
        let script = shell(User::Root, script);
        self.guest()
            .lab()
            .args(["host", "sh", "-c", &script])
            .succeeds();
    }

    /// Moves this thread to the host's end of the link.
    pub(crate) fn enter_host(&self) {
        let namespace = std::fs::File::open(Path::new("/run/netns").join(&self.guest().name));
        rustix::thread::move_into_link_name_space(namespace.unwrap().as_fd(), None).unwrap();
    }

    /// `flitfs` at the host's end of the link, after the words of `prefix`.
    pub(crate) fn flitfs(&self, prefix: &str) -> Command {
        let mut command = self.host_command(prefix);
        command.arg(self.guest().flitfs());
        command
    }

    /// The words of `line` as a command at the host's end of the link, which sees the scratch
    /// directory's `run` and `nfs` in place of the host's own rpcbind and statd.
    pub(crate) fn on_own_machine(&self, line: &str) -> Command {
        self.host_command(&format!("{} {line}", self.own_machine_prefix()))
    }

    pub(super) fn own_machine_prefix(&self) -> &'static str {
        let script = self.scratch().join("own-machine");
        if !script.exists() {
            fs::write(script, script!("own-machine")).unwrap();
        }
        "unshare --mount sh own-machine"
    }

    fn host_command(&self, line: &str) -> Command {
        let mut command = self.guest().lab();
        command.arg("host").args(line.split(' '));
        command.current_dir(self.scratch());
        command
    }

    fn guest(&self) -> &Guest {
        self.guest.as_ref().unwrap()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let guest = self.guest.take().unwrap();
        if thread::panicking() {
            eprintln!("---- guest's dmesg ----\n{}", guest.dmesg());
            eprintln!("---- guest's console ----\n{}", guest.console());
        } else {
            // Both ends reconnect and retry, which would hide a bad CRC or a Terminate.
            if guest.driver == "siw" {
                let dmesg = guest.dmesg();
                assert!(!dmesg.contains("siw: "), "{dmesg}");
            }
            IDLE.lock().push(guest);
        }
    }
}

struct Guest {
    name: String,
    driver: &'static str,
    share: PathBuf,
    holder: Child,
}

impl Guest {
    fn boot(driver: &'static str) -> Self {
        static BOOTED: AtomicU32 = AtomicU32::new(0);
        let number = BOOTED.fetch_add(1, Ordering::Relaxed);
        let name = format!("flitfs-test-{}-{number}", process::id());
        let mut holder = lab(&name)
            .args(["hold", driver])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let share = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        let share = share.expect("the guest did not boot").unwrap().into();
        let guest = Self {
            name,
            driver,
            share,
            holder,
        };
        Command::new("install")
            .arg(FLITFS)
            .arg(guest.flitfs())
            .succeeds();
        guest
    }

    /// A copy of the command, since the ordinary user may not be able to reach the original.
    fn flitfs(&self) -> PathBuf {
        self.share.with_file_name("flitfs")
    }

    fn lab(&self) -> Command {
        lab(&self.name)
    }

    fn dmesg(&self) -> String {
        self.try_run("dmesg | tail -n 60")
    }

    /// The serial console's log, which is all that a crashed kernel leaves.
    fn console(&self) -> String {
        let log = fs::read(self.share.with_file_name("console.log")).unwrap_or_default();
        String::from_utf8_lossy(&log).into()
    }

    fn try_run(&self, script: &str) -> String {
        let mut command = self.lab();
        command.args(["guest", script]).env("LAB_TIMEOUT", "20");
        match command.output() {
            Ok(output) => String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
            Err(error) => error.to_string(),
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // Waiting closes the holder's standard input first.
        let _ = self.holder.wait();
    }
}

/// Where `lab/prepare` puts what it builds and fetches.
pub(super) fn tools() -> PathBuf {
    Path::new(&env::var_os("LAB_DIR").expect("lab/test sets LAB_DIR")).join("tools")
}

fn lab(name: &str) -> Command {
    let mut command = Command::new(Path::new(PROJECT).join("lab/lab"));
    command.env("LAB_NAME", name);
    command
}
