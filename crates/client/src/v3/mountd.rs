//! Finding the MOUNT service, and through it the export that holds a path.

use std::cmp::Reverse;
use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use flitfs_nfs::v3::Status;
use flitfs_nfs::{Outcome, mount, rpcbind};
use flitfs_rpc::client::ReplySize;
use flitfs_rpc::{self as rpc, Flavor, PAYLOAD_BYTES_MAX, Refusal};
use flitfs_xdr::List;
use tracing::debug;

use super::call::{from_status, small_reply};
use super::from_v3_handle;
use crate::connection::{Connection, decode};
use crate::dial::Dialer;
use crate::model::Export;
use crate::task::within;
use crate::{Cause, Version};

/// A connection to the MOUNT service.
pub struct Mountd {
    pub(super) connection: Connection,
    /// The TCP port of the service.
    pub port: u16,
}

/// An export as the server lists it.
#[derive(Debug)]
#[non_exhaustive]
pub struct ListedExport {
    /// The path on the server.
    pub path: PathBuf,
    /// Who may mount it, in the server's own notation. An empty list means everyone.
    pub clients: Vec<OsString>,
}

/// Gets the export that holds `path`. `nfs` is a TCP connection to the dialer's server.
///
/// The export is unmounted at once. Its handle stays valid, and the server lists no mount however
/// the client ends.
pub(crate) async fn mount(dialer: &Dialer, nfs: &Connection, path: &Path) -> Result<Export, Cause> {
    let mountd = Mountd::find(dialer, nfs).await?;
    let listed = mountd.exports().await?;
    let mut export = mountd.mount(&listed, path).await?;
    let below = |other: &PathBuf| other.starts_with(&export.path) && *other != export.path;
    let paths = listed.into_iter().map(|other| other.path);
    export.nested = paths.filter(below).collect();
    if let Err(cause) = within(UNMOUNT_TIMEOUT, mountd.unmount(&export)).await {
        debug!("the server may still list our mount: {cause}");
    }
    Ok(export)
}

impl Mountd {
    /// Connects to the MOUNT service of the server that `nfs` leads to. The NFS port is asked
    /// first: if that answers, it is surely the right server, whereas the host's rpcbind may speak
    /// for another, or sit behind a filter.
    ///
    /// Another port has no TLS. A client with a key never uses one, and a client with certificates
    /// only if its options name the port or version 3.
    pub async fn find(dialer: &Dialer, nfs: &Connection) -> Result<Self, Cause> {
        let has_keys = dialer.security.has_keys();
        let wants_v3 = dialer.options.nfs_version == Some(Version::V3);
        let may_leave = !dialer.security.has_tls() || wants_v3 && !has_keys;
        let port = match dialer.options.mount_port.filter(|_| !has_keys) {
            Some(port) => port,
            None => match nfs.send(&mount::Null, small_reply()).await {
                Ok(_) => {
                    return Ok(Self {
                        connection: nfs.clone(),
                        port: dialer.addr.port(),
                    });
                }
                Err(rpc::Error::Refused(_)) if may_leave => registered_port(dialer).await?,
                Err(rpc::Error::Refused(_)) => return Err(Cause::NoMountService),
                Err(error) => return Err(error_cause(nfs, error)),
            },
        };
        let connection = dialer.tcp(port).await?;
        Ok(Self { connection, port })
    }

    /// The exports that the server lists.
    pub async fn exports(&self) -> Result<Vec<ListedExport>, Cause> {
        let size = ReplySize::new(PAYLOAD_BYTES_MAX);
        let reply = match self.connection.send(&mount::Exports, size).await {
            Err(rpc::Error::Refused(Refusal::ProcedureUnavailable)) => return Ok(Vec::new()),
            reply => reply.map_err(|error| error_cause(&self.connection, error))?,
        };
        let List(exports) = decode::<List<mount::Export>>(&reply)?;
        let listed = exports.iter().map(|export| ListedExport {
            path: path_from(export.path),
            clients: export
                .groups
                .0
                .iter()
                .map(|name| OsStr::from_bytes(name).into())
                .collect(),
        });
        Ok(listed.filter(|export| export.path.is_absolute()).collect())
    }

