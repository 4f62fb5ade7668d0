use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use tempfile::TempDir;

use super::*;

/// Holds the exports `a` and `b`, and a `file`, beneath which nothing can be made.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self::new_in(&std::env::temp_dir())
    }

    fn new_in(parent: &Path) -> Self {
        let machine = Self(tempfile::tempdir_in(parent).unwrap());
        for export in ["a", "b"] {
            fs::create_dir(machine.path(export)).unwrap();
        }
        fs::write(machine.path("file"), "").unwrap();
        machine
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn open(&self, export: &str, home: &str, writable: bool) -> Result<StateDir, StateError> {
        StateDir::open_with_home(&self.path(export), None, writable, Some(self.path(home)))
    }

    fn open_explicit(&self) -> Result<StateDir, StateError> {
        StateDir::open(&self.path("a"), Some(&self.path("b")), true)
    }
}

#[test]
fn each_export_has_a_private_state_that_follows_it() {
    let machine = Machine::new();
    let [a, b] = ["a", "b"].map(|export| machine.open(export, "home", true).unwrap());
    assert!(a.key_is_new() && a.key() != b.key());
    let key = a.key();
    let path = a.path().unwrap().to_owned();
    assert_eq!(path.parent().unwrap(), machine.path("home"));
    let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o7777;
    assert_eq!((mode(&path), mode(&path.join("key"))), (0o700, 0o600));
    drop(a);

    fs::rename(machine.path("a"), machine.path("moved")).unwrap();
    let again = machine.open("moved", "home", false).unwrap();
    assert_eq!((again.key(), again.key_is_new()), (key, false));
}

#[test]
fn without_a_home_only_a_writing_server_uses_the_export() {
    let machine = Machine::new();
    assert_eq!(machine.open("a", "file/home", false).unwrap().path(), None);
    assert!(!machine.path("a/.flitfs").exists());

    let key = machine.open("a", "file/home", true).unwrap().key();
    let later = machine.open("a", "home", false).unwrap();
    assert_eq!(later.path().unwrap(), machine.path("a/.flitfs"));
    assert_eq!(later.key(), key);
}

#[test]
fn a_symlink_in_the_export_is_not_taken_for_its_state() {
    let machine = Machine::new();
    let planted = machine.open_explicit().unwrap().key();
    symlink(machine.path("b"), machine.path("a/.flitfs")).unwrap();
    let homeless = machine.open("a", "file/home", true);
    assert!(matches!(homeless, Err(StateError::Unusable { .. })));
    assert_ne!(machine.open("a", "home", true).unwrap().key(), planted);
}

#[test]
fn format_1_opens_and_damage_is_refused() {
    let machine = Machine::new();
    let mut stored = *b"0123456789abcdef\0\0\0\0\0\0\0\0";
    stored[16..].copy_from_slice(&0xecb8394fb64fb7f7_u64.to_be_bytes());
    fs::write(machine.path("b/format"), "flitfs state 1\n").unwrap();
    fs::write(machine.path("b/key"), stored).unwrap();
    assert_eq!(&machine.open_explicit().unwrap().key(), b"0123456789abcdef");

    stored[3] ^= 1;
    for damaged in [&stored[..], &stored[..16], &[]] {
        fs::write(machine.path("b/key"), damaged).unwrap();
        let opened = machine.open_explicit();
        assert!(matches!(opened, Err(StateError::DamagedKey { .. })));
        assert_eq!(fs::read(machine.path("b/key")).unwrap(), damaged);
    }
    fs::remove_file(machine.path("b/key")).unwrap();
    assert!(machine.open_explicit().unwrap().key_is_new());

    fs::write(machine.path("b/format"), "flitfs state 2\n").unwrap();
    let opened = machine.open_explicit();
    assert!(matches!(opened, Err(StateError::UnknownFormat { .. })));
}

#[test]
fn home_in_memory_is_passed_over_for_an_export_that_lasts() {
    let in_memory = || Machine::new_in(Path::new("/dev/shm"));
    let lasting = Machine::new();
    let volatile = in_memory();
    let is_at_home = |machine: &Machine, export, writable| {
        let home = volatile.path("home");
        let state = StateDir::open_with_home(&machine.path(export), None, writable, Some(home));
        state
            .unwrap()
            .path()
            .unwrap()
            .starts_with(volatile.path("home"))
    };
    assert!(!is_at_home(&lasting, "a", true));
    assert!(is_at_home(&lasting, "b", false));
    assert!(is_at_home(&in_memory(), "a", true));
}

#[test]
fn home_in_a_container_is_passed_over_for_a_volume_whatever_the_file_system() {
    let vanishes = |export: &str| {
        let export = crate::local::inode::Inode::root(Path::new(export)).unwrap();
        location::vanishes_before(Path::new("/no/such/home"), &export, true)
    };
    assert!(vanishes("/dev/shm"));
    assert!(!vanishes("/"));
}

#[test]
fn files_of_the_user_are_not_taken_for_state() {
    let entries = |path: PathBuf| fs::read_dir(path).unwrap().count();
    for name in ["key", "index", "undo"] {
        let machine = Machine::new();
        let file = machine.path("b").join(name);
        fs::write(&file, "precious").unwrap();
        let opened = machine.open_explicit();
        assert!(matches!(opened, Err(StateError::ForeignFile { path }) if path == file));
        assert_eq!(entries(machine.path("b")), 1);
    }

    let machine = Machine::new();
    let opened = StateDir::open(&machine.path("a"), Some(&machine.path("b/../a")), false);
    assert!(matches!(opened, Err(StateError::IsExport)));
    assert_eq!(entries(machine.path("a")), 0);

    let key = machine.open_explicit().unwrap().key();
    fs::remove_file(machine.path("b/format")).unwrap();
    assert_eq!(machine.open_explicit().unwrap().key(), key);
}

