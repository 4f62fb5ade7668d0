//! TLS 1.3 as RPC uses it (RFC 9289), on rustls and with no sockets of its own.
//!
//! The two ends prove who they are in one of two ways. With *certificates*, each trusts the
//! authorities that it is given, as Linux does with `xprtsec=`. With *keys*, each shows a bare
//! Ed25519 key (RFC 7250), in the manner of ssh, and needs no set-up. A [`KeyDirectory`] holds a
//! user's key and the keys of the servers that they know.
//!
//! A [`Server`] or a [`Client`] starts a [`Session`] for each connection.

mod certificates;
mod client;
mod directory;
mod error;
mod key;
mod provider;
mod server;
mod session;
mod verify_certificate;
mod verify_key;

pub use client::Client;
pub use directory::KeyDirectory;
pub use error::{Error, FileError};
pub use key::{InvalidKey, PrivateKey, PublicKey};
pub use server::Server;
pub use session::{PeerIdentity, Progress, Session};
