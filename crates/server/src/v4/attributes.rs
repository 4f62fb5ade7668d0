//! The values of attributes (RFC 8881 §5).

use flitfs_fs as fs;
use flitfs_nfs::v4::{Attributes, Bitmap, ChangeKind, Device, Fsid, NfsStat, Owner, Status, Time};
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use flitfs_xdr::Encode;

use super::{Compound, OpReply, acl, convert};
use crate::export::FileId;

impl Compound<'_> {
    /// The attributes of the call's minor version. A file system may lack `acl`.
    pub(super) fn supported_attributes(&self) -> Bitmap {
        match self.minor_version {
            0 => Bitmap::KNOWN - SINCE_4_2 - SINCE_4_1,
            1 => Bitmap::KNOWN - SINCE_4_2,
            _ => Bitmap::KNOWN,
        }
    }

    /// The values of the supported attributes among those `asked`, for a file whose attributes have
    /// just been read.
    pub(super) async fn describe(
        &self,
        id: &FileId,
        file: &fs::Attributes,
        asked: Bitmap,
    ) -> OpReply<Attributes<'static>> {
        let mask = asked & self.supported_attributes();
        ensure_readable(mask)?;
        let mut values = self.own_attributes(id, file);
        if mask.contains(Bitmap::FILEHANDLE) {
            values.filehandle = Some(self.handle(id));
        }
        if mask.contains(Bitmap::MOUNTED_ON_FILEID) {
            values.mounted_on_fileid = Some(self.request.mounted_on_fileid(id, file).await?);
        }
        if mask.intersects(Bitmap::USAGE | LIMITS) {
            Box::pin(self.describe_file_system(id, mask, &mut values)).await?;
        }
        if mask.contains(Bitmap::ACL) {
            values.acl = Some(Box::pin(self.acl(id)).await?);
        }
        values.retain(mask);
        Ok(values)
    }

    /// Estimates the encoded size of what [`Self::describe`] returns for a file like this one.
    pub(super) fn described_bytes(
        &self,
        id: &FileId,
        file: &fs::Attributes,
        asked: Bitmap,
    ) -> usize {
        let mut values = self.own_attributes(id, file);
        values.filehandle = Some(self.handle(id));
        values.mounted_on_fileid = Some(file.fileid);
        values.retain(asked & self.supported_attributes());
        let acl_bytes = usize::from(asked.contains(Bitmap::ACL)) * PLAIN_ACL_BYTES;
        values.to_message().len() + acl_bytes
    }

    async fn describe_file_system(
        &self,
        id: &FileId,
        mask: Bitmap,
        values: &mut Attributes<'static>,
    ) -> OpReply {
        let object = self.resolve(*id).await?;
        if mask.intersects(Bitmap::USAGE) {
            put_usage(values, self.request.usage(&object).await?);
        }
        if mask.intersects(LIMITS) {
            let limits = self.request.limits(&object).await?;
            put_limits(values, limits);
            put_support(values, self.supported_attributes(), limits.has_acls);
        }
        Ok(())
    }

    /// The attributes that need no I/O: the file's own, and those that are the same for all files.
    fn own_attributes(&self, id: &FileId, file: &fs::Attributes) -> Attributes<'static> {
        Attributes {
            kind: Some(convert::file_type(file.file_type)),
            change: Some(self.request.change_attribute(id, file)),
            size: Some(file.size),
            fsid: Some(Fsid {
                major: file.fsid,
                minor: 0,
            }),
            fileid: Some(file.fileid),
            mode: Some(file.mode),
            numlinks: Some(file.links),
            owner: Some(Owner::Id(file.uid)),
            owner_group: Some(Owner::Id(file.gid)),
            rawdev: Some(Device {
                major: file.device.major,
                minor: file.device.minor,
            }),
            space_used: Some(file.used),
            time_access: Some(convert::time(file.atime)),
            time_create: file.btime.map(convert::time),
            time_metadata: Some(convert::time(file.ctime)),
            time_modify: Some(convert::time(file.mtime)),
            ..self.fixed_attributes()
        }
    }

    fn fixed_attributes(&self) -> Attributes<'static> {
        Attributes {
            lease_time: Some(self.v4.state.lease().as_secs() as u32),
            rdattr_error: Some(NfsStat(Ok(()))),
            fh_expire_type: Some(0),
            unique_handles: Some(true),
            named_attr: Some(false),
            cansettime: Some(true),
            chown_restricted: Some(true),
            homogeneous: Some(true),
            no_trunc: Some(true),
            maxread: Some(PAYLOAD_BYTES_MAX as u64),
            maxwrite: Some(PAYLOAD_BYTES_MAX as u64),
            clone_blksize: Some(CLONE_BLOCK_BYTES),
            change_attr_type: Some(ChangeKind::Undefined),
            ..Attributes::default()
        }
    }
}

