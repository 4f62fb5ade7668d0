//! A back end that fails, forgets what was not flushed, and notices a change that is made twice.
//!
//! A [`MemoryFs`] is what the server sees: the page cache. Beside it lies each file's image on the
//! platter. Names and attributes are durable at once, as the `FileSystem` trait demands.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use flitfs_server::fs::{
    Access, Attributes, Caller, Context, Cookie, Entry, Error, FileId, FileSystem, MemoryFs,
    MemoryNode, Name, NewFile, OnBreak, OpenFile, Result, SetAttributes, Stability, Visitor, Watch,
};

use crate::kernel::{self, SERVER, clock};
use crate::tally::happens;

pub(crate) struct Disk {
    cache: MemoryFs,
    state: Mutex<State>,
}

/// The chance of each fault, by call.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wear {
    pub(crate) io_error: f64,
    pub(crate) no_space: f64,
    pub(crate) failed_flush: f64,
    /// It has to go to a worker.
    pub(crate) cold: f64,
    /// It holds the event loop up.
    pub(crate) slow: f64,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) wear: Wear,
    pub(crate) skips_flushes: bool,
    /// Whether the power fails during the next change, and whether it has.
    pub(crate) is_doomed: bool,
    pub(crate) is_dead: bool,
    pub(crate) changes: u64,
    /// How many calls were made to fail.
    pub(crate) failures: u64,
    /// How often unflushed data may have been lost, as far as a client can tell.
    pub(crate) losses: u64,
    /// The changes that one server made twice, and how far apart.
    pub(crate) repeats: Vec<(String, Duration)>,
    made: BTreeMap<String, Duration>,
    epoch: u64,
    platter: BTreeMap<u64, Image>,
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
            state: Mutex::new(State {
                rng,
                ..State::default()
            }),
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Ends the server's use of it. Without power, any of the unflushed writes are lost.
    pub(crate) fn crash(&self, has_power: bool) {
        let state = &mut *self.state();
        (state.is_doomed, state.is_dead, state.epoch) = (false, false, 0);
        state.losses += 1;
        state.made.clear();
        for image in state.platter.values_mut().filter(|_| !has_power) {
            image.dirty.retain(|_| state.rng.u8(..4) == 0);
            self.write_back(image);
            self.evict(image);
        }
    }

    pub(crate) fn find(&self, path: &str) -> Option<(MemoryNode, Attributes)> {
        let mut found = self.cache.resolve(&ROOT, &self.root()).ok()?;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let entry = self.cache.lookup(&ROOT, &found.0, Name::new(name).ok()?);
            found = self.cache.resolve(&ROOT, &entry.ok()?.id).ok()?;
        }
        Some(found)
    }

    /// What a power cut would at least leave of a file.
    pub(crate) fn durable(&self, path: &str) -> Vec<u8> {
        let (node, _) = (self.find(path)).unwrap_or_else(|| panic!("{path} is missing"));
        self.image(&mut self.state(), &node).bytes.clone()
    }

    /// Makes a file with these contents, or a directory, that anyone may change.
    pub(crate) fn put(&self, path: &str, contents: Option<&[u8]>) {
        let (dir, name) = path.rsplit_once('/').unwrap();
        let (dir, name) = (self.find(dir).unwrap().0, Name::new(name).unwrap());
        let new = contents.map_or(NewFile::Directory, |_| NewFile::Regular);
        let set = SetAttributes {
            mode: Some(0o777),
            ..SetAttributes::default()
        };
        self.create(&ROOT, &dir, name, new, &set).unwrap();
        if let Some(data) = contents {
            let file = self.find(path).unwrap().0;
            self.write(&ROOT, &file, 0, data, Stability::File).unwrap();
        }
    }
}

