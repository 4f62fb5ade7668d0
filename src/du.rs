//! `flitfs du`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_client::{Client, DirEntry, Follow, Metadata, Url};

use crate::operands::Operands;
use crate::output::{self, Buffer};
use crate::parse;
use crate::session::{Command, Session};
use crate::walk::{Contents, Walk};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// Directories or files, as nfs://HOST[:PORT]/PATH
    #[arg(required = true, value_name = "URL", value_parser = parse::url())]
    urls: Vec<Url>,
    /// Show only the total of each URL
    #[arg(short, long, conflicts_with = "max_depth")]
    summarize: bool,
    /// Show only the directories down to N levels below each URL
    #[arg(short = 'd', long, value_name = "N")]
    max_depth: Option<usize>,
    /// Show sizes such as 1.5M, and not as a number of KiB
    #[arg(short, long)]
    human_readable: bool,
    /// Show sizes as a number of KiB (the default)
    #[arg(short = 'k', overrides_with = "human_readable")]
    _kibibytes: bool,
    /// Add up the lengths of the files, and not the space that they take
    #[arg(long)]
    apparent_size: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help, display_order = 901)]
    help: Option<bool>,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let mut operands = Operands::new(session);
        let mut tops = Vec::new();
        for url in &self.urls {
            let entry = async {
                let client = operands.connect(url).await?;
                client.entry(url.path(), Follow::No).await
            };
            let entry = entry.await;
            tops.extend(operands.check(entry)?);
        }
        let mut count = Count {
            args: &self,
            operands,
            empty: Sum {
                is_apparent: self.apparent_size,
                tops: Arc::new(tops.iter().map(|top| top.metadata().id()).collect()),
                bytes: 0,
                shared: Vec::new(),
            },
            servers: Vec::new(),
            seen: HashSet::new(),
            output: Buffer::default(),
        };
        for top in tops {
            count.operand(top).await?;
        }
        count.output.flush().await?;
        count.operands.finish()
    }
}

/// The device and inode numbers of a file.
type FileId = (u64, u64);

/// The size of some files that are not directories.
#[derive(Clone)]
struct Sum {
    is_apparent: bool,
    /// The operands, any of which may also lie within another.
    tops: Arc<HashSet<FileId>>,
    /// Of the files that can be met only once.
    bytes: u64,
    /// The other files, each with its size.
    shared: Vec<(FileId, u64)>,
}

impl Sum {
    fn size_of(&self, file: &Metadata) -> u64 {
        if !self.is_apparent {
            file.used
        } else if file.is_file() || file.is_symlink() {
            file.size
        } else {
            0
        }
    }
}

impl Contents for Sum {
    fn add(&mut self, entry: &DirEntry) {
        let file = entry.metadata();
        if file.is_dir() {
            return;
        }
        if file.links > 1 || self.tops.contains(&file.id()) {
            self.shared.push((file.id(), self.size_of(file)));
        } else {
            self.bytes = self.bytes.saturating_add(self.size_of(file));
        }
    }
}

/// One run of the command.
struct Count<'a> {
    args: &'a Args,
    operands: Operands<'a>,
    empty: Sum,
    /// A client of each server.
    servers: Vec<Client>,
    /// The files that were counted and may be met again, with their index in `servers`.
    seen: HashSet<(usize, FileId)>,
    output: Buffer,
}

impl Count<'_> {
    async fn operand(&mut self, top: DirEntry) -> anyhow::Result<()> {
        let is_same = |it: &Client| it.has_same_server(top.client());
        let server = self.servers.iter().position(is_same).unwrap_or_else(|| {
            self.servers.push(top.client().clone());
            self.servers.len() - 1
        });
        let file = top.metadata();
        if file.is_dir() {
            self.tree(server, top).await
        } else if self.seen.insert((server, file.id())) {
            self.print(self.empty.size_of(file), top.path()).await
        } else {
            Ok(())
        }
    }

    async fn tree(&mut self, server: usize, top: DirEntry) -> anyhow::Result<()> {
        let mut walk = Walk::new(top, self.empty.clone(), true);
        // The directories above the present one, each with its total so far.
        let mut open = Vec::new();
        while let Some(listed) = walk.next().await {
            self.close(&mut open, listed.depth).await?;
            let dir = listed.dir.metadata();
            let is_repeat = listed.depth > open.len()
                || self.empty.tops.contains(&dir.id()) && !self.seen.insert((server, dir.id()));
            if is_repeat {
                continue;
            }
            for error in listed.errors {
                self.output.flush().await?;
                self.operands.check(Err::<(), _>(error))?;
            }
            let Sum { bytes, shared, .. } = listed.contents;
            let new = shared.into_iter();
            let new = new.filter_map(|(id, size)| self.seen.insert((server, id)).then_some(size));
            let sizes = new.chain([self.empty.size_of(dir)]);
            open.push((listed.path, sizes.fold(bytes, u64::saturating_add)));
        }
        self.close(&mut open, 0).await
    }

    /// Prints the directories at `depth` and below, whose totals are now complete.
    async fn close(&mut self, open: &mut Vec<(PathBuf, u64)>, depth: usize) -> anyhow::Result<()> {
        let depth_max = self.args.summarize.then_some(0).or(self.args.max_depth);
        while open.len() > depth
            && let Some((path, bytes)) = open.pop()
        {
            if depth_max.is_none_or(|max| open.len() <= max) {
                self.print(bytes, &path).await?;
            }
            if let Some((_, total)) = open.last_mut() {
                *total = total.saturating_add(bytes);
            }
        }
        Ok(())
    }

    async fn print(&mut self, bytes: u64, path: &Path) -> anyhow::Result<()> {
        let size = if self.args.human_readable {
            output::human_size(bytes)
        } else {
            bytes.div_ceil(1024).to_string()
        };
        let line = [size.as_bytes(), b"\t", &output::name(path), b"\n"];
        self.output.write(&line.concat()).await?;
        self.output.show().await
    }
}
