//! Opening and releasing regular files, with close-to-open consistency.
//!
//! Each open asks the server for the file's attributes, unless a delegation vouches for them. If the
//! change attribute is not the one that the kernel's pages go with, they are dropped.
//!
//! A small file that is opened for the first time is read by that same call, and its data is put
//! straight into the kernel's cache.

use std::ffi::OsStr;
use std::sync::Arc;

use flitfs_client::mount::{AccessMask, Created, Handle, OpenFile};
use flitfs_client::{Access, Metadata};
use fuser::{FileHandle, INodeNo};
use rustix::fs::OFlags;
use rustix::io::Errno;
use tracing::debug;

use super::io::ReportedFailures;
use super::small_files::Contents;
use super::{Caller, Entry, FileSystem, Open};
use crate::Result;
use crate::file::{Delegated, File};
use crate::inodes::{Pages, may_change_unnoticed};
use crate::moment::Moment;

/// An open that is under way.
struct Opening<'a> {
    caller: &'a Caller,
    id: INodeNo,
    file: &'a Arc<File>,
    server_open: Arc<OpenFile>,
    flags: OFlags,
}

impl FileSystem {
    pub(crate) async fn open(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
        flags: OFlags,
    ) -> Result<FileHandle> {
        let handle = self.handle(id)?;
        let file = &self.files.get_or_insert(handle);
        let _open_lock = file.open_lock.lock().await;
        let make = || caller.mount.open_unchecked(handle);
        let opening = Opening {
            caller: &caller,
            id,
            file,
            server_open: file.server_open(&caller.user, can_write(flags), make),
            flags,
        };
        let before = self.inodes.lock().get(id)?.last_seen;
        let metadata = if let Some(metadata) = self.open_delegated(&opening)? {
            metadata
        } else if let Some(metadata) = self.open_small(&opening).await? {
            metadata
        } else {
            self.open_on_server(&opening).await?
        };
        let has_changed = metadata.change != before.change;
        // The kernel's cached name is out of date, and this makes it look the name up again.
        if has_changed && metadata.links == 0 && file.state.lock().opens == 0 {
            return Err(Errno::STALE.into());
        }
        if has_changed || self.inodes.lock().get(id)?.pages == Pages::Outdated {
            self.raise_kernels_size(&opening, metadata.size).await?;
            self.drop_outdated_pages(id).await?;
        }
        self.finish_open(opening, &metadata)
    }

    pub(super) fn open_created(
        &self,
        caller: &Caller,
        dir: INodeNo,
        name: &OsStr,
        created: Created,
        flags: OFlags,
    ) -> Result<(Entry, FileHandle)> {
        let file = &self.files.get_or_insert(created.node.handle);
        let entry = self.entry(dir, name, &created.node, Moment::now())?;
        let opening = Opening {
            caller,
            id: entry.attr.attr.ino,
            file,
            server_open: file.server_open(&caller.user, can_write(flags), || created.file),
            flags,
        };
        Ok((entry, self.finish_open(opening, &created.node.metadata)?))
    }

    /// Ends an open file. close(2) has returned already, so the rest is done in the background.
    pub(crate) fn release(self: Arc<Self>, fh: FileHandle) {
        let Some(open) = self.opens.remove(fh) else {
            return;
        };
        let file = &open.file;
        let (is_last, silly_name) = {
            let mut state = file.state.lock();
            state.opens -= 1;
            state.writers -= usize::from(open.can_write);
            let is_last = state.opens == 0;
            (is_last, state.silly_name.take_if(|_| is_last))
        };
        if is_last {
            file.drop_readahead();
        }
        let lockers = file.locks.lockers_of(fh);
        if !open.can_write && lockers.is_empty() && silly_name.is_none() {
            return;
        }
        let unlocking = (!lockers.is_empty()).then(|| file.locks.begin_release());
        let removing = silly_name.is_some().then(|| self.silly_removals.begin());
        let releasing = self.releases.begin();
        tokio::spawn(async move {
            // The pages of a mapping can be written after the last close.
            self.commit_pending(open.id, &open.file).await;
            self.note_unsaved(&open);
            if !lockers.is_empty() {
                self.commit_with_mappings(&open).await;
            }
            for locker in lockers {
                open.file.locks.close(locker).await;
            }
            drop((unlocking, open));
            self.remove_silly_name(silly_name).await;
            drop((removing, releasing));
        });
    }

    /// Gets a file ready for a new name. Programs publish a file by renaming or linking it, so
    /// whoever finds that name must find the data too.
    pub(super) async fn prepare_new_name(&self, handle: &Handle) {
        if let Some(file) = self.files.get(handle) {
            file.prepare_change().await;
        }
    }

    pub(super) async fn return_delegation(&self, handle: &Handle) {
        if let Some(file) = self.files.get(handle) {
            file.return_delegation().await;
        }
    }

    /// Opens a file without a call, if a delegation allows that.
    fn open_delegated(&self, opening: &Opening<'_>) -> Result<Option<Metadata>> {
        let known = self.known_attributes(opening.id, opening.file)?;
        let Some(known) = known.filter(|it| it.is_complete && !can_write(opening.flags)) else {
            return Ok(None);
        };
        let mut state = opening.file.state.lock();
        let is_usable =
            |it: &&mut Delegated| it.user == opening.caller.user && it.delegation.is_held();
        let Some(delegated) = state.delegated.as_mut().filter(is_usable) else {
            return Ok(None);
        };
        check_rights(opening.flags, delegated.granted)?;
        delegated.used_at = Moment::now();
        Ok(Some(known.metadata))
    }

