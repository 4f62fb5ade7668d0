//! POSIX ACLs, as acl(5) describes them.

/// The entries of an ACL. A file that has no ACL has no entries.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct PosixAcl(pub Vec<AclEntry>);

impl PosixAcl {
    /// The three entries that permission bits amount to.
    pub fn from_mode(mode: u32) -> Self {
        let tags = [AclTag::Owner, AclTag::OwningGroup, AclTag::Other];
        let permissions = 0;
        Self(tags.map(|tag| AclEntry { tag, permissions }).into()).with_mode(mode)
    }

    /// The ACL as `chmod` would leave it. The bits for the group go to the mask, if there is one.
    #[must_use]
    pub fn with_mode(mut self, mode: u32) -> Self {
        let has_mask = self.permissions(AclTag::Mask).is_some();
        for entry in &mut self.0 {
            entry.permissions = match entry.tag {
                AclTag::Owner => mode >> 6 & 7,
                AclTag::Mask => mode >> 3 & 7,
                AclTag::OwningGroup if !has_mask => mode >> 3 & 7,
                AclTag::Other => mode & 7,
                _ => entry.permissions,
            };
        }
        self
    }

    /// Those of the entry for `tag`, if there is one.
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

/// Whom an entry is for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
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
