//! The resource limits and the umask of the process.

use std::io;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::signals;

/// Makes the most of the limits that the process was started with.
pub(crate) fn prepare() -> io::Result<()> {
    raise_descriptor_limit();
    signals::survive_file_size_limit()
}

/// The umask. The only way to read it is to set it, so no other thread may be making files.
pub(crate) fn umask() -> u32 {
    let mask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(mask);
    mask.bits()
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
