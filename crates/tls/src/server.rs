//! The settings of a server.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::server::{AlwaysResolvesServerRawPublicKeys, UnbufferedServerConnection};

use crate::certificates::{Authorities, first_host, read_identity};
use crate::error::{Error, FileError};
use crate::key::{PrivateKey, PublicKey};
use crate::provider::{ALPN, server_builder};
use crate::session::{Session, Side};
use crate::verify_certificate::client_verifier;
use crate::verify_key::ClientKeyVerifier;

/// What a server shows, and what it asks of its clients. Clones share a [reload](Self::reload).
#[derive(Clone, Debug)]
pub struct Server {
    config: Arc<Mutex<Arc<ServerConfig>>>,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    Key(PublicKey),
    Files(Arc<CertificateFiles>),
}

#[derive(Debug)]
struct CertificateFiles {
    chain: PathBuf,
    key: PathBuf,
    authorities: Option<PathBuf>,
}

impl Server {
    /// A server that shows `own`, and has each client prove that it holds some key.
    pub fn with_key(own: &PrivateKey) -> Self {
        let shown = AlwaysResolvesServerRawPublicKeys::new(own.signer.clone());
        let config = server_builder()
            .with_client_cert_verifier(Arc::new(ClientKeyVerifier))
            .with_cert_resolver(Arc::new(shown));
        Self {
            config: Arc::new(finish(config).into()),
            source: Source::Key(own.public()),
        }
    }

    /// A server that shows a certificate `chain`, and has its `key`. With `authorities`, a client
    /// may show a certificate from one of them. All are PEM files.
    pub fn with_certificates(
        chain: &Path,
        key: &Path,
        authorities: Option<&Path>,
    ) -> Result<Self, FileError> {
        let files = CertificateFiles {
            chain: chain.into(),
            key: key.into(),
            authorities: authorities.map(Into::into),
        };
        Ok(Self {
            config: Arc::new(files.read()?.into()),
            source: Source::Files(Arc::new(files)),
        })
    }

    /// The key that the server shows, unless it has a certificate.
    pub fn key(&self) -> Option<PublicKey> {
        match self.source {
            Source::Key(key) => Some(key),
            Source::Files(_) => None,
        }
    }

    /// A host name that the server's certificate is valid for.
    pub fn host(&self) -> Option<String> {
        match &self.source {
            Source::Key(_) => None,
            Source::Files(files) => first_host(&files.chain),
        }
    }

    /// Whether a client can prove who it is, by a key or a certificate.
    pub fn verifies_clients(&self) -> bool {
        match &self.source {
            Source::Key(_) => true,
            Source::Files(files) => files.authorities.is_some(),
        }
    }

    /// Reads the certificate files again, for new connections. After an error, nothing has changed.
    pub fn reload(&self) -> Result<(), FileError> {
        if let Source::Files(files) = &self.source {
            let config = files.read()?;
            *self.config.lock() = config;
        }
        Ok(())
    }

    /// Awaits a handshake.
    pub fn start(&self) -> Result<Session, Error> {
        let connection = UnbufferedServerConnection::new(self.config.lock().clone());
        let side = Side::Server(connection.map_err(Error::from_rustls)?);
        Ok(Session::new(side, self.key().is_some()))
    }
}

impl CertificateFiles {
    fn read(&self) -> Result<Arc<ServerConfig>, FileError> {
        let builder = match &self.authorities {
            Some(path) => server_builder()
                .with_client_cert_verifier(client_verifier(Authorities::read(path)?)),
            None => server_builder().with_no_client_auth(),
        };
        let identity = read_identity(&self.chain, &self.key)?;
        Ok(finish(builder.with_cert_resolver(identity)))
    }
}

fn finish(mut config: ServerConfig) -> Arc<ServerConfig> {
    config.alpn_protocols = vec![ALPN.into()];
    config.ignore_client_order = true;
    // Connections last long, so resuming one would gain little.
    config.send_tls13_tickets = 0;
    Arc::new(config)
}
