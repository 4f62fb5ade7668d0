//! The client against the flitfs server.

mod async_io;
mod connections;
mod delegations;
mod handles;
mod hard;
mod local_export;
mod lock_owners;
mod open;
mod ranges;

use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use flitfs_client::{
    Cause, Client, FileType, Location, LockKind, Options, Result, Transfer, Transport, Url, Version,
};
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Builder, Ports, Provider, Server, Squash};
use flitfs_test_support::pattern;

fn builder() -> Builder {
    let builder = Server::builder().any_ports().writable(true);
    builder.squash(Squash::None)
}

fn start(builder: Builder) -> Server {
    builder.start(Arc::new(MemoryFs::new())).unwrap()
}

/// Connects to the TCP port of `tcp`, with the RDMA ports of `rdma`.
async fn connect(tcp: Ports, rdma: Ports, transport: Option<Transport>) -> Result<Client> {
    connect_with(tcp, rdma, transport, None).await
}

async fn connect_with(
    tcp: Ports,
    rdma: Ports,
    transport: Option<Transport>,
    version: Option<Version>,
) -> Result<Client> {
    let mut options = Options::default();
    options.nfs_version = version;
    options.transport = transport;
    options.rdma_wait = Duration::from_secs(3);
    options.rdma_port = rdma.rdma.unwrap();
    options.udp_port = rdma.udp.unwrap();
    let url = Url::parse(format!("nfs://localhost:{}/", tcp.tcp)).unwrap();
    Client::connect(&url, &options).await
}

/// Runs `test` on each transport, in version 3 and in a version 4.
async fn on_each_transport(test: impl AsyncFn(&Client)) {
    use Transport::{Iwarp, Roce, Tcp};
    let v3 = [Tcp, Roce, Iwarp].map(|transport| (transport, Version::V3));
    let v4 = [
        (Tcp, Version::V4_2),
        (Roce, Version::V4_2),
        (Iwarp, Version::V4_1),
    ];
    for (transport, version) in v3.into_iter().chain(v4) {
        let server = start(builder());
        let client = connect_with(
            server.ports(),
            server.ports(),
            Some(transport),
            Some(version),
        );
        let client = client.await.unwrap();
        assert_eq!(
            (client.transport(), client.nfs_version()),
            (transport, version.name())
        );
        test(&client).await;
        client.close().await;
    }
}

async fn contents(client: &Client, path: &str) -> Vec<u8> {
    let mut chunks = client.open(path).await.unwrap().chunks().await.unwrap();
    let mut data = Vec::new();
    while let Some(chunk) = chunks.next().await {
        data.extend_from_slice(&chunk.unwrap());
    }
    data
}

const MIB: usize = 1 << 20;

#[tokio::test]
async fn length_and_time_are_set_and_only_empty_directories_removed() {
    on_each_transport(async |client| {
        client.create_dir("/dir", 0o755).await.unwrap();
        let file = client.create_new("/dir/file", 0o644).await.unwrap();
        let time = std::time::UNIX_EPOCH + Duration::from_secs(7);
        file.set_len(3).await.unwrap();
        file.set_modified(time).await.unwrap();
        let (_, found) = client.open_with_metadata("/dir/file").await.unwrap();
        assert_eq!((found.size, found.modified), (3, time));

        let refusal = async |path| client.remove_dir(path).await.unwrap_err().kind();
        assert_eq!(refusal("/dir").await, ErrorKind::DirectoryNotEmpty);
        assert_eq!(refusal("/dir/file").await, ErrorKind::NotADirectory);
        client.remove_file("/dir/file").await.unwrap();
        client.remove_dir("/dir").await.unwrap();
        assert_eq!(refusal("/dir").await, ErrorKind::NotFound);
    })
    .await;
}

