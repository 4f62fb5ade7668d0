//! Tests the example on a bucket in memory, and compares it with a local directory of the same
//! files.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use flitfs_client::{Client, Options, Transport, Version};
use flitfs_server::Server;
use flitfs_server::fs::{
    Caller, Context, Cookie, Entry, Error, FileSystem, Listing, LocalFs, Name, Result, StateDir,
};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use object_store::path::Path;

use crate::file_system::Bucket;

#[tokio::test]
async fn a_bucket_reads_like_a_directory_with_the_same_files() {
    let store = InMemory::new();
    let [dir, state] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    let few = [
        ("empty", 0),
        ("a/b/c/deep", 5),
        ("a/long", (2 << 20) + 3),
        ("a.txt", 4097),
        ("50% of #1/größe [?]", 100),
    ];
    let many = (0..1000).map(|number| (format!("many/{number:0100}"), number % 3));
    let files = Vec::from_iter(many.chain(few.map(|(key, len)| (key.to_owned(), len))));
    for (key, len) in &files {
        let mut contents = vec![0; *len];
        let path = dir.path().join(key);
        rng.fill(&mut contents);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, &contents).unwrap();
        put(&store, key, contents).await;
    }
    let state = StateDir::open(dir.path(), Some(state.path()), false).unwrap();
    let local = serve(LocalFs::open(dir.path(), state).unwrap());
    let bucket = serve(Bucket::new(store));

    for (transport, version) in [
        (Transport::Tcp, Version::V3),
        (Transport::Roce, Version::V4_2),
    ] {
        let expected = connect(&local, transport, version).await;
        let client = connect(&bucket, transport, version).await;
        let tree = walk(&client).await;
        assert_eq!(tree.values().flatten().count(), files.len());
        assert_eq!(tree, walk(&expected).await);
        let others = [
            "missing",
            "a/missing",
            "a.txt/below",
            "a/b",
            "a/b/../long",
            "bell\x07",
        ];
        for key in few.map(|(key, _)| key).into_iter().chain(others) {
            for range in [(0, 3 << 20), (3, 4094), (5, 1), (1 << 40, 1)] {
                let found = read(&client, key, range).await;
                assert!(
                    found == read(&expected, key, range).await,
                    "{key} {range:?}"
                );
            }
        }
        let refused = client.remove_file("/empty").await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ReadOnlyFilesystem);
    }
}

#[tokio::test]
async fn ids_outlive_a_restart_but_not_their_objects() {
    let store = InMemory::new();
    put(&store, "dir/inner/file", "data").await;
    let first = Bucket::new(store.clone());
    for path in ["dir", "dir/inner", "dir/inner/file"] {
        let entry = find(&first, path).await.unwrap();
        let restarted = Bucket::new(store.clone());
        let (_, attributes) = restarted.resolve(&CX, &entry.id).await.unwrap();
        assert_eq!(attributes.fileid, entry.attributes.fileid);
    }

    let dir = find(&first, "dir/inner").await.unwrap();
    let file = find(&first, "dir/inner/file").await.unwrap();
    store.delete(&"dir/inner/file".into()).await.unwrap();
    put(&store, "dir/inner", "now a file").await;
    for bucket in [first, Bucket::new(store)] {
        for id in [dir.id, file.id] {
            assert_eq!(bucket.resolve(&CX, &id).await.err(), Some(Error::Stale));
        }
    }
}

#[tokio::test]
async fn a_replaced_object_has_another_change_attribute_and_is_not_read_as_the_old() {
    let store = InMemory::new();
    put(&store, "file", "old").await;
    let bucket = Bucket::new(store.clone());
    let old = find(&bucket, "file").await.unwrap();
    let (node, attributes) = bucket.resolve(&CX, &old.id).await.unwrap();
    assert!(attributes.change.is_some() && attributes == old.attributes);

    put(&store, "file", "new").await;
    assert_eq!(bucket.read(&CX, &node, 0, 9).await, Err(Error::TryLater));
    let (node, attributes) = bucket.resolve(&CX, &old.id).await.unwrap();
    assert_ne!(attributes.change, old.attributes.change);
    assert_eq!(bucket.read(&CX, &node, 0, 9).await.unwrap(), "new");
}

