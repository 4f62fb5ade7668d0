//! Noticing that a local process changes a file, or is about to.
//!
//! A read lease makes whoever opens the file for writing, or truncates it, wait until the lease is
//! released. An inotify watch reports afterwards what a lease misses: unlink, rename, link and
//! chmod. The [lease on a locked file](super::lock_leases) is only about opens, and needs no
//! inotify watch.
//!
//! The kernel tells of a broken lease only by a signal, by default a SIGIO to the whole process,
//! which would kill it. So each lease aims its signal at one thread of ours, which blocks it and
//! reads it from a signalfd. No handler is installed and no other thread ever sees it. The signal
//! is one that Linux leaves unused, so that no signal meant for an embedding program is consumed.
//! The signal does not queue, and so cannot overflow into a SIGIO. But neither does it say which
//! lease broke, so the thread checks them all.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock, mpsc};

use flitfs_runtime::{Reservation, descriptors};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use rustix::thread::{Pid, gettid};

use super::fd;
use super::job::JobContext;
use super::node::LocalNode;
use super::sys::{self, LeaseKind};
use crate::{Attributes, OnBreak, Result, Watch};

/// The watches of one export. Their thread starts with the first.
#[derive(Default)]
pub(super) struct Watches {
    running: OnceLock<Option<(Arc<Watcher>, Pid)>>,
}

struct Watcher {
    inotify: OwnedFd,
    stop: OwnedFd,
    leases: Mutex<HashMap<WatchKey, Vec<Lease>>>,
    /// Counts `inotify`, `stop` and the thread's signalfd.
    _descriptors: Reservation,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum WatchKey {
    /// A watch descriptor, of which a file has one however often it is watched.
    Inotify(i32),
    LeaseOnly(RawFd),
}

struct Lease {
    file: Arc<File>,
    kind: LeaseKind,
    on_break: Option<OnBreak>,
}

/// Ends a watch when dropped. The drop waits for no disk, provided that it does not hold the last
/// reference to the file.
struct LeaseGuard {
    watcher: Arc<Watcher>,
    key: WatchKey,
    file: Arc<File>,
}

impl JobContext<'_> {
    pub(super) fn watch_file(&self, node: &LocalNode, on_break: OnBreak) -> Option<Watch> {
        let inode = &*node.inode;
        let descriptor = self.quota.reserve_for_watch()?;
        // Opening the file could break the lease on its locks.
        if self.leased.get(&inode.id).is_some() {
            return None;
        }
        // Linux grants no read lease while the file is open for writing, and reads would keep a
        // writable descriptor cached for ever, so close it. A descriptor with uncommitted writes
        // stays open until they are flushed.
        let cached = self.export.cache.get(inode.key);
        for inode in cached.iter().map(|slot| &*slot.inode).chain([inode]) {
            inode.close_if(|opened| opened.access != OFlags::RDONLY);
        }
        let file = Arc::new(fd::reopen(inode, OFlags::RDONLY).ok()?);
        let guard = self.watches.add(file.clone(), on_break)?;
        let watch = Watch::new((guard, inode.volume.disk.deferred((file, descriptor))));
        // The watch misses any change between resolving the file and now, so compare the
        // attributes.
        let now = inode.attributes(&fd::stat(inode).ok()?);
        let atime = node.attributes.atime;
        (now.links > 0 && Attributes { atime, ..now } == node.attributes).then_some(watch)
    }
}

impl Watches {
    fn watcher(&self) -> Option<&(Arc<Watcher>, Pid)> {
        let warn = |error: &_| tracing::warn!("cannot watch files for local changes: {error}");
        let start = || Watcher::start().inspect_err(warn).ok();
        self.running.get_or_init(start).as_ref()
    }

    /// Takes a lease with no inotify watch, after calling `close_others` if other descriptions are
    /// in the way.
    pub(super) fn add_lease(
        &self,
        file: Arc<File>,
        kind: LeaseKind,
        close_others: impl FnOnce(),
        on_break: OnBreak,
    ) -> Option<Watch> {
        let (watcher, thread) = self.watcher()?;
        let take = || {
            let leases = watcher.leases.lock();
            sys::take_lease(&file, kind, *thread, SIGNAL).map(|()| leases)
        };
        let mut leases = match take() {
            // Linux checks the right to a lease first, so this error also says that the server owns
            // the file or is privileged, and so can open again what it closes.
            Err(Errno::AGAIN) => {
                close_others();
                take().ok()?
            }
            taken => taken.ok()?,
        };
        let key = WatchKey::LeaseOnly(file.as_raw_fd());
        leases.entry(key).or_default().push(Lease {
            file: file.clone(),
            kind,
            on_break: Some(on_break),
        });
        Some(Watch::new(LeaseGuard {
            watcher: watcher.clone(),
            key,
            file,
        }))
    }

