//! Reads exports(5) files. `docs/reference/exports.md` describes each form and option.
//!
//! There are two stages. `reader` parses the files into entries, once for each start or reload.
//! `plan` works out which of those can be served, and runs again whenever mounts or directories
//! come and go. A file system that does not answer delays either stage by a few seconds, but only
//! the first time.

mod client;
mod entry;
mod lexer;
mod mount_snapshot;
mod options;
mod paths;
mod plan;
mod reader;

use std::collections::HashSet;
use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_rpc::Flavor;

pub(crate) use self::mount_snapshot::{MountSnapshot, MountedPath, OpenResults, find_directories};
use self::paths::EntryPath;
pub(crate) use self::paths::find_directory;
pub(crate) use self::reader::ParsedFiles;
use self::reader::ReadReason;
use crate::policy::{Exclusion, Resolver, Rule, SystemResolver};

/// A parsed exports file, for [`Builder::start_exports`](crate::Builder::start_exports), and which
/// parts of it could be served when it was last checked.
#[derive(Clone, Debug)]
pub struct Exports {
    pub(crate) files: Arc<ParsedFiles>,
    /// The directories that are served, in the order in which they first appear.
    pub(crate) directories: Vec<ExportedDirectory>,
    pub(crate) exclusions: Vec<Exclusion>,
    warnings: Vec<Diagnostic>,
    errors: Vec<Diagnostic>,
    pub(crate) mount_snapshot: MountSnapshot,
    /// Whether a directory could not be opened or did not answer. That may change at any moment, so
    /// the plan must be made again.
    pub(crate) needs_retry: bool,
}

/// A directory that is served.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct ExportedDirectory {
    /// The canonical path, followed by any other paths by which the file names the directory.
    pub(crate) paths: Vec<PathBuf>,
    /// The rules, in the order of matching.
    pub(crate) rules: Vec<Rule>,
    /// The paths that the `mountpoint` options of those rules require to be mount points.
    pub(crate) mount_points: Vec<PathBuf>,
}

impl Exports {
    /// Reads `file`, and then every `*.exports` in the directory `file.d`, if there is one.
    ///
    /// This fails only if `file` cannot be read. Anything else that is wrong is left out, and is
    /// listed in [`Self::errors`]. This also checks each directory and looks up each host, so it
    /// may block on the name services, and for a few seconds on a directory that does not answer.
    pub fn read(file: impl AsRef<Path>) -> Result<Self, ExportsError> {
        let exports = Self::read_with(file.as_ref(), &SystemResolver);
        let mut unreadable = exports.files.unreadable.iter();
        if unreadable.any(|(path, _)| path == file.as_ref()) {
            return Err(ExportsError(exports.errors));
        }
        Ok(exports)
    }

    /// Like [`Self::read`], but for a [reload](crate::Server::reload), so it never fails. If `file`
    /// cannot be read within a few seconds, that is listed in [`Self::errors`].
    ///
    /// This does not check that the directories can be opened, so that one that hangs does not
    /// delay the reload. The server finds that out, and [`Server::exports`](crate::Server::exports)
    /// reports it.
    pub fn read_again(file: impl AsRef<Path>) -> Self {
        let files = Arc::new(ParsedFiles::read(
            file.as_ref(),
            &SystemResolver,
            ReadReason::Reload,
        ));
        let ready = |target: &MountedPath| (target.path.clone(), Ok(()));
        let mut assume_ready = |targets: &[MountedPath]| targets.iter().map(ready).collect();
        Self::plan(files, &MountSnapshot::default(), &mut assume_ready)
    }

    fn read_with(file: &Path, resolver: &dyn Resolver) -> Self {
        let files = Arc::new(ParsedFiles::read(file, resolver, ReadReason::Start));
        Self::plan(files, &MountSnapshot::default(), &mut find_directories)
    }

    /// What cannot be served, and why. Show these to the user.
    pub fn errors(&self) -> &[Diagnostic] {
        &self.errors
    }

    /// The directories that are left out, for some or all of their clients.
    pub fn left_out(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.exclusions.iter().map(|exclusion| &*exclusion.path)
    }

    /// The errors that are not the cause of a directory's being [left out](Self::left_out).
    pub(crate) fn other_errors(&self) -> Vec<String> {
        let causes: HashSet<_> = self.exclusions.iter().flat_map(|it| &it.causes).collect();
        let errors = self.errors.iter().map(Diagnostic::to_string);
        errors.filter(|error| !causes.contains(error)).collect()
    }

    /// The paths of all entries in `file` and `file.d`, as they are written and with the symlinks
    /// of the root file system resolved.
    ///
    /// This asks no name service and enters no other mount, so it can run early in a boot, or while
    /// systemd waits for its generators and cannot answer an automount.
    pub fn read_paths(file: impl AsRef<Path>) -> Vec<PathBuf> {
        let written = reader::written_paths(file.as_ref());
        let locations = written.iter().map(|path| EntryPath::resolve_on_root(path));
        locations
            .flat_map(|location| [location.written, location.path])
            .collect()
    }

    /// What has no effect, or may not be what the author meant. Show these to the user.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// The exported directories, with symlinks resolved.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.directories.iter().map(|dir| &*dir.paths[0])
    }

    /// Whether any client must use a privileged port.
    pub fn has_secure(&self) -> bool {
        self.rules().any(|rule| {
            rule.options
                .by_flavor()
                .any(|(flavor, own)| own.secure && !matches!(flavor, Flavor::Kerberos(_)))
        })
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.directories.iter().flat_map(|dir| &dir.rules)
    }
}

/// Prints a line for each client of each export, in the order of matching, with its effective
/// options.
impl Display for Exports {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for directory in &self.directories {
            for rule in &directory.rules {
                writeln!(f, "{:?} {rule}", directory.paths[0])?;
            }
        }
        Ok(())
    }
}

/// An exports file cannot be read.
#[derive(Debug, thiserror::Error)]
pub struct ExportsError(Vec<Diagnostic>);

impl ExportsError {
    /// The errors, of which there is at least one.
    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.0
    }
}

impl Display for ExportsError {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Diagnostic::to_string)).join("\n"))
    }
}

/// An error or a warning, which is shown as `FILE:LINE: TEXT`.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Diagnostic {
    source: SourceLine,
    text: String,
}

impl Display for Diagnostic {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.source, self.text)
    }
}

/// A line of an exports file.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct SourceLine {
    file: Arc<PathBuf>,
    /// The line number, counted from 1. 0 stands for the whole file.
    line: usize,
}

impl SourceLine {
    fn of(file: &Path) -> Self {
        let file = Arc::new(file.to_owned());
        let line = 0;
        Self { file, line }
    }

    /// Another line of the same file.
    fn at(&self, line: usize) -> Self {
        let file = self.file.clone();
        Self { file, line }
    }

    fn diagnostic(&self, text: impl Display) -> Diagnostic {
        Diagnostic {
            source: self.clone(),
            text: text.to_string(),
        }
    }
}

impl Display for SourceLine {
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
