//! Who may use a client ID and its sessions (RFC 8881 §2.10.8).

use flitfs_nfs::v4::{Bitmap, GrantedProtection, Opcode, ProtectedOperations, Protection, Status};
use flitfs_rpc::{GssService, Principal};

use crate::state::PrincipalId;

/// How one client ID is protected, besides being unguessable.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::v4) enum StateProtection {
    /// SP4_NONE.
    None,
    /// SP4_MACH_CRED. All users of a machine share its sessions, but only this principal may make or
    /// end them. It may also release a user's state with these operations.
    Machine(PrincipalId, Bitmap),
    /// The client is one user, who holds this key, so nobody else has any business with it.
    Key(PrincipalId),
}

impl StateProtection {
    /// The protection for a client that has `asked` for some in an EXCHANGE_ID from `principal`.
    pub(in crate::v4) fn new(
        asked: &Protection<'_>,
        principal: &Principal,
    ) -> Result<Self, Status> {
        let id = PrincipalId::of(principal);
        match (asked, principal) {
            (Protection::None, Principal::Key(_)) => Ok(Self::Key(id)),
            (
                Protection::None,
                Principal::Anonymous | Principal::Sys(_) | Principal::Kerberos(..),
            ) => Ok(Self::None),
            (Protection::MachineCredential(asked), _) if has_integrity(principal) => {
                Ok(Self::Machine(id, asked.must_allow & ALLOWED))
            }
            (Protection::MachineCredential(_), _) => Err(Status::INVAL),
            (Protection::Ssv { .. }, _) => Err(Status::ENCR_ALG_UNSUPP),
        }
    }

    pub(in crate::v4) fn granted(&self) -> GrantedProtection {
        match *self {
            Self::None | Self::Key(_) => GrantedProtection::None,
            Self::Machine(_, must_allow) => {
                GrantedProtection::MachineCredential(ProtectedOperations {
                    must_enforce: ENFORCED,
                    must_allow,
                })
            }
        }
    }

    /// Checks that `principal` may make, bind and end the client's sessions.
    pub(in crate::v4) fn check_owner(&self, principal: &Principal) -> Result<(), Status> {
        let is_owner = match self {
            Self::None => true,
            Self::Machine(id, _) => *id == PrincipalId::of(principal) && has_integrity(principal),
            Self::Key(id) => *id == PrincipalId::of(principal),
        };
        if is_owner {
            Ok(())
        } else {
            Err(Status::WRONG_CRED)
        }
    }

    /// Checks that `principal` may make calls in the client's sessions.
    pub(in crate::v4) fn check_user(&self, principal: &Principal) -> Result<(), Status> {
        match self {
            Self::None | Self::Machine(..) => Ok(()),
            Self::Key(_) => self.check_owner(principal),
        }
    }

    /// Whether `principal` may run `opcode` on any export, as the machine. That lets a client close
    /// and unlock the files of a user whose ticket has expired.
    pub(in crate::v4) fn allows_machine(&self, principal: &Principal, opcode: Opcode) -> bool {
        matches!(self, Self::Machine(_, allowed) if allowed.contains(Bitmap::bit(opcode.0)))
            && self.check_owner(principal).is_ok()
    }
}

fn has_integrity(principal: &Principal) -> bool {
    matches!(
        principal,
        Principal::Kerberos(_, GssService::Integrity | GssService::Privacy)
    )
}

/// The operations that need the machine's credential, whatever the client asks for.
const ENFORCED: Bitmap = Bitmap::of(&[
    Bitmap::bit(Opcode::BIND_CONN_TO_SESSION.0),
    Bitmap::bit(Opcode::CREATE_SESSION.0),
    Bitmap::bit(Opcode::DESTROY_CLIENTID.0),
    Bitmap::bit(Opcode::DESTROY_SESSION.0),
    Bitmap::bit(Opcode::EXCHANGE_ID.0),
]);
/// The operations that may be granted to it, which are those that nfsd grants.
const ALLOWED: Bitmap = Bitmap::of(&[
    Bitmap::bit(Opcode::CLOSE.0),
    Bitmap::bit(Opcode::DELEGRETURN.0),
    Bitmap::bit(Opcode::FREE_STATEID.0),
    Bitmap::bit(Opcode::LOCKU.0),
    Bitmap::bit(Opcode::OPEN_DOWNGRADE.0),
    Bitmap::bit(Opcode::TEST_STATEID.0),
]);

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use flitfs_rpc::KerberosUser;

    use super::*;

    fn kerberos(name: &str, service: GssService) -> Principal {
        let name = name.as_bytes().into();
        Principal::Kerberos(Arc::new(KerberosUser { name, local: None }), service)
    }

    #[test]
    fn only_the_machine_with_integrity_ends_sessions_and_releases_state() {
        let asked = Protection::MachineCredential(ProtectedOperations {
            must_enforce: ENFORCED,
            must_allow: Bitmap::of(&[Bitmap::bit(Opcode::CLOSE.0), Bitmap::bit(Opcode::WRITE.0)]),
        });
        let machine = kerberos("nfs/a@R", GssService::Integrity);
        let unsigned = kerberos("nfs/a@R", GssService::None);
        assert_eq!(StateProtection::new(&asked, &unsigned), Err(Status::INVAL));

        let protection = StateProtection::new(&asked, &machine).unwrap();
        let private = kerberos("nfs/a@R", GssService::Privacy);
        assert_eq!(protection.check_owner(&private), Ok(()));
        assert!(protection.allows_machine(&machine, Opcode::CLOSE));
        assert!(!protection.allows_machine(&machine, Opcode::WRITE));
        assert!(!protection.allows_machine(&machine, Opcode::LOCKU));

        let user = kerberos("alice@R", GssService::Privacy);
        for other in [user, unsigned, Principal::Anonymous] {
            assert_eq!(protection.check_user(&other), Ok(()));
            assert_eq!(protection.check_owner(&other), Err(Status::WRONG_CRED));
            assert!(!protection.allows_machine(&other, Opcode::CLOSE));
        }
    }
}
