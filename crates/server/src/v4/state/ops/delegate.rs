//! Granting a read delegation, and DELEGRETURN (RFC 5661 §10.4, §18.6).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{self, Ace, Claim, DelegReturn, Open, Stateid, WhyNoDelegation};

use crate::export::Object;
use crate::v4::state::holdings::{Delegation, Grant, Opening, Share};
use crate::v4::state::ledger::Stake;
use crate::v4::state::steward::Job;
use crate::v4::state::{read, write};
use crate::v4::{Compound, Reply};

impl<F: FileSystem> Compound<'_, F> {
    pub(in crate::v4) fn deleg_return(&mut self, DelegReturn(stateid): DelegReturn) -> Reply {
        let at = self.cite(stateid)?;
        let freed = write(&self.state().holdings).take_back(at)?;
        drop(freed);
        Ok(())
    }

    /// What an OPEN that has succeeded delegates, and the stake that this gives its client.
    pub(super) fn offer_delegation(
        &self,
        call: &Open,
        opening: &Opening,
        file: &Object<F>,
        grant: Grant<F>,
    ) -> (v4::Delegation<'static>, Stake) {
        let wish = call.access & Open::WANT_MASK;
        let is_plain = matches!(call.claim, Claim::Null(_) | Claim::Fh);
        let granted = match wish {
            Open::WANT_NO_DELEG => Err(WhyNoDelegation::NotWanted),
            Open::WANT_CANCEL => Err(WhyNoDelegation::Cancelled),
            Open::WANT_WRITE_DELEG => Err(WhyNoDelegation::WriteFileType),
            _ if opening.share != Share::READ || !is_plain => Err(UNAVAILABLE),
            _ => self.delegate(&call.claim, opening, file, grant),
        };
        match granted {
            Ok(stateid) => {
                let delegation = v4::Delegation::Read {
                    stateid,
                    recall: false,
                    permissions: Ace::default(),
                };
                (delegation, Stake::Delegations)
            }
            Err(_) if wish == 0 => (v4::Delegation::None, Stake::Nothing),
            Err(why) => (v4::Delegation::Refused(why), Stake::Nothing),
        }
    }

    fn delegate(
        &self,
        claim: &Claim,
        opening: &Opening,
        file: &Object<F>,
        grant: Grant<F>,
    ) -> Result<Stateid, WhyNoDelegation> {
        let (state, client, id) = (self.state(), opening.client, opening.file);
        if state.ledger.is_in_grace() || state.route(client.id).is_none() {
            return Err(UNAVAILABLE);
        }
        // Linux asks for the attributes ahead of DELEGRETURN, so a removed file must still have them.
        if !grant.file.is_held() {
            return Err(UNAVAILABLE);
        }
        let now = state.now();
        read(&state.holdings).check_delegable(client, &id, now)?;

        let is_broken = Arc::new(AtomicBool::new(false));
        let (flag, jobs) = (is_broken.clone(), state.jobs.clone());
        let watch = self.actor.watch(file, move || {
            flag.store(true, SeqCst);
            let _ = jobs.send(Job::Broken(id));
        });
        if watch.is_none() || !self.is_as_found(claim, file) {
            return Err(CONTENDED);
        }
        let delegation = Delegation {
            handle: self.handle(&id),
            grant,
            watch,
        };
        // A break from here on finds the delegation in the table.
        let mut holdings = write(&state.holdings);
        holdings.check_delegable(client, &id, now)?;
        if is_broken.load(SeqCst) || state.is_stopping.load(SeqCst) {
            return Err(CONTENDED);
        }
        Ok(holdings.delegate(client, id, delegation))
    }

    /// Whether the file stayed as it was between its lookup and the start of its watch.
    fn is_as_found(&self, claim: &Claim, file: &Object<F>) -> bool {
        let now = match claim {
            Claim::Null(name) => (self.object().ok())
                .and_then(|dir| self.actor.lookup(&dir, name).ok())
                .and_then(|entry| (entry.id == file.id).then_some(entry.attributes)),
            _ => self.actor.attributes(file).ok(),
        };
        let then = &file.attributes;
        now.is_some_and(|now| now.links > 0 && (now.ctime, now.mode) == (then.ctime, then.mode))
    }
}

const UNAVAILABLE: WhyNoDelegation = WhyNoDelegation::Resource(false);
const CONTENDED: WhyNoDelegation = WhyNoDelegation::Contention(false);
