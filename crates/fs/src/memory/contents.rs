//! What regular files and directories in memory hold.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Bound, Range};
use std::sync::Arc;

use crate::{Cookie, Name};

/// The bytes of a sparse file. Whatever lies in no block, or past the end of the file, is zero.
#[derive(Default)]
pub(super) struct Blocks(BTreeMap<u64, Box<[u8; BLOCK_BYTES]>>);

impl Blocks {
    pub(super) fn bytes_used(&self) -> u64 {
        (self.0.len() * BLOCK_BYTES) as u64
    }

    /// How many more bytes of storage a write of this range would use.
    pub(super) fn bytes_needed(&self, offset: u64, len: u64) -> u64 {
        let blocks = touched(offset, len);
        let present = self.0.range(blocks.clone()).count() as u64;
        (blocks.end - blocks.start - present) * BLOCK_BYTES as u64
    }

    pub(super) fn next_data(&self, offset: u64) -> Option<u64> {
        let (block, _) = self.0.range(offset / BLOCK_BYTES as u64..).next()?;
        Some(offset.max(block * BLOCK_BYTES as u64))
    }

    pub(super) fn next_hole(&self, offset: u64) -> u64 {
        let mut block = offset / BLOCK_BYTES as u64;
        while self.0.contains_key(&block) {
            block += 1;
        }
        offset.max(block * BLOCK_BYTES as u64)
    }

    pub(super) fn allocate(&mut self, offset: u64, len: u64) {
        for block in touched(offset, len) {
            self.0.entry(block).or_insert_with(zeros);
        }
    }

    pub(super) fn punch(&mut self, offset: u64, len: u64) {
        let end = offset.saturating_add(len);
        let is_emptied = |block: &u64, bytes: &mut Box<[u8; BLOCK_BYTES]>| {
            let start = block * BLOCK_BYTES as u64;
            let offset_in_block =
                |at: u64| at.saturating_sub(start).min(BLOCK_BYTES as u64) as usize;
            bytes[offset_in_block(offset)..offset_in_block(end)].fill(0);
            offset_in_block(end) - offset_in_block(offset) == BLOCK_BYTES
        };
        self.0
            .extract_if(touched(offset, len), is_emptied)
            .for_each(drop);
    }

    pub(super) fn read(&self, offset: u64, buffer: &mut [u8]) {
        for (block, in_block, in_buffer) in pieces(offset, buffer.len()) {
            match self.0.get(&block) {
                Some(bytes) => buffer[in_buffer].copy_from_slice(&bytes[in_block]),
                None => buffer[in_buffer].fill(0),
            }
        }
    }

    pub(super) fn write(&mut self, offset: u64, data: &[u8]) {
        for (block, in_block, in_data) in pieces(offset, data.len()) {
            self.0.entry(block).or_insert_with(zeros)[in_block].copy_from_slice(&data[in_data]);
        }
    }

    pub(super) fn truncate(&mut self, size: u64) {
        self.0.split_off(&size.div_ceil(BLOCK_BYTES as u64));
        if let Some(last) = self.0.get_mut(&(size / BLOCK_BYTES as u64)) {
            last[(size % BLOCK_BYTES as u64) as usize..].fill(0);
        }
    }
}

fn zeros() -> Box<[u8; BLOCK_BYTES]> {
    Box::new([0; BLOCK_BYTES])
}

/// The blocks that hold any of a range.
fn touched(offset: u64, len: u64) -> Range<u64> {
    match len {
        0 => 0..0,
        _ => offset / BLOCK_BYTES as u64..offset.saturating_add(len).div_ceil(BLOCK_BYTES as u64),
    }
}

/// Splits a range at block boundaries. Each piece is a block number, the bytes within that block,
/// and the corresponding bytes of the caller's buffer.
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = offset + done as u64;
        let start = (at % BLOCK_BYTES as u64) as usize;
        let count = (BLOCK_BYTES - start).min(len - done);
        done += count;
        let block = at / BLOCK_BYTES as u64;
        (count > 0).then(|| (block, start..start + count, done - count..done))
    })
}

/// Names in the order they were added. A cookie is never used twice, so it stays valid.
pub(super) struct Directory {
    pub(super) parent: u64,
    cookies: HashMap<Arc<[u8]>, u64>,
    entries: BTreeMap<u64, (Arc<[u8]>, u64)>,
    next_cookie: u64,
}

impl Directory {
    pub(super) fn new(parent: u64) -> Self {
        Self {
            parent,
            cookies: HashMap::new(),
            entries: BTreeMap::new(),
            next_cookie: Cookie::MIN.0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn find(&self, name: Name) -> Option<u64> {
        Some(self.entries[self.cookies.get(name.as_bytes())?].1)
    }

    pub(super) fn next(&self, after: Cookie) -> Option<(Cookie, Arc<[u8]>, u64)> {
        let later = (Bound::Excluded(after.0), Bound::Unbounded);
        let (&cookie, (name, number)) = self.entries.range(later).next()?;
        Some((Cookie(cookie), name.clone(), *number))
    }

    pub(super) fn insert(&mut self, name: Name, number: u64) {
        let name = Arc::<[u8]>::from(name.as_bytes());
        self.cookies.insert(name.clone(), self.next_cookie);
        self.entries.insert(self.next_cookie, (name, number));
        self.next_cookie += 1;
    }

    pub(super) fn remove(&mut self, name: Name) {
        if let Some(cookie) = self.cookies.remove(name.as_bytes()) {
            self.entries.remove(&cookie);
        }
    }
}

const BLOCK_BYTES: usize = 4096;
