//! A back end that waits, fails, forgets what was not flushed, and notices a change that is made
//! twice.
//!
//! A [`MemoryFs`] is what the server sees: the page cache. Beside it lies each file's image on the
//! durable medium. Names and attributes are durable at once, as the `FileSystem` trait demands.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use flitfs_server::fs::{
    Access, Attributes, Bytes, Caller, Context, Cookie, Entry, Error, FileId, FileSystem, Listing,
    MemoryFs, MemoryNode, Name, NewFile, OnBreak, OpenFile, Result, SetAttributes, Stability,
    Watch,
};
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::sleep;

use crate::counters::{count, happens};
use crate::kernel::{self, SERVER, clock};

pub(crate) struct Disk {
    cache: MemoryFs,
    state: Mutex<DiskState>,
}

/// The chance of each fault, by call.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DiskFaults {
    pub(crate) io_error: f64,
    pub(crate) no_space: f64,
    pub(crate) failed_flush: f64,
    /// A call that need not flush waits all the same, as on a cache miss.
    pub(crate) cold: f64,
    /// A wait is long.
    pub(crate) slow: f64,
}

/// Which calls wait for as long as a stall lasts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stall {
    /// Changes and flushes, as under `fsfreeze`.
    Frozen,
    /// All calls, as on FUSE with no daemon to answer.
    Hung,
}

#[derive(Default)]
pub(crate) struct DiskState {
    /// A stall, and when it ends.
    pub(crate) stall: Option<(Stall, Duration)>,
    pub(crate) faults: DiskFaults,
    pub(crate) skips_flushes: bool,
    pub(crate) loses_power_in_next_change: bool,
    pub(crate) has_lost_power: bool,
    pub(crate) changes: u64,
    /// How many calls were made to fail.
    pub(crate) failures: u64,
    /// How often unflushed data may have been lost, as far as a client can tell.
    pub(crate) losses: u64,
    /// The changes that one server made twice, and how far apart.
    pub(crate) repeats: Vec<(String, Duration)>,
    made: BTreeMap<String, Duration>,
    epoch: u64,
    medium: BTreeMap<u64, Image>,
    rng: Rng,
}

struct Image {
    node: MemoryNode,
    bytes: Vec<u8>,
    dirty: Vec<Range<usize>>,
}

/// What the simulation does to the disk, and sees of it.
impl Disk {
    pub(crate) fn new(rng: Rng) -> Self {
        Self {
            cache: MemoryFs::new(),
            state: Mutex::new(DiskState {
                rng,
                ..DiskState::default()
            }),
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, DiskState> {
        self.state.lock()
    }

    /// Ends the server's use of the disk. Without power, each unflushed write may be lost.
    pub(crate) fn crash(&self, has_power: bool) {
        let state = &mut *self.state();
        (
            state.loses_power_in_next_change,
            state.has_lost_power,
            state.epoch,
        ) = (false, false, 0);
        state.losses += 1;
        state.made.clear();
        for image in state.medium.values_mut().filter(|_| !has_power) {
            image.dirty.retain(|_| state.rng.u8(..4) == 0);
            self.write_back(image);
            self.evict(image);
        }
    }

    /// `path` is the server's, so its first name is the export's.
    pub(crate) fn find(&self, path: &str) -> Option<(MemoryNode, Attributes)> {
        let mut found = at_once(self.cache.resolve(&ROOT, &self.root())).ok()?;
        for name in path.split('/').filter(|name| !name.is_empty()).skip(1) {
            let entry = at_once(self.cache.lookup(&ROOT, &found.0, Name::new(name).ok()?));
            found = at_once(self.cache.resolve(&ROOT, &entry.ok()?.id)).ok()?;
        }
        Some(found)
    }

    /// What a power cut would at least leave of a file.
    pub(crate) fn durable(&self, path: &str) -> Vec<u8> {
        let (node, _) = self
            .find(path)
            .unwrap_or_else(|| panic!("{path} is missing"));
        self.image(&mut self.state(), &node).bytes.clone()
    }

    /// Makes a file with these contents, or a directory, that anyone may change.
    pub(crate) fn put(&self, path: &str, contents: Option<&[u8]>) {
        let (dir, name) = path.rsplit_once('/').unwrap();
        let dir = self.find(dir).unwrap().0;
        let name = Name::new(name).unwrap();
        let new = contents.map_or(NewFile::Directory, |_| NewFile::Regular);
        let set = SetAttributes {
            mode: Some(0o777),
            ..SetAttributes::default()
        };
        at_once(self.cache.create(&ROOT, &dir, name, new, &set)).unwrap();
        if let Some(data) = contents {
            let file = self.find(path).unwrap().0;
            let state = &mut *self.state();
            let image = self.image(state, &file);
            image.bytes = data.to_vec();
            self.evict(image);
        }
    }
}

impl Disk {
    fn image<'s>(&self, state: &'s mut DiskState, node: &MemoryNode) -> &'s mut Image {
        state.medium.entry(self.number(node)).or_insert(Image {
            node: *node,
            bytes: Vec::new(),
            dirty: Vec::new(),
        })
    }

