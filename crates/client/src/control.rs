//! The TLS connection that an RDMA connection in clear text needs beside it.

use std::{fmt, io};

use flitfs_nfs::listeners::{self, Listener};
use flitfs_rpc as rpc;
use flitfs_rpc::client::{Control, RdmaPorts, ReplySize};
use futures_util::future::BoxFuture;

use crate::connection::{Connection, decode};
use crate::{Cause, Transport};

pub(crate) struct ControlConnection {
    pub(crate) tls: Connection,
    /// That of the RDMA connection.
    pub(crate) transport: Transport,
}

impl ControlConnection {
    /// Asks the server where it takes the transport.
    pub(crate) async fn ports(&self) -> Result<RdmaPorts, Cause> {
        let reply = self.tls.send(&listeners::List, ReplySize::new(0)).await;
        let reply = reply.map_err(|error| self.tls.error_cause(error))?;
        let name = self.transport.to_string();
        let mut listeners = decode::<Vec<Listener>>(&reply)?.into_iter();
        let listener = listeners.find(|it| it.provider == name.as_bytes());
        let listener = listener.ok_or(Cause::NoClearRdma(self.transport))?;
        let port =
            |port| u16::try_from(port).map_err(|_| Cause::Protocol("it names no valid port"));
        Ok(RdmaPorts {
            port: port(listener.port)?,
            udp_port: listener.udp_port.map(port).transpose()?,
        })
    }
}

impl Control for ControlConnection {
    fn rdma_ports(&self) -> BoxFuture<'_, Result<RdmaPorts, rpc::Error>> {
        Box::pin(async { Ok(self.ports().await.map_err(io::Error::other)?) })
    }

    fn disconnected(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.tls.rpc.disconnected())
    }
}

impl fmt::Debug for ControlConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlConnection").finish_non_exhaustive()
    }
}
