//! The statuses of NFSv4.0, for failures that the shared handlers report in the terms of 4.1.

use flitfs_nfs::v4::{Opcode, Status};

use crate::v4::OpFailure;

/// What an NFSv4.0 client is told when `opcode` fails (RFC 7530 §13).
pub(in crate::v4) fn status(opcode: Opcode, failure: &OpFailure) -> Status {
    match (opcode, failure.status()) {
        // OPEN has one status for every kind of special file (§16.16.5).
        (Opcode::OPEN, Status::WRONG_TYPE) => Status::SYMLINK,
        (_, Status::WRONG_TYPE) => Status::INVAL,
        // Of the operations that can meet a limit, only OPEN may fail with `NOSPC`.
        _ if opcode != Opcode::OPEN && matches!(failure, OpFailure::Full(_)) => Status::RESOURCE,
        (_, Status::REP_TOO_BIG) => Status::RESOURCE,
        (_, Status::XATTR2BIG) => Status::NOSPC,
        (_, status) if status.code() > LAST.code() => Status::SERVERFAULT,
        (_, status) => status,
    }
}

/// The highest status that NFSv4.0 defines.
const LAST: Status = Status::CB_PATH_DOWN;
