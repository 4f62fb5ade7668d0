//! POSIX ACLs, as acl(5) describes them.

/// The entries of an ACL. A file that has no ACL has no entries.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct PosixAcl(pub Vec<AclEntry>);

impl PosixAcl {
    /// The minimal ACL, of three entries, that is equivalent to `mode`.
    pub fn from_mode(mode: u32) -> Self {
        let entries = MODE_SHIFTS.map(|(tag, shift)| AclEntry {
            tag,
            permissions: mode >> shift & 7,
        });
        Self(entries.into())
    }

    /// The equivalent permission bits, if this is a minimal ACL.
    pub fn to_mode(&self) -> Option<u32> {
        let bits = MODE_SHIFTS.map(|(tag, shift)| Some(self.permissions(tag)? << shift));
        let mode: Option<u32> = bits.into_iter().sum();
        mode.filter(|_| self.0.len() == MODE_SHIFTS.len())
    }

    /// The permissions of the entry for `tag`, if there is one.
    pub fn permissions(&self, tag: AclTag) -> Option<u32> {
        let entry = self.0.iter().find(|entry| entry.tag == tag)?;
        Some(entry.permissions)
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// One entry of a [`PosixAcl`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct AclEntry {
    /// Whom it is for.
    pub tag: AclTag,
    /// Read (4), write (2) and execute (1).
    pub permissions: u32,
}

/// Whom an entry is for. Tags sort in the order in which Linux keeps their entries.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum AclTag {
    /// The file's owner.
    Owner,
    /// A named user.
    User(u32),
    /// The file's group.
    OwningGroup,
    /// A named group.
    Group(u32),
    /// The most that named users and any group get.
    Mask,
    /// Everybody else.
    Other,
}

/// Which of a file's two ACLs is meant.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum AclKind {
    /// Who may use the file.
    Access,
    /// What new files inherit from a directory, in place of their maker's umask.
    Default,
}

/// Where the permissions of each entry lie in a mode.
const MODE_SHIFTS: [(AclTag, u32); 3] = [
    (AclTag::Owner, 6),
    (AclTag::OwningGroup, 3),
    (AclTag::Other, 0),
];
