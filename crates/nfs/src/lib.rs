//! Wire types of NFSv3, NFSv4, MOUNT, NFSACL, NLM, NSM and rpcbind. Nothing here does I/O.
//!
//! A procedure is the type of its arguments, and [`Request`] gives that type its number and its
//! results. Names borrow from the message that they were decoded from.
//!
//! ```
//! use flitfs_nfs::{Outcome, Request, v3};
//! use flitfs_xdr::{Decoder, Encode};
//!
//! assert_eq!(v3::Lookup::NUMBER, 3);
//! let sent: v3::Results<v3::Lookup> = Outcome::Failed(v3::Status::NOENT, None);
//! let bytes = sent.to_message().into_bytes()?;
//! let received: v3::Results<v3::Lookup> = Decoder::new(&bytes).decode()?;
//! assert_eq!(received.into_result(), Err(v3::Status::NOENT));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod handle;
pub mod listeners;
pub mod mount;
pub mod nfsacl;
pub mod nlm;
pub mod nsm;
mod request;
pub mod rpcbind;
mod status;
pub mod v3;
pub mod v4;

pub use handle::Handle;
pub use request::Request;
pub use v3::outcome::Outcome;
