//! A file system in memory, which lasts as long as the process.

mod contents;
mod extras;
mod open;
mod tree;

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use self::open::MemoryOpen;
use self::tree::{Body, ROOT, Tree};
use crate::{
    Access, Attributes, Context, Cookie, DirEntry, Entry, Error, FileId, FileSystem, Limits,
    Listing, Name, NewFile, OnBreak, OpenFile, Result, Seek, SetAttributes, Stability, Usage,
    Watch, XattrMode,
};

/// A writable file system in memory.
///
/// It starts as one empty directory of mode 0777 that belongs to the user of the process.
pub struct MemoryFs {
    tree: Arc<RwLock<Tree>>,
}

/// A file of a [`MemoryFs`].
#[derive(Clone, Copy, Debug)]
pub struct MemoryNode(u64);

impl MemoryFs {
    /// A file system that holds up to 1 GiB.
    pub fn new() -> Self {
        Self::with_capacity(1 << 30)
    }

    /// A file system that holds up to `bytes`, counting a fixed charge for each name.
    pub fn with_capacity(bytes: u64) -> Self {
        Self {
            tree: Arc::new(RwLock::new(Tree::new(bytes))),
        }
    }

    /// Makes a change, and then, with the tree unlocked, breaks the watches of the files that it
    /// touched.
    fn change<T>(&self, change: impl FnOnce(&mut Tree) -> T) -> T {
        let mut tree = self.tree.write();
        let outcome = change(&mut tree);
        let broken = std::mem::take(&mut tree.broken);
        drop(tree);
        let broken = broken.iter().filter_map(|callback| callback.lock().take());
        broken.for_each(|on_break| on_break());
        outcome
    }
}

impl Default for MemoryFs {
    fn default() -> Self {
        Self::new()
    }
}

impl FileSystem for MemoryFs {
    type Node = MemoryNode;

    fn root(&self) -> FileId {
        self.tree.read().id(ROOT)
    }

    async fn resolve(&self, _: &Context<'_>, id: &FileId) -> Result<(MemoryNode, Attributes)> {
        let tree = self.tree.read();
        let number = tree.number(id).ok_or(Error::Stale)?;
        match tree.inode(number)?.attributes {
            Attributes { links: 0, .. } => Err(Error::Stale),
            attributes => Ok((MemoryNode(number), attributes)),
        }
    }

    async fn attributes(&self, _: &Context<'_>, node: &MemoryNode) -> Result<Attributes> {
        Ok(self.tree.read().inode(node.0)?.attributes)
    }

    async fn lookup(&self, _: &Context<'_>, dir: &MemoryNode, name: Name<'_>) -> Result<Entry> {
        let tree = self.tree.read();
        tree.entry(tree.child(dir.0, name)?.ok_or(Error::NotFound)?)
    }

    async fn parent(&self, _: &Context<'_>, dir: &MemoryNode) -> Result<Entry> {
        let tree = self.tree.read();
        tree.entry(tree.directory(dir.0)?.parent)
    }

    async fn read_dir(
        &self,
        _: &Context<'_>,
        dir: &MemoryNode,
        mut after: Cookie,
        listing: &mut Listing,
    ) -> Result<()> {
        let tree = self.tree.read();
        let directory = tree.directory(dir.0)?;
        while let Some((cookie, name, number)) = directory.next(after) {
            let name = Name::new(&*name).expect("it was a name when it was added");
            let entry = DirEntry::with_attributes(name, tree.entry(number)?, cookie);
            if listing.push(entry).is_break() {
                break;
            }
            after = cookie;
        }
        Ok(())
    }

    async fn read(
        &self,
        cx: &Context<'_>,
        file: &MemoryNode,
        offset: u64,
        len: usize,
    ) -> Result<Bytes> {
        let mut buffer = cx.pool().take(len);
        let filled = self.tree.read().read(file.0, offset, &mut buffer)?;
        buffer.truncate(filled);
        Ok(buffer.freeze())
    }

    async fn read_link(&self, _: &Context<'_>, link: &MemoryNode) -> Result<Vec<u8>> {
        match &self.tree.read().inode(link.0)?.body {
            Body::Symlink(target) => Ok(target.clone()),
            _ => Err(Error::Invalid),
        }
    }

    async fn usage(&self, _: &Context<'_>, _: &MemoryNode) -> Result<Usage> {
        Ok(self.tree.read().usage())
    }

    async fn limits(&self, _: &Context<'_>, _: &MemoryNode) -> Result<Limits> {
        Ok(Limits {
            has_xattrs: true,
            ..Limits::default()
        })
    }

    async fn set_attributes(
        &self,
        cx: &Context<'_>,
        node: &MemoryNode,
        set: &SetAttributes,
    ) -> Result<()> {
        self.change(|tree| tree.set_attributes(cx.caller, node.0, set))
    }

