//! Finds out which security flavors a path demands (RFC 8881 §2.6).

use std::path::Path;

use flitfs_nfs::v4::{self, Status};
use flitfs_rpc::{Flavor, GssService};

use super::compound::Compound;
use super::lease::renewal::RenewedLease;
use crate::{Cause, path};

/// Fails if a directory on the way to `path` does not accept our flavor or our connection, and then
/// says which flavors it does accept. Any other trouble with the path is left for its use to find.
pub(crate) async fn check_security(lease: &RenewedLease, path: &Path) -> Result<(), Cause> {
    let names = Vec::from_iter(path::names(path));
    let mut rest = names.as_slice();
    let mut run_max = lease.session().await?.channel.operations_max as usize - 4;
    let mut reached = None;
    let start = |dir| match dir {
        Some(dir) => Compound::at(dir),
        None => Compound::new().then(&v4::PutRootFh),
    };
    let refused = loop {
        let (run, after) = rest.split_at(short_run(rest).min(run_max));
        let walk = run
            .iter()
            .fold(start(reached), |walk, name| walk.then(&v4::Lookup(name)));
        let answer = lease.call(walk.then(&v4::GetFh)).await?;
        match answer.status {
            None if !after.is_empty() => {
                reached = Some(answer.results()?.take::<v4::GetFh>()?);
                rest = after;
                run_max = run_max.max(1);
            }
            // Going one step at a time, from the root itself, finds the one that is refused.
            Some(Status::WRONGSEC) if reached.is_none() && !run.is_empty() => run_max = 0,
            Some(Status::WRONGSEC) if run.len() > 1 => run_max = 1,
            Some(Status::WRONGSEC) => break run.first(),
            _ => return Ok(()),
        }
    };
    let question = match refused {
        Some(name) => start(reached).then(&v4::SecInfo(name)),
        None => start(reached).then(&v4::SecInfoNoName::Current),
    };
    let answer = lease.call(question).await?;
    let listed = match refused {
        None => answer.results()?.take::<v4::SecInfoNoName>(),
        Some(_) => answer.results()?.take::<v4::SecInfo>(),
    };
    Err(Cause::WrongSecurity {
        used: lease.connection.security.flavor(),
        accepted: listed
            .unwrap_or_default()
            .into_iter()
            .filter_map(flavor)
            .collect(),
    })
}

/// How many of `names` make a call that fits any inline threshold, but at least one of them.
fn short_run(names: &[&[u8]]) -> usize {
    let mut bytes = 0;
    let fits = |name: &&&[u8]| {
        let is_first = bytes == 0;
        bytes += LOOKUP_BYTES_MAX + name.len();
        is_first || bytes <= RUN_BYTES_MAX
    };
    names.iter().take_while(fits).count()
}

/// Kerberos is the only mechanism that NFS servers offer, so the OID is not looked at.
fn flavor(listed: v4::Flavor<'_>) -> Option<Flavor> {
    match listed {
        v4::Flavor::None => Some(Flavor::None),
        v4::Flavor::Sys => Some(Flavor::Sys),
        v4::Flavor::Gss { service, .. } => {
            let mut all =
                [GssService::None, GssService::Integrity, GssService::Privacy].into_iter();
            all.find(|&it| it as u32 == service).map(Flavor::Kerberos)
        }
    }
}

/// A LOOKUP without its name.
const LOOKUP_BYTES_MAX: usize = 12;
/// What the least inline threshold, 1024 bytes, leaves after the headers.
const RUN_BYTES_MAX: usize = 512;
