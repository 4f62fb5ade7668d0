//! A server that sends names and attributes which no file can have.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use flitfs_server::fs::{
    Attributes, Bytes, Context, Cookie, Device, DirEntry, Entry, Error, FileId, FileSystem,
    FileType, Listing, Name, Result, Timestamp,
};
use flitfs_test_support::{read_record, record};

use crate::harness::{Mount, VERSIONS};

#[test]
fn impossible_names_are_left_out_of_a_listing() {
    in_each_version(|mount, _| {
        let listed = mount.run("ls -f | sort | xargs");
        let expected = ". .. changeling empty-link extreme long-link one plain self twin zero\n";
        assert_eq!(listed, expected);
    });
}

#[test]
fn impossible_attributes_are_brought_into_range() {
    in_each_version(|mount, _| {
        let mut python = mount.python();
        python.exec("it = os.stat('extreme')");
        assert_eq!(python.eval("oct(it.st_mode)"), "0o107777");
        assert_eq!(python.eval("it.st_size"), i64::MAX.to_string());
        python.exec("fd = os.open('extreme', O_RDONLY)");
        assert_eq!(python.eval("os.read(fd, 7)"), "b'extreme'");
        assert_eq!(python.eval("os.readlink('long-link')"), "ENAMETOOLONG");
        assert_eq!(python.eval("open('empty-link')"), "EIO");
    });
}

#[test]
fn files_stay_apart_whatever_their_numbers() {
    in_each_version(|mount, _| {
        let read = mount.run("ls -l >/dev/null 2>&1 || true; cat zero one plain twin");
        assert_eq!(read, "zerooneplaintwin");
    });
}

#[test]
fn a_directory_that_contains_itself_is_a_loop() {
    in_each_version(|mount, _| {
        assert_eq!(mount.python().eval("os.listdir('self')"), "ELOOP");
    });
}

#[test]
fn a_file_whose_type_changes_is_stale() {
    in_each_version(|mount, files| {
        let mut python = mount.python();
        python.exec("fd = os.open('changeling', O_PATH)");
        files.has_changed.store(true, Ordering::Relaxed);
        assert_eq!(python.eval("os.fstat(fd)"), "ESTALE");
    });
}

/// Runs `test`, and then checks that the mount still works.
fn in_each_version(test: impl Fn(&Mount, &OddFiles)) {
    for version in VERSIONS {
        let files = Arc::new(OddFiles::default());
        let builder = flitfs_server::Server::builder().any_ports();
        let server = builder.start(files.clone()).unwrap();
        let port = start_renaming_proxy(server.ports().tcp);
        let mount = Mount::new(port, version, "--cache-seconds 0");
        test(&mount, &files);
        assert_eq!(mount.run("cat plain"), "plain");
    }
}

/// Passes calls on to a server, and puts [`BAD_NAMES`] in its replies, as no back end can.
fn start_renaming_proxy(server_port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming() {
            let client = Arc::new(client.unwrap());
            let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)).map(Arc::new) else {
                return;
            };
            let (from, to) = (client.clone(), server.clone());
            thread::spawn(move || io::copy(&mut &*from, &mut &*to));
            thread::spawn(move || pass_replies(&server, &client));
        }
    });
    port
}

fn pass_replies(server: &TcpStream, mut client: &TcpStream) -> io::Result<()> {
    loop {
        let mut reply = read_record(server)?.to_vec();
        for (good, bad) in BAD_NAMES {
            let mut windows = reply.windows(good.len());
            if let Some(at) = windows.position(|it| it == good.as_bytes()) {
                reply[at..][..bad.len()].copy_from_slice(bad.as_bytes());
            }
        }
        client.write_all(&record(&reply))?;
    }
}

const BAD_NAMES: [(&str, &str); 2] = [("has-slash", "../../etc"), ("has-a-nul", "plain\0nul")];

/// One directory. Each regular file holds its own name.
#[derive(Default)]
struct OddFiles {
    has_changed: AtomicBool,
}

/// A file's node is its index here, plus [`FIRST`].
const NAMES: [&str; 11] = [
    BAD_NAMES[0].0,
    "plain",
    BAD_NAMES[1].0,
    "twin",
    "zero",
    "one",
    "extreme",
    "long-link",
    "empty-link",
    "changeling",
    "self",
];
const FIRST: u64 = Cookie::MIN.0;
const ROOT: u64 = FIRST + NAMES.len() as u64 - 1;

fn name_of(node: u64) -> &'static str {
    NAMES[(node - FIRST) as usize]
}

impl OddFiles {
    fn entry(&self, node: u64) -> Entry {
        let mut it = Attributes::new(FileType::Regular, 100 + node, 0o555);
        it.size = name_of(node).len() as u64;
        match name_of(node) {
            "self" => it.file_type = FileType::Directory,
            "plain" | "twin" => it.fileid = 7,
            "zero" => it.fileid = 0,
            "one" => it.fileid = 1,
            "long-link" | "empty-link" => it.file_type = FileType::Symlink,
            "changeling" if self.has_changed.load(Ordering::Relaxed) => {
                it.file_type = FileType::Directory;
            }
            "extreme" => {
                [it.mode, it.links, it.uid, it.gid] = [u32::MAX; 4];
                [it.size, it.used, it.fileid] = [u64::MAX; 3];
                it.device = Device {
                    major: u32::MAX,
                    minor: u32::MAX,
                };
                [it.atime, it.mtime, it.ctime] = [i64::MIN, i64::MAX, i64::MIN].map(|seconds| {
                    let nanoseconds = 999_999_999;
                    Timestamp {
                        seconds,
                        nanoseconds,
                    }
                });
            }
            _ => {}
        }
        Entry {
            id: node.into(),
            attributes: it,
        }
    }
}

impl FileSystem for OddFiles {
    type Node = u64;

    fn root(&self) -> FileId {
        ROOT.into()
    }

    async fn resolve(&self, _: &Context<'_>, id: &FileId) -> Result<(u64, Attributes)> {
        let node = id.to_u64().ok_or(Error::Stale)?;
        Ok((node, self.entry(node).attributes))
    }

    async fn attributes(&self, _: &Context<'_>, &node: &u64) -> Result<Attributes> {
        Ok(self.entry(node).attributes)
    }

    async fn lookup(&self, _: &Context<'_>, _: &u64, name: Name<'_>) -> Result<Entry> {
        let index = NAMES.iter().position(|it| it.as_bytes() == name.as_bytes());
        Ok(self.entry(FIRST + index.ok_or(Error::NotFound)? as u64))
    }

    async fn parent(&self, _: &Context<'_>, _: &u64) -> Result<Entry> {
        Ok(self.entry(ROOT))
    }

    async fn read_dir(
        &self,
        _: &Context<'_>,
        _: &u64,
        after: Cookie,
        out: &mut Listing,
    ) -> Result<()> {
        for node in FIRST.max(after.0 + 1)..=ROOT {
            let name = Name::new(name_of(node)).unwrap();
            out.extend([DirEntry::new(name, node, Cookie(node))]);
        }
        Ok(())
    }

    async fn read(&self, _: &Context<'_>, &node: &u64, offset: u64, len: usize) -> Result<Bytes> {
        let rest = name_of(node).get(offset as usize..).unwrap_or_default();
        Ok(rest.as_bytes()[..len.min(rest.len())].into())
    }

    async fn read_link(&self, _: &Context<'_>, &node: &u64) -> Result<Vec<u8>> {
        let len = if name_of(node) == "long-link" {
            4096
        } else {
            0
        };
        Ok(vec![b'x'; len])
    }
}
