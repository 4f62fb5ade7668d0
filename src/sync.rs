//! `flitfs sync`.

use flitfs_client::Transfer;

use crate::session::{Command, Session};
use crate::transfer::{self, Operand};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file or directory: a local path, or nfs://HOST[:PORT]/PATH
    #[arg(value_parser = Operand::parser())]
    source: Operand,
    /// The copy itself, not its parent; local, or nfs://HOST[:PORT]/PATH
    #[arg(value_parser = Operand::parser())]
    dest: Operand,
    /// Copy what the symlinks in SOURCE lead to
    #[arg(short = 'L', long)]
    dereference: bool,
    /// Show no progress bar
    #[arg(short, long)]
    quiet: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let sync = transfer::run(session, [self.source, self.dest], self.quiet, |from, to| {
            Transfer::sync(from, to).follow_symlinks(self.dereference)
        });
        let done = sync.await?;
        tracing::debug!(
            "copied {} files with {} bytes; {} files and {} bytes were in place",
            done.files,
            done.bytes,
            done.files_kept,
            done.bytes_kept
        );
        Ok(())
    }
}
