//! The period of a run in which faults are injected.

use std::time::Duration;

use super::World;
use crate::counters::count;
use crate::disk::{DiskFaults, Stall};
use crate::kernel::{self, SERVER, clock::now};
use crate::plan::{FAULT_PERIOD_MAX, Incident, Trigger};

pub(super) struct FaultPeriod {
    pub(super) end: Duration,
    /// The incidents still to come, last first.
    incidents: Vec<(Trigger, Incident)>,
    at_last_incident: Activity,
}

#[derive(Clone, Copy)]
struct Activity {
    sends: u64,
    changes: u64,
}

impl FaultPeriod {
    fn next(&mut self, activity: Activity) -> Option<Incident> {
        let before = self.at_last_incident;
        let (_, incident) = self.incidents.pop_if(|(trigger, _)| match *trigger {
            Trigger::Sends(count) => activity.sends >= before.sends + count,
            Trigger::Changes(count) => activity.changes >= before.changes + count,
        })?;
        self.at_last_incident = activity;
        Some(incident)
    }
}

impl World {
    pub(crate) fn begin_faults(&mut self) {
        let plan = &self.environment.plan;
        self.environment.disk.state().faults = plan.disk_faults;
        kernel::with(|kernel| kernel.network.faults = plan.network_faults);
        self.fault_period = Some(FaultPeriod {
            end: now() + FAULT_PERIOD_MAX,
            incidents: plan.incidents.iter().rev().copied().collect(),
            at_last_incident: self.activity(),
        });
    }

    pub(crate) fn end_faults(&mut self) {
        if self.fault_period.take().is_none() {
            return;
        }
        tracing::info!("the faults stop");
        self.progress_awaited_since = now();
        kernel::with(|kernel| kernel.network.heal());
        let mut disk = self.environment.disk.state();
        disk.faults = DiskFaults::default();
        disk.loses_power_in_next_change = false;
        disk.stall = None;
        drop(disk);
        for host in &mut self.hosts {
            host.frozen_until = Duration::ZERO;
        }
        if self.restart_at.is_some() {
            self.start_server();
        }
    }

    pub(super) fn inject_if_triggered(&mut self) {
        let activity = self.activity();
        if let Some(incident) = self.fault_period.as_mut().and_then(|it| it.next(activity)) {
            self.inject(incident);
        }
    }

    fn activity(&self) -> Activity {
        Activity {
            sends: kernel::with(|kernel| kernel.network.sends),
            changes: self.environment.disk.state().changes,
        }
    }

    fn inject(&mut self, incident: Incident) {
        let client = self.rng.usize(1..self.hosts.len());
        let length = self.outage();
        tracing::info!("{incident:?}, with client {client} and {length:?}");
        let cut = |from, to| kernel::with(|kernel| kernel.network.cut(from, to, length));
        match incident {
            Incident::Partition => {
                count("partitions");
                cut(client, SERVER);
                cut(SERVER, client);
            }
            Incident::RepliesLost => {
                count("partitions");
                cut(SERVER, client);
            }
            Incident::Disconnect => {
                count("disconnects");
                kernel::with(|kernel| kernel.disconnect(client));
            }
            Incident::Freeze => {
                count("freezes");
                self.hosts[self.rng.choice([SERVER, client]).unwrap()].frozen_until =
                    now() + length;
            }
            Incident::Stall => {
                count("stalls among other faults");
                let stall = self.rng.choice([Stall::Frozen, Stall::Hung]).unwrap();
                self.environment.disk.state().stall = Some((stall, now() + length));
            }
            _ if self.restart_at.is_some() => {}
            Incident::Kill => {
                count("kills");
                self.crash(true);
            }
            Incident::PowerCut => {
                count("power cuts");
                self.crash(false);
            }
            Incident::PowerCutInCall => {
                self.environment.disk.state().loses_power_in_next_change = true
            }
        }
    }

    /// The length of an outage: from a moment to longer than any timeout of a transport.
    pub(super) fn outage(&mut self) -> Duration {
        let max = self.rng.choice([20, 500, 5000, 25_000]).unwrap();
        Duration::from_millis(self.rng.u64(1..max))
    }
}
