//! The cryptography and the protocol settings that both ends use.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, cipher_suite};
use rustls::{ClientConfig, ConfigBuilder, ServerConfig, WantsVerifier, version};

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds in seconds with a C compiler alone"
)]
pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    Arc::new(CryptoProvider {
        // The fastest comes first.
        cipher_suites: vec![
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ],
        ..ring::default_provider()
    })
});

pub(crate) fn client_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&version::TLS13])
        .expect("the provider has suites for TLS 1.3")
}

pub(crate) fn server_builder() -> ConfigBuilder<ServerConfig, WantsVerifier> {
    ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&version::TLS13])
        .expect("the provider has suites for TLS 1.3")
}

/// The application protocol (RFC 9289 §7.2).
pub(crate) const ALPN: &[u8] = b"sunrpc";
