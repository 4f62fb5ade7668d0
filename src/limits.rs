//! The resource limits of the process.

use std::io;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::signals;

/// Makes the most of the limits that the process was started with.
pub(crate) fn prepare() -> io::Result<()> {
    raise_descriptor_limit();
    signals::survive_file_size_limit()
}

/// Each connection, cached file and level of a tree takes a descriptor, and the usual soft limit
/// is 1024.
fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}
