//! Mounting without privileges, in a user namespace and a mount namespace of our own.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use flitfs_client::escape;
use flitfs_fuse::{Mounted, Options, Session};
use nix::mount::MsFlags;
use rustix::process::{getegid, geteuid};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use super::sys;

/// Moves this process, which must have one thread, into new namespaces, and mounts a FUSE device
/// on `dir` there. The programs that it starts see the mount, and have no capabilities.
pub(super) fn mount(dir: &Path, options: &Options) -> Result<OwnedFd> {
    ensure!(
        !options.allow_other,
        "--allow-other needs fusermount3; ask the administrator to install the package fuse3"
    );
    let unusable = |error: io::Error| {
        anyhow!(
            "there is no working fusermount3, and no mount in a user namespace either: {error}; \
             ask the administrator to install the package fuse3, or to allow user namespaces \
             (sysctl user.max_user_namespaces, kernel.unprivileged_userns_clone and \
             kernel.apparmor_restrict_unprivileged_userns, or a container's seccomp profile)"
        )
    };
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    enter(uid, gid).map_err(unusable)?;
    // The kernel wants the device to be opened in the namespace that mounts it.
    let device = Session::open_device()?;
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    flags.set(MsFlags::MS_RDONLY, options.read_only);
    flags.set(MsFlags::MS_NOEXEC, options.no_exec);
    flags.set(MsFlags::MS_SYNCHRONOUS, options.sync);
    let fd = device.as_raw_fd();
    let data = format!("fd={fd},rootmode=40000,user_id={uid},group_id={gid}");
    let source = Some(&*options.source);
    match nix::mount::mount(source, dir, Some(Mounted::TYPE), flags, Some(&*data)) {
        Err(errno @ (nix::Error::EPERM | nix::Error::EACCES)) => Err(unusable(errno.into())),
        mounted => mounted.with_context(|| format!("cannot mount on {}", escape(dir))),
    }?;
    empty_bounding_set()?;
    Ok(device)
}

/// The user and the group keep their IDs. No others can be mapped without privileges.
fn enter(uid: u32, gid: u32) -> io::Result<()> {
    sys::unshare_user_and_mounts()?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

/// Keeps the programs that we start from gaining capabilities in the namespace, as they would if
/// user 0 ran them or their files had any.
fn empty_bounding_set() -> io::Result<()> {
    for bit in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // The kernel has no more capabilities.
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}
