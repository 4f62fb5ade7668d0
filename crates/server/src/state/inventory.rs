//! Lists what each client holds, for an administrator.

use std::sync::Arc;
use std::time::Duration;

use flitfs_fs::Lock;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Client, Share, State};
use crate::export::FileId;

/// Something that a client holds on a file.
pub(crate) enum StateItem {
    Open(Share),
    /// `None` stands for locks that could not be read.
    Lock(Option<Lock>),
    Delegation {
        is_recalled: bool,
    },
}

impl State {
    /// All that `client` holds. The locks of a file cannot be read while its back end is changing
    /// them, and this waits only a moment for that.
    pub(crate) async fn items_of(&self, client: &Arc<Client>) -> Vec<(FileId, StateItem)> {
        let mut items = Vec::new();
        {
            let stateids = self.stateids();
            let opens = stateids.shares_of(client.id);
            items.extend(opens.map(|(file, share)| (file, StateItem::Open(share))));
            let delegations = stateids.delegations_of(client.id);
            items.extend(
                delegations
                    .map(|(file, is_recalled)| (file, StateItem::Delegation { is_recalled })),
            );
        }
        let read_locks = async |file| match timeout(LOCKS_WAIT, self.locks.acquire(file)).await {
            Ok(locks) => Vec::from_iter(
                locks
                    .held_by(client.id)
                    .map(|lock| (file, StateItem::Lock(Some(lock)))),
            ),
            Err(_) => vec![(file, StateItem::Lock(None))],
        };
        let locks = join_all(client.locks.files().into_iter().map(read_locks)).await;
        items.extend(locks.into_iter().flatten());
        items
    }
}

const LOCKS_WAIT: Duration = Duration::from_secs(1);