    fn add(&self, file: Arc<File>, on_break: OnBreak) -> Option<Watch> {
        let (watcher, thread) = self.watcher()?;
        // Held throughout, so that the thread cannot look for a lease before it is listed.
        let mut leases = watcher.leases.lock();
        sys::take_lease(&file, LeaseKind::Read, *thread, SIGNAL).ok()?;
        let descriptor = inotify::add_watch(&watcher.inotify, fd::proc_path(&file), EVENTS).ok()?;
        let key = WatchKey::Inotify(descriptor);
        leases.entry(key).or_default().push(Lease {
            file: file.clone(),
            kind: LeaseKind::Read,
            on_break: Some(on_break),
        });
        Some(Watch::new(LeaseGuard {
            watcher: watcher.clone(),
            key,
            file,
        }))
    }
}

impl Drop for Watches {
    /// Does not join the thread, because this drop may be running on it.
    fn drop(&mut self) {
        if let Some(Some((watcher, _))) = self.running.get() {
            _ = rustix::io::write(&watcher.stop, &1u64.to_ne_bytes());
        }
    }
}

impl Watcher {
    /// Returns once the thread has blocked the signal.
    fn start() -> io::Result<(Arc<Self>, Pid)> {
        let watcher = Arc::new(Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            stop: eventfd(0, EventfdFlags::CLOEXEC)?,
            leases: Mutex::default(),
            _descriptors: descriptors().charge(3),
        });
        let (ready, readiness) = mpsc::channel();
        let shared = watcher.clone();
        let thread = std::thread::Builder::new().name("flitfs-watch".to_owned());
        thread.spawn(move || match sys::divert_signal(SIGNAL) {
            Ok(signals) => {
                _ = ready.send(Ok(gettid()));
                shared.run(&signals);
            }
            Err(errno) => _ = ready.send(Err(errno)),
        })?;
        Ok((watcher, readiness.recv().map_err(io::Error::other)??))
    }

    fn run(&self, signals: &OwnedFd) {
        loop {
            let sources = [&self.stop, signals, &self.inotify];
            let mut sources = sources.map(|source| PollFd::new(source, PollFlags::IN));
            _ = poll(&mut sources, None);
            let [stop, signal, events] = sources.map(|source| !source.revents().is_empty());
            let mut broken = Vec::new();
            if stop {
                return;
            }
            if signal {
                _ = rustix::io::read(signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
                self.break_where(&mut broken, |_, it| !sys::has_lease(&it.file, it.kind));
            }
            if events {
                _ = self.read_events(&mut broken);
            }
            // No lock is held here, so the callbacks may drop their watches.
            broken.into_iter().for_each(|on_break| on_break());
        }
    }

    /// Reads what one buffer holds, so that a stream of events cannot keep a lease's breaker
    /// waiting.
    fn read_events(&self, broken: &mut Vec<OnBreak>) -> Result<(), Errno> {
        let mut buffer = [MaybeUninit::uninit(); EVENT_BUFFER_BYTES];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            let event = events.next()?;
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.break_where(broken, |key, _| matches!(key, WatchKey::Inotify(_)));
            } else if let Some(leases) = self.leases.lock().get_mut(&WatchKey::Inotify(event.wd()))
            {
                broken.extend(leases.iter_mut().filter_map(|lease| lease.on_break.take()));
            }
            if events.is_buffer_empty() {
                return Ok(());
            }
        }
    }

    fn break_where(&self, broken: &mut Vec<OnBreak>, is_broken: impl Fn(WatchKey, &Lease) -> bool) {
        for (&key, leases) in &mut *self.leases.lock() {
            for lease in leases {
                if lease.on_break.is_some() && is_broken(key, lease) {
                    broken.extend(lease.on_break.take());
                }
            }
        }
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        let mut leases = self.watcher.leases.lock();
        let of_file = leases.entry(self.key).or_default();
        let is_ours = |lease: &mut Lease| Arc::ptr_eq(&lease.file, &self.file);
        let _dropped_unlocked: Vec<_> = of_file.extract_if(.., is_ours).collect();
        if of_file.is_empty() {
            leases.remove(&self.key);
            if let WatchKey::Inotify(descriptor) = self.key {
                _ = inotify::remove_watch(&self.watcher.inotify, descriptor);
            }
        }
        drop(leases);
        // Closing is not enough while a child between `fork` and `exec` shares the descriptor.
        sys::end_lease(&self.file);
    }
}

const SIGNAL: i32 = libc::SIGSTKFLT;
/// `IN_ATTRIB` also reports a change in the number of links.
const EVENTS: WatchFlags = WatchFlags::ATTRIB
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::MOVE_SELF);
const EVENT_BUFFER_BYTES: usize = 4096;
