//! The log of a program that embeds the server. This is a test program of its own, because the
//! server logs from its own threads, to the subscriber of the whole process.

use std::fs;
use std::sync::Arc;

use flitfs_client::{Client, Options, Transport};
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Advice, Builder, Export, Server};
use tempfile::NamedTempFile;

#[tokio::test]
async fn refusals_name_the_library_or_the_embedders_own_settings_and_no_flag() {
    static CUSTOM: Advice = Advice {
        read_only: "set writable in share.toml",
        ..*Advice::BUILDER
    };
    let log = NamedTempFile::new().unwrap();
    let writer = Arc::new(log.reopen().unwrap());
    tracing_subscriber::fmt().with_writer(writer).init();

    let builder = Server::builder().any_ports();
    let custom = builder.clone().advice(&CUSTOM);
    let with_one_fs = |builder: &Builder| builder.start(Arc::new(MemoryFs::new())).unwrap();
    let with_exports = |builder: &Builder| {
        let export = Export::new("/", Arc::new(MemoryFs::new()));
        builder.start_with([export]).unwrap()
    };
    for (server, expected) in [
        (with_one_fs(&builder), "see Builder::writable"),
        (with_exports(&builder), "see Options::writable"),
        (with_one_fs(&custom), CUSTOM.read_only),
        (with_exports(&custom), CUSTOM.read_only),
    ] {
        let earlier_len = fs::read(log.path()).unwrap().len();
        try_to_write(&server).await;
        let logged = fs::read_to_string(log.path()).unwrap();
        assert!(logged[earlier_len..].contains(expected), "{logged}");
        assert!(!logged.contains("--"), "{logged}");
    }
}

async fn try_to_write(server: &Server) {
    let mut options = Options::default();
    options.transport = Some(Transport::Tcp);
    let url = format!("nfs://127.0.0.1:{}/", server.ports().tcp);
    let url = url.parse().unwrap();
    let client = Client::connect(&url, &options).await.unwrap();
    client.create_dir("/new", 0o755).await.unwrap_err();
    client.close().await;
}
