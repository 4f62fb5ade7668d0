//! Attributes, between their form on the wire and ours.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use flitfs_nfs::v4::{self, Ace, Attributes, Bitmap, Owner, Stateid};
use parking_lot::Mutex;

use crate::acl::Acl;
use crate::metadata::{MODE_BITS, UNKNOWN_ID, change_from_ctime};
use crate::model::{SetAttributes, SetTime};
use crate::{Device, FileType, Metadata};

/// What [`metadata`] reads.
pub(super) const METADATA: Bitmap = Bitmap::of(&[
    Bitmap::TYPE,
    Bitmap::CHANGE,
    Bitmap::SIZE,
    Bitmap::FSID,
    Bitmap::FILEID,
    Bitmap::MODE,
    Bitmap::NUMLINKS,
    Bitmap::OWNER,
    Bitmap::OWNER_GROUP,
    Bitmap::RAWDEV,
    Bitmap::SPACE_USED,
    Bitmap::TIME_ACCESS,
    Bitmap::TIME_METADATA,
    Bitmap::TIME_MODIFY,
]);

/// A file's attributes, unless the essential ones are missing or impossible.
pub(super) fn metadata(found: &Attributes) -> Option<Metadata> {
    let time = |time: Option<v4::Time>| time.unwrap_or_default().to_system();
    let size = found.size?;
    let fsid = found.fsid?;
    let changed = time(found.time_metadata)?;
    Some(Metadata {
        file_type: match found.kind? {
            v4::FileType::Regular | v4::FileType::NamedAttribute => FileType::Regular,
            v4::FileType::Directory | v4::FileType::AttributeDirectory => FileType::Directory,
            v4::FileType::Symlink => FileType::Symlink,
            v4::FileType::BlockDevice => FileType::BlockDevice,
            v4::FileType::CharacterDevice => FileType::CharacterDevice,
            v4::FileType::Socket => FileType::Socket,
            v4::FileType::Fifo => FileType::Fifo,
        },
        mode: found.mode.unwrap_or_default() & MODE_BITS,
        links: found.numlinks.unwrap_or(1).into(),
        uid: USERS.id(found.owner),
        gid: GROUPS.id(found.owner_group),
        size,
        used: found.space_used.unwrap_or(size),
        // The fsid's halves may be a device's small major and minor numbers, which must not cancel
        // out.
        device: fsid.major ^ fsid.minor.rotate_left(32),
        inode: found.fileid?,
        accessed: time(found.time_access)?,
        modified: time(found.time_modify)?,
        changed,
        change: found.change.unwrap_or_else(|| change_from_ctime(changed)),
        rdev: found.rawdev.map_or_else(Device::default, |rdev| Device {
            major: rdev.major,
            minor: rdev.minor,
        }),
    })
}

pub(super) fn acl(found: &Attributes) -> Acl {
    Acl::new(found.acl.as_deref().unwrap_or_default())
}

pub(super) fn to_wire(to: SetAttributes) -> Attributes<'static> {
    let time = |time| match time {
        SetTime::Client(time) => v4::SetTime::Client(time.into()),
        SetTime::Server => v4::SetTime::Server,
    };
    Attributes {
        mode: to.mode.map(|mode| mode & MODE_BITS),
        owner: to.uid.map(Owner::Id),
        owner_group: to.gid.map(Owner::Id),
        size: to.size,
        time_access_set: to.accessed.map(time),
        time_modify_set: to.modified.map(time),
        ..Attributes::default()
    }
}

/// Attributes to set, with the names of their owner and group if the server needs those.
pub(super) struct ToSet {
    to: SetAttributes,
    owner: Option<Vec<u8>>,
    group: Option<Vec<u8>>,
}

impl ToSet {
    pub(super) fn new(to: SetAttributes, domain: Option<&[u8]>) -> Self {
        Self {
            to,
            owner: domain
                .zip(to.uid)
                .and_then(|(domain, uid)| USERS.name(uid, domain)),
            group: domain
                .zip(to.gid)
                .and_then(|(domain, gid)| GROUPS.name(gid, domain)),
        }
    }

    pub(super) fn operation(&self) -> v4::SetAttr<'_> {
        let mut attributes = to_wire(self.to);
        attributes.owner = self.owner.as_deref().map(Owner::Name).or(attributes.owner);
        attributes.owner_group = self
            .group
            .as_deref()
            .map(Owner::Name)
            .or(attributes.owner_group);
        v4::SetAttr {
            stateid: Stateid::ANONYMOUS,
            attributes,
        }
    }
}

