//! The operations that name a client and no file.

use std::sync::Arc;

use flitfs_nfs::v4::{ReleaseLockOwner, Renew, SetClientId, SetClientIdConfirm};

use crate::state::limits::SharedBy;
use crate::state::{Client, ClientName, Limit, OwnerKind, PrincipalId, ServerOwner};
use crate::v4::convert::owner_name;
use crate::v4::{Compound, OpFailure, OpReply};

impl Compound<'_> {
    /// RFC 7530 §16.33. The callback is ignored, since the server makes none.
    ///
    /// Linux has one name and one verifier for all transports. If its TCP and RDMA mounts got the
    /// same client ID, it would send the calls of both over the transport of the first
    /// (`nfs40_walk_client_list`). So they are kept apart by [`ServerOwner`], as in NFSv4.1.
    pub(in crate::v4) fn set_client_id(
        &mut self,
        call: SetClientId,
    ) -> OpReply<SetClientIdConfirm> {
        let state = self.state();
        let name = ClientName {
            server: ServerOwner::shown_to(call.owner, self.call.transport),
            owner: owner_name(call.owner)?.into(),
            principal: PrincipalId::of(self.call.principal),
        };
        let holds_state = |id| state.stateids().holds_any(id);
        let host = self.request.client();
        let mut clients = self.v4.minor0.clients.write();
        clients.set(name, call.verifier, host, holds_state, state.now())
    }

    /// §16.34.
    pub(in crate::v4) async fn set_client_id_confirm(
        &mut self,
        call: SetClientIdConfirm,
    ) -> OpReply {
        let state = self.state();
        let clients = &self.v4.minor0.clients;
        let principal = PrincipalId::of(self.call.principal);
        let holds_state = |id| state.stateids().holds_any(id);
        let replaced = loop {
            let now = state.now();
            let confirmed = clients.write().confirm(call, &principal, holds_state, now);
            match confirmed {
                Err(OpFailure::Full(limit)) if self.make_room(limit) => {}
                confirmed => break confirmed?,
            }
        };
        self.end_replaced(replaced);
        let client = self.identify_client(call.client)?;
        let namesake = self.v4.sessions.clients.read().named(&client.name);
        self.end_replaced(namesake);
        state.start_lease(&client);
        state.recovery.complete_unless_awaited(&client).await;
        Ok(())
    }

    /// Ends a client that counts against `limit`, and returns whether there was one.
    ///
    /// NFSv4.0 has no way to give a client ID up, so every run of a program such as `nfs-cp` leaves
    /// one behind for a lease. Those clients go first.
    fn make_room(&self, limit: Limit) -> bool {
        let state = self.state();
        let host = self.request.client();
        let is_left_behind = |client: &&Arc<Client>| {
            (limit.shared_by == SharedBy::AllClients || client.host == host)
                && state.recovery.check_reclaim_complete(client).is_ok()
                && !client.lease.has_ended()
                && !state.stateids().holds_any(client.id)
        };
        let clients = self.v4.minor0.clients.read();
        let left_behind = clients.disconnected().find(is_left_behind).cloned();
        drop(clients);
        match left_behind {
            Some(client) => {
                state.end_client(&client);
                true
            }
            None => state.evict_for_limit(limit, host).is_some(),
        }
    }

    /// §16.28.
    pub(in crate::v4) fn renew(&mut self, Renew(id): Renew) -> OpReply {
        self.identify_client(id)?;
        self.sweep_owners();
        Ok(())
    }

    /// §16.37.
    pub(in crate::v4) async fn release_lock_owner(
        &mut self,
        ReleaseLockOwner(owner): ReleaseLockOwner<'_>,
    ) -> OpReply {
        let owner = super::owners::owner_id(OwnerKind::Lock, owner)?;
        let client = self.identify_client(owner.client)?;
        Ok(self.state().release_lock_owner(&client, &owner).await?)
    }
}
