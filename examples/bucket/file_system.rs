//! A bucket as a [`FileSystem`]: an object is a file, and a prefix of keys is a directory.
//!
//! A key can be too long for a file handle, so a file's id is a hash of its key, and a table maps
//! each id back to its key. The ids are the same in every run. After a restart, one listing of the
//! bucket fills the table again.
//!
//! Where `a` and `a/b` are both keys, `a` is the directory. A part of a key that is too long for a
//! file name is not shown.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_server::fs::{
    Attributes, Bytes, Context, Cookie, DirEntry, Entry, Error, FileId, FileSystem, FileType,
    Listing, Name, Result, Timestamp,
};
use futures_util::TryStreamExt;
use object_store::path::{Path, PathPart};
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use siphasher::{sip, sip128};
use tokio::sync::OnceCell;

pub(crate) struct Bucket {
    store: Box<dyn ObjectStore>,
    paths: Mutex<HashMap<FileId, (FileType, Path)>>,
    has_listed_all: OnceCell<()>,
    /// The directories that were listed lately, and when, so that a long one is not fetched again
    /// for each page.
    recent: Mutex<HashMap<Path, (Instant, Children)>>,
}

pub(crate) enum Node {
    Directory(Path),
    File(ObjectMeta),
}

/// The entries of a directory, in the order of their cookies.
type Children = Arc<[(Cookie, Node)]>;

impl Bucket {
    pub(crate) fn new(store: impl ObjectStore) -> Self {
        let bucket = Self {
            store: Box::new(store),
            paths: Mutex::default(),
            has_listed_all: OnceCell::new(),
            recent: Mutex::default(),
        };
        bucket.entry(&Node::Directory(Path::ROOT));
        bucket
    }

    /// Describes `node`, and remembers what its id stands for.
    fn entry(&self, node: &Node) -> Entry {
        let id = node.id();
        let attributes = node.attributes();
        let path = || (attributes.file_type, node.path().clone());
        self.paths.lock().entry(id).or_insert_with(path);
        Entry { id, attributes }
    }

    async fn path_of(&self, id: &FileId) -> Result<(FileType, Path)> {
        if !self.paths.lock().contains_key(id) {
            let list_all = || self.list_all();
            self.has_listed_all.get_or_try_init(list_all).await?;
        }
        self.paths.lock().get(id).cloned().ok_or(Error::Stale)
    }

    async fn list_all(&self) -> Result<()> {
        let mut objects = self.store.list(None);
        while let Some(object) = objects.try_next().await.map_err(convert)? {
            for dir in std::iter::successors(object.location.parent(), Path::parent) {
                self.entry(&Node::Directory(dir));
            }
            self.entry(&Node::File(object));
        }
        Ok(())
    }

    async fn file(&self, path: &Path) -> Result<Node> {
        Ok(Node::File(self.store.head(path).await.map_err(convert)?))
    }

    async fn directory(&self, path: &Path) -> Result<Node> {
        if !path.is_root() {
            let first = self.store.list(Some(path)).try_next().await;
            first.map_err(convert)?.ok_or(Error::NotFound)?;
        }
        Ok(Node::Directory(path.clone()))
    }

    async fn children(&self, dir: &Path) -> Result<Children> {
        let listed = self.store.list_with_delimiter(Some(dir)).await;
        let listed = listed.map_err(convert)?;
        let directories = listed.common_prefixes.into_iter().map(Node::Directory);
        let nodes = directories.chain(listed.objects.into_iter().map(Node::File));
        // Some tools mark a directory with an object, which is listed within it.
        let nodes = nodes.filter(|node| node.path() != dir);
        let mut children = Vec::from_iter(nodes.map(|node| (node.cookie(), node)));
        children.sort_by_key(|(cookie, _)| cookie.0);
        children.dedup_by(|later, first| later.1.path() == first.1.path());

        let children = Children::from(children);
        let mut recent = self.recent.lock();
        recent.retain(|_, (time, _)| time.elapsed() < DIRECTORY_LIFETIME);
        recent.insert(dir.clone(), (Instant::now(), children.clone()));
        Ok(children)
    }

    fn recent_children(&self, dir: &Path) -> Option<Children> {
        let (time, children) = self.recent.lock().get(dir).cloned()?;
        (time.elapsed() < DIRECTORY_LIFETIME).then_some(children)
    }
}

impl FileSystem for Bucket {
    type Node = Node;

    fn root(&self) -> FileId {
        Node::Directory(Path::ROOT).id()
    }

    async fn resolve(&self, _: &Context<'_>, id: &FileId) -> Result<(Node, Attributes)> {
        let found = match self.path_of(id).await? {
            (FileType::Directory, path) => self.directory(&path).await,
            (_, path) => self.file(&path).await,
        };
        let node = match found {
            Err(Error::NotFound) => return Err(Error::Stale),
            found => found?,
        };
        let attributes = node.attributes();
        Ok((node, attributes))
    }

