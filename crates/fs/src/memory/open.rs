//! Opens and watches of files in memory.

use std::sync::{Arc, Mutex, RwLock};

use super::MemoryNode;
use super::tree::Tree;
use crate::lock::{read, write};
use crate::{Access, Attributes, BoxFuture, Context, OnBreak, OpenFile, Result};

/// Keeps a file that has lost its last name.
pub(super) struct MemoryOpen {
    tree: Arc<RwLock<Tree>>,
    number: u64,
}

impl MemoryOpen {
    pub(super) fn new(tree: &Arc<RwLock<Tree>>, number: u64) -> Result<Self> {
        let mut locked = write(tree);
        locked.blocks(number)?;
        locked.inode_mut(number)?.opens += 1;
        let tree = tree.clone();
        Ok(Self { tree, number })
    }
}

impl OpenFile<MemoryNode> for MemoryOpen {
    fn resolve<'a>(
        &'a self,
        _: &'a Context<'a>,
        _: Access,
    ) -> BoxFuture<'a, Result<(MemoryNode, Attributes)>> {
        Box::pin(async {
            let attributes = read(&self.tree).inode(self.number)?.attributes;
            Ok((MemoryNode(self.number), attributes))
        })
    }
}

impl Drop for MemoryOpen {
    fn drop(&mut self) {
        let mut tree = write(&self.tree);
        if let Ok(inode) = tree.inode_mut(self.number) {
            inode.opens -= 1;
            tree.free_if_unused(self.number);
        }
    }
}

/// Owned by a watch. The file knows it only weakly, so dropping the watch ends it.
pub(super) type BreakCallback = Mutex<Option<OnBreak>>;
