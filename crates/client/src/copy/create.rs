//! Creating empty files and directories with the permissions of a copy, for a caller that fills
//! them itself.
//!
//! Each is created with the mode bits that are safe under any group and ACL, and gets its other
//! bits once its group and ACL are known. If everybody can read the source, all the bits are safe,
//! and no further call is made.

use std::io::ErrorKind;
use std::path::Path;

use rustix::fs::OFlags;

use super::local::LocalEntry;
use super::permissions::{self, OWNER_BITS, Permissions, Refusals, SHARED_BITS, SPECIAL_BITS};
use super::plan::{Location, Plan};
use super::remote::RemoteInode;
use super::side::{Inode, Source};
use crate::mount::{Node, SetAttributes};
use crate::task::blocking;
use crate::{Client, DirEntry, File, Follow, Metadata, Mode, Result};

impl Permissions {
    /// Like [`Client::create_new`], for a file that is to hold the contents of the file with these
    /// permissions, and maybe to be renamed onto `replaced`. It gets the permissions that a
    /// [`Transfer`](crate::Transfer) would give it, but no set-ID bits. Returns the file, and the
    /// attributes that it was created with.
    pub async fn create_copy(
        &self,
        client: &Client,
        path: impl AsRef<Path>,
        replaced: Option<&Permissions>,
    ) -> Result<(File, Metadata)> {
        let path = path.as_ref();
        let mode = match replaced {
            Some(replaced) => self.mode_anywhere_over(replaced),
            None => self.mode_anywhere(),
        };
        let file = client.create_new(path, mode & !SPECIAL_BITS).await?;
        let completed = complete_file(client, path, &file, self, replaced).await;
        if completed.is_err() && client.mount().check_alive().is_ok() {
            // The caller gets an error and no file, and so would never remove this one.
            let _ = client.remove_file(path).await;
        }
        Ok((file, completed?))
    }
}

impl Location {
    /// Makes a directory here that is to hold the contents of `sources`, and lets in nobody whom
    /// one of them shuts out. It fails if the name is taken.
    ///
    /// Its owner gets all rights. As with mkdir(2), the umask or a default ACL limits the mode. On
    /// this machine, `umask` must be that of the process.
    pub async fn create_dir_copy(&self, sources: &[Permissions], umask: u32) -> Result<()> {
        let mode = Mode::new(common_mode(sources, Permissions::mode_anywhere), umask);
        self.create_dir(mode).await?;
        if mode.bits == common_mode(sources, Permissions::plain_mode) {
            return Ok(());
        }
        match &self.client {
            Some(client) => {
                let dir = directory(client.entry(&self.path, Follow::No).await?)?;
                complete_dir(&dir, &RemoteInode(dir.clone()), sources, mode).await
            }
            None => {
                let dir = directory(LocalEntry::find(&self.path, Follow::No).await?)?;
                complete_dir(&dir, &dir.reopen(OFlags::RDONLY).await?, sources, mode).await
            }
        }
    }

    /// Prepares the existing directory here to receive the contents of `sources`. Its mode loses
    /// the bits of those who cannot read one of the sources. If that is refused, a warning is
    /// logged.
    pub async fn narrow_dir(&self, sources: &[Permissions]) -> Result<()> {
        if sources.iter().all(Permissions::is_public) {
            return Ok(());
        }
        match &self.client {
            Some(client) => {
                let dir = directory(client.entry(&self.path, Follow::No).await?)?;
                narrow(&dir, async { Ok(RemoteInode(dir.clone())) }, sources).await
            }
            None => {
                let dir = directory(LocalEntry::find(&self.path, Follow::No).await?)?;
                narrow(&dir, dir.reopen(OFlags::RDONLY), sources).await
            }
        }
    }

    async fn create_dir(&self, mode: Mode) -> Result<()> {
        if let Some(client) = &self.client {
            return client.create_dir(&self.path, mode).await;
        }
        let path = self.path.clone();
        let made = blocking(move || rustix::fs::mkdir(path, mode.bits.into())).await;
        made.map_err(|errno| self.error(errno))
    }
}

