//! Exports on FUSE file systems and on clones of a disk, and FUSE mounts inside an export.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use flitfs_nfs::v3::{self, Handle, Status};
use flitfs_nfs::v4;
use flitfs_server::fs::{LocalFs, PrivateMounts, SharedState, StateDir};
use flitfs_server::{Exports, Server, Transport};
use flitfs_test_support::{Checked, KillOnDrop, is_rerun_under, wait_until};

use crate::harness::{ALICE, BOB, Client, builder};
use crate::v4::harness::{Connection, Session, fh};

/// Each test runs in a process of its own, whose `/mnt` and `/var/lib` are empty and private.
macro_rules! tests_with_mounts {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root, a C compiler and libfuse3-dev"]
        fn $name() {
            if is_rerun_with_private_mounts() $body
        }
    )*};
}

tests_with_mounts! {
    fn file_systems_without_a_uuid_have_fsids_of_their_own_that_last() {
        let fsids = |order: [&str; 2]| {
            let outer = order.map(|name| Fuse::mount(name, "allow_other"));
            sh("mkdir -p a.src/in b.src/in");
            let inner = ["a/in", "b/in"].map(|name| Fuse::mount(name, "allow_other"));
            let fsids = exported_fsids(&order, &["a", "b", "a/in", "b/in"]);
            drop((inner, outer));
            fsids
        };
        let first = fsids(["a", "b"]);
        assert_eq!(HashSet::<&u64>::from_iter(&first).len(), 4, "{first:x?}");
        assert_eq!(fsids(["b", "a"]), first);
    }

    fn clones_of_a_disk_have_different_fsids_and_the_first_fsid_lasts() {
        sh(MOUNT_CLONES);
        let alone = exported_fsids(&["a"], &["a"]);
        sh("mkdir view; mount --bind a view");
        let fsids = exported_fsids(&["a", "b", "view"], &["a", "b", "view"]);
        assert_eq!([fsids[0], fsids[2]], [alone[0]; 2]);
        assert_ne!(fsids[1], fsids[0]);
        sh("umount view a b; mount -o loop b.img b; mount -o loop a.img a");
        assert_eq!(exported_fsids(&["b", "a"], &["a", "b"]), fsids[..2]);
    }

    fn a_handle_of_one_fuse_export_is_worthless_on_another() {
        let _mounts = ["a", "b"].map(|name| Fuse::mount(name, "allow_other"));
        assert_handles_stay_apart();
    }

    fn a_cloned_disk_gets_new_state_and_a_moved_disk_keeps_its_state() {
        sh(MOUNT_CLONES);
        let file = assert_handles_stay_apart();
        sh("umount a; mkdir moved; mount -o loop a.img moved");
        assert_eq!(text(&serve("moved", PrivateMounts::Refuse).1, file), Ok("a\n".into()));
        assert_eq!(text(&serve("b", PrivateMounts::Refuse).1, file), Err(Status::STALE));
    }

    fn nothing_is_written_beneath_a_mountpoint_export_as_its_disk_goes() {
        sh("mkdir -p outer/inner disk");
        let (server, client) = serve_text(
            "/mnt/outer 127.0.0.1(insecure,rw,no_root_squash,crossmnt)
             /mnt/outer/inner 127.0.0.1(insecure,rw,no_root_squash,mountpoint)",
        );
        let outer = client.mount("/mnt/outer").unwrap();
        thread::scope(|scope| {
            let mounter = scope.spawn(|| {
                for _ in 0..60 {
                    for (command, count) in [("mount --bind disk", 2), ("umount --lazy", 1)] {
                        sh(&format!("{command} outer/inner"));
                        wait_until(|| server.exports().unwrap().paths().len() == count);
                    }
                }
            });
            let writer = client.user(0, &[]);
            while !mounter.is_finished() {
                _ = writer.lookup(outer, "inner").and_then(|dir| writer.mkdir(dir, "new", 0o755));
            }
        });
        assert!(!Path::new("outer/inner/new").exists());
    }

    fn state_1_of_a_fuse_export_opens_whole() {
        sh(&format!("tar -C /var/lib -xzf '{FIXTURES}/state-1-fuse.tar.gz'"));
        let _mount = Fuse::mount("a", "allow_other");
        let [of_directory, of_export] = STATE_1_HANDLES.map(|hex| {
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            Handle::new(&Vec::from_iter((0..hex.len()).step_by(2).map(byte))).unwrap()
        });
        // The second start must also open the state that the first has added.
        for _ in 0..2 {
            let servers = [serve("a", PrivateMounts::Refuse), serve_exports(&["a"])];
            assert_eq!(text(&servers[0].1, of_directory), Ok("a\n".into()));
            assert_eq!(text(&servers[1].1, of_export), Ok("a\n".into()));
        }
    }

    fn a_private_fuse_mount_is_out_of_reach_even_by_an_old_handle() {
        sh("mkdir top");
        let _early = Fuse::mount("top/early", "rw");
        let handles = {
            let (_server, client) = serve("top", PrivateMounts::Serve);
            let handles = ["early", "early/file"].map(|path| find(&client, path).unwrap());
            assert_eq!(text(&client.user(BOB, &[]), handles[1]), Ok("top/early\n".into()));
            handles
        };
        let (_server, client) = serve("top", PrivateMounts::Refuse);
        let _late = [Fuse::mount("top/late", "rw"), Fuse::mount("top/shared", "allow_other")];
        for object in handles {
            assert_eq!(client.call(v3::GetAttr { object }), Err(Status::ACCES));
        }
        assert_eq!(find(&client, "early"), Err(Status::ACCES));
        assert_eq!(find(&client, "late"), Err(Status::ACCES));
        assert!(find(&client, "shared/file").is_ok());
        assert!(find(&serve("top/early", PrivateMounts::Refuse).1, "file").is_ok());
    }

    fn a_root_server_obeys_a_file_system_that_decides_for_itself() {
        let _mount = Fuse::mount("a", "allow_other");
        let (server, root) = serve("a", PrivateMounts::Refuse);
        let alice = root.user(ALICE, &[]);
        let bob = root.user(BOB, &[]);
        let mut session = Session::new(Connection::tcp(&server));
        session.connection.claim(BOB);
        for call in ["open", "access"] {
            sh(&format!("cd a.src; mkdir {call}-dir; echo x >{call}-file; chmod 777 {call}-*
                         touch {call}-dir.{call} {call}-file.{call}"));
            let [dir, file] = ["dir", "file"].map(|it| find(&root, &format!("{call}-{it}")).unwrap());
            // Alice goes first, and leaves the file open in the server.
            for (client, expected) in [(&alice, Ok(())), (&bob, Err(Status::ACCES)), (&alice, Ok(()))] {
                let list = v3::ReadDir { dir, cookie: 0, verifier: [0; 8], count: 4000 };
                assert_eq!(client.call(list).map(drop), expected, "{call}");
                assert_eq!(text(client, file).map(drop), expected, "{call}");
                assert_eq!(client.write(file, 0, b"y").map(drop), expected, "{call}");
                assert_eq!(client.access(file) & v3::Access::READ != 0, expected.is_ok());
            }
            for access in [v4::Open::READ, v4::Open::WRITE] {
                let owner = v4::StateOwner { client: 0, owner: b"owner" };
                let open = v4::Open { seqid: 0, access, deny: 0, owner, create: None, claim: v4::Claim::Fh };
                assert_eq!(session.on(fh(file), open).err(), Some(v4::Status::ACCESS));
            }
        }
        assert_eq!(find(&bob, "access-dir/any"), Err(Status::ACCES));

        let file = find(&bob, "file").unwrap();
        assert_eq!(text(&bob, file), Ok("a\n".into()));
        sh("touch a.src/file.open a.src/file");
        assert_eq!(text(&bob, file), Err(Status::ACCES));
        sh("touch a.src/file.getattr");
        assert_eq!((find(&alice, "file"), find(&bob, "file")), (Ok(file), Err(Status::ACCES)));
    }

    fn a_program_that_a_file_system_will_not_open_is_not_read() {
        let _mount = Fuse::mount("a", "allow_other");
        sh("chmod 751 a.src/file; touch a.src/file.open");
        let (_server, root) = serve("a", PrivateMounts::Refuse);
        let file = find(&root, "file").unwrap();
        assert_eq!(text(&root.user(ALICE, &[]), file), Ok("a\n".into()));
        assert_eq!(text(&root.user(BOB, &[]), file), Err(Status::ACCES));
    }

    // The front end of an object store uploads the whole file at each close, and may refuse a
    // second writer.
    fn a_run_of_writes_does_not_open_a_fuse_file_again_and_again() {
        let _mount = Fuse::mount("a", "allow_other");
        sh("chmod 777 a.src a.src/file; touch a.src/opens");
        let opens = || fs::metadata("a.src/opens").unwrap().len();
        let (server, root) = serve("a", PrivateMounts::Refuse);

        let mut session = Session::new(Connection::tcp(&server));
        session.connection.claim(BOB);
        let open = v4::Open {
            seqid: 0,
            access: v4::Open::READ | v4::Open::WRITE,
            deny: 0,
            owner: v4::StateOwner { client: 0, owner: b"owner" },
            create: Some(v4::CreateHow::Guarded(v4::Attributes::default())),
            claim: v4::Claim::Null(b"new"),
        };
        session.on(session.root(), open).unwrap();
        assert_eq!(opens(), 0);

        let bob = root.user(BOB, &[]);
        let file = find(&root, "file").unwrap();
        for offset in 0..50 {
            bob.write(file, offset, b"y").unwrap();
        }
        // The writes need two opens. On a busy machine they may take a few more.
        assert!(opens() < 10, "{}", opens());

        // The back end asks the file system again once its answer is a second old.
        sh("touch a.src/file.open; sleep 1.1");
        assert_eq!(bob.write(file, 0, b"y").err(), Some(Status::ACCES));
    }
}

/// Serves `a` and `b` with their default states. Returns the handle of `a/file`.
fn assert_handles_stay_apart() -> Handle {
    let files = ["a", "b"].map(|name| find(&serve(name, PrivateMounts::Refuse).1, "file").unwrap());
    for (name, own, other) in [("b", files[1], files[0]), ("a", files[0], files[1])] {
        let (_server, client) = serve(name, PrivateMounts::Refuse);
        assert_eq!(text(&client, own), Ok(format!("{name}\n")));
        assert_eq!(text(&client, other), Err(Status::STALE));
    }
    files[0]
}

/// The fsids of `paths`, on a server of `exports`.
fn exported_fsids(exports: &[&str], paths: &[&str]) -> Vec<u64> {
    let (_server, client) = serve_exports(exports);
    let top = |path| client.mount(&format!("/mnt/{path}")).unwrap();
    paths.iter().map(|it| client.stat(top(it)).fsid).collect()
}

fn serve_exports(names: &[&str]) -> (Server, Client) {
    let line = |name| format!("/mnt/{name} 127.0.0.1(insecure,crossmnt)\n");
    serve_text(&String::from_iter(names.iter().map(line)))
}

fn serve_text(text: &str) -> (Server, Client) {
    fs::write("exports", text).unwrap();
    let exports = Exports::read("exports").unwrap();
    let builder = Server::builder().any_ports().transports([Transport::Tcp]);
    connect(
        builder
            .start_exports(&exports, SharedState::open(None).unwrap())
            .unwrap(),
    )
}

/// The state goes to its default place in `/var/lib`, as for a read-only server.
fn serve(dir: &str, private_mounts: PrivateMounts) -> (Server, Client) {
    let state = StateDir::open(Path::new(dir), None, false).unwrap();
    let builder = builder().key(state.key());
    let fs = LocalFs::open_with(Path::new(dir), state, private_mounts).unwrap();
    connect(builder.start(Arc::new(fs)).unwrap())
}

fn connect(server: Server) -> (Server, Client) {
    let client = Client::connect(&server);
    (server, client)
}

fn find(client: &Client, path: &str) -> Result<Handle, Status> {
    let step = |dir, name| client.lookup(dir, name);
    path.split('/').try_fold(client.root(), step)
}

fn text(client: &Client, file: Handle) -> Result<String, Status> {
    Ok(String::from_utf8(client.read(file, 0, 100)?.0).unwrap())
}

/// A mount of `fixtures/mirror.c`, until it is dropped.
struct Fuse {
    _daemon: KillOnDrop,
    point: String,
}

impl Fuse {
    /// Shows `POINT.src`, with dashes for slashes. Its `file` holds the mount point.
    fn mount(point: &str, options: &str) -> Self {
        let source = format!("{}.src", point.replace('/', "-"));
        sh(&format!(
            "test -e mirror || cc -o mirror '{FIXTURES}/mirror.c' -lfuse3
             mkdir -p {point} {source}; echo {point} >{source}/file"
        ));
        let device = || fs::metadata(point).unwrap().dev();
        let covered = device();
        let mut command = Command::new("./mirror");
        command.args(["-f", "-s", "-o", options, point]);
        let mut daemon = KillOnDrop::spawn(command.env("MIRRORED", source));
        wait_until(|| {
            assert_eq!(daemon.try_wait().unwrap(), None);
            device() != covered
        });
        Self {
            _daemon: daemon,
            point: point.to_owned(),
        }
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        _ = Command::new("umount").args(["-l", &self.point]).status();
    }
}

/// Reruns the current test in `/mnt`, in a mount namespace of its own. See [`is_rerun_under`].
pub(crate) fn is_rerun_with_private_mounts() -> bool {
    let script =
        r#"mount -t tmpfs none /mnt; mount -t tmpfs none /var/lib; cd /mnt; umask 022; exec "$@""#;
    is_rerun_under(&["unshare", "--mount", "sh", "-ec", script, "sh"])
}

#[track_caller]
fn sh(script: &str) {
    Command::new("sh").args(["-exc", script]).succeeds();
}

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// Two disks with one UUID, whose `file` has the same inode and other contents.
const MOUNT_CLONES: &str = "mkdir a b files; touch files/file
    mkfs.ext4 -q -O ^has_journal -d files a.img 2M; cp a.img b.img
    for it in a b; do mount -o loop $it.img $it; echo $it >$it/file; done";

/// Of `/mnt/a/file`, by `serve DIR` and by an exports file, with the keys in `state-1-fuse.tar.gz`.
const STATE_1_HANDLES: [&str; 2] = [
    "0146b4e37f03d21ee55393a5161f000000001f54586d000000000000000000000000250d00067ccb0eddce9134b1",
    "0158e3023503d21ee55393a5161f000000001f54586d000000000000000000000000b5cd55d3e47dab039f293146",
];
