//! Resolves the path in a MOUNT call to a directory.
//!
//! The walk starts at the innermost export on the path that the client may use. It follows symlinks
//! as mountd does, but only to places inside that export. Nothing is looked up outside the export,
//! so the answer reveals nothing about what is there.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flitfs_fs::{BoxFuture, Error, FileType, Name, Result};
use flitfs_rpc::Principal;

use super::{Entry, FileId, Object, Port, RequestContext};

impl RequestContext<'_> {
    /// The directory at `path`, for MOUNT, and its path without symlinks and `..`.
    pub(crate) async fn mount(&self, path: &[u8]) -> Result<(FileId, PathBuf)> {
        let names = Vec::from_iter(names_of(path));
        let mut prefix = PathBuf::from("/");
        let mut innermost = None;
        for depth in 0..=names.len() {
            if let Some(position) = self.export_at(&prefix) {
                innermost = Some((position, &names[depth..]));
            }
            prefix.extend(names.get(depth).map(|name| OsStr::from_bytes(name)));
        }
        let (position, rest) = innermost.ok_or(Error::AccessDenied)?;
        let mut walk = Walk {
            request: self,
            top: &self.view.table.exports[position].paths[0],
            has_real_path: self.view.table.exports[position].has_real_path,
            path: PathBuf::new(),
            dirs: Vec::new(),
            symlinks: 0,
        };
        walk.enter(position).await?;
        for name in rest {
            walk.step(name).await?;
        }
        let dir = self
            .resolve(*walk.dirs.last().ok_or(Error::AccessDenied)?)
            .await?;
        if !dir.is_real() {
            return Err(Error::AccessDenied);
        }
        Ok((dir.id, walk.path))
    }

    /// The position of the client's export at `path`.
    fn export_at(&self, path: &Path) -> Option<usize> {
        let position = self.view.table.tree.find(path)?.export?;
        self.view.options(position).map(|_| position)
    }

    /// Looks up one component of a mount path.
    ///
    /// mountd looks a path up as root, so a client can mount what lies below a private directory.
    /// That gets around the directory's mode, and reveals which names it holds. So we do it only
    /// for the client's root, and everybody else gets what their own LOOKUP would.
    async fn lookup_for_mount(&self, dir: &Object, name: &[u8]) -> Result<Entry> {
        let is_clients_root = match self.principal {
            Principal::Anonymous => self.view.port == Port::Privileged,
            Principal::Sys(claim) => self.view.port == Port::Privileged && claim.uid == 0,
            Principal::Kerberos(..) | Principal::Key(_) => false,
        };
        if is_clients_root
            && let (Ok(context), Ok(name)) = (self.file_context(dir), Name::new(name))
            && context.options.mounts_as_root
            && !context.options.checks_subtree
        {
            return context.child(&context.as_server(), name, None).await;
        }
        // Any user could claim any ID here, where the export demands proof of it.
        if self.view.port != Port::Privileged && !self.accepts_security(&dir.id) {
            return Err(Error::AccessDenied);
        }
        self.lookup(dir, name).await
    }
}

/// The state of a walk along a mount path.
struct Walk<'a> {
    request: &'a RequestContext<'a>,
    /// The path of the export that the walk must end in.
    top: &'a Path,
    /// Whether `top` is the export's path on this machine, so that a symlink can lead back in by
    /// it. It is not for a single directory, which is served as `/`.
    has_real_path: bool,
    /// The path that the walk has reached, with symlinks resolved.
    path: PathBuf,
    /// The directories from `top` down to `path`. It is empty while a symlink has led outside.
    dirs: Vec<FileId>,
    /// How many symlinks have been followed.
    symlinks: usize,
}

impl Walk<'_> {
    async fn step(&mut self, name: &[u8]) -> Result<()> {
        if name == b".." {
            return self.step_up();
        }
        self.path.push(OsStr::from_bytes(name));
        if let Some(position) = self.export_here() {
            return self.enter(position).await;
        }
        let Some(&dir) = self.dirs.last() else {
            return Ok(());
        };
        let found = self
            .request
            .lookup_for_mount(&self.request.resolve(dir).await?, name)
            .await?;
        match found.attributes.file_type {
            FileType::Directory => self.dirs.push(found.id),
            FileType::Symlink => self.follow(found.id).await?,
            _ => return Err(Error::NotDirectory),
        }
        Ok(())
    }

    fn step_up(&mut self) -> Result<()> {
        match self.dirs.len() {
            // As in a LOOKUP, the top is its own parent. But once a symlink has been followed, `..`
            // means the real parent.
            1 if self.symlinks == 0 => return Ok(()),
            1 if self.path.parent().is_some() || !self.has_real_path => self.leave()?,
            1 => return Ok(()),
            _ => _ = self.dirs.pop(),
        }
        self.path.pop();
        Ok(())
    }

    fn follow(&mut self, link: FileId) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            self.symlinks += 1;
            if self.symlinks > SYMLINKS_MAX {
                return Err(Error::NotFound);
            }
            let target = self
                .request
                .read_link(&self.request.resolve(link).await?)
                .await?;
            self.path.pop();
            if target.starts_with(b"/") {
                self.leave()?;
                self.path = "/".into();
                if let Some(position) = self.export_here() {
                    self.enter(position).await?;
                }
            }
            for name in Vec::from_iter(names_of(&target)) {
                self.step(name).await?;
            }
            Ok(())
        })
    }

    /// The client's export at the present path, if that is `top` or lies inside it.
    fn export_here(&self) -> Option<usize> {
        let exports = &self.request.view.table.exports;
        let position = self.request.export_at(&self.path)?;
        let path = &exports[position].paths[0];
        (path == self.top || !self.dirs.is_empty() && *path == self.path).then_some(position)
    }

    async fn enter(&mut self, position: usize) -> Result<()> {
        self.path = self.request.view.table.exports[position].paths[0].clone();
        if self.path == self.top {
            self.dirs.clear();
        }
        self.dirs.push(self.request.export_root(position).await?.id);
        Ok(())
    }

    /// Lets the walk leave the export. From then on only the export's own path leads back in.
    fn leave(&mut self) -> Result<()> {
        if !self.has_real_path {
            return Err(Error::AccessDenied);
        }
        self.dirs.clear();
        Ok(())
    }
}

fn names_of(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let names = path.split(|&byte| byte == b'/');
    names.filter(|name| !matches!(*name, b"" | b"."))
}

/// The most symlinks that Linux follows in one path.
const SYMLINKS_MAX: usize = 40;