    fn number(&self, node: &MemoryNode) -> u64 {
        at_once(self.cache.attributes(&ROOT, node)).map_or(0, |it| it.fileid)
    }

    fn write_back(&self, image: &mut Image) {
        for range in std::mem::take(&mut image.dirty) {
            self.write_range(image, range);
        }
    }

    fn write_range(&self, image: &mut Image, range: Range<usize>) {
        let read = self
            .cache
            .read(&ROOT, &image.node, range.start as u64, range.len());
        if let Some(cached) = at_once(read).ok().filter(|it| !it.is_empty()) {
            resize(&mut image.bytes, |old| old.max(range.start + cached.len()));
            image.bytes[range.start..][..cached.len()].copy_from_slice(&cached);
        }
    }

    /// Makes the cache show what the medium has.
    fn evict(&self, image: &Image) {
        let read = self
            .cache
            .read(&ROOT, &image.node, 0, image.bytes.len() + 1);
        if at_once(read).is_ok_and(|cached| cached != image.bytes) {
            let empty = SetAttributes {
                size: Some(0),
                ..SetAttributes::default()
            };
            at_once(self.cache.set_attributes(&ROOT, &image.node, &empty)).unwrap();
            let data = image.bytes.clone().into();
            at_once(
                self.cache
                    .write(&ROOT, &image.node, 0, data, Stability::File),
            )
            .unwrap();
        }
    }

    /// Flushes a range, or all of a file. As on Linux, a failure leaves its pages clean though
    /// unwritten, so the next flush succeeds without them.
    fn flush(&self, file: &MemoryNode, range: Option<Range<usize>>) -> Result<()> {
        let state = &mut *self.state();
        if let Err(error) = state.fail(state.faults.failed_flush, "failed flushes", Error::Io) {
            state.epoch += 1;
            state.losses += 1;
            let evicts = state.rng.bool();
            let image = self.image(state, file);
            image.dirty.clear();
            if evicts {
                self.evict(image);
            }
            return Err(error);
        }
        match range {
            Some(range) => self.write_range(self.image(state, file), range),
            None if state.skips_flushes => {}
            None => self.write_back(self.image(state, file)),
        }
        Ok(())
    }

    /// Waits as a call would that the page cache could serve: for a hung disk, or on a cache miss.
    async fn begin(&self) {
        self.wait_out_stall(Stall::Hung).await;
        let is_cold = {
            let state = &mut *self.state();
            state.rng.f64() < state.faults.cold
        };
        if is_cold {
            self.seek().await;
        }
    }

    /// Runs `work`, which needs the medium. Other calls may overtake it before and after.
    async fn with_medium<T>(&self, work: impl FnOnce() -> T) -> T {
        self.seek().await;
        self.wait_out_stall(Stall::Frozen).await;
        let outcome = work();
        self.seek().await;
        outcome
    }

    async fn seek(&self) {
        let millis = {
            let state = &mut *self.state();
            if happens(&mut state.rng, state.faults.slow, "slow calls") {
                1 << state.rng.u32(..14)
            } else {
                state.rng.u64(..2)
            }
        };
        sleep(Duration::from_millis(millis)).await;
    }

