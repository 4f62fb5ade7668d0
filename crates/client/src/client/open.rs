//! ReplyStart and creating regular files.

use std::io::ErrorKind;
use std::path::Path;

use super::file::File;
use crate::mount::{Creation, Follow, Node};
use crate::path::{self, SYMLINKS_MAX};
use crate::{Access, Cause, Client, Metadata, Mode, Result};

impl Client {
    /// Opens a regular file, for reading and writing as far as its mode allows. Any other read or
    /// write fails when it is made.
    pub async fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        Ok(self.open_with_metadata(path).await?.0)
    }

    /// Like [`Self::open`], and with the attributes, which cost no further call.
    pub async fn open_with_metadata(&self, path: impl AsRef<Path>) -> Result<(File, Metadata)> {
        let path = path.as_ref();
        let node = self.regular_file(path).await?;
        let file = File::new(self, path, self.mount().open_deferred(&node));
        Ok((file, node.metadata))
    }

    /// Like [`Self::open_with_metadata`], but fails at once if `access` is not allowed.
    pub async fn open_for(
        &self,
        path: impl AsRef<Path>,
        access: Access,
    ) -> Result<(File, Metadata)> {
        let path = path.as_ref();
        let node = self.regular_file(path).await?;
        let open = self.mount().open(&node, access).await;
        let file = File::new(self, path, open.map_err(self.error_at(path))?);
        Ok((file, node.metadata))
    }

    /// Like [`Self::open_for`], but makes the file if it is missing, as `O_CREAT` does. It can then
    /// be read and written whatever its mode.
    pub async fn open_or_create(
        &self,
        path: impl AsRef<Path>,
        access: Access,
        mode: impl Into<Mode>,
    ) -> Result<(File, Metadata)> {
        let mut path = path.as_ref().to_owned();
        let mode = mode.into();
        for _ in 0..SYMLINKS_MAX {
            let not_created = match self.create(&path, mode, Creation::Guarded).await {
                Err(error) if error.kind() != ErrorKind::TimedOut => error,
                created => return created,
            };
            // Which error wins for a name that exists in a closed or full directory is up to the
            // server, so any error may hide a file that can be opened.
            match self.open_for(&path, access).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                opened => return opened,
            }
            if not_created.kind() != ErrorKind::AlreadyExists {
                return Err(not_created);
            }
            // The name was removed meanwhile, or is a symlink to the file that is to be made.
            if let Ok(target) = self.read_link(&path).await {
                path.pop();
                path.push(target);
            }
        }
        Err(self.error_at(&path)(Cause::SymlinkLoop))
    }

    /// Makes an empty file, which can be read and written whatever its mode.
    ///
    /// It fails if the name is taken. Of several clients that make one name, only one succeeds.
    pub async fn create_new(&self, path: impl AsRef<Path>, mode: impl Into<Mode>) -> Result<File> {
        let created = self.create(path.as_ref(), mode.into(), Creation::Exclusive);
        Ok(created.await?.0)
    }

    async fn create(&self, path: &Path, mode: Mode, how: Creation<'_>) -> Result<(File, Metadata)> {
        let (dir, name) = self.new_name(path).await?;
        if path::ends_in_slash(path) {
            return Err(self.error_at(path)(ErrorKind::IsADirectory.into()));
        }
        let created = self.mount().create(dir, name, mode, how).await;
        let created = created.map_err(self.error_at(path))?;
        let file = File::new(self, path, created.file);
        Ok((file, created.node.metadata))
    }

    async fn regular_file(&self, path: &Path) -> Result<Node> {
        let node = self.resolve(path, Follow::Yes).await?;
        if !node.metadata.is_file() {
            return Err(self.error_at(path)(Cause::NotRegular(
                node.metadata.file_type,
            )));
        }
        Ok(node)
    }
}
