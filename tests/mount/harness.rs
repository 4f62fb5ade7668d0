//! A test starts a [`Server`], makes a [`Mount`] of it, and runs programs there. Each of them cleans
//! up when dropped.
//!
//! Only child processes touch a mount. If the test program had a file open there, each child of
//! another test would hold a copy of it for a moment, and flush it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{env, fs, thread};

use flitfs_test_support::{Checked, KillOnDrop, TIMEOUT, eventually, flitfs, flitfs_path, wrapped};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub(crate) const VERSIONS: [&str; 3] = ["3", "4.1", "4.2"];

/// `flitfs serve`, with a new directory that callers may change as themselves.
pub(crate) struct Server {
    process: Option<KillOnDrop>,
    wrapper: &'static [&'static str],
    /// The options for keys.
    pub(crate) key_options: Vec<String>,
    /// What the ready file says.
    ports: serde_json::Value,
    home: TempDir,
}

impl Server {
    pub(crate) fn start() -> Self {
        Self::start_under(&[])
    }

    /// `wrapper` is a command such as `prlimit`, which execs the words after it.
    pub(crate) fn start_under(wrapper: &'static [&'static str]) -> Self {
        let mut server = Self::new(wrapper);
        server.restart();
        server
    }

    /// A server that admits its own key and that of `colleague`, and lets them use RDMA.
    pub(crate) fn start_with_keys() -> Self {
        let mut server = Self::new(&[]);
        let mut key = server.flitfs("colleague");
        let ids = (
            rustix::process::geteuid().as_raw(),
            rustix::process::getegid().as_raw(),
        );
        let allowed = format!(
            "--allow-key={}={}:{}",
            key.arg("key").succeeds().trim(),
            ids.0,
            ids.1
        );
        server.key_options = vec![allowed, "--clear-rdma".into()];
        server.restart();
        server
    }

    fn new(wrapper: &'static [&'static str]) -> Self {
        let server = Self {
            process: None,
            wrapper,
            key_options: Vec::new(),
            ports: serde_json::Value::Null,
            home: public_dir(),
        };
        fs::create_dir(server.export()).unwrap();
        server
    }

    pub(crate) fn export(&self) -> PathBuf {
        self.home.path().join("export")
    }

    /// Runs a script in the exported directory itself.
    #[track_caller]
    pub(crate) fn run(&self, script: &str) -> String {
        bash(&self.export(), script).succeeds()
    }

    /// Mounts over TCP, unless the further `options` of `flitfs mount` name a transport.
    pub(crate) fn mount(&self, version: &str, options: &str) -> Mount {
        self.mount_as("me", version, options)
    }

    /// Like [`Self::mount`], with the key of `user`.
    pub(crate) fn mount_as(&self, user: &str, version: &str, options: &str) -> Mount {
        let [tcp, rdma, udp] = ["tcp_port", "rdma_port", "udp_port"].map(|it| self.port(it));
        let options = format!("--rdma-port {rdma} --udp-port {udp} {options}");
        Mount::with_command(self.flitfs(user), tcp, version, &options)
    }

    /// The command, with the key of `user`. The server has that of `me`.
    pub(crate) fn flitfs(&self, user: &str) -> Command {
        let mut command = flitfs!();
        command.env("XDG_CONFIG_HOME", self.home.path().join(user));
        command
    }

    /// Kills the server, and starts another user's on its RDMA ports.
    pub(crate) fn replace_rdma_by_stranger(&mut self) -> KillOnDrop {
        self.kill();
        let dir = self.home.path().join("stranger");
        fs::create_dir_all(dir.join("export")).unwrap();
        let mut command = flitfs!();
        command
            .args("serve export --state-dir state --ready-file ready --port 0".split(' '))
            .args("--transport tcp,roce --capture capture".split(' '))
            .arg(format!("--rdma-port={}", self.port("rdma_port")))
            .arg(format!("--udp-port={}", self.port("udp_port")))
            .current_dir(&dir)
            .stderr(Stdio::null());
        let mut process = KillOnDrop::spawn(&mut command);
        eventually(|| {
            if process.try_wait().unwrap().is_some() {
                process = KillOnDrop::spawn(&mut command);
            }
            dir.join("ready").exists().then_some(())
        });
        process
    }

    /// All that has reached the server of [`Self::replace_rdma_by_stranger`].
    pub(crate) fn strangers_capture(&self) -> Vec<u8> {
        fs::read(self.home.path().join("stranger/capture")).unwrap()
    }

    /// As `kill -9` does.
    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the server if it runs, and starts it on the same ports.
    pub(crate) fn restart(&mut self) {
        self.kill();
        let ready = self.home.path().join("ready");
        _ = fs::remove_file(&ready);
        let mut command = wrapped(self.wrapper, flitfs_path!());
        command
            .env("XDG_CONFIG_HOME", self.home.path().join("me"))
            .args("serve export --rw --no-root-squash --state-dir state".split(' '))
            .args("--ready-file ready --metrics 127.0.0.1:0 --transport tcp,roce".split(' '))
            .args(["--lease-seconds", LEASE_SECONDS])
            .arg(format!("--port={}", self.port("tcp_port")))
            .arg(format!("--rdma-port={}", self.port("rdma_port")))
            .arg(format!("--udp-port={}", self.port("udp_port")))
            .current_dir(&self.home)
            .stdout(Stdio::null())
            .stderr(append_to(&self.home.path().join("log")));
        command.args(&self.key_options);
        let mut process = KillOnDrop::spawn(&mut command);
        self.ports = eventually(|| {
            // Another test's connection may have one of the ports for a while.
            if process.try_wait().unwrap().is_some() {
                process = KillOnDrop::spawn(&mut command);
            }
            serde_json::from_slice(&fs::read(&ready).ok()?).ok()
        });
        self.process = Some(process);
    }

    /// How often a procedure of NFSv3 or an operation of NFSv4 has run since the server started.
    pub(crate) fn count(&self, name: &str) -> u64 {
        let labels = [
            format!("flitfs_calls_total{{protocol=\"nfs3\",procedure=\"{name}\"}}"),
            format!("flitfs_nfs4_operations_total{{operation=\"{name}\"}}"),
        ];
        sum(&self.metrics(), &labels)
    }

    /// How many calls have concerned a file, which leaves out those that only renew a lease.
    pub(crate) fn calls(&self) -> u64 {
        let labels = [
            "flitfs_calls_total{protocol=\"nfs3\"".into(),
            "flitfs_nfs4_operations_total{operation=\"PUTFH\"}".into(),
        ];
        sum(&self.metrics(), &labels)
    }

    fn metrics(&self) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port("metrics_port"))).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        text
    }

    /// This is 0, which asks for any free port, until the server has started.
    pub(crate) fn port(&self, name: &str) -> u16 {
        self.ports[name].as_u64().unwrap_or(0) as u16
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        print_log_on_failure("server", self.home.path());
    }
}

