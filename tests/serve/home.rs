//! A directory for a server, and `flitfs serve` as a process in it.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::thread;

use flitfs_rpc::Transport;
use flitfs_rpc::client::Config;
use flitfs_test_support::{Checked, KillOnDrop, eventually, flitfs, flitfs_path, wrapped};
use rustix::process::{Pid, Signal, getegid, geteuid, kill_process};
use tempfile::TempDir;

use crate::raw_rpc::connect;

/// A temporary directory for a server's export, state, ready file and log. If the test fails, the
/// log is printed.
pub(crate) struct Home {
    /// The canonical path, which is how the server names the directories of an exports file.
    root: PathBuf,
    _dir: TempDir,
}

impl Home {
    pub(crate) fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        fs::create_dir(root.join(EXPORT)).unwrap();
        Self { root, _dir: dir }
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Starts a server, and returns it once it is ready, or its log if it fails.
    ///
    /// It serves [`EXPORT`] on free ports, unless `options` name an exports file or a port.
    pub(crate) fn serve(&self, options: &[&str]) -> Result<Server, String> {
        self.serve_with(flitfs!(), options)
    }

    /// Like [`Self::serve`], where `flitfs` is the command line up to the subcommand.
    pub(crate) fn serve_with(
        &self,
        mut flitfs: Command,
        options: &[&str],
    ) -> Result<Server, String> {
        let ready = self.path("ready");
        let _ = fs::remove_file(&ready);
        flitfs
            .current_dir(&self.root)
            .args(["serve", "--state-dir", "state", "--ready-file", "ready"])
            .stderr(File::create(self.path("log")).unwrap());
        if !options.contains(&"--exports") {
            flitfs.arg(EXPORT);
        }
        flitfs.args(options);
        for port in ["--port", "--rdma-port", "--udp-port"] {
            if !options.contains(&port) {
                flitfs.arg(format!("{port}=0"));
            }
        }

        let mut server = Server(KillOnDrop::spawn(&mut flitfs));
        eventually(|| {
            if ready.exists() {
                return Some(Ok(()));
            }
            let status = server.0.try_wait().unwrap()?;
            assert!(!status.success());
            Some(Err(self.read("log")))
        })?;
        Ok(server)
    }

    /// Serves as an ordinary user, who may not open files by handle, with 1,024 descriptors and
    /// 512 MiB for the heap and stacks.
    pub(crate) fn serve_confined(&self) -> Server {
        let data_limit = format!("--data={}", 512 << 20);
        let mut wrapper = vec!["prlimit", "--nofile=1024", &data_limit];
        if geteuid().is_root() {
            fs::set_permissions(&self.root, Permissions::from_mode(0o777)).unwrap();
            wrapper.extend("setpriv --reuid=65534 --regid=65534 --clear-groups".split(' '));
        }
        let mut flitfs = wrapped(&wrapper, flitfs_path!());
        flitfs.arg("--verbose");
        self.serve_with(flitfs, &[]).unwrap()
    }

    /// How many searches of the export a server of [`Self::serve_confined`] has finished.
    pub(crate) fn searches(&self) -> usize {
        self.read("log").matches("searched the export").count()
    }

    /// The port that the ready file has under `name`.
    pub(crate) fn port(&self, name: &str) -> u16 {
        self.port_if_served(name).expect("the port is served")
    }

    /// The TCP, RDMA and UDP ports in the ready file.
    pub(crate) fn ports(&self) -> [Option<u16>; 3] {
        ["tcp_port", "rdma_port", "udp_port"].map(|name| self.port_if_served(name))
    }

    fn port_if_served(&self, name: &str) -> Option<u16> {
        let ready: serde_json::Value = serde_json::from_str(&self.read("ready")).unwrap();
        ready[name].as_u64().map(|port| port as u16)
    }

    /// The address and the settings with which an RPC client reaches the server over `transport`.
    pub(crate) fn endpoint(&self, transport: Transport) -> (SocketAddr, Config) {
        let mut config = Config {
            transport,
            udp_port: self.port_if_served("udp_port").unwrap_or(0),
            ..Config::default()
        };
        config.opa.udp_port = self.port_if_served("opa_port").unwrap_or(0);
        let port = match transport {
            Transport::Rdma(_) => self.port("rdma_port"),
            _ => self.port("tcp_port"),
        };
        ((Ipv4Addr::LOCALHOST, port).into(), config)
    }

    /// `flitfs status` for this home's server.
    pub(crate) fn status(&self) -> Command {
        let mut command = flitfs!();
        command
            .args(["status", "--state-dir"])
            .arg(self.path("state"));
        command
    }

    /// What `flitfs status --json` says of this home's server.
    pub(crate) fn status_json(&self) -> serde_json::Value {
        let all: serde_json::Value =
            serde_json::from_str(&self.status().arg("--json").succeeds()).unwrap();
        assert_eq!(all["servers"].as_array().unwrap().len(), 1);
        all["servers"][0].clone()
    }

    /// The whole response of the `--metrics` port to a GET of `path`.
    pub(crate) fn http_get(&self, path: &str) -> String {
        self.http_request(&format!("GET {path} HTTP/1.1\r\n\r\n"))
    }

    /// The whole response of the `--metrics` port to `request`, which need not be valid.
    pub(crate) fn http_request(&self, request: &str) -> String {
        let mut stream = connect(self.port("metrics_port"));
        stream.write_all(request.as_bytes()).unwrap();
        io::read_to_string(stream).unwrap()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if thread::panicking()
            && let Ok(log) = fs::read_to_string(self.path("log"))
        {
            eprintln!("the server's log:\n{log}");
        }
    }
}

/// A running server, which is killed when this is dropped.
#[derive(Debug)]
pub(crate) struct Server(KillOnDrop);

impl Server {
    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub(crate) fn has_exited(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub(crate) fn wait(&mut self) -> ExitStatus {
        self.0.wait().unwrap()
    }

    /// Stops the server with SIGTERM, and asserts that it exits with status 0.
    pub(crate) fn stop(mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait().success());
    }

    /// The path of `file` in the process's directory in `/proc`.
    pub(crate) fn proc_path(&self, file: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/{}", self.0.id())).join(file)
    }

    /// The number that follows `label` in one of the process's files in `/proc`.
    pub(crate) fn proc_number(&self, file: impl AsRef<Path>, label: &str) -> u64 {
        let text = fs::read_to_string(self.proc_path(file)).unwrap();
        let (_, rest) = text.split_once(label).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }
}

/// The `UID:GID` of this process, as `--squash-to` takes it.
pub(crate) fn own_user() -> String {
    format!("{}:{}", geteuid().as_raw(), getegid().as_raw())
}

/// The name of the exported directory. It holds a control character, which messages must escape.
pub(crate) const EXPORT: &str = "the\x1bexport";
