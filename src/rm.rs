//! `flitfs rm`.

use std::io::ErrorKind;
use std::path::Path;

use flitfs_client::{Client, Error, Url};

use crate::operands::Operands;
use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The files, as nfs://HOST[:PORT]/PATH
    #[arg(required_unless_present = "force", value_name = "URL", value_parser = parse::url())]
    urls: Vec<Url>,
    /// Remove a directory and all that it holds
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Say nothing of a file that does not exist
    #[arg(short, long)]
    force: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let remove = async |client: &Client, url: &Url| Ok(self.remove(client, url.path()).await?);
        Operands::new(session).each(&self.urls, remove).await
    }
}

impl Args {
    async fn remove(&self, client: &Client, path: &Path) -> flitfs_client::Result<()> {
        let removed = if self.recursive {
            client.remove_all(path).await
        } else {
            client.remove_file(path).await
        };
        let Err(error) = removed else { return Ok(()) };
        if error.kind() == ErrorKind::IsADirectory && !self.recursive {
            let advice = format!("{}; use -r to remove it", error.cause());
            return Err(Error::new(error.subject(), std::io::Error::other(advice)));
        }
        // The error may be about a file within the tree, so look whether the tree itself is gone.
        let is_absent =
            |error: &Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
        if self.force
            && (is_absent(&error) || error.kind() == ErrorKind::StaleNetworkFileHandle)
            && let Err(error) = client.symlink_metadata(path).await
            && is_absent(&error)
        {
            return Ok(());
        }
        Err(error)
    }
}
