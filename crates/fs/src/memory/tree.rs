//! The inodes of a file system in memory, and the POSIX rules for changing them.
//!
//! Every operation makes all its checks before its first change, so a failure changes nothing.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::contents::{Blocks, Directory};
use crate::attributes::{SET_GID, SET_UID};
use crate::{
    Attributes, Caller, Entry, Error, FileId, FileType, Limits, Name, NewFile, OnBreak, Result,
    SetAttributes, SetTime, Timestamp, Usage,
};

pub(super) struct Tree {
    inodes: HashMap<u64, Inode>,
    next_number: u64,
    /// Tells this tree's ids from those of an earlier process.
    fsid: u64,
    bytes_total: u64,
    pub(super) bytes_used: u64,
    /// The callbacks of the files that have changed, to be called once the tree is unlocked.
    pub(super) broken: Vec<Arc<BreakCallback>>,
}

pub(super) struct Inode {
    pub(super) attributes: Attributes,
    pub(super) body: Body,
    pub(super) xattrs: HashMap<Vec<u8>, Vec<u8>>,
    pub(super) opens: usize,
    pub(super) watches: Vec<Weak<BreakCallback>>,
}

/// A watch owns its callback and the inode holds it only weakly, so dropping the watch ends it.
pub(super) type BreakCallback = Mutex<Option<OnBreak>>;

pub(super) enum Body {
    Regular(Blocks),
    Directory(Directory),
    Symlink(Vec<u8>),
    Special,
}

impl Tree {
    pub(super) fn new(bytes_total: u64) -> Self {
        let mut tree = Self {
            inodes: HashMap::new(),
            next_number: ROOT,
            fsid: getrandom::u64().expect("the kernel has random numbers"),
            bytes_total,
            bytes_used: 0,
            broken: Vec::new(),
        };
        let uid = rustix::process::geteuid().as_raw();
        let gid = rustix::process::getegid().as_raw();
        let root = tree.new_inode(ROOT, NewFile::Directory, 0o777, uid, gid);
        root.attributes.links += 1;
        tree
    }

    pub(super) fn id(&self, number: u64) -> FileId {
        FileId::from(number ^ self.fsid)
    }

    pub(super) fn number(&self, id: &FileId) -> Option<u64> {
        Some(id.to_u64()? ^ self.fsid)
    }

    pub(super) fn inode(&self, number: u64) -> Result<&Inode> {
        self.inodes.get(&number).ok_or(Error::Stale)
    }

    pub(super) fn inode_mut(&mut self, number: u64) -> Result<&mut Inode> {
        self.inodes.get_mut(&number).ok_or(Error::Stale)
    }

    pub(super) fn entry(&self, number: u64) -> Result<Entry> {
        Ok(Entry {
            id: self.id(number),
            attributes: self.inode(number)?.attributes,
        })
    }

