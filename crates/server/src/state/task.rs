//! Work that is queued for the reaper, so that no call has to wait for it.

use std::sync::Arc;

use super::Client;
use super::locks::LockEvent;
use super::stateids::{Delegation, Recall};
use crate::export::FileId;

pub(super) enum ReaperTask {
    /// Recall the delegations of a file that has changed, or that somebody is waiting to change.
    BreakDelegations(FileId),
    /// Call a client back until it has heard of the recall.
    SendRecall(Recall),
    /// Close the file of a delegation that was revoked.
    CloseRevoked(Delegation),
    Lock(LockEvent),
    /// The client's lease has run out.
    BeginCourtesy(Arc<Client>),
    /// The courtesy client has called again.
    EndCourtesy(Arc<Client>),
    /// Free the state of a client that has ended.
    ReleaseClient(Arc<Client>),
}
