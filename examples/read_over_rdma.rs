//! Reads a file over software RoCE, and writes it to standard output.

use std::io::Write;

use flitfs_client::{Client, Options, Transport, Url};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Vec::from_iter(std::env::args_os().skip(1));
    let mut options = Options::default();
    // `Transport::Verbs` would use an adapter. With `None` the client chooses, and may pick TCP.
    options.transport = Some(Transport::Roce);
    match &args[..] {
        [_] => {}
        [_, rdma_port, udp_port] => {
            options.rdma_port = rdma_port.to_string_lossy().parse()?;
            options.udp_port = udp_port.to_string_lossy().parse()?;
        }
        _ => return Err("usage: read_over_rdma URL [RDMA_PORT UDP_PORT]".into()),
    }
    let url = Url::parse(&args[0])?;

    let client = Client::connect(&url, &options).await?;
    let printed = print(&client, &url).await;
    // Close even after a failure, to tell the server that the client has gone.
    client.close().await;
    Ok(printed?)
}

async fn print(client: &Client, url: &Url) -> std::io::Result<()> {
    let mut chunks = client.open(url.path()).await?.chunks().await?;
    while let Some(chunk) = chunks.next().await {
        std::io::stdout().write_all(&chunk?)?;
    }
    std::io::stdout().flush()
}
