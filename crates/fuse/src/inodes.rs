//! The files that the kernel knows, by their node IDs.
//!
//! The kernel decides how many there are. It keeps an inode until it is short of memory, and then
//! sends FORGET. That may be after millions of files, so a record here is small.
//!
//! A node ID is normally the file's inode number, since a reply to LOOKUP has one field for both.
//! But a server may give the number of a removed file to a new one while the kernel still knows the
//! old. The new file is then *displaced* to a spare ID, and only GETATTR tells its number.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::time::{Duration, SystemTime};

use flitfs_client::mount::{Handle, Node};
use flitfs_client::{FileType, Metadata};
use fuser::INodeNo;
use rustix::io::Errno;

use crate::Result;
use crate::moment::Moment;

pub(crate) struct Inodes {
    by_id: HashMap<INodeNo, Box<Inode>>,
    displaced: HashMap<Handle, INodeNo>,
    /// The inode number that goes with each spare ID.
    numbers: HashMap<INodeNo, INodeNo>,
    last_spare_id: u64,
    root_device: u64,
}

pub(crate) struct Inode {
    handle: Box<[u8]>,
    /// How often the kernel has been given the ID, less what it has forgotten.
    lookups: u64,
    /// When this mount last changed the file. Attributes that were asked for earlier are out of date.
    pub(crate) changed_at: Moment,
    pub(crate) last_seen: LastSeen,
    pub(crate) pages: Pages,
    /// Where a directory was last found. Other files have none, and neither has the root.
    pub(crate) location: Option<Box<Location>>,
}

/// A few of the attributes that the server last sent.
#[derive(Clone, Copy)]
pub(crate) struct LastSeen {
    pub(crate) change: u64,
    /// The size, or `u32::MAX` if it is more.
    pub(crate) size: u32,
    pub(crate) mode: u16,
    file_type: FileType,
}

/// What the kernel's page cache has of a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pages {
    /// Nothing, as the file has never been open.
    Empty,
    /// At most the data that goes with the change attribute that was last seen.
    Current,
    /// Perhaps older data, or older attributes.
    Outdated,
}

#[derive(Clone)]
pub(crate) struct Location {
    pub(crate) parent: INodeNo,
    pub(crate) name: Box<OsStr>,
}

impl Inodes {
    pub(crate) fn new(root: &Node) -> Self {
        Self {
            by_id: [(INodeNo::ROOT, Inode::new(root))].into(),
            // The root has a fixed ID, whatever its number.
            displaced: [(root.handle, INodeNo::ROOT)].into(),
            numbers: [(INodeNo::ROOT, INodeNo(root.metadata.inode.max(1)))].into(),
            last_spare_id: u64::MAX,
            root_device: root.metadata.device,
        }
    }

    pub(crate) fn get(&mut self, id: INodeNo) -> Result<&mut Inode> {
        Ok(self.by_id.get_mut(&id).ok_or(Errno::STALE)?)
    }

    /// The `st_ino` of a file. It is the server's, unless the file is on another of the server's
    /// file systems than the root is. A mount has one `st_dev`, so that is then mixed in.
    pub(crate) fn number(&self, metadata: &Metadata) -> u64 {
        let device = metadata.device ^ self.root_device;
        // Programs skip a directory entry whose number is 0.
        (metadata.inode ^ device.wrapping_mul(FIBONACCI_HASH)).max(1)
    }

    /// The `st_ino` of a file that the kernel knows.
    pub(crate) fn number_of(&self, id: INodeNo) -> INodeNo {
        self.numbers.get(&id).copied().unwrap_or(id)
    }

    /// The ID under which the kernel knows a file, if it does.
    pub(crate) fn find(&self, node: &Node) -> Option<INodeNo> {
        let id = INodeNo(self.number(&node.metadata));
        match self.by_id.get(&id) {
            Some(inode) if *inode.handle == *node.handle.as_bytes() => Some(id),
            _ => self.displaced.get(&node.handle).copied(),
        }
    }

    /// Counts one lookup of `node`, whose ID the kernel is about to be given.
    pub(crate) fn look_up(&mut self, node: &Node) -> Result<INodeNo> {
        let Some(id) = self.find(node) else {
            let id = self.free_id(node);
            self.by_id.insert(id, Inode::new(node));
            return Ok(id);
        };
        if id == INodeNo::ROOT {
            return Err(Errno::LOOP.into());
        }
        let inode = self.get(id)?;
        inode.check_type(&node.metadata)?;
        inode.lookups += 1;
        Ok(id)
    }

    /// Like [`Self::look_up`], but makes an inode that no other lookup will find.
    pub(crate) fn look_up_apart(&mut self, node: &Node) -> INodeNo {
        let id = self.spare_id(INodeNo(self.number(&node.metadata)));
        self.by_id.insert(id, Inode::new(node));
        id
    }

    pub(crate) fn forget(&mut self, id: INodeNo, lookups: u64) {
        let Some(inode) = self.by_id.get_mut(&id) else {
            return;
        };
        inode.lookups = inode.lookups.saturating_sub(lookups);
        if inode.lookups == 0 && id != INodeNo::ROOT {
            let handle = inode.handle();
            if self.displaced.get(&handle) == Some(&id) {
                self.displaced.remove(&handle);
            }
            self.numbers.remove(&id);
            self.by_id.remove(&id);
        }
    }

    /// Records that this mount has changed a file.
    pub(crate) fn note_change(&mut self, id: INodeNo) {
        if let Ok(inode) = self.get(id) {
            inode.changed_at = Moment::now();
        }
    }

    /// Whether this mount has changed a file since `moment`, or can no longer tell.
    pub(crate) fn has_changed_since(&self, id: INodeNo, moment: Moment) -> bool {
        let inode = self.by_id.get(&id);
        inode.is_none_or(|inode| inode.changed_at > moment)
    }