    /// Mounts the export that holds `path`.
    pub async fn mount(&self, listed: &[ListedExport], path: &Path) -> Result<Export, Cause> {
        let mountd = &self.connection;
        let listed: Vec<_> = listed.iter().map(|export| export.path.clone()).collect();
        let mut holding: Vec<_> = listed.iter().filter(|e| path.starts_with(e)).collect();
        holding.sort_by_key(|export| Reverse(export.components().count()));

        // An outer export shows only the mount point of an inner one, so it is no substitute.
        if let Some(&export) = holding.first() {
            return try_mount(mountd, export)
                .await?
                .map_err(|status| match status {
                    Status::ACCES | Status::PERM => Cause::ExportRefused {
                        export: export.clone(),
                        privileged: mountd.rpc.has_privileged_port(),
                    },
                    status => from_status(status),
                });
        }
        // A server need not list its exports, and may know one by another path.
        let mut prefix = PathBuf::new();
        for step in path.components().take_while(|c| *c != Component::ParentDir) {
            prefix.push(step);
            if prefix.as_os_str().len() <= mount::PATH_BYTES_MAX
                && let Ok(export) = try_mount(mountd, &prefix).await?
            {
                return Ok(export);
            }
        }
        Err(Cause::NotExported(listed))
    }

    pub(super) async fn unmount(&self, export: &Export) -> Result<(), Cause> {
        let path = export.path.as_os_str().as_bytes();
        let request = mount::Unmount { path };
        let unmounted = self.connection.send(&request, small_reply()).await;
        unmounted.map(drop).map_err(Cause::Rpc)
    }
}

async fn registered_port(dialer: &Dialer) -> Result<u16, Cause> {
    match within(
        RPCBIND_TIMEOUT,
        ask_rpcbind(dialer, mount::PROGRAM, mount::VERSION),
    )
    .await
    {
        Ok(Some(port)) => {
            debug!("rpcbind says that MOUNT is on port {port}");
            return Ok(port);
        }
        Ok(None) => debug!("rpcbind knows of no MOUNT service"),
        Err(cause) => debug!("rpcbind: {cause}"),
    }
    Err(Cause::NoMountService)
}

/// The TCP port on which the server's rpcbind says that a version of a program is served.
pub async fn ask_rpcbind(
    dialer: &Dialer,
    program: u32,
    version: u32,
) -> Result<Option<u16>, Cause> {
    let connection = dialer.tcp(rpcbind::PORT).await?;
    // Version 2 of rpcbind is everywhere, but knows only IPv4.
    let port = if let SocketAddr::V4(_) = dialer.addr {
        let query = rpcbind::GetPort::tcp(program, version);
        let reply = connection
            .send(&query, small_reply())
            .await
            .map_err(Cause::Rpc)?;
        decode::<u32>(&reply)?.try_into().ok()
    } else {
        let query = rpcbind::GetAddr::<3>::new(program, version, "tcp6");
        let reply = connection
            .send(&query, small_reply())
            .await
            .map_err(Cause::Rpc)?;
        decode::<rpcbind::UniversalAddress>(&reply)?.port()
    };
    Ok(port.filter(|&port| port != 0))
}

pub(super) async fn try_mount(
    mountd: &Connection,
    path: &Path,
) -> Result<Result<Export, Status>, Cause> {
    let request = mount::Mount {
        path: path.as_os_str().as_bytes(),
    };
    let reply = mountd.send(&request, small_reply()).await;
    let reply = reply.map_err(|error| error_cause(mountd, error))?;
    let mounted = match decode::<Outcome<mount::Mounted>>(&reply)? {
        Outcome::Ok(mounted) => mounted,
        Outcome::Failed(status, ()) => return Ok(Err(status)),
    };
    let used = mountd.security.flavor();
    let is_listed = |flavor: &Flavor| mounted.flavors.contains(&flavor.number());
    // An export that accepts AUTH_NONE takes the calls of AUTH_SYS too, as those of nobody.
    let is_accepted = is_listed(&used) || used == Flavor::Sys && is_listed(&Flavor::None);
    if !is_accepted && !mounted.flavors.is_empty() {
        let known = |&number: &u32| Flavor::ALL.into_iter().find(|it| it.number() == number);
        let accepted = mounted.flavors.iter().filter_map(known).collect();
        return Err(Cause::WrongSecurity { used, accepted });
    }
    Ok(Ok(Export {
        path: path.components().collect(),
        root: from_v3_handle(mounted.handle),
        nested: Vec::new(),
    }))
}

fn error_cause(connection: &Connection, error: rpc::Error) -> Cause {
    match error {
        rpc::Error::Refused(Refusal::ProgramUnavailable | Refusal::ProgramMismatch { .. }) => {
            Cause::NoMountService
        }
        error => connection.first_call_cause(Cause::Rpc(error)),
    }
}

pub(super) fn path_from(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(3);
const RPCBIND_TIMEOUT: Duration = Duration::from_secs(3);
