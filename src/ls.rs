//! `flitfs ls`.

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use flitfs_client::{Client, DirEntry, Metadata, Url};

use crate::output;
use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A directory or file, as nfs://HOST[:PORT]/PATH
    #[arg(value_parser = parse::url())]
    url: Url,
    /// Show modes, owners, sizes, times and symlink targets too
    #[arg(short, long)]
    long: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let client = session.connect(&self.url).await?;
        let path = self.url.path();
        let own = client.symlink_metadata(path).await?;
        let follows = own.is_symlink() && !self.long;
        if own.is_dir() || (follows && client.metadata(path).await.is_ok_and(|m| m.is_dir())) {
            return self.list(&client, path).await;
        }
        let target = if own.is_symlink() {
            Some(client.read_link(path).await?)
        } else {
            None
        };
        let row = Row {
            name: path.into(),
            metadata: own,
            target,
        };
        self.print(&[row]).await
    }
}

struct Row {
    name: OsString,
    metadata: Metadata,
    target: Option<PathBuf>,
}

impl Args {
    async fn list(&self, client: &Client, path: &Path) -> anyhow::Result<()> {
        let mut rows = Vec::new();
        let mut is_complete = true;
        let mut entries = client.read_dir(path).await?;
        while let Some(entry) = entries.next().await {
            match self.row(entry).await {
                Ok(row) => rows.push(row),
                Err(error) if error.kind() == ErrorKind::TimedOut => return Err(error.into()),
                Err(error) => {
                    crate::report(&crate::advice::explain(&error));
                    is_complete = false;
                }
            }
        }
        rows.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        self.print(&rows).await?;
        ensure!(is_complete, crate::Reported);
        Ok(())
    }

    async fn row(&self, entry: flitfs_client::Result<DirEntry>) -> flitfs_client::Result<Row> {
        let entry = entry?;
        let target = if self.long && entry.metadata().is_symlink() {
            Some(entry.read_link().await?)
        } else {
            None
        };
        Ok(Row {
            name: entry.name().into(),
            metadata: *entry.metadata(),
            target,
        })
    }

    async fn print(&self, rows: &[Row]) -> anyhow::Result<()> {
        let numbers = |m: &Metadata| [m.links, m.uid.into(), m.gid.into(), m.size];
        let widths = [0, 1, 2, 3].map(|column| {
            let largest = rows.iter().map(|row| numbers(&row.metadata)[column]).max();
            largest.unwrap_or_default().to_string().len()
        });
        let mut text = Vec::new();
        for Row {
            name,
            metadata,
            target,
        } in rows
        {
            if self.long {
                write!(text, "{} ", output::mode(metadata))?;
                for (number, width) in numbers(metadata).into_iter().zip(widths) {
                    write!(text, "{number:width$} ")?;
                }
                write!(text, "{} ", output::time(metadata.modified, "%F %R"))?;
            }
            text.extend(output::name(name));
            if let Some(target) = target.as_ref().filter(|_| self.long) {
                text.extend(b" -> ");
                text.extend(output::name(target));
            }
            text.push(b'\n');
        }
        output::write(text).await
    }
}
