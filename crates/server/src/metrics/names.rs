//! The names of the procedures and operations, each of which has a row of counters. Anything else
//! that a client sends is counted in one last row.

use flitfs_nfs::v4::{self, Opcode};
use flitfs_nfs::{Request, mount, v3};
use flitfs_rpc::Procedure;

pub(super) const CALLS: usize = V3.len() + V4.len() + MOUNT.len() + 1;
pub(super) const OPERATIONS: usize = (Opcode::REMOVEXATTR.0 - Opcode::ACCESS.0) as usize + 2;

/// The protocol and the procedure of each row.
pub(super) fn calls() -> impl Iterator<Item = (&'static str, &'static str)> {
    PROTOCOLS
        .into_iter()
        .flat_map(|(protocol, _, names)| names.iter().map(move |&name| (protocol, name)))
        .chain([("other", "OTHER")])
}

pub(super) fn call_index(procedure: Procedure) -> usize {
    let mut first = 0;
    let number = procedure.number as usize;
    for (_, id, names) in PROTOCOLS {
        if id == (procedure.program, procedure.version) && number < names.len() {
            return first + number;
        }
        first += names.len();
    }
    first
}

/// Whether the results start with a status.
pub(super) fn has_status(procedure: Procedure) -> bool {
    match procedure.program {
        mount::PROGRAM => procedure.number == mount::Mount::NUMBER,
        _ => procedure.number != v3::Null::NUMBER,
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

const PROTOCOLS: [(&str, (u32, u32), &[&str]); 3] = [
    ("nfs3", (v3::PROGRAM, v3::VERSION), &V3),
    ("nfs4", (v3::PROGRAM, v4::VERSION), &V4),
    ("mount", (mount::PROGRAM, mount::VERSION), &MOUNT),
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
const MOUNT: [&str; 6] = ["NULL", "MNT", "DUMP", "UMNT", "UMNTALL", "EXPORT"];