/// `flitfs mount` in the foreground.
pub(crate) struct Mount {
    /// The thread kills the process when the sender is dropped, or when a test has hung on the mount.
    watchdog: Option<(mpsc::Sender<()>, thread::JoinHandle<()>)>,
    home: TempDir,
}

impl Mount {
    /// Mounts the server that has `port` on loopback.
    pub(crate) fn new(port: u16, version: &str, options: &str) -> Self {
        Self::with_command(flitfs!(), port, version, options)
    }

    fn with_command(mut command: Command, port: u16, version: &str, options: &str) -> Self {
        let home = public_dir();
        let dir = home.path().join("mnt");
        fs::create_dir(&dir).unwrap();
        command
            .args(["mount", "--foreground", "--nfs-version", version])
            .args(["--transport", "tcp"])
            .args(options.split_whitespace())
            .arg(format!("nfs://127.0.0.1:{port}/"))
            .arg(&dir)
            .stderr(append_to(&home.path().join("log")));
        let mut process = KillOnDrop::spawn(&mut command);
        let mut mount = Self {
            watchdog: None,
            home,
        };
        eventually(|| {
            assert_eq!(process.try_wait().unwrap(), None);
            let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
            mounts.contains(dir.to_str().unwrap()).then_some(())
        });
        let (sender, dropped) = mpsc::channel();
        let watchdog = thread::spawn(move || {
            if dropped.recv_timeout(5 * TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                eprintln!("killing the mount on {dir:?}, as its test hangs");
            }
            drop(process);
        });
        mount.watchdog = Some((sender, watchdog));
        mount
    }

    pub(crate) fn dir(&self) -> PathBuf {
        self.home.path().join("mnt")
    }

    /// Runs a script in the mount, and returns its standard output.
    #[track_caller]
    pub(crate) fn run(&self, script: &str) -> String {
        bash(&self.dir(), script).succeeds()
    }

