//! `flitfs ls`.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use flitfs_client::{Cause, DirEntry, FileType, Follow, Metadata, Url};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::operands::Operands;
use crate::output::{self, Buffer};
use crate::parse;
use crate::session::{Command, Session};
use crate::walk::{Contents, Listed, Walk};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// Directories or files, as nfs://HOST[:PORT]/PATH
    #[arg(required = true, value_name = "URL", value_parser = parse::url())]
    urls: Vec<Url>,
    /// Show modes, owners, sizes, times and symlink targets too
    #[arg(short, long)]
    long: bool,
    /// Show . and .. too
    #[arg(short, long, overrides_with = "almost_all")]
    all: bool,
    /// Show dot files, but not . and .. (the default)
    #[arg(short = 'A', long)]
    almost_all: bool,
    /// With -l, show sizes such as 1.5M
    #[arg(short, long)]
    human_readable: bool,
    /// List subdirectories too
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Print a JSON array, with an object for each file
    #[arg(long)]
    json: bool,
    /// Show one name on each line (the default)
    #[arg(short = '1')]
    _one_per_line: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help, display_order = 901)]
    help: Option<bool>,
}

impl Command for Args {
    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let mut lister = Lister {
            args: &self,
            operands: Operands::new(session),
            output: Buffer::default(),
            has_printed: false,
        };
        let mut files = Vec::new();
        let mut dirs = Vec::new();
        for url in &self.urls {
            let found = lister.find(url).await;
            match lister.operands.check(found)? {
                Some(dir) if dir.metadata().is_dir() => dirs.push(dir),
                Some(file) => files.push(Row::new(file.path(), &file)),
                None => {}
            }
        }
        lister.print(Path::new(""), files).await?;
        dirs.sort_by(|a, b| a.path().as_os_str().cmp(b.path().as_os_str()));
        for dir in dirs {
            let mut walk = Walk::new(dir, Vec::new(), self.recursive);
            while let Some(listed) = walk.next().await {
                lister.directory(listed).await?;
            }
        }
        if self.json {
            let end = if lister.has_printed { "\n]\n" } else { "[]\n" };
            lister.output.write(end.as_bytes()).await?;
        }
        lister.output.flush().await?;
        lister.operands.finish()
    }
}

#[derive(Clone)]
struct Row {
    name: OsString,
    metadata: Metadata,
    symlink: Option<Box<DirEntry>>,
}

impl Row {
    fn new(name: impl Into<OsString>, file: &DirEntry) -> Self {
        let metadata = *file.metadata();
        Self {
            name: name.into(),
            metadata,
            symlink: metadata.is_symlink().then(|| file.clone().into()),
        }
    }

    fn to_json(&self, dir: &Path, target: Option<PathBuf>) -> Value {
        let file = &self.metadata;
        let time = |time: SystemTime| Some(jiff::Timestamp::try_from(time).ok()?.to_string());
        let name = Path::new(&self.name).file_name().unwrap_or(&self.name);
        json!({
            "path": output::json_name(dir.join(&self.name)),
            "name": output::json_name(name),
            "type": match file.file_type {
                FileType::Regular => "file",
                FileType::Directory => "directory",
                FileType::Symlink => "symlink",
                FileType::BlockDevice => "block-device",
                FileType::CharacterDevice => "character-device",
                FileType::Socket => "socket",
                FileType::Fifo => "fifo",
            },
            "target": target.map(output::json_name),
            "mode": file.mode,
            "links": file.links,
            "uid": file.uid,
            "gid": file.gid,
            "size": file.size,
            "used": file.used,
            "inode": file.inode,
            "accessed": time(file.accessed),
            "modified": time(file.modified),
            "changed": time(file.changed),
        })
    }
}

impl Contents for Vec<Row> {
    fn add(&mut self, entry: &DirEntry) {
        self.push(Row::new(entry.name(), entry));
    }
}

/// One run of the command.
struct Lister<'a> {
    args: &'a Args,
    operands: Operands<'a>,
    output: Buffer,
    has_printed: bool,
}

