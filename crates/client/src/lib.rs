//! An asynchronous NFS client for RDMA and TCP.