#[tokio::test]
async fn files_of_every_awkward_length_come_back() {
    on_each_transport(async |client| {
        for len in [0, 1, 2, 3, 4, 3900, 4097, MIB - 1, MIB, 2 * MIB + 3] {
            let path = format!("/{len}");
            let data = pattern(len);
            let file = client.create_new(&path, 0o644).await.unwrap();
            file.write_at(0, data.clone()).await.unwrap();
            file.sync().await.unwrap();
            assert!(contents(client, &path).await == data, "{len}");
            let tail = file.read_at(len as u64 / 3, usize::MAX).await.unwrap();
            assert!(tail == data[len / 3..], "{len}");
        }
    })
    .await;
}

#[tokio::test]
async fn names_are_made_moved_and_removed() {
    on_each_transport(async |client| {
        client.create_dir_all("/a/b/../c/", 0o750).await.unwrap();
        client.create_dir_all("/a/c", 0o700).await.unwrap();
        assert_eq!(client.metadata("/a/c").await.unwrap().mode, 0o750);
        let exists = client.create_dir("/a", 0o755).await.unwrap_err();
        assert_eq!(exists.kind(), ErrorKind::AlreadyExists);

        let target = format!("{}c", "./".repeat(2000));
        client.symlink(&target, "/a/link").await.unwrap();
        assert_eq!(
            client.read_link("/a/link").await.unwrap(),
            Path::new(&target)
        );
        let link = client.symlink_metadata("/a/link").await.unwrap();
        assert_eq!(link.file_type, FileType::Symlink);

        client.create_dir_all("/a/link/d", 0o755).await.unwrap();
        client.symlink("nowhere", "/a/dangling").await.unwrap();
        client
            .create_dir_all("/a/dangling/d", 0o755)
            .await
            .unwrap_err();
        client.create_new("/a/link/f", 0o600).await.unwrap();
        client.remove_all("/a/link/").await.unwrap_err();
        client.remove_all("/a/link").await.unwrap();
        client.rename("/a/c/f", "/g").await.unwrap();
        client.remove_all("/a").await.unwrap();
        client.create_dir_all("/g", 0o755).await.unwrap_err();
        client.remove_file("/g").await.unwrap();
        assert!(client.read_dir("/").await.unwrap().next().await.is_none());
    })
    .await;
}

#[tokio::test]
async fn each_name_of_a_long_directory_is_listed_once() {
    on_each_transport(async |client| {
        let names: Vec<_> = (0..400).map(|n| format!("{n:0250}")).collect();
        for name in &names {
            client.create_new(format!("/{name}"), 0).await.unwrap();
        }
        let mut entries = client.read_dir("/").await.unwrap();
        let mut listed = Vec::new();
        while let Some(entry) = entries.next().await {
            listed.push(entry.unwrap().name().to_str().unwrap().to_owned());
        }
        listed.sort();
        assert_eq!(listed, names);
    })
    .await;
}

