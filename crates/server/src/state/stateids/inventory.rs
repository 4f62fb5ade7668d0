//! Lists one client's opens and delegations.

use super::{Share, StateidEntry, StateidKind, StateidNumber, StateidTable};
use crate::export::FileId;
use crate::state::client::ClientId;

impl StateidTable {
    /// The file and the share of each of `client`'s opens.
    pub(in crate::state) fn shares_of(
        &self,
        client: ClientId,
    ) -> impl Iterator<Item = (FileId, Share)> {
        self.entries_of(client)
            .filter_map(|(_, entry)| match &entry.kind {
                StateidKind::Open(open) => Some((entry.file, open.share)),
                _ => None,
            })
    }

    /// The file of each of `client`'s delegations, and whether it is being recalled.
    pub(in crate::state) fn delegations_of(
        &self,
        client: ClientId,
    ) -> impl Iterator<Item = (FileId, bool)> {
        self.entries_of(client)
            .filter(|(_, entry)| matches!(entry.kind, StateidKind::Delegation(_)))
            .map(|(number, entry)| (entry.file, self.delegations[number].is_some()))
    }

    fn entries_of(
        &self,
        client: ClientId,
    ) -> impl Iterator<Item = (&StateidNumber, &StateidEntry)> {
        let holder = self.clients.get(&client);
        let numbers = holder.into_iter().flat_map(|holder| &holder.numbers);
        numbers.map(|number| (number, &self.entries[number]))
    }
}
