//! `flitfs rm`.

use std::io::ErrorKind;

use anyhow::bail;
use flitfs_client::Url;

use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file, as nfs://HOST[:PORT]/PATH
    #[arg(value_parser = parse::url())]
    url: Url,
    /// Remove a directory and all that it holds
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let client = session.connect(&self.url).await?;
        let path = self.url.path();
        if self.recursive {
            return Ok(client.remove_all(path).await?);
        }
        match client.remove_file(path).await {
            Err(error) if error.kind() == ErrorKind::IsADirectory => {
                bail!("{error}; use -r to remove it")
            }
            removed => Ok(removed?),
        }
    }
}