    pub(crate) fn python(&self) -> Python {
        Python::start(&self.dir())
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.home.path().join("log")).unwrap()
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let mut unmount = Command::new("fusermount3");
        _ = unmount.arg("-uz").arg(self.dir()).status();
        if let Some((sender, watchdog)) = self.watchdog.take() {
            drop(sender);
            watchdog.join().unwrap();
        }
        print_log_on_failure("mount", self.home.path());
        assert!(thread::panicking() || !self.log().contains("panicked"));
    }
}

/// A process that makes the system calls that it is told to. `scripts/interpreter.py` says how.
pub(crate) struct Python {
    process: KillOnDrop,
    answers: BufReader<ChildStdout>,
}

impl Python {
    fn start(dir: &Path) -> Self {
        let mut command = python(dir, include_str!("scripts/interpreter.py"));
        let mut process = KillOnDrop::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let answers = BufReader::new(process.stdout.take().unwrap());
        Self { process, answers }
    }

    /// Returns the value of the last statement of `code`, or the name of the errno that ended it.
    pub(crate) fn eval(&mut self, code: &str) -> String {
        self.begin(code);
        self.answer()
    }

    /// Runs code that must not fail, and whose last statement has no value.
    #[track_caller]
    pub(crate) fn exec(&mut self, code: &str) {
        assert_eq!(self.eval(code), "None", "{code}");
    }

    /// Starts `code`, whose result is the next [`Self::answer`].
    pub(crate) fn begin(&mut self, code: &str) {
        let stdin = self.process.stdin.as_mut().unwrap();
        writeln!(stdin, "{}", serde_json::Value::from(code)).unwrap();
    }

    pub(crate) fn answer(&mut self) -> String {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    /// Returns once the process is waiting for the mount's answer to a request.
    #[track_caller]
    pub(crate) fn wait_until_blocked(&self) {
        let wchan = format!("/proc/{}/wchan", self.pid().as_raw_pid());
        let is_in_fuse = |it: &str| it.contains("request_wait_answer") || it.contains("fuse");
        eventually(|| is_in_fuse(&fs::read_to_string(&wchan).unwrap()).then_some(()));
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn exit_status(&mut self) -> ExitStatus {
        eventually(|| self.process.try_wait().unwrap())
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }
}

/// A command that runs `script` in `dir`, stops at its first failure, and finds the lab's tools.
fn bash(dir: &Path, script: &str) -> Command {
    let lab_dir = env::var("LAB_DIR").unwrap_or("/var/tmp/flitfs-lab".into());
    let prelude = include_str!("../lab/scripts/prelude.sh");
    let mut command = Command::new("bash");
    command
        .args(["-c", &format!("{prelude}\ncd \"$0\"\n{script}")])
        .arg(dir)
        .env("PATH", format!("{lab_dir}/tools/bin:/usr/bin:/usr/sbin"))
        .env("PROJECT", env!("CARGO_MANIFEST_DIR"));
    command
}

/// A command that runs a Python program, whose one argument is `dir`.
pub(crate) fn python(dir: &Path, program: &str) -> Command {
    let mut command = Command::new("/usr/bin/python3");
    command.args(["-I", "-c", program]).arg(dir);
    command
}

fn public_dir() -> TempDir {
    let mut builder = tempfile::Builder::new();
    builder.permissions(fs::Permissions::from_mode(0o755));
    let tmp = env::temp_dir().canonicalize().unwrap();
    builder.tempdir_in(tmp).unwrap()
}

fn append_to(log: &Path) -> fs::File {
    let mut options = fs::File::options();
    options.create(true).append(true).open(log).unwrap()
}

fn print_log_on_failure(whose: &str, home: &Path) {
    if thread::panicking() {
        let log = fs::read_to_string(home.join("log")).unwrap_or_default();
        eprintln!("---- the {whose}'s log ----\n{log}");
    }
}

/// The sum of the metrics whose lines begin with one of `labels`.
fn sum(metrics: &str, labels: &[String]) -> u64 {
    let is_wanted = |line: &&str| labels.iter().any(|it| line.starts_with(it));
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    metrics.lines().filter(is_wanted).map(value).sum()
}

/// This bounds the grace period after a restart, yet a client on a busy machine keeps its lease.
const LEASE_SECONDS: &str = "15";
