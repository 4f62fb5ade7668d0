//! The time in which things go wrong.

use std::time::Duration;

use super::World;
use crate::disk::{Stall, Wear};
use crate::kernel::{self, SERVER, clock::now};
use crate::plan::{Cue, Incident, STORM_MAX};
use crate::tally::count;

pub(super) struct Storm {
    pub(super) end: Duration,
    /// Those to come, last first.
    incidents: Vec<(Cue, Incident)>,
    at_last_incident: Activity,
}

#[derive(Clone, Copy)]
struct Activity {
    sends: u64,
    changes: u64,
}

impl Storm {
    fn next(&mut self, activity: Activity) -> Option<Incident> {
        let before = self.at_last_incident;
        let (_, incident) = self.incidents.pop_if(|(cue, _)| match *cue {
            Cue::Sends(count) => activity.sends >= before.sends + count,
            Cue::Changes(count) => activity.changes >= before.changes + count,
        })?;
        self.at_last_incident = activity;
        Some(incident)
    }
}

impl World {
    pub(crate) fn begin_storm(&mut self) {
        let plan = &self.stage.plan;
        self.stage.disk.state().wear = plan.wear;
        kernel::with(|kernel| kernel.link.weather = plan.weather);
        self.storm = Some(Storm {
            end: now() + STORM_MAX,
            incidents: plan.incidents.iter().rev().copied().collect(),
            at_last_incident: self.activity(),
        });
    }

    pub(crate) fn end_storm(&mut self) {
        if self.storm.take().is_none() {
            return;
        }
        tracing::info!("the faults stop");
        self.calm_since = now();
        kernel::with(|kernel| kernel.link.heal());
        let mut disk = self.stage.disk.state();
        (disk.wear, disk.is_doomed, disk.stall) = (Wear::default(), false, None);
        drop(disk);
        (self.hosts.iter_mut()).for_each(|host| host.frozen_until = Duration::ZERO);
        if self.restart_at.is_some() {
            self.start_server();
        }
    }

    pub(super) fn strike_on_cue(&mut self) {
        let activity = self.activity();
        if let Some(incident) = self.storm.as_mut().and_then(|it| it.next(activity)) {
            self.strike(incident);
        }
    }

    fn activity(&self) -> Activity {
        Activity {
            sends: kernel::with(|kernel| kernel.link.sends),
            changes: self.stage.disk.state().changes,
        }
    }

    fn strike(&mut self, incident: Incident) {
        let (client, length) = (self.rng.usize(1..self.hosts.len()), self.outage());
        tracing::info!("{incident:?}, with client {client} and {length:?}");
        let cut = |from, to| kernel::with(|kernel| kernel.link.cut(from, to, length));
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
                count("stalls in a storm");
                let stall = self.rng.choice([Stall::Frozen, Stall::Hung]).unwrap();
                self.stage.disk.state().stall = Some((stall, now() + length));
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
            Incident::PowerCutInCall => self.stage.disk.state().is_doomed = true,
        }
    }

    /// From a moment to longer than any timeout of a transport.
    pub(super) fn outage(&mut self) -> Duration {
        let max = self.rng.choice([20, 500, 5000, 25_000]).unwrap();
        Duration::from_millis(self.rng.u64(1..max))
    }
}
