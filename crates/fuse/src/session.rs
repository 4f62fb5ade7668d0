//! A mount, from its start to its end.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::{io, thread};

use flitfs_client::Cause;
use flitfs_client::mount::{Mount, Node};
use fuser::{MountOption, SessionACL};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, statfs};
use rustix::fs::{Access, Mode};
use rustix::io::Errno;
use tokio::sync::watch;
use tracing::warn;

use crate::Options;
use crate::dispatch::Dispatcher;
use crate::mounted::{self, Mounted};
use crate::operations::FileSystem;

/// A directory of a server that is mounted here, always as `nosuid,nodev`.
///
/// Threads of the session read the kernel's requests. Those that need the server go on in the tokio
/// runtime in which the session was made, so that runtime must never block on the mount. End a
/// session with [`Self::close`]. Dropping it frees the mount point, but waits for no data.
///
/// ```no_run
/// use flitfs_client::{Client, Follow, Url};
/// use flitfs_fuse::{Options, Session};
///
/// # async fn mount() -> Result<(), Box<dyn std::error::Error>> {
/// let url = Url::parse("nfs://server/data")?;
/// let mut options = flitfs_client::Options::default();
/// options.hard = true;
/// let client = Client::connect(&url, &options).await?;
/// let root = client.mount().resolve(url.path(), Follow::Yes).await?;
///
/// let session = Session::mount(client.mount(), &root, "data".as_ref(), Options::default())?;
/// session.unmounted().await;
/// session.close().await?;
/// client.close().await;
/// # Ok(())
/// # }
/// ```
pub struct Session {
    fs: Arc<FileSystem>,
    /// `None` if it is somebody else's job to unmount.
    mount_point: Option<Arc<MountPoint>>,
    /// Closes when the threads that read requests have ended.
    running: watch::Receiver<()>,
}

/// Why a directory could not be mounted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MountError {
    /// `/dev/fuse` cannot be opened.
    #[error("cannot open /dev/fuse: {0}")]
    Device(io::Error),
    /// The process may not mount by itself, and there is no `fusermount3` to do it.
    #[error("fusermount3 is not installed")]
    NoHelper,
    /// `fusermount3` may not mount either, as in many containers.
    #[error("fusermount3 is not permitted to mount")]
    HelperUnprivileged,
    /// `/etc/fuse.conf` does not let ordinary users set [`Options::allow_other`].
    #[error("only root may open a mount to other users")]
    AllowOtherRefused,
    /// [`Options::allow_other`] is set, but every call would act as the holder of one key or ticket.
    #[error("other users of this mount would all act as you, with your key or Kerberos ticket")]
    FixedUser,
    /// The user may not write to the mount point, or it is another user's and sticky.
    #[error("the directory is not yours to mount on")]
    NotOwnDirectory,
    /// The mount point is on a FUSE mount that admits only its user, and so not `fusermount3`.
    #[error("the directory is on another FUSE mount, which fusermount3 may not enter")]
    OnPrivateMount,
    /// Any other cause.
    #[error(transparent)]
    Other(#[from] io::Error),
}

