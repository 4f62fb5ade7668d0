//! What `/proc` tells of the thread that made a request, and that the request does not.

use std::fs;

use rustix::process::Signal;

/// The text of a thread's `status` file (proc_pid_status(5)).
pub(crate) struct ProcessStatus(String);

impl ProcessStatus {
    /// Returns `None` for a thread that is gone, or hidden, or outside our PID namespace.
    pub(crate) fn read(pid: u32) -> Option<Self> {
        let text = fs::read(format!("/proc/{pid}/status")).ok()?;
        Some(Self(String::from_utf8_lossy(&text).into_owned()))
    }

    /// The supplementary groups.
    pub(crate) fn groups(&self) -> Vec<u32> {
        let groups = self.field("Groups:").split_whitespace();
        groups.filter_map(|group| group.parse().ok()).collect()
    }

    /// Whether a signal is pending that will end the process.
    pub(crate) fn has_fatal_signal(&self) -> bool {
        let harmless = HARMLESS_BY_DEFAULT.into_iter().map(bit).sum::<u128>();
        self.pending() & !(self.signals("SigCgt:") | self.signals("SigIgn:") | harmless) != 0
    }

    /// Whether the signal of Ctrl-C is pending.
    pub(crate) fn has_sigint(&self) -> bool {
        self.pending() & bit(Signal::INT) != 0
    }

    fn pending(&self) -> u128 {
        (self.signals("SigPnd:") | self.signals("ShdPnd:")) & !self.signals("SigBlk:")
    }

    fn signals(&self, name: &str) -> u128 {
        u128::from_str_radix(self.field(name), 16).unwrap_or_default()
    }

    fn field(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name));
        value.unwrap_or_default().trim()
    }
}

/// Whether a signal has killed a thread, which is now closing its files.
pub(crate) fn is_dying(pid: u32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    // The fields are numbered as in proc_pid_stat(5). The second is a name in parentheses.
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let field = |number: usize| {
        let text = after_name.split_whitespace().nth(number - 3);
        text.and_then(|it| it.parse().ok()).unwrap_or(0_u64)
    };
    let (flags, exit_status) = (field(9), field(52));
    flags & PF_EXITING != 0 && exit_status & TERMINATING_SIGNAL_BITS != 0
}

fn bit(signal: Signal) -> u128 {
    1 << (signal.as_raw() - 1)
}

const PF_EXITING: u64 = 0x4;
/// What `WTERMSIG` takes from a status of wait(2).
const TERMINATING_SIGNAL_BITS: u64 = 0x7f;

/// The signals that a process without a handler ignores or is stopped by (signal(7)).
const HARMLESS_BY_DEFAULT: [Signal; 8] = [
    Signal::CHILD,
    Signal::CONT,
    Signal::STOP,
    Signal::TSTP,
    Signal::TTIN,
    Signal::TTOU,
    Signal::URG,
    Signal::WINCH,
];

#[cfg(test)]
mod tests {
    use super::*;

    fn status(pending: Signal, caught: u128, blocked: u128) -> ProcessStatus {
        let pending = bit(pending);
        ProcessStatus(format!(
            "Name:\tcat\nGroups:\t4 27 \nSigPnd:\t0000000000000000\nShdPnd:\t{pending:016x}\n\
             SigBlk:\t{blocked:016x}\nSigIgn:\t0000000000000000\nSigCgt:\t{caught:016x}\n"
        ))
    }

    #[test]
    fn a_signal_is_fatal_unless_it_is_caught_blocked_or_harmless() {
        assert!(status(Signal::TERM, 0, 0).has_fatal_signal());
        assert!(!status(Signal::TERM, bit(Signal::TERM), 0).has_fatal_signal());
        assert!(!status(Signal::TERM, 0, bit(Signal::TERM)).has_fatal_signal());
        assert!(!status(Signal::TSTP, 0, 0).has_fatal_signal());
    }

    #[test]
    fn the_groups_are_those_of_getgroups() {
        let own = ProcessStatus::read(std::process::id()).unwrap();
        let groups = rustix::process::getgroups().unwrap();
        let groups: Vec<_> = groups.iter().map(|group| group.as_raw()).collect();
        assert_eq!(own.groups(), groups);
        assert_eq!(status(Signal::TERM, 0, 0).groups(), [4, 27]);
    }
}
