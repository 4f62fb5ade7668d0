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
mod mount_point;
mod namespace;
mod supervisor;
mod sys;
pub(crate) mod unmount;

use anyhow::{Context, Result};
pub(crate) use args::Args;
use daemon::Lifetime;
use flitfs_client::escape;
use flitfs_fuse::Session;
use nix::unistd::ForkResult;
use supervisor::Supervisor;

pub(crate) fn run(mut args: Args) -> Result<()> {
    let dir = mount_point::check(&args.dir);
    args.dir = dir.with_context(|| format!("cannot mount on {}", escape(&args.dir)))?;
    // Report a missing /dev/fuse now, and not after waiting for a server.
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