#[tokio::test]
async fn a_tree_deeper_than_the_limit_on_concurrent_listings_is_copied() {
    on_each_transport(async |client| {
        let deep = "/d".repeat(100);
        client.create_dir_all(&deep, 0o755).await.unwrap();
        client.create_new(format!("{deep}/f"), 0o644).await.unwrap();
        let [source, dest] = ["/d", "/e"].map(|path| Location::remote(client, path));
        // Spawning it shows that the future is `Send`.
        let copy = tokio::spawn(Transfer::new(source, dest).recursive(true).run());
        assert_eq!(copy.await.unwrap().unwrap().files, 1);
        client.open(format!("/e{}/f", &deep[2..])).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn sync_after_a_restart_of_the_server_reports_lost_writes() {
    let transports = [Transport::Tcp, Transport::Roce, Transport::Iwarp];
    let ways = transports.map(|transport| [(transport, None), (transport, Some(Version::V3))]);
    for (transport, version) in ways.concat() {
        let builder = builder().key([7; 16]);
        let fs = Arc::new(MemoryFs::new());
        let server = builder.clone().start(fs.clone()).unwrap();
        let ports = server.ports();
        let client = connect_with(ports, ports, Some(transport), version)
            .await
            .unwrap();
        let file = client.create_new("/f", 0o644).await.unwrap();
        file.write_at(0, "data").await.unwrap();
        drop(server);
        let _server = builder.ports(ports).start(fs).unwrap();
        let error = file.sync().await.unwrap_err();
        assert!(matches!(error.cause(), Cause::WritesLost), "{error}");
    }
}

#[tokio::test]
async fn a_download_whose_server_dies_times_out_and_leaves_nothing() {
    let server = start(builder());
    let dest = tempfile::tempdir().unwrap();
    let url = Url::parse(format!("nfs://127.0.0.1:{}/", server.ports().tcp)).unwrap();
    let mut options = Options::default();
    options.transport = Some(Transport::Tcp);
    options.timeout = Duration::from_secs(2);
    let client = Client::connect(&url, &options).await.unwrap();
    let file = client.create_new("/f", 0o644).await.unwrap();
    file.write_at(40 * MIB as u64, "end").await.unwrap();

    let mut server = Some(server);
    let transfer = Transfer::new(
        Location::remote(&client, "/f"),
        Location::local(dest.path()),
    );
    let transfer = transfer.on_progress(move |now| drop(server.take_if(|_| now.bytes > 0)));
    let error = transfer.run().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    assert_eq!(dest.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn auto_takes_software_rdma_only_if_the_server_has_no_tcp() {
    let [roce, iwarp] = [Provider::Roce, Provider::Iwarp].map(flitfs_server::Transport::Rdma);
    for (builder, transport) in [
        (builder(), Transport::Tcp),
        (builder().transports([roce, iwarp]), Transport::Iwarp),
        (builder().transports([roce]), Transport::Roce),
    ] {
        let server = start(builder);
        let client = connect(server.ports(), server.ports(), None).await;
        let client = client.unwrap();
        assert_eq!(
            (client.transport(), client.nfs_version()),
            (transport, "4.2")
        );
    }
}

#[tokio::test]
async fn auto_goes_on_from_a_transport_that_is_silent() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    // Without iWARP, the RDMA port is only a number within the server's UDP port.
    let builder = builder().transports([flitfs_server::Transport::Rdma(Provider::Roce)]);
    let server = start(builder.rdma_port(silent.local_addr().unwrap().port()));
    let client = connect(server.ports(), server.ports(), None).await.unwrap();
    assert_eq!(client.transport(), Transport::Roce);
}

#[tokio::test]
async fn another_servers_rdma_port_is_never_used() {
    let fs = Arc::new(MemoryFs::new());
    let serve = |builder: Builder| builder.start(fs.clone()).unwrap();
    let named = serve(builder().key([1; 16]).writable(false));
    // The first of the other servers has another key. The second knows the same handles, but would
    // let us write. The third has other files.
    let twin = start(builder().key([1; 16]).writable(false));
    for other in [
        serve(builder().key([2; 16])),
        serve(builder().key([1; 16])),
        twin,
    ] {
        for version in [None, Some(Version::V4_2)] {
            let roce = connect_with(named.ports(), other.ports(), Some(Transport::Roce), version);
            let error = roce.await.unwrap_err();
            assert!(matches!(error.cause(), Cause::OtherServer), "{error}");
        }
    }
}

#[tokio::test]
async fn only_version_4_has_locks() {
    on_each_transport(async |client| {
        let file = client.create_new("/f", 0o644).await.unwrap();
        match (
            file.lock(.., LockKind::Exclusive).await,
            client.nfs_version(),
        ) {
            (locked, "3") => assert!(matches!(locked.unwrap_err().cause(), Cause::NoLocks)),
            (locked, _) => {
                locked.unwrap();
                let other = client.open("/f").await.unwrap();
                assert!(!other.try_lock(.., LockKind::Shared).await.unwrap());
            }
        }
    })
    .await;
}
