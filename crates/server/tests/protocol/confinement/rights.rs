//! Read-only exports, squashed root and supplementary groups, on a real directory.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};

use flitfs_nfs::v4::Status;
use flitfs_server::{Squash, User};

use super::calls::Effect;
use super::client::Client;
use super::on_every_route;
use super::sandbox::{Sandbox, targets};
use crate::harness::{ALICE, BOB, STAFF, user, write_call};
use crate::v4::harness::write;

#[test]
fn a_read_only_export_changes_in_no_way() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        sandbox.populate("export/dir");
        let server = sandbox.serve(route.builder().writable(false), "export", "state");
        let mut client = Client::connect(&server, route);
        client.claim(user(0), &[]);
        let before = sandbox.snapshot("export");
        let targets = targets(&client, "dir");
        for call in client.calls() {
            let outcomes = targets.map(|target| (call.run)(&client, target));
            let is_refused = outcomes.contains(&Err(Status::ROFS)) && !outcomes.contains(&Ok(()));
            let changes = call.effect == Effect::Changes;
            assert_eq!(is_refused, changes, "{}: {outcomes:?}", call.label);
        }
        assert_eq!(sandbox.snapshot("export"), before);
    });
}

#[test]
fn root_is_squashed_and_only_a_member_has_the_rights_of_a_group() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        sandbox.populate("export/dir");
        sandbox.chmod("export/own/file", 0o666);
        // Only root can give files away.
        let is_root = User::current().uid == 0;
        let (owner, group) = if is_root {
            (ALICE, STAFF)
        } else {
            (User::current().uid, User::current().gid)
        };
        for (name, mode) in [("", 0o770), ("empty", 0o770), ("file", 0o660)] {
            let path = format!("export/dir/{name}");
            lchown(sandbox.path(&path), Some(owner), Some(group)).unwrap();
            sandbox.chmod(&path, mode);
        }
        sandbox.chmod("export", 0o755);
        sandbox.chmod("export/own", 0o755);
        let builder = route
            .builder()
            .squash(Squash::Root)
            .squash_to(user(SQUASHED));
        let server = sandbox.serve(builder, "export", "state");
        let mut client = Client::connect(&server, route);
        let mut groups: Vec<_> = (80_000..80_016).collect();
        groups[15] = group;
        client.claim(user(BOB), &groups);
        let [file, _, names @ ..] = targets(&client, "dir");

        let before = sandbox.snapshot("export");
        // Squashing root also drops the groups that it claims.
        for (caller, groups) in [(0, &groups[..]), (BOB, &groups[..15]), (BOB, &[0])] {
            client.claim(user(caller), groups);
            for call in client
                .calls()
                .iter()
                .filter(|it| it.effect != Effect::Describes)
            {
                for target in names.into_iter().chain([file]) {
                    let outcome = (call.run)(&client, target);
                    assert!(outcome.is_err(), "{} by {caller}", call.label);
                }
            }
        }
        assert_eq!(sandbox.snapshot("export"), before);

        let run = |client: &Client, labels: &[&str], target| {
            let call = client.calls().iter().find(|it| labels.contains(&it.label));
            (call.unwrap().run)(client, target).unwrap();
        };
        let creator_of = |path| fs::metadata(sandbox.path(path)).map(|it| it.uid()).unwrap();
        let (mkdir, [.., new]) = (["MKDIR", "CREATE directory"], names);
        client.claim(user(BOB), &groups);
        run(&client, &["READ"], file);
        run(&client, &["WRITE"], file);
        run(&client, &mkdir, new);
        assert_eq!(
            creator_of("export/dir/new"),
            if is_root { BOB } else { owner }
        );

        sandbox.chmod("export", 0o777);
        client.claim(user(0), &[]);
        run(&client, &mkdir, client.target(client.root, "new"));
        assert_eq!(
            creator_of("export/new"),
            if is_root { SQUASHED } else { owner }
        );
    });
}

/// A root server takes on the caller's identity to append, which must not disturb an RDMA device.
#[test]
fn a_squashed_root_can_append_and_its_connection_lives_on() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        sandbox.chmod("export/own/file", 0o666);
        let server = sandbox.serve(route.builder().squash(Squash::Root), "export", "state");
        let mut client = Client::connect(&server, route);
        let file = client.find("own/file");
        client.claim(user(0), &[]);
        for offset in [8, 9] {
            let written = match route.version {
                super::Version::V3 => client.v3(write_call(file, offset, b"!")),
                _ => client.v4(file, write(offset, b"!")),
            };
            assert_eq!(written, Ok(()));
        }
        assert_eq!(*client.session.connection.rpc.connections().borrow(), 1);
        let contents = fs::read(sandbox.path("export/own/file"));
        assert_eq!(contents.unwrap(), b"ordinary!!");
    });
}

const SQUASHED: u32 = 70_003;
