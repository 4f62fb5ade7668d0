//! What `cp` and `sync` share: their operands, and all that they report.

mod progress;

use std::ffi::OsString;
use std::fmt::Write;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use flitfs_client::{Change, ChangeKind, Location, Transfer, Url, UrlError, escape};
use progress::Bar;
use tokio::sync::mpsc;

use crate::operands::Operands;
use crate::{advice, output, shell};

/// A SOURCE or DEST.
#[derive(Clone)]
pub(crate) enum Operand {
    Local(PathBuf),
    Remote(Url),
    /// Standard input or output.
    Standard,
}

impl Operand {
    pub(crate) fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(Self::parse)
    }

    /// Like [`Self::parser`], but refuses `-`.
    pub(crate) fn path_parser() -> impl TypedValueParser<Value = Self> {
        Self::parser().try_map(|operand| match operand {
            Self::Standard => Err("only cp copies a stream; write ./- for a file of that name"),
            path => Ok(path),
        })
    }

    pub(crate) async fn locate(self, operands: &mut Operands<'_>) -> anyhow::Result<Location> {
        Ok(match self {
            Self::Local(path) => Location::local(path),
            Self::Remote(url) => Location::remote(&operands.connect(&url).await?, url.path()),
            Self::Standard => bail!("- is not a path"),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        match self {
            Self::Local(path) => path,
            Self::Remote(url) => url.path(),
            Self::Standard => Path::new("-"),
        }
    }

    /// The word for a shell that names `name` in this directory.
    pub(crate) fn quote_joined(&self, name: &Path) -> String {
        let server = match self {
            Self::Remote(url) => url.with_path(Path::new("/")).to_string(),
            _ => String::new(),
        };
        let path = self.path().join(name);
        let server = server.trim_end_matches('/').as_bytes();
        shell::quote([server, path.as_os_str().as_bytes()].concat())
    }

    /// Whether it leads to a directory. A path that leads nowhere is left for the copy to report.
    pub(crate) async fn is_dir(&self, operands: &mut Operands<'_>) -> anyhow::Result<bool> {
        let Self::Remote(url) = self else {
            return Ok(self.path().is_dir());
        };
        match operands.connect(url).await?.metadata(url.path()).await {
            Err(error) if error.cause().is_lasting() => Err(error.into()),
            found => Ok(found.is_ok_and(|found| found.is_dir())),
        }
    }

    /// Whether it is a directory that is not known to be empty.
    pub(crate) async fn has_entries(&self, operands: &mut Operands<'_>) -> anyhow::Result<bool> {
        if !self.is_dir(operands).await? {
            return Ok(false);
        }
        let Self::Remote(url) = self else {
            return Ok(!self
                .path()
                .read_dir()
                .is_ok_and(|mut it| it.next().is_none()));
        };
        let mut listing = operands.connect(url).await?.read_dir(url.path()).await?;
        Ok(listing.next().await.is_some())
    }

    fn parse(text: OsString) -> Result<Self, UrlError> {
        match Url::parse(&text) {
            _ if text == "-" => Ok(Self::Standard),
            Err(UrlError::Scheme) => Ok(Self::Local(text.into())),
            url => url.map(Self::Remote),
        }
    }
}

pub(crate) fn require_url<'a>(all: impl IntoIterator<Item = &'a Operand>) -> anyhow::Result<()> {
    ensure!(
        all.into_iter().any(|it| matches!(it, Operand::Remote(_))),
        "neither SOURCE nor DEST is a URL of the form nfs://HOST[:PORT]/PATH"
    );
    Ok(())
}

/// What is said about a transfer.
pub(crate) struct Reporting {
    pub(crate) is_quiet: bool,
    pub(crate) itemizes: bool,
    pub(crate) is_dry_run: bool,
    /// The advice for a user who has interrupted it.
    pub(crate) after_interruption: Option<&'static str>,
}

impl Reporting {
    pub(crate) fn new(is_quiet: bool) -> Self {
        Self {
            is_quiet,
            itemizes: false,
            is_dry_run: false,
            after_interruption: None,
        }
    }
}

/// Runs a transfer between locations that `operands` has connected to.
pub(crate) async fn run(
    operands: &Operands<'_>,
    transfer: Transfer,
    reporting: Reporting,
) -> anyhow::Result<()> {
    let clients = operands.clients();
    let is_watched = !reporting.is_quiet && io::stderr().is_terminal();
    // A bar would be drawn over a list on the same terminal.
    let lists_there = reporting.itemizes && io::stdout().is_terminal();
    let has_bar = is_watched && !lists_there && !reporting.is_dry_run;
    let bar = Bar::new(has_bar)?;
    let (for_progress, for_failures) = (bar.clone(), bar.clone());
    let mut transfer = transfer
        .count_ahead(has_bar)
        .on_progress(move |progress| for_progress.update(progress))
        .keep_going(move |error| for_failures.report(&advice::explain(&error)));
    let mut changes = None;
    if reporting.itemizes {
        let (sender, receiver) = mpsc::channel(CHANGES_QUEUED_MAX);
        transfer = transfer.itemize(sender);
        changes = Some(receiver);
    }
    let mut unfinished = Unfinished {
        bar: &bar,
        advice: reporting.after_interruption.filter(|_| !reporting.is_quiet),
    };
    let listing = async {
        match list(changes).await {
            // A dry run is only its list. A real one must go on without a reader.
            Err(error) if reporting.is_dry_run => Err(error),
            Err(error) if error.is::<output::Closed>() => Ok(Ok(())),
            listed => Ok(listed),
        }
    };
    let work = async { tokio::try_join!(async { Ok(transfer.run().await) }, listing) };
    let ended = tokio::select! {
        ended = work => ended,
        never = bar.keep_drawing(&clients) => match never {},
    };
    unfinished.advice = None;
    drop(unfinished);
    let (copied, listed) = ended?;
    let has_run_through = copied
        .as_ref()
        .err()
        .is_none_or(|error| matches!(error.cause(), flitfs_client::Cause::Incomplete(_)));
    if has_run_through {
        let summary = bar.summary(reporting.is_dry_run);
        if is_watched {
            crate::report(&summary);
        } else {
            tracing::debug!("{summary}");
        }
    }
    copied?;
    listed
}

/// Takes the bar away when it is dropped. If it still has advice then, a signal has cancelled the
/// command.
struct Unfinished<'a> {
    bar: &'a Bar,
    advice: Option<&'static str>,
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.bar.clear();
        if let Some(advice) = self.advice {
            crate::report(&format_args!("interrupted; {advice}"));
        }
    }
}

/// Writes a line for each change. Names are escaped, so that none can pass for a further line.
async fn list(changes: Option<mpsc::Receiver<Change>>) -> anyhow::Result<()> {
    let Some(mut changes) = changes else {
        return Ok(());
    };
    let mut batch = Vec::new();
    while changes.recv_many(&mut batch, CHANGES_QUEUED_MAX).await > 0 {
        let mut lines = String::new();
        for change in batch.drain(..) {
            let word = match change.kind {
                ChangeKind::Create => "create",
                ChangeKind::Update => "update",
                ChangeKind::Attributes => "attrs",
                ChangeKind::Delete => "delete",
            };
            let is_top = change.path.as_os_str().is_empty();
            let top = if is_top { "." } else { "" };
            let slash = if change.is_dir { "/" } else { "" };
            writeln!(lines, "{word:6} {top}{}{slash}", escape(&change.path))?;
        }
        output::write(lines).await?;
    }
    Ok(())
}

const CHANGES_QUEUED_MAX: usize = 1024;
