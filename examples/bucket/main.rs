//! Serves a bucket read-only, through the `object_store` crate.
//!
//! The bucket here is in memory, and each request to it takes as many milliseconds as the first
//! argument says. For a real one, turn on that crate's `aws` feature and give [`Bucket::new`] what
//! `AmazonS3Builder::from_env().build()` returns.

mod file_system;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use flitfs_server::Server;
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use object_store::{ObjectStore, ObjectStoreExt};

use crate::file_system::Bucket;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let millis = std::env::args().nth(1).map_or(Ok(0), |text| text.parse());
    let latency = Duration::from_millis(millis.or(Err("usage: bucket [MILLISECONDS]"))?);
    let store = InMemory::new();
    let objects = [
        ("hello", "Hello, world!\n".into()),
        ("data/zeros", vec![0; 16 << 20].into()),
    ];
    for (key, contents) in objects {
        store.put(&key.into(), contents).await?;
    }

    let bucket = Arc::new(Bucket::new(with_latency(store, latency)));
    let server = Server::builder().any_ports().start(bucket)?;
    let ports = server.ports();
    let (rdma, udp) = ports.rdma.zip(ports.udp).ok_or("RoCE is not served")?;
    println!("nfs://127.0.0.1:{}/ {rdma} {udp}", ports.tcp);
    eprintln!("Those are the URL, the RDMA port and the UDP port. Press Enter to stop.");
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}

fn with_latency(store: impl ObjectStore, latency: Duration) -> impl ObjectStore {
    let config = ThrottleConfig {
        wait_get_per_call: latency,
        wait_list_per_call: latency,
        wait_list_with_delimiter_per_call: latency,
        ..ThrottleConfig::default()
    };
    ThrottledStore::new(store, config)
}
