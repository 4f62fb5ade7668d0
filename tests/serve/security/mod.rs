//! Keys, certificates and Kerberos, with the command at both ends. `tests/lab` has them beside Linux.

mod certificates;
mod clear_rdma;
mod kerberos;
mod keys;
mod relay;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use flitfs_rpc::client::{Client, Config, TlsConfig};
use flitfs_rpc::tls::{self, KeyDirectory, PublicKey};
use flitfs_test_support::{Checked, eventually, flitfs, pattern};

use crate::home::{EXPORT, Home, Server};
use crate::raw_rpc::procedure;

/// A server's home, whose export has `secret` for the serving user alone, and `data` for everybody.
fn home() -> Home {
    let home = Home::new();
    let export = home.path(EXPORT);
    fs::set_permissions(&export, PermissionsExt::from_mode(0o777)).unwrap();
    fs::write(export.join("secret"), "secret").unwrap();
    fs::set_permissions(export.join("secret"), PermissionsExt::from_mode(0o600)).unwrap();
    fs::write(export.join("data"), pattern(DATA_BYTES)).unwrap();
    home
}

/// Users are told apart by their configuration directories. The server's is that of `me`.
impl Home {
    fn as_user(&self, user: &str) -> Command {
        let mut command = flitfs!();
        command
            .current_dir(self.root())
            .env("XDG_CONFIG_HOME", self.path(user));
        command
    }

    /// A client command, in whose `line` `@` stands for the server.
    fn client(&self, user: &str, line: &str) -> Command {
        self.client_at(self.port("tcp_port"), user, line)
    }

    fn client_at(&self, port: u16, user: &str, line: &str) -> Command {
        let mut command = self.as_user(user);
        command.args(
            line.replace('@', &format!("nfs://localhost:{port}"))
                .split(' '),
        );
        command
    }

    fn serve_as(&self, user: &str, options: &str) -> Result<Server, String> {
        self.serve_with(
            self.as_user(user),
            &Vec::from_iter(options.split_whitespace()),
        )
    }

    /// Starts a server on the TCP port that the last one had, which another test may hold for a while.
    fn serve_again(&self, port: u16, start: impl Fn(&str) -> Result<Server, String>) -> Server {
        eventually(|| start(&format!("--port {port}")).ok())
    }

    fn keys_of(&self, user: &str) -> KeyDirectory {
        KeyDirectory::new(self.path(user).join("flitfs"))
    }

    fn key_of(&self, user: &str) -> PublicKey {
        self.keys_of(user).key().unwrap().public()
    }

    /// An RPC connection over TLS, with the key of `user`.
    async fn connect_as(&self, user: &str) -> Client {
        let own = self.keys_of(user).key().unwrap();
        let tls = Some(TlsConfig {
            client: tls::Client::with_key(&own, vec![self.key_of("me")]),
            null: procedure::<flitfs_nfs::v3::Null>(),
        });
        let (addr, config) = self.endpoint(flitfs_rpc::Transport::Tcp);
        Client::connect(addr, Config { tls, ..config })
            .await
            .unwrap()
    }

    /// Copies `data` down and up again with these `options`, and compares both copies.
    #[track_caller]
    fn copies_both_ways(&self, command: impl Fn(&str) -> Command, options: &str) {
        let copies = [self.path("down"), self.path(EXPORT).join("up")];
        command(&format!("cp @/data down {options}")).succeeds();
        command(&format!("cp down @/up {options}")).succeeds();
        for copy in copies {
            assert!(fs::read(&copy).unwrap() == pattern(DATA_BYTES), "{copy:?}");
            fs::remove_file(copy).unwrap();
        }
    }
}

#[track_caller]
fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// Whether `bytes` hold the start of `data`, or a piece from its middle.
fn holds_data(bytes: &[u8]) -> bool {
    let data = pattern(DATA_BYTES);
    let pieces = [0, DATA_BYTES / 2].map(|at| &data[at..][..16]);
    bytes.windows(16).any(|it| pieces.contains(&it))
}

/// More than one call can carry, and not a whole number of words.
const DATA_BYTES: usize = (1 << 20) + 70_001;
