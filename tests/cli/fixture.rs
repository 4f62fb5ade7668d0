//! A server, a working directory, and the command run between them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use flitfs_server::fs::{LocalFs, StateDir};
use flitfs_server::{Builder, Provider, Server, Squash, Transport};
use flitfs_test_support::{flitfs, pattern};
use tempfile::TempDir;

pub(crate) const TRANSPORTS: [&str; 4] = ["tcp", "roce", "iwarp", "opa"];

/// An upload and a download. Each has the prefixes of its source and destination on the command
/// line, and then their prefixes in the working directory.
pub(crate) const DIRECTIONS: [[&str; 4]; 2] =
    [["", "@/", "", "export/"], ["@/", "", "export/", ""]];

thread_local! {
    /// The `--nfs-version` of this test's commands.
    pub(crate) static NAMED_VERSION: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// The server exports `export` in the working directory.
pub(crate) struct Fixture {
    pub(crate) server: Server,
    pub(crate) transport: &'static str,
    dir: TempDir,
}

impl Fixture {
    pub(crate) fn new(transport: &'static str) -> Self {
        Self::with(transport, |builder| builder)
    }

    pub(crate) fn with(transport: &'static str, adjust: impl Fn(Builder) -> Builder) -> Self {
        Self::start(transport, |builder, dir| {
            let files = Arc::new(open_export(dir));
            let builder = builder
                .writable(true)
                .acts_as_caller(files.acts_as_caller());
            adjust(builder.squash(Squash::None)).start(files).unwrap()
        })
    }

    /// `serve` starts the server, given the working directory.
    pub(crate) fn start(
        transport: &'static str,
        serve: impl FnOnce(Builder, &Path) -> Server,
    ) -> Self {
        let dir = TempDir::new().unwrap();
        fs::create_dir(dir.path().join("export")).unwrap();
        let mut builder = Server::builder().any_ports();
        if transport == "opa" {
            let rdma = [Provider::Roce, Provider::Opa].map(Transport::Rdma);
            builder = builder.transports(rdma.into_iter().chain([Transport::Tcp]));
        }
        let server = serve(builder, dir.path());
        Self {
            server,
            transport,
            dir,
        }
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Writes a file, and the directories above it.
    pub(crate) fn put(&self, name: impl AsRef<Path>, data: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, data).unwrap();
    }

    pub(crate) fn get(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub(crate) fn url(&self, path: impl AsRef<OsStr>) -> OsString {
        let mut url = OsString::from(format!("nfs://127.0.0.1:{}", self.server.ports().tcp));
        url.push(path);
        url
    }

    /// `flitfs` with the words of `line`, in which `@/path` is a URL on the server.
    pub(crate) fn command(&self, line: &str) -> Command {
        self.command_from(flitfs!(), line)
    }

    /// Like [`Self::command`], but adds to `command`, which may run `flitfs` under a wrapper.
    pub(crate) fn command_from(&self, mut command: Command, line: &str) -> Command {
        let word = |word: &str| word.strip_prefix('@').map_or(word.into(), |p| self.url(p));
        command.args(line.split(' ').map(word));
        let ports = self.server.ports();
        for (option, value) in [
            ("--transport", self.transport.into()),
            ("--rdma-port", ports.rdma.unwrap().to_string()),
            ("--udp-port", ports.udp.unwrap().to_string()),
        ] {
            if !line.contains(option) {
                command.args([option, &value]);
            }
        }
        if let Some(port) = ports.opa
            && !line.contains("--transport")
        {
            command.args(["--opa-port", &port.to_string()]);
        }
        command.args(
            NAMED_VERSION
                .get()
                .iter()
                .flat_map(|name| ["--nfs-version", name]),
        );
        command.current_dir(&self.dir).env("TZ", "UTC");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The output of a command that must succeed without a word on standard error.
    #[track_caller]
    pub(crate) fn ok(&self, line: &str) -> String {
        String::from_utf8(succeed(&mut self.command(line))).unwrap()
    }

    /// Runs a command that must fail, and say `message` on standard error alone.
    #[track_caller]
    pub(crate) fn fails(&self, line: &str, message: &str) {
        let output = self.command(line).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(stderr.contains(message), "{line}: {stderr}");
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b""[..]));
    }

    /// The standard error of a command that must succeed.
    #[track_caller]
    pub(crate) fn warnings(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{line}: {stderr}");
        stderr
    }

    /// The paths of all that a directory holds, in order and with spaces between them.
    pub(crate) fn names(&self, dir: &str) -> String {
        let paths = self.snapshot(dir).into_keys().skip(1);
        Vec::from_iter(paths.map(|path| path.display().to_string())).join(" ")
    }

    /// Makes a tree that has every kind of name, size, mode and link that a copy must keep.
    pub(crate) fn put_tree(&self, name: &str) {
        let top = self.path(name);
        for len in [0, 1, 4097, (1 << 20) - 1, 1 << 20, (2 << 20) + 3] {
            self.put(top.join(len.to_string()), pattern(len));
        }
        for n in 0..70 {
            self.put(top.join(format!("many/{}/{n}", n % 20)), n.to_string());
        }
        self.put(top.join("n".repeat(255)), "longest");
        self.put(top.join(OsStr::from_bytes(b"a%20b #?\n\xff")), "odd");
        self.put(top.join("locked/inner/file"), "read-only");
        fs::create_dir(top.join("empty")).unwrap();
        for (link, target) in [("link", "1"), ("dangling", "/no/where"), ("up", "..")] {
            symlink(target, top.join(link)).unwrap();
        }
        let then = SystemTime::UNIX_EPOCH + Duration::new(1_000_000_000, 123_456_789);
        for (name, mode) in [
            ("1", 0o4751),
            ("locked/inner/file", 0o444),
            ("locked/inner", 0o555),
            ("locked", 0o500),
            ("empty", 0o1777),
        ] {
            let file = fs::File::open(top.join(name)).unwrap();
            file.set_modified(then).unwrap();
            file.set_permissions(Permissions::from_mode(mode)).unwrap();
        }
    }

    /// The type, mode, time and contents of every file in a tree.
    pub(crate) fn snapshot(&self, name: &str) -> BTreeMap<PathBuf, (u32, SystemTime, Vec<u8>)> {
        let top = self.path(name);
        let mut found = BTreeMap::new();
        walk(&top, &mut |path, metadata| {
            let data = match metadata.file_type() {
                kind if kind.is_file() => fs::read(path).unwrap(),
                kind if kind.is_symlink() => path.read_link().unwrap().into_os_string().into_vec(),
                _ => Vec::new(),
            };
            let facts = (metadata.mode(), metadata.modified().unwrap(), data);
            found.insert(path.strip_prefix(&top).unwrap().into(), facts);
        });
        found
    }

    pub(crate) fn mode(&self, name: &str) -> u32 {
        self.path(name).metadata().unwrap().mode() & 0o7777
    }

    pub(crate) fn set_mode(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    pub(crate) fn count(&self, dir: &str) -> usize {
        fs::read_dir(self.path(dir)).unwrap().count()
    }
}

/// A mount, until this is dropped.
pub(crate) struct Mounted(PathBuf);

impl Mounted {
    pub(crate) fn bind(source: &Path, path: PathBuf) -> Self {
        succeed(Command::new("mount").arg("--bind").args([source, &path]));
        Self(path)
    }

    /// Mounts a tmpfs.
    pub(crate) fn at(path: PathBuf) -> Self {
        Self::with_options(path, "rw")
    }

    pub(crate) fn with_options(path: PathBuf, options: &str) -> Self {
        succeed(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", "mode=755", "-o", options, "inner"])
                .arg(&path),
        );
        Self(path)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

/// The directory `export` in `dir`, as a server's back end.
pub(crate) fn open_export(dir: &Path) -> LocalFs {
    let export = dir.join("export");
    let state = StateDir::open(&export, Some(&dir.join("state")), true).unwrap();
    LocalFs::open(&export, state).unwrap()
}

/// Makes every directory writable, as otherwise only root could remove the tree.
impl Drop for Fixture {
    fn drop(&mut self) {
        walk(self.dir.path(), &mut |path, metadata| {
            if metadata.is_dir() {
                fs::set_permissions(path, Permissions::from_mode(0o700)).unwrap();
            }
        });
    }
}

fn walk(path: &Path, visit: &mut impl FnMut(&Path, &fs::Metadata)) {
    let metadata = path.symlink_metadata().unwrap();
    visit(path, &metadata);
    if metadata.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            walk(&entry.unwrap().path(), visit);
        }
    }
}

#[track_caller]
pub(crate) fn succeed(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && stderr.is_empty(),
        "{command:?}: {stderr}"
    );
    output.stdout
}
