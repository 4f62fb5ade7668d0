//! The status, for programs to read.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use flitfs_server::{ClientStatus, HeldKind, LockService};
use serde_json::{Value, json};

use super::text::{access_name, lock_name};
use super::{Report, absolute};
use crate::output::json_name;
use crate::serve::served::Source;

impl Report<'_> {
    pub(super) fn to_json(&self) -> Value {
        let status = &self.status;
        let (directory, exports_file) = match &self.served.source {
            Source::Directory { dir, .. } => (Some(dir), None),
            Source::Exports { file, .. } => (None, Some(absolute(file))),
        };
        let exports = status.exports.iter().map(|export| {
            json!({
                "path": json_name(&export.path),
                "clients": export.clients,
                "stalled": export.is_stalled,
            })
        });
        let left_out = status.left_out.iter().map(
            |left_out| json!({ "path": json_name(&left_out.path), "causes": left_out.causes }),
        );
        json!({
            "pid": std::process::id(),
            "directory": directory.map(json_name),
            "exports_file": exports_file.map(json_name),
            "state_dir": self.served.state_dir.as_ref().map(json_name),
            "lock_service": match self.lock_service {
                Some(LockService::Announced) => "served",
                Some(LockService::NoRpcbind) | None => "no-rpcbind",
                Some(LockService::Taken(_)) => "taken",
            },
            "grace": status.is_in_grace,
            "exports": Value::from_iter(exports),
            "left_out": Value::from_iter(left_out),
            "errors": status.errors,
            "clients": Value::from_iter(status.clients.iter().map(client)),
        })
    }
}

fn client(client: &ClientStatus) -> Value {
    let [mut opens, mut locks, mut delegations] = [const { Vec::new() }; 3];
    for held in &client.held {
        let (list, mut object) = match held.kind {
            HeldKind::Open { access, deny } => (
                &mut opens,
                json!({ "access": access_name(access), "deny": access_name(deny) }),
            ),
            HeldKind::Lock(lock) => (
                &mut locks,
                json!({
                    "type": lock.map(|lock| lock_name(lock.kind)),
                    "first": lock.map(|lock| lock.range.first),
                    "last": lock.map(|lock| lock.range.last).filter(|&last| last != u64::MAX),
                }),
            ),
            HeldKind::Delegation { is_recalled } => (
                &mut delegations,
                json!({ "type": "read", "recalled": is_recalled }),
            ),
        };
        object["export"] = held.export.as_ref().map(json_name).into();
        object["path"] = held.path.as_ref().map(json_name).into();
        list.push(object);
    }
    json!({
        "id": client.id,
        "address": client.address.to_string(),
        "name": client.id.as_ref().map(|_| json_name(OsStr::from_bytes(&client.name))),
        "version": client.version,
        "transports": Value::from_iter(client.transports.iter().map(ToString::to_string)),
        "security": client.security,
        "principal": client.principal.as_ref().map(|it| json_name(OsStr::from_bytes(it))),
        "expired": client.is_expired,
        "opens": opens,
        "locks": locks,
        "delegations": delegations,
    })
}
