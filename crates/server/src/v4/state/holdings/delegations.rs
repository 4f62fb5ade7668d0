//! Read delegations (RFC 5661 §10.4): granted, recalled, and then returned or revoked.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_fs::{FileSystem, Watch};
use flitfs_nfs::v4::{ClientId, Handle, Stateid, Status, WhyNoDelegation};
use foldhash::fast::RandomState;

use super::{Cited, Entry, Holdings, Kind, Number, Share};
use crate::export::FileId;
use crate::v4::state::clients::Client;
use crate::v4::state::holdings::Grant;

pub(in crate::v4::state) struct Delegation<F: FileSystem> {
    pub(in crate::v4::state) handle: Handle,
    /// The client may read, and open for real, after the file has lost its last name.
    pub(in crate::v4::state) grant: Grant<F>,
    /// While this lasts, local processes cannot write to the file.
    pub(in crate::v4::state) watch: Option<Watch>,
}

/// A CB_RECALL that is to be sent.
pub(in crate::v4::state) struct Recall {
    pub(in crate::v4::state) client: ClientId,
    pub(in crate::v4::state) stateid: Stateid,
    pub(in crate::v4::state) handle: Handle,
}

/// When files were last recalled. Those that share a bucket share their fate.
pub(super) struct Contention {
    recalled: Box<[Option<Instant>]>,
    hasher: RandomState,
}

impl Contention {
    pub(super) fn new() -> Self {
        Self {
            recalled: vec![None; CONTENTION_BUCKETS].into(),
            hasher: RandomState::default(),
        }
    }

    fn bucket(&self, file: &FileId) -> usize {
        self.hasher.hash_one(file) as usize % CONTENTION_BUCKETS
    }

    fn is_recent(&self, file: &FileId, now: Instant) -> bool {
        self.recalled[self.bucket(file)].is_some_and(|at| now.duration_since(at) < COOLING)
    }
}

impl<F: FileSystem> Holdings<F> {
    pub(in crate::v4::state) fn check_delegable(
        &self,
        client: &Client,
        id: &FileId,
        now: Instant,
    ) -> Result<(), WhyNoDelegation> {
        let is_contended = self.files.get(id).is_none_or(|file| {
            !file.shares.allow(Share::DELEGATED) || file.delegations.contains_key(&client.id)
        });
        if is_contended || self.contention.is_recent(id, now) || self.is_being_recalled(id) {
            return Err(WhyNoDelegation::Contention(false));
        }
        let own = self.holders.get(&client.id).map_or(0, |it| it.delegations);
        let is_full = self.is_full_of_delegations()
            || own >= CLIENT_DELEGATIONS_MAX
            || self.check_room(client).is_err();
        if is_full || client.has_revoked() {
            return Err(WhyNoDelegation::Resource(false));
        }
        Ok(())
    }

    /// [`Self::check_delegable`] must have passed since the table was locked.
    pub(in crate::v4::state) fn delegate(
        &mut self,
        client: &Arc<Client>,
        file: FileId,
        delegation: Delegation<F>,
    ) -> Stateid {
        let number = self.add(client, file, Kind::Delegation(delegation));
        self.delegations.insert(number, None);
        self.advance(number).expect("it was just added")
    }

    pub(in crate::v4::state) fn is_delegated(&self, file: &FileId) -> bool {
        (self.files.get(file)).is_some_and(|file| !file.delegations.is_empty())
    }

    /// The courtesy clients that have a delegation of `file`.
    pub(in crate::v4::state) fn courtesy_delegates(&self, file: &FileId) -> Vec<Arc<Client>> {
        let numbers = self
            .files
            .get(file)
            .into_iter()
            .flat_map(|it| it.delegations.values());
        let clients = numbers.map(|number| &self.entries[number].client);
        clients.filter(|it| it.is_courtesy()).cloned().collect()
    }

