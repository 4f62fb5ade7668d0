//! `flitfs cp`.

use flitfs_client::{Progress, Transfer};

use crate::session::{Command, Session};
use crate::transfer::{self, Operand};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A local path, or nfs://HOST[:PORT]/PATH; DIR/. stands for the contents of DIR
    #[arg(value_parser = Operand::parser())]
    source: Operand,
    /// The copy's name, or a directory to copy into; local, or nfs://HOST[:PORT]/PATH
    #[arg(value_parser = Operand::parser())]
    dest: Operand,
    /// Copy directories, and symlinks as symlinks
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// With -r, copy what symlinks lead to
    #[arg(short = 'L', long)]
    dereference: bool,
    /// Replace files that are write-protected
    #[arg(short, long)]
    force: bool,
    /// Show no progress bar
    #[arg(short, long)]
    quiet: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let copy = transfer::run(session, [self.source, self.dest], self.quiet, |from, to| {
            Transfer::new(from, to)
                .recursive(self.recursive)
                .follow_symlinks(self.dereference)
                .force(self.force)
        });
        let Progress { files, bytes, .. } = copy.await?;
        tracing::debug!("copied {files} files with {bytes} bytes");
        Ok(())
    }
}