    /// Waits while the disk is hung, or stalled in the `mildest` way that holds this call up.
    async fn wait_out_stall(&self, mildest: Stall) {
        let holds = |(stall, end)| [mildest, Stall::Hung].contains(&stall) && clock::now() < end;
        if self.state().stall.is_some_and(holds) {
            count("stalled calls");
        }
        while self.state().stall.is_some_and(holds) {
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// Makes a change. The workload never asks for the same `description` twice, so a repeat means
    /// that the server ran one call twice.
    fn change<T>(&self, description: String, make: impl FnOnce() -> Result<T>) -> Result<T> {
        {
            let state = &mut *self.state();
            if state.has_lost_power {
                return Err(Error::Io);
            }
            tracing::debug!("{description}");
            state.changes += 1;
            if let Some(before) = state.made.insert(description.clone(), clock::now()) {
                state.repeats.push((description, clock::now() - before));
            }
            state.fail(state.faults.io_error, "I/O errors", Error::Io)?;
        }
        let made = make();
        let mut state = self.state();
        if state.loses_power_in_next_change {
            state.has_lost_power = true;
            kernel::with(|kernel| kernel.network.unplug(Some(SERVER)));
        }
        made
    }

    /// `make` does nothing until it is polled.
    async fn change_name<T>(
        &self,
        (verb, dir, name): (&str, &MemoryNode, Name<'_>),
        make: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let description = format!("{verb} {name:?} in {}", self.number(dir));
        let make = || {
            let faults = self.state().faults;
            self.state()
                .fail(faults.no_space, "full disks", Error::NoSpace)?;
            let made = at_once(make)?;
            self.state()
                .fail(faults.failed_flush / 4.0, "failed flushes", Error::Io)?;
            Ok(made)
        };
        self.with_medium(|| self.change(description, make)).await
    }
}

impl DiskState {
    fn fail(&mut self, chance: f64, what: &'static str, error: Error) -> Result<()> {
        let fails = happens(&mut self.rng, chance, what);
        self.failures += u64::from(fails);
        if fails { Err(error) } else { Ok(()) }
    }
}

impl FileSystem for Disk {
    type Node = MemoryNode;

    fn root(&self) -> FileId {
        self.cache.root()
    }

    async fn resolve(&self, cx: &Context<'_>, id: &FileId) -> Result<(MemoryNode, Attributes)> {
        self.wait_out_stall(Stall::Hung).await;
        self.cache.resolve(cx, id).await
    }

    async fn attributes(&self, cx: &Context<'_>, node: &MemoryNode) -> Result<Attributes> {
        self.cache.attributes(cx, node).await
    }

    async fn lookup(&self, cx: &Context<'_>, dir: &MemoryNode, name: Name<'_>) -> Result<Entry> {
        self.begin().await;
        self.cache.lookup(cx, dir, name).await
    }

    async fn parent(&self, cx: &Context<'_>, dir: &MemoryNode) -> Result<Entry> {
        self.cache.parent(cx, dir).await
    }

    async fn read_dir(
        &self,
        cx: &Context<'_>,
        dir: &MemoryNode,
        after: Cookie,
        listing: &mut Listing,
    ) -> Result<()> {
        self.begin().await;
        self.cache.read_dir(cx, dir, after, listing).await
    }

    async fn read(
        &self,
        cx: &Context<'_>,
        file: &MemoryNode,
        offset: u64,
        len: usize,
    ) -> Result<Bytes> {
        self.begin().await;
        let chance = self.state().faults.io_error;
        self.state().fail(chance, "I/O errors", Error::Io)?;
        self.cache.read(cx, file, offset, len).await
    }

    async fn read_link(&self, cx: &Context<'_>, link: &MemoryNode) -> Result<Vec<u8>> {
        self.cache.read_link(cx, link).await
    }

    async fn set_attributes(
        &self,
        cx: &Context<'_>,
        node: &MemoryNode,
        set: &SetAttributes,
    ) -> Result<()> {
        let change = || {
            if self.state().has_lost_power {
                return Err(Error::Io);
            }
            at_once(self.cache.set_attributes(cx, node, set))?;
            if let Some(size) = set.size {
                resize(&mut self.image(&mut self.state(), node).bytes, |_| {
                    size as usize
                });
            }
            Ok(())
        };
        self.with_medium(change).await
    }

    async fn write(
        &self,
        cx: &Context<'_>,
        file: &MemoryNode,
        offset: u64,
        mut data: Bytes,
        stability: Stability,
    ) -> Result<usize> {
        let len = data.len();
        let start = &data[..data.len().min(8)];
        let number = self.number(file);
        let epoch = self.write_epoch();
        let description = format!(
            "write {len} bytes {start:02x?} at {offset} of {number}, {stability:?} in epoch {epoch}"
        );
        let write = || {
            let mut state = self.state();
            let chance = state.faults.no_space;
            if let Err(error) = state.fail(chance, "full disks", Error::NoSpace) {
                data.truncate(state.rng.choice([0, len / 2]).unwrap());
                if data.is_empty() {
                    return Err(error);
                }
            }
            let count = at_once(self.cache.write(cx, file, offset, data, stability))?;
            let range = offset as usize..offset as usize + count;
            self.image(&mut state, file).dirty.push(range.clone());
            drop(state);
            if stability != Stability::Unstable {
                self.flush(file, Some(range))?;
            }
            Ok(count)
        };
        if stability != Stability::Unstable {
            return self.with_medium(|| self.change(description, write)).await;
        }
        self.begin().await;
        self.wait_out_stall(Stall::Frozen).await;
        self.change(description, write)
    }

    async fn commit(&self, _: &Context<'_>, file: &MemoryNode) -> Result<()> {
        let flush = || {
            if self.state().has_lost_power {
                return Err(Error::Io);
            }
            tracing::debug!("commit {}", self.number(file));
            self.flush(file, None)
        };
        self.with_medium(flush).await
    }

    fn write_epoch(&self) -> u64 {
        self.state().epoch
    }

    async fn create(
        &self,
        cx: &Context<'_>,
        dir: &MemoryNode,
        name: Name<'_>,
        new: NewFile<'_>,
        set: &SetAttributes,
    ) -> Result<Entry> {
        let create = self.cache.create(cx, dir, name, new, set);
        self.change_name(("create", dir, name), create).await
    }

    async fn remove_file(&self, cx: &Context<'_>, dir: &MemoryNode, name: Name<'_>) -> Result<()> {
        let remove = self.cache.remove_file(cx, dir, name);
        self.change_name(("remove", dir, name), remove).await
    }

    async fn remove_dir(&self, cx: &Context<'_>, dir: &MemoryNode, name: Name<'_>) -> Result<()> {
        let remove = self.cache.remove_dir(cx, dir, name);
        self.change_name(("remove directory", dir, name), remove)
            .await
    }

    async fn rename(
        &self,
        cx: &Context<'_>,
        from_dir: &MemoryNode,
        from: Name<'_>,
        to_dir: &MemoryNode,
        to: Name<'_>,
    ) -> Result<()> {
        let rename = self.cache.rename(cx, from_dir, from, to_dir, to);
        self.change_name(("rename to", to_dir, to), rename).await
    }

    async fn open(
        &self,
        cx: &Context<'_>,
        file: &MemoryNode,
        access: Access,
    ) -> Result<Option<Box<dyn OpenFile<MemoryNode>>>> {
        self.cache.open(cx, file, access).await
    }

    async fn watch(&self, cx: &Context<'_>, file: &MemoryNode, on_break: OnBreak) -> Option<Watch> {
        self.cache.watch(cx, file, on_break).await
    }
}

/// Unlike `Vec::resize`, this is quick without optimisation.
fn resize(bytes: &mut Vec<u8>, len: impl FnOnce(usize) -> usize) {
    let len = len(bytes.len());
    bytes.truncate(len);
    bytes.extend_from_slice(&vec![0; len - bytes.len()]);
}

/// The outcome of a call on the cache, which never waits.
fn at_once<T>(call: impl Future<Output = T>) -> T {
    call.now_or_never().expect("memory does not wait")
}

const ROOT: Context = Context::new(Caller::ROOT);
