//! What a copy needs of its two sides, each of which is this machine or a server.
//!
//! Every operation is relative to a directory that is already open, takes a single name, and
//! follows no symlink unless it says so. That is what keeps a copy inside its destination.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use flitfs_runtime::Pool;

use crate::acl::{Acl, StoredAcl};
use crate::mount::{SetAttributes, SetTime, Stability};
use crate::{Cause, Error, File, Metadata, NestedExports, Result};

/// A file of any type on either side, as a lookup or a listing found it.
pub(super) trait Source: Clone + Send + Sync + 'static {
    type Listing: Send;
    type Reader: Reader;
    type Inode: Inode;

    fn name(&self) -> &OsStr;
    /// The attributes when it was found.
    fn metadata(&self) -> &Metadata;
    fn error(&self, cause: Cause) -> Error;
    /// Its URL or path.
    fn subject(&self) -> String {
        self.error(ErrorKind::Other.into()).subject().into()
    }
    /// The attributes now.
    fn stat(&self) -> impl Future<Output = Result<Metadata>> + Send;
    /// Opens the file, for its further attributes.
    fn inode(&self) -> impl Future<Output = Result<Self::Inode>> + Send;
    /// The entry `name` of this directory.
    fn child(&self, name: &OsStr) -> impl Future<Output = Result<Self>> + Send;
    /// The ACL of a regular file or directory, as far as its file system shows one.
    fn acl(&self) -> impl Future<Output = Result<Acl>> + Send;
    /// Whether the listing showed that the file's ACL denies nothing that its mode allows.
    fn has_plain_acl(&self) -> bool;
    /// Whether a listing can show that at all.
    fn is_listed_with_acl(&self) -> bool {
        true
    }
    /// The root of the export that covers this directory, if there is one, or else the directory.
    fn cross(self, exports: &NestedExports) -> impl Future<Output = Result<Self>> + Send;
    /// Whether the directory is known to be the top of a mount, even if its parent is on the same
    /// file system.
    fn is_bind_mount(&self) -> impl Future<Output = bool> + Send {
        async { false }
    }
    /// An error for each export below this directory that its entries do not lead to.
    fn hidden_exports(&self, _: &NestedExports) -> impl Future<Output = Result<Vec<Error>>> + Send {
        async { Ok(Vec::new()) }
    }
    /// What this symlink leads to, under the symlink's name.
    fn follow(self) -> impl Future<Output = Result<Self>> + Send;
    fn target(&self) -> impl Future<Output = Result<PathBuf>> + Send;
    fn list(&self) -> impl Future<Output = Result<Self::Listing>> + Send;
    /// Asks a listing to fetch what [`Self::has_plain_acl`] needs, if it can.
    fn ask_for_acls(listing: &mut Self::Listing);
    fn next(listing: &mut Self::Listing) -> impl Future<Output = Option<Result<Self>>> + Send;
    /// The entry that the last call of [`Self::next`] failed for, if it failed for just one.
    fn failed_name(listing: &Self::Listing) -> Option<&OsStr>;
    fn open(&self) -> impl Future<Output = Result<Self::Reader>> + Send;
    /// Like [`Reader::read_piece`] from the start of a short file, but brings its ACL too.
    fn read_with_acl(
        &self,
        reader: &Self::Reader,
        len: usize,
        pool: &Pool,
    ) -> impl Future<Output = Result<(Bytes, Metadata, Acl)>> + Send;
}

pub(super) trait Reader: Clone + Send + Sync + 'static {
    /// Reads `len` bytes, or to the end of the file. Also returns the attributes after the read.
    fn read_piece(
        &self,
        offset: u64,
        len: usize,
        pool: &Pool,
    ) -> impl Future<Output = Result<(Bytes, Metadata)>> + Send;
    /// Whether [`Self::next_data`] may find any holes.
    fn finds_holes(&self) -> bool;
    /// The first run of data at or after `offset`, if there is any. It may reach past the end.
    fn next_data(&self, offset: u64) -> impl Future<Output = Result<Option<Range<u64>>>> + Send;
    /// The file, if it is on a server.
    fn remote(&self) -> Option<&File>;
}

