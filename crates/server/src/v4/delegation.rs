//! Granting a read delegation, and DELEGRETURN (RFC 8881 §10.4, §18.6).

use flitfs_nfs::v4::{self, Ace, Claim, DelegReturn, Open, Stateid, WhyNoDelegation};

use super::{Compound, OpReply};
use crate::export::Object;
use crate::state::{AuthorizedFile, NoDelegation, OpenRequest, ReclaimLevel, Share};

impl Compound<'_> {
    pub(super) async fn deleg_return(&mut self, DelegReturn(stateid): DelegReturn) -> OpReply {
        let lookup = self.stateid_lookup(stateid)?;
        Ok(self.state().return_delegation(lookup).await?)
    }

    /// Decides on a delegation for an OPEN that has succeeded. Also returns the reclaim level that
    /// the delegation gives its client.
    pub(super) async fn offer_delegation(
        &self,
        call: &Open<'_>,
        opening: &OpenRequest<'_>,
        file: &Object,
        authorized: AuthorizedFile,
    ) -> (v4::Delegation<'static>, ReclaimLevel) {
        let want = call.access & Open::WANT_MASK;
        let is_plain = matches!(call.claim, Claim::Null(_) | Claim::Fh);
        let granted = match want {
            Open::WANT_NO_DELEG => Err(WhyNoDelegation::NotWanted),
            Open::WANT_CANCEL => Err(WhyNoDelegation::Cancelled),
            Open::WANT_WRITE_DELEG => Err(WhyNoDelegation::WriteFileType),
            _ if opening.share != Share::READ || !is_plain => Err(UNAVAILABLE),
            _ => self.delegate(&call.claim, opening, file, authorized).await,
        };
        match granted {
            Ok(stateid) => {
                let delegation = v4::Delegation::Read {
                    stateid,
                    recall: false,
                    permissions: Ace::default(),
                };
                (delegation, ReclaimLevel::Delegations)
            }
            Err(_) if want == 0 => (v4::Delegation::None, ReclaimLevel::Nothing),
            Err(why) => (v4::Delegation::Refused(why), ReclaimLevel::Nothing),
        }
    }

    async fn delegate(
        &self,
        claim: &Claim<'_>,
        opening: &OpenRequest<'_>,
        file: &Object,
        authorized: AuthorizedFile,
    ) -> Result<Stateid, WhyNoDelegation> {
        let state = self.state();
        let client = opening.client;
        if !self.v4.sessions.has_backchannel(client) {
            return Err(UNAVAILABLE);
        }
        let is_unchanged = self.is_unchanged_since_lookup(claim, file);
        let granted = state
            .delegate(self.request, client, file, authorized, is_unchanged)
            .await;
        granted.map_err(|why| match why {
            NoDelegation::Contention => WhyNoDelegation::Contention(false),
            NoDelegation::Resource => UNAVAILABLE,
        })
    }

    /// Whether the file stayed as it was between its lookup and the start of its watch.
    async fn is_unchanged_since_lookup(&self, claim: &Claim<'_>, file: &Object) -> bool {
        let now = match claim {
            Claim::Null(name) => {
                let Ok(dir) = self.resolve_current().await else {
                    return false;
                };
                let entry = self.request.lookup(&dir, name).await.ok();
                entry
                    .filter(|entry| entry.id == file.id)
                    .map(|entry| entry.attributes)
            }
            _ => self.request.attributes(file).await.ok(),
        };
        let then = &file.attributes;
        now.is_some_and(|now| now.links > 0 && (now.ctime, now.mode) == (then.ctime, then.mode))
    }
}

const UNAVAILABLE: WhyNoDelegation = WhyNoDelegation::Resource(false);
