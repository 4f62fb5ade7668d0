//! Read delegations (RFC 8881 §10.4): granted, recalled, and then returned or revoked.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_fs::Watch;
use flitfs_nfs::v3::Handle;
use flitfs_nfs::v4::Stateid;
use foldhash::fast::FixedState;

use super::{
    AuthorizedFile, Share, StateidEntry, StateidKind, StateidLookup, StateidNumber, StateidTable,
};
use crate::export::FileId;
use crate::state::client::{Client, ClientId};
use crate::state::{Error, Result};

pub(in crate::state) struct Delegation {
    pub(in crate::state) handle: Handle,
    /// The file is kept open, because the client may still read it, or send an OPEN for it, after
    /// it has lost its last name.
    pub(in crate::state) authorized: AuthorizedFile,
    /// While this lasts, local processes cannot write to the file.
    pub(in crate::state) watch: Option<Watch>,
}

impl Delegation {
    pub(in crate::state) async fn close(self) {
        drop(self.watch);
        self.authorized.close().await;
    }
}

/// Why a file is not delegated.
#[derive(Clone, Copy)]
pub(crate) enum NoDelegation {
    Contention,
    Resource,
}

/// A recall that is to be sent.
pub(in crate::state) struct Recall {
    pub(in crate::state) client: Arc<Client>,
    pub(in crate::state) stateid: Stateid,
    pub(in crate::state) handle: Handle,
}

/// When each file was last recalled. Files are hashed into buckets, so a recall also keeps the
/// other files of its bucket from being delegated.
pub(super) struct RecentRecalls {
    recalled: Box<[Option<Instant>]>,
    hasher: FixedState,
}

impl RecentRecalls {
    pub(super) fn new() -> Self {
        Self {
            recalled: vec![None; RECALL_BUCKETS].into(),
            hasher: FixedState::default(),
        }
    }

    fn bucket(&self, file: &FileId) -> usize {
        self.hasher.hash_one(file) as usize % RECALL_BUCKETS
    }

    fn is_recent(&self, file: &FileId, now: Instant) -> bool {
        self.recalled[self.bucket(file)]
            .is_some_and(|time| now.duration_since(time) < BLOCK_AFTER_RECALL)
    }
}

impl StateidTable {
    pub(in crate::state) fn check_delegable(
        &self,
        client: &Client,
        id: &FileId,
        now: Instant,
    ) -> Result<(), NoDelegation> {
        let is_contended = self.files.get(id).is_none_or(|file| {
            !file.shares.allow(Share::DELEGATED) || file.delegations.contains_key(&client.id)
        });
        if is_contended || self.recent_recalls.is_recent(id, now) || self.is_being_recalled(id) {
            return Err(NoDelegation::Contention);
        }
        let own = self
            .clients
            .get(&client.id)
            .map_or(0, |holder| holder.delegations);
        let is_full = self.is_full_of_delegations()
            || own >= CLIENT_DELEGATIONS_MAX
            || self.check_limits(client).is_err();
        if is_full || client.has_revoked() {
            return Err(NoDelegation::Resource);
        }
        Ok(())
    }

    /// Adds a delegation. [`Self::check_delegable`] must have passed since the table was locked.
    pub(in crate::state) fn delegate(
        &mut self,
        client: &Arc<Client>,
        file: FileId,
        delegation: Delegation,
    ) -> Stateid {
        let number = self.add(client, file, StateidKind::Delegation(delegation));
        self.delegations.insert(number, None);
        self.increment_seqid(number).expect("it was just added")
    }

    pub(in crate::state) fn is_delegated(&self, file: &FileId) -> bool {
        let file = self.files.get(file);
        file.is_some_and(|file| !file.delegations.is_empty())
    }

    /// The clients that have a delegation of `file`.
    pub(in crate::state) fn delegation_holders(&self, file: &FileId) -> Vec<Arc<Client>> {
        let file = self.files.get(file).into_iter();
        let numbers = file.flat_map(|file| file.delegations.values());
        numbers
            .map(|number| self.entries[number].client.clone())
            .collect()
    }

    /// Whether any delegation of `client` is being recalled.
    pub(in crate::state) fn has_recalled(&self, client: ClientId) -> bool {
        let mut recalled = self.delegations.iter().filter(|(_, since)| since.is_some());
        recalled.any(|(number, _)| self.entries[number].client.id == client)
    }

