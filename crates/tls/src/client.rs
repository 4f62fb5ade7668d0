//! The settings of a client.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::ClientConfig;
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption, UnbufferedClientConnection};
use rustls::pki_types::ServerName;

use crate::certificates::{Authorities, read_identity};
use crate::error::{Error, FileError};
use crate::key::{PrivateKey, PublicKey};
use crate::provider::{ALPN, client_builder};
use crate::session::{Session, Side};
use crate::verify_certificate::server_verifier;
use crate::verify_key::ServerKeyVerifier;

/// What a client shows to one server, and what it expects of it. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Client {
    config: Arc<ClientConfig>,
    expected: Expected,
}

#[derive(Clone, Debug)]
enum Expected {
    Key(Arc<ServerKeyVerifier>),
    /// A certificate for this host.
    Certificate(String),
}

impl Client {
    /// A client that shows `own`, and accepts a server with any of the `trusted` keys. Once a server
    /// has proved to hold one, this client and its clones accept only that one.
    pub fn with_key(own: &PrivateKey, trusted: Vec<PublicKey>) -> Self {
        let proved = OnceLock::new();
        let verifier = Arc::new(ServerKeyVerifier { trusted, proved });
        let own = AlwaysResolvesClientRawPublicKeys::new(own.signer.clone());
        let config = client_builder()
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(own));
        Self::new(config, Expected::Key(verifier))
    }

    /// A client that accepts a certificate for `host` from one of the `authorities`. If it has an
    /// `identity`, which is a certificate chain and its key, it shows that. All are PEM files.
    pub fn with_certificates(
        host: &str,
        authorities: &Path,
        identity: Option<(&Path, &Path)>,
    ) -> Result<Self, FileError> {
        let builder = client_builder()
            .dangerous()
            .with_custom_certificate_verifier(server_verifier(Authorities::read(authorities)?));
        let config = match identity {
            Some((chain, key)) => builder.with_client_cert_resolver(read_identity(chain, key)?),
            None => builder.with_no_client_auth(),
        };
        Ok(Self::new(config, Expected::Certificate(host.into())))
    }

    fn new(mut config: ClientConfig, expected: Expected) -> Self {
        config.alpn_protocols = vec![ALPN.into()];
        config.resumption = Resumption::disabled();
        let config = Arc::new(config);
        Self { config, expected }
    }

    /// The key that the server has proved to hold, if keys are in use and it has.
    pub fn server_key(&self) -> Option<PublicKey> {
        match &self.expected {
            Expected::Key(verifier) => verifier.proved.get().copied(),
            Expected::Certificate(_) => None,
        }
    }

    /// Begins a handshake.
    pub fn start(&self) -> Result<Session, Error> {
        let name = match &self.expected {
            // An address is not sent to the server, which has no use for a name.
            Expected::Key(_) => Ipv4Addr::UNSPECIFIED.into(),
            Expected::Certificate(host) => ServerName::try_from(host.clone())
                .map_err(|_| Error::Other(format!("no certificate can name {host:?}")))?,
        };
        let connection = UnbufferedClientConnection::new(self.config.clone(), name);
        let side = Side::Client(connection.map_err(Error::from_rustls)?);
        Ok(Session::new(
            side,
            matches!(self.expected, Expected::Key(_)),
        ))
    }
}
