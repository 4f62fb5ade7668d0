//! RDMA connections in user space, with no RDMA hardware.
