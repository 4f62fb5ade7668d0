//! Visiting the directories of a tree in sorted order, each before those that it holds.
//!
//! The next directories in that order are listed ahead, so that a walk does not take a round trip
//! for each.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{iter, panic};

use flitfs_client::{Cause, DirEntry, Error, NestedExports};
use futures_util::FutureExt;
use tokio::task::JoinHandle;

/// What a command keeps of a directory's entries.
pub(crate) trait Contents: Clone + Send + 'static {
    fn add(&mut self, entry: &DirEntry);
}

/// A walk. It follows no symlink, and enters the exports that lie within the tree.
pub(crate) struct Walk<C> {
    /// The directories that are known and yet to be visited, in order.
    queue: VecDeque<Step<C>>,
    /// How many of them are being listed, or have been.
    started: usize,
    empty: C,
    /// `None` if only the top is visited.
    exports: Option<Arc<NestedExports>>,
}

/// A directory, as far as it could be listed.
pub(crate) struct Listed<C> {
    /// The path by which the walk came here.
    pub(crate) path: PathBuf,
    pub(crate) dir: DirEntry,
    /// 0 for the top.
    pub(crate) depth: usize,
    pub(crate) contents: C,
    pub(crate) errors: Vec<Error>,
}

enum Step<C> {
    Found(Found),
    Listing(JoinHandle<(Listed<C>, Vec<Found>)>),
    Listed(Listed<C>),
}

#[derive(Clone)]
struct Found {
    dir: DirEntry,
    parent: Option<Arc<Ancestor>>,
}

struct Ancestor {
    path: PathBuf,
    dir: DirEntry,
    parent: Option<Arc<Self>>,
}

impl<C: Contents> Walk<C> {
    /// Each directory's entries are added to a clone of `empty`.
    pub(crate) fn new(top: DirEntry, empty: C, is_recursive: bool) -> Self {
        let top = Found {
            dir: top,
            parent: None,
        };
        Self {
            queue: [Step::Found(top)].into(),
            started: 0,
            empty,
            exports: is_recursive.then(|| Arc::new(NestedExports::new(false))),
        }
    }

    pub(crate) async fn next(&mut self) -> Option<Listed<C>> {
        poll_fn(|cx| {
            let mut index = 0;
            while index < self.queue.len().min(AHEAD) {
                self.advance(index, cx);
                index += 1;
            }
            match self.queue.pop_front() {
                None => Poll::Ready(None),
                Some(Step::Listed(listed)) => {
                    self.started -= 1;
                    Poll::Ready(Some(listed))
                }
                Some(step) => {
                    self.queue.push_front(step);
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// Starts to list a directory of the queue. Once it is listed, queues its subdirectories.
    fn advance(&mut self, index: usize, cx: &mut Context<'_>) {
        let step = &mut self.queue[index];
        if let Step::Found(found) = step
            && (index == 0 || self.started < STARTED_MAX)
        {
            let listing = list(found.clone(), self.empty.clone(), self.exports.clone());
            *step = Step::Listing(tokio::spawn(listing));
            self.started += 1;
        }
        if let Step::Listing(task) = step
            && let Poll::Ready(joined) = task.poll_unpin(cx)
        {
            let (listed, below) =
                joined.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()));
            *step = Step::Listed(listed);
            for found in below {
                self.queue.insert(index + 1, Step::Found(found));
            }
        }
    }
}

/// Lists a directory. Also returns the subdirectories to visit, the last first.
async fn list<C: Contents>(
    Found { dir, parent }: Found,
    contents: C,
    exports: Option<Arc<NestedExports>>,
) -> (Listed<C>, Vec<Found>) {
    let ancestors = || iter::successors(parent.as_deref(), |it| it.parent.as_deref());
    let path = parent.as_ref().map(|it| it.path.join(dir.name()));
    let mut listed = Listed {
        path: path.unwrap_or_else(|| dir.path().into()),
        dir,
        depth: ancestors().count(),
        contents,
        errors: Vec::new(),
    };
    if let Some(exports) = &exports
        && let Err(error) = listed.enter(exports, ancestors().map(|it| &it.dir)).await
    {
        listed.errors.push(error);
        return (listed, Vec::new());
    }
    let mut below = Vec::new();
    let mut entries = listed.dir.read_dir();
    while let Some(entry) = entries.next().await {
        match entry {
            Ok(entry) => {
                listed.contents.add(&entry);
                below.extend((exports.is_some() && entry.metadata().is_dir()).then_some(entry));
            }
            Err(error) => listed.errors.push(error),
        }
    }
    below.sort_unstable_by(|a, b| b.name().cmp(a.name()));
    let this = Arc::new(Ancestor {
        path: listed.path.clone(),
        dir: listed.dir.clone(),
        parent,
    });
    let found = |dir| Found {
        dir,
        parent: Some(this.clone()),
    };
    (listed, below.into_iter().map(found).collect())
}

impl<C> Listed<C> {
    /// Crosses into the export that covers the directory, if any. Fails if the walk would not end.
    async fn enter(
        &mut self,
        exports: &NestedExports,
        mut ancestors: impl Iterator<Item = &DirEntry>,
    ) -> Result<(), Error> {
        if let Some(top) = exports.cross(&self.dir).await? {
            self.dir = top;
        }
        if ancestors.any(|it| it.metadata().id() == self.dir.metadata().id()) {
            return Err(self.dir.error(Cause::DirectoryLoop));
        }
        if self.depth > DEPTH_MAX {
            return Err(self.dir.error(Cause::TooDeep));
        }
        self.errors = exports.hidden_below(&self.dir).await?;
        Ok(())
    }
}

/// How far down the queue directories are listed.
const AHEAD: usize = 64;
/// Bounds the listings that are held. New subdirectories push them beyond [`AHEAD`].
const STARTED_MAX: usize = 4 * AHEAD;
/// `PATH_MAX` has no room for more levels.
const DEPTH_MAX: usize = 2048;
