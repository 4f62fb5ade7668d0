//! Checking a peer's certificate.
//!
//! This is rustls's check with two additions. `openssl req -x509` marks a self-signed certificate as
//! an authority, and rustls lets no authority be a peer. Linux's `tlshd` does, so such a certificate
//! is accepted if it is itself among the trusted ones. And a certificate may be meant for RPC alone,
//! in place of the web (RFC 9289 §5.2.1.1).

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, OtherError, SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage};

use crate::certificates::Authorities;
use crate::provider::PROVIDER;

type Verified<T> = Result<T, rustls::Error>;

#[derive(Debug)]
pub(crate) struct CertificateVerifier<V: ?Sized> {
    standard: Arc<V>,
    authorities: Authorities,
}

pub(crate) fn server_verifier(authorities: Authorities) -> Arc<dyn ServerCertVerifier> {
    let standard =
        WebPkiServerVerifier::builder_with_provider(authorities.roots.clone(), PROVIDER.clone());
    Arc::new(CertificateVerifier {
        standard: standard.build().expect("there is an authority"),
        authorities,
    })
}

/// A client need not show a certificate. Each export says whether that is enough.
pub(crate) fn client_verifier(authorities: Authorities) -> Arc<dyn ClientCertVerifier> {
    let standard =
        WebPkiClientVerifier::builder_with_provider(authorities.roots.clone(), PROVIDER.clone());
    let standard = standard.allow_unauthenticated().clear_root_hint_subjects();
    Arc::new(CertificateVerifier {
        standard: standard.build().expect("there is an authority"),
        authorities,
    })
}

impl<V: ?Sized> CertificateVerifier<V> {
    /// Whether `error` only says that `shown` is an authority, and it is a trusted one. That error
    /// comes after the check of the certificate's dates.
    fn is_trusted_itself(&self, shown: &CertificateDer<'_>, error: &rustls::Error) -> bool {
        let rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(inner))) = error
        else {
            return false;
        };
        matches!(inner.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
            && self
                .authorities
                .certificates
                .iter()
                .any(|trusted| trusted == shown)
    }

    /// Whether `shown` is valid for the key purpose with this `oid`.
    fn is_valid_for(
        &self,
        oid: &'static [u8],
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> bool {
        let algorithms = PROVIDER.signature_verification_algorithms.all;
        let roots = &self.authorities.roots.roots;
        let usage = KeyUsage::required_if_present(oid);
        EndEntityCert::try_from(shown).is_ok_and(|shown| {
            shown
                .verify_for_usage(algorithms, roots, intermediates, now, usage, None, None)
                .is_ok()
        })
    }
}

impl ServerCertVerifier for CertificateVerifier<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verified<ServerCertVerified> {
        match self
            .standard
            .verify_server_cert(shown, intermediates, name, ocsp, now)
        {
            Err(error)
                if self.is_trusted_itself(shown, &error)
                    || self.is_valid_for(RPC_TLS_SERVER, shown, intermediates, now) =>
            {
                verify_server_name(&shown.try_into()?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.standard
            .verify_tls12_signature(message, shown, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.standard
            .verify_tls13_signature(message, shown, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

impl ClientCertVerifier for CertificateVerifier<dyn ClientCertVerifier> {
    fn client_auth_mandatory(&self) -> bool {
        self.standard.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.standard.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Verified<ClientCertVerified> {
        match self.standard.verify_client_cert(shown, intermediates, now) {
            Err(error)
                if self.is_trusted_itself(shown, &error)
                    || self.is_valid_for(RPC_TLS_CLIENT, shown, intermediates, now) =>
            {
                Ok(ClientCertVerified::assertion())
            }
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.standard
            .verify_tls12_signature(message, shown, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.standard
            .verify_tls13_signature(message, shown, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

/// id-kp-rpcTLSClient and id-kp-rpcTLSServer, 1.3.6.1.5.5.7.3.33 and 34.
const RPC_TLS_CLIENT: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 33];
const RPC_TLS_SERVER: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 34];
