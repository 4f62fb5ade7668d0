//! What the tests of several crates share.
//!
//! This crate depends on no other crate of flitfs, so the tests of a low layer build nothing above it.

mod acl;
mod kdc;
mod process;
mod record;
mod wait;

use bytes::Bytes;

pub use crate::acl::{set_acl, stored_acl};
pub use crate::kdc::Kdc;
pub use crate::process::{Checked, KillOnDrop, is_rerun_under, open_files, wrapped};
pub use crate::record::{read_record, record};
pub use crate::wait::{TIMEOUT, eventually, until, wait_until};

/// `len` pseudo-random bytes that depend only on `len`.
///
/// No byte is zero, so data cannot be mistaken for a hole, for padding or for a cleared buffer.
pub fn pattern(len: usize) -> Bytes {
    const LOW_BITS: u128 = u128::from_ne_bytes([1; 16]);

    // Whole words at a time, because tests are built without optimization and ask for megabytes.
    let mut bytes = vec![0; len.next_multiple_of(16)];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    for word in bytes.as_chunks_mut().0 {
        *word = (u128::from_ne_bytes(*word) | LOW_BITS).to_ne_bytes();
    }
    bytes.truncate(len);
    bytes.into()
}
