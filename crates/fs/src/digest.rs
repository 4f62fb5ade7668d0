//! The one hash function whose values are stored or given to clients. It must never change.

use std::hash::Hasher;

use siphasher::sip128::{Hasher128, SipHasher24};

/// SipHash-2-4 of the concatenation of `parts`, with 128 bits of output and a key of zeros.
pub(crate) fn digest(parts: &[&[u8]]) -> u128 {
    let mut hasher = SipHasher24::new();
    parts.iter().for_each(|part| hasher.write(part));
    hasher.finish128().as_u128()
}

/// The low half of [`digest`].
pub(crate) fn digest64(parts: &[&[u8]]) -> u64 {
    digest(parts) as u64
}
