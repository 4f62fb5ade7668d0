//! An asynchronous NFS client for RDMA and TCP. It needs no mount and no privilege.
//!
//! A [`Client`] is connected to one export. Its methods take the server's own paths, as they
//! appear in a [`Url`], and any number of them may run at once. A [`Transfer`] copies files and
//! trees. Below the paths, [`mount`] has every operation by file handle. All of it runs on tokio.
//!
//! ```no_run
//! use flitfs_client::{Client, Location, Options, Transfer, Url};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let url: Url = "nfs://server/export/data".parse()?;
//! let client = Client::connect(&url, &Options::default()).await?;
//!
//! let mut entries = client.read_dir(url.path()).await?;
//! while let Some(entry) = entries.next().await {
//!     let entry = entry?;
//!     println!("{:?} has {} bytes", entry.name(), entry.metadata().size);
//! }
//!
//! let file = client.open("/export/data/index").await?;
//! let header = file.read_at(0, 512).await?;
//!
//! Transfer::new(Location::remote(&client, url.path()), Location::local("data"))
//!     .recursive(true)
//!     .run()
//!     .await?;
//! client.close().await;
//! # Ok(()) }
//! ```

pub mod acl;
pub mod diagnostics;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
pub mod mount;
pub mod probe;

mod client;
mod connect;
mod connection;
mod connection_set;
mod control;
mod cookie;
mod copy;
mod credential;
mod dial;
mod errno;
mod error;
mod escape;
mod metadata;
mod mode;
mod model;
mod mtu;
mod negotiate;
mod options;
mod path;
mod security;
mod task;
mod url;
mod v3;
mod v4;

pub use client::{Chunks, Client, CloseGuard, DirEntry, File, NestedExports, ReadDir};
pub use copy::{
    Change, ChangeKind, Excludes, Location, PatternError, Permissions, Progress, Transfer,
};
pub use error::{Cause, Error, Result};
pub use escape::escape;
pub use flitfs_capture::{Capture, CaptureError};
pub use flitfs_rpc::rdma::{Lid, OpaConfig};
pub use flitfs_rpc::tls::{KeyDirectory, PublicKey};
pub use flitfs_rpc::{Flavor, GssService};
pub use metadata::{Capacity, Device, FileType, Metadata, Usage};
pub use mode::Mode;
pub use model::LockKind;
pub use mount::{Access, Follow};
pub use options::{Options, Transport, Version};
pub use url::{Url, UrlError};
