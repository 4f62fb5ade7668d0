//! A file's attributes, as Python sees them.

use std::time::SystemTime;

use flitfs_client::{FileType, Metadata};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// Attributes that convert to an `os.stat_result`, so that the same Python code handles local and
/// remote files.
#[derive(Clone, Copy)]
pub(crate) struct Stat(pub(crate) Metadata);

impl<'py> IntoPyObject<'py> for Stat {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        static STAT_RESULT: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let Self(file) = self;
        let fields = (
            format_bits(file.file_type) | file.mode,
            file.inode,
            file.device,
            file.links,
            file.uid,
            file.gid,
            file.size,
            seconds(file.accessed),
            seconds(file.modified),
            seconds(file.changed),
        );
        STAT_RESULT
            .import(py, "os", "stat_result")?
            .call1((fields,))
    }
}

fn format_bits(file_type: FileType) -> u32 {
    match file_type {
        FileType::Regular => libc::S_IFREG,
        FileType::Directory => libc::S_IFDIR,
        FileType::Symlink => libc::S_IFLNK,
        FileType::BlockDevice => libc::S_IFBLK,
        FileType::CharacterDevice => libc::S_IFCHR,
        FileType::Socket => libc::S_IFSOCK,
        FileType::Fifo => libc::S_IFIFO,
    }
}

fn seconds(time: SystemTime) -> f64 {
    match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => after.as_secs_f64(),
        Err(before) => -before.duration().as_secs_f64(),
    }
}
