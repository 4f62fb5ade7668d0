//! ACLs that a client sets and reads, beside nfsd.
