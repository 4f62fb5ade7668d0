//! Finding the file that a name leads to, and giving it to the kernel.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::time::Duration;

use flitfs_client::FileType;
use flitfs_client::mount::{AccessMask, Node};
use fuser::INodeNo;
use rustix::io::Errno;

use super::{Attr, Caller, Entry, FileSystem, is_errno};
use crate::Result;
use crate::convert::NO_FILE;
use crate::moment::Moment;
use crate::names::CachedName;

impl FileSystem {
    pub(crate) async fn lookup(
        self: Arc<Self>,
        caller: Caller,
        dir: INodeNo,
        name: OsString,
    ) -> Result<Entry> {
        if let Some((node, asked_at)) = self.cached_name(&caller, dir, &name) {
            return self.entry(dir, &name, &node, asked_at);
        }
        let asked_at = Moment::now();
        let Some(node) = self.find(&caller, dir, &name).await? else {
            return Ok(Entry {
                attr: Attr {
                    attr: NO_FILE,
                    ttl: Duration::ZERO,
                },
                ttl: self.name_ttl(dir, asked_at),
            });
        };
        self.note_lookup(&caller, dir);
        if let Some(rights) = self.rights_to_share(&node) {
            if caller.mount.access(node.handle, rights).await?.is_empty() {
                let id = self.inodes.lock().look_up_apart(&node);
                return self.entry_for(id, dir, &node, asked_at);
            }
            return self.entry(dir, &name, &node, asked_at);
        }
        self.cache_name(&caller, dir, &name, node, asked_at);
        self.entry(dir, &name, &node, asked_at)
    }

    pub(crate) fn forget(&self, id: INodeNo, lookups: u64) {
        self.inodes.lock().forget(id, lookups);
    }

    /// Asks the server what `name` leads to, if anything.
    pub(super) async fn find(
        &self,
        caller: &Caller,
        dir: INodeNo,
        name: &OsStr,
    ) -> Result<Option<Node>> {
        match caller.mount.lookup(self.handle(dir)?, name).await {
            Err(cause) if is_errno(&cause, Errno::NOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Makes the entry for a name, which counts as one lookup of its file. The kernel must be given it.
    pub(super) fn entry(
        &self,
        dir: INodeNo,
        name: &OsStr,
        node: &Node,
        asked_at: Moment,
    ) -> Result<Entry> {
        let id = {
            let mut inodes = self.inodes.lock();
            let id = inodes.look_up(node)?;
            inodes.locate(id, dir, name);
            id
        };
        self.entry_for(id, dir, node, asked_at)
    }

    fn entry_for(&self, id: INodeNo, dir: INodeNo, node: &Node, asked_at: Moment) -> Result<Entry> {
        let mut attr = self.attr(&self.record(id, node.metadata, asked_at)?);
        // The kernel must ask for the inode number of a displaced file.
        if attr.attr.ino != id {
            attr.attr.ino = id;
            attr.ttl = Duration::ZERO;
        }
        let ttl = self.name_ttl(dir, asked_at);
        Ok(Entry { attr, ttl })
    }

    /// The rights of which a user needs one to get the same inode for `node` as others do.
    ///
    /// The kernel opens a FIFO and connects to a socket without asking us, and finds the other end
    /// by the inode. A user without the right gets an inode apart, which has no other end.
    fn rights_to_share(&self, node: &Node) -> Option<AccessMask> {
        match node.metadata.file_type {
            _ if !self.options.allow_other => None,
            FileType::Fifo => Some(AccessMask::READ | AccessMask::MODIFY),
            FileType::Socket => Some(AccessMask::MODIFY),
            _ => None,
        }
    }

    pub(super) fn cache_name(
        &self,
        caller: &Caller,
        dir: INodeNo,
        name: &OsStr,
        node: Node,
        asked_at: Moment,
    ) {
        if self.options.allow_other {
            let user = caller.user.clone();
            self.names.insert(
                dir,
                name,
                CachedName {
                    user,
                    node,
                    asked_at,
                },
            );
        }
    }

    fn cached_name(&self, caller: &Caller, dir: INodeNo, name: &OsStr) -> Option<(Node, Moment)> {
        let CachedName { node, asked_at, .. } = self.names.get(&caller.user, dir, name)?;
        let mut inodes = self.inodes.lock();
        let id = inodes.find(&node)?;
        // The name brings its attributes along, which must not replace newer ones. A directory that
        // this mount has changed since is let through, as the kernel is told not to cache those.
        let is_latest = inodes.get(id).ok()?.last_seen.change == node.metadata.change;
        let is_valid = is_latest
            && self.rights_to_share(&node).is_none()
            && (node.metadata.is_dir() || !inodes.has_changed_since(id, asked_at))
            && !inodes.has_changed_since(dir, asked_at)
            && !self.time_left(asked_at).is_zero();
        is_valid.then_some((node, asked_at))
    }

    fn name_ttl(&self, dir: INodeNo, asked_at: Moment) -> Duration {
        if self.options.allow_other || self.inodes.lock().has_changed_since(dir, asked_at) {
            return Duration::ZERO;
        }
        self.time_left(asked_at)
    }
}
