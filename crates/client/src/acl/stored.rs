//! An ACL in full, for giving it to another file.

use bytes::Bytes;
use flitfs_nfs::nfsacl::Entry;
use flitfs_nfs::v4::{Ace, Owner};
use flitfs_xdr::{Decoder, Encode};

use super::{ALL, Acl};
use crate::Metadata;

/// A file's ACL as its file system holds it. The default is that of a file which has only its mode.
#[derive(Clone, Debug, Default)]
pub struct StoredAcl {
    /// Sorted, and empty if the mode says the same.
    access: Vec<Entry>,
    default: Vec<Entry>,
    /// Whether NFSv4 carried the ACL. It shows only the rights that the mask lets through.
    is_masked: bool,
    /// The XDR encoding of an NFSv4 ACL that no POSIX ACL is equal to.
    nfs4: Option<Bytes>,
}

impl StoredAcl {
    /// The ACL that has these POSIX entries.
    pub fn from_posix(access: &[Entry], default: &[Entry]) -> Self {
        let mut access = normalize(access);
        if access.len() <= BASE_TAGS.len() {
            access.clear();
        }
        Self {
            access,
            default: normalize(default),
            ..Self::default()
        }
    }

    /// The ACL of `file` that has these NFSv4 entries.
    pub fn from_nfs4(aces: &[Ace], file: &Metadata) -> Self {
        let is_inheritable = |ace: &Ace| ace.flags & INHERIT != 0;
        let is_base = |ace: &Ace| [Ace::OWNER, Ace::GROUP, Ace::EVERYONE].contains(&ace.who);
        let mut acl = Self::default();
        if !aces.iter().all(|ace| is_base(ace) && !is_inheritable(ace))
            || !Acl::new(aces).is_plain(file)
        {
            let (default, access): (Vec<_>, Vec<_>) =
                aces.iter().copied().partition(is_inheritable);
            let mask = file.mode >> 3 & ALL;
            acl = Self::from_posix(&allowed(&access, Some(mask)), &allowed(&default, None));
            if !says_the_same(&acl.to_nfs4(file), aces) {
                acl = Self::default();
                let encoded = aces.to_vec().to_message().into_bytes();
                acl.nfs4 = Some(encoded.expect("it holds no part of a file"));
            }
        }
        acl.is_masked = true;
        acl
    }

    /// Whether it says nothing beyond the file's mode.
    pub fn is_empty(&self) -> bool {
        self.access.is_empty() && self.default.is_empty() && self.nfs4.is_none()
    }

    /// Whether it is a directory's ACL that new files inherit from.
    pub fn is_inheritable(&self) -> bool {
        let inherits = |aces: Vec<Ace>| aces.iter().any(|ace| ace.flags & INHERIT != 0);
        !self.default.is_empty() || self.nfs4_entries().is_some_and(inherits)
    }

    /// The entries of the access ACL and of the default ACL of a file with this `mode`, in the
    /// order that Linux wants. Returns `None` for an NFSv4 ACL that POSIX cannot express.
    pub fn to_posix(&self, mode: u32) -> Option<(Vec<Entry>, &[Entry])> {
        let base = |(tag, shift)| entry(tag, 0, mode >> shift & ALL);
        let mut access = self.access.clone();
        if access.is_empty() {
            access.extend(BASE_TAGS.into_iter().zip([6, 3, 0]).map(base));
        }
        self.nfs4.is_none().then_some((access, &self.default))
    }

    /// Its NFSv4 entries, as the ACL of `file`.
    pub fn to_nfs4(&self, file: &Metadata) -> Vec<Ace<'_>> {
        if let Some(aces) = self.nfs4_entries() {
            return aces;
        }
        let (access, default) = self.to_posix(file.mode).unwrap_or_default();
        Ace::from_posix(&access, default, file.is_dir())
    }

    /// Whether the two are equal as ACLs of `file`, as far as both protocols can show.
    pub fn is_equivalent(&self, other: &Self, file: &Metadata) -> bool {
        if self.is_masked || other.is_masked {
            self.to_nfs4(file) == other.to_nfs4(file)
        } else {
            (&self.access, &self.default) == (&other.access, &other.default)
        }
    }

    /// Whether its access ACL is a POSIX ACL that names a user or a group.
    pub fn has_named_entries(&self) -> bool {
        let is_named = |entry: &Entry| matches!(entry.tag, Entry::USER | Entry::GROUP);
        self.access.iter().any(is_named)
    }

    /// Whether its masks say something that neither its NFSv4 entries nor the file's mode can: one
    /// hides a right, or the default mask allows more than its entries grant.
    pub fn needs_its_masks(&self) -> bool {
        let mask = |entries| rights_of(entries, Entry::MASK);
        mask(&self.access).is_some_and(|mask| maskable_rights(&self.access) & !mask != 0)
            || mask(&self.default).is_some_and(|mask| maskable_rights(&self.default) != mask)
    }

    /// Whether it gives everybody the same rights, whichever group a file with this `mode` has.
    pub fn ignores_group(&self, mode: u32) -> bool {
        self.to_posix(mode).is_some_and(|(access, _)| {
            let mask = rights_of(&access, Entry::MASK).unwrap_or(ALL);
            let group = rights_of(&access, Entry::GROUP_OBJ).unwrap_or_default() & mask;
            let mut named = access.iter().filter(|entry| entry.tag == Entry::GROUP);
            rights_of(&access, Entry::OTHER) == Some(group)
                && named.all(|entry| group & !entry.permissions == 0)
        })
    }

    fn nfs4_entries(&self) -> Option<Vec<Ace<'_>>> {
        let decoded = Decoder::new(self.nfs4.as_ref()?).decode();
        Some(decoded.expect("we encoded it"))
    }
}