impl Disk {
    fn image<'s>(&self, state: &'s mut State, node: &MemoryNode) -> &'s mut Image {
        state.platter.entry(self.number(node)).or_insert(Image {
            node: *node,
            bytes: Vec::new(),
            dirty: Vec::new(),
        })
    }

    fn number(&self, node: &MemoryNode) -> u64 {
        self.cache.attributes(&ROOT, node).map_or(0, |it| it.fileid)
    }

    fn write_back(&self, image: &mut Image) {
        for range in std::mem::take(&mut image.dirty) {
            self.write_range(image, range);
        }
    }

    fn write_range(&self, image: &mut Image, range: Range<usize>) {
        let mut cached = vec![0; range.len()];
        let read = (self.cache).read(&ROOT, &image.node, range.start as u64, &mut cached);
        if let Ok(len @ 1..) = read {
            resize(&mut image.bytes, |old| old.max(range.start + len));
            image.bytes[range.start..][..len].copy_from_slice(&cached[..len]);
        }
    }

    /// Makes the cache show what the platter has.
    fn evict(&self, image: &Image) {
        let mut cached = vec![0; image.bytes.len() + 1];
        let read = self.cache.read(&ROOT, &image.node, 0, &mut cached);
        if read.is_ok_and(|len| cached[..len] != image.bytes) {
            let empty = SetAttributes {
                size: Some(0),
                ..SetAttributes::default()
            };
            (self.cache.set_attributes(&ROOT, &image.node, &empty)).unwrap();
            let refill = (self.cache).write(&ROOT, &image.node, 0, &image.bytes, Stability::File);
            refill.unwrap();
        }
    }

    /// Flushes a range, or all of a file. As on Linux, a failure leaves its pages clean though
    /// unwritten, so the next flush succeeds without them.
    fn flush(&self, file: &MemoryNode, range: Option<Range<usize>>) -> Result<()> {
        let state = &mut *self.state();
        if let Err(error) = state.fail(state.wear.failed_flush, "failed flushes", Error::Io) {
            (state.epoch, state.losses) = (state.epoch + 1, state.losses + 1);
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

    /// What may befall a call that the event loop could serve.
    fn begin(&self, cx: &Context) -> Result<()> {
        let state = &mut *self.state();
        if state.rng.f64() < state.wear.cold {
            cx.ensure_may_block()?;
        }
        if happens(&mut state.rng, state.wear.slow, "slow calls") {
            clock::advance_to(clock::now() + Duration::from_millis(state.rng.u64(1..50)));
        }
        Ok(())
    }

    /// Makes a change, which the workload never asks for twice under one `description`.
    fn change<T>(&self, description: String, make: impl FnOnce() -> Result<T>) -> Result<T> {
        {
            let state = &mut *self.state();
            if state.is_dead {
                return Err(Error::Io);
            }
            tracing::debug!("{description}");
            state.changes += 1;
            if let Some(before) = state.made.insert(description.clone(), clock::now()) {
                state.repeats.push((description, clock::now() - before));
            }
            state.fail(state.wear.io_error, "I/O errors", Error::Io)?;
        }
        let made = make();
        let mut state = self.state();
        if state.is_doomed {
            state.is_dead = true;
            kernel::with(|kernel| kernel.link.unplug(Some(SERVER)));
        }
        made
    }

    fn change_name<T>(
        &self,
        cx: &Context,
        (verb, dir, name): (&str, &MemoryNode, Name),
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        cx.ensure_may_block()?;
        let (name, dir) = (name.as_bytes().escape_ascii(), self.number(dir));
        self.change(format!("{verb} {name} in {dir}"), || {
            let wear = self.state().wear;
            (self.state()).fail(wear.no_space, "full disks", Error::NoSpace)?;
            let made = make()?;
            (self.state()).fail(wear.failed_flush / 4.0, "failed flushes", Error::Io)?;
            Ok(made)
        })
    }
}

impl State {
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

    fn resolve(&self, cx: &Context, id: &FileId) -> Result<(MemoryNode, Attributes)> {
        self.cache.resolve(cx, id)
    }

    fn attributes(&self, cx: &Context, node: &MemoryNode) -> Result<Attributes> {
        self.cache.attributes(cx, node)
    }

    fn lookup(&self, cx: &Context, dir: &MemoryNode, name: Name) -> Result<Entry> {
        self.begin(cx)?;
        self.cache.lookup(cx, dir, name)
    }

    fn parent(&self, cx: &Context, dir: &MemoryNode) -> Result<Entry> {
        self.cache.parent(cx, dir)
    }

    fn read_dir(
        &self,
        cx: &Context,
        dir: &MemoryNode,
        after: Cookie,
        visit: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        self.begin(cx)?;
        self.cache.read_dir(cx, dir, after, visit)
    }

    fn read(&self, cx: &Context, file: &MemoryNode, offset: u64, room: &mut [u8]) -> Result<usize> {
        self.begin(cx)?;
        let chance = self.state().wear.io_error;
        self.state().fail(chance, "I/O errors", Error::Io)?;
        self.cache.read(cx, file, offset, room)
    }

    fn read_link(&self, cx: &Context, link: &MemoryNode) -> Result<Vec<u8>> {
        self.cache.read_link(cx, link)
    }

    fn set_attributes(&self, cx: &Context, node: &MemoryNode, set: &SetAttributes) -> Result<()> {
        cx.ensure_may_block()?;
        if self.state().is_dead {
            return Err(Error::Io);
        }
        self.cache.set_attributes(cx, node, set)?;
        if let Some(size) = set.size {
            resize(&mut self.image(&mut self.state(), node).bytes, |_| {
                size as usize
            });
        }
        Ok(())
    }

    fn write(
        &self,
        cx: &Context,
        file: &MemoryNode,
        offset: u64,
        mut data: &[u8],
        stability: Stability,
    ) -> Result<usize> {
        match stability {
            Stability::Unstable => self.begin(cx)?,
            _ => cx.ensure_may_block()?,
        }
        let (len, start) = (data.len(), &data[..data.len().min(8)]);
        let (number, epoch) = (self.number(file), self.write_epoch());
        let description = format!(
            "write {len} bytes {start:02x?} at {offset} of {number}, {stability:?} in epoch {epoch}"
        );
        self.change(description, || {
            let mut state = self.state();
            let chance = state.wear.no_space;
            if let Err(error) = state.fail(chance, "full disks", Error::NoSpace) {
                data = &data[..state.rng.choice([0, len / 2]).unwrap()];
                if data.is_empty() {
                    return Err(error);
                }
            }
            let count = self.cache.write(cx, file, offset, data, stability)?;
            let range = offset as usize..offset as usize + count;
            self.image(&mut state, file).dirty.push(range.clone());
            drop(state);
            if stability != Stability::Unstable {
                self.flush(file, Some(range))?;
            }
            Ok(count)
        })
    }

    fn commit(&self, cx: &Context, file: &MemoryNode) -> Result<()> {
        cx.ensure_may_block()?;
        if self.state().is_dead {
            return Err(Error::Io);
        }
        tracing::debug!("commit {}", self.number(file));
        self.flush(file, None)
    }

    fn write_epoch(&self) -> u64 {
        self.state().epoch
    }

    fn create(
        &self,
        cx: &Context,
        dir: &MemoryNode,
        name: Name,
        new: NewFile,
        set: &SetAttributes,
    ) -> Result<Entry> {
        let create = || self.cache.create(cx, dir, name, new, set);
        self.change_name(cx, ("create", dir, name), create)
    }

    fn remove_file(&self, cx: &Context, dir: &MemoryNode, name: Name) -> Result<()> {
        let remove = || self.cache.remove_file(cx, dir, name);
        self.change_name(cx, ("remove", dir, name), remove)
    }

    fn remove_dir(&self, cx: &Context, dir: &MemoryNode, name: Name) -> Result<()> {
        let remove = || self.cache.remove_dir(cx, dir, name);
        self.change_name(cx, ("remove directory", dir, name), remove)
    }

    fn rename(
        &self,
        cx: &Context,
        from_dir: &MemoryNode,
        from: Name,
        to_dir: &MemoryNode,
        to: Name,
    ) -> Result<()> {
        let rename = || self.cache.rename(cx, from_dir, from, to_dir, to);
        self.change_name(cx, ("rename to", to_dir, to), rename)
    }

    fn open(
        &self,
        cx: &Context,
        file: &MemoryNode,
        access: Access,
    ) -> Result<Option<Box<dyn OpenFile<MemoryNode>>>> {
        self.cache.open(cx, file, access)
    }

    fn watch(&self, cx: &Context, file: &MemoryNode, on_break: OnBreak) -> Option<Watch> {
        self.cache.watch(cx, file, on_break)
    }
}

/// Unlike `Vec::resize`, this is quick without optimisation.
fn resize(bytes: &mut Vec<u8>, len: impl FnOnce(usize) -> usize) {
    let len = len(bytes.len());
    bytes.truncate(len);
    bytes.extend_from_slice(&vec![0; len - bytes.len()]);
}

static ROOT: std::sync::LazyLock<Context> = std::sync::LazyLock::new(|| {
    Context::new(
        Caller {
            uid: 0,
            gid: 0,
            groups: &[],
        },
        true,
    )
});
