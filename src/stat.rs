//! `flitfs stat`.

use std::io::Write;
use std::path::Path;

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
    /// Describe what a symlink leads to
    #[arg(short = 'L', long)]
    dereference: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let describe = async |client: &Client, url: &Url| self.describe(client, url.path()).await;
        Operands::new(session).each(&self.urls, describe).await
    }
}

impl Args {
    async fn describe(&self, client: &Client, path: &Path) -> anyhow::Result<()> {
        let metadata = if self.dereference {
            client.metadata(path).await?
        } else {
            client.symlink_metadata(path).await?
        };
        let mut text = [b"path:     ", &output::name(path)[..], b"\n"].concat();
        if metadata.is_symlink() {
            let target = output::name(client.read_link(path).await?);
            text.extend([b"target:   ", &target[..], b"\n"].concat());
        }
        let time = |time| output::time(time, "%F %T%.9f %z");
        for (label, value) in [
            ("type:", metadata.file_type.to_string()),
            (
                "mode:",
                format!("{:04o} ({})", metadata.mode, output::mode(&metadata)),
            ),
            ("size:", metadata.size.to_string()),
            ("used:", metadata.used.to_string()),
            ("links:", metadata.links.to_string()),
            ("uid:", metadata.uid.to_string()),
            ("gid:", metadata.gid.to_string()),
            ("device:", format!("{:#x}", metadata.device)),
            ("inode:", metadata.inode.to_string()),
            ("accessed:", time(metadata.accessed)),
            ("modified:", time(metadata.modified)),
            ("changed:", time(metadata.changed)),
        ] {
            writeln!(text, "{label:9} {value}")?;
        }
        output::write(text).await
    }
}
