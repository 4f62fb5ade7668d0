//! An open file.

use std::ffi::OsString;

use flitfs_client::{self as nfs, Metadata};
use pyo3::prelude::*;

use crate::connection::Connection;
use crate::error;
use crate::memory::{BorrowedBuffer, NewBytes, Sink};
use crate::reader::{self, RangeRequest, ReadSource, Reader};
use crate::runtime::{ProcessLocal, Runtime, Waiter};
use crate::stat::Stat;
use crate::writer::Writer;

/// A regular file, for one thread at a time. Dropping it may lose writes that were not committed.
#[pyclass(module = "flitfs._core")]
pub(crate) struct File {
    state: ProcessLocal<FileState>,
    /// Its URL, for errors.
    name: OsString,
    /// Its attributes when it was opened.
    #[pyo3(get)]
    stat: Stat,
    /// Whether the open created the file.
    #[pyo3(get)]
    is_new: bool,
}

struct FileState {
    source: ReadSource,
    /// The size that the server last reported.
    size: u64,
    reader: Reader,
    writer: Writer,
    _in_use: Connection,
}

impl File {
    pub(crate) fn new(
        connection: Connection,
        client: &nfs::Client,
        file: nfs::File,
        name: OsString,
        metadata: &Metadata,
    ) -> Self {
        let runtime = connection.runtime;
        let call_bytes = client.read_bytes_max();
        let is_new = file.is_new();
        let state = FileState {
            writer: Writer::new(file.clone(), client.write_bytes_max()),
            source: ReadSource { file, call_bytes },
            size: metadata.size,
            reader: Reader::default(),
            _in_use: connection,
        };
        Self {
            state: ProcessLocal::new(runtime, state),
            name,
            stat: Stat(*metadata),
            is_new,
        }
    }

    /// Does `work` without the GIL.
    fn block<T: Send>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut FileState, &mut Waiter) -> PyResult<nfs::Result<T>> + Send,
    ) -> PyResult<T> {
        let runtime = self.state.runtime;
        let state = self.state.get_mut()?;
        let outcome = runtime.block(py, |waiter| work(state, waiter))?;
        outcome.map_err(|error| error::at_url(&self.name, &error))
    }

    fn fill(&mut self, py: Python<'_>, offset: u64, mut sink: Sink) -> PyResult<usize> {
        self.block(py, |state, waiter| {
            if let Err(error) = state.writer.drain(waiter)? {
                return Ok(Err(error));
            }
            state
                .reader
                .read(waiter, &state.source, state.size, offset, &mut sink)
        })?;
        Ok(sink.filled())
    }
}

#[pymethods]
impl File {
    fn read<'py>(&mut self, py: Python<'py>, offset: u64, len: u64) -> PyResult<Bound<'py, PyAny>> {
        let mut bytes = NewBytes::new(py, len)?;
        self.fill(py, offset, bytes.sink())?;
        Ok(bytes.finish())
    }

    fn read_into(&mut self, offset: u64, buffer: &Bound<'_, PyAny>) -> PyResult<usize> {
        self.fill(buffer.py(), offset, BorrowedBuffer::new(buffer)?.sink()?)
    }

    fn write(&mut self, offset: u64, buffer: &Bound<'_, PyAny>) -> PyResult<usize> {
        let borrowed = BorrowedBuffer::new(buffer)?;
        let data = borrowed.bytes();
        self.block(buffer.py(), |state, waiter| {
            state.reader.restart(0);
            state.writer.write(waiter, offset, data)
        })?;
        Ok(data.len())
    }

    fn drain(&mut self, py: Python<'_>) -> PyResult<()> {
        self.block(py, |state, waiter| state.writer.drain(waiter))
    }

    fn commit(&mut self, py: Python<'_>) -> PyResult<()> {
        self.block(py, |state, waiter| state.writer.commit(waiter))
    }

    fn forget_writes(&mut self) -> PyResult<()> {
        self.state.get_mut()?.writer.forget();
        Ok(())
    }

    fn size(&mut self, py: Python<'_>) -> PyResult<u64> {
        self.drain(py)?;
        self.block(py, |state, waiter| {
            let file = state.source.file.clone();
            let metadata = waiter.run(async move { file.metadata().await })?;
            Ok(metadata
                .map(|it| it.size)
                .inspect(|&size| state.size = size))
        })
    }

    fn truncate(&mut self, py: Python<'_>, size: u64) -> PyResult<()> {
        // Commit first: a write that was sent again after the truncation would undo it.
        self.commit(py)?;
        self.block(py, |state, waiter| {
            state.reader.restart(0);
            state.size = size;
            let file = state.source.file.clone();
            waiter.run(async move { file.set_len(size).await })
        })
    }
}

/// Reads ranges, each a file, an offset and a length. Gives the bytes of each, or its exception.
#[pyfunction]
pub(crate) fn read_ranges<'py>(
    py: Python<'py>,
    ranges: Vec<(PyRef<'py, File>, u64, u64)>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let buffers = ranges.iter().map(|(_, _, len)| NewBytes::new(py, *len));
    let mut buffers = buffers.collect::<PyResult<Vec<_>>>()?;
    let mut requests = Vec::new();
    for ((file, offset, _), buffer) in ranges.iter().zip(&mut buffers) {
        requests.push(RangeRequest {
            source: file.state.get()?.source.clone(),
            offset: *offset,
            sink: buffer.sink(),
            stopped: None,
        });
    }
    Runtime::current(py)?.block(py, |waiter| reader::read_all(waiter, &mut requests))?;
    let outcomes = Vec::from_iter(requests.into_iter().map(|request| request.stopped));
    let results = outcomes.into_iter().zip(buffers).zip(&ranges);
    let results = results.map(|((outcome, buffer), (file, ..))| match outcome {
        Some(Err(error)) => error::at_url(&file.name, &error)
            .value(py)
            .clone()
            .into_any(),
        _ => buffer.finish(),
    });
    Ok(results.collect())
}
