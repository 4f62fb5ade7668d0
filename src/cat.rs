//! `flitfs cat`.

use flitfs_client::Url;

use crate::output;
use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file, as nfs://HOST[:PORT]/PATH
    #[arg(value_parser = parse::url())]
    url: Url,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let client = session.connect(&self.url).await?;
        let mut chunks = client.open(self.url.path()).await?.chunks().await?;
        while let Some(chunk) = chunks.next().await {
            output::write(chunk?).await?;
        }
        Ok(())
    }
}
