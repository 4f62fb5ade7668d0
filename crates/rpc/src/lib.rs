//! ONC RPC over TCP and over RDMA.
