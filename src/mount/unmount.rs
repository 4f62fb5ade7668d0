//! `flitfs unmount`.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flitfs_client::escape;
use flitfs_fuse::Mounted;
use rustix::process::geteuid;

use super::control::Daemon;
use super::log::Log;
use crate::shell;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where `flitfs mount` has mounted
    dir: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let failure = || format!("cannot unmount {}", escape(&args.dir));
    let mount = Mounted::at(&args.dir).with_context(failure)?;
    let mount = mount
        .context("it is not a flitfs mount")
        .with_context(failure)?;
    explain_long_wait(&mount);
    let daemon = Daemon::connect(&mount);
    if daemon.is_none() && mount.is_dead() {
        mount.detach().with_context(failure)?;
        let log = Log::find(&mount.dir).map(|log| format!("; see {}", escape(&log)));
        crate::report(&format_args!(
            "the mount's process was gone, so data of files that were open may not have been \
             saved{}",
            log.unwrap_or_default()
        ));
        return Ok(());
    }
    let mut others = mount.with_bind_mounts()?;
    others.retain(|other| *other != mount);
    unmount(&mount).with_context(failure)?;
    // Copies that came by propagation (mount_namespaces(7)) are unmounted with the original.
    let left = mount.with_bind_mounts()?;
    let has_bind_mounts = others.iter().any(|other| left.contains(other));
    let note = match daemon {
        _ if has_bind_mounts => "the mount's process goes on, for a bind mount elsewhere",
        Some(daemon) => return daemon.end(),
        None => "not waiting for the mount's process, which cannot be reached from here",
    };
    crate::report(&note);
    Ok(())
}

fn unmount(mount: &Mounted) -> Result<()> {
    let user = geteuid();
    ensure!(
        user.is_root() || user.as_raw() == mount.owner,
        "user {} has mounted it, and only that user or root may unmount it",
        mount.owner
    );
    match mount.unmount() {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => bail!(
            "it is busy, as a process has a file or its working directory there; find that with: \
             fuser -vm {}",
            shell::quote(mount.dir.as_os_str().as_encoded_bytes())
        ),
        result => Ok(result?),
    }
}

fn explain_long_wait(mount: &Mounted) {
    let source = escape(&mount.source).to_string();
    thread::spawn(move || {
        thread::sleep(SILENT_WAIT_MAX);
        crate::report(&format_args!(
            "waiting for the server of {source}, which may not be responding; if you interrupt \
             this, the mount's process goes on trying to save what was written"
        ));
    });
}

const SILENT_WAIT_MAX: Duration = Duration::from_secs(3);
