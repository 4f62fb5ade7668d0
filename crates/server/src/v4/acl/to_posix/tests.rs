//! Checks the translation against models of how NFSv4 and Linux evaluate ACLs.

use fastrand::Rng;
use flitfs_fs::{AclKind, Attributes, FileType};

use super::*;
use crate::wire::acl_entries;

#[test]
fn a_stored_acl_grants_nobody_more_than_was_asked() {
    let mut granted = 0;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let is_directory = rng.bool();
        let aces = random_aces(rng, is_directory);
        let Ok(stored) = PosixAcls::from_nfs4(&aces, is_directory) else {
            continue;
        };
        let own = Vec::from_iter(aces.iter().filter(|it| it.flags & Ace::INHERIT_ONLY == 0));
        for user in users() {
            let bits = linux_grants(&stored.access, user);
            let excess = Ace::rights(bits, is_directory) & !nfs4_decides(&own, user).allowed;
            assert_eq!(excess, 0, "seed {seed}: {user:?} {aces:?} {stored:?}");
            granted += u64::from(bits != 0);
        }
    }
    assert!(granted > SEEDS, "the ACLs grant too little to show much");
}

/// A right that no inheritable entry decides may come from the directory's own entry for the
/// owner, the group or others.
#[test]
fn a_new_file_inherits_no_more_than_was_asked() {
    let mut checked = 0;
    for seed in 0..SEEDS {
        let aces = random_aces(&mut Rng::with_seed(seed), true);
        let stored = match PosixAcls::from_nfs4(&aces, true) {
            Ok(stored) if !stored.default.is_empty() => stored,
            _ => continue,
        };
        checked += 1;
        for (flag, mode) in [(Ace::FILE_INHERIT, 6), (Ace::DIRECTORY_INHERIT, 7)] {
            let asked = Vec::from_iter(aces.iter().filter(|it| it.flags & flag != 0));
            let mut inherited = stored.default.clone();
            inherited.0.iter_mut().for_each(|it| it.permissions &= mode);
            for user in users() {
                let class = if user.is_owner {
                    AclTag::Owner
                } else if user.is_in_owning_group {
                    AclTag::OwningGroup
                } else {
                    AclTag::Other
                };
                let copied = Ace::rights(stored.access.permissions(class).unwrap(), true);
                let decided = nfs4_decides(&asked, user);
                let bound = decided.allowed | copied & !decided.denied;
                let excess = Ace::rights(linux_grants(&inherited, user), true) & !bound;
                assert_eq!(excess, 0, "seed {seed}: {user:?} {aces:?} {stored:?}");
            }
        }
    }
    assert!(checked > SEEDS / 10);
}

#[test]
fn a_posix_acl_is_shown_exactly_and_survives_being_set_again() {
    let file = Attributes::new(FileType::Directory, 1, 0);
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let [access, default] = [(); 2].map(|()| random_posix_acl(rng));
        let aces = Ace::from_posix(
            &acl_entries(&access, AclKind::Access, &file),
            &acl_entries(&default, AclKind::Default, &file),
            true,
        );
        let own = Vec::from_iter(aces.iter().filter(|it| it.flags & Ace::INHERIT_ONLY == 0));
        let stored = PosixAcls::from_nfs4(&aces, true).unwrap();
        for user in users() {
            let bits = linux_grants(&access, user);
            let shown = nfs4_decides(&own, user).allowed & Ace::rights(7, true);
            assert_eq!(shown, Ace::rights(bits, true), "seed {seed}: {user:?}");
            assert_eq!(linux_grants(&stored.access, user), bits, "seed {seed}");
            let inherited = linux_grants(&stored.default, user);
            assert_eq!(inherited, linux_grants(&default, user), "seed {seed}");
        }
    }
}

#[test]
fn an_entry_whose_meaning_would_be_lost_is_refused() {
    let (allow, deny, audit) = (Ace::ALLOW, Ace::DENY, 2);
    let (read, no_propagate) = (Ace::READ_DATA, 0x4);
    for (kind, flags, mask, is_directory) in [
        (audit, 0, read, false),
        (allow, INHERIT, read, false),
        (allow, Ace::INHERIT_ONLY, read, true),
        (allow, Ace::FILE_INHERIT, read, true),
        (allow, INHERIT | no_propagate, read, true),
        (deny, 0, Ace::READ_ACL, false),
        (deny, 0, Ace::WRITE_ACL, false),
    ] {
        let who = Ace::OWNER;
        let ace = Ace {
            kind,
            flags,
            mask,
            who,
        };
        let stored = PosixAcls::from_nfs4(&[ace], is_directory);
        assert_eq!(stored, Err(Status::ATTRNOTSUPP), "{ace:?}");
    }
}

