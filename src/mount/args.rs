//! The command line of `flitfs mount`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use flitfs_client::{Url, UrlError};
use flitfs_fuse::Options;

use crate::connection_args::ConnectionArgs;

#[derive(clap::Args)]
#[group(skip)]
#[command(args_override_self = true, after_help = LOG_HELP)]
pub(crate) struct Args {
    /// The directory to mount, as nfs://HOST/PATH
    #[arg(value_name = "URL", value_parser = OsStringValueParser::new().try_map(Source::parse))]
    pub(super) source: Source,
    /// Where to mount it
    pub(super) dir: PathBuf,
    /// Mount only for as long as this command runs, and exit as it does
    #[arg(last = true)]
    pub(super) command: Vec<OsString>,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Stay until the mount ends, and log to standard error
    #[arg(short, long)]
    pub(super) foreground: bool,
    /// How long attributes and names are used without asking the server [default: 3]
    #[arg(long, value_name = "N", value_parser = cache_seconds)]
    cache_seconds: Option<Duration>,
    /// Let other users use the mount, each as themselves
    #[arg(long)]
    allow_other: bool,
    /// Options as in fstab, such as ro,noexec,vers=3, and any long option as NAME=VALUE
    #[arg(short = 'o', value_name = "OPTIONS", value_delimiter = ',')]
    options: Vec<OsString>,
    #[command(flatten)]
    pub(super) connection: ConnectionArgs,
    #[command(flatten)]
    pub(super) capture: crate::capture::Args,
}

impl Args {
    pub(super) fn mount_options(&self) -> Options {
        let mut options = Options::default();
        options.source = self.source.text.clone();
        options.cache_time = self.cache_seconds.unwrap_or(options.cache_time);
        options.allow_other = self.allow_other;
        options.read_only = self.read_only || self.is_set("ro", "rw");
        options.no_exec = self.is_set("noexec", "exec");
        options.sync = self.is_set("sync", "async");
        options
    }

    /// Of an option and its opposite, the last one counts.
    fn is_set(&self, name: &str, opposite: &str) -> bool {
        let last = self
            .options
            .iter()
            .rfind(|&it| it == name || it == opposite);
        last.is_some_and(|it| it == name)
    }
}

/// What is mounted.
#[derive(Clone)]
pub(super) struct Source {
    pub(super) url: Url,
    /// The URL as it was typed, by which mount(8) tells that a line of fstab is mounted.
    text: String,
}

impl Source {
    fn parse(typed: OsString) -> Result<Self, UrlError> {
        let url = Url::parse(&typed)?;
        let text = typed.into_string().ok();
        let text = text.filter(|text| !text.contains(char::is_control));
        let text = text.unwrap_or_else(|| url.to_string());
        Ok(Self { url, text })
    }
}

fn cache_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|n| (0.0..=1e8).contains(n));
    let seconds = seconds.ok_or("expected a number of seconds from 0 to 100000000")?;
    Ok(Duration::from_secs_f64(seconds))
}

const LOG_HELP: &str = "A mount waits for its server for ever: --timeout bounds only connecting. \
    In the background, it logs to a file in ~/.local/state/flitfs/mounts.";