    pub(super) fn directory(&self, number: u64) -> Result<&Directory> {
        match &self.inode(number)?.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(Error::NotDirectory),
        }
    }

    pub(super) fn child(&self, dir: u64, name: Name) -> Result<Option<u64>> {
        Ok(self.directory(dir)?.find(name))
    }

    pub(super) fn usage(&self) -> Usage {
        let bytes_free = self.bytes_total - self.bytes_used;
        Usage {
            bytes_total: self.bytes_total,
            bytes_free,
            bytes_available: bytes_free,
            files_total: self.bytes_total / NAME_BYTES,
            files_free: bytes_free / NAME_BYTES,
            files_available: bytes_free / NAME_BYTES,
        }
    }

    pub(super) fn read(&self, file: u64, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let blocks = self.blocks(file)?;
        let left = self.inode(file)?.attributes.size.saturating_sub(offset);
        let count = left.min(buffer.len() as u64) as usize;
        blocks.read(offset, &mut buffer[..count]);
        Ok(count)
    }

    pub(super) fn write(
        &mut self,
        caller: Caller,
        file: u64,
        offset: u64,
        data: &[u8],
    ) -> Result<usize> {
        let size = self.size_if_filled(file, offset, data.len() as u64)?;
        if !data.is_empty() {
            self.change_blocks(caller, file, size, |blocks| blocks.write(offset, data));
        }
        Ok(data.len())
    }

    pub(super) fn set_attributes(
        &mut self,
        caller: Caller,
        number: u64,
        set: &SetAttributes,
    ) -> Result<()> {
        self.inode(number)?;
        if let Some(size) = set.size {
            self.ensure_size(number, size)?;
            self.change_blocks(caller, number, size, |blocks| blocks.truncate(size));
        }
        let file = &mut self.touch(number).attributes;
        if (set.uid.is_some() || set.gid.is_some()) && file.file_type != FileType::Directory {
            clear_set_ids(file);
        }
        file.uid = set.uid.unwrap_or(file.uid);
        file.gid = set.gid.unwrap_or(file.gid);
        if file.file_type != FileType::Symlink {
            file.mode = set.mode.unwrap_or(file.mode) & 0o7777;
        }
        for (time, new) in [(&mut file.atime, set.atime), (&mut file.mtime, set.mtime)] {
            match new {
                Some(SetTime::Now) => *time = file.ctime,
                Some(SetTime::To(new)) => *time = new,
                None => {}
            }
        }
        Ok(())
    }

    pub(super) fn create(
        &mut self,
        caller: Caller,
        dir: u64,
        name: Name,
        new: NewFile,
        set: &SetAttributes,
    ) -> Result<Entry> {
        if let Some(existing) = self.child(dir, name)? {
            let entry = self.entry(existing)?;
            let repeated = new.made(&entry.attributes);
            return repeated.then_some(entry).ok_or(Error::Exists);
        }
        let (mut mode, rest) = new.initial_attributes(caller, set)?;
        let target_bytes = match new {
            NewFile::Symlink(target) => target.len() as u64,
            _ => 0,
        };
        self.ensure_space(NAME_BYTES + target_bytes)?;

        let parent = self.inode(dir)?.attributes;
        let inherits = parent.mode & SET_GID != 0;
        if inherits && new == NewFile::Directory {
            mode |= SET_GID;
        }
        let gid = if inherits { parent.gid } else { caller.gid };
        let inode = self.new_inode(dir, new, mode, caller.uid, gid);
        let number = inode.attributes.fileid;
        self.attach(dir, name, number);
        let mode = Some(mode);
        self.set_attributes(caller, number, &SetAttributes { mode, ..rest })?;
        self.entry(number)
    }

    pub(super) fn link(&mut self, file: u64, dir: u64, name: Name) -> Result<()> {
        let attributes = self.inode(file)?.attributes;
        if self.child(dir, name)?.is_some() {
            return Err(Error::Exists);
        }
        if attributes.file_type == FileType::Directory {
            return Err(Error::NotPermitted);
        }
        if attributes.links == 0 {
            return Err(Error::NotFound);
        }
        if attributes.links >= Limits::default().links_max {
            return Err(Error::TooManyLinks);
        }
        self.ensure_space(NAME_BYTES)?;
        self.attach(dir, name, file);
        Ok(())
    }

    pub(super) fn remove(&mut self, dir: u64, name: Name, is_directory: bool) -> Result<()> {
        let number = self.child(dir, name)?.ok_or(Error::NotFound)?;
        match (self.directory(number), is_directory) {
            (Ok(_), false) => return Err(Error::IsDirectory),
            (Ok(directory), true) if !directory.is_empty() => return Err(Error::NotEmpty),
            (Err(error), true) => return Err(error),
            _ => {}
        }
        self.detach(dir, name, number);
        self.inode_mut(number)?.attributes.links -= u32::from(is_directory);
        self.free_if_unused(number);
        Ok(())
    }

    pub(super) fn free_if_unused(&mut self, number: u64) {
        let inode = &self.inodes[&number];
        if inode.attributes.links == 0 && inode.opens == 0 {
            let xattrs = inode.xattrs.values().map(|value| xattr_bytes(value));
            self.bytes_used -= inode.attributes.used + xattrs.sum::<u64>();
            self.inodes.remove(&number);
        }
    }

    pub(super) fn rename(
        &mut self,
        from_dir: u64,
        from: Name,
        to_dir: u64,
        to: Name,
    ) -> Result<()> {
        let replaced = self.child(to_dir, to)?;
        let number = self.child(from_dir, from)?.ok_or(Error::NotFound)?;
        if replaced == Some(number) {
            return Ok(());
        }
        let mut ancestor = to_dir;
        while ancestor != ROOT {
            if ancestor == number {
                return Err(Error::Invalid);
            }
            ancestor = self.directory(ancestor)?.parent;
        }
        if replaced.is_some() {
            self.remove(to_dir, to, self.directory(number).is_ok())?;
        }
        self.detach(from_dir, from, number);
        self.attach(to_dir, to, number);
        Ok(())
    }

    /// Adds an inode that has no name yet.
    fn new_inode(&mut self, dir: u64, new: NewFile, mode: u32, uid: u32, gid: u32) -> &mut Inode {
        let number = self.next_number;
        self.next_number += 1;
        let now = Timestamp::now();
        let mut attributes = Attributes {
            links: u32::from(new == NewFile::Directory),
            uid,
            gid,
            device: new.device(),
            fsid: self.fsid,
            atime: now,
            mtime: now,
            ctime: now,
            btime: Some(now),
            ..Attributes::new(new.file_type(), number, mode)
        };
        let body = match new {
            NewFile::Regular | NewFile::Exclusive(_) => Body::Regular(Blocks::default()),
            NewFile::Directory => Body::Directory(Directory::new(dir)),
            NewFile::Symlink(target) => {
                attributes.size = target.len() as u64;
                attributes.used = attributes.size;
                Body::Symlink(target.to_vec())
            }
            _ => Body::Special,
        };
        self.bytes_used += attributes.used;
        let inode = Inode {
            attributes,
            body,
            xattrs: HashMap::new(),
            opens: 0,
            watches: Vec::new(),
        };
        self.inodes.entry(number).or_insert(inode)
    }

    fn attach(&mut self, dir: u64, name: Name, number: u64) {
        self.bytes_used += NAME_BYTES;
        let child = self.touch(number);
        child.attributes.links += 1;
        if let Body::Directory(directory) = &mut child.body {
            directory.parent = dir;
            self.touch(dir).attributes.links += 1;
        }
        self.change_directory(dir).insert(name, number);
    }

    fn detach(&mut self, dir: u64, name: Name, number: u64) {
        self.bytes_used -= NAME_BYTES;
        let child = self.touch(number);
        child.attributes.links -= 1;
        if let Body::Directory(_) = child.body {
            self.touch(dir).attributes.links -= 1;
        }
        self.change_directory(dir).remove(name);
    }

    fn change_directory(&mut self, dir: u64) -> &mut Directory {
        let Inode {
            attributes, body, ..
        } = self.touch(dir);
        attributes.mtime = attributes.ctime;
        match body {
            Body::Directory(directory) => directory,
            _ => unreachable!("the caller looked a name up in it"),
        }
    }

    pub(super) fn change_blocks(
        &mut self,
        caller: Caller,
        file: u64,
        size: u64,
        change: impl FnOnce(&mut Blocks),
    ) {
        let Inode {
            attributes, body, ..
        } = self.touch(file);
        let Body::Regular(blocks) = body else {
            unreachable!("the caller checked the size");
        };
        change(blocks);
        let used = blocks.bytes_used();
        let used_before = std::mem::replace(&mut attributes.used, used);
        attributes.size = size;
        attributes.mtime = attributes.ctime;
        if caller.uid != 0 {
            clear_set_ids(attributes);
        }
        self.bytes_used = self.bytes_used - used_before + used;
    }

    /// Advances an inode's ctime even if the clock has not moved, since clients detect changes only
    /// by the ctime. It also breaks the inode's watches.
    pub(super) fn touch(&mut self, number: u64) -> &mut Inode {
        let inode = self.inodes.get_mut(&number).expect("the caller found it");
        self.broken
            .extend(inode.watches.drain(..).filter_map(|it| it.upgrade()));
        let ctime = &mut inode.attributes.ctime;
        *ctime = Timestamp::now().max(ctime.plus_nanoseconds(1));
        inode
    }

    pub(super) fn blocks(&self, file: u64) -> Result<&Blocks> {
        match &self.inode(file)?.body {
            Body::Regular(blocks) => Ok(blocks),
            Body::Directory(_) => Err(Error::IsDirectory),
            _ => Err(Error::Invalid),
        }
    }

    /// Checks that a range of `file` can be filled, and returns the size that it would then have.
    pub(super) fn size_if_filled(&self, file: u64, offset: u64, len: u64) -> Result<u64> {
        let end = offset.saturating_add(len);
        self.ensure_size(file, end)?;
        self.ensure_space(self.blocks(file)?.bytes_needed(offset, len))?;
        Ok(self.inode(file)?.attributes.size.max(end))
    }

    fn ensure_size(&self, file: u64, size: u64) -> Result<()> {
        self.blocks(file)?;
        let fits = size <= Limits::default().file_bytes_max;
        if !fits {
            return Err(Error::TooLarge);
        }
        Ok(())
    }

    pub(super) fn ensure_space(&self, bytes: u64) -> Result<()> {
        let fits = bytes <= self.bytes_total - self.bytes_used;
        if !fits {
            return Err(Error::NoSpace);
        }
        Ok(())
    }
}

/// The space that an extended attribute is charged, with its name.
pub(super) fn xattr_bytes(value: &[u8]) -> u64 {
    NAME_BYTES + value.len() as u64
}

/// Without group execute, the set-group-ID bit grants nothing, and Linux leaves it.
fn clear_set_ids(file: &mut Attributes) {
    file.mode &= !SET_UID;
    if file.mode & 0o010 != 0 {
        file.mode &= !SET_GID;
    }
}

pub(super) const ROOT: u64 = 1;

/// The space that each name is charged, for itself and an inode.
pub(super) const NAME_BYTES: u64 = 512;
