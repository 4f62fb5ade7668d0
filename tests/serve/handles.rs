//! An NFSv3 client that keeps its handles, as a kernel does, and a server without the privilege to
//! open files by handle.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use flitfs_nfs::v3::{self, Handle, Status};
use flitfs_nfs::{Request, mount};
use flitfs_rpc::client::{self, Config, Reply, ReplySize};
use flitfs_rpc::{Credential, Procedure, SysCredential};
use flitfs_test_support::{flitfs_path, wrapped};
use rustix::process::{Pid, Signal, geteuid, kill_process};

use crate::{Home, Server};

impl Home {
    /// Serves as an ordinary user, with 1,024 descriptors and 512 MiB of heap and stacks.
    pub(crate) fn serve_confined(&self) -> Server {
        let data_limit = format!("--data={}", 512 << 20);
        let mut wrapper = vec!["prlimit", "--nofile=1024", &data_limit];
        if geteuid().is_root() {
            fs::set_permissions(&self.0, Permissions::from_mode(0o777)).unwrap();
            wrapper.extend("setpriv --reuid=65534 --regid=65534 --clear-groups".split(' '));
        }
        let mut flitfs = wrapped(&wrapper, flitfs_path!());
        flitfs.arg("--verbose");
        self.serve_with(flitfs, &[]).unwrap()
    }

    /// How many searches of the export a server of [`Self::serve_confined`] has finished.
    pub(crate) fn searches(&self) -> usize {
        self.read("log").matches("searched the export").count()
    }
}

impl Server {
    pub(crate) fn stop(mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        assert!(self.0.wait().unwrap().success());
    }
}

#[derive(Clone)]
pub(crate) struct Client(client::Client);

impl Client {
    pub(crate) async fn connect(home: &Home) -> Self {
        let addr = ([127, 0, 0, 1], home.ports()[0].unwrap()).into();
        let connected = client::Client::connect(addr, Config::default()).await;
        Self(connected.unwrap())
    }

    pub(crate) async fn mount(&self, path: &str) -> Handle {
        let path = path.as_bytes();
        let reply = self.request(&mount::Mount { path }).await;
        let outcome: <mount::Mount as Request>::Results<'_> = reply.decode().unwrap();
        outcome.into_result().unwrap().handle
    }

    /// The names and handles in `dir`.
    pub(crate) async fn list(&self, dir: Handle) -> Vec<(String, Handle)> {
        let mut call = v3::ReadDirPlus {
            dir,
            cookie: 0,
            verifier: [0; 8],
            dir_count: 0,
            max_count: 32 << 10,
        };
        let mut entries = Vec::new();
        loop {
            let reply = self.request(&call).await;
            let page: v3::Results<v3::ReadDirPlus> = reply.decode().unwrap();
            let page = page.into_result().unwrap();
            for v3::EntryPlus { entry, handle, .. } in page.entries.0 {
                call.cookie = entry.cookie;
                if !entry.name.starts_with(b".") {
                    entries.push((entry.name.escape_ascii().to_string(), handle.unwrap()));
                }
            }
            if page.eof {
                return entries;
            }
        }
    }

    /// A short file's text. The READ is repeated for as long as the server answers JUKEBOX, which
    /// in an export of a million files can be longer than [`flitfs_test_support::TIMEOUT`].
    pub(crate) async fn read(&self, file: Handle) -> Result<String, Status> {
        let (offset, count) = (0, 4096);
        let call = v3::Read {
            file,
            offset,
            count,
        };
        for _ in 0..6000 {
            let reply = self.request(&call).await;
            let read: v3::Results<v3::Read> = reply.decode().unwrap();
            match read.into_result().map(|it| it.data.into_bytes().unwrap()) {
                Err(Status::JUKEBOX) => tokio::time::sleep(Duration::from_millis(200)).await,
                read => return read.map(|data| data.escape_ascii().to_string()),
            }
        }
        Err(Status::JUKEBOX)
    }

    async fn request<R: Request>(&self, request: &R) -> Reply {
        let procedure = Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        };
        let root = Credential::Sys(SysCredential {
            uid: 0,
            gid: 0,
            groups: Default::default(),
        });
        let call = self.0.call(procedure, &root, request, ReplySize::new(0));
        call.await.unwrap()
    }
}
