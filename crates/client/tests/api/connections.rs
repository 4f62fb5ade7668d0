//! A client with several connections.

use std::fs;
use std::io::ErrorKind;

use flitfs_client::{Client, Location, Options, Transfer, Transport, Url, Version};
use flitfs_test_support::{is_rerun_under, pattern, until};
use tempfile::TempDir;

use crate::MIB;
use crate::local_export::{LocalExport, without_hanging};

#[tokio::test]
async fn a_copy_over_several_connections_survives_a_restart_in_one_session() {
    use Transport::{Iwarp, Roce, Tcp};
    use Version::{V3, V4_1, V4_2};
    let local = TempDir::new().unwrap();
    let [source, back] = ["source", "back"].map(|name| local.path().join(name));
    let data = pattern(24 * MIB + 5);
    fs::write(&source, &data).unwrap();
    for (transport, version) in [(Tcp, V3), (Tcp, V4_2), (Roce, V4_2), (Iwarp, V4_1)] {
        let mut served = LocalExport::with_options(options(transport, version, 4)).await;
        let sessions = u64::from(version != V3);
        until(async || served.traffic().connections == 4).await;
        assert_eq!(served.count("CREATE_SESSION"), sessions);

        let client = served.client.clone();
        let remote = || Location::remote(&client, "/file");
        let mut upload = Box::pin(Transfer::new(Location::local(&source), remote()).run());
        tokio::select! {
            biased;
            () = until(async || served.traffic().received_bytes > MIB as u64) => served.restart(),
            _ = &mut upload => panic!("the copy ended before the restart"),
        }
        without_hanging(upload).await.unwrap();
        let download = Transfer::new(remote(), Location::local(&back));
        download.run().await.unwrap();
        assert!(served.read("file") == data && fs::read(&back).unwrap() == data);
        // A connection is made again only for a call, so each has carried some.
        assert_eq!(served.traffic().connections, 4);
        assert_eq!(served.count("CREATE_SESSION"), sessions);

        client.close().await;
        until(async || served.traffic().connections == 0).await;
    }
}

#[tokio::test]
async fn each_of_several_connections_has_a_thread_that_ends_with_the_client() {
    if !is_rerun_under(&["env"]) {
        return;
    }
    for (connections, threads, is_closed) in [(1, 0, true), (3, 3, true), (16, 16, false)] {
        let options = options(Transport::Tcp, Version::V4_2, connections);
        let served = LocalExport::with_options(options).await;
        let client = served.connect().await;
        served.client.close().await;
        until(async || connection_threads() == threads).await;
        if is_closed {
            client.close().await;
        } else {
            drop(client);
        }
        until(async || connection_threads() == 0).await;
    }
}

#[tokio::test]
async fn a_number_of_connections_out_of_range_is_refused() {
    let server = crate::start(crate::builder());
    let url = Url::parse(format!("nfs://127.0.0.1:{}/", server.ports().tcp)).unwrap();
    for count in [0, Options::CONNECTIONS_MAX + 1] {
        let options = options(Transport::Tcp, Version::V3, count);
        let error = Client::connect(&url, &options).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("from 1 to 16"), "{error}");
    }
}

fn options(transport: Transport, version: Version, connections: usize) -> Options {
    let mut options = Options::default();
    options.transport = Some(transport);
    options.nfs_version = Some(version);
    options.connections = connections;
    options
}

fn connection_threads() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|thread| fs::read(thread.path().join("comm")).ok());
    names.filter(|name| name == b"flitfs-conn\n").count()
}
