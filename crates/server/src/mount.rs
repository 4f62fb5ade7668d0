//! The MOUNT protocol (RFC 1813, appendix I).
//!
//! Versions 1 and 2 are served for `showmount`. Their calls are those of version 3, except for MNT,
//! which would return a handle for NFSv2.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flitfs_fs::{self as fs, Error};
use flitfs_nfs::mount::{self, Dump, Exports, Mount, MountEntry, Mounted, Unmount, UnmountAll};
use flitfs_nfs::v3::Status;
use flitfs_nfs::{Outcome, Request};
use flitfs_rpc::server::{Call, Demand};
use flitfs_rpc::{Flavor, Procedure, Refusal};
use flitfs_xdr::{Decoder, List, Message};
use parking_lot::Mutex;

use crate::export::{ExportTable, FileId, RequestContext, ServedExport};

/// Serves MOUNT, and remembers who has mounted what. Only DUMP reads that list, so it need be
/// neither complete nor persistent.
#[derive(Default)]
pub(crate) struct MountService(Mutex<MountList>);

#[derive(Default)]
struct MountList {
    /// By the host and the path that it asked for, which it repeats when it unmounts.
    mounts: BTreeMap<(IpAddr, PathBuf), MountRecord>,
    /// The sum of the records' `bytes`.
    bytes: usize,
}

struct MountRecord {
    /// Where the path has led. DUMP shows this, as mountd does, and so never a made-up name.
    dir: PathBuf,
    count: u32,
    /// What the record counts for against [`LIST_BYTES_MAX`].
    bytes: usize,
}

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
                self.0.lock().remove(client, as_path(path));
            }
            UnmountAll::NUMBER => self.0.lock().remove_host(client),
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
        let (id, dir) = match walk(request, path).await {
            Ok(found) => found,
            Err(error) => {
                let path = path[..path.len().min(mount::PATH_BYTES_MAX)].escape_ascii();
                let hint = request.view.table.advice.cannot_mount;
                request.log_refusal(format_args!("cannot mount \"{path}\": {error}; {hint}"));
                return Outcome::Failed(status(error), ());
            }
        };
        self.0.lock().add(request.client(), as_path(path), dir);
        Outcome::Ok(Mounted {
            handle: request.handle(&id),
            flavors: request
                .flavors(&id)
                .into_iter()
                .map(Flavor::number)
                .collect(),
        })
    }

    fn dump(&self, results: &mut Message) {
        let list = self.0.lock();
        let mounts = list.mounts.iter();
        let distinct =
            BTreeSet::from_iter(mounts.map(|((host, _), it)| (host, it.dir.as_os_str())));
        let named = Vec::from_iter(distinct.iter().map(|(host, dir)| (host.to_string(), dir)));
        let entries = named.iter().map(|(host, dir)| MountEntry {
            host: host.as_bytes(),
            path: dir.as_bytes(),
        });
        results.put(&List(entries.collect()));
    }
}

impl MountList {
    fn add(&mut self, host: IpAddr, path: &Path, dir: PathBuf) {
        let dir_bytes = dir.as_os_str().len();
        let bytes = path.as_os_str().len() + dir_bytes + RECORD_BYTES;
        let key = (host, path.to_owned());
        // Symlinks can lead to a path that is too long for DUMP, whose clients would then reject
        // the whole list.
        let can_be_listed = dir_bytes <= mount::PATH_BYTES_MAX;
        if let Some(record) = self.mounts.get_mut(&key) {
            record.count = record.count.saturating_add(1);
        } else if can_be_listed && self.bytes + bytes <= LIST_BYTES_MAX {
            let count = 1;
            self.mounts.insert(key, MountRecord { dir, count, bytes });
            self.bytes += bytes;
        }
    }

    fn remove(&mut self, host: IpAddr, path: &Path) {
        if let Entry::Occupied(mut entry) = self.mounts.entry((host, path.to_owned())) {
            entry.get_mut().count -= 1;
            if entry.get().count == 0 {
                self.bytes -= entry.remove().bytes;
            }
        }
    }

    fn remove_host(&mut self, host: IpAddr) {
        self.mounts.retain(|(other, _), _| *other != host);
        self.bytes = self.mounts.values().map(|record| record.bytes).sum();
    }
}

/// What a call needs. MNT has the account that `account_of` gives for its path, so that mounts of a
/// stalled export hold up no others.
pub(crate) fn demand(
    procedure: Procedure,
    mut arguments: Decoder<'_>,
    account_of: impl FnOnce(&[u8]) -> Option<u64>,
) -> Demand {
    if is_listing(procedure) {
        return Demand::UNKNOWN;
    }
    let account = match (procedure.number, arguments.decode()) {
        (Mount::NUMBER, Ok(Mount { path })) if path.len() <= mount::PATH_BYTES_MAX => {
            account_of(path)
        }
        _ => None,
    };
    Demand {
        account,
        ..Demand::SMALL
    }
}

/// Whether `procedure` lists the exports or the mounts, as `showmount` asks.
pub(crate) fn is_listing(procedure: Procedure) -> bool {
    [Dump::NUMBER, Exports::NUMBER, EXPORT_ALL].contains(&procedure.number)
}

async fn walk(request: &RequestContext<'_>, path: &[u8]) -> fs::Result<(FileId, PathBuf)> {
    if path.len() > mount::PATH_BYTES_MAX {
        return Err(Error::NameTooLong);
    }
    request.mount(path).await
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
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
/// The bound on the list of mounts, and so on the results of DUMP. With usual paths it allows about
/// 10,000 mounts.
const LIST_BYTES_MAX: usize = 1 << 20;
/// The most that a mount takes in the results of DUMP, besides its path.
const RECORD_BYTES: usize = 64;
