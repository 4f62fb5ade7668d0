//! NFS versions 4.1 (RFC 8881) and 4.2 (RFC 7862).
//!
//! From the bottom up: a `compound` is sent in one of the `slots` of a `session`. A `lease` is the
//! client ID with its present session and its opens and locks, and survives restarts of the server.
//! The `backchannel` answers the server's callbacks, and takes recalled `delegations` out of use.
//! A [`Mount`] has the operations, which are in `directory`, `file`, `acl` and `xattr`.

mod acl;
mod attributes;
mod backchannel;
mod chunk_checks;
mod compound;
mod delegations;
mod directory;
mod file;
mod lease;
mod secinfo;
mod session;
mod slots;
mod xattr;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use compound::{Compound, CompoundReply, PROCEDURE};
use flitfs_nfs::v4::{self, Bitmap, Status};
use flitfs_rpc::Flavor;
pub(crate) use lease::delegation::HeldDelegation;
pub(crate) use lease::open::{LazyOpen, OpenRef};
pub(crate) use lease::open_state::LockOwnerId;
pub(crate) use lease::renewal::RenewedLease;
pub(crate) use secinfo::check_security;

use crate::connection::Connection;
use crate::credential::Credential;
use crate::model::{Export, Handle, Limits, SetAttributes};
use crate::{Capacity, Cause, Metadata, Usage, path};

impl Connection {
    /// Whether this port serves a minor version of NFSv4.
    pub async fn serves_minor_version(&self, minor_version: u32) -> Result<bool, Cause> {
        let empty = Compound::new();
        let call = empty.encode(minor_version, None);
        match self
            .send_as(&self.credential, PROCEDURE, &call, empty.reply_size())
            .await
        {
            // rclone ignores the version of a call, and so answers a COMPOUND as an NFSv3 GETATTR.
            Ok(reply) => Ok(CompoundReply::new(reply, self, 0)
                .is_ok_and(|answer| answer.status != Some(Status::MINOR_VERS_MISMATCH))),
            Err(flitfs_rpc::Error::Refused(_)) => Ok(false),
            Err(error) => Err(Cause::Rpc(error)),
        }
    }
}

/// The calls on one export.
#[derive(Clone)]
pub(crate) struct Mount {
    pub(crate) lease: RenewedLease,
    pub(crate) credential: Credential,
    pub(crate) export: Arc<Export>,
    pub(crate) limits: Limits,
    /// The attributes that the server knows, and those that an exclusive create can set.
    supported: Bitmap,
    exclusive_settable: Bitmap,
    /// The server's `@domain`, if owners must be sent to it by name.
    domain: Option<Arc<[u8]>>,
}

impl Mount {
    /// Takes the directory at `path` in the server's name space as the export.
    pub(crate) async fn new(lease: RenewedLease, path: &Path) -> Result<Self, Cause> {
        let names: Vec<_> = path::names(path).collect();
        let channel = lease.session().await?.channel;
        let mut runs = names.chunks(channel.operations_max as usize - 4);
        let mut walk = Compound::new().then(&v4::PutRootFh);
        let answer = loop {
            for name in runs.next().unwrap_or_default() {
                walk = walk.then(&v4::Lookup(name));
            }
            let answer = lease.call(walk.then_getfh_getattr(CAPABILITIES)).await?;
            if answer.status == Some(Status::WRONGSEC) {
                check_security(&lease, path).await?;
            }
            if runs.len() == 0 {
                break answer;
            }
            walk = Compound::at(answer.results()?.take::<v4::GetFh>()?);
        };
        let mut results = answer.results()?;
        let root = results.take::<v4::GetFh>()?;
        let found = results.take::<v4::GetAttr>()?;
        if let Some(seconds) = found.lease_time {
            lease.set_period(Duration::from_secs(seconds.into()));
        }
        let limit = |data_bytes: Option<u64>, message_bytes: u32| {
            let room = (message_bytes as usize).saturating_sub(session::HEADERS_BYTES_MAX);
            data_bytes.map_or(room, |bytes| room.min(bytes as usize))
        };
        let limits = Limits::new(
            limit(found.maxread, channel.response_bytes_max),
            limit(found.maxwrite, channel.request_bytes_max),
        )?;
        let supported = found.supported_attrs.unwrap_or(Bitmap::EMPTY);
        let exclusive_settable = found.suppattr_exclcreat.unwrap_or(Bitmap::EMPTY);
        // Under Kerberos, nfsd takes no numeric owners (RFC 8881 §5.9).
        let is_kerberos = matches!(lease.connection.security.flavor(), Flavor::Kerberos(_));
        let domain = attributes::domain(found.owner)
            .filter(|_| is_kerberos)
            .map(Arc::from);
        let path = path.into();
        Ok(Self {
            credential: lease.connection.credential.clone(),
            lease,
            export: Arc::new(Export {
                path,
                root,
                nested: Vec::new(),
            }),
            limits,
            supported,
            exclusive_settable,
            domain,
        })
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.lease.connection
    }

