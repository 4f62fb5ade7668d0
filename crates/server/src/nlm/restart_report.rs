//! Reports of a host's restart that have yet to be checked with the host itself.

#[derive(Clone, Copy)]
pub(super) struct RestartReport {
    /// The NSM state that the host is said to have now.
    pub(super) state: i32,
    pub(super) source: ReportSource,
}

/// Where a report came from, in order of rising credibility.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum ReportSource {
    /// Another address, or an ordinary user at the host's.
    Anybody,
    /// The host's address, but under another name. That may be another machine behind the address.
    SameAddress,
    /// This machine's statd, which does not say who told it. There is no other way to hear of a
    /// restart beside statd, so it is believed if the host cannot be asked.
    Statd,
}

/// The next report to check for one host. Checks run one at a time, and of the reports that come
/// meanwhile only the most credible is kept.
#[derive(Default)]
pub(super) struct PendingReport {
    next: Option<RestartReport>,
    has_task: bool,
}

impl PendingReport {
    /// Returns whether a task must be started to check the report.
    pub(super) fn push(&mut self, report: RestartReport) -> bool {
        if self.next.is_none_or(|next| next.source <= report.source) {
            self.next = Some(report);
        }
        !std::mem::replace(&mut self.has_task, true)
    }

    /// Has a report checked once more, unless a later one is as credible.
    pub(super) fn retry(&mut self, report: RestartReport) {
        if self.next.is_none_or(|next| next.source < report.source) {
            self.next = Some(report);
        }
    }

    /// The task must end once this returns `None`.
    pub(super) fn pop(&mut self) -> Option<RestartReport> {
        self.has_task = self.next.is_some();
        self.next.take()
    }
}
