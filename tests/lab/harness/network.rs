//! Two network namespaces, for tests that need faults on the way but no guest.

use std::path::Path;
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, thread};

use flitfs_test_support::KillOnDrop;
use tempfile::TempDir;

use super::{Checked, FLITFS, User, shell};

/// A client's network namespace and a server's, wired together, with no guest.
pub(crate) struct Network {
    /// The names of the client's namespace and the server's.
    names: [String; 2],
    dir: TempDir,
    servers: Vec<KillOnDrop>,
}

impl Network {
    pub(crate) const CLIENT: &'static str = "10.78.0.1";
    pub(crate) const SERVER: &'static str = "10.78.0.2";

    pub(crate) fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let pid = process::id();
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let network = Self {
            names: ["client", "server"].map(|end| format!("flitfs-test-{pid}-{end}-{number}")),
            dir: TempDir::new().unwrap(),
            servers: Vec::new(),
        };
        let [client, server] = &network.names;
        let script = format!(
            "ip netns add {client}; ip netns add {server}
            ip -n {client} link add eth0 type veth peer name eth0 netns {server}"
        );
        super::host_script(network.dir(), &script);
        let up =
            |ip| format!("ip address add {ip}/24 dev eth0; ip link set lo up; ip link set eth0 up");
        network.on_client(&up(Self::CLIENT));
        network.on_server(&up(Self::SERVER));
        network
    }

    /// Where all commands run.
    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    #[track_caller]
    pub(crate) fn on_client(&self, script: &str) {
        self.run(0, script);
    }

    #[track_caller]
    pub(crate) fn on_server(&self, script: &str) {
        self.run(1, script);
    }

    /// Serves a new directory `name`, which holds a file of that name, and logs to `name.log`.
    pub(crate) fn serve(&mut self, name: &str, arguments: &str) {
        super::write_pattern(&self.dir().join(name).join(name), 100_000);
        let line =
            format!("serve {name} --state-dir {name}.state --ready-file {name}.ready {arguments}");
        let log = fs::File::create(self.dir().join(format!("{name}.log"))).unwrap();
        let mut command = self.command(1, FLITFS);
        command
            .args(line.split(' '))
            .stdout(Stdio::null())
            .stderr(log);
        self.servers.push(KillOnDrop::spawn(&mut command));
        self.on_server(&format!(
            "await test -e {name}.ready || {{ cat {name}.log; false; }}"
        ));
    }

    /// `flitfs` with the words of `line`, at the client's end.
    pub(crate) fn client(&self, line: &str) -> Command {
        let mut command = self.command(0, FLITFS);
        command.args(line.split(' '));
        command
    }

    #[track_caller]
    fn run(&self, end: usize, script: &str) {
        self.command(end, "sh")
            .args(["-c", &shell(User::Root, script)])
            .succeeds();
    }

    fn command(&self, end: usize, program: &str) -> Command {
        let mut command = Command::new("ip");
        command
            .args(["netns", "exec", &self.names[end], program])
            .current_dir(self.dir());
        command
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.servers.clear();
        for name in &self.names {
            let deleted = Command::new("ip").args(["netns", "del", name]).status();
            assert!(thread::panicking() || deleted.unwrap().success());
        }
    }
}
