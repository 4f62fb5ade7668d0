//! Ed25519 keys, and their forms as text.

use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use data_encoding::{BASE64, BASE64URL_NOPAD};
use rustls::crypto::ring::sign::any_eddsa_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::CertifiedKey;

/// The public half of a key. As text it is one word: `ed25519:` and 43 characters.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    /// The key in the encoding of RFC 8032.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The key in a `SubjectPublicKeyInfo`, unless it is of another kind.
    pub(crate) fn from_der(der: &[u8]) -> Option<Self> {
        Some(Self(der.strip_prefix(PUBLIC_DER_PREFIX)?.try_into().ok()?))
    }
}

impl From<[u8; 32]> for PublicKey {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{TEXT_PREFIX}{}", BASE64URL_NOPAD.encode(&self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PublicKey {
    type Err = InvalidKey;

    /// Parses the word. White space around it, as a file or a paste may add, is ignored.
    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        let encoded = text.trim().strip_prefix(TEXT_PREFIX).ok_or(InvalidKey)?;
        let bytes = BASE64URL_NOPAD.decode(encoded.as_bytes());
        let bytes = bytes.ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or(InvalidKey)
    }
}

/// A text is not a [`PublicKey`].
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[error("not a public key, which is `{TEXT_PREFIX}` followed by 43 letters, digits, `-` and `_`")]
pub struct InvalidKey;

/// A key pair. Its `Debug` form shows only the public half.
#[derive(Clone)]
pub struct PrivateKey {
    public: PublicKey,
    pub(crate) signer: Arc<CertifiedKey>,
}

impl PrivateKey {
    /// Makes a key that is stored nowhere.
    pub fn generate() -> io::Result<Self> {
        Ok(Self::from_pem(generate_pem()?.as_bytes()).expect("the key was just made"))
    }

    /// The public half.
    pub fn public(&self) -> PublicKey {
        self.public
    }

    pub(crate) fn from_pem(pem: &[u8]) -> Option<Self> {
        let key = any_eddsa_type(&PrivatePkcs8KeyDer::from_pem_slice(pem).ok()?).ok()?;
        let public_der = key.public_key()?.to_vec();
        Some(Self {
            public: PublicKey::from_der(&public_der)?,
            signer: Arc::new(CertifiedKey::new(
                vec![CertificateDer::from(public_der)],
                key,
            )),
        })
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PrivateKey").field(&self.public).finish()
    }
}

/// A new private key, as `openssl genpkey -algorithm ed25519` writes it.
pub(crate) fn generate_pem() -> io::Result<String> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed)?;
    let encoded = BASE64.encode(&[PRIVATE_DER_PREFIX, &seed].concat());
    Ok(format!(
        "-----BEGIN PRIVATE KEY-----\n{encoded}\n-----END PRIVATE KEY-----\n"
    ))
}

const TEXT_PREFIX: &str = "ed25519:";
/// All that precedes the 32 bytes of a public key in its DER form (RFC 8410 §4).
const PUBLIC_DER_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
/// The same for a private key (RFC 8410 §7).
const PRIVATE_DER_PREFIX: &[u8] =
    b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
