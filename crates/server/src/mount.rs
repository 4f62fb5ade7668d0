//! The MOUNT protocol (RFC 1813, appendix I).
//!
//! Versions 1 and 2 are served for `showmount`. Their calls are those of version 3, except for MNT,
//! which would return a handle for NFSv2.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;

use flitfs_fs::{self as fs, Error};
use flitfs_nfs::mount::{self, Dump, Exports, Mount, MountEntry, Mounted, Unmount, UnmountAll};
use flitfs_nfs::v3::Status;
use flitfs_nfs::{Outcome, Request};
use flitfs_rpc::server::Call;
use flitfs_rpc::{Procedure, Refusal};
use flitfs_xdr::{List, Message};
use parking_lot::Mutex;

use crate::export::{ExportTable, FileId, RequestContext, ServedExport};

/// Serves MOUNT, and remembers who has mounted what. Only DUMP reads that list, so it need be
/// neither complete nor persistent.
#[derive(Default)]
pub(crate) struct MountService(Mutex<MountCounts>);

/// How many times each host has mounted each path.
type MountCounts = BTreeMap<(IpAddr, Vec<u8>), u32>;

impl MountService {
    pub(crate) async fn call(
        &self,
        request: &RequestContext<'_>,
        mut call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        let client = request.client();
        match call.procedure.number {
            Mount::NUMBER if call.procedure.version == mount::VERSION => {
                let outcome = self.mount(request, call.arguments.decode()?).await;
                results.put(&outcome);
            }
            Dump::NUMBER => self.dump(results),
            Unmount::NUMBER => {
                let Unmount { path } = call.arguments.decode()?;
                let key = (client, path.to_vec());
                let mut mounts = self.0.lock();
                if let Some(count @ 2..) = mounts.remove(&key) {
                    mounts.insert(key, count - 1);
                }
            }
            UnmountAll::NUMBER => self.0.lock().retain(|(host, _), _| *host != client),
            Exports::NUMBER => exports(&request.view.table, results),
            EXPORT_ALL if call.procedure.version < mount::VERSION => {
                exports(&request.view.table, results);
            }
            _ => return Err(Refusal::ProcedureUnavailable),
        }
        Ok(())
    }

    async fn mount(
        &self,
        request: &RequestContext<'_>,
        Mount { path }: Mount<'_>,
    ) -> Outcome<Mounted> {
        let id = match walk(request, path).await {
            Ok(id) => id,
            Err(error) => {
                let path = path[..path.len().min(mount::PATH_BYTES_MAX)].escape_ascii();
                let hint = request.view.table.advice.cannot_mount;
                request.log_refusal(format_args!("cannot mount \"{path}\": {error}; {hint}"));
                return Outcome::Failed(status(error), ());
            }
        };
        let mut mounts = self.0.lock();
        if mounts.len() < MOUNTS_MAX {
            let count = mounts.entry((request.client(), path.to_vec())).or_default();
            *count = count.saturating_add(1);
        }
        Outcome::Ok(Mounted {
            handle: request.handle(&id),
            flavors: vec![mount::AUTH_SYS],
        })
    }

    fn dump(&self, results: &mut Message) {
        let mounts = self.0.lock();
        let named: Vec<_> = mounts
            .keys()
            .map(|(host, path)| (host.to_string(), path))
            .collect();
        let entries = named.iter().map(|(host, path)| MountEntry {
            host: host.as_bytes(),
            path,
        });
        results.put(&List(entries.collect()));
    }
}

/// Whether `procedure` lists the exports or the mounts, as `showmount` asks.
pub(crate) fn is_listing(procedure: Procedure) -> bool {
    [Dump::NUMBER, Exports::NUMBER, EXPORT_ALL].contains(&procedure.number)
}

async fn walk(request: &RequestContext<'_>, path: &[u8]) -> fs::Result<FileId> {
    if path.len() > mount::PATH_BYTES_MAX {
        return Err(Error::NameTooLong);
    }
    request.mount(path).await
}

fn exports(table: &ExportTable, results: &mut Message) {
    let mut exports: Vec<&ServedExport> = table.exports.iter().collect();
    exports.sort_by_key(|export| &export.paths[0]);
    let listed = exports.into_iter().map(|export| {
        let names = export.rules.iter().map(|rule| rule.name.as_bytes());
        mount::Export {
            path: export.paths[0].as_os_str().as_bytes(),
            groups: List(names.filter(|name| !name.is_empty()).collect()),
        }
    });
    results.put(&List(listed.collect()));
}

/// Maps an error to one of MOUNT's statuses, which are fewer than those of NFS.
fn status(error: Error) -> Status {
    match error {
        Error::NotFound | Error::Stale => Status::NOENT,
        Error::AccessDenied | Error::NotPermitted => Status::ACCES,
        Error::NotDirectory => Status::NOTDIR,
        Error::NameTooLong => Status::NAMETOOLONG,
        _ => Status::IO,
    }
}

/// EXPORTALL, which in versions 1 and 2 is the same as EXPORT.
const EXPORT_ALL: u32 = 6;
/// The most mounts that are remembered. With the longest paths, DUMP then returns about half a
/// megabyte.
const MOUNTS_MAX: usize = 512;
