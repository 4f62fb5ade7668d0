//! An NFS server for RDMA and TCP.