/// Sorts the entries, and drops what only NFSACL adds: the flag of a default entry, the IDs of the
/// owner and the group, and a mask that merely repeats the group's entry.
fn normalize(entries: &[Entry]) -> Vec<Entry> {
    let plain = |it: &Entry| match it.tag & !Entry::DEFAULT {
        tag @ (Entry::USER | Entry::GROUP) => entry(tag, it.id, it.permissions),
        tag => entry(tag, 0, it.permissions),
    };
    let mut entries = Vec::from_iter(entries.iter().map(plain));
    entries.sort();
    if entries.len() == BASE_TAGS.len() + 1
        && rights_of(&entries, Entry::MASK) == rights_of(&entries, Entry::GROUP_OBJ)
    {
        entries.retain(|entry| entry.tag != Entry::MASK);
    }
    entries
}

/// A POSIX entry for each ALLOW entry, and a mask, which by default hides nothing. This undoes
/// [`Ace::from_posix`]. For any other ACL the result means nothing, so the caller checks it.
fn allowed(aces: &[Ace], mask: Option<u32>) -> Vec<Entry> {
    let translate = |ace: &Ace| {
        let (tag, id) = match ace.who {
            Ace::OWNER => (Entry::USER_OBJ, 0),
            Ace::GROUP => (Entry::GROUP_OBJ, 0),
            Owner::Id(id) if ace.flags & Ace::IDENTIFIER_GROUP != 0 => (Entry::GROUP, id),
            Owner::Id(id) => (Entry::USER, id),
            Owner::Name(_) => (Entry::OTHER, 0),
        };
        entry(tag, id, ace.mode_bits())
    };
    let allows = aces.iter().filter(|ace| ace.kind == Ace::ALLOW);
    let mut entries = Vec::from_iter(allows.map(translate));
    if !entries.is_empty() {
        let all = maskable_rights(&entries);
        entries.push(entry(Entry::MASK, 0, mask.unwrap_or(all)));
    }
    entries
}

/// The union of the rights of the entries that a mask applies to.
fn maskable_rights(entries: &[Entry]) -> u32 {
    let is_masked = |it: &&Entry| matches!(it.tag, Entry::USER | Entry::GROUP_OBJ | Entry::GROUP);
    let masked = entries.iter().filter(is_masked);
    masked.fold(0, |all, it| all | it.permissions)
}

/// Whether two lists agree in all that bears on reading, writing and executing.
fn says_the_same<'a>(ours: &[Ace<'a>], theirs: &[Ace<'a>]) -> bool {
    let facts = |ace: &Ace<'a>| {
        // Servers differ on whether GROUP@ has the flag of a group.
        let ignored = match ace.who {
            Ace::GROUP => Ace::IDENTIFIER_GROUP,
            _ => 0,
        };
        let rights = ace.mask & Ace::rights(ALL, false);
        (ace.kind, ace.flags & !ignored, ace.who, rights)
    };
    ours.iter().map(facts).eq(theirs.iter().map(facts))
}

fn rights_of(entries: &[Entry], tag: u32) -> Option<u32> {
    let found = entries.iter().find(|entry| entry.tag == tag);
    found.map(|entry| entry.permissions)
}

fn entry(tag: u32, id: u32, permissions: u32) -> Entry {
    Entry {
        tag,
        id,
        permissions,
    }
}

const BASE_TAGS: [u32; 3] = [Entry::USER_OBJ, Entry::GROUP_OBJ, Entry::OTHER];
const INHERIT: u32 = Ace::FILE_INHERIT | Ace::DIRECTORY_INHERIT;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_nfs4_acl_becomes_a_posix_acl_only_if_that_says_the_same() {
        let mut file = Metadata::try_from(&std::fs::metadata("Cargo.toml").unwrap()).unwrap();
        file.mode = 0o664;
        let access = [
            entry(Entry::USER_OBJ, 0, 6),
            entry(Entry::USER, 7, 0),
            entry(Entry::GROUP_OBJ, 0, 4),
            entry(Entry::GROUP, 8, 6),
            entry(Entry::MASK, 0, 6),
            entry(Entry::OTHER, 0, 4),
        ];
        let mut aces = Ace::from_posix(&access, &[], false);
        let acl = StoredAcl::from_nfs4(&aces, &file);
        assert_eq!(acl.to_posix(file.mode).unwrap().0, access);

        // Without its DENY, user 7 reads the file as everybody does.
        aces.retain(|ace| ace.kind == Ace::ALLOW);
        let acl = StoredAcl::from_nfs4(&aces, &file);
        assert!(acl.to_posix(file.mode).is_none());
        assert_eq!(acl.to_nfs4(&file), aces);
    }
}