    /// A node lasts for one call, so the metadata that `resolve` fetched is fresh enough.
    async fn attributes(&self, _: &Context<'_>, node: &Node) -> Result<Attributes> {
        Ok(node.attributes())
    }

    async fn lookup(&self, _: &Context<'_>, dir: &Node, name: Name<'_>) -> Result<Entry> {
        let name = str::from_utf8(name.as_bytes()).or(Err(Error::NotFound))?;
        let part = PathPart::parse(name).or(Err(Error::NotFound))?;
        let path = dir.path().clone().join(part);
        let node = match tokio::join!(self.directory(&path), self.file(&path)) {
            (Err(Error::NotFound), file) => file?,
            (directory, _) => directory?,
        };
        Ok(self.entry(&node))
    }

    async fn parent(&self, _: &Context<'_>, dir: &Node) -> Result<Entry> {
        Ok(self.entry(&Node::Directory(dir.path().parent().unwrap_or(Path::ROOT))))
    }

    async fn read_dir(
        &self,
        _: &Context<'_>,
        dir: &Node,
        after: Cookie,
        listing: &mut Listing,
    ) -> Result<()> {
        let children = match self.recent_children(dir.path()) {
            Some(children) if after != Cookie::START => children,
            _ => self.children(dir.path()).await?,
        };
        let rest = &children[children.partition_point(|(cookie, _)| cookie.0 <= after.0)..];
        listing.extend(rest.iter().filter_map(|(cookie, node)| {
            let name = Name::new(node.path().filename()?).ok()?;
            Some(DirEntry::with_attributes(name, self.entry(node), *cookie))
        }));
        Ok(())
    }

    async fn read(&self, _: &Context<'_>, file: &Node, offset: u64, len: usize) -> Result<Bytes> {
        let Node::File(object) = file else {
            return Err(Error::IsDirectory);
        };
        let range = offset..object.size.min(offset.saturating_add(len as u64));
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let options = GetOptions {
            range: Some(range.into()),
            // The bytes must be those that the reply's attributes describe.
            if_match: object.e_tag.clone(),
            ..GetOptions::default()
        };
        let response = self.store.get_opts(&object.location, options).await;
        response.map_err(convert)?.bytes().await.map_err(convert)
    }
}

impl Node {
    fn path(&self) -> &Path {
        match self {
            Self::Directory(path) => path,
            Self::File(object) => &object.location,
        }
    }

    fn id(&self) -> FileId {
        FileId::new(&self.hash().as_bytes()).expect("16 bytes fit")
    }

    /// Hashes the key and the type, so that a file that replaces a directory gets another id.
    fn hash(&self) -> sip128::Hash128 {
        let is_file = matches!(self, Self::File(_));
        sip128::SipHasher::new_with_keys(is_file.into(), 0).hash(self.path().as_ref().as_bytes())
    }

    /// The node's cookie in listings. It depends on no other entry, so it stays valid while the
    /// bucket changes. It is positive as an `off_t`.
    fn cookie(&self) -> Cookie {
        Cookie((hash(self.path().as_ref()) >> 1).max(Cookie::MIN.0))
    }

    fn attributes(&self) -> Attributes {
        let mut attributes = Attributes::new(FileType::Directory, self.hash().h1, 0o555);
        if let Self::File(object) = self {
            attributes.file_type = FileType::Regular;
            attributes.mode = 0o444;
            attributes.size = object.size;
            attributes.used = object.size;
            attributes.mtime.seconds = object.last_modified.timestamp();
            attributes.mtime.nanoseconds = object.last_modified.timestamp_subsec_nanos();
            attributes.change = object.e_tag.as_deref().map(hash);
        } else {
            // A bucket does not tell when a prefix changes. An mtime that advances regularly makes
            // clients list the directory again.
            let now = Timestamp::now().seconds;
            let step = DIRECTORY_LIFETIME.as_secs();
            attributes.mtime.seconds = now - now % step.cast_signed();
            attributes.change = Some(attributes.mtime.seconds.cast_unsigned());
        }
        attributes.atime = attributes.mtime;
        attributes.ctime = attributes.mtime;
        attributes
    }
}

/// Unlike the standard library's hash, this is the same in every build.
fn hash(text: &str) -> u64 {
    sip::SipHasher::new().hash(text.as_bytes())
}

fn convert(error: object_store::Error) -> Error {
    match error {
        object_store::Error::NotFound { .. } => Error::NotFound,
        object_store::Error::PermissionDenied { .. } => Error::AccessDenied,
        // The object was replaced during the call.
        object_store::Error::Precondition { .. } => Error::TryLater,
        error => {
            eprintln!("the bucket failed: {:?}", error.to_string());
            Error::Io
        }
    }
}

/// How long a directory's listing is assumed to stay valid.
const DIRECTORY_LIFETIME: Duration = Duration::from_secs(10);
