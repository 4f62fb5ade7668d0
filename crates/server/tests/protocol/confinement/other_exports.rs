//! One export of a server as a way into another.

use std::fs;
use std::net::Ipv4Addr;

use flitfs_server::fs::SharedState;
use flitfs_server::{Exports, Server, User};

use super::client::Client;
use super::sandbox::Sandbox;
use super::{device_address, on_every_route};

#[test]
fn a_writable_export_opens_neither_a_read_only_one_nor_another_hosts() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        sandbox.populate("archive");
        let us = device_address().unwrap_or(Ipv4Addr::LOCALHOST.into());
        let exports = |guest: &str| {
            let line = |dir, host: &str, options| {
                let dir = sandbox.path(dir).canonicalize().unwrap();
                format!(
                    "{} {host}(insecure,no_root_squash,{options})\n",
                    dir.display()
                )
            };
            let lines = [
                line("export", &us.to_string(), "rw,fsid=0"),
                line("archive", &us.to_string(), "ro"),
                line("outside", guest, "rw"),
            ];
            fs::write(sandbox.path("exports"), lines.concat()).unwrap();
            Exports::read(sandbox.path("exports")).unwrap()
        };
        let state = SharedState::open(Some(&sandbox.path("state"))).unwrap();
        let builder = Server::builder().any_ports().listen(us).rpcbind_port(0);
        let builder = builder.transports([route.transport, flitfs_server::Transport::Tcp]);
        let server = builder.start_exports(&exports(&us.to_string()), state);
        let server = server.unwrap();
        let mounter = crate::harness::Client::connect(&server).user(User::current().uid, &[]);
        let [archive, outside] = ["archive", "outside"].map(|dir| {
            let path = sandbox.path(dir).canonicalize().unwrap();
            let dir = mounter.mount(path.to_str().unwrap()).unwrap();
            let file = mounter.lookup(dir, "file").unwrap();
            [(file, "new"), (dir, "file"), (dir, "empty"), (dir, "new")]
        });
        server.reload(&exports("192.0.2.9")).unwrap();

        let client = Client::connect(&server, route);
        let before = [sandbox.snapshot("archive"), sandbox.snapshot("outside")];
        for call in client.calls() {
            for (handle, name) in outside {
                let outcome = (call.run)(&client, client.target(handle, name));
                assert!(outcome.is_err(), "{}", call.label);
            }
            // Reading from the archive is allowed, and so is copying from it.
            for (handle, name) in archive {
                _ = (call.run)(&client, client.target(handle, name));
            }
        }
        assert_eq!(
            [sandbox.snapshot("archive"), sandbox.snapshot("outside")],
            before
        );
    });
}
