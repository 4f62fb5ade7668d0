//! `flitfs sync`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::bail;
use flitfs_client::{Excludes, Transfer};

use crate::limits;
use crate::operands::Operands;
use crate::session::{Command, Session};
use crate::transfer::{self, Operand, Reporting};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Args {
    /// A file or directory: a local path, or nfs://HOST[:PORT]/PATH
    #[arg(value_parser = Operand::path_parser())]
    source: Operand,
    /// The copy itself, not its parent; local, or nfs://HOST[:PORT]/PATH
    #[arg(value_parser = Operand::path_parser())]
    dest: Operand,
    /// Also keep hard links, owners, extended attributes and ACLs
    #[arg(short, long)]
    archive: bool,
    /// Delete from DEST what SOURCE lacks
    #[arg(long)]
    delete: bool,
    /// Neither copy nor delete what matches this pattern, as in rsync; repeat for several
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    exclude: Vec<OsString>,
    /// Compare files of the same size by their contents, not by their times
    #[arg(short, long)]
    checksum: bool,
    /// Skip files that are newer in DEST
    #[arg(short, long)]
    update: bool,
    /// Change nothing, and list what would change
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// List each change on standard output
    #[arg(short, long, alias = "itemize-changes")]
    itemize: bool,
    /// Move at most this many KiB a second, or a rate such as 1.5M
    #[arg(long, value_name = "RATE", value_parser = rate)]
    bwlimit: Option<u64>,
    /// Copy what the symlinks in SOURCE lead to
    #[arg(short = 'L', long)]
    dereference: bool,
    /// Has no effect, since a sync always copies directories
    #[arg(short, long)]
    recursive: bool,
    /// Show no progress bar and no summary
    #[arg(short, long)]
    quiet: bool,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        transfer::require_url([&self.source, &self.dest])?;
        let excludes = Excludes::new(&self.exclude)?;
        let mut operands = Operands::new(session);
        if self.delete {
            check_unambiguous(&self.source, &self.dest, &mut operands).await?;
        }
        let source = self.source.locate(&mut operands).await?;
        let transfer = Transfer::sync(source, self.dest.locate(&mut operands).await?)
            .archive(self.archive)
            .delete(self.delete)
            .exclude(excludes)
            .checksum(self.checksum)
            .update(self.update)
            .dry_run(self.dry_run)
            .bytes_per_second_max(self.bwlimit.unwrap_or(0))
            .follow_symlinks(self.dereference)
            .create_parents(limits::umask());
        let reporting = Reporting {
            itemizes: self.itemize || self.dry_run,
            is_dry_run: self.dry_run,
            after_interruption: (!self.dry_run).then_some("run the same command again to resume"),
            ..Reporting::new(self.quiet)
        };
        transfer::run(&operands, transfer, reporting).await
    }
}

/// Refuses operands with which rsync would delete in `DEST/NAME` alone, while we would empty DEST.
async fn check_unambiguous(
    source: &Operand,
    dest: &Operand,
    operands: &mut Operands<'_>,
) -> anyhow::Result<()> {
    let path = source.path().as_os_str().as_bytes();
    let means_contents = path.ends_with(b"/") || path.ends_with(b"/.");
    let Some(name) = source.path().file_name().filter(|_| !means_contents) else {
        return Ok(());
    };
    if dest.path().file_name() == Some(name)
        || !source.is_dir(operands).await?
        || !dest.has_entries(operands).await?
    {
        return Ok(());
    }
    let contents = source.quote_joined(Path::new(""));
    bail!(
        "with --delete, a SOURCE without a slash at its end is ambiguous, since DEST has another \
         name and is not empty; give one of these pairs:\n  \
         {contents} {}  to update only that subdirectory, as rsync would\n  \
         {contents} {}  to delete all else in DEST",
        dest.quote_joined(name.as_ref()),
        dest.quote_joined(Path::new("")),
    )
}

/// Bytes a second, written as for rsync: K and KiB are 1024, KB is 1000, and a bare number is KiB.
fn rate(text: &str) -> Result<u64, &'static str> {
    const EXPECTED: &str = "expected KiB a second, or a number with B, K, M or G, such as 1.5M";
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = text[number.len()..].to_ascii_uppercase();
    let (prefix, rest) = unit.split_at_checked(1).unwrap_or(("K", ""));
    let power = "BKMGT".find(prefix).filter(|_| unit.is_ascii());
    let base: f64 = match rest {
        "" | "IB" => 1024.0,
        "B" => 1000.0,
        _ => return Err(EXPECTED),
    };
    let number = number.parse::<f64>().ok().filter(|it| *it >= 0.0);
    let (number, power) = number.zip(power).ok_or(EXPECTED)?;
    Ok((number * base.powi(power as i32)).ceil() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_has_the_units_of_rsync() {
        for (text, bytes) in [
            ("0", 0),
            ("100", 102_400),
            ("1.5m", 3 << 19),
            ("2MiB", 2 << 20),
            ("2MB", 2_000_000),
            ("600B", 600),
        ] {
            assert_eq!(rate(text), Ok(bytes));
        }
        for text in ["", "M", "-1", "1X", "1Mbit", "inf", "1\u{e9}"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }
}
