//! The ways out of the export, and into the state directory.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use flitfs_nfs::v3::Handle;
use flitfs_nfs::v4::Status;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::calls::{Call, ESCAPE, Target};
use super::client::Client;
use super::on_every_route;
use super::sandbox::{Sandbox, targets};

#[test]
fn dots_and_slashes_lead_nowhere() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        symlink("../outside", sandbox.path("export/escape")).unwrap();
        let (_server, client) = sandbox.start(route);
        let before = [sandbox.snapshot("outside"), sandbox.snapshot("export")];

        let above = client.lookup(client.root, "..");
        let expected = match route.version {
            super::Version::V3 => Ok(client.root),
            _ => Err(Status::NOENT),
        };
        assert_eq!(above, expected);
        assert_eq!(client.lookup(client.find("own"), ".."), Ok(client.root));

        let absolute = sandbox.path("outside/file");
        for name in [
            "..",
            "..\0",
            "../",
            "../outside/file",
            "../outside/empty",
            "../outside/new",
            "own/../../outside/file",
            "escape/file",
            "escape/",
            absolute.to_str().unwrap(),
        ] {
            let is_checked_above = |call: &Call| (call.label, name) == ("LOOKUP", "..");
            let target = client.target(client.root, name);
            assert_refused(&client, target, |it| it.takes_name && !is_checked_above(it));
        }
        let escape = client.target(client.find("escape"), "file");
        assert_refused(&client, escape, |call| call.takes_name);
        assert_eq!(
            [sandbox.snapshot("outside"), sandbox.snapshot("export")],
            before
        );
    });
}

#[test]
fn a_symlink_that_is_swapped_in_is_not_followed() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        let stage = sandbox.path("export/stage");
        fs::create_dir(&stage).unwrap();
        let (_server, client) = sandbox.start(route);
        let before = sandbox.snapshot("outside");
        let dir = client.find("stage");
        let swaps = AtomicUsize::new(0);
        thread::scope(|scope| {
            let calls = scope.spawn(|| {
                let client = client;
                while swaps.load(Relaxed) < SWAPS_MIN {
                    for (name, call) in NAMES
                        .iter()
                        .flat_map(|name| client.calls().iter().map(move |call| (name, call)))
                    {
                        // Any outcome will do. It is the replies and `outside` that are checked.
                        if let Ok(swapped) = client.lookup(dir, name) {
                            _ = (call.run)(&client, client.target(swapped, "file"));
                        }
                        if call.takes_name {
                            _ = (call.run)(&client, client.target(dir, name));
                        }
                    }
                }
            });
            while !calls.is_finished() {
                swap(&stage, swaps.fetch_add(1, Relaxed) + 1);
                // This leaves the server time to act on each state of the names.
                thread::sleep(Duration::from_micros(100));
            }
        });
        assert_eq!(sandbox.snapshot("outside"), before);
    });
}

const NAMES: [&str; 2] = ["file", "dir"];
const SWAPS_MIN: usize = 400;

/// Puts a symlink to `outside` in place of each name if `round` is odd, and else the real thing.
fn swap(stage: &Path, round: usize) {
    for name in NAMES {
        let next = stage.join(format!("{name}-{round}"));
        match (round % 2, name) {
            (0, "file") => fs::write(&next, "ordinary"),
            (0, _) => fs::create_dir(&next),
            (_, "file") => symlink(ESCAPE, &next),
            _ => symlink(Path::new(ESCAPE).parent().unwrap(), &next),
        }
        .unwrap();
        // The client may have removed the name, and may be filling the directory that had it.
        _ = renameat_with(CWD, &next, CWD, stage.join(name), RenameFlags::EXCHANGE)
            .or_else(|_| rustix::fs::rename(&next, stage.join(name)));
        _ = fs::remove_file(&next).or_else(|_| fs::remove_dir_all(&next));
    }
}

#[test]
fn a_directory_that_is_moved_out_is_stale_with_all_in_it() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        sandbox.populate("export/leaving/inner");
        let (_server, client) = sandbox.start(route);
        let [file, link, names @ ..] = targets(&client, "leaving/inner");
        let top = client.target(client.find("leaving"), "inner");
        // The READ leaves the file open in the server.
        let read = client.calls().iter().find(|call| call.label == "READ");
        (read.unwrap().run)(&client, file).unwrap();

        fs::rename(sandbox.path("export/leaving"), sandbox.path("export-left")).unwrap();
        sandbox.make_secret("export-left/inner");
        let before = sandbox.snapshot("export-left");
        assert_all_fail_with(&client, names.into_iter().chain([top]), &[Status::STALE]);
        // The back end trusts for 10 ms that an open file is still inside the export.
        thread::sleep(Duration::from_millis(11));
        assert_all_fail_with(&client, [file, link], &[Status::STALE]);
        assert_eq!(sandbox.snapshot("export-left"), before);
    });
}

