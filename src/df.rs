//! `flitfs df`.

use flitfs_client::{Capacity, Url};
use indicatif::HumanBytes;

use crate::output;
use crate::parse;
use crate::session::{Command, Session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Any file on the file system, as nfs://HOST[:PORT]/PATH
    #[arg(value_parser = parse::url())]
    url: Url,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let client = session.connect(&self.url).await?;
        let usage = client.usage(self.url.path()).await?;
        let rows = [
            row("", ["total", "used", "available"].map(String::from)),
            row(
                "space",
                columns(usage.bytes).map(|n| HumanBytes(n).to_string()),
            ),
            row("bytes", columns(usage.bytes).map(|n| n.to_string())),
            row("files", columns(usage.files).map(|n| n.to_string())),
        ];
        output::write(rows.concat()).await
    }
}

fn columns(capacity: Capacity) -> [u64; 3] {
    let used = capacity.total.saturating_sub(capacity.free);
    [capacity.total, used, capacity.available]
}

fn row(label: &str, [total, used, available]: [String; 3]) -> String {
    format!("{label:5} {total:>17} {used:>17} {available:>17}\n")
}
