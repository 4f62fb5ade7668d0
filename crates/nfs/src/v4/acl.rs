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

    /// The right to read a file or list a directory.
    pub const READ_DATA: u32 = 0x1;
    /// The right to change a file, or to add a file to a directory.
    pub const WRITE_DATA: u32 = 0x2;
    /// The right to append to a file, or to add a subdirectory.
    pub const APPEND_DATA: u32 = 0x4;
    /// The right to run a file or look a name up in a directory.
    pub const EXECUTE: u32 = 0x20;
    /// The right to remove any entry of a directory.
    pub const DELETE_CHILD: u32 = 0x40;
    /// The right to read the attributes other than the ACL.
    pub const READ_ATTRIBUTES: u32 = 0x80;
    /// The right to set the times.
    pub const WRITE_ATTRIBUTES: u32 = 0x100;
    /// The right to read the ACL.
    pub const READ_ACL: u32 = 0x2_0000;
    /// The right to set the ACL and the mode.
    pub const WRITE_ACL: u32 = 0x4_0000;
    /// A right that only Windows has a use for.
    pub const SYNCHRONIZE: u32 = 0x10_0000;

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

    /// The rights that three bits of a mode stand for.
    pub fn rights(mode_bits: u32, is_directory: bool) -> u32 {
        let held = RIGHTS.iter().filter(|(bit, _)| mode_bits & bit != 0);
        let rights = held.map(|(_, mask)| mask).sum();
        if is_directory && rights & Self::WRITE_DATA != 0 {
            rights | Self::DELETE_CHILD
        } else {
            rights
        }
    }

    /// Entries that allow what a file's POSIX ACLs do, in the form that Linux nfsd gives them.
    pub fn from_posix(access: &[Entry], default: &[Entry], is_directory: bool) -> Vec<Self> {
        let inherit = Self::FILE_INHERIT | Self::DIRECTORY_INHERIT | Self::INHERIT_ONLY;
        let mut aces = translate(access, 0, is_directory);
        aces.extend(translate(default, inherit, is_directory));
        aces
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
/// others. NFSv4 goes on, so each entry is also denied what it lacks and a later class has.
fn translate(acl: &[Entry], flags: u32, is_directory: bool) -> Vec<Ace<'static>> {
    let tag = |entry: &Entry| entry.tag & !Entry::DEFAULT;
    let class = |tags: u32| acl.iter().filter(move |entry| tag(entry) & tags != 0);
    let mask = class(Entry::MASK).next().map_or(!0, |it| it.permissions);
    let granted = |entry: &Entry| match tag(entry) {
        Entry::USER_OBJ | Entry::OTHER => entry.permissions,
        _ => entry.permissions & mask,
    };
    let granted_to_any = |tags| class(tags).map(granted).fold(0, |all, bits| all | bits);
    let ace = |kind, entry: &Entry, mask| {
        let (who, group_flag) = match tag(entry) {
            Entry::USER_OBJ => (Ace::OWNER, 0),
            Entry::USER => (Owner::Id(entry.id), 0),
            Entry::GROUP_OBJ => (Ace::GROUP, 0),
            Entry::GROUP => (Owner::Id(entry.id), Ace::IDENTIFIER_GROUP),
            _ => (Ace::EVERYONE, 0),
        };
        Ace {
            kind,
            flags: flags | group_flag,
            mask,
            who,
        }
    };
    let allow = |entry: &Entry| {
        let implied = match tag(entry) {
            Entry::USER_OBJ => ANYBODY_MAY | OWNER_MAY,
            _ => ANYBODY_MAY,
        };
        let rights = Ace::rights(granted(entry), is_directory);
        ace(Ace::ALLOW, entry, rights | implied)
    };
    let deny = |entry: &Entry, granted_later: u32| {
        let rights = Ace::rights(granted_later & !granted(entry), is_directory);
        (rights != 0).then(|| ace(Ace::DENY, entry, rights))
    };

    let groups = Entry::GROUP_OBJ | Entry::GROUP;
    let after_groups = granted_to_any(Entry::OTHER);
    let after_users = after_groups | granted_to_any(groups);
    let after_owner = after_users | granted_to_any(Entry::USER);
    let mut aces = Vec::new();
    for (users, later) in [(Entry::USER_OBJ, after_owner), (Entry::USER, after_users)] {
        for entry in class(users) {
            aces.extend(deny(entry, later));
            aces.push(allow(entry));
        }
    }
    // A user can be in several groups, so all of them are allowed their rights first.
    aces.extend(class(groups).map(allow));
    aces.extend(class(groups).filter_map(|entry| deny(entry, after_groups)));
    aces.extend(class(Entry::OTHER).map(allow));
    aces
}

/// The rights for each bit of a mode.
const RIGHTS: [(u32, u32); 3] = [
    (4, Ace::READ_DATA),
    (2, Ace::WRITE_DATA | Ace::APPEND_DATA),
    (1, Ace::EXECUTE),
];
/// The rights that POSIX gives whatever the mode is.
const ANYBODY_MAY: u32 = Ace::READ_ATTRIBUTES | Ace::READ_ACL | Ace::SYNCHRONIZE;
const OWNER_MAY: u32 = Ace::WRITE_ATTRIBUTES | Ace::WRITE_ACL;