    /// Opens a small file that was never open by reading it.
    async fn open_small(&self, opening: &Opening<'_>) -> Result<Option<Metadata>> {
        let Opening {
            caller, id, flags, ..
        } = *opening;
        if can_write(flags) || flags.intersects(OFlags::DIRECT | FOR_EXECUTION) {
            return Ok(None);
        }
        let asked_at = Moment::now();
        let read = self.read_small_file(caller, id, &opening.server_open);
        let Some(Contents { data, metadata }) = read.await? else {
            return Ok(None);
        };
        self.record(id, metadata, asked_at)?;
        // This cannot wait for a request, since no page of a file that was never open is being read.
        if let Err(error) = self.notifier().store(id, 0, &data) {
            debug!("the kernel does not take a file's data: {error}");
        }
        let deferred = Arc::downgrade(&opening.server_open);
        opening.file.state.lock().deferred_open = Some((deferred, asked_at));
        Ok(Some(metadata))
    }

    async fn open_on_server(&self, opening: &Opening<'_>) -> Result<Metadata> {
        let file = opening.file;
        let access = match opening.flags & OFlags::RWMODE {
            OFlags::RDONLY => Access::Read,
            OFlags::WRONLY => Access::Write,
            _ => Access::ReadWrite,
        };
        if access != Access::Read {
            file.return_delegation().await;
        }
        let wants_delegation = access == Access::Read
            && file.state.lock().writers == 0
            && !file.is_delegated()
            && self.files.has_room_for_delegation();
        file.writeback.send().await;
        let asked_at = Moment::now();
        let opened = opening
            .server_open
            .open_now(access, wants_delegation)
            .await?;
        let attributes = self.record(opening.id, opened.metadata, asked_at)?;
        check_rights(opening.flags, opened.granted)?;
        // Attributes that overtook these may be from before the delegation began.
        let is_vouched_for = attributes.metadata == opened.metadata;
        if let Some(delegation) = opened.delegation.filter(|_| is_vouched_for) {
            let delegated = Delegated {
                delegation,
                user: opening.caller.user.clone(),
                granted: opened.granted,
                used_at: Moment::now(),
                _open: opening.server_open.clone(),
            };
            self.files.keep_delegation(file, delegated);
        }
        Ok(attributes.metadata)
    }

    /// Tells the kernel that a file may have grown. sendfile(2), copy_file_range(2) and page faults go
    /// by its cached size, even one that has expired, and a reply to OPEN carries no attributes.
    ///
    /// The only way is to store a byte at the end, and the caller must drop the pages next. Where
    /// another program could read that byte meanwhile, it is the file's own. Where one may be
    /// writing there, nothing is stored.
    async fn raise_kernels_size(&self, opening: &Opening<'_>, size: u64) -> Result<()> {
        let id = opening.id;
        let (opens, writers) = {
            let state = opening.file.state.lock();
            (state.opens, state.writers)
        };
        if size == 0 || writers > 0 {
            return Ok(());
        }
        self.inodes.lock().get(id)?.pages = Pages::Outdated;
        if opens == 0 {
            if let Err(error) = self.notifier().store(id, size - 1, &[0]) {
                debug!("the kernel does not take a file's size: {error}");
            }
        } else if let Ok(last) = opening.server_open.read(size - 1, 1).await
            && !last.is_empty()
        {
            // The kernel waits for any read of that page.
            self.notify(move |kernel| kernel.store(id, size - 1, &last))
                .await;
        }
        Ok(())
    }

    fn finish_open(&self, opening: Opening<'_>, metadata: &Metadata) -> Result<FileHandle> {
        {
            let mut inodes = self.inodes.lock();
            let inode = inodes.get(opening.id)?;
            if may_change_unnoticed(metadata) || inode.last_seen.change != metadata.change {
                inode.pages = Pages::Outdated;
            } else if inode.pages == Pages::Empty {
                inode.pages = Pages::Current;
            }
        }
        let can_write = can_write(opening.flags);
        let mut state = opening.file.state.lock();
        state.opens += 1;
        state.writers += usize::from(can_write);
        Ok(self.opens.insert(Open {
            id: opening.id,
            file: opening.file.clone(),
            server_open: opening.server_open,
            can_write,
            reported: ReportedFailures::none_of(opening.file).into(),
        }))
    }
}

fn can_write(flags: OFlags) -> bool {
    flags & OFlags::RWMODE != OFlags::RDONLY
}

/// A server lets a file's owner read and write whatever the mode says, so refusing is our job.
fn check_rights(flags: OFlags, granted: AccessMask) -> Result<()> {
    let mut needed = match flags & OFlags::RWMODE {
        _ if flags.contains(FOR_EXECUTION) => AccessMask::EXECUTE,
        OFlags::RDONLY => AccessMask::READ,
        OFlags::WRONLY => AccessMask::MODIFY,
        _ => AccessMask::READ | AccessMask::MODIFY,
    };
    if flags.contains(OFlags::APPEND) && granted.contains(AccessMask::EXTEND) {
        needed -= AccessMask::MODIFY;
    }
    if !granted.contains(needed) {
        return Err(Errno::ACCESS.into());
    }
    Ok(())
}

/// The flag with which execve(2) opens a program (Linux's `__FMODE_EXEC`).
const FOR_EXECUTION: OFlags = OFlags::from_bits_retain(0x20);
