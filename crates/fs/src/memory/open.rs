//! Opens of files in memory.

use std::sync::Arc;

use parking_lot::RwLock;

use super::MemoryNode;
use super::tree::Tree;
use crate::{Access, Attributes, BoxFuture, Context, OpenFile, Result};

/// An open, which keeps its file in the tree even after the last name is removed.
pub(super) struct MemoryOpen {
    tree: Arc<RwLock<Tree>>,
    number: u64,
}

impl MemoryOpen {
    pub(super) fn new(tree: &Arc<RwLock<Tree>>, number: u64) -> Result<Self> {
        let mut locked = tree.write();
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
            let attributes = self.tree.read().inode(self.number)?.attributes;
            Ok((MemoryNode(self.number), attributes))
        })
    }
}

impl Drop for MemoryOpen {
    fn drop(&mut self) {
        let mut tree = self.tree.write();
        if let Ok(inode) = tree.inode_mut(self.number) {
            inode.opens -= 1;
            tree.free_if_unused(self.number);
        }
    }
}