pub(super) fn ensure_readable(mask: Bitmap) -> Result<(), Status> {
    if mask.intersects(convert::WRITE_ONLY) {
        return Err(Status::INVAL);
    }
    Ok(())
}

fn put_usage(values: &mut Attributes, usage: fs::Usage) {
    values.files_avail = Some(usage.files_available);
    values.files_free = Some(usage.files_free);
    values.files_total = Some(usage.files_total);
    values.space_avail = Some(usage.bytes_available);
    values.space_free = Some(usage.bytes_free);
    values.space_total = Some(usage.bytes_total);
}

fn put_limits(values: &mut Attributes, limits: fs::Limits) {
    values.maxfilesize = Some(limits.file_bytes_max);
    values.maxlink = Some(limits.links_max);
    values.maxname = Some(limits.name_bytes_max);
    values.xattr_support = Some(limits.has_xattrs);
    values.link_support = Some(limits.has_links);
    values.symlink_support = Some(limits.has_symlinks);
    values.case_insensitive = Some(limits.is_case_insensitive);
    values.case_preserving = Some(limits.is_case_preserving);
    values.time_delta = Some(Time {
        seconds: limits.time_granularity.as_secs().cast_signed(),
        nanoseconds: limits.time_granularity.subsec_nanos(),
    });
}

fn put_support(values: &mut Attributes, of_version: Bitmap, has_acls: bool) {
    let (supported, acl_kinds) = if has_acls {
        (of_version, acl::SUPPORTED_KINDS)
    } else {
        (of_version - Bitmap::ACL, 0)
    };
    values.supported_attrs = Some(supported);
    values.suppattr_exclcreat = Some(convert::EXCLUSIVE & supported);
    values.aclsupport = Some(acl_kinds);
}

/// The attributes that depend on the file system's limits.
const LIMITS: Bitmap = Bitmap::of(&[
    Bitmap::SUPPORTED_ATTRS,
    Bitmap::SUPPATTR_EXCLCREAT,
    Bitmap::ACLSUPPORT,
    Bitmap::MAXFILESIZE,
    Bitmap::MAXLINK,
    Bitmap::MAXNAME,
    Bitmap::LINK_SUPPORT,
    Bitmap::SYMLINK_SUPPORT,
    Bitmap::CASE_INSENSITIVE,
    Bitmap::CASE_PRESERVING,
    Bitmap::TIME_DELTA,
    Bitmap::XATTR_SUPPORT,
]);
const SINCE_4_1: Bitmap = Bitmap::SUPPATTR_EXCLCREAT;
const SINCE_4_2: Bitmap = Bitmap::of(&[
    Bitmap::CLONE_BLKSIZE,
    Bitmap::CHANGE_ATTR_TYPE,
    Bitmap::MODE_UMASK,
    Bitmap::XATTR_SUPPORT,
]);
/// An ACL of `OWNER@`, `GROUP@` and `EVERYONE@`, as most files have.
const PLAIN_ACL_BYTES: usize = 4 + 24 + 24 + 28;
/// The usual block size of XFS and btrfs. A file system with larger blocks refuses a range that is
/// not aligned to them.
const CLONE_BLOCK_BYTES: u32 = 4096;
