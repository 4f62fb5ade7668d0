//! One page of a directory's entries.

use std::ops::{ControlFlow, Range};

use crate::{Entry, Name};

/// The entries for one reply, which a [`FileSystem`](crate::FileSystem) adds until it is full.
///
/// It owns all that it holds, so a job on another thread can fill a clone of it.
#[derive(Clone, Debug)]
pub struct Listing {
    bytes_left: usize,
    entry_bytes: usize,
    wants_attributes: bool,
    wants_acls: bool,
    is_full: bool,
    entries: Vec<StoredEntry>,
    names: Vec<u8>,
}

#[derive(Clone, Debug)]
struct StoredEntry {
    name: Range<usize>,
    fileid: u64,
    cookie: Cookie,
    file: Option<Entry>,
    is_mount_point: bool,
    has_no_acl: bool,
}

impl Listing {
    /// A listing of about `bytes`, of which each entry takes `entry_bytes` and the length of its
    /// name. It has room for at least one.
    pub fn new(bytes: usize, entry_bytes: usize, wants_attributes: bool) -> Self {
        Self {
            bytes_left: bytes,
            entry_bytes,
            wants_attributes,
            wants_acls: false,
            is_full: false,
            entries: Vec::new(),
            names: Vec::new(),
        }
    }

    /// Whether the server will look up each entry that comes without its [file](DirEntry::file).
    pub fn wants_attributes(&self) -> bool {
        self.wants_attributes
    }

    /// Says that the server will need the ACLs of the entries.
    pub fn ask_for_acls(&mut self) {
        self.wants_acls = true;
    }

    /// Whether the server will read the ACLs of each entry that is not known to
    /// [have none](DirEntry::has_no_acl).
    pub fn wants_acls(&self) -> bool {
        self.wants_acls
    }

    /// Adds `entry`, unless the listing is full.
    pub fn push(&mut self, entry: DirEntry) -> ControlFlow<()> {
        let name = entry.name.as_bytes();
        let bytes = self.entry_bytes + name.len().next_multiple_of(4);
        self.is_full |= bytes > self.bytes_left && !self.entries.is_empty();
        if self.is_full {
            return ControlFlow::Break(());
        }
        self.bytes_left = self.bytes_left.saturating_sub(bytes);
        self.entries.push(StoredEntry {
            name: self.names.len()..self.names.len() + name.len(),
            fileid: entry.fileid,
            cookie: entry.cookie,
            file: entry.file,
            is_mount_point: entry.is_mount_point,
            has_no_acl: entry.has_no_acl,
        });
        self.names.extend_from_slice(name);
        ControlFlow::Continue(())
    }

    /// Whether an entry has been refused. If not, the listing reaches the end of the directory.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// The entries, in the order in which they were added.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = DirEntry<'_>> + Send {
        self.entries.iter().map(|listed| DirEntry {
            name: Name::new(&self.names[listed.name.clone()]).expect("it was added as a name"),
            fileid: listed.fileid,
            cookie: listed.cookie,
            file: listed.file,
            is_mount_point: listed.is_mount_point,
            has_no_acl: listed.has_no_acl,
        })
    }
}

/// Takes entries only until the listing is full.
impl<'a> Extend<DirEntry<'a>> for Listing {
    fn extend<I: IntoIterator<Item = DirEntry<'a>>>(&mut self, entries: I) {
        _ = entries.into_iter().try_for_each(|entry| self.push(entry));
    }
}

/// One entry of a listing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DirEntry<'a> {
    /// Its name.
    pub name: Name<'a>,
    /// Its [`fileid`](crate::Attributes::fileid); for a mount point, possibly that of the covered
    /// directory.
    pub fileid: u64,
    /// The position after this entry. It is at least [`Cookie::MIN`].
    pub cookie: Cookie,
    /// What the caller would get by [looking the name up](crate::FileSystem::lookup), if known.
    pub file: Option<Entry>,
    /// Whether a lookup is known to enter another file system, which may hang. The server then
    /// makes one only if its protocol cannot do without the attributes.
    pub is_mount_point: bool,
    /// Whether [`Self::file`] is known to have neither an access ACL nor a default ACL.
    pub has_no_acl: bool,
}

impl<'a> DirEntry<'a> {
    /// An entry of which only the name and the fileid are known.
    pub fn new(name: Name<'a>, fileid: u64, cookie: Cookie) -> Self {
        Self {
            name,
            fileid,
            cookie,
            file: None,
            is_mount_point: false,
            has_no_acl: false,
        }
    }

    /// An entry that spares the server a lookup.
    pub fn with_attributes(name: Name<'a>, file: Entry, cookie: Cookie) -> Self {
        Self {
            file: Some(file),
            ..Self::new(name, file.attributes.fileid, cookie)
        }
    }
}

/// A position in a directory that stays valid while the directory changes.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Cookie(pub u64);

impl Cookie {
    /// Before the first entry.
    pub const START: Self = Self(0);

    /// The least cookie of an entry. 1 and 2 are left to the server, for `.` and `..`
    /// (RFC 8881 §18.23.3), and are never passed to [`read_dir`](crate::FileSystem::read_dir).
    pub const MIN: Self = Self(3);
}