impl Session {
    /// Mounts the server's directory `root` on `dir`, through `fusermount3` unless the process may
    /// mount by itself. The mount works when this returns.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn mount(
        mount: &Mount,
        root: &Node,
        dir: &Path,
        options: Options,
    ) -> Result<Self, MountError> {
        if options.allow_other && mount.has_fixed_user() {
            return Err(MountError::FixedUser);
        }
        Self::open_device()?;
        let dir = dir.canonicalize()?;
        if !dir.is_dir() {
            return Err(io::Error::from(Errno::NOTDIR).into());
        }
        let config = config(&options);
        let fs = file_system(mount, root, options)?;
        let kernel = fuser::Session::new(Dispatcher::new(fs.clone()), &dir, &config);
        let kernel = kernel.map_err(|error| diagnose(error, &dir))?;
        let mounted = Mounted::at(&dir)?;
        let mount_point = MountPoint {
            mounted: mounted.ok_or_else(|| io::Error::other("it was unmounted at once"))?,
            device: kernel.as_fd().try_clone_to_owned()?,
        };
        Ok(Self::start(fs, kernel, Some(Arc::new(mount_point)))?)
    }

    /// Serves `root` on a [device](Self::open_device) that has been mounted already, for example by
    /// a process in another namespace. Whoever mounted it chose the mount's flags, and unmounts it.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn serve(
        mount: &Mount,
        root: &Node,
        device: OwnedFd,
        options: Options,
    ) -> Result<Self, MountError> {
        let config = config(&options);
        let fs = file_system(mount, root, options)?;
        let dispatcher = Dispatcher::new(fs.clone());
        let kernel = fuser::Session::from_fd(dispatcher, device, config.acl, config)?;
        Ok(Self::start(fs, kernel, None)?)
    }

    /// Opens `/dev/fuse`, for a caller that mounts by itself.
    pub fn open_device() -> Result<OwnedFd, MountError> {
        let device = File::options().read(true).write(true).open("/dev/fuse");
        device.map(OwnedFd::from).map_err(MountError::Device)
    }

    /// The entry in the mount table, if the session was made by [`Self::mount`].
    pub fn mounted(&self) -> Option<&Mounted> {
        self.mount_point.as_ref().map(|it| &it.mounted)
    }

    /// Returns once somebody has unmounted the directory, and no process uses it any more.
    pub async fn unmounted(&self) {
        // Nothing is ever sent, so this ends only when the channel closes.
        _ = self.running.clone().changed().await;
    }

    /// Frees the mount point, and saves all that was written, also to files that are still open or
    /// mapped. With a hard client, it waits for the server for as long as that takes.
    ///
    /// Close the client next. What programs then still write through their open files fails.
    ///
    /// # Errors
    ///
    /// If data could not be saved, now or earlier, and no write(2) or fsync(2) has told of that.
    pub async fn close(self) -> Result<(), Cause> {
        if let Some(mount_point) = self.mount_point.clone() {
            // The kernel may send requests before it lets go.
            _ = tokio::task::spawn_blocking(move || mount_point.free()).await;
        }
        self.fs.finish().await
    }

    fn start(
        fs: Arc<FileSystem>,
        kernel: fuser::Session<Dispatcher>,
        mount_point: Option<Arc<MountPoint>>,
    ) -> io::Result<Self> {
        fs.notifier.get_or_init(|| kernel.notifier());
        let (is_running, running) = watch::channel(());
        thread::Builder::new().name("fuse".into()).spawn(move || {
            if let Err(error) = kernel.run() {
                warn!("cannot read the kernel's requests: {error}");
            }
            drop(is_running);
        })?;
        Ok(Self {
            fs,
            mount_point,
            running,
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(mount_point) = &self.mount_point {
            mount_point.free();
        }
    }
}

/// Where a session is mounted.
struct MountPoint {
    mounted: Mounted,
    device: OwnedFd,
}

impl MountPoint {
    /// Detaches what is left of the mount, and never a later mount that is in its place.
    fn free(&self) {
        let mounts = self.mounted.with_bind_mounts().unwrap_or_default();
        for mount in mounts.iter().rev() {
            // While the kernel is connected, the device number is ours. An aborted connection
            // leaves a dead mount.
            if (self.is_connected() || mount.is_dead())
                && let Err(error) = mount.detach()
                && self
                    .mounted
                    .with_bind_mounts()
                    .is_ok_and(|left| left.contains(mount))
            {
                let dir = flitfs_client::escape(&mount.dir);
                warn!("cannot unmount {dir}: {error}");
            }
        }
    }

    fn is_connected(&self) -> bool {
        let mut device = [PollFd::new(self.device.as_fd(), PollFlags::empty())];
        poll(&mut device, PollTimeout::ZERO) != Ok(1)
    }
}

fn file_system(mount: &Mount, root: &Node, options: Options) -> io::Result<Arc<FileSystem>> {
    if !root.metadata.is_dir() {
        return Err(Errno::NOTDIR.into());
    }
    Ok(FileSystem::new(mount.clone(), root, options))
}

fn config(options: &Options) -> fuser::Config {
    let mut config = fuser::Config::default();
    let flags = &mut config.mount_options;
    flags.push(MountOption::FSName(options.source.clone()));
    flags.push(MountOption::Subtype("flitfs".into()));
    flags.extend([MountOption::NoSuid, MountOption::NoDev]);
    flags.extend(options.read_only.then_some(MountOption::RO));
    flags.extend(options.no_exec.then_some(MountOption::NoExec));
    flags.extend(options.sync.then_some(MountOption::Sync));
    if options.allow_other {
        config.acl = SessionACL::All;
    }
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    config.n_threads = Some(cores.min(READER_THREADS_MAX));
    config
}

/// Finds the cause of a failure to mount. If `fusermount3` failed, all that fuser gives us is the
/// message that it printed.
fn diagnose(error: io::Error, dir: &Path) -> MountError {
    let message = error.to_string();
    let is_helpers = error.raw_os_error().is_none() && message.contains("fusermount");
    if message.contains("user_allow_other") {
        MountError::AllowOtherRefused
    } else if error.kind() == io::ErrorKind::NotFound && mounted::helper(dir).is_none() {
        MountError::NoHelper
    } else if !may_mount_on(dir) {
        MountError::NotOwnDirectory
    } else if is_helpers && message.contains("Operation not permitted") {
        MountError::HelperUnprivileged
    } else if is_helpers && message.contains("Permission denied") && is_on_fuse(dir) {
        MountError::OnPrivateMount
    } else if is_helpers {
        let message = flitfs_client::escape(message.trim_end());
        io::Error::other(message.to_string()).into()
    } else {
        error.into()
    }
}

/// Whether `fusermount3` would let this user mount on `dir`. Root may mount anywhere.
fn may_mount_on(dir: &Path) -> bool {
    let user = rustix::process::geteuid();
    let is_sticky_and_foreign = fs::metadata(dir)
        .is_ok_and(|it| it.mode() & Mode::SVTX.bits() != 0 && it.uid() != user.as_raw());
    user.is_root() || (rustix::fs::access(dir, Access::WRITE_OK).is_ok() && !is_sticky_and_foreign)
}

fn is_on_fuse(dir: &Path) -> bool {
    statfs(dir).is_ok_and(|it| it.filesystem_type() == FUSE_SUPER_MAGIC)
}

/// The most threads that read the kernel's requests. There is at most one for each core.
const READER_THREADS_MAX: usize = 4;
