//! A mount, from its start to its end.

use std::io;
use std::path::Path;
use std::sync::Arc;

use flitfs_client::mount::{Mount, Node};
use fuser::{BackgroundSession, MountOption, SessionACL};

use crate::dispatch::Dispatcher;
use crate::operations::FileSystem;
use crate::{Options, Result};

/// A directory of a server that is mounted here.
pub struct Session {
    fs: Arc<FileSystem>,
    kernel: BackgroundSession,
}

impl Session {
    /// Mounts the directory `root` on `dir`.
    pub fn mount(mount: Mount, root: &Node, dir: &Path, options: Options) -> io::Result<Self> {
        let mut config = fuser::Config::default();
        config.mount_options = vec![MountOption::Subtype("flitfs".into())];
        config.n_threads = Some(2);
        if options.allow_other {
            config.acl = SessionACL::All;
        }
        let fs = FileSystem::new(mount, root, options);
        let session = fuser::Session::new(Dispatcher::new(fs.clone()), dir, &config)?;
        fs.notifier.get_or_init(|| session.notifier());
        let kernel = session.spawn()?;
        Ok(Self { fs, kernel })
    }

    /// Waits until the directory is unmounted, and all that was written is saved.
    pub async fn wait(self) -> Result<()> {
        let kernel = self.kernel;
        tokio::task::spawn_blocking(|| kernel.join())
            .await
            .map_err(io::Error::other)??;
        self.fs.finish().await
    }
}
