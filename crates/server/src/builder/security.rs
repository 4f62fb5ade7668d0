//! The settings for keys, certificates and Kerberos.

use std::sync::Arc;

use flitfs_rpc::gss::Keytab;
use flitfs_rpc::tls::{self, PrivateKey, PublicKey};
use flitfs_rpc::{Flavor, SysCredential, Transport};
use rustix::process;

use super::Builder;
use crate::StartError;
use crate::listen::ListenConfig;
use crate::policy::{KeyUsers, NO_ID, User, XprtSec};
use crate::security::Security;

impl Builder {
    /// Admits only clients that prove over TLS that they hold an allowed key. The server shows `own`,
    /// whose holder gets in as the serving user.
    ///
    /// Such a client may come from any host, unless [`Self::allow`] or the exports name some. It acts
    /// as one user, whatever its calls claim. RDMA is served only with [`Self::clear_rdma`].
    pub fn require_keys(mut self, own: PrivateKey) -> Self {
        self.own_key = Some(own);
        self
    }

    /// Lets in the holder of `key` as `user`, on a server that [requires keys](Self::require_keys).
    /// Root is not squashed, if it is named here.
    pub fn allow_key(mut self, key: PublicKey, user: User) -> Self {
        self.allowed_keys.push((key, user));
        self
    }

    /// Lets an RDMA connection join an NFSv4 session that its host has made with a key.
    ///
    /// Other users stay out. But RDMA is not encrypted, so whoever can read the fabric sees the data,
    /// and can act as that key's user.
    pub fn clear_rdma(mut self, allows: bool) -> Self {
        self.clear_rdma = allows;
        self
    }

    /// Offers RPC-with-TLS, with the certificate that `tls` has. Keep a clone to
    /// [reload](tls::Server::reload) that.
    pub fn tls(mut self, tls: tls::Server) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Offers Kerberos. A principal acts as the local user that krb5.conf's `auth_to_local` names, or
    /// else as the anonymous user.
    pub fn keytab(mut self, keytab: Keytab) -> Self {
        self.keytab = Some(keytab);
        self
    }

    /// Accepts just these security flavors, the preferred first. With a [keytab](Self::keytab) the
    /// default is those of Kerberos, and otherwise AUTH_SYS and AUTH_NONE.
    pub fn flavors(mut self, flavors: impl IntoIterator<Item = Flavor>) -> Self {
        self.flavors = Some(flavors.into_iter().collect());
        self
    }

    /// Accepts just these kinds of connection. With a [certificate](Self::tls) the default is TLS,
    /// and mutual TLS if that can verify clients.
    pub fn xprtsec(mut self, kinds: impl IntoIterator<Item = XprtSec>) -> Self {
        self.xprtsec = Some(kinds.into_iter().collect());
        self
    }

    pub(super) fn effective_flavors(&self) -> Vec<Flavor> {
        let mut default = Vec::from(Flavor::ALL);
        default.retain(|flavor| matches!(flavor, Flavor::Kerberos(_)) == self.keytab.is_some());
        self.flavors.clone().unwrap_or(default)
    }

    pub(super) fn effective_xprtsec(&self) -> Vec<XprtSec> {
        let default = match &self.tls {
            Some(tls) if tls.verifies_clients() => vec![XprtSec::Mtls],
            Some(_) => vec![XprtSec::Tls],
            None => XprtSec::ALL.into(),
        };
        self.xprtsec.clone().unwrap_or(default)
    }

    pub(super) fn security(&self) -> Result<Security, StartError> {
        let Some(own) = &self.own_key else {
            let has_key = self.tls.as_ref().is_some_and(|tls| tls.key().is_some());
            if self.clear_rdma || !self.allowed_keys.is_empty() || has_key {
                return Err(StartError::KeysNotRequired);
            }
            return Ok(Security {
                tls: self.tls.clone(),
                keytab: self.keytab.clone(),
                ..Security::default()
            });
        };
        if self.tls.is_some() || self.keytab.is_some() {
            return Err(StartError::KeysAndMore);
        }
        Ok(Security {
            tls: Some(tls::Server::with_key(own)),
            keytab: None,
            key_users: Arc::new(self.key_users(own.public())?),
            clear_rdma: self.clear_rdma,
        })
    }

    fn key_users(&self, own: PublicKey) -> Result<KeyUsers, StartError> {
        let ids = |User { uid, gid }| SysCredential {
            uid,
            gid,
            groups: Default::default(),
        };
        let mut users = KeyUsers::new();
        // The serving user's key may well be on a list that a whole team shares.
        for &(key, user) in self.allowed_keys.iter().filter(|(key, _)| *key != own) {
            let earlier = users.insert(key, ids(user));
            if [user.uid, user.gid].contains(&NO_ID) || earlier.is_some_and(|it| it != ids(user)) {
                return Err(StartError::KeyUser(key));
            }
        }
        let mut serving = ids(User::current());
        let groups = process::getgroups().map_err(std::io::Error::from)?;
        serving
            .groups
            .extend(groups.into_iter().map(|gid| gid.as_raw()));
        users.insert(own, serving);
        Ok(users)
    }

    /// Where to listen, if the settings of this builder make the one export.
    pub(super) fn listen_for_directory(&self) -> Result<ListenConfig, StartError> {
        let accepts_clear = self.effective_xprtsec().contains(&XprtSec::None);
        self.listen_with_security(&self.security()?, accepts_clear)
    }

    /// Leaves RDMA out if no call on it could succeed, since it has no TLS.
    pub(super) fn listen_with_security(
        &self,
        security: &Security,
        accepts_clear: bool,
    ) -> Result<ListenConfig, StartError> {
        let mut listen = self.listen.clone();
        if security.admits_by_keys() && !listen.includes(Transport::Tcp) {
            return Err(StartError::TlsNeedsTcp);
        }
        if !accepts_clear || security.admits_by_keys() && !security.clear_rdma {
            let transports = listen
                .transports
                .get_or_insert_with(|| vec![Transport::Tcp]);
            if transports.iter().any(|it| matches!(it, Transport::Rdma(_))) {
                return Err(StartError::TlsNeedsTcp);
            }
        }
        listen.allows_addresses |= security.clear_rdma;
        Ok(listen)
    }
}
