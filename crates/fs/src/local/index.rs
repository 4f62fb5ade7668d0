//! Where each file was last seen: a hash table in a file.
//!
//! The index is only a hint. Whatever it says is checked by opening the file, and whatever it lacks
//! is found by a search. So it needs no journal, checksum or `fsync`: any bytes at all make a valid
//! index, and damaged pages heal as they are written.
//!
//! The file is a power of two of pages, and the low bits of a key choose its page. A page is a run
//! of records, oldest first: key (8 bytes), key of the directory (8), length of the name (1), name.
//! When a page overflows, the file is appended to itself. That doubles the table, and each of the
//! two copies of a page drops the records that belong to the other when it is next written. At the
//! size limit, the page's oldest records are dropped instead.
//!
//! Calls queue their changes, and a background thread writes them. A change that is lost costs a
//! search of the whole export, so jobs that outrun that thread wait for it. But the file may be on
//! another disk than the export, and frozen, so nobody waits for a writer that is stuck.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use flitfs_runtime::{Workers, run_between_turns};
use parking_lot::{Mutex, RwLock};
use rustix::fs::MemfdFlags;

use super::inode::FileKey;
use crate::Name;

pub(super) struct Index {
    file: File,
    /// Held for reading while a page is read, so that none is read torn.
    layout: RwLock<IndexLayout>,
    pages_max: u64,
    /// The changes not yet written: `true` if the file has gained the name, `false` if it has lost
    /// it.
    pending: Mutex<BTreeMap<(FileKey, IndexedName), bool>>,
    flushing: Mutex<()>,
    writer: Workers,
    /// When the writer's job was queued or last wrote a page. `None` while it has no job.
    progress: Mutex<Option<Instant>>,
    warned: Once,
}

struct IndexLayout {
    pages: u64,
    /// The offset and bytes of the page that is being written. Readers take it from here, and so
    /// never wait for a write to a frozen disk.
    writing: Option<(u64, Vec<u8>)>,
}

/// A name in a directory.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct IndexedName {
    pub(super) dir: FileKey,
    pub(super) name: Vec<u8>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
struct IndexRecord<'a> {
    key: FileKey,
    dir: FileKey,
    name: &'a [u8],
}

type Page = [u8; PAGE_BYTES];

impl Index {
    /// Without a file, the index is kept in memory, and is smaller.
    pub(super) fn new(file: Option<File>) -> io::Result<Self> {
        let (file, bytes_max) = match file {
            Some(file) => (file, FILE_BYTES_MAX),
            None => {
                let memory = rustix::fs::memfd_create(c"flitfs-index", MemfdFlags::CLOEXEC)?;
                (memory.into(), MEMORY_BYTES_MAX)
            }
        };
        let pages_max = bytes_max / PAGE_BYTES as u64;
        let pages = (file.metadata()?.len() / PAGE_BYTES as u64).clamp(1, pages_max);
        Ok(Self {
            file,
            layout: RwLock::new(IndexLayout {
                pages: 1 << pages.ilog2(),
                writing: None,
            }),
            pages_max,
            pending: Mutex::default(),
            flushing: Mutex::default(),
            writer: Workers::new("flitfs-index", 1),
            progress: Mutex::default(),
            warned: Once::new(),
        })
    }

    /// Records that a file is, or is no longer, called `name` in `dir`.
    pub(super) fn update(&self, key: FileKey, dir: FileKey, name: Name, is_there: bool) {
        let name = name.as_bytes().to_vec();
        let mut pending = self.pending.lock();
        if pending.len() < PENDING_MAX {
            pending.insert((key, IndexedName { dir, name }), is_there);
        }
    }

