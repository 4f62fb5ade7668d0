//! A directory for a server, and `flitfs serve` as a process in it.

use std::fs::{self, File};
use std::process::Command;
use std::thread;

use flitfs_test_support::{KillOnDrop, eventually, flitfs};
use tempfile::TempDir;

/// A directory for a server's export, state, ready file and log.
pub(crate) struct Home(pub(crate) TempDir);

/// A running server, killed when dropped.
#[derive(Debug)]
pub(crate) struct Server(pub(crate) KillOnDrop);

pub(crate) const EXPORT: &str = "the\x1bexport";

impl Home {
    pub(crate) fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join(EXPORT)).unwrap();
        Self(home)
    }

    /// Returns the server once it is ready, or what it said before it failed.
    pub(crate) fn serve(&self, options: &[&str]) -> Result<Server, String> {
        self.serve_with(flitfs!(), options)
    }

    /// `flitfs` is the command line up to the subcommand.
    pub(crate) fn serve_with(
        &self,
        mut flitfs: Command,
        options: &[&str],
    ) -> Result<Server, String> {
        let ready = self.0.path().join("ready");
        let _ = fs::remove_file(&ready);
        let ports = ["--port", "--rdma-port", "--udp-port"].into_iter();
        flitfs
            .current_dir(&self.0)
            .args(["serve", "--state-dir", "state", "--ready-file", "ready"])
            .args((!options.contains(&"--exports")).then_some(EXPORT))
            .args(options)
            .args(
                ports
                    .filter(|port| !options.contains(port))
                    .map(|port| format!("{port}=0")),
            )
            .stderr(File::create(self.0.path().join("log")).unwrap());
        let mut server = Server(KillOnDrop::spawn(&mut flitfs));
        eventually(|| {
            if ready.exists() {
                return Some(Ok(()));
            }
            assert!(!server.0.try_wait().unwrap()?.success());
            Some(Err(self.read("log")))
        })?;
        Ok(server)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// The port that the ready file has under `name`.
    pub(crate) fn port(&self, name: &str) -> u16 {
        let ready: serde_json::Value = serde_json::from_str(&self.read("ready")).unwrap();
        ready[name].as_u64().unwrap() as u16
    }

    /// The TCP, RDMA and UDP ports in the ready file.
    pub(crate) fn ports(&self) -> [Option<u16>; 3] {
        let ready = self.read("ready");
        let mut values = ready.split([':', ',', '}']).skip(1).step_by(2);
        [(); 3].map(|()| values.next().unwrap().parse().ok())
    }
}

impl Server {
    /// The number after `name` in one of the process's files in `/proc`.
    pub(crate) fn figure(&self, file: &str, name: &str) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.0.id())).unwrap();
        let (_, rest) = text.split_once(name).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if thread::panicking()
            && let Ok(log) = fs::read_to_string(self.0.path().join("log"))
        {
            eprintln!("the server's log:\n{log}");
        }
    }
}
