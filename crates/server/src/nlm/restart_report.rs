//! Reports of a host's restart that have yet to be checked with the host itself.

#[derive(Clone, Copy)]
pub(super) struct RestartReport {
    /// The NSM state that the host is said to have now.
    pub(super) state: i32,
    /// Whether this machine's statd has passed the report on. statd does not say who sent it, so
    /// it is believed if the host cannot be asked.
    pub(super) is_from_statd: bool,
}

/// The next report to check for one host. Checks run one at a time, and those that wait are merged.
#[derive(Default)]
pub(super) struct PendingReport {
    next: Option<RestartReport>,
    has_task: bool,
}

impl PendingReport {
    /// Returns whether a task must be started to check the report.
    pub(super) fn push(&mut self, report: RestartReport) -> bool {
        if report.is_from_statd || self.next.is_none() {
            self.next = Some(report);
        }
        !std::mem::replace(&mut self.has_task, true)
    }

    /// The task must end once this returns `None`.
    pub(super) fn pop(&mut self) -> Option<RestartReport> {
        self.has_task = self.next.is_some();
        self.next.take()
    }
}