/// A directory that is being filled.
pub(super) trait Destination: Clone + Send + Sync + 'static {
    type TempFile: TempFile<Inode = Self::Inode>;
    type Inode: Inode;
    /// A file in the directory.
    type Entry: Source;
    /// What it takes to give a file of the destination another name.
    type Link: Send + Sync + 'static;

    /// The attributes when it was opened.
    fn initial_metadata(&self) -> &Metadata;
    /// Whether this copy created the directory, so that no older file can be in the way.
    fn is_new(&self) -> bool;
    /// Whether somebody chose the directory's mode. If not, it is the one that it was made with.
    fn has_own_mode(&self) -> bool {
        !self.is_new()
    }
    fn as_entry(&self) -> Self::Entry;
    fn look_up(&self, name: &OsStr) -> impl Future<Output = Result<Self::Entry>> + Send;
    /// Opens a file in the directory, or [`Self::as_entry`], to change its attributes.
    fn inode(&self, file: &Self::Entry) -> impl Future<Output = Result<Self::Inode>> + Send;
    /// Whether a regular file in the directory could be opened for writing.
    fn may_write(&self, file: &Self::Entry) -> impl Future<Output = Result<bool>> + Send;
    /// Removes an entry, which must not be a directory.
    fn remove(&self, entry: &Self::Entry) -> impl Future<Output = Result<()>> + Send;
    /// Removes an entry that is an empty directory.
    fn remove_dir(&self, entry: &Self::Entry) -> impl Future<Output = Result<()>> + Send;
    /// Opens an entry that is a directory.
    fn open_dir(&self, entry: &Self::Entry) -> impl Future<Output = Result<Self>> + Send;
    /// Makes the directory `name` and opens it, or else opens the one that has the name by now.
    fn create_dir(&self, name: &OsStr, mode: u32) -> impl Future<Output = Result<Self>> + Send;
    /// The time that a file here gets for `time`, if the protocol cannot carry that.
    fn nearest_time(&self, time: SystemTime) -> SystemTime {
        time
    }
    /// The root of the export that covers this directory, if there is one, or else the directory.
    fn cross(self, exports: &NestedExports) -> impl Future<Output = Result<Self>> + Send;
    /// Puts the directory's entries on stable storage.
    fn flush(&self) -> impl Future<Output = Result<()>> + Send;
    /// Makes or replaces the symlink `name`, with the times of `source`.
    fn symlink(
        &self,
        name: &OsStr,
        temporary: OsString,
        target: &Path,
        source: &Metadata,
    ) -> impl Future<Output = Result<()>> + Send;
    fn link_to(file: &Self::Entry) -> Self::Link;
    /// Makes `name` a further name of `file`, in place of whatever has it.
    fn hard_link(
        &self,
        file: &Self::Link,
        name: &OsStr,
        temporary: OsString,
    ) -> impl Future<Output = Result<()>> + Send;
    /// Creates the file `temporary`, which is to become `name`. If `contents` are given, their
    /// start may be written at once, as a stable write. The number of bytes so written is returned
    /// too.
    fn create_temp_file(
        &self,
        name: &OsStr,
        temporary: OsString,
        contents: Option<&Bytes>,
    ) -> impl Future<Output = Result<(Self::TempFile, usize)>> + Send;
    /// Renames an existing regular file to `temporary`, and opens it as the temporary file for
    /// `name`.
    fn adopt(
        &self,
        file: &Self::Entry,
        name: &OsStr,
        temporary: OsString,
    ) -> impl Future<Output = Result<Self::TempFile>> + Send;
}