impl Lister<'_> {
    /// The file that an operand names. Without `-l`, a symlink to a directory names the directory.
    async fn find(&mut self, url: &Url) -> flitfs_client::Result<DirEntry> {
        let client = self.operands.connect(url).await?;
        let own = client.entry(url.path(), Follow::No).await?;
        if own.metadata().is_symlink()
            && !self.args.long
            && let Ok(target) = client.entry(url.path(), Follow::Yes).await
            && target.metadata().is_dir()
        {
            return Ok(target);
        }
        Ok(own)
    }

    async fn directory(&mut self, listed: Listed<Vec<Row>>) -> anyhow::Result<()> {
        let args = self.args;
        let mut rows = listed.contents;
        let mut errors = listed.errors;
        let is_unreadable = rows.is_empty() && !errors.is_empty();
        if args.all && !is_unreadable {
            rows.push(Row::new(".", &listed.dir));
            match self.parent(&listed.dir).await {
                Ok(parent) => rows.push(Row::new("..", &parent)),
                Err(error) => errors.push(error),
            }
        }
        for error in errors {
            self.output.flush().await?;
            self.operands.check(Err::<(), _>(error))?;
        }
        if (args.recursive || args.urls.len() > 1) && !args.json && !is_unreadable {
            let gap = if self.has_printed { "\n" } else { "" };
            let heading = [gap.as_bytes(), &output::name(&listed.path), b":\n"];
            self.output.write(&heading.concat()).await?;
            self.has_printed = true;
        }
        self.print(&listed.path, rows).await
    }

    /// The file to show as `..`. As at the root of a machine, the top of an export stands for its
    /// own parent. So does any directory if only the name is shown.
    async fn parent(&self, dir: &DirEntry) -> flitfs_client::Result<DirEntry> {
        if !self.args.long && !self.args.json {
            return Ok(dir.clone());
        }
        match dir.client().entry(dir.path().join(".."), Follow::Yes).await {
            Err(error) if matches!(error.cause(), Cause::OutsideExport(_)) => Ok(dir.clone()),
            parent => parent,
        }
    }

    /// Prints the `rows` of `dir` in order.
    async fn print(&mut self, dir: &Path, mut rows: Vec<Row>) -> anyhow::Result<()> {
        let args = self.args;
        rows.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let shows_targets = args.long || args.json;
        let symlinks = rows.iter().filter_map(|row| row.symlink.as_ref());
        let targets = stream::iter(symlinks.filter(|_| shows_targets)).map(|it| it.read_link());
        let targets: Vec<_> = targets.buffered(READ_LINKS_MAX).collect().await;
        let mut targets = targets.into_iter();

        let mut widths = [0; 4];
        for row in rows.iter().filter(|_| args.long) {
            for (width, number) in widths.iter_mut().zip(args.numbers(&row.metadata)) {
                *width = number.len().max(*width);
            }
        }
        for row in &rows {
            let target = row.symlink.as_ref().and_then(|_| targets.next());
            let target = self.operands.check(target.transpose())?.flatten();
            let line = if args.json {
                let before = if self.has_printed { ",\n" } else { "[\n" };
                (before.to_owned() + &output::json(&row.to_json(dir, target))).into()
            } else {
                args.line(row, target, widths)?
            };
            self.output.write(&line).await?;
            self.has_printed = true;
        }
        self.output.show().await
    }
}

impl Args {
    /// The columns of a long listing that are aligned.
    fn numbers(&self, file: &Metadata) -> [String; 4] {
        let size = if self.human_readable {
            output::human_size(file.size)
        } else {
            file.size.to_string()
        };
        let [links, uid, gid] = [file.links, file.uid.into(), file.gid.into()];
        [links.to_string(), uid.to_string(), gid.to_string(), size]
    }

    fn line(
        &self,
        Row { name, metadata, .. }: &Row,
        target: Option<PathBuf>,
        widths: [usize; 4],
    ) -> std::io::Result<Vec<u8>> {
        let mut text = Vec::new();
        if self.long {
            write!(text, "{} ", output::mode(metadata))?;
            for (number, width) in self.numbers(metadata).into_iter().zip(widths) {
                write!(text, "{number:>width$} ")?;
            }
            write!(text, "{} ", output::time(metadata.modified, "%F %R"))?;
        }
        text.extend(output::name(name));
        if let Some(target) = target {
            text.extend(b" -> ");
            text.extend(output::name(target));
        }
        text.push(b'\n');
        Ok(text)
    }
}

const READ_LINKS_MAX: usize = 32;
