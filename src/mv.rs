//! `flitfs mv`.

use std::io::ErrorKind;

use anyhow::ensure;
use flitfs_client::{Metadata, Url};

use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file, as nfs://HOST[:PORT]/PATH
    #[arg(value_parser = parse::url())]
    source: Url,
    /// Its new name in the same export, or a directory to move it into
    #[arg(value_parser = parse::url())]
    dest: Url,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let Self { source, dest } = self;
        let client = session.connect(&source).await?;
        ensure!(
            client.has_same_export(&session.connect(&dest).await?),
            "{source} and {dest} are not in the same export; use cp -r, and then rm -r"
        );
        let is_dir = match client.metadata(dest.path()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            found => found?.is_dir(),
        };
        let to = match source.path().file_name() {
            Some(name) if is_dir => dest.path().join(name),
            _ => dest.path().into(),
        };
        let moved = client.symlink_metadata(source.path()).await?;
        if let Ok(replaced) = client.symlink_metadata(&to).await {
            let is_replaced =
                |m: Metadata| (m.device, m.inode) == (replaced.device, replaced.inode);
            // RENAME would succeed, and leave both names (RFC 1813 §3.3.14).
            ensure!(
                !is_replaced(moved),
                "{source} is the same file as the one that it would replace"
            );
            // Replacing a file with a symlink to that file would lose the data, and leave a loop.
            ensure!(
                !client.metadata(source.path()).await.is_ok_and(is_replaced),
                "{source} is a symbolic link to the file that it would replace"
            );
        }
        Ok(client.rename(source.path(), to).await?)
    }
}