/// Somebody who uses the file. ACLs name only the IDs 0 and 1.
#[derive(Clone, Copy, Debug)]
struct User {
    uid: u32,
    /// One bit for each group that the user is in.
    groups: u32,
    is_owner: bool,
    is_in_owning_group: bool,
}

impl User {
    fn matches(self, tag: AclTag) -> bool {
        match tag {
            AclTag::Owner => self.is_owner,
            AclTag::User(uid) => uid == self.uid,
            AclTag::OwningGroup => self.is_in_owning_group,
            AclTag::Group(gid) => self.groups >> gid & 1 != 0,
            AclTag::Mask => false,
            AclTag::Other => true,
        }
    }
}

/// Every kind of user that an ACL can tell apart.
fn users() -> impl Iterator<Item = User> {
    (0..48).map(|number| User {
        uid: number >> 4,
        groups: number & 3,
        is_owner: number & 4 != 0,
        is_in_owning_group: number & 8 != 0,
    })
}

/// RFC 8881 §6.2.1.
fn nfs4_decides(aces: &[&Ace], user: User) -> Decided {
    let mut decided = Decided::default();
    for ace in aces {
        let undecided = ace.mask & !(decided.allowed | decided.denied);
        match ace.kind {
            _ if !user.matches(Rule::of(ace).unwrap().who) => {}
            Ace::ALLOW => decided.allowed |= undecided,
            _ => decided.denied |= undecided,
        }
    }
    decided
}

/// acl(5), and Linux's rule that only the mode counts if the mask is empty.
fn linux_grants(acl: &PosixAcl, user: User) -> u32 {
    let mask = acl.permissions(AclTag::Mask).unwrap_or(7);
    let of_class = |is_in_class: &dyn Fn(AclTag) -> bool| {
        let entries = acl.0.iter().filter(|it| is_in_class(it.tag));
        let matching = entries.filter(|it| user.matches(it.tag));
        matching.map(|it| it.permissions).reduce(|a, b| a | b)
    };
    let named_user = of_class(&|tag| matches!(tag, AclTag::User(_)) && mask != 0);
    let groups = of_class(&|tag| match tag {
        AclTag::Group(_) => mask != 0,
        tag => tag == AclTag::OwningGroup,
    });
    of_class(&|tag| tag == AclTag::Owner)
        .or(named_user.or(groups).map(|bits| bits & mask))
        .or(acl.permissions(AclTag::Other))
        .unwrap()
}

fn random_aces(rng: &mut Rng, is_directory: bool) -> Vec<Ace<'static>> {
    let count = rng.usize(..8);
    let ace = |_| {
        let whos = [
            Ace::OWNER,
            Ace::GROUP,
            Ace::EVERYONE,
            Owner::Id(0),
            Owner::Id(1),
        ];
        let inheritance = match rng.u32(..20) {
            0 => rng.u32(..16),
            1..6 if is_directory => INHERIT,
            6..12 if is_directory => INHERIT | Ace::INHERIT_ONLY,
            _ => 0,
        };
        let odd_rights = if rng.u32(..4) == 0 { rng.u32(..512) } else { 0 };
        Ace {
            kind: rng.choice([Ace::ALLOW, Ace::ALLOW, Ace::DENY]).unwrap(),
            flags: inheritance | rng.u32(..) & Ace::IDENTIFIER_GROUP,
            mask: Ace::rights(rng.u32(..8), is_directory) ^ odd_rights,
            who: rng.choice(whos).unwrap(),
        }
    };
    (0..count).map(ace).collect()
}

/// Its mask is never empty, because Linux would then not evaluate it.
fn random_posix_acl(rng: &mut Rng) -> PosixAcl {
    let named = [0, 1].map(|id| [AclTag::User(id), AclTag::Group(id)]);
    let mut tags = Vec::from_iter(named.into_iter().flatten().filter(|_| rng.bool()));
    if !tags.is_empty() {
        tags.push(AclTag::Mask);
    }
    tags.extend([AclTag::Owner, AclTag::OwningGroup, AclTag::Other]);
    tags.sort_unstable();
    let entry = |tag| AclEntry {
        tag,
        permissions: rng.u32(u32::from(tag == AclTag::Mask)..8),
    };
    PosixAcl(tags.into_iter().map(entry).collect())
}

const SEEDS: u64 = 5000;