/// A file or directory, for reading and changing its attributes.
pub(super) trait Inode: Send + Sync {
    /// Its URL or path.
    fn subject(&self) -> impl Display;
    fn stat(&self) -> impl Future<Output = Result<Metadata>> + Send;
    /// Sets attributes, and returns the new ones if the reply has them. A mode and times are put on
    /// stable storage.
    fn set(&self, settings: SetAttributes)
    -> impl Future<Output = Result<Option<Metadata>>> + Send;
    fn stored_acl(&self) -> impl Future<Output = Result<StoredAcl>> + Send;
    /// Whether ACLs are set as POSIX has them, so that a mode's group bits are only their mask.
    fn keeps_acl_mask(&self) -> bool;
    /// Replaces the ACL. If `acl` has no entries for access, the file gets the permission bits of
    /// `mode`.
    fn set_acl(&self, acl: &StoredAcl, mode: u32) -> impl Future<Output = Result<()>> + Send;
    fn xattr_names(&self) -> impl Future<Output = Result<Vec<OsString>>> + Send;
    fn xattr(&self, name: &OsStr) -> impl Future<Output = Result<Vec<u8>>> + Send;
    /// Sets an extended attribute, or with no value removes it.
    fn set_xattr(
        &self,
        name: &OsStr,
        value: Option<Vec<u8>>,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// A file under a temporary name.
pub(super) trait TempFile: Clone + Send + Sync + 'static {
    type Inode: Inode;

    /// The attributes when it was made or adopted.
    fn initial_metadata(&self) -> &Metadata;
    fn inode(&self) -> Self::Inode;
    fn write(
        &self,
        offset: u64,
        data: Bytes,
        stability: Stability,
    ) -> impl Future<Output = Result<()>> + Send;
    /// Asks the server to copy the start of `range` from `source`, as an unstable write. Returns
    /// the number of bytes copied, which is zero if the server cannot do that.
    fn copy_from(
        &self,
        source: &File,
        range: Range<u64>,
    ) -> impl Future<Output = Result<u64>> + Send;
    /// Truncates the file to `size`, or extends it with a hole.
    fn set_len(&self, size: u64) -> impl Future<Output = Result<()>> + Send;
    /// Ensures that the data written so far cannot be lost unnoticed, or fails with
    /// [`Cause::WritesLost`].
    fn commit(&self) -> impl Future<Output = Result<()>> + Send;
    /// Puts the committed data on stable storage, and then gives the file another temporary name.
    fn checkpoint(&self, temporary: OsString) -> impl Future<Output = Result<()>> + Send;
    /// Sets the mode and times, if given, puts the file on stable storage, and then gives it its
    /// final name.
    fn publish(&self, settings: Option<SetAttributes>) -> impl Future<Output = Result<()>> + Send;
    fn discard(&self) -> impl Future<Output = Result<()>> + Send;
}

/// Whether two entries are one file, or a file and its snapshot.
///
/// The two sides may be one file system reached by two routes, as when a server exports a local
/// directory. The device numbers then differ, so the inode number and the ctime decide.
pub(super) async fn is_same_file(one: &impl Source, other: &impl Source) -> Result<bool> {
    let facts = |file: &Metadata| (file.inode, file.file_type);
    if facts(one.metadata()) != facts(other.metadata()) {
        return Ok(false);
    }
    let before = other.stat().await?.changed;
    let changed = one.stat().await?.changed;
    Ok((before..=other.stat().await?.changed).contains(&changed))
}

/// Whether this is a directory that a flitfs server makes up, in place of a mount point that it
/// does not export or on the way to an export.
pub(super) fn is_stand_in(dir: &Metadata) -> bool {
    (dir.mode, dir.links, dir.size) == (0o555, 2, 0)
        && dir.modified == dir.changed
        && dir.accessed == dir.changed
}

/// A random temporary name. It does not contain the final name, which may already be of the maximum
/// length.
pub(super) fn temporary_name() -> OsString {
    format!(".flitfs-{:016x}.part", fastrand::u64(..)).into()
}

/// The attributes that give a file this mode, if any, and the times of `source`.
pub(super) fn settings(mode: Option<u32>, source: &Metadata) -> SetAttributes {
    SetAttributes {
        mode,
        accessed: Some(SetTime::Client(source.accessed)),
        modified: Some(SetTime::Client(source.modified)),
        ..SetAttributes::default()
    }
}

/// Until they are complete, files and directories are for their owner alone.
pub(super) const TEMP_FILE_MODE: u32 = 0o600;
pub(super) const NEW_DIRECTORY_MODE: u32 = 0o700;
