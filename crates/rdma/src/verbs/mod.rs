//! Connections over any device that rdma-core drives.
//!
//! | Module | Job |
//! |---|---|
//! | `ffi` | The two libraries, behind wrappers that own whatever the device may touch |
//! | `budget` | Shares the process's locked-memory limit between connections |
//! | `domain` | Registers a pool's blocks when first used, and remembers them |
//! | `transfers`, `exposure` | Turn posted work into work requests, and memory into keys |
//! | `engine`, `driver` | One connection's state, and the task that keeps it moving |
//! | `connect`, `listen` | The two sides of connection management |

mod budget;
mod connect;
mod device;
mod domain;
mod driver;
mod engine;
mod exposure;
mod ffi;
mod link;
mod listen;
mod transfers;

pub use budget::locked_memory_limit;
pub(crate) use connect::connect;
pub use device::{Device, Fabric, PortState, Unavailable, devices};
pub(crate) use listen::listen;
