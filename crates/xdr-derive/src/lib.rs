//! Derive macros for flitfs-xdr.
