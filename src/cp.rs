//! `flitfs cp`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::bail;
use clap::builder::{OsStringValueParser, TypedValueParser};
use flitfs_client::{Location, Progress, Transfer, Url, UrlError};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A local path, or nfs://HOST[:PORT]/PATH; DIR/. stands for the contents of DIR
    #[arg(value_parser = OsStringValueParser::new().try_map(Operand::parse))]
    source: Operand,
    /// The copy's name, or a directory to copy into; local, or nfs://HOST[:PORT]/PATH
    #[arg(value_parser = OsStringValueParser::new().try_map(Operand::parse))]
    dest: Operand,
    /// Copy directories, and symlinks as symlinks
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// With -r, copy what symlinks lead to
    #[arg(short = 'L', long)]
    dereference: bool,
    /// Show no progress bar
    #[arg(short, long)]
    quiet: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        if let (Operand::Local(_), Operand::Local(_)) = (&self.source, &self.dest) {
            bail!("neither SOURCE nor DEST is a URL of the form nfs://HOST[:PORT]/PATH");
        }
        // Each level of a local tree holds descriptors while it is walked.
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        let _ = setrlimit(Resource::Nofile, descriptors);

        let source = self.source.locate(session).await?;
        let dest = self.dest.locate(session).await?;
        let bar = Bar::new(self.quiet)?;
        let (for_progress, for_failures) = (bar.0.clone(), bar.0.clone());
        let transfer = Transfer::new(source, dest)
            .recursive(self.recursive)
            .follow_symlinks(self.dereference)
            .on_progress(move |progress| show(&for_progress, progress))
            .keep_going(move |error| for_failures.suspend(|| crate::report(&error)));
        let Progress { files, bytes, .. } = transfer.run().await?;
        drop(bar);
        tracing::debug!("copied {files} files with {bytes} bytes");
        Ok(())
    }
}

#[derive(Clone)]
enum Operand {
    Local(PathBuf),
    Remote(Url),
}

impl Operand {
    fn parse(text: OsString) -> Result<Self, UrlError> {
        match Url::parse(&text) {
            Err(UrlError::Scheme) => Ok(Self::Local(text.into())),
            url => url.map(Self::Remote),
        }
    }

    async fn locate(self, session: &Session) -> flitfs_client::Result<Location> {
        Ok(match self {
            Self::Local(path) => Location::local(path),
            Self::Remote(url) => Location::remote(&session.connect(&url).await?, url.path()),
        })
    }
}

/// A progress bar, if standard error is a terminal. It goes away when dropped.
struct Bar(ProgressBar);

impl Bar {
    fn new(quiet: bool) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template(
            "{wide_bar} {binary_bytes:>11} of {binary_total_bytes}, {binary_bytes_per_sec:>13}{msg}",
        )?;
        let bar = if quiet {
            ProgressBar::hidden()
        } else {
            ProgressBar::new(0)
        };
        Ok(Self(bar.with_style(style)))
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

fn show(bar: &ProgressBar, progress: Progress) {
    if bar.is_hidden() {
        return;
    }
    bar.set_length(progress.bytes_found);
    bar.set_position(progress.bytes);
    if progress.files > 1 {
        bar.set_message(format!(", {} files", progress.files));
    }
}
