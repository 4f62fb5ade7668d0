//! An NFSv3 and NFSv4 server for RDMA and TCP.
//!
//! It serves any [`fs::FileSystem`] from threads of its own, and needs no async runtime:
//!
//! ```
//! use std::sync::Arc;
//!
//! use flitfs_server::{Server, fs::MemoryFs};
//!
//! let server = Server::builder().any_ports().writable(true).start(Arc::new(MemoryFs::new()))?;
//! println!("nfs://localhost:{}/", server.ports().tcp);
//! # Ok::<(), flitfs_server::StartError>(())
//! ```
//!
//! [`Builder::start_with`] serves any number of [`Export`]s instead, each with clients and options
//! of its own, and [`Builder::start_exports`] serves the directories of an exports file.
//!
//! Inside the crate, `loader` puts the exports in force, `policy` holds their rules for clients,
//! and `admission` applies those to each connection. `service` routes each call to a front end:
//! `v3`, `v4`, `nlm` or `mount`. The front ends only translate. File handles, squashing and every
//! permission check belong to `export`, and opens, locks and leases to `state`.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod metrics;

mod admission;
mod builder;
mod definition;
mod error;
mod export;
mod exports_file;
mod hang_guard;
mod listen;
mod loader;
mod mount;
mod nlm;
mod policy;
mod random;
mod refusals;
mod reply_cache;
mod rpcbind;
mod security;
mod server;
mod service;
mod stalls;
mod state;
mod status;
mod v3;
mod v4;
mod wire;

pub use builder::Builder;
pub use definition::Export;
pub use error::StartError;
pub use exports_file::{Diagnostic, Exports, ExportsError};
pub use flitfs_fs as fs;
pub use flitfs_rpc::rdma::{Lid, OpaConfig, Provider};
pub use flitfs_rpc::server::HealthCheck;
pub use flitfs_rpc::{Flavor, GssService, Transport, gss, tls};
pub use ipnet::IpNet;
pub use listen::Ports;
pub use policy::{Advice, Clients, Options, Squash, User, XprtSec};
pub use rpcbind::{AnnounceError, Announcement, LockService};
pub use server::Server;
pub use stalls::Stalls;
pub use status::{Admin, ClientStatus, ExportStatus, Held, HeldKind, LeftOut, Status};
