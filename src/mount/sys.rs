//! The calls on processes and signals that need `unsafe`.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, getpid, getppid};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::UnshareFlags;

/// Fails if the process has started a thread.
pub(super) fn fork() -> io::Result<ForkResult> {
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("the process has several threads"));
    }
    // SAFETY: There is no other thread, which might hold a lock that the child needs.
    Ok(unsafe { nix::unistd::fork() }?)
}

/// Closes all descriptors but the three standard ones and `kept`. It is for a child of [`fork`]
/// that has opened nothing else.
pub(super) fn close_inherited_descriptors(kept: BorrowedFd) -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.flatten();
    let all: Vec<RawFd> = names
        .filter_map(|it| it.file_name().to_str()?.parse().ok())
        .collect();
    for fd in all
        .into_iter()
        .filter(|&fd| fd > 2 && fd != kept.as_raw_fd())
    {
        // SAFETY: Nothing in this process owns it. That of the listing is closed already, and no
        // other thread can have reused its number.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

pub(super) fn unshare_user_and_mounts() -> io::Result<()> {
    // SAFETY: Only unsharing the descriptor table can break what Rust relies on.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?)
}

/// What the caller had arranged for signals, as far as this process changes it.
#[derive(Clone, Copy)]
pub(super) struct SignalState {
    mask: SigSet,
    ignores_sigchld: bool,
}

impl SignalState {
    /// Notes the state, and stops ignoring SIGCHLD, which would lose the status of every child.
    pub(super) fn take_over() -> io::Result<Self> {
        Ok(Self {
            mask: SigSet::thread_get_mask()?,
            ignores_sigchld: set_ignored(libc::SIGCHLD, false),
        })
    }

    /// Has `command` start with this state. It also gets the one signal that cannot be passed on,
    /// SIGKILL, if this process dies.
    pub(super) fn restore_in(self, command: &mut Command) {
        let parent = getpid();
        let restore = move || {
            set_ignored(libc::SIGCHLD, self.ignores_sigchld);
            set_ignored(libc::SIGPIPE, WAS_SIGPIPE_IGNORED.load(Ordering::Relaxed));
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(nix::Error::ESRCH.into());
            }
            Ok(self.mask.thread_set_mask()?)
        };
        // SAFETY: The closure makes only system calls, which are async-signal-safe.
        unsafe { command.pre_exec(restore) };
    }
}

/// Takes a number, since a real-time signal has no name. The process may have ended.
pub(super) fn send_signal(process: Pid, signal: c_int) {
    // SAFETY: The call takes no pointer.
    unsafe { libc::kill(process.as_raw(), signal) };
}

/// Ends this process as `signal` has ended another, but leaves no core dump to replace that one's.
pub(super) fn die_of(signal: c_int) -> ! {
    _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    set_ignored(signal, false);
    let mut others = *SigSet::all().as_ref();
    // SAFETY: `others` is an initialized set, and the old mask is not asked for.
    unsafe {
        libc::sigdelset(&raw mut others, signal);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const others, std::ptr::null_mut());
    }
    send_signal(getpid(), signal);
    // The first process of a container survives its own signals.
    process::exit(128 + signal)
}

/// Has a signal ignored, or gives it its default action. Returns whether it was ignored before.
fn set_ignored(signal: c_int, is_ignored: bool) -> bool {
    let action = if is_ignored {
        libc::SIG_IGN
    } else {
        libc::SIG_DFL
    };
    // SAFETY: Neither action runs any code of ours.
    unsafe { libc::signal(signal, action) == libc::SIG_IGN }
}

static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main` begins, so the caller's choice has to be read earlier still.
// SAFETY: The section is a list of C functions, and this one needs nothing of Rust's runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        WAS_SIGPIPE_IGNORED.store(set_ignored(libc::SIGPIPE, true), Ordering::Relaxed);
    }
    note_sigpipe
};
