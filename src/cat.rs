//! `flitfs cat`.

use flitfs_client::{Client, Url};

use crate::operands::Operands;
use crate::output;
use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The files, as nfs://HOST[:PORT]/PATH
    #[arg(required = true, value_name = "URL", value_parser = parse::url())]
    urls: Vec<Url>,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        Operands::new(session).each(&self.urls, cat).await
    }
}

pub(crate) async fn cat(client: &Client, url: &Url) -> anyhow::Result<()> {
    let mut chunks = client.open(url.path()).await?.chunks().await?;
    while let Some(chunk) = chunks.next().await {
        output::write(chunk?).await?;
    }
    Ok(())
}
