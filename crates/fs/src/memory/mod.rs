//! A file system that lives and dies with the process.

mod contents;
mod tree;

use std::ops::ControlFlow;
use std::sync::RwLock;

use self::tree::{Body, ROOT, Tree};
use crate::lock::{read, write};
use crate::{
    Attributes, Context, Cookie, DirEntry, Entry, Error, FileId, FileSystem, Name, NewFile, Result,
    SetAttributes, Stability, Usage, Visitor,
};

/// A writable file system in memory.
///
/// It starts as one empty directory of mode 0777 that belongs to the user of the process.
pub struct MemoryFs {
    tree: RwLock<Tree>,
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
            tree: RwLock::new(Tree::new(bytes)),
        }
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
        read(&self.tree).id(ROOT)
    }

    fn resolve(&self, _: &Context, id: &FileId) -> Result<(MemoryNode, Attributes)> {
        let tree = read(&self.tree);
        let number = tree.number(id).ok_or(Error::Stale)?;
        Ok((MemoryNode(number), tree.inode(number)?.attributes))
    }

    fn attributes(&self, _: &Context, node: &MemoryNode) -> Result<Attributes> {
        Ok(read(&self.tree).inode(node.0)?.attributes)
    }

    fn lookup(&self, _: &Context, dir: &MemoryNode, name: Name) -> Result<Entry> {
        let tree = read(&self.tree);
        tree.entry(tree.child(dir.0, name)?.ok_or(Error::NotFound)?)
    }

    fn parent(&self, _: &Context, dir: &MemoryNode) -> Result<Entry> {
        let tree = read(&self.tree);
        tree.entry(tree.directory(dir.0)?.parent)
    }

    fn read_dir(
        &self,
        _: &Context,
        dir: &MemoryNode,
        mut after: Cookie,
        visit: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        loop {
            // The lock is let go before each visit, as the visitor may call back.
            let next = read(&self.tree).directory(dir.0)?.next(after);
            let Some((cookie, name, fileid)) = next else {
                return Ok(ControlFlow::Continue(()));
            };
            let entry = DirEntry {
                name: Name::new(&*name).expect("it was a name when it was added"),
                fileid,
                cookie,
            };
            if visit(entry).is_break() {
                return Ok(ControlFlow::Break(()));
            }
            after = cookie;
        }
    }

    fn read(
        &self,
        _: &Context,
        file: &MemoryNode,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        read(&self.tree).read(file.0, offset, buffer)
    }

    fn read_link(&self, _: &Context, link: &MemoryNode) -> Result<Vec<u8>> {
        match &read(&self.tree).inode(link.0)?.body {
            Body::Symlink(target) => Ok(target.clone()),
            _ => Err(Error::Invalid),
        }
    }

    fn usage(&self, _: &Context, _: &MemoryNode) -> Result<Usage> {
        Ok(read(&self.tree).usage())
    }

    fn set_attributes(&self, cx: &Context, node: &MemoryNode, set: &SetAttributes) -> Result<()> {
        write(&self.tree).set_attributes(cx.caller, node.0, set)
    }

    fn write(
        &self,
        cx: &Context,
        file: &MemoryNode,
        offset: u64,
        data: &[u8],
        _: Stability,
    ) -> Result<usize> {
        write(&self.tree).write(cx.caller, file.0, offset, data)
    }

    fn commit(&self, _: &Context, file: &MemoryNode) -> Result<()> {
        let file_type = read(&self.tree).inode(file.0)?.attributes.file_type;
        file_type.ensure_regular()
    }

    fn create(
        &self,
        cx: &Context,
        dir: &MemoryNode,
        name: Name,
        new: NewFile,
        set: &SetAttributes,
    ) -> Result<Entry> {
        write(&self.tree).create(cx.caller, dir.0, name, new, set)
    }

    fn link(&self, _: &Context, file: &MemoryNode, dir: &MemoryNode, name: Name) -> Result<()> {
        write(&self.tree).link(file.0, dir.0, name)
    }

    fn remove_file(&self, _: &Context, dir: &MemoryNode, name: Name) -> Result<()> {
        write(&self.tree).remove(dir.0, name, false)
    }

    fn remove_dir(&self, _: &Context, dir: &MemoryNode, name: Name) -> Result<()> {
        write(&self.tree).remove(dir.0, name, true)
    }

    fn rename(
        &self,
        _: &Context,
        from_dir: &MemoryNode,
        from: Name,
        to_dir: &MemoryNode,
        to: Name,
    ) -> Result<()> {
        write(&self.tree).rename(from_dir.0, from, to_dir.0, to)
    }
}
