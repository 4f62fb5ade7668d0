//! `flitfs mount`.

use std::path::PathBuf;

use flitfs_client::{Follow, Url};

use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory to mount, as nfs://HOST/PATH
    #[arg(value_parser = crate::parse::url())]
    url: Url,
    /// Where to mount it
    dir: PathBuf,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let client = session.connect(&self.url).await?;
        let mount = client.mount().clone();
        let root = mount.resolve(self.url.path(), Follow::Yes).await?;
        let options = flitfs_fuse::Options::default();
        let session = flitfs_fuse::Session::mount(mount, &root, &self.dir, options)?;
        Ok(session.wait().await?)
    }
}