#[tokio::test]
async fn a_listing_has_each_name_once_and_agrees_with_lookups_while_the_bucket_grows() {
    let store = InMemory::new();
    for key in ["both", "both/below", "one", "two", "three"] {
        put(&store, key, key).await;
    }
    let mut after = Cookie::START;
    let mut names = Vec::new();
    for round in 0.. {
        put(&store, &format!("new-{}", round % 8), "").await;
        let bucket = Bucket::new(store.clone());
        let mut listing = Listing::new(0, 1, true);
        let (root, _) = bucket.resolve(&CX, &bucket.root()).await.unwrap();
        bucket
            .read_dir(&CX, &root, after, &mut listing)
            .await
            .unwrap();
        let Some(entry) = listing.iter().next() else {
            break;
        };
        let found = bucket.lookup(&CX, &root, entry.name).await.unwrap();
        assert_eq!(entry.file.unwrap().id, found.id);
        names.push(entry.name.as_bytes().escape_ascii().to_string());
        after = entry.cookie;
    }
    names.retain(|name| !name.starts_with("new"));
    names.sort();
    assert_eq!(names, ["both", "one", "three", "two"]);
}

async fn put(store: &InMemory, key: &str, contents: impl Into<Vec<u8>>) {
    let key = Path::parse(key).unwrap();
    let contents = contents.into();
    store.put(&key, contents.into()).await.unwrap();
}

async fn find(bucket: &Bucket, path: &str) -> Result<Entry> {
    let (root, _) = bucket.resolve(&CX, &bucket.root()).await?;
    let mut entry = bucket.parent(&CX, &root).await?;
    for name in path.split('/') {
        let (dir, _) = bucket.resolve(&CX, &entry.id).await?;
        entry = bucket.lookup(&CX, &dir, Name::new(name).unwrap()).await?;
    }
    Ok(entry)
}

/// Root is not squashed, so that the tests can read the temporary directory when they run as root.
fn serve(fs: impl FileSystem) -> Server {
    let builder = Server::builder().any_ports();
    let builder = builder.squash(flitfs_server::Squash::None);
    builder.start(Arc::new(fs)).unwrap()
}

async fn connect(server: &Server, transport: Transport, version: Version) -> Client {
    let ports = server.ports();
    let mut options = Options::default();
    options.transport = Some(transport);
    options.nfs_version = Some(version);
    (options.rdma_port, options.udp_port) = ports.rdma.zip(ports.udp).unwrap();
    let url = format!("nfs://127.0.0.1:{}/", ports.tcp).parse().unwrap();
    Client::connect(&url, &options).await.unwrap()
}

/// Every path, and its size if it is a file.
async fn walk(client: &Client) -> BTreeMap<PathBuf, Option<u64>> {
    let mut tree = BTreeMap::new();
    let mut dirs = vec![PathBuf::from("/")];
    while let Some(dir) = dirs.pop() {
        let mut entries = client.read_dir(dir).await.unwrap();
        while let Some(entry) = entries.next().await {
            let entry = entry.unwrap();
            let path = entry.path().to_owned();
            let metadata = entry.metadata();
            dirs.extend(metadata.is_dir().then(|| path.clone()));
            let size = metadata.is_file().then_some(metadata.size);
            assert_eq!(tree.insert(path, size), None);
        }
    }
    tree
}

async fn read(client: &Client, key: &str, range: (u64, usize)) -> Result<bytes::Bytes, ErrorKind> {
    let file = client.open(format!("/{key}")).await;
    let file = file.map_err(|error| error.kind())?;
    Ok(file.read_at(range.0, range.1).await.unwrap())
}

const CX: Context = Context::new(Caller::ROOT);
