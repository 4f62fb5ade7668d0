//! Connections over any device that rdma-core drives.
//!
//! | Module | Job |
//! |---|---|
//! | `ffi` | libibverbs and librdmacm, behind wrappers that own whatever the device may touch |
//! | `budget` | Shares the process's locked-memory limit between connections |
//! | `domain` | Registers a pool's blocks when first used, and caches the registrations |
//! | `resources` | One connection's queue pair, protection domain and locked memory |
//! | `transfers`, `regions` | Turn posted work into work requests, and memory into keys |
//! | `connection`, `driver` | One connection's state, and the task that keeps it moving |
//! | `connect`, `listen` | The two sides of connection management |

mod budget;
mod connect;
mod connection;
mod domain;
mod driver;
mod ffi;
mod listen;
mod regions;
mod resources;
mod transfers;

pub use budget::locked_memory_limit;
pub(crate) use connect::connect;
pub(crate) use listen::listen;

use crate::device::Device;
use crate::error::Error;

/// Every port of every RDMA device that this process can use; at least one.
pub fn devices() -> Result<Vec<Device>, Error> {
    Ok(ffi::devices()?)
}
