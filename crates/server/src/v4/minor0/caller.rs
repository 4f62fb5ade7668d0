//! Which client an operation is from. Naming a client also renews its lease (RFC 7530 §9.5).

use std::sync::Arc;

use flitfs_nfs::v4::{ClientId, LockTest, Opcode, Stateid, Status};

use crate::export::FileId;
use crate::state::Client;
use crate::v4::{Compound, OpReply};

impl Compound<'_> {
    /// Finds the caller of an operation that has no sequence number, from its arguments.
    ///
    /// A stateid that names nobody is no error yet. It may be a special one, or belong to a SETATTR
    /// that makes no use of it.
    pub(super) fn identify_caller(&mut self, opcode: Opcode) -> OpReply {
        let mut arguments = self.arguments.clone();
        match opcode {
            Opcode::READ | Opcode::WRITE | Opcode::SETATTR | Opcode::DELEGRETURN => {
                let id = self.state().stateids().client_of(arguments.decode()?);
                if id.is_none_or(|id| self.identify_client(id).is_err()) {
                    self.caller = None;
                }
            }
            Opcode::LOCKT => {
                self.identify_client(arguments.decode::<LockTest>()?.owner.client)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes client `id` the caller.
    pub(super) fn identify_client(&mut self, id: ClientId) -> Result<Arc<Client>, Status> {
        let clients = self.v4.minor0.clients.read();
        let call = clients.begin_call(id, self.call.backchannel, self.request.client())?;
        Ok(self.caller.insert(call).client().clone())
    }

    /// The client that `stateid` has named as the caller.
    pub(in crate::v4) fn client_named_by(&self, stateid: Stateid) -> Result<ClientId, Status> {
        match &self.caller {
            None => Err(self.unknown_stateid(stateid)),
            // Only since NFSv4.1 does this stand for the current seqid.
            Some(_) if stateid.seqid == 0 => Err(Status::OLD_STATEID),
            Some(call) => Ok(call.client().id),
        }
    }

    /// The status for a stateid that names no NFSv4.0 client (§9.1.4.4).
    pub(super) fn unknown_stateid(&self, stateid: Stateid) -> Status {
        if stateid.is_special() {
            Status::BAD_STATEID
        } else if !self.state().stateids().is_from_this_run(stateid) {
            Status::STALE_STATEID
        } else if self.v4.minor0.clients.read().has_expired(stateid) {
            Status::EXPIRED
        } else {
            Status::BAD_STATEID
        }
    }

    /// Notes a `DELAY` for a call that has not named its client yet. The call may be a reclaim of
    /// any client on its host, so each that is reclaiming keeps its lease and gets more time.
    pub(in crate::v4) fn note_delay_on_host(&self) {
        let state = self.state();
        if !state.recovery.is_in_grace() {
            return;
        }
        let clients = self.v4.minor0.clients.read();
        for client in clients.on_host(self.request.client()) {
            if state.recovery.check_reclaim_complete(client).is_err() {
                client.lease.renew();
                state.recovery.note_delay(client, state.now());
            }
        }
    }

    /// The NFSv4.0 clients on the caller's host that have state on `file`.
    pub(in crate::v4) fn holders_on_host(&self, file: &FileId) -> Vec<ClientId> {
        let host = self.request.client();
        let mut holders = self.state().stateids().holders_at(host, file);
        let clients = self.v4.minor0.clients.read();
        holders.retain(|&id| clients.contains(id));
        holders
    }
}
