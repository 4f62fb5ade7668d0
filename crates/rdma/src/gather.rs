//! The gather list for one send on a socket. Short runs of bytes are copied into one buffer, and
//! long payloads are referenced without a copy.

use std::io::IoSlice;
use std::ops::Range;

use bytes::Bytes;
use smallvec::SmallVec;

pub(crate) enum Part {
    /// A range of the buffer that holds the copies.
    Copied(Range<usize>),
    Referenced(Bytes),
}

/// Room for any batch, so that sending one allocates nothing.
pub(crate) type Slices<'a> = SmallVec<[IoSlice<'a>; SLICES_MAX]>;
pub(crate) const SLICES_MAX: usize = 512;

pub(crate) fn slices<'a>(parts: &'a [Part], copied: &'a [u8]) -> Slices<'a> {
    let slice = |part: &'a Part| match part {
        Part::Copied(range) => IoSlice::new(&copied[range.clone()]),
        Part::Referenced(bytes) => IoSlice::new(bytes),
    };
    parts.iter().map(slice).collect()
}

/// A copy of all the bytes, for a capture.
pub(crate) fn flatten(slices: &[IoSlice<'_>]) -> Vec<u8> {
    Vec::from_iter(slices.iter().map(|slice| &**slice)).concat()
}