    /// Makes a call with this mount's credential.
    fn call(&self, call: Compound) -> impl Future<Output = Result<CompoundReply<'_>, Cause>> {
        self.lease.call(call.with_credential(&self.credential))
    }

    pub(crate) async fn metadata(&self, file: Handle) -> Result<Metadata, Cause> {
        let call = Compound::at(file).then_getattr(attributes::METADATA);
        self.call(call).await?.results()?.take_metadata()
    }

    fn to_set(&self, to: SetAttributes) -> attributes::ToSet {
        attributes::ToSet::new(to, self.domain.as_deref())
    }

    pub(crate) async fn set_attributes(
        &self,
        file: Handle,
        to: SetAttributes,
    ) -> Result<Option<Metadata>, Cause> {
        let call = Compound::at(file).then_once(&self.to_set(to).operation());
        let answer = self.call(call.then_getattr(attributes::METADATA)).await?;
        let mut results = answer.results()?;
        results.take::<v4::SetAttr>()?;
        let after = results.take::<v4::GetAttr>().ok();
        let after = after.filter(|after| after.mode.is_some());
        Ok(after.and_then(|after| attributes::metadata(&after)))
    }

    pub(crate) async fn access(&self, file: Handle, wanted: u32) -> Result<u32, Cause> {
        let call = Compound::at(file).then(&v4::Access(wanted));
        let answer = self.call(call).await?;
        Ok(answer.results()?.take::<v4::Access>()?.access)
    }

    pub(crate) async fn access_with_metadata(
        &self,
        file: Handle,
        wanted: u32,
    ) -> Result<(u32, Metadata), Cause> {
        let call = Compound::at(file).then_access_getattr(wanted);
        self.call(call).await?.results()?.take_access_metadata()
    }

    pub(crate) async fn usage(&self, file: Handle) -> Result<Usage, Cause> {
        let answer = self
            .call(Compound::at(file).then_getattr(Bitmap::USAGE))
            .await?;
        let found = answer.results()?.take::<v4::GetAttr>()?;
        let [bytes, files] = [
            [found.space_total, found.space_free, found.space_avail],
            [found.files_total, found.files_free, found.files_avail],
        ]
        .map(|counts| {
            let [total, free, available] = counts.map(Option::unwrap_or_default);
            Capacity {
                total,
                free,
                available,
            }
        });
        Ok(Usage { bytes, files })
    }
}

const CAPABILITIES: Bitmap = Bitmap::of(&[
    Bitmap::SUPPORTED_ATTRS,
    Bitmap::LEASE_TIME,
    Bitmap::MAXREAD,
    Bitmap::MAXWRITE,
    Bitmap::OWNER,
    Bitmap::SUPPATTR_EXCLCREAT,
]);
