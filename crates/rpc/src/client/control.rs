//! Ties an RDMA connection in clear text to a connection that has proved who the server is.
//!
//! Any user can take an RDMA port once the server has let go of it. So the RDMA connection ends with
//! the control connection, and is made again only to a port that the server has just named.

use std::fmt;

use futures_util::future::BoxFuture;

use crate::Error;

/// The connection on which an RDMA connection depends.
pub trait Control: fmt::Debug + Send + Sync {
    /// Asks the server where it takes the RDMA connection now.
    fn rdma_ports(&self) -> BoxFuture<'_, Result<RdmaPorts, Error>>;

    /// Returns once the control connection is down.
    fn disconnected(&self) -> BoxFuture<'_, ()>;
}

/// Where a server takes connections of one RDMA provider.
#[derive(Clone, Copy, Debug)]
pub struct RdmaPorts {
    /// The RDMA service port.
    pub port: u16,
    /// The UDP port of software RoCE or Omni-Path.
    pub udp_port: Option<u16>,
}