/// Gives a new file the rest of its permissions, and returns the attributes that it had.
async fn complete_file(
    client: &Client,
    path: &Path,
    file: &File,
    source: &Permissions,
    replaced: Option<&Permissions>,
) -> Result<Metadata> {
    let node = Node::new(file.as_open_file().handle(), file.metadata().await?);
    let inode = RemoteInode(DirEntry::new(client, path, node));
    let grants = async {
        let dir = Plan::named(&Location::remote(client, path))?.dir;
        let dir = client.entry(&dir.path, Follow::Yes).await?;
        Ok(dir.acl().await?.inherited())
    };
    let refusals = &Refusals::default();
    let found = &node.metadata;
    let mode = match replaced {
        Some(old) => {
            permissions::derive_from_replaced(refusals, &inode, found, source, old, grants).await?
        }
        None => permissions::derive_from_source(refusals, &inode, found, source, grants).await?,
    };
    change_mode(&inode, found, mode & !SPECIAL_BITS).await?;
    Ok(*found)
}

/// Gives a directory that was `made` with this mode the rest of its permissions.
async fn complete_dir(
    dir: &impl Source,
    inode: &impl Inode,
    sources: &[Permissions],
    made: Mode,
) -> Result<()> {
    let Some((first, others)) = sources.split_first() else {
        return Ok(());
    };
    let found = dir.metadata();
    let acl = dir.acl().await?;
    let grants = async { Ok(acl.grants()) };
    let mut mode =
        permissions::derive_from_source(&Refusals::default(), inode, found, first, grants).await?;
    if !others.is_empty() {
        let gid = inode.stat().await?.gid;
        let grants = acl.grants().in_group(gid);
        mode &= common_mode(others, |other| other.mode_under(gid, &grants));
    }
    let allowed = acl.inherited_bits().unwrap_or(!made.umask);
    let mode = found.mode & !SHARED_BITS | mode & allowed & SHARED_BITS;
    change_mode(inode, found, mode).await
}

/// Clears the mode bits of an existing directory that `sources` forbid. `inode` is awaited only if
/// there are any.
async fn narrow(
    dir: &impl Source,
    inode: impl Future<Output = Result<impl Inode>>,
    sources: &[Permissions],
) -> Result<()> {
    let mut narrowed = *dir.metadata();
    for source in sources {
        let grants = async { Ok(dir.acl().await?.grants()) };
        narrowed.mode = permissions::narrow_directory(&narrowed, source, grants).await?;
    }
    if narrowed.mode == dir.metadata().mode {
        return Ok(());
    }
    change_mode(&inode.await?, dir.metadata(), narrowed.mode).await
}

/// The owner's bits, and the other bits that `mode` returns for every one of `sources`.
fn common_mode(sources: &[Permissions], mode: impl Fn(&Permissions) -> u32) -> u32 {
    let shared = sources.iter().fold(SHARED_BITS, |all, it| all & mode(it));
    OWNER_BITS | shared
}

/// Fails unless `entry` is a directory. Something else may have taken the directory's place.
fn directory<S: Source>(entry: S) -> Result<S> {
    if !entry.metadata().is_dir() {
        return Err(entry.error(ErrorKind::NotADirectory.into()));
    }
    Ok(entry)
}

/// Sets a mode if it is new and the file system takes it, and warns if it does not.
async fn change_mode(file: &impl Inode, found: &Metadata, mode: u32) -> Result<()> {
    if mode == found.mode {
        return Ok(());
    }
    let actual = match file.set(SetAttributes::mode(mode)).await {
        Err(error) if error.cause().is_refusal() => found.mode,
        set => set?.map_or(mode, |after| after.mode),
    };
    permissions::warn_of_mode(&Refusals::default(), file, actual, mode);
    Ok(())
}
