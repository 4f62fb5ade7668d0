//! `flitfs mkdir`.

use flitfs_client::{Mode, Url};
use rustix::process::umask;

use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory, as nfs://HOST[:PORT]/PATH
    #[arg(value_parser = parse::url())]
    url: Url,
    /// Make missing parents too, and accept a directory that exists
    #[arg(short, long)]
    parents: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        // The only way to read the mask is to set it.
        let mask = umask(rustix::fs::Mode::empty());
        umask(mask);
        let mode = Mode::new(0o777, mask.bits());
        let client = session.connect(&self.url).await?;
        if self.parents {
            client.create_dir_all(self.url.path(), mode).await?
        } else {
            client.create_dir(self.url.path(), mode).await?
        }
        Ok(())
    }
}