    /// Records the name of a directory.
    pub(crate) fn locate(&mut self, id: INodeNo, parent: INodeNo, name: &OsStr) {
        if let Ok(inode) = self.get(id)
            && inode.last_seen.file_type == FileType::Directory
        {
            let name = name.into();
            inode.location = Some(Box::new(Location { parent, name }));
        }
    }

    fn free_id(&mut self, node: &Node) -> INodeNo {
        let number = INodeNo(self.number(&node.metadata));
        if !self.by_id.contains_key(&number) {
            return number;
        }
        let id = self.spare_id(number);
        self.displaced.insert(node.handle, id);
        id
    }

    fn spare_id(&mut self, number: INodeNo) -> INodeNo {
        loop {
            self.last_spare_id -= 1;
            let id = INodeNo(self.last_spare_id);
            if !self.by_id.contains_key(&id) {
                self.numbers.insert(id, number);
                return id;
            }
        }
    }
}

impl Inode {
    fn new(node: &Node) -> Box<Self> {
        Box::new(Self {
            handle: node.handle.as_bytes().into(),
            lookups: 1,
            changed_at: Moment::default(),
            last_seen: LastSeen::of(&node.metadata),
            pages: Pages::Empty,
            location: None,
        })
    }

    pub(crate) fn handle(&self) -> Handle {
        Handle::new(&self.handle).expect("the bytes are those of a handle")
    }

    /// Records attributes that the server has sent.
    pub(crate) fn update(&mut self, metadata: &Metadata) -> Result<()> {
        self.check_type(metadata)?;
        // This holds for a file without pages too. The kernel may never get these attributes, and
        // the next open must then make it drop the size that it has.
        if metadata.change != self.last_seen.change {
            self.pages = Pages::Outdated;
        }
        self.last_seen = LastSeen::of(metadata);
        Ok(())
    }

    /// A file never changes its type, so the handle must now be another file's.
    fn check_type(&self, metadata: &Metadata) -> Result<()> {
        if metadata.file_type != self.last_seen.file_type {
            return Err(Errno::STALE.into());
        }
        Ok(())
    }
}

impl LastSeen {
    fn of(metadata: &Metadata) -> Self {
        Self {
            change: metadata.change,
            size: u32::try_from(metadata.size).unwrap_or(u32::MAX),
            mode: metadata.mode as u16,
            file_type: metadata.file_type,
        }
    }

    pub(crate) fn is_regular(&self) -> bool {
        self.file_type == FileType::Regular
    }

    pub(crate) fn is_readable_by_all(&self) -> bool {
        self.mode & 0o444 == 0o444
    }
}

/// Whether the file has only just changed. Many servers make the change attribute from the ctime,
/// and a second change within one tick of their clock then leaves it as it is.
pub(crate) fn may_change_unnoticed(metadata: &Metadata) -> bool {
    let age = SystemTime::now().duration_since(metadata.changed);
    age.unwrap_or_else(|ahead| ahead.duration()) < CLOCK_TICK_MAX
}

/// Two ticks of the slowest clock that Linux can have.
const CLOCK_TICK_MAX: Duration = Duration::from_millis(20);
/// 2^64 divided by the golden ratio. Multiplying by it spreads small numbers over all 64 bits.
const FIBONACCI_HASH: u64 = 0x9e37_79b9_7f4a_7c15;

const _: () = assert!(size_of::<Inode>() <= 64);

#[cfg(test)]
mod tests {
    use super::*;

    fn node(handle: &[u8], device: u64, inode: u64) -> Node {
        let mut metadata = Metadata::try_from(&std::fs::metadata(".").unwrap()).unwrap();
        metadata.device = device;
        metadata.inode = inode;
        Node::new(Handle::new(handle).unwrap(), metadata)
    }

    fn inodes() -> Inodes {
        Inodes::new(&node(b"root", 7, 2))
    }

    #[test]
    fn a_file_with_a_reused_number_keeps_its_own_id_after_the_old_file_is_forgotten() {
        let mut inodes = inodes();
        let old = inodes.look_up(&node(b"old", 7, 12)).unwrap();
        let new = inodes.look_up(&node(b"new", 7, 12)).unwrap();
        assert_eq!(old, INodeNo(12));
        assert_ne!(new, old);
        inodes.forget(old, 1);
        assert_eq!(inodes.look_up(&node(b"new", 7, 12)).unwrap(), new);
        inodes.forget(new, 2);
        assert_eq!((inodes.by_id.len(), inodes.displaced.len()), (1, 1));
    }

    #[test]
    fn no_file_gets_an_id_that_the_kernel_reserves() {
        let mut inodes = inodes();
        assert!(inodes.look_up(&node(b"zero", 7, 0)).unwrap().0 > 1);
        assert!(inodes.look_up(&node(b"one", 7, 1)).unwrap().0 > 1);
        let root_again = inodes.look_up(&node(b"root", 7, 2)).unwrap_err();
        assert_eq!(root_again.errno(), Errno::LOOP.raw_os_error());
    }

    #[test]
    fn equal_numbers_on_two_file_systems_differ_in_the_mount() {
        let number = |device| inodes().number(&node(b"f", device, 12).metadata);
        assert_eq!(number(7), 12);
        assert_ne!(number(8), 12);
        assert_ne!(number(8), number(9));
    }

    #[test]
    fn a_handle_whose_type_changes_is_stale() {
        let mut inodes = inodes();
        let mut file = node(b"f", 7, 12);
        inodes.look_up(&file).unwrap();
        file.metadata.file_type = FileType::Symlink;
        let error = inodes.look_up(&file).unwrap_err();
        assert_eq!(error.errno(), Errno::STALE.raw_os_error());
    }
}
