//! The names of the procedures and operations, each of which has a row of counters. Anything else
//! that a client sends is counted in one last row.

use std::ops::RangeInclusive;

use flitfs_nfs::v4::{self, Opcode};
use flitfs_nfs::{Request, mount, nlm, nsm, v3};
use flitfs_rpc::Procedure;

pub(super) const CALLS: usize = V3.len() + V4.len() + MOUNT.len() + NLM.len() + NSM.len() + 1;
pub(super) const OPERATIONS: usize = (Opcode::REMOVEXATTR.0 - Opcode::ACCESS.0) as usize + 2;

/// The protocol and the procedure of each row. A number that no procedure has gets an empty name.
pub(super) fn calls() -> impl Iterator<Item = (&'static str, &'static str)> {
    PROTOCOLS
        .into_iter()
        .flat_map(|(protocol, _, names)| names.iter().map(move |&name| (protocol, name)))
        .chain([("other", "OTHER")])
}

pub(super) fn call_index(procedure: Procedure) -> usize {
    let mut first = 0;
    let number = procedure.number as usize;
    for (_, (program, versions), names) in PROTOCOLS {
        if program == procedure.program
            && versions.contains(&procedure.version)
            && names.get(number).is_some_and(|name| !name.is_empty())
        {
            return first + number;
        }
        first += names.len();
    }
    first
}

/// The status in a procedure's `results`, if they have one.
pub(super) fn status(procedure: Procedure, results: &[u8]) -> Option<&[u8; 4]> {
    match procedure.program {
        mount::PROGRAM if procedure.number != mount::Mount::NUMBER => None,
        // The status follows a cookie.
        nlm::PROGRAM => {
            let (length, rest) = results.split_first_chunk()?;
            let length = flitfs_xdr::padded(u32::from_be_bytes(*length) as usize);
            rest.get(length..)?.first_chunk()
        }
        _ => results.first_chunk(),
    }
}

pub(super) fn operations() -> impl Iterator<Item = &'static str> {
    let opcodes = (Opcode::ACCESS.0..=Opcode::REMOVEXATTR.0).map(Opcode);
    opcodes
        .chain([Opcode::ILLEGAL])
        .map(|opcode| opcode.name().expect("they have no gaps"))
}

pub(super) fn operation_index(opcode: Opcode) -> usize {
    (opcode.0.wrapping_sub(Opcode::ACCESS.0) as usize).min(OPERATIONS - 1)
}

/// A program and its versions, which number their procedures alike.
type Program = (u32, RangeInclusive<u32>);

const PROTOCOLS: [(&str, Program, &[&str]); 5] = [
    ("nfs3", (v3::PROGRAM, v3::VERSION..=v3::VERSION), &V3),
    ("nfs4", (v3::PROGRAM, v4::VERSION..=v4::VERSION), &V4),
    ("mount", (mount::PROGRAM, 1..=mount::VERSION), &MOUNT),
    ("nlm4", (nlm::PROGRAM, nlm::VERSION..=nlm::VERSION), &NLM),
    ("nsm", (nsm::PROGRAM, nsm::VERSION..=nsm::VERSION), &NSM),
];
const V3: [&str; 22] = [
    "NULL",
    "GETATTR",
    "SETATTR",
    "LOOKUP",
    "ACCESS",
    "READLINK",
    "READ",
    "WRITE",
    "CREATE",
    "MKDIR",
    "SYMLINK",
    "MKNOD",
    "REMOVE",
    "RMDIR",
    "RENAME",
    "LINK",
    "READDIR",
    "READDIRPLUS",
    "FSSTAT",
    "FSINFO",
    "PATHCONF",
    "COMMIT",
];
const V4: [&str; 2] = ["NULL", "COMPOUND"];
const MOUNT: [&str; 7] = [
    "NULL",
    "MNT",
    "DUMP",
    "UMNT",
    "UMNTALL",
    "EXPORT",
    "EXPORTALL",
];
const NLM: [&str; 24] = [
    "NULL",
    "TEST",
    "LOCK",
    "CANCEL",
    "UNLOCK",
    "GRANTED",
    "TEST_MSG",
    "LOCK_MSG",
    "CANCEL_MSG",
    "UNLOCK_MSG",
    "GRANTED_MSG",
    "TEST_RES",
    "LOCK_RES",
    "CANCEL_RES",
    "UNLOCK_RES",
    "GRANTED_RES",
    "SM_NOTIFY",
    "",
    "",
    "",
    "SHARE",
    "UNSHARE",
    "NM_LOCK",
    "FREE_ALL",
];
const NSM: [&str; 7] = ["NULL", "STAT", "MON", "", "", "", "NOTIFY"];
