//! An XDR codec that borrows what it decodes and keeps bulk data out of line.