    pub(in crate::state) fn is_full_of_delegations(&self) -> bool {
        self.delegations.len() >= DELEGATIONS_MAX
    }

    /// All of a file's delegations are recalled together, so it is enough to look at one.
    fn is_being_recalled(&self, file: &FileId) -> bool {
        let file = self.files.get(file);
        let any = file.and_then(|file| file.delegations.values().next());
        any.is_some_and(|number| self.delegations[number].is_some())
    }

    /// The file and the client of each delegation.
    pub(in crate::state) fn delegated_files(&self) -> Vec<(FileId, ClientId)> {
        let entries = self.delegations.keys().map(|number| &self.entries[number]);
        let live = entries.filter(|entry| matches!(entry.kind, StateidKind::Delegation(_)));
        live.map(|entry| (entry.file, entry.client.id)).collect()
    }

    /// The open file behind a delegation.
    pub(crate) fn delegation(&self, lookup: StateidLookup) -> Result<&AuthorizedFile> {
        match &self.find(lookup)?.1.kind {
            StateidKind::Delegation(delegation) => Ok(&delegation.authorized),
            _ => Err(Error::BadStateid),
        }
    }

    /// Marks a file's delegations as recalled, and returns the recalls to send. Returns none if
    /// they are already being recalled.
    #[must_use]
    pub(in crate::state) fn recall(&mut self, id: &FileId, now: Instant) -> Vec<Recall> {
        let mut recalls = Vec::new();
        let Some(file) = self.files.get(id).filter(|_| !self.is_being_recalled(id)) else {
            return recalls;
        };
        for &number in file.delegations.values() {
            let entry = &self.entries[&number];
            if let StateidKind::Delegation(Delegation { handle, .. }) = entry.kind {
                self.delegations.insert(number, Some(now));
                recalls.push(Recall {
                    client: entry.client.clone(),
                    stateid: self.stateid(number, entry.seqid),
                    handle,
                });
            }
        }
        self.recent_recalls.recalled[self.recent_recalls.bucket(id)] = Some(now);
        recalls
    }

    /// Takes the watch off `client`'s delegation of a file, because that client is about to write
    /// to the file.
    pub(in crate::state) fn unwatch(&mut self, client: ClientId, file: &FileId) -> Option<Watch> {
        let number = self.files.get(file)?.delegations.get(&client)?;
        match &mut self.entries.get_mut(number)?.kind {
            StateidKind::Delegation(delegation) => delegation.watch.take(),
            _ => None,
        }
    }

    /// DELEGRETURN.
    pub(in crate::state) fn return_delegation(
        &mut self,
        lookup: StateidLookup,
    ) -> Result<StateidEntry> {
        self.delegation(lookup)?;
        Ok(self.remove(super::number(lookup.stateid)))
    }

    /// Gives these clients `time` more to return their recalled delegations.
    pub(in crate::state) fn prolong_recalls(
        &mut self,
        clients: &HashSet<ClientId>,
        time: Duration,
    ) {
        for (number, recalled) in &mut self.delegations {
            if let Some(recalled) = recalled
                && clients.contains(&self.entries[number].client.id)
            {
                *recalled += time;
            }
        }
    }

    /// The delegations that were recalled more than a lease ago (§10.4.5), and their clients.
    pub(in crate::state) fn overdue(
        &self,
        now: Instant,
        lease: Duration,
    ) -> Vec<(Arc<Client>, StateidNumber)> {
        let is_late = |recalled: Instant| now.duration_since(recalled) > lease;
        self.delegations
            .iter()
            .filter(|(_, recalled)| recalled.is_some_and(is_late))
            .map(|(number, _)| (self.entries[number].client.clone(), *number))
            .collect()
    }

    pub(in crate::state) fn revoke(&mut self, number: StateidNumber) -> Option<Delegation> {
        self.delegations.get_mut(&number)?.take()?;
        let mut entry = self.detach(number);
        let kind = std::mem::replace(&mut entry.kind, StateidKind::Revoked);
        self.attach(number, entry);
        match kind {
            StateidKind::Delegation(delegation) => Some(delegation),
            _ => None,
        }
    }
}

const DELEGATIONS_MAX: usize = 4096;
const CLIENT_DELEGATIONS_MAX: usize = 2048;
const RECALL_BUCKETS: usize = 4096;
/// How long a file is not delegated again after a recall, so that its writer gets a turn.
const BLOCK_AFTER_RECALL: Duration = Duration::from_secs(30);
