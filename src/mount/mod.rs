//! `flitfs mount` and `flitfs unmount`.
//!
//! A mount is served by its `daemon`. With `--foreground` that is the process that the user
//! started. Otherwise it is a child, which tells its parent over a `channel` when the mount works.
//! The parent then exits, or stays as the `supervisor` of a command.

mod args;
mod channel;
mod control;
mod daemon;
pub(crate) mod fstab;
mod log;
mod namespace;
mod supervisor;
mod sys;
pub(crate) mod unmount;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
pub(crate) use args::Args;
use daemon::Lifetime;
use flitfs_client::escape;
use flitfs_fuse::{Mounted, Session};
use nix::unistd::ForkResult;
use rustix::io::Errno;
use supervisor::Supervisor;

use crate::shell;

pub(crate) fn run(mut args: Args) -> Result<()> {
    let dir = mount_point(&args.dir);
    args.dir = dir.with_context(|| format!("cannot mount on {}", escape(&args.dir)))?;
    // This is found out before the wait for a server.
    Session::open_device()?;
    let caller = sys::SignalState::take_over()?;
    if args.foreground && args.command.is_empty() {
        return daemon::run(&args, Lifetime::Foreground);
    }
    let (to_daemon, to_parent) = channel::pair()?;
    match sys::fork().context("cannot start the mount's process")? {
        ForkResult::Child => {
            drop(to_daemon);
            if args.command.is_empty() {
                daemon::run(&args, Lifetime::Background(to_parent))
            } else {
                daemon::run(&args, Lifetime::Command(to_parent))
            }
        }
        ForkResult::Parent { child } => {
            drop(to_parent);
            Supervisor::new(&args, child, to_daemon).run(caller)
        }
    }
}

/// The absolute path of `dir`, if it is a directory that is free to be mounted on.
fn mount_point(dir: &Path) -> Result<PathBuf> {
    match Mounted::at(dir) {
        Ok(None) => {}
        Ok(Some(mount)) => {
            let unmount = shell::quote(mount.dir.as_os_str().as_encoded_bytes());
            let source = escape(&mount.source);
            if !control::is_listening(&mount) && mount.is_dead() {
                bail!(
                    "the process that had mounted {source} there is gone; clean up with: \
                     flitfs unmount {unmount}"
                );
            }
            bail!("{source} is mounted there already; end that with: flitfs unmount {unmount}");
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound && !dir.exists() => {
            bail!("there is no such directory; make it with mkdir")
        }
        Err(error) => return Err(error.into()),
    }
    match dir.metadata() {
        Ok(metadata) if metadata.is_dir() => Ok(dir.canonicalize()?),
        Ok(_) => bail!("it is not a directory"),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NOTCONN) => {
            bail!("it is on a FUSE mount whose process is gone; clean that up with fusermount3 -u")
        }
        Err(error) => Err(error.into()),
    }
}
