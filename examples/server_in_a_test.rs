//! Tests that each start an NFS/RDMA server, on ports of its own, and so run in parallel.

#![cfg(test)]

use std::error::Error;
use std::io::ErrorKind;
use std::sync::Arc;

use flitfs_client::{Client, Options, Transport};
use flitfs_server::{Server, fs::MemoryFs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Starts an empty server in memory, and connects a client. The server stops when it is dropped.
async fn start(transport: Transport) -> Result<(Server, Client)> {
    let builder = Server::builder().any_ports().writable(true);
    let server = builder.start(Arc::new(MemoryFs::new()))?;
    let ports = server.ports();

    let mut options = Options::default();
    options.transport = Some(transport);
    options.rdma_port = ports.rdma.ok_or("RDMA is not served")?;
    options.udp_port = ports.udp.ok_or("RoCE is not served")?;
    let url = format!("nfs://127.0.0.1:{}/", ports.tcp).parse()?;
    Ok((server, Client::connect(&url, &options).await?))
}

#[tokio::test]
async fn a_file_comes_back_over_roce() -> Result<()> {
    let (_server, client) = start(Transport::Roce).await?;
    let data = vec![7; 100_000];
    let file = client.create_new("/file", 0o644).await?;
    file.write_at(0, data.clone()).await?;
    file.sync().await?;
    assert_eq!(file.read_at(0, 200_000).await?, data);
    Ok(())
}

#[tokio::test]
async fn two_servers_share_nothing() -> Result<()> {
    let (_first_server, first) = start(Transport::Iwarp).await?;
    let (_second_server, second) = start(Transport::Iwarp).await?;
    first.create_new("/file", 0o644).await?;
    let missing = second.metadata("/file").await.unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::NotFound);
    Ok(())
}
