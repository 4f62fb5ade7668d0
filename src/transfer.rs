//! What `cp` and `sync` share: their operands, the progress bar, and the reporting of failures.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::bail;
use clap::builder::{OsStringValueParser, TypedValueParser};
use flitfs_client::{Location, Progress, Transfer, Url, UrlError};
use indicatif::{ProgressBar, ProgressStyle};

use crate::advice;
use crate::session::Session;

/// Runs the transfer that `prepare` makes of a source and a destination.
pub(crate) async fn run(
    session: &Session,
    operands: [Operand; 2],
    quiet: bool,
    prepare: impl FnOnce(Location, Location) -> Transfer,
) -> anyhow::Result<Progress> {
    if let [Operand::Local(_), Operand::Local(_)] = operands {
        bail!("neither SOURCE nor DEST is a URL of the form nfs://HOST[:PORT]/PATH");
    }
    let [source, dest] = operands;
    let transfer = prepare(source.locate(session).await?, dest.locate(session).await?);
    let bar = Bar::new(quiet)?;
    let for_progress = bar.0.clone();
    let for_failures = bar.0.clone();
    let transfer = transfer
        .on_progress(move |progress| show(&for_progress, progress))
        .keep_going(move |error| for_failures.suspend(|| crate::report(&advice::explain(&error))));
    Ok(transfer.run().await?)
}

/// A SOURCE or DEST.
#[derive(Clone)]
pub(crate) enum Operand {
    Local(PathBuf),
    Remote(Url),
}

impl Operand {
    pub(crate) fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(Self::parse)
    }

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
