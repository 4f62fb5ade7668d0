//! File handles that cannot be forged.
//!
//! | Bytes | Field |
//! |---|---|
//! | 1 | format version, 1 |
//! | 4 | export tag: the start of the MAC of the empty string |
//! | up to 47 | the back end's [`FileId`] |
//! | 12 | the start of the MAC of the fields above |
//!
//! The MAC of some bytes is SipHash-2-4 with 128 bits of output, over the length of the export's
//! root id (one byte), that id, and those bytes. A handle of one export is therefore worthless in
//! another, even under the same key. Clients keep handles across upgrades, so this format must
//! never change.

use std::hash::Hasher;

use flitfs_fs::{Error, FileId};
use flitfs_nfs::v3::Handle;
use siphasher::sip128::{Hasher128, SipHasher24};
use subtle::ConstantTimeEq;

/// Signs and verifies the handles of one export.
pub(super) struct HandleSigner {
    /// The state that every MAC starts from: keyed, and already fed with the root id.
    hasher: SipHasher24,
    header: [u8; HEADER_BYTES],
}

/// The field that tells the handles of a server's exports apart.
pub(super) type ExportTag = u32;

/// The export that `handle` names. The MAC is not checked.
pub(super) fn tag_of(handle: &[u8]) -> ExportTag {
    match *handle {
        [_, a, b, c, d, ..] => ExportTag::from_be_bytes([a, b, c, d]),
        _ => 0,
    }
}

/// The file that `handle` names. The MAC is not checked.
pub(super) fn id_of(handle: &[u8]) -> Option<FileId> {
    let (signed, _mac) = handle.split_last_chunk::<MAC_BYTES>()?;
    FileId::new(signed.get(HEADER_BYTES..)?)
}

/// Why some bytes are not a handle that the caller may use.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum HandleError {
    #[error("a file handle is malformed")]
    Malformed,
    #[error("a file handle is of a directory that is not exported, or was made with another key")]
    Foreign,
    /// The caller may not use the handle's export, or must try again later.
    #[error(transparent)]
    Refused(Error),
}

impl HandleSigner {
    pub(super) fn new(key: [u8; 16], root: &FileId) -> Self {
        let mut hasher = SipHasher24::new_with_key(&key);
        hasher.write(&[root.as_bytes().len() as u8]);
        hasher.write(root.as_bytes());
        let [a, b, c, d, ..] = hasher.finish128().as_bytes();
        Self {
            hasher,
            header: [VERSION, a, b, c, d],
        }
    }

    pub(super) fn tag(&self) -> ExportTag {
        tag_of(&self.header)
    }

    pub(super) fn sign(&self, id: &FileId) -> Handle {
        let mut bytes = [0; Handle::BYTES_MAX];
        let signed = HEADER_BYTES + id.as_bytes().len();
        bytes[..HEADER_BYTES].copy_from_slice(&self.header);
        bytes[HEADER_BYTES..signed].copy_from_slice(id.as_bytes());
        let mac = self.mac(&bytes[..signed]);
        bytes[signed..][..MAC_BYTES].copy_from_slice(&mac);
        Handle::new(&bytes[..signed + MAC_BYTES]).expect("the buffer is as long as a handle")
    }

    pub(super) fn verify(&self, handle: &[u8]) -> Result<FileId, HandleError> {
        let (signed, mac) = handle
            .split_last_chunk::<MAC_BYTES>()
            .ok_or(HandleError::Malformed)?;
        let id = signed
            .get(HEADER_BYTES..)
            .and_then(FileId::new)
            .ok_or(HandleError::Malformed)?;
        // The comparison takes constant time, so that its timing does not help to guess a MAC.
        if as_number(&self.mac(signed)).ct_eq(&as_number(mac)).into() {
            Ok(id)
        } else {
            Err(HandleError::Foreign)
        }
    }

    fn mac(&self, signed: &[u8]) -> [u8; MAC_BYTES] {
        let mut hasher = self.hasher;
        hasher.write(signed);
        let [mac @ .., _, _, _, _] = hasher.finish128().as_bytes();
        mac
    }
}

/// A MAC as one number, which takes one constant-time comparison instead of one for each byte.
fn as_number(mac: &[u8; MAC_BYTES]) -> u128 {
    let mut bytes = [0; 16];
    bytes[..MAC_BYTES].copy_from_slice(mac);
    u128::from_ne_bytes(bytes)
}

const VERSION: u8 = 1;
const HEADER_BYTES: usize = 5;
const MAC_BYTES: usize = 12;
const _: () = assert!(HEADER_BYTES + FileId::LEN_MAX + MAC_BYTES == Handle::BYTES_MAX);

#[cfg(test)]
mod tests {
    use super::*;

    fn signer(key: u8, root: u64) -> HandleSigner {
        HandleSigner::new([key; 16], &root.into())
    }

    #[test]
    fn the_handle_format_is_the_one_that_clients_already_hold() {
        let handle = signer(7, 1).sign(&2.into());
        assert_eq!(
            format!("{handle:?}"),
            "01ad96c60e000000000000000256f1bac86d04971bb31efa82"
        );
    }

    #[test]
    fn ids_of_every_length_survive_signing_and_verifying() {
        for len in 0..=FileId::LEN_MAX {
            let id = FileId::new(&vec![0xa5; len]).unwrap();
            assert_eq!(
                signer(7, 1).verify(signer(7, 1).sign(&id).as_bytes()),
                Ok(id)
            );
        }
    }

    #[test]
    fn a_handle_with_a_flipped_bit_or_cut_short_is_refused() {
        let signer = signer(7, 1);
        let handle = signer.sign(&2.into());
        for bit in 0..handle.as_bytes().len() * 8 {
            let mut bytes = handle.as_bytes().to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(signer.verify(&bytes), Err(HandleError::Foreign));
            assert!(signer.verify(&handle.as_bytes()[..bit / 8]).is_err());
        }
    }

    #[test]
    fn a_handle_is_foreign_under_another_key_or_export() {
        let handle = signer(7, 1).sign(&2.into());
        assert_eq!(
            signer(8, 1).verify(handle.as_bytes()),
            Err(HandleError::Foreign)
        );
        assert_eq!(
            signer(7, 2).verify(handle.as_bytes()),
            Err(HandleError::Foreign)
        );
    }
}