#[test]
fn servers_share_a_key_but_only_one_writes() {
    let machine = Machine::new();
    let open = |writable| machine.open("a", "home", writable);
    let states = std::thread::scope(|scope| {
        let starts = [false, true, false].map(|writable| scope.spawn(move || open(writable)));
        starts.map(|start| start.join().unwrap().unwrap())
    });
    let count = |test: &dyn Fn(&StateDir) -> bool| states.iter().filter(|it| test(it)).count();
    assert_eq!(count(&|it| it.key() == states[0].key()), 3);
    assert_eq!(count(&|it| it.key_is_new()), 1);
    assert_eq!(count(&|it| it.index().is_some()), 1);
    assert!(matches!(open(true), Err(StateError::Locked { .. })));

    let [_reader, writer, _] = states;
    drop(writer);
    assert!(open(true).unwrap().undo().unwrap().is_some());
}

#[test]
fn state_of_format_1_is_found_under_its_old_name() {
    let name = location::name_at_home(&7.into());
    assert_eq!(name, "94dd1ccf23269601d06fd6324323563b");
}

#[test]
fn a_directory_without_client_records_gains_them_and_keeps_its_key() {
    let machine = Machine::new();
    let key = machine.open_explicit().unwrap().key();
    let state = machine.open_explicit().unwrap();
    let records = state.client_records().unwrap().unwrap();
    assert_eq!((state.key(), records.load().unwrap()), (key, vec![]));
    assert_eq!(
        fs::read(machine.path("b/format")).unwrap(),
        b"flitfs state 1\n"
    );
}

fn records_directory(machine: &Machine) -> PathBuf {
    let root = location::pin_export(&machine.path("a")).unwrap().id;
    machine.path(&format!("b/clients-{}-0", location::name_at_home(&root)))
}

#[test]
fn client_records_of_this_version_stay_readable() {
    let machine = Machine::new();
    let path = records_directory(&machine);
    fs::create_dir_all(&path).unwrap();
    let server = b"flitfs clients 1\n0123456789abcdef\xec\xb8\x39\x4f\xb6\x4f\xb7\xf7";
    fs::write(path.join("server"), server).unwrap();
    fs::write(path.join("749ba1490c828a547d3b762cb16e4482"), "client").unwrap();
    let records = machine.open_explicit().unwrap().client_records();
    let records = records.unwrap().unwrap();
    assert_eq!(&records.server_id(), b"0123456789abcdef");
    assert_eq!(records.load().unwrap(), [b"client"]);
    drop(records);

    fs::write(path.join("server"), "flitfs clients 2\n").unwrap();
    let later = machine.open_explicit().unwrap().client_records();
    assert!(matches!(later, Err(StateError::UnknownFormat { .. })));
}

#[test]
fn client_records_outlive_a_restart_unless_they_are_damaged() {
    let machine = Machine::new();
    let open = || {
        machine
            .open_explicit()
            .unwrap()
            .client_records()
            .unwrap()
            .unwrap()
    };
    let records = open();
    let longest = [7; ClientRecords::RECORD_BYTES_MAX];
    let id = records.server_id();
    for record in [b"client", &longest[..], b"gone", b"gone"] {
        records.insert(record).unwrap();
    }
    assert!(records.insert(&[&longest[..], b"x"].concat()).is_err());
    records.remove(b"gone").unwrap();
    records.remove(b"gone").unwrap();
    drop(records);
    let path = records_directory(&machine);
    fs::write(path.join("749ba1490c828a547d3b762cb16e4482"), "cli").unwrap();
    assert_eq!(open().server_id(), id);
    assert!(open().load().unwrap() == [longest]);

    fs::write(path.join("server"), "flitfs clients 1\ndamaged").unwrap();
    assert_ne!(open().server_id(), id);
    assert!(open().load().unwrap().is_empty());
}

#[test]
fn client_records_outlive_restarts_that_begin_or_stop_writing() {
    let machine = Machine::new();
    let start = |writable| {
        let state = StateDir::open(&machine.path("a"), Some(&machine.path("b")), writable);
        state.unwrap().client_records().unwrap().unwrap()
    };
    // Each kind of server has left a set behind.
    drop([true, false].map(start));
    let first = start(false);
    first.insert(b"client").unwrap();
    let id = first.server_id();
    drop(first);
    for writable in [true, true, false, true] {
        let records = start(writable);
        assert_eq!(records.server_id(), id);
        assert_eq!(records.load().unwrap(), [b"client"]);
    }

    // Once a read-only server has run beside the writing one, each keeps to its own set.
    drop([true, false].map(start));
    assert_ne!(start(false).server_id(), id);
}

#[test]
fn servers_that_share_a_directory_keep_their_clients_apart() {
    let machine = Machine::new();
    let start = |(export, writable)| {
        let state = StateDir::open(
            &machine.path(export),
            Some(&machine.path("state")),
            writable,
        );
        state.unwrap().client_records().unwrap().unwrap()
    };
    let servers = [("a", true), ("a", false), ("a", false), ("b", false)].map(start);
    servers[0].insert(b"client").unwrap();
    assert!(servers[1..].iter().all(|it| it.load().unwrap().is_empty()));
    let ids = servers.map(|it| it.server_id());
    assert_eq!(std::collections::HashSet::from(ids).len(), 4);
    let again = [("b", false), ("a", false), ("a", true)].map(start);
    assert_eq!(again.map(|it| it.server_id()), [ids[3], ids[1], ids[0]]);
}
