//! The tasks that the `client` target in `fuzz/` gives the client, while the server's replies are
//! corrupted.

use std::time::Duration;

use crate::{Client, Location, LockKind, Options, Result, Transfer, Transport, Url, Version};

/// Runs the scenario that `choice` picks, in the version that it picks, on an export that holds the
/// file `a`, the directory `b` and the symlink `c`. It may fail, but it has to end.
pub async fn run(url: &Url, choice: u8) -> Result<()> {
    let versions = [None, Some(Version::V3), Some(Version::V4_1)];
    let options = Options {
        transport: Some(Transport::Tcp),
        nfs_version: versions[usize::from(choice % 3)],
        ..Options::default()
    };
    let work = async {
        let client = Client::connect(url, &options).await?;
        let outcome = scenario(&client, choice / 3 % SCENARIOS).await;
        client.close().await;
        outcome
    };
    let outcome = tokio::time::timeout(Duration::from_secs(1 << 24), work).await;
    let outcome = outcome.expect("the client waits for ever");
    // Formatting the error must not panic either.
    outcome.inspect_err(|error| drop(error.to_string()))
}

async fn scenario(client: &Client, number: u8) -> Result<()> {
    match number {
        0 => {
            client.usage("/").await?;
            client.metadata("/c").await?;
            client.read_link("/c").await?;
            let mut entries = client.read_dir("/").await?;
            while entries.next().await.transpose()?.is_some() {}
        }
        1 => {
            let file = client.create_new("/b/new", 0o644).await?;
            file.write_at(3, vec![1; 100]).await?;
            file.sync().await?;
            file.read_at(1, 50).await?;
            let mut chunks = file.chunks().await?;
            while chunks.next().await.transpose()?.is_some() {}
        }
        2 => {
            client.create_dir_all("/b/d/e", 0o755).await?;
            client.symlink("../a", "/b/link").await?;
            client.rename("/a", "/b/d/a").await?;
            client.remove_all("/b").await?;
        }
        3 => {
            let file = client.create_new("/b/new", 0o644).await?;
            file.write_at(0, vec![1; 100]).await?;
            client.rename("/c", "/b/c").await?;
            let [from, to] = ["/b", "/copy"].map(|path| Location::remote(client, path));
            Transfer::new(from, to).recursive(true).run().await?;
        }
        _ => {
            let file = client.open("/a").await?;
            if client.nfs_version() != "3" && file.try_lock(..9, LockKind::Shared).await? {
                file.unlock(2..).await?;
            }
            // Long enough for a lease to be renewed.
            tokio::time::sleep(Duration::from_secs(100)).await;
            file.metadata().await?;
        }
    }
    Ok(())
}

const SCENARIOS: u8 = 5;
