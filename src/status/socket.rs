//! The Unix socket over which `flitfs status` asks a server, and what is said on it.
//!
//! Its name is abstract (unix(7)). So it needs no writable directory, vanishes with its server, and
//! can be found in `/proc/net/unix`. Such a name has no permissions, so each end asks the kernel
//! who is at the other.
//!
//! A client sends one [`Request`] and closes its direction. The server sends its answer, and closes
//! the connection.

use std::fmt::{self, Display, Formatter};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The name of a server's socket.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct SocketName {
    /// The [identity](directory_id) of the server's state directory, or `-` if it has none.
    pub(super) state_dir: String,
    /// Keeps another user from taking the name first.
    nonce: u64,
}

impl SocketName {
    /// A new name for a server in this process.
    pub(crate) fn new(state_dir: Option<&Path>) -> io::Result<Self> {
        let metadata = state_dir.map(Path::metadata).transpose()?;
        Ok(Self {
            state_dir: metadata.as_ref().map_or("-".to_owned(), directory_id),
            nonce: fastrand::u64(..),
        })
    }

    /// The names that are in use in this network namespace.
    pub(super) fn all() -> io::Result<Vec<Self>> {
        let listed = crate::abstract_sockets::names()?;
        let mut names = Vec::from_iter(listed.iter().filter_map(|name| Self::parse(name)));
        // Accepted connections are listed under their listener's name.
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// The name as tokio takes it, which is a path that begins with a zero byte.
    pub(crate) fn path(&self) -> String {
        format!("\0{PREFIX}/{}/{}", self.state_dir, self.nonce)
    }

    fn parse(name: &str) -> Option<Self> {
        let parts = Vec::from_iter(name.split('/'));
        let [PREFIX, state_dir, nonce] = parts[..] else {
            return None;
        };
        Some(Self {
            state_dir: state_dir.to_owned(),
            nonce: nonce.parse().ok()?,
        })
    }
}

/// Tells a directory from all others, by whichever path it is reached.
pub(super) fn directory_id(metadata: &Metadata) -> String {
    format!("{}:{}", metadata.dev(), metadata.ino())
}

pub(crate) enum Request<'a> {
    /// Answered with the status for people to read.
    Text,
    /// Answered with the status as a JSON object.
    Json,
    /// Answered with the number of clients that have this ID or address, and were evicted.
    Evict(&'a str),
}

impl<'a> Request<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        match text {
            "text" => Some(Self::Text),
            "json" => Some(Self::Json),
            _ => text.strip_prefix("evict ").map(Self::Evict),
        }
    }
}

impl Display for Request<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Text => f.write_str("text"),
            Self::Json => f.write_str("json"),
            Self::Evict(target) => write!(f, "evict {target}"),
        }
    }
}

const PREFIX: &str = "flitfs-status";
