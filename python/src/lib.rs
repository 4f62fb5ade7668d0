//! `flitfs._core`: the client library for Python. `flitfs/_core.pyi` describes it.
//!
//! One thread in each process runs all connections. Python's threads hand it tasks and wait for
//! them without the GIL. They copy to and from Python's buffers themselves, so no task ever holds
//! Python's memory, and an interrupted call can return at once.

mod call;
mod client;
mod connection;
mod error;
mod file;
mod memory;
mod options;
mod reader;
mod runtime;
mod stat;
mod warnings;
mod writer;

#[pyo3::pymodule(gil_used = true)]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::client::{Client, Permissions, copy, make_dir_copy, narrow_dir, permissions};
    #[pymodule_export]
    use crate::connection::disconnect_unused;
    #[pymodule_export]
    use crate::file::{File, read_ranges};
    #[pymodule_export]
    use crate::options::Options;
    #[pymodule_export]
    use crate::warnings::NFSWarning;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::connection::disconnect_at_exit(module.py());
        crate::warnings::capture_log();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