/// The `@domain` of an owner that the server has given by name.
pub(super) fn domain(owner: Option<Owner<'_>>) -> Option<&[u8]> {
    let Owner::Name(name) = owner? else {
        return None;
    };
    Some(&name[name.iter().rposition(|&byte| byte == b'@')?..])
}

/// The ID that this machine has for the user or group that an ACL's entry names.
pub(super) fn id_in(ace: &Ace) -> Option<u32> {
    // `OWNER@` and its like have no domain.
    let is_account = domain(Some(ace.who))? != b"@";
    is_account
        .then(|| IdMap::of(ace).id(Some(ace.who)))
        .filter(|&id| id != UNKNOWN_ID)
}

/// The name in `domain` of the user or group that an ACL's entry gives by number.
pub(super) fn name_in(ace: &Ace, domain: &[u8]) -> Option<Vec<u8>> {
    match ace.who {
        Owner::Id(id) => IdMap::of(ace).name(id, domain),
        Owner::Name(_) => None,
    }
}

/// The IDs of the user names, or of the group names, on this machine. A server that maps IDs sends
/// `name@domain`.
struct IdMap {
    look_up: fn(&OsStr) -> Option<u32>,
    name_of: fn(u32) -> Option<OsString>,
    /// A lookup may ask a directory service, and a listing has the same few names over and over.
    known: Mutex<BTreeMap<Vec<u8>, u32>>,
}

static USERS: IdMap = IdMap::new(
    |name| Some(uzers::get_user_by_name(name)?.uid()),
    |uid| Some(uzers::get_user_by_uid(uid)?.name().into()),
);
static GROUPS: IdMap = IdMap::new(
    |name| Some(uzers::get_group_by_name(name)?.gid()),
    |gid| Some(uzers::get_group_by_gid(gid)?.name().into()),
);

impl IdMap {
    const fn new(look_up: fn(&OsStr) -> Option<u32>, name_of: fn(u32) -> Option<OsString>) -> Self {
        let known = Mutex::new(BTreeMap::new());
        Self {
            look_up,
            name_of,
            known,
        }
    }

    fn of(ace: &Ace) -> &'static Self {
        match ace.flags & Ace::IDENTIFIER_GROUP {
            0 => &USERS,
            _ => &GROUPS,
        }
    }

    fn name(&self, id: u32, domain: &[u8]) -> Option<Vec<u8>> {
        Some([(self.name_of)(id)?.as_bytes(), domain].concat())
    }

    fn id(&self, owner: Option<Owner>) -> u32 {
        let name = match owner {
            Some(Owner::Id(id)) => return id,
            Some(Owner::Name(name)) if name.len() <= OWNER_BYTES_MAX => name,
            _ => return UNKNOWN_ID,
        };
        if let Some(&id) = self.known.lock().get(name) {
            return id;
        }
        let domain = name.iter().rposition(|&byte| byte == b'@');
        let local = OsStr::from_bytes(&name[..domain.unwrap_or(name.len())]);
        let id = (self.look_up)(local).unwrap_or(UNKNOWN_ID);
        let mut known = self.known.lock();
        if known.len() == NAMES_KNOWN_MAX {
            known.clear();
        }
        known.insert(name.into(), id);
        id
    }
}

/// The longest owner name that is looked up: twice what Linux allows.
const OWNER_BYTES_MAX: usize = 256;
/// Room for any attributes that we ask for.
pub(super) const BYTES_MAX: usize = 160 + 2 * OWNER_BYTES_MAX;
const NAMES_KNOWN_MAX: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    /// A server must refuse them (RFC 8881 §6.2.4).
    #[test]
    fn the_file_type_bits_of_a_mode_are_not_sent() {
        assert_eq!(to_wire(SetAttributes::mode(0o104755)).mode, Some(0o4755));
        assert_eq!(crate::Mode::new(0o040755, 0o022).bits, 0o755);
    }

    #[test]
    fn an_owner_is_a_number_or_a_name_of_this_machine() {
        for names in [&USERS, &GROUPS] {
            assert_eq!(names.id(Some(Owner::Id(7))), 7);
            assert_eq!(names.id(Some(Owner::Name(b"root@example.org"))), 0);
            assert_eq!(names.id(Some(Owner::Name(b"root"))), 0);
            for unknown in [&b"no such name@example.org"[..], b"root\0@x", b"", b"@"] {
                assert_eq!(names.id(Some(Owner::Name(unknown))), UNKNOWN_ID);
            }
        }
    }
}
