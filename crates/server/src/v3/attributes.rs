//! The procedures that describe a file or its file system.

use flitfs_fs::FileSystem;
use flitfs_nfs::v3::{
    Access, AccessOk, Attributes, Capacity, FsInfo, FsInfoOk, FsStat, FsStatOk, GetAttr, PathConf,
    PathConfOk, SetAttr, Status, Time, TransferSizes, Wcc,
};
use flitfs_rpc::PAYLOAD_BYTES_MAX;

use super::reply::{self, Cause, Reply};
use super::{Handler, convert, listing};

impl<F: FileSystem> Handler<'_, '_, F> {
    pub(super) fn get_attr(&self, call: GetAttr) -> Reply<Attributes, ()> {
        Ok(convert::attributes(&self.resolve(&call.object)?.attributes))
    }

    pub(super) fn set_attr(&self, call: SetAttr) -> Reply<Wcc, Wcc> {
        let target = self.target(&call.object)?;
        let result = match call.guard {
            Some(ctime) if ctime != convert::time(target.object.attributes.ctime) => {
                Err(Status::NOT_SYNC.into())
            }
            // The change that is under way may be about to move ctime.
            Some(_) if !target.change.is_first() => Err(Status::JUKEBOX.into()),
            _ => {
                let changes = convert::set_attributes(call.attributes);
                self.actor
                    .set_attributes(&target.object, changes)
                    .map_err(Cause::Fs)
            }
        };
        Ok(reply::with_body(result, self.wcc(&target))?.1)
    }

    pub(super) fn access(&self, call: Access) -> Reply<AccessOk, Option<Attributes>> {
        self.inspect(&call.object, |object, attributes| {
            let may = self.actor.access(object)?;
            Ok(AccessOk {
                attributes,
                access: call.access & convert::rights(object.attributes.file_type, may),
            })
        })
    }

    pub(super) fn fs_stat(&self, call: FsStat) -> Reply<FsStatOk, Option<Attributes>> {
        self.inspect(&call.object, |object, attributes| {
            let usage = self.actor.usage(object)?;
            Ok(FsStatOk {
                attributes,
                bytes: Capacity {
                    total: usage.bytes_total,
                    free: usage.bytes_free,
                    available: usage.bytes_available,
                },
                files: Capacity {
                    total: usage.files_total,
                    free: usage.files_free,
                    available: usage.files_available,
                },
                invariant_seconds: 0,
            })
        })
    }

    pub(super) fn fs_info(&self, call: FsInfo) -> Reply<FsInfoOk, Option<Attributes>> {
        self.inspect(&call.object, |object, attributes| {
            let limits = self.actor.limits(object)?;
            let links = if limits.has_links { FsInfoOk::LINK } else { 0 };
            let symlinks = if limits.has_symlinks {
                FsInfoOk::SYMLINK
            } else {
                0
            };
            Ok(FsInfoOk {
                attributes,
                read: TRANSFER_SIZES,
                write: TRANSFER_SIZES,
                readdir_preferred: listing::BYTES_MAX,
                file_bytes_max: limits.file_bytes_max,
                time_delta: Time {
                    seconds: limits.time_granularity.as_secs() as u32,
                    nanoseconds: limits.time_granularity.subsec_nanos(),
                },
                properties: links | symlinks | FsInfoOk::HOMOGENEOUS | FsInfoOk::CAN_SET_TIME,
            })
        })
    }

    pub(super) fn path_conf(&self, call: PathConf) -> Reply<PathConfOk, Option<Attributes>> {
        self.inspect(&call.object, |object, attributes| {
            let limits = self.actor.limits(object)?;
            Ok(PathConfOk {
                attributes,
                links_max: limits.links_max,
                name_bytes_max: limits.name_bytes_max,
                no_trunc: true,
                chown_restricted: true,
                case_insensitive: limits.is_case_insensitive,
                case_preserving: limits.is_case_preserving,
            })
        })
    }
}

const TRANSFER_SIZES: TransferSizes = TransferSizes {
    max: PAYLOAD_BYTES_MAX as u32,
    preferred: PAYLOAD_BYTES_MAX as u32,
    multiple: 4096,
};
