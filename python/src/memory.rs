//! Python's memory, for use without the GIL.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::{ptr, slice};

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// Memory that is being filled from its start.
pub(crate) struct Sink<'a> {
    memory: &'a mut [MaybeUninit<u8>],
    filled: &'a mut usize,
}

impl Sink<'_> {
    pub(crate) fn filled(&self) -> usize {
        *self.filled
    }

    pub(crate) fn room(&self) -> usize {
        self.memory.len() - *self.filled
    }

    /// Panics if there is no room.
    pub(crate) fn push(&mut self, data: &[u8]) {
        self.memory[*self.filled..][..data.len()].write_copy_of_slice(data);
        *self.filled += data.len();
    }
}

/// A contiguous buffer of a Python object, which cannot move or free it while it is borrowed. As
/// with `os.readv`, the contents are unspecified if another thread uses the buffer meanwhile.
pub(crate) struct BorrowedBuffer {
    buffer: PyUntypedBuffer,
    filled: usize,
}

impl BorrowedBuffer {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(object)?;
        if buffer.is_c_contiguous() {
            Ok(Self { buffer, filled: 0 })
        } else {
            Err(PyTypeError::new_err("the buffer is not contiguous"))
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self.buffer.len_bytes() {
            0 => &[],
            // SAFETY: These bytes are contiguous, and ours until the buffer is released.
            len => unsafe { slice::from_raw_parts(self.buffer.buf_ptr().cast(), len) },
        }
    }

    pub(crate) fn sink(&mut self) -> PyResult<Sink<'_>> {
        if self.buffer.readonly() {
            return Err(PyTypeError::new_err("the buffer is read-only"));
        }
        let memory = match self.buffer.len_bytes() {
            0 => &mut [],
            // SAFETY: As in `bytes`, and they may be written. A sink writes only initialised bytes.
            len => unsafe { slice::from_raw_parts_mut(self.buffer.buf_ptr().cast(), len) },
        };
        let filled = &mut self.filled;
        Ok(Sink { memory, filled })
    }
}

/// A `bytes` object that Python has not yet seen. Its memory is not cleared first, which would take
/// as long as filling it, and hold the GIL.
pub(crate) struct NewBytes<'py> {
    object: Bound<'py, PyAny>,
    start: *mut u8,
    len: usize,
    filled: usize,
}

impl<'py> NewBytes<'py> {
    pub(crate) fn new(py: Python<'py>, len: u64) -> PyResult<Self> {
        let size = isize::try_from(len).map_err(|_| PyMemoryError::new_err(()))?;
        // SAFETY: A null source asks for uninitialised contents, and the result is a new reference
        // to a `bytes` object, or null.
        let (object, start) = unsafe {
            let object = ffi::PyBytes_FromStringAndSize(ptr::null(), size);
            let object = Bound::from_owned_ptr_or_err(py, object)?;
            let start = ffi::PyBytes_AsString(object.as_ptr()).cast();
            (object, start)
        };
        let len = size.cast_unsigned();
        prefer_huge_pages(start, len);
        Ok(Self {
            object,
            start,
            len,
            filled: 0,
        })
    }

    pub(crate) fn sink(&mut self) -> Sink<'_> {
        // SAFETY: The object has this many bytes and, unless it is empty, no other reference.
        let memory = unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) };
        let filled = &mut self.filled;
        Sink { memory, filled }
    }

    /// The bytes that were filled in.
    pub(crate) fn finish(self) -> Bound<'py, PyAny> {
        if self.filled == self.len {
            return self.object;
        }
        // SAFETY: A sink has initialised these bytes of the object.
        let filled = unsafe { slice::from_raw_parts(self.start, self.filled) };
        PyBytes::new(self.object.py(), filled).into_any()
    }
}

/// Asks for huge pages, because faulting small pages in takes longer than reading their contents
/// from a server.
fn prefer_huge_pages(start: *mut u8, len: usize) {
    let skipped = start.align_offset(HUGE_PAGE_BYTES);
    let whole = len.saturating_sub(skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    if whole > 0 {
        // SAFETY: The range lies within the allocation, and the advice changes no contents.
        unsafe { libc::madvise(start.add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

const HUGE_PAGE_BYTES: usize = 2 << 20;
