//! The Network Status Monitor, by which the two ends of an [NLM](crate::nlm) lock learn of each
//! other's restarts. Its usual server is `rpc.statd`.

use flitfs_xdr::{Decode, Encode};

use crate::nlm::Netobj;
use crate::request::requests;

/// The RPC program number.
pub const PROGRAM: u32 = 100_024;
/// The only version.
pub const VERSION: u32 = 1;

requests! { VERSION;
    0: Null => ();
    1: Stat<'_> => StatResults;
    2: Monitor<'_> => StatResults;
    3: Unmonitor<'_> => i32;
    6: Notify<'_> => ();
}

/// NULL does nothing.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Null;

/// SM_STAT asks whether a host could be monitored. The results also tell the monitor's own state.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Stat<'a> {
    /// The host's name or address.
    pub host: Netobj<'a>,
}

/// What SM_STAT and SM_MON return.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct StatResults {
    /// Whether the monitor refuses.
    pub has_failed: bool,
    /// The [state](Notify::state) of the monitor's own host.
    pub state: i32,
}

/// SM_MON asks the local monitor for a call whenever a host restarts.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Monitor<'a> {
    /// Whom to watch, and what to call.
    pub id: MonitorId<'a>,
    /// Comes back in that call.
    pub private: [u8; 16],
}

/// SM_UNMON undoes SM_MON, and returns the monitor's own state.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Unmonitor<'a>(pub MonitorId<'a>);

/// A monitored host, and the local procedure that is told of its restarts (`mon_id`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct MonitorId<'a> {
    /// The host's name or address.
    pub host: Netobj<'a>,
    /// The name under which that host knows this one.
    pub own_name: Netobj<'a>,
    /// The program to call.
    pub program: u32,
    /// Its version.
    pub version: u32,
    /// The procedure.
    pub procedure: u32,
}

/// SM_NOTIFY tells another host's monitor that the sender has restarted.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Notify<'a> {
    /// The sender's name or address.
    pub host: Netobj<'a>,
    /// An odd number that grows with each restart.
    pub state: i32,
}