    /// The names that a file may have, the newest first.
    pub(super) fn names(&self, key: FileKey) -> Vec<IndexedName> {
        let first = IndexedName {
            dir: FileKey(0),
            name: Vec::new(),
        };
        // Read the queue before the file. A change leaves the queue only once it is in the file, so
        // this order misses none.
        let pending: Vec<_> = self
            .pending
            .lock()
            .range((key, first)..)
            .take_while(|((other, _), _)| *other == key)
            .map(|((_, indexed), &is_there)| (indexed.clone(), is_there))
            .collect();
        let page = self.read_page(key);
        let mut names: Vec<_> = records(&page)
            .filter(|record| record.key == key)
            .map(|record| IndexedName {
                dir: record.dir,
                name: record.name.to_vec(),
            })
            .filter(|indexed| pending.iter().all(|(changed, _)| changed != indexed))
            .collect();
        let arrivals = pending.into_iter().filter(|(_, is_there)| *is_there);
        names.extend(arrivals.map(|(indexed, _)| indexed));
        names.reverse();
        names
    }

    /// Waits while the queue is long, so that the caller's changes are not dropped.
    pub(super) fn throttle(self: &Arc<Self>) {
        let is_stuck = || {
            self.progress
                .lock()
                .is_some_and(|at| at.elapsed() > STUCK_TIME)
        };
        while self.backlog() > BACKLOG_MAX && !is_stuck() {
            self.start_flush();
            self.writer.wait_until_idle(THROTTLE_POLL_INTERVAL);
        }
    }

    /// Has the writer write the changes that are queued.
    pub(super) fn start_flush(self: &Arc<Self>) {
        if let Some(flush) = self.flush_job() {
            drop(self.writer.run(flush));
        }
    }

    /// Writes a short queue before a reply is sent. The handle of a file that a client has just
    /// made or moved then needs no search, even if the server is killed at once.
    pub(super) async fn flush_briefly(self: &Arc<Self>) {
        if self.backlog() <= BATCH_LEN
            && let Some(flush) = self.flush_job()
        {
            self.writer.defer(flush);
            // Wait for the flush without depending on it: a loop runs deferred jobs in order, and
            // moves on from one that is stuck.
            run_between_turns(|| ()).await;
        }
    }

    /// `None` if there is nothing to write, or if the writer has a job already.
    fn flush_job(self: &Arc<Self>) -> Option<impl FnOnce() + Send + use<>> {
        let mut progress = self.progress.lock();
        if progress.is_some() || self.backlog() == 0 {
            return None;
        }
        *progress = Some(Instant::now());
        let this = self.clone();
        Some(move || {
            this.flush();
            *this.progress.lock() = None;
        })
    }

    fn backlog(&self) -> usize {
        self.pending.lock().len()
    }

    fn note_progress(&self) {
        if let Some(at) = &mut *self.progress.lock() {
            *at = Instant::now();
        }
    }

    /// Writes the changes that are queued.
    pub(super) fn flush(&self) {
        let _flushing = self.flushing.lock();
        let batches = self.backlog().div_ceil(BATCH_LEN);
        for _ in 0..batches {
            let batch: Vec<_> = self
                .pending
                .lock()
                .iter()
                .take(BATCH_LEN)
                .map(|(change, &is_there)| (change.clone(), is_there))
                .collect();
            for (change, is_there) in batch {
                let (key, IndexedName { dir, ref name }) = change;
                if let Err(error) = self.apply(IndexRecord { key, dir, name }, is_there) {
                    self.warned.call_once(|| {
                        tracing::warn!("cannot write the index; handles may be slow: {error}");
                    });
                }
                self.note_progress();
                let mut pending = self.pending.lock();
                if pending.get(&change) == Some(&is_there) {
                    pending.remove(&change);
                }
            }
        }
    }

