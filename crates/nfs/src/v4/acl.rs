//! Access control lists (RFC 8881 §6.2.1), and the translation of POSIX ACLs into them.

use flitfs_xdr::{Decode, Encode};

use super::Owner;
use crate::nfsacl::Entry;

/// An entry of an access control list (`nfsace4`). The default allows nothing.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Ace<'a> {
    /// Allow, deny, audit or alarm.
    pub kind: u32,
    /// Inheritance and the like.
    pub flags: u32,
    /// The rights.
    pub mask: u32,
    /// The user or group that the entry applies to.
    pub who: Owner<'a>,
}

impl Ace<'_> {
    /// The kind that grants rights which no earlier entry has denied.
    pub const ALLOW: u32 = 0;
    /// The kind that denies rights which no earlier entry has granted.
    pub const DENY: u32 = 1;

    /// The flag by which new files in a directory get the entry.
    pub const FILE_INHERIT: u32 = 0x1;
    /// The flag by which new subdirectories get the entry.
    pub const DIRECTORY_INHERIT: u32 = 0x2;
    /// The flag of an entry that does not apply to the directory itself.
    pub const INHERIT_ONLY: u32 = 0x8;
    /// The flag that makes `who` a group.
    pub const IDENTIFIER_GROUP: u32 = 0x40;

    /// Whoever owns the file.
    pub const OWNER: Owner<'static> = Owner::Name(b"OWNER@");
    /// The members of the file's group.
    pub const GROUP: Owner<'static> = Owner::Name(b"GROUP@");
    /// All users, including the owner and the group.
    pub const EVERYONE: Owner<'static> = Owner::Name(b"EVERYONE@");

    /// Its rights to read, write and execute, as three bits of a mode.
    pub fn mode_bits(&self) -> u32 {
        let held = RIGHTS.iter().filter(|(_, mask)| self.mask & mask != 0);
        held.map(|(bit, _)| bit).sum()
    }

    /// Entries that allow reading, writing and executing as a file's POSIX ACLs do.
    pub fn from_posix(access: &[Entry], default: &[Entry]) -> Vec<Self> {
        let inherit = Self::FILE_INHERIT | Self::DIRECTORY_INHERIT | Self::INHERIT_ONLY;
        [translate(access, 0), translate(default, inherit)].concat()
    }
}

impl Default for Ace<'_> {
    fn default() -> Self {
        Self {
            kind: Self::ALLOW,
            flags: 0,
            mask: 0,
            who: Owner::Name(b""),
        }
    }
}

/// POSIX stops at the first class that has an entry for the user: the owner, named users, groups,
/// others. So each class allows what its entries grant, and then denies its members all the rest.
fn translate(acl: &[Entry], flags: u32) -> Vec<Ace<'static>> {
    let tag = |entry: &Entry| entry.tag & !Entry::DEFAULT;
    let mask_entry = acl.iter().find(|entry| tag(entry) == Entry::MASK);
    let limit = mask_entry.map_or(!0, |entry| entry.permissions);
    let ace = |kind, entry: &Entry| {
        let (who, group_flag, limit) = match tag(entry) {
            Entry::USER_OBJ => (Ace::OWNER, 0, !0),
            Entry::USER => (Owner::Id(entry.id), 0, limit),
            Entry::GROUP_OBJ => (Ace::GROUP, 0, limit),
            Entry::GROUP => (Owner::Id(entry.id), Ace::IDENTIFIER_GROUP, limit),
            _ => (Ace::EVERYONE, 0, !0),
        };
        let granted = entry.permissions & limit;
        let bits = if kind == Ace::ALLOW {
            granted
        } else {
            !granted
        };
        let rights = RIGHTS.iter().filter(|(bit, _)| bits & bit != 0);
        Ace {
            kind,
            flags: flags | group_flag,
            mask: rights.map(|(_, mask)| mask).sum(),
            who,
        }
    };
    let classes: [&[u32]; 4] = [
        &[Entry::USER_OBJ],
        &[Entry::USER],
        &[Entry::GROUP_OBJ, Entry::GROUP],
        &[Entry::OTHER],
    ];
    let mut aces = Vec::new();
    for class in classes {
        let entries = acl.iter().filter(|entry| class.contains(&tag(entry)));
        aces.extend(entries.clone().map(|entry| ace(Ace::ALLOW, entry)));
        aces.extend(entries.map(|entry| ace(Ace::DENY, entry)));
    }
    aces
}

/// The rights for each bit of a mode: `r` is READ_DATA, `w` is WRITE_DATA and APPEND_DATA, and `x`
/// is EXECUTE.
const RIGHTS: [(u32, u32); 3] = [(4, 0x1), (2, 0x2 | 0x4), (1, 0x20)];
