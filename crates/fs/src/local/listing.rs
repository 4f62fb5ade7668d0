//! Listing directories, with cookies that outlive changes to them.
//!
//! On ext4, XFS and btrfs the cookies are the kernel's own offsets. Elsewhere an offset may be a
//! mere count of entries (overlayfs, older tmpfs), so the cookie is a keyed hash of the name, and
//! entries come in the order of their cookies. That takes a sorted snapshot of the whole directory,
//! which is kept between calls so that listing stays linear.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::RawDirEntry;
use rustix::io::Errno;

use super::export::LocalExport;
use super::inode::Inode;
use super::job::JobContext;
use super::node::LocalNode;
use super::search::Scope;
use super::volume::FsType;
use super::{acl, fd};
use crate::digest::{digest, digest64};
use crate::{Cookie, DirEntry, Error, FileId, Listing, Name, Result, Timestamp};

pub(super) struct Listings {
    /// The key of the hash, which keeps clients from making two names with the same cookie.
    secret: [u8; 16],
    /// The least recently used first.
    snapshots: Mutex<VecDeque<(Arc<Snapshot>, Instant)>>,
}

struct Snapshot {
    dir: FileId,
    /// When the reading of the directory began.
    taken: Instant,
    /// The directory's ctime, if any later change is sure to alter it.
    ctime: Option<Timestamp>,
    /// Until then, the snapshot is used even if the directory changes. Taking it again for every
    /// call would make emptying a directory quadratic.
    trusted_until: Instant,
    entries: Vec<SnapshotEntry>,
    names: Vec<u8>,
}

struct SnapshotEntry {
    cookie: u64,
    fileid: u64,
    name: Range<usize>,
}

/// Takes an entry, and returns whether to continue.
type Visitor<'a> = dyn FnMut(DirEntry) -> ControlFlow<()> + 'a;

impl JobContext<'_> {
    /// Fills `listing`. An entry that cannot be looked up here, such as a mount point, gets no
    /// attributes.
    pub(super) fn list(
        &self,
        dir: &LocalNode,
        after: Cookie,
        mut listing: Listing,
    ) -> Result<Listing> {
        self.ensure_directory(dir, acl::READ)?;
        self.ensure_kernel_allows_read(dir)?;
        let mut visit = |mut entry: DirEntry| {
            if listing.wants_attributes() {
                match self.find_child(dir, entry.name) {
                    Ok((inode, stat)) => {
                        let ctime = fd::timestamp(stat.stx_ctime);
                        entry.has_no_acl = listing.wants_acls() && acl::has_none(&inode, ctime);
                        entry.file = Some(inode.entry(&stat));
                    }
                    Err(error) => entry.is_mount_point = error == Error::CrossDevice,
                }
            }
            listing.push(entry)
        };
        _ = self
            .listings
            .list(&self.export, &dir.inode, after, &mut visit)?;
        Ok(listing)
    }
}

impl Listings {
    pub(super) fn new(key: &[u8; 16]) -> Self {
        Self {
            secret: digest(&[key, b"cookies"]).to_be_bytes(),
            snapshots: Mutex::default(),
        }
    }

    fn list(
        &self,
        export: &LocalExport,
        dir: &Inode,
        after: Cookie,
        visit: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        if dir.volume.kind.has_stable_offsets() {
            return list_by_offset(export, dir, after, visit);
        }
        let ctime = fd::timestamp(fd::stat(dir)?.stx_ctime);
        let is_usable = |snapshot: &Arc<Snapshot>| {
            snapshot.ctime == Some(ctime) || snapshot.trusted_until > Instant::now()
        };
        let kept = self.kept(&dir.id).filter(is_usable);
        let snapshot = match kept.filter(|_| after != Cookie::START) {
            Some(snapshot) => snapshot,
            None => Arc::new(self.take_snapshot(export, dir, ctime)?),
        };
        let flow = snapshot.list(export, dir, after, visit)?;
        if flow.is_break() {
            self.keep(snapshot);
        }
        Ok(flow)
    }

    /// Drops the snapshots of listings that have ended.
    pub(super) fn sweep(&self) {
        self.snapshots
            .lock()
            .retain(|(_, used)| used.elapsed() < SNAPSHOT_IDLE_TIME_MAX);
    }

    fn take_snapshot(
        &self,
        export: &LocalExport,
        dir: &Inode,
        ctime: Timestamp,
    ) -> Result<Snapshot> {
        let start = Instant::now();
        let ctime = ctime.is_before_current_tick().then_some(ctime);
        let mut entries = Vec::new();
        let mut names = Vec::new();
        _ = fd::scan(dir, 0, |name, entry| {
            if !is_hidden(export, dir, name, entry) {
                let name = name.as_bytes();
                entries.push(SnapshotEntry {
                    // Linux uses a cookie as a file offset, which must not be negative.
                    cookie: (digest64(&[&self.secret, name]) >> 1).max(Cookie::MIN.0),
                    fileid: entry.ino(),
                    name: names.len()..names.len() + name.len(),
                });
                names.extend_from_slice(name);
            }
            ControlFlow::<()>::Continue(())
        })?;
        entries.sort_unstable_by_key(|entry| entry.cookie);
        entries.dedup_by_key(|entry| &names[entry.name.clone()]);
        Ok(Snapshot {
            dir: dir.id,
            taken: start,
            ctime,
            trusted_until: Instant::now() + start.elapsed() * TRUST_FACTOR,
            entries,
            names,
        })
    }

