//! An NFSv3 client that keeps its file handles, as a kernel does.
//!
//! Unlike the library's client, it reaches any export over one connection, and shows JUKEBOX to the
//! test instead of retrying.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use flitfs_nfs::v3::{self, Handle, Stability, Status};
use flitfs_nfs::{Request, mount};
use flitfs_rpc::client::{Client, Reply, ReplySize};
use flitfs_rpc::{Credential, SysCredential, Transport};

use crate::home::Home;
use crate::raw_rpc::procedure;

#[derive(Clone)]
pub(crate) struct Nfs3Client(pub(crate) Client);

impl Nfs3Client {
    /// Connects and makes a NULL call, whose reply brings an RDMA client its credits.
    pub(crate) async fn connect(home: &Home, transport: Transport) -> Self {
        let (addr, mut config) = home.endpoint(transport);
        config.timeout = SILENCE_MAX;
        let client = Self(Client::connect(addr, config).await.unwrap());
        client.request(&v3::Null).await;
        client
    }

    /// Returns the handle of a directory. The client must be on TCP, where MOUNT is served.
    pub(crate) async fn mount(&self, path: impl AsRef<Path>) -> Result<Handle, Status> {
        let path = path.as_ref().as_os_str().as_bytes();
        let reply = self.request(&mount::Mount { path }).await;
        let outcome: <mount::Mount as Request>::Results<'_> = reply.decode().unwrap();
        outcome.into_result().map(|mounted| mounted.handle)
    }

    /// Mounts `dir`, and returns the handle of its entry that is called `file`.
    pub(crate) async fn file_in(&self, dir: &Path) -> Handle {
        self.lookup(self.mount(dir).await.unwrap(), "file").await
    }

    pub(crate) async fn lookup(&self, dir: Handle, name: &str) -> Handle {
        let name = name.as_bytes();
        let entry = v3::DirOpArgs { dir, name };
        let reply = self.request(&v3::Lookup { entry }).await;
        let results: v3::Results<v3::Lookup> = reply.decode().unwrap();
        results.into_result().unwrap().object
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

    /// Reads the first 100 bytes of a file.
    pub(crate) async fn read(&self, file: Handle) -> Result<Bytes, Status> {
        let call = v3::Read {
            file,
            offset: 0,
            count: 100,
        };
        let reply = self.request(&call).await;
        let results: v3::Results<v3::Read> = reply.decode().unwrap();
        Ok(results.into_result()?.data.into_bytes().unwrap())
    }

    /// Reads a short file as text, and retries while the server answers JUKEBOX. A search of a
    /// million files can take longer than [`flitfs_test_support::until`] would wait.
    pub(crate) async fn read_text(&self, file: Handle) -> Result<String, Status> {
        for _ in 0..RETRIES_MAX {
            match self.read(file).await {
                Err(Status::JUKEBOX) => tokio::time::sleep(RETRY_PAUSE).await,
                read => return read.map(|data| data.escape_ascii().to_string()),
            }
        }
        Err(Status::JUKEBOX)
    }

    /// Makes a call that must succeed.
    pub(crate) async fn call<P: v3::Procedure>(&self, call: P) {
        let reply = self.request(&call).await;
        let results: v3::Results<P> = reply.decode().unwrap();
        results.into_result().unwrap();
    }

    async fn request<R: Request>(&self, request: &R) -> Reply {
        let size = ReplySize::new(512);
        let call = self
            .0
            .call(procedure::<R>(), &root_credential(), request, size);
        call.await.unwrap()
    }
}

/// The arguments of a WRITE to the start of `file`.
pub(crate) fn write_call(file: Handle, data: Bytes, stable: Stability) -> v3::Write {
    v3::Write {
        file,
        offset: 0,
        count: data.len() as u32,
        stable,
        data: data.into(),
    }
}

pub(crate) fn root_credential() -> Credential {
    Credential::Sys(SysCredential {
        uid: 0,
        gid: 0,
        groups: Default::default(),
    })
}

/// Long enough that the client does not reconnect while a test keeps a disk stalled.
const SILENCE_MAX: Duration = Duration::from_secs(900);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const RETRIES_MAX: usize = 6000;