#[test]
fn altered_handles_and_those_of_other_exports_reach_nothing() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        let [sibling] = sandbox.handles_from_another_server("outside", ["file"]);
        let of_the_parent = sandbox
            .handles_from_another_server(".", [".", "outside", "outside/file", "export/own/file"]);
        let (_server, client) = sandbox.start(route);
        let before = [sandbox.snapshot("outside"), sandbox.snapshot("export")];

        // Our header and MAC around the id of a file outside.
        let ours = client.find("own/file");
        let ours = ours.as_bytes();
        let theirs = sibling.as_bytes();
        let id = &theirs[5..theirs.len() - 12];
        let mac = &ours[ours.len() - 12..];
        let spliced = [&ours[..5], id, mac].concat();
        let longer = [ours, &[0]].concat();
        let altered = [&spliced, &longer, &ours[..ours.len() - 1], &[]];
        let altered = altered.map(|bytes| Handle::new(bytes).unwrap());
        let handles = altered.into_iter().chain(of_the_parent).chain([sibling]);
        let targets = handles.map(|handle| client.target(handle, "file"));
        assert_all_fail_with(&client, targets, &[Status::STALE, Status::BADHANDLE]);

        for index in 0..ours.len() {
            let mut bytes = ours.to_vec();
            bytes[index] ^= 1 << (index % 8);
            let target = client.target(Handle::new(&bytes).unwrap(), "");
            assert_refused(&client, target, |call| call.label == "GETATTR");
        }
        assert_eq!(
            [sandbox.snapshot("outside"), sandbox.snapshot("export")],
            before
        );
    });
}

#[test]
fn a_state_directory_in_the_export_is_out_of_reach_even_with_its_handle() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        let state = "export/above/state";
        sandbox.populate(state);
        drop(sandbox.serve(route.builder(), "export", state));
        let [dir, key, file] = sandbox.handles_from_another_server(
            "export",
            ["above/state", "above/state/key", "above/state/file"],
        );
        fs::hard_link(sandbox.path(state).join("key"), sandbox.path("export/key")).unwrap();
        symlink("above/state", sandbox.path("export/escape")).unwrap();
        sandbox.make_secret(state);
        let server = sandbox.serve(route.builder(), "export", state);
        let client = Client::connect(&server, route);
        let before = sandbox.snapshot("export");

        let above = client.find("above");
        for (dir, name) in [
            (above, "state"),
            (above, "state/key"),
            (client.root, "key"),
            (client.root, ".flitfs"),
            (client.find("escape"), "key"),
        ] {
            assert_refused(&client, client.target(dir, name), |call| call.takes_name);
        }
        let moves = |call: &Call| call.label.starts_with("RE") && call.takes_name;
        assert_refused(&client, client.target(client.root, "above"), moves);
        for listing in client
            .calls()
            .iter()
            .filter(|it| it.label.starts_with("READDIR"))
        {
            (listing.run)(&client, client.target(above, "")).unwrap();
        }
        let stolen = [dir, key, file].map(|handle| client.target(handle, "key"));
        assert_all_fail_with(&client, stolen, &[Status::STALE, Status::ACCESS]);
        assert_eq!(sandbox.snapshot("export"), before);
    });
}

#[track_caller]
fn assert_refused(client: &Client, target: Target, wanted: impl Fn(&Call) -> bool) {
    for call in client.calls().iter().filter(|call| wanted(call)) {
        let outcome = (call.run)(client, target);
        assert!(outcome.is_err(), "{} {:?}", call.label, target.name);
    }
}

#[track_caller]
fn assert_all_fail_with<'a>(
    client: &Client,
    targets: impl IntoIterator<Item = Target<'a>>,
    statuses: &[Status],
) {
    for target in targets {
        for call in client.calls() {
            let outcome = (call.run)(client, target);
            let is_refused = outcome.is_err_and(|status| statuses.contains(&status));
            assert!(is_refused, "{} {target:?}: {outcome:?}", call.label);
        }
    }
}
