//! Holes, clones and extended attributes of files in memory.

use super::tree::{Tree, xattr_bytes};
use crate::{Caller, Error, Result, Seek, XattrMode};

impl Tree {
    pub(super) fn seek(&self, file: u64, offset: u64, what: Seek) -> Result<Option<u64>> {
        let blocks = self.blocks(file)?;
        let size = self.inode(file)?.attributes.size;
        Ok(match what {
            _ if offset >= size => None,
            Seek::Data => blocks.next_data(offset).filter(|&at| at < size),
            Seek::Hole => Some(blocks.next_hole(offset).min(size)),
        })
    }

    pub(super) fn allocate(&mut self, caller: Caller, file: u64, at: u64, len: u64) -> Result<()> {
        let size = self.size_if_filled(file, at, len)?;
        self.change_blocks(caller, file, size, |blocks| blocks.allocate(at, len));
        Ok(())
    }

    pub(super) fn punch(&mut self, caller: Caller, file: u64, at: u64, len: u64) -> Result<()> {
        self.blocks(file)?;
        let size = self.inode(file)?.attributes.size;
        self.change_blocks(caller, file, size, |blocks| blocks.punch(at, len));
        Ok(())
    }

    /// The copy has no holes, and shares nothing with the original.
    pub(super) fn clone_range(
        &mut self,
        caller: Caller,
        (from, from_offset): (u64, u64),
        (to, to_offset): (u64, u64),
        len: u64,
    ) -> Result<()> {
        self.size_if_filled(to, to_offset, len)?;
        let mut data = vec![0; len as usize];
        let count = self.read(from, from_offset, &mut data)?;
        self.write(caller, to, to_offset, &data[..count]).map(drop)
    }

    pub(super) fn set_xattr(
        &mut self,
        number: u64,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let freed = match (self.inode(number)?.xattrs.get(name), mode) {
            (Some(_), XattrMode::Create) => return Err(Error::Exists),
            (None, XattrMode::Replace) => return Err(Error::NoXattr),
            (old, _) => old.map_or(0, |old| xattr_bytes(old)),
        };
        self.ensure_space(xattr_bytes(value).saturating_sub(freed))?;
        self.touch(number).xattrs.insert(name.into(), value.into());
        self.bytes_used = self.bytes_used - freed + xattr_bytes(value);
        Ok(())
    }

    pub(super) fn remove_xattr(&mut self, number: u64, name: &[u8]) -> Result<()> {
        let old = self.inode_mut(number)?.xattrs.remove(name);
        self.bytes_used -= xattr_bytes(&old.ok_or(Error::NoXattr)?);
        self.touch(number);
        Ok(())
    }
}
