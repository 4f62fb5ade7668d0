//! The open owners and lock owners behind stateids (RFC 7530 §9.1.3).
//!
//! An NFSv4.0 call has no session to name its client, so these look-ups start from a stateid alone.

use std::collections::HashMap;
use std::sync::Arc;

use flitfs_nfs::v4::Stateid;

use super::{StateidEntry, StateidKind, StateidNumber, StateidTable, number};
use crate::export::FileId;
use crate::state::client::ClientId;

/// One open owner or lock owner.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(crate) struct OwnerId {
    pub(crate) client: ClientId,
    pub(crate) kind: OwnerKind,
    pub(crate) name: Arc<[u8]>,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) enum OwnerKind {
    Open,
    Lock,
}

/// One client's stateids of one kind, by owner and file.
#[derive(Default)]
pub(super) struct OwnerIndex(HashMap<Arc<[u8]>, foldhash::HashMap<FileId, StateidNumber>>);

impl StateidTable {
    /// The client that may do I/O with `stateid`. An open that awaits confirmation has none.
    pub(crate) fn client_of(&self, stateid: Stateid) -> Option<ClientId> {
        let entry = self.entry(stateid)?;
        match &entry.kind {
            StateidKind::Open(open) if open.awaits_confirmation => None,
            _ => Some(entry.client.id),
        }
    }

    /// The owner of an open stateid or a lock stateid.
    pub(crate) fn owner_of(&self, stateid: Stateid) -> Option<OwnerId> {
        let entry = self.entry(stateid)?;
        let (kind, name) = match &entry.kind {
            StateidKind::Open(open) => (OwnerKind::Open, &open.owner),
            StateidKind::Locks { owner, .. } => (OwnerKind::Lock, owner),
            StateidKind::Delegation(_) | StateidKind::Revoked => return None,
        };
        Some(OwnerId {
            client: entry.client.id,
            kind,
            name: name.clone(),
        })
    }

    /// The stateids of `owner`, each with a seqid that stands for the current one.
    pub(crate) fn stateids_of(&self, owner: &OwnerId) -> impl Iterator<Item = Stateid> {
        let files = self.clients.get(&owner.client).and_then(|holder| {
            let index = match owner.kind {
                OwnerKind::Open => &holder.opens,
                OwnerKind::Lock => &holder.lock_stateids,
            };
            index.0.get(&owner.name)
        });
        let numbers = files.into_iter().flat_map(|files| files.values());
        numbers.map(|&number| self.stateid(number, 0))
    }

    fn entry(&self, stateid: Stateid) -> Option<&StateidEntry> {
        let entry = self.entries.get(&number(stateid));
        entry.filter(|_| self.is_from_this_run(stateid))
    }
}

impl OwnerIndex {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get(&self, owner: &[u8], file: &FileId) -> Option<StateidNumber> {
        self.0.get(owner)?.get(file).copied()
    }

    pub(super) fn insert(&mut self, owner: &Arc<[u8]>, file: FileId, number: StateidNumber) {
        let files = self.0.entry(owner.clone()).or_default();
        files.insert(file, number);
    }

    pub(super) fn remove(&mut self, owner: &[u8], file: &FileId) {
        let files = self.0.get_mut(owner).expect("it was inserted");
        files.remove(file);
        if files.is_empty() {
            self.0.remove(owner);
        }
    }
}
