//! The InfiniBand transport, with no I/O, no clock and no knowledge of the link under it.

pub(crate) mod memory;