    async fn write(
        &self,
        cx: &Context<'_>,
        file: &MemoryNode,
        offset: u64,
        data: Bytes,
        _: Stability,
    ) -> Result<usize> {
        self.change(|tree| tree.write(cx.caller, file.0, offset, &data))
    }

    async fn commit(&self, _: &Context<'_>, file: &MemoryNode) -> Result<()> {
        let file_type = self.tree.read().inode(file.0)?.attributes.file_type;
        file_type.ensure_regular()
    }

    async fn create(
        &self,
        cx: &Context<'_>,
        dir: &MemoryNode,
        name: Name<'_>,
        new: NewFile<'_>,
        set: &SetAttributes,
    ) -> Result<Entry> {
        self.change(|tree| tree.create(cx.caller, dir.0, name, new, set))
    }

    async fn link(
        &self,
        _: &Context<'_>,
        file: &MemoryNode,
        dir: &MemoryNode,
        name: Name<'_>,
    ) -> Result<()> {
        self.change(|tree| tree.link(file.0, dir.0, name))
    }

    async fn remove_file(&self, _: &Context<'_>, dir: &MemoryNode, name: Name<'_>) -> Result<()> {
        self.change(|tree| tree.remove(dir.0, name, false))
    }

    async fn remove_dir(&self, _: &Context<'_>, dir: &MemoryNode, name: Name<'_>) -> Result<()> {
        self.change(|tree| tree.remove(dir.0, name, true))
    }

    async fn rename(
        &self,
        _: &Context<'_>,
        from_dir: &MemoryNode,
        from: Name<'_>,
        to_dir: &MemoryNode,
        to: Name<'_>,
    ) -> Result<()> {
        self.change(|tree| tree.rename(from_dir.0, from, to_dir.0, to))
    }

    async fn open(
        &self,
        _: &Context<'_>,
        file: &MemoryNode,
        _: Access,
    ) -> Result<Option<Box<dyn OpenFile<MemoryNode>>>> {
        Ok(Some(Box::new(MemoryOpen::new(&self.tree, file.0)?)))
    }

    async fn watch(&self, _: &Context<'_>, file: &MemoryNode, on_break: OnBreak) -> Option<Watch> {
        let callback = Arc::new(Mutex::new(Some(on_break)));
        let mut tree = self.tree.write();
        let watches = &mut tree.inode_mut(file.0).ok()?.watches;
        watches.retain(|watch| watch.strong_count() > 0);
        watches.push(Arc::downgrade(&callback));
        Some(Watch::new(callback))
    }

    async fn seek(
        &self,
        _: &Context<'_>,
        file: &MemoryNode,
        offset: u64,
        what: Seek,
    ) -> Result<Option<u64>> {
        self.tree.read().seek(file.0, offset, what)
    }

    async fn allocate(
        &self,
        cx: &Context<'_>,
        file: &MemoryNode,
        offset: u64,
        len: u64,
    ) -> Result<()> {
        self.change(|tree| tree.allocate(cx.caller, file.0, offset, len))
    }

    async fn deallocate(
        &self,
        cx: &Context<'_>,
        file: &MemoryNode,
        offset: u64,
        len: u64,
    ) -> Result<()> {
        self.change(|tree| tree.punch(cx.caller, file.0, offset, len))
    }

    async fn clone_range(
        &self,
        cx: &Context<'_>,
        (from, from_offset): (&MemoryNode, u64),
        (to, to_offset): (&MemoryNode, u64),
        len: u64,
    ) -> Result<()> {
        let from = (from.0, from_offset);
        let to = (to.0, to_offset);
        self.change(|tree| tree.clone_range(cx.caller, from, to, len))
    }

    async fn xattr(&self, _: &Context<'_>, node: &MemoryNode, name: &[u8]) -> Result<Vec<u8>> {
        let value = self.tree.read().inode(node.0)?.xattrs.get(name).cloned();
        value.ok_or(Error::NoXattr)
    }

    async fn xattr_names(&self, _: &Context<'_>, node: &MemoryNode) -> Result<Vec<Vec<u8>>> {
        Ok(self
            .tree
            .read()
            .inode(node.0)?
            .xattrs
            .keys()
            .cloned()
            .collect())
    }

    async fn set_xattr(
        &self,
        _: &Context<'_>,
        node: &MemoryNode,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.change(|tree| tree.set_xattr(node.0, name, value, mode))
    }

    async fn remove_xattr(&self, _: &Context<'_>, node: &MemoryNode, name: &[u8]) -> Result<()> {
        self.change(|tree| tree.remove_xattr(node.0, name))
    }
}
