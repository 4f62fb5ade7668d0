//! `flitfs mkdir`.

use flitfs_client::{Client, Mode, Url};

use crate::operands::Operands;
use crate::session::{Command, Session};
use crate::{limits, parse};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directories, as nfs://HOST[:PORT]/PATH
    #[arg(required = true, value_name = "URL", value_parser = parse::url())]
    urls: Vec<Url>,
    /// Make missing parents too, and accept a directory that exists
    #[arg(short, long)]
    parents: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let mode = Mode::new(0o777, limits::umask());
        let make = async |client: &Client, url: &Url| {
            if self.parents {
                client.create_dir_all(url.path(), mode).await?
            } else {
                client.create_dir(url.path(), mode).await?
            }
            Ok(())
        };
        Operands::new(session).each(&self.urls, make).await
    }
}
