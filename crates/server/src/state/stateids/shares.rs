//! Share reservations (RFC 8881 §9.7).

use flitfs_fs::Access;

use crate::state::ReclaimLevel;

/// What an open does with its file, and what it denies to all others.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Share {
    access: u32,
    deny: u32,
}

impl Share {
    pub(crate) const READ: Self = Self::plain(READ);
    pub(crate) const WRITE: Self = Self::plain(WRITE);
    /// A read delegation conflicts with the same opens as this share does.
    pub(super) const DELEGATED: Self = Self {
        access: READ,
        deny: WRITE,
    };

    const fn plain(access: u32) -> Self {
        Self { access, deny: 0 }
    }

    /// Returns `None` for no access, or for unknown bits. In both `access` and `deny`, bit 0 stands
    /// for reading and bit 1 for writing, as in NFSv4 and NLM.
    pub(crate) fn new(access: u32, deny: u32) -> Option<Self> {
        let is_valid = access != 0 && (access | deny) & !(READ | WRITE) == 0;
        is_valid.then_some(Self { access, deny })
    }

    pub(crate) fn access(self) -> Access {
        Access {
            read: self.access & READ != 0,
            write: self.access & WRITE != 0,
            execute: false,
        }
    }

    /// The access that is denied to all others.
    pub(crate) fn deny(self) -> Access {
        Self::plain(self.deny).access()
    }

    pub(crate) fn denies(self) -> bool {
        self.deny != 0
    }

    pub(crate) fn breaks_delegations(self) -> bool {
        self.collides_with(Self::DELEGATED)
    }

    pub(super) fn collides_with(self, other: Self) -> bool {
        (self.access & other.deny) | (self.deny & other.access) != 0
    }

    pub(super) fn union(self, other: Self) -> Self {
        Self {
            access: self.access | other.access,
            deny: self.deny | other.deny,
        }
    }

    /// The access of a share that only reads or only writes.
    pub(super) fn sole_access(self) -> Option<Self> {
        matches!(self.access, READ | WRITE).then(|| Self::plain(self.access))
    }

    fn bits(self) -> [u32; 4] {
        let Self { access, deny } = self;
        [access & 1, access >> 1, deny & 1, deny >> 1]
    }
}

/// Whether a call reads or writes a file's contents.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum IoKind {
    Read,
    Write,
}

impl IoKind {
    pub(crate) fn share(self) -> Share {
        match self {
            Self::Read => Share::READ,
            Self::Write => Share::WRITE,
        }
    }

    /// The lowest level of reclaim that this I/O could collide with.
    pub(crate) fn conflicting_level(self) -> ReclaimLevel {
        match self {
            Self::Read => ReclaimLevel::Locks,
            Self::Write => ReclaimLevel::Delegations,
        }
    }
}

/// How many opens of a file have each bit of a [`Share`].
#[derive(Default)]
pub(super) struct ShareCounts([u32; 4]);

impl ShareCounts {
    pub(super) fn add(&mut self, share: Share) {
        for (count, bit) in self.0.iter_mut().zip(share.bits()) {
            *count += bit;
        }
    }

    pub(super) fn subtract(&mut self, share: Share) {
        for (count, bit) in self.0.iter_mut().zip(share.bits()) {
            *count -= bit;
        }
    }

    pub(super) fn allow(&self, share: Share) -> bool {
        let [read, write, deny_read, deny_write] = self.0.map(|count| count.min(1));
        !share.collides_with(Share {
            access: read | write << 1,
            deny: deny_read | deny_write << 1,
        })
    }
}

const READ: u32 = 1;
const WRITE: u32 = 2;