    fn apply(&self, change: IndexRecord, is_there: bool) -> io::Result<()> {
        let pages = self.layout.read().pages;
        let offset = page_offset(change.key, pages);
        let mut page = [0; PAGE_BYTES];
        self.file.read_at(&mut page, offset)?;
        let mut kept: Vec<_> = records(&page)
            .filter(|record| page_offset(record.key, pages) == offset)
            .collect();
        if kept.contains(&change) == is_there {
            return Ok(());
        }
        if is_there {
            let same_file = || kept.iter().filter(|record| record.key == change.key);
            if let Some(&oldest) = same_file().rev().nth(NAMES_MAX - 1) {
                kept.retain(|record| *record != oldest);
            }
            kept.push(change);
        } else {
            kept.retain(|record| *record != change);
        }
        while kept.iter().map(IndexRecord::len).sum::<usize>() > PAGE_BYTES {
            if pages < self.pages_max && self.double(pages).is_ok() {
                return self.apply(change, is_there);
            }
            kept.remove(0);
        }
        let bytes = encode(&kept);
        self.layout.write().writing = Some((offset, bytes.clone()));
        let written = self.file.write_all_at(&bytes, offset);
        self.layout.write().writing = None;
        written
    }

    fn double(&self, pages: u64) -> io::Result<()> {
        let mut page = [0; PAGE_BYTES];
        for number in 0..pages {
            self.file.read_at(&mut page, number * PAGE_BYTES as u64)?;
            let twin = (pages + number) * PAGE_BYTES as u64;
            self.file.write_all_at(&page, twin)?;
            self.note_progress();
        }
        self.layout.write().pages = pages * 2;
        Ok(())
    }

    /// A page that cannot be read counts as empty.
    fn read_page(&self, key: FileKey) -> Page {
        let layout = self.layout.read();
        let offset = page_offset(key, layout.pages);
        let mut page = [0; PAGE_BYTES];
        match &layout.writing {
            Some((at, bytes)) if *at == offset => page.copy_from_slice(bytes),
            _ => _ = self.file.read_at(&mut page, offset),
        }
        page
    }
}

impl IndexRecord<'_> {
    fn len(&self) -> usize {
        8 + 8 + 1 + self.name.len()
    }
}

fn page_offset(key: FileKey, pages: u64) -> u64 {
    (key.0 & (pages - 1)) * PAGE_BYTES as u64
}

fn records(page: &Page) -> impl Iterator<Item = IndexRecord<'_>> {
    let mut rest = page.as_slice();
    std::iter::from_fn(move || {
        let (key, tail) = rest.split_first_chunk()?;
        let (dir, tail) = tail.split_first_chunk()?;
        let (&len, tail) = tail.split_first()?;
        let name;
        (name, rest) = tail.split_at_checked(usize::from(len))?;
        (len > 0).then(|| IndexRecord {
            key: FileKey(u64::from_le_bytes(*key)),
            dir: FileKey(u64::from_le_bytes(*dir)),
            name,
        })
    })
}

fn encode(records: &[IndexRecord]) -> Vec<u8> {
    let mut page = Vec::with_capacity(PAGE_BYTES);
    for record in records {
        page.extend_from_slice(&record.key.0.to_le_bytes());
        page.extend_from_slice(&record.dir.0.to_le_bytes());
        page.push(record.name.len() as u8);
        page.extend_from_slice(record.name);
    }
    page.resize(PAGE_BYTES, 0);
    page
}

const PAGE_BYTES: usize = 4096;
const FILE_BYTES_MAX: u64 = 512 << 20;
const MEMORY_BYTES_MAX: u64 = 32 << 20;

/// How many hard links of one file are remembered.
const NAMES_MAX: usize = 4;

/// The length of the queue at which lookups wait for the writer.
const BACKLOG_MAX: usize = 1 << 15;
/// The length of the queue at which further changes are dropped.
const PENDING_MAX: usize = 2 * BACKLOG_MAX;

const STUCK_TIME: Duration = Duration::from_secs(1);
const THROTTLE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How many changes are copied out of the queue under one hold of its lock.
const BATCH_LEN: usize = 256;

#[cfg(test)]
mod tests;
