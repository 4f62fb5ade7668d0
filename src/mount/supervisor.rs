//! The process that the user started, once it has a daemon: it waits for the mount, and then runs
//! the command if there is one.
//!
//! While the command runs, the supervisor blocks signals and reads them from a descriptor. It has no
//! handlers, so the command inherits the dispositions of the caller.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Command, ExitStatus};
use std::time::Instant;
use std::{env, io};

use anyhow::{Context, Result, anyhow, bail};
use flitfs_client::escape;
use flitfs_fuse::Mounted;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgid, getpgrp, getpid, getsid};
use tracing::warn;

use super::channel::{Report, ToDaemon};
use super::sys::{self, SignalState};
use super::{Args, daemon, namespace};
use crate::Reported;

pub(super) struct Supervisor<'a> {
    args: &'a Args,
    daemon: Pid,
    channel: ToDaemon,
    /// The mount, if it is in our own namespace, where the daemon cannot unmount it.
    private_mount: Option<Mounted>,
}

impl<'a> Supervisor<'a> {
    pub(super) fn new(args: &'a Args, daemon: Pid, channel: ToDaemon) -> Self {
        Self {
            args,
            daemon,
            channel,
            private_mount: None,
        }
    }

    pub(super) fn run(mut self, caller: SignalState) -> Result<()> {
        if let Err(error) = self.wait_for_mount() {
            self.channel.close();
            return Err(self.explain(waitpid(self.daemon, None)?, error));
        }
        if self.args.command.is_empty() {
            return Ok(());
        }
        let signals = block_signals()?;
        let status = self.run_command(caller, &signals);
        let saved = self.end_mount(&signals);
        let status = status?;
        match saved {
            Err(error) if status.success() => return Err(error),
            Err(error) if !error.is::<Reported>() => crate::report(&error),
            _ => {}
        }
        match status.signal() {
            Some(signal) => sys::die_of(signal),
            None => process::exit(status.code().unwrap_or(1)),
        }
    }

    fn wait_for_mount(&mut self) -> Result<()> {
        while self.channel.receive().ok_or(Reported)? == Report::NeedsDevice {
            let device = namespace::mount(&self.args.dir, &self.args.mount_options())?;
            self.private_mount = Mounted::at(&self.args.dir)?;
            self.channel.send_device(device.as_fd())?;
        }
        if self.private_mount.is_some() {
            // Until the kernel has the attributes of the mount's root, it takes the owner to be user
            // 0, who has no ID in the namespace, and so refuses every change there.
            self.args.dir.metadata()?;
        }
        Ok(())
    }

    fn run_command(&self, caller: SignalState, signals: &SignalFd) -> Result<ExitStatus> {
        // A working directory does not see what is mounted on it or above it later.
        if let Ok(dir) = env::current_dir()
            && dir.starts_with(&self.args.dir)
        {
            let entered = env::set_current_dir(&dir);
            entered.with_context(|| format!("cannot enter {} on the mount", escape(&dir)))?;
        }
        let program = &self.args.command[0];
        let mut command = Command::new(program);
        caller.restore_in(command.args(&self.args.command[1..]));
        let child = command.spawn();
        env::set_current_dir("/")?;
        match child {
            Ok(child) => wait_passing_signals(child, signals),
            Err(error) => {
                crate::report(&format_args!("cannot run {}: {error}", escape(program)));
                let is_missing = error.kind() == io::ErrorKind::NotFound;
                let code = if is_missing {
                    NOT_FOUND
                } else {
                    NOT_EXECUTABLE
                };
                Ok(ExitStatus::from_raw(code << 8))
            }
        }
    }

    /// Has the daemon save everything, and waits for it unless two signals come first.
    fn end_mount(&self, signals: &SignalFd) -> Result<()> {
        if let Some(mount) = &self.private_mount
            && let Err(error) = mount.detach()
        {
            warn!("cannot unmount {}: {error}", escape(&mount.dir));
        }
        self.channel.close();
        let mut first_signal = None;
        loop {
            match waitpid(self.daemon, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::StillAlive => {}
                WaitStatus::Exited(_, 0) => return Ok(()),
                status => return Err(self.explain(status, Reported.into())),
            }
            if !STOPPING.contains(&next(signals)?.ssi_signo.cast_signed()) {
                continue;
            }
            let Some(first_signal) = first_signal else {
                first_signal = Some(Instant::now());
                warn!("{}", daemon::STILL_SAVING);
                continue;
            };
            if first_signal.elapsed() >= daemon::SIGNAL_REPEAT_WINDOW {
                kill(self.daemon, Signal::SIGKILL)?;
                waitpid(self.daemon, None)?;
                self.remove_dead_mount();
                bail!(daemon::GAVE_UP);
            }
        }
    }

    /// If a signal killed the daemon, removes its mount and returns an error that says so. A daemon
    /// that exited has reported its own error, so then the result is `otherwise`.
    fn explain(&self, daemon: WaitStatus, otherwise: anyhow::Error) -> anyhow::Error {
        let WaitStatus::Signaled(_, signal, _) = daemon else {
            return otherwise;
        };
        self.remove_dead_mount();
        anyhow!("the mount's process died of {signal}, so data may not have been saved")
    }

    fn remove_dead_mount(&self) {
        if let Ok(Some(mount)) = Mounted::at(&self.args.dir)
            && mount.is_dead()
            && let Err(error) = mount.detach()
        {
            warn!("cannot unmount {}: {error}", escape(&mount.dir));
        }
    }
}

/// Blocks signals, and returns a descriptor to read them from. The signals of job control are left
/// alone, so that Ctrl-Z stops the supervisor with its command.
fn block_signals() -> io::Result<SignalFd> {
    let mut signals = SigSet::all();
    for signal in [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU] {
        signals.remove(signal);
    }
    signals.thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?)
}

fn wait_passing_signals(mut child: Child, signals: &SignalFd) -> Result<ExitStatus> {
    let pid = Pid::from_raw(child.id().cast_signed());
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let signal = next(signals)?;
        if is_to_pass_on(&signal, pid) {
            sys::send_signal(pid, signal.ssi_signo.cast_signed());
        }
    }
}

/// Whether a signal is meant for the command, and the command is not known to have got it too.
///
/// A signal that kill(2) sent to our process group looks exactly like one that was sent to us alone.
/// It is passed on, since a signal that comes twice does less harm than one that is lost.
fn is_to_pass_on(signal: &siginfo, command: Pid) -> bool {
    let number = signal.ssi_signo.cast_signed();
    // A terminal signals its whole foreground process group, but tells only the leader of its
    // session of a hang-up.
    let is_from_terminal = signal.ssi_code == libc::SI_KERNEL
        && match number {
            libc::SIGHUP | libc::SIGCONT => getsid(None) != Ok(getpid()),
            _ => [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH].contains(&number),
        };
    let is_in_our_group = getpgid(Some(command)) == Ok(getpgrp());
    let is_own = [command, getpid()].contains(&Pid::from_raw(signal.ssi_pid.cast_signed()));
    number != libc::SIGCHLD && !is_own && !(is_from_terminal && is_in_our_group)
}

fn next(signals: &SignalFd) -> io::Result<siginfo> {
    loop {
        match signals.read_signal() {
            Ok(Some(signal)) => return Ok(signal),
            Ok(None) | Err(nix::Error::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// The signals that ask the supervisor itself to stop, once its command has ended.
const STOPPING: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
/// The statuses of a shell that cannot run a command.
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;