    fn kept(&self, dir: &FileId) -> Option<Arc<Snapshot>> {
        let snapshots = self.snapshots.lock();
        let (snapshot, _) = snapshots.iter().find(|(kept, _)| kept.dir == *dir)?;
        Some(snapshot.clone())
    }

    fn keep(&self, snapshot: Arc<Snapshot>) {
        let mut snapshots = self.snapshots.lock();
        // A listing that began with a later snapshot must not go on with this one.
        let is_later = |kept: &Snapshot| kept.dir == snapshot.dir && kept.taken > snapshot.taken;
        if snapshots.iter().any(|(kept, _)| is_later(kept)) {
            return;
        }
        snapshots.retain(|(kept, _)| kept.dir != snapshot.dir);
        let mut bytes: usize = snapshots.iter().map(|(kept, _)| kept.bytes()).sum();
        while (snapshots.len() >= SNAPSHOTS_MAX || bytes + snapshot.bytes() > SNAPSHOT_BYTES_MAX)
            && let Some((oldest, _)) = snapshots.pop_front()
        {
            bytes -= oldest.bytes();
        }
        snapshots.push_back((snapshot, Instant::now()));
    }
}

impl Snapshot {
    fn list(
        &self,
        export: &LocalExport,
        dir: &Inode,
        after: Cookie,
        visit: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        let first = self.entries.partition_point(|it| it.cookie <= after.0);
        for entry in &self.entries[first..] {
            let name = Name::new(&self.names[entry.name.clone()]).expect("it was listed");
            let mut fileid = entry.fileid;
            // An overlay's fileids are not its inode numbers.
            if dir.volume.kind == FsType::Overlay {
                match export.open_child(dir, name, Scope::SameMount) {
                    Ok((child, _)) => fileid = child.fileid,
                    Err(Error::NotFound) => continue,
                    Err(Error::TryLater) => return Err(Error::TryLater),
                    Err(_) => {}
                }
            }
            if visit(DirEntry::new(name, fileid, Cookie(entry.cookie))).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn bytes(&self) -> usize {
        self.entries.capacity() * size_of::<SnapshotEntry>() + self.names.capacity()
    }
}

fn list_by_offset(
    export: &LocalExport,
    dir: &Inode,
    after: Cookie,
    visit: &mut Visitor,
) -> Result<ControlFlow<()>> {
    let listed = fd::scan(dir, after.0, |name, entry| {
        if is_hidden(export, dir, name, entry) {
            return ControlFlow::Continue(());
        }
        visit(DirEntry::new(
            name,
            entry.ino(),
            Cookie(entry.next_entry_cookie()),
        ))
    });
    listed.map_err(|errno| match errno {
        Errno::INVAL => Error::BadCookie,
        Errno::NOENT => Error::Stale,
        _ => errno.into(),
    })
}

fn is_hidden(export: &LocalExport, dir: &Inode, name: Name, entry: &RawDirEntry) -> bool {
    use rustix::fs::FileType::{Directory, Unknown};
    let may_be_directory = matches!(entry.file_type(), Directory | Unknown);
    export.boundary.hides_entry(dir, name, may_be_directory)
}

/// How long a snapshot is used in spite of changes, in multiples of the time it took to make.
const TRUST_FACTOR: u32 = 10;

/// The latest snapshot is kept whatever its size.
const SNAPSHOT_BYTES_MAX: usize = 64 << 20;
const SNAPSHOTS_MAX: usize = 256;
const SNAPSHOT_IDLE_TIME_MAX: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{LocalFs, StateDir};

    #[test]
    fn a_slow_listing_hides_nothing_from_a_later_one() {
        let [dir, state] = [(); 2].map(|()| tempfile::tempdir_in("/dev/shm").unwrap());
        let put = |name: &str| std::fs::write(dir.path().join(name), "").unwrap();
        (0..1000).for_each(|n| put(&n.to_string()));
        let state = StateDir::open(dir.path(), Some(state.path()), false).unwrap();
        let fs = LocalFs::open(dir.path(), state).unwrap();
        let listings = &fs.core.listings;
        let export = &fs.core.export;
        let list = |after, visit: &mut Visitor| {
            _ = listings.list(export, &export.root, after, visit).unwrap();
        };

        let mut first = Cookie::START;
        let mut rest = 0;
        list(Cookie::START, &mut |_| {
            put("new");
            list(Cookie::START, &mut |entry| {
                first = entry.cookie;
                ControlFlow::Break(())
            });
            ControlFlow::Break(())
        });
        list(first, &mut |_| {
            rest += 1;
            ControlFlow::Continue(())
        });
        assert_eq!(rest, 1000);
    }
}
