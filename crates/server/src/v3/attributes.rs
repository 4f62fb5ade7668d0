//! The procedures that describe a file or its file system.

use flitfs_nfs::v3::{
    Access, AccessOk, Attributes, Capacity, FsInfo, FsInfoOk, FsStat, FsStatOk, GetAttr, PathConf,
    PathConfOk, SetAttr, Status, Time, TransferSizes, Wcc,
};
use flitfs_rpc::PAYLOAD_BYTES_MAX;

use super::reply::{FailureCause, OrFailWith, Reply};
use super::{V3Handler, convert};
use crate::wire;

impl V3Handler<'_, '_> {
    pub(super) async fn get_attr(&self, call: GetAttr) -> Reply<Attributes, ()> {
        let _waiver = self.request.waive_for_mounting(call.object.as_bytes());
        let object = self.resolve(&call.object).await?;
        Ok(convert::attributes(&object.attributes))
    }

    pub(super) async fn set_attr(&self, call: SetAttr) -> Reply<Wcc, Wcc> {
        let target = self.resolve_for_change(&call.object).await?;
        let result = match call.guard {
            Some(ctime) if ctime != convert::time(target.object.attributes.ctime) => {
                Err(Status::NOT_SYNC.into())
            }
            // Another change is running, and may be about to move the ctime that was just compared.
            Some(_) if !target.change.is_first() => Err(Status::JUKEBOX.into()),
            _ => {
                let changes = convert::set_attributes(call.attributes);
                self.request
                    .set_attributes(&target.object, changes)
                    .await
                    .map_err(FailureCause::Fs)
            }
        };
        let wcc = self.wcc(&target).await;
        result.map(|()| wcc).or_fail_with(wcc)
    }

    pub(super) async fn access(&self, call: Access) -> Reply<AccessOk, Option<Attributes>> {
        let (object, attributes) = self.resolve_with_attributes(&call.object).await?;
        let may = self
            .request
            .access(&object)
            .await
            .or_fail_with(attributes)?;
        Ok(AccessOk {
            attributes,
            access: call.access & wire::rights(object.attributes.file_type, may),
        })
    }

    pub(super) async fn fs_stat(&self, call: FsStat) -> Reply<FsStatOk, Option<Attributes>> {
        let (object, attributes) = self.resolve_with_attributes(&call.object).await?;
        let usage = self.request.usage(&object).await.or_fail_with(attributes)?;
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
    }

    pub(super) async fn fs_info(&self, call: FsInfo) -> Reply<FsInfoOk, Option<Attributes>> {
        let _waiver = self.request.waive_for_mounting(call.object.as_bytes());
        let (object, attributes) = self.resolve_with_attributes(&call.object).await?;
        let limits = self
            .request
            .limits(&object)
            .await
            .or_fail_with(attributes)?;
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
            readdir_preferred: wire::LISTING_BYTES_MAX,
            file_bytes_max: limits.file_bytes_max,
            time_delta: Time {
                seconds: limits.time_granularity.as_secs() as u32,
                nanoseconds: limits.time_granularity.subsec_nanos(),
            },
            properties: links | symlinks | FsInfoOk::HOMOGENEOUS | FsInfoOk::CAN_SET_TIME,
        })
    }

    pub(super) async fn path_conf(&self, call: PathConf) -> Reply<PathConfOk, Option<Attributes>> {
        let (object, attributes) = self.resolve_with_attributes(&call.object).await?;
        let limits = self
            .request
            .limits(&object)
            .await
            .or_fail_with(attributes)?;
        Ok(PathConfOk {
            attributes,
            links_max: limits.links_max,
            name_bytes_max: limits.name_bytes_max,
            no_trunc: true,
            chown_restricted: true,
            case_insensitive: limits.is_case_insensitive,
            case_preserving: limits.is_case_preserving,
        })
    }
}

const TRANSFER_SIZES: TransferSizes = TransferSizes {
    max: PAYLOAD_BYTES_MAX as u32,
    preferred: PAYLOAD_BYTES_MAX as u32,
    multiple: 4096,
};
