//! An NFSv3 client that reaches any export over one connection, and never hides a "try later".

use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;
use flitfs_nfs::v3::{self, Handle, Stability, Status};
use flitfs_nfs::{Request, mount};
use flitfs_rpc::client::{Client, Config, Reply, ReplySize};
use flitfs_rpc::{Credential, SysCredential};

use crate::limits::procedure;

#[derive(Clone)]
pub(super) struct Peer(Client);

impl Peer {
    /// Also makes a first call, whose reply brings an RDMA client its credits.
    pub(super) async fn connect(addr: SocketAddr, config: Config) -> Self {
        let peer = Self(Client::connect(addr, config).await.unwrap());
        peer.request(&v3::Null).await;
        peer
    }

    /// MOUNT is served on TCP.
    pub(super) async fn mount(&self, path: &Path) -> Result<Handle, Status> {
        let path = path.as_os_str().as_bytes();
        let reply = self.request(&mount::Mount { path }).await;
        let outcome: <mount::Mount as Request>::Results<'_> = reply.decode().unwrap();
        outcome.into_result().map(|mounted| mounted.handle)
    }

    /// The handle of `file` in the directory `dir`.
    pub(super) async fn file_in(&self, dir: &Path) -> Handle {
        self.lookup(self.mount(dir).await.unwrap(), "file").await
    }

    pub(super) async fn lookup(&self, dir: Handle, name: &str) -> Handle {
        let name = name.as_bytes();
        let entry = v3::DirOpArgs { dir, name };
        let reply = self.request(&v3::Lookup { entry }).await;
        let results: v3::Results<v3::Lookup> = reply.decode().unwrap();
        results.into_result().unwrap().object
    }

    pub(super) async fn read(&self, file: Handle) -> Result<Bytes, Status> {
        let (offset, count) = (0, 100);
        let call = v3::Read {
            file,
            offset,
            count,
        };
        let reply = self.request(&call).await;
        let results: v3::Results<v3::Read> = reply.decode().unwrap();
        Ok(results.into_result()?.data.into_bytes().unwrap())
    }

    /// Makes a call that must succeed.
    pub(super) async fn call<P: v3::Procedure>(&self, call: P) {
        let reply = self.request(&call).await;
        let results: v3::Results<P> = reply.decode().unwrap();
        results.into_result().unwrap();
    }

    async fn request<R: Request>(&self, request: &R) -> Reply {
        let size = ReplySize::new(512);
        let call = self.0.call(procedure::<R>(), &root(), request, size);
        call.await.unwrap()
    }
}

pub(super) fn write(file: Handle, data: Bytes, stable: Stability) -> v3::Write {
    v3::Write {
        file,
        offset: 0,
        count: data.len() as u32,
        stable,
        data: data.into(),
    }
}

pub(super) fn root() -> Credential {
    Credential::Sys(SysCredential {
        uid: 0,
        gid: 0,
        groups: Default::default(),
    })
}
