//! Reading certificates and their keys from PEM files.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::error::{Error, FileError};
use crate::provider::PROVIDER;

/// The certificates that an end trusts.
#[derive(Debug)]
pub(crate) struct Authorities {
    pub(crate) certificates: Vec<CertificateDer<'static>>,
    pub(crate) roots: Arc<RootCertStore>,
}

impl Authorities {
    pub(crate) fn read(path: &Path) -> Result<Self, FileError> {
        let certificates = read_certificates(path)?;
        let mut roots = RootCertStore::empty();
        // A system's bundle may have some of kinds that are not supported.
        roots.add_parsable_certificates(certificates.iter().cloned());
        if roots.is_empty() {
            return Err(FileError::invalid(
                path,
                "none of its certificates is valid",
            ));
        }
        let roots = Arc::new(roots);
        Ok(Self {
            certificates,
            roots,
        })
    }
}

/// Reads an end's own chain of certificates, and the private key of the first.
pub(crate) fn read_identity(chain: &Path, key: &Path) -> Result<Arc<SingleCertAndKey>, FileError> {
    let certificates = read_certificates(chain)?;
    let private = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|_| FileError::invalid(key, "no private key in PEM form, without a password"))?;
    match CertifiedKey::from_der(certificates, private, &PROVIDER) {
        Ok(identity) => Ok(Arc::new(identity.into())),
        Err(rustls::Error::InconsistentKeys(_)) => {
            let why = format!("not the key of the first certificate in {chain:?}");
            Err(FileError::invalid(key, why))
        }
        Err(error @ rustls::Error::InvalidCertificate(_)) => {
            Err(FileError::invalid(chain, Error::from_rustls(error)))
        }
        Err(_) => Err(FileError::invalid(
            key,
            "the key must be RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519",
        )),
    }
}

/// The first host that the first certificate of `chain` names in full.
pub(crate) fn first_host(chain: &Path) -> Option<String> {
    let certificates = read_certificates(chain).ok()?;
    let own = webpki::EndEntityCert::try_from(&certificates[0]).ok()?;
    let mut names = own.valid_dns_names();
    names.find(|name| !name.contains('*')).map(Into::into)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, FileError> {
    let certificates = CertificateDer::pem_slice_iter(&read(path)?).collect::<Result<Vec<_>, _>>();
    let certificates = certificates.ok().filter(|found| !found.is_empty());
    certificates.ok_or_else(|| FileError::invalid(path, "no certificate in PEM form"))
}

fn read(path: &Path) -> Result<Vec<u8>, FileError> {
    let mut pem = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX as u64 + 1).read_to_end(&mut pem))
        .map_err(FileError::at(path))?;
    if pem.len() > FILE_BYTES_MAX {
        return Err(FileError::invalid(path, "it is longer than 4 MiB"));
    }
    Ok(pem)
}

const FILE_BYTES_MAX: usize = 4 << 20;
