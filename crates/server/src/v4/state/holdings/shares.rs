//! Share reservations (RFC 5661 §9.7).

use flitfs_fs::Access;
use flitfs_nfs::v4::{Open, Status};

/// What an open does with its file, and what it denies to all others.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(in crate::v4::state) struct Share {
    access: u32,
    deny: u32,
}

impl Share {
    pub(in crate::v4::state) const READ: Self = Self::plain(Open::READ);
    pub(in crate::v4::state) const WRITE: Self = Self::plain(Open::WRITE);
    /// What a read delegation amounts to.
    pub(super) const DELEGATED: Self = Self {
        access: Open::READ,
        deny: Open::WRITE,
    };

    const fn plain(access: u32) -> Self {
        Self { access, deny: 0 }
    }

    /// From the words of an OPEN, whose wishes for a delegation are checked and left out.
    pub(in crate::v4::state) fn new(access: u32, deny: u32) -> Result<Self, Status> {
        let known = Open::BOTH | Open::WANT_MASK | Open::WANT_SIGNAL | Open::WANT_PUSH;
        let is_valid = access & !known == 0
            && access & Open::WANT_MASK <= Open::WANT_CANCEL
            && access & Open::BOTH != 0
            && deny <= Open::BOTH;
        let access = access & Open::BOTH;
        (is_valid.then_some(Self { access, deny })).ok_or(Status::INVAL)
    }

    pub(in crate::v4::state) fn access(self) -> Access {
        Access {
            read: self.access & Open::READ != 0,
            write: self.access & Open::WRITE != 0,
            execute: false,
        }
    }

    pub(in crate::v4::state) fn denies(self) -> bool {
        self.deny != 0
    }

    pub(in crate::v4::state) fn breaks_delegations(self) -> bool {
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

    fn bits(self) -> [u32; 4] {
        let Self { access, deny } = self;
        [access & 1, access >> 1, deny & 1, deny >> 1]
    }
}

/// How many opens of a file have each bit of a [`Share`].
#[derive(Default)]
pub(super) struct Shares([u32; 4]);

impl Shares {
    pub(super) fn add(&mut self, share: Share) {
        (self.0.iter_mut().zip(share.bits())).for_each(|(count, bit)| *count += bit);
    }

    pub(super) fn subtract(&mut self, share: Share) {
        (self.0.iter_mut().zip(share.bits())).for_each(|(count, bit)| *count -= bit);
    }

    pub(super) fn allow(&self, share: Share) -> bool {
        let [read, write, deny_read, deny_write] = self.0.map(|count| count.min(1));
        !share.collides_with(Share {
            access: read | write << 1,
            deny: deny_read | deny_write << 1,
        })
    }
}
