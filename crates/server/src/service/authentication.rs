//! What the service makes of a caller's key, and of a failure to authenticate.

use flitfs_rpc::server::{Call, Peer};
use flitfs_rpc::{self as rpc, AuthStatus, Principal, Refusal, Transport, TransportSecurity};
use flitfs_xdr::Message;

use super::{ConnectionState, NULL, NfsService, reject};
use crate::export::Protocol;
use crate::metrics::Event;
use crate::v4::Join;

impl NfsService {
    /// On a server that admits by keys: returns the key that a call is made with, or `None` if the
    /// call has been answered.
    pub(super) fn check_key(
        &self,
        connection: &ConnectionState,
        protocol: Protocol,
        call: &Call<'_>,
        results: &mut Message,
    ) -> Result<Option<Principal>, Refusal> {
        let peer = &connection.peer_access.peer;
        let is_rdma = matches!(peer.transport, Transport::Rdma(_));
        let why = match (call.principal, call.procedure.number) {
            (Principal::Key(key), _) if self.security.key_users.contains_key(key) => {
                return Ok(Some(Principal::Key(*key)));
            }
            (Principal::Key(key), _) => {
                format!("the key {key} is not allowed; {}", (self.advice(connection).unknown_key)(*key))
            }
            // Health checks make such calls.
            (Principal::Anonymous, NULL) => return Ok(None),
            // This is how flitfs's client finds out, before it has sent any name in clear text.
            (Principal::Sys(_) | Principal::Kerberos(..), NULL) => {
                return Err(Refusal::Auth(AuthStatus::TOO_WEAK));
            }
            _ if is_rdma => {
                let may_join = self.security.clear_rdma && protocol == Protocol::V4;
                match may_join.then(|| self.v4.join(call, peer.addr.ip(), results)) {
                    Some(Join::Key(key)) => {
                        _ = connection.has_joined.set(());
                        return Ok(Some(Principal::Key(key)));
                    }
                    Some(Join::BadSession) => return Ok(None),
                    Some(Join::Refused) | None => format!(
                        "RDMA may only join a session that was made with a key; {}",
                        self.advice(connection).rdma_with_keys
                    ),
                }
            }
            _ => "only holders of an allowed key get in; use flitfs's own client, as the kernel's has no keys".to_owned(),
        };
        self.common.count(Event::KeyRefusal);
        self.common.refusals.log(peer.addr.ip(), why);
        reject(call.procedure, results).map(|()| None)
    }

    /// Whether the server admits by keys, and `peer` has shown none that is allowed.
    pub(super) fn lacks_key(&self, peer: &Peer) -> bool {
        match peer.security {
            TransportSecurity::Key(key) => !self.security.key_users.contains_key(&key),
            TransportSecurity::None | TransportSecurity::Tls | TransportSecurity::MutualTls => {
                self.security.admits_by_keys()
            }
        }
    }

    /// Counts and logs a handshake, ticket or checksum that was not accepted.
    pub(super) fn report_failure(&self, peer: &Peer, error: &rpc::Error) {
        let advice = self.table().advice;
        let (event, why) = match error {
            rpc::Error::TlsDeclined => (
                Event::TlsFailure,
                format!(
                    "it asks for TLS, and the server has no certificate; {}",
                    advice.no_certificate
                ),
            ),
            rpc::Error::KerberosDeclined if self.security.admits_by_keys() => (
                Event::KerberosFailure,
                "it tries Kerberos, and the server admits only keys".to_owned(),
            ),
            rpc::Error::KerberosDeclined => (
                Event::KerberosFailure,
                format!(
                    "it tries Kerberos, and the server has no keytab; {}",
                    advice.no_keytab
                ),
            ),
            rpc::Error::Altered | rpc::Error::Replayed => {
                (Event::KerberosForgery, error.to_string())
            }
            rpc::Error::Kerberos(cause) if let Some(cure) = cause.kind().cure() => {
                (Event::KerberosFailure, format!("{error}; {cure}"))
            }
            rpc::Error::Kerberos(_) | rpc::Error::TooLong { .. } | rpc::Error::UserLookup(_) => {
                (Event::KerberosFailure, error.to_string())
            }
            rpc::Error::Tls(rpc::tls::Error::Rejected(_)) if self.security.admits_by_keys() => (
                Event::TlsFailure,
                "it does not trust this server's key; have its user paste the command that the \
                 server printed"
                    .to_owned(),
            ),
            rpc::Error::Tls(_) => (Event::TlsFailure, error.to_string()),
            _ => (
                Event::TlsFailure,
                format!("its TLS handshake did not finish ({error})"),
            ),
        };
        self.common.count(event);
        self.common.refusals.log(peer.addr.ip(), why);
    }
}
