//! Reads exports(5). `docs/exports.md` says what each form and option comes to.

mod client;
mod directory;
mod lexer;
mod options;
mod reader;

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::directory::{Directory, Numbers};
use self::reader::Reader;
use crate::policy::{Resolver, Rule, Squash, System};

/// The contents of an exports file, for [`Builder::start_exports`](crate::Builder::start_exports).
#[derive(Debug)]
pub struct Exports {
    /// In the order in which they first appear.
    pub(crate) directories: Vec<Directory>,
    warnings: Vec<Remark>,
}

impl Exports {
    /// Reads `file`, and then every `*.exports` in the directory `file.d`, if there is one.
    ///
    /// It also finds each directory and looks up each host, so it may wait for the name services.
    pub fn read(file: impl AsRef<Path>) -> Result<Self, ExportsError> {
        Self::read_with(file.as_ref(), &System)
    }

    fn read_with(file: &Path, resolver: &dyn Resolver) -> Result<Self, ExportsError> {
        let mut reader = Reader::new(resolver);
        reader.read_file(file);
        reader.read_directory(&file.with_added_extension("d"));
        reader.finish()
    }

    /// What may not be as the author meant it, or has no effect. Tell the user.
    pub fn warnings(&self) -> &[Remark] {
        &self.warnings
    }

    /// The exported directories, with symlinks resolved.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.directories.iter().map(|it| &*it.paths[0])
    }

    /// Whether any client must use a privileged port.
    pub fn has_secure(&self) -> bool {
        self.rules().any(|rule| rule.options.secure)
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.directories.iter().flat_map(|it| &it.rules)
    }
}

/// A line for each client of each export, in the order of matching, with the options that count.
impl Display for Exports {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for directory in &self.directories {
            for rule in &directory.rules {
                let (options, user) = (&rule.options, rule.options.identities.squash_user());
                let pick = |is_on, on, off| if is_on { on } else { off };
                write!(
                    f,
                    "{:?} {}({},{},{},{}",
                    directory.paths[0],
                    rule.name,
                    pick(options.writable, "rw", "ro"),
                    pick(options.is_async, "async", "sync"),
                    pick(options.secure, "secure", "insecure"),
                    match options.identities.squash() {
                        Squash::None => "no_root_squash",
                        Squash::Root => "root_squash",
                        Squash::All => "all_squash",
                    },
                )?;
                if user != crate::User::NOBODY {
                    write!(f, ",anonuid={},anongid={}", user.uid, user.gid)?;
                }
                f.write_str(pick(options.crosses_mounts, ",crossmnt", ""))?;
                f.write_str(pick(options.nohide, ",nohide", ""))?;
                f.write_str(pick(options.checks_subtree, ",subtree_check", ""))?;
                (options.fsid.iter()).try_for_each(|fsid| write!(f, ",fsid={fsid}"))?;
                writeln!(f, ")")?;
            }
        }
        Ok(())
    }
}

/// All that is wrong with an exports file, a line each.
#[derive(Debug, thiserror::Error)]
pub struct ExportsError(Vec<Remark>);

impl ExportsError {
    /// At least one.
    pub fn remarks(&self) -> &[Remark] {
        &self.0
    }
}

impl Display for ExportsError {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Remark::to_string)).join("\n"))
    }
}

/// An error or a warning, which is shown as `FILE:LINE: TEXT`.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Remark {
    place: Place,
    text: String,
}

impl Display for Remark {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.text)
    }
}

#[derive(Clone, Debug, Eq, PartialEq)]
struct Place {
    file: Arc<PathBuf>,
    /// From 1; 0 for the whole file.
    line: usize,
}

impl Place {
    fn remark(&self, text: impl Display) -> Remark {
        Remark {
            place: self.clone(),
            text: text.to_string(),
        }
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}", self.file.to_string_lossy().escape_debug())?;
        match self.line {
            0 => Ok(()),
            line => write!(f, ":{line}"),
        }
    }
}

#[cfg(test)]
mod tests;
