//! `flitfs cp`.

use std::io;

use anyhow::{bail, ensure};
use flitfs_client::{Mode, Transfer};

use crate::operands::Operands;
use crate::session::{Command, Session};
use crate::transfer::{self, Operand, Reporting};
use crate::{cat, limits};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Args {
    /// A local path, nfs://HOST[:PORT]/PATH, or - for standard input; DIR/. stands for the contents
    /// of DIR
    #[arg(required = true, value_name = "SOURCE", value_parser = Operand::parser())]
    sources: Vec<Operand>,
    /// The copy's name, or a directory to copy into; local, nfs://HOST[:PORT]/PATH, or - for
    /// standard output
    #[arg(value_parser = Operand::parser())]
    dest: Operand,
    /// Copy directories, and symlinks as symlinks
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Like -r, and also keep hard links, owners, extended attributes and ACLs
    #[arg(short, long)]
    archive: bool,
    /// With -r, copy what symlinks lead to
    #[arg(short = 'L', long)]
    dereference: bool,
    /// Replace files that are write-protected
    #[arg(short, long)]
    force: bool,
    /// Show no progress bar and no summary
    #[arg(short, long)]
    quiet: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        transfer::require_url(self.sources.iter().chain([&self.dest]))?;
        let mut operands = Operands::new(session);
        if matches!(self.dest, Operand::Standard) {
            return write_out(operands, self.sources).await;
        }
        let mut reporting = Reporting::new(self.quiet);
        let transfer = if let [Operand::Standard] = self.sources[..] {
            let mode = Mode::new(0o666, limits::umask());
            Transfer::from_reader(io::stdin(), mode, self.dest.locate(&mut operands).await?)
        } else {
            let is_path = |source: &Operand| !matches!(source, Operand::Standard);
            let alone = "standard input must be the only SOURCE; write ./- for a file of that name";
            ensure!(self.sources.iter().all(is_path), alone);
            let mut sources = Vec::new();
            for source in self.sources {
                sources.push(source.locate(&mut operands).await?);
            }
            reporting.after_interruption = Some("unlike cp, `flitfs sync` resumes a copy");
            Transfer::several(sources, self.dest.locate(&mut operands).await?)
        };
        let transfer = transfer
            .recursive(self.recursive || self.archive)
            .archive(self.archive)
            .follow_symlinks(self.dereference)
            .force(self.force);
        transfer::run(&operands, transfer, reporting).await
    }
}

/// Writes the files to standard output, one after the other.
async fn write_out(operands: Operands<'_>, sources: Vec<Operand>) -> anyhow::Result<()> {
    let url = |source| match source {
        Operand::Remote(url) => Ok(url),
        _ => {
            bail!("only a URL can be copied to standard output; write ./- for a file of that name")
        }
    };
    let urls: Vec<_> = sources.into_iter().map(url).collect::<Result<_, _>>()?;
    operands.each(&urls, cat::cat).await
}
