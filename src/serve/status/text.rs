//! The status, for people to read.

use std::fmt::{self, Display, Formatter};

use flitfs_client::escape;
use flitfs_server::fs::{Access, LockKind};
use flitfs_server::{ClientStatus, Held, HeldKind, LockService};

use super::{Report, absolute};
use crate::serve::served::Source;

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let pid = std::process::id();
        match &self.served.source {
            Source::Directory { dir, .. } => writeln!(f, "Process {pid} serves {dir:?} as /")?,
            Source::Exports { file, .. } => writeln!(
                f,
                "Process {pid} serves the exports of {:?}",
                absolute(file)
            )?,
        }
        if let Some(dir) = &self.served.state_dir {
            writeln!(f, "  state:    {dir:?}")?;
        }
        writeln!(f, "  v3 locks: {}", describe(self.lock_service))?;
        if self.status.is_in_grace {
            writeln!(
                f,
                "  grace:    clients may still reclaim what they held before the start"
            )?;
        }
        for export in &self.status.exports {
            for clients in &export.clients {
                writeln!(f, "  export:   {:?} {clients}", export.path)?;
            }
            if export.is_stalled {
                writeln!(f, "  stalled:  {:?}", export.path)?;
            }
        }
        for left_out in &self.status.left_out {
            writeln!(
                f,
                "  left out: {:?}, for some or all clients",
                left_out.path
            )?;
            for cause in &left_out.causes {
                writeln!(f, "              {cause}")?;
            }
        }
        for error in &self.status.errors {
            writeln!(f, "  error:    {error}")?;
        }
        if self.status.clients.is_empty() {
            return writeln!(f, "\nNo clients");
        }
        self.status
            .clients
            .iter()
            .try_for_each(|client| write_client(f, client))
    }
}

fn describe(lock_service: Option<LockService>) -> String {
    match lock_service {
        Some(LockService::Announced) => "served".into(),
        None => "none, as clients find them only through rpcbind; see --rpcbind".into(),
        Some(LockService::NoRpcbind) => "none, as rpcbind has stopped answering".into(),
        Some(LockService::Taken(port)) => format!(
            "none, as another lock service, such as the kernel's lockd, has program 100021 \
             on port {port}"
        ),
    }
}

fn write_client(f: &mut Formatter, client: &ClientStatus) -> fmt::Result {
    write!(f, "\nClient {}, NFSv{}", client.address, client.version)?;
    let transports = Vec::from_iter(client.transports.iter().map(ToString::to_string));
    if transports.is_empty() {
        write!(f, ", not connected")?;
    } else {
        write!(f, " over {}", transports.join(" and "))?;
    }
    if client.is_expired {
        write!(f, ", lease expired")?;
    }
    writeln!(f)?;
    if let Some(id) = &client.id {
        writeln!(f, "  id:         {id}")?;
        writeln!(f, "  name:       {}", client.name.escape_ascii())?;
    }
    if let Some(principal) = &client.principal {
        writeln!(f, "  principal:  {}", principal.escape_ascii())?;
    }
    if client.security.iter().any(|&name| name != "none") {
        writeln!(f, "  xprtsec:    {}", client.security.join(" and "))?;
    }
    client.held.iter().try_for_each(|held| write_held(f, held))
}

fn write_held(f: &mut Formatter, held: &Held) -> fmt::Result {
    let file = match (&held.path, &held.export) {
        (Some(path), _) => escape(path).to_string(),
        (None, Some(export)) => format!("a removed or stalled file in {}", escape(export)),
        (None, None) => "a file of a withdrawn export".to_owned(),
    };
    match held.kind {
        HeldKind::Open { access, deny } => {
            write!(f, "  open:       {file} ({}", access_name(access))?;
            if deny != Access::default() {
                write!(f, ", denies {}", access_name(deny))?;
            }
            writeln!(f, ")")
        }
        HeldKind::Lock(None) => writeln!(f, "  lock:       {file}"),
        HeldKind::Lock(Some(lock)) => {
            let bytes = match (lock.range.first, lock.range.last) {
                (0, u64::MAX) => "the whole file".to_owned(),
                (first, u64::MAX) => format!("from byte {first}"),
                (first, last) => format!("bytes {first} to {last}"),
            };
            writeln!(
                f,
                "  lock:       {file} ({}, {bytes})",
                lock_name(lock.kind)
            )
        }
        HeldKind::Delegation { is_recalled } => {
            let recalled = if is_recalled { ", recalled" } else { "" };
            writeln!(f, "  delegation: {file} (read{recalled})")
        }
    }
}

pub(super) fn access_name(access: Access) -> &'static str {
    match (access.read, access.write) {
        (false, false) => "none",
        (true, false) => "read",
        (false, true) => "write",
        (true, true) => "read-write",
    }
}

pub(super) fn lock_name(kind: LockKind) -> &'static str {
    match kind {
        LockKind::Shared => "read",
        LockKind::Exclusive => "write",
    }
}
