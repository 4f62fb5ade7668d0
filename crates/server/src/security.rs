//! How a server's callers can prove who they are.

use std::sync::Arc;

use flitfs_rpc::gss::Keytab;
use flitfs_rpc::server::{Authenticator, Kerberos};
use flitfs_rpc::{Flavor, tls};

use crate::policy::{Advice, KeyUsers, Options, XprtSec, user_named};

/// A server's keys, certificates and keytab. By default it has none.
#[derive(Clone, Default)]
pub(crate) struct Security {
    /// With a key or with a certificate.
    pub(crate) tls: Option<tls::Server>,
    pub(crate) keytab: Option<Keytab>,
    /// The keys that are let in. If there are any, nobody gets in without one.
    pub(crate) key_users: Arc<KeyUsers>,
    /// Whether RDMA connections may join the sessions that were made with keys.
    pub(crate) clear_rdma: bool,
}

impl Security {
    pub(crate) fn admits_by_keys(&self) -> bool {
        !self.key_users.is_empty()
    }

    pub(crate) fn authenticator(&self) -> Authenticator {
        Authenticator {
            tls: self.tls.clone(),
            kerberos: self
                .keytab
                .clone()
                .map(|keytab| Kerberos::new(keytab, user_named)),
        }
    }

    /// Why no call could ever satisfy `options`, and what to do about it.
    pub(crate) fn obstacle(&self, options: &Options, advice: &Advice) -> Option<String> {
        let has_flavor = options.by_flavor().any(|(flavor, _)| match flavor {
            Flavor::Sys => true,
            Flavor::None => !self.admits_by_keys(),
            Flavor::Kerberos(_) => self.keytab.is_some(),
        });
        let verifies_clients = self.tls.as_ref().is_some_and(tls::Server::verifies_clients);
        let has_connection = options.xprtsec.iter().any(|kind| match kind {
            XprtSec::None => !self.admits_by_keys(),
            XprtSec::Tls => self.tls.is_some(),
            XprtSec::Mtls => verifies_clients,
        });
        let (why, cure) = if has_flavor && has_connection {
            return None;
        } else if self.admits_by_keys() {
            (
                "it is closed to keys",
                "it must accept sec=sys and xprtsec=mtls",
            )
        } else if !has_flavor {
            (
                "it demands Kerberos, and the server has no keytab",
                advice.no_keytab,
            )
        } else if self.tls.is_none() {
            (
                "it demands TLS, and the server has no certificate",
                advice.no_certificate,
            )
        } else {
            (
                "it demands mtls, and the server trusts no authority",
                advice.no_authority,
            )
        };
        Some(format!("{why}; {cure}"))
    }
}