    pub(in crate::v4::state) fn has_recalled(&self, client: ClientId) -> bool {
        let mut recalled = self.delegations.iter().filter(|(_, since)| since.is_some());
        recalled.any(|(number, _)| self.entries[number].client.id == client)
    }

    pub(in crate::v4::state) fn is_full_of_delegations(&self) -> bool {
        self.delegations.len() >= DELEGATIONS_MAX
    }

    /// All of a file's delegations are recalled together, so any one tells.
    fn is_being_recalled(&self, file: &FileId) -> bool {
        let any = (self.files.get(file)).and_then(|file| file.delegations.values().next());
        any.is_some_and(|number| self.delegations[number].is_some())
    }

    /// The files that have delegations.
    pub(in crate::v4::state) fn delegated(&self) -> Vec<FileId> {
        let entries = self.delegations.keys().map(|number| &self.entries[number]);
        let live = entries.filter(|entry| matches!(entry.kind, Kind::Delegation(_)));
        live.map(|entry| entry.file).collect()
    }

    pub(in crate::v4::state) fn delegation(&self, at: Cited) -> Result<&Delegation<F>, Status> {
        match &self.find(at)?.1.kind {
            Kind::Delegation(delegation) => Ok(delegation),
            _ => Err(Status::BAD_STATEID),
        }
    }

    /// Starts the recall of a file's delegations, unless it has started.
    #[must_use]
    pub(in crate::v4::state) fn recall(&mut self, id: &FileId, now: Instant) -> Vec<Recall> {
        let mut recalls = Vec::new();
        let Some(file) = self.files.get(id).filter(|_| !self.is_being_recalled(id)) else {
            return recalls;
        };
        for (&client, &number) in &file.delegations {
            let entry = &self.entries[&number];
            if let Kind::Delegation(Delegation { handle, .. }) = entry.kind {
                self.delegations.insert(number, Some(now));
                recalls.push(Recall {
                    client,
                    stateid: self.stateid(number, entry.seqid),
                    handle,
                });
            }
        }
        self.contention.recalled[self.contention.bucket(id)] = Some(now);
        recalls
    }

    /// Takes the watch off `client`'s delegation of a file, which it is about to write to itself.
    pub(in crate::v4::state) fn unwatch(
        &mut self,
        client: ClientId,
        file: &FileId,
    ) -> Option<Watch> {
        let number = self.files.get(file)?.delegations.get(&client)?;
        match &mut self.entries.get_mut(number)?.kind {
            Kind::Delegation(delegation) => delegation.watch.take(),
            _ => None,
        }
    }

    /// DELEGRETURN.
    pub(in crate::v4::state) fn take_back(&mut self, at: Cited) -> Result<Entry<F>, Status> {
        self.delegation(at)?;
        Ok(self.remove(super::number(at.stateid)))
    }

    /// The delegations that were recalled more than a lease ago (§10.4.5), and their clients.
    pub(in crate::v4::state) fn overdue(
        &self,
        now: Instant,
        lease: Duration,
    ) -> Vec<(Arc<Client>, Number)> {
        let is_late = |recalled: Instant| now.duration_since(recalled) > lease;
        let late = (self.delegations.iter()).filter(|(_, recalled)| recalled.is_some_and(is_late));
        late.map(|(number, _)| (self.entries[number].client.clone(), *number))
            .collect()
    }

    pub(in crate::v4::state) fn revoke(&mut self, number: Number) -> Option<Delegation<F>> {
        self.delegations.get_mut(&number)?.take()?;
        let mut entry = self.detach(number);
        let kind = std::mem::replace(&mut entry.kind, Kind::Revoked);
        self.attach(number, entry);
        match kind {
            Kind::Delegation(delegation) => Some(delegation),
            _ => None,
        }
    }
}

const DELEGATIONS_MAX: usize = 4096;
const CLIENT_DELEGATIONS_MAX: usize = 2048;
const CONTENTION_BUCKETS: usize = 4096;
/// How long a file is not delegated again after a recall, so that its writer gets a turn.
const COOLING: Duration = Duration::from_secs(30);
