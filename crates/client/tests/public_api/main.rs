//! Copies and the probe use only the client's public API.
//!
//! This program compiles their sources outside the crate, so it fails to build if they reach for
//! anything private. `path` and `task` are helpers that know nothing of a client, and are held to
//! the same rule.

#![allow(dead_code, unreachable_pub, unused_imports)]

#[path = "../../src/copy/mod.rs"]
mod copy;
#[path = "../../src/path.rs"]
mod path;
#[path = "../../src/probe/mod.rs"]
mod probe;
#[path = "../../src/task.rs"]
mod task;

use flitfs_client::*;
