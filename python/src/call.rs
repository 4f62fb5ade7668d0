//! An operation that Python has started, and may wait for later.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::runtime::{Job, Local, Runtime};

/// An operation under way. Dropping it cancels the operation.
#[pyclass(module = "flitfs._core")]
pub(crate) struct Call(Local<Option<Job<Outcome>>>);

/// Makes the result once the GIL is held.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

impl Call {
    pub(crate) fn start<T>(
        runtime: &'static Runtime,
        work: impl Future<Output = PyResult<T>> + Send + 'static,
    ) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let job = runtime.spawn(async {
            let result = work.await;
            Box::new(|py: Python<'_>| result?.into_py_any(py)) as Outcome
        });
        Self(Local::new(runtime, Some(job)))
    }
}

#[pymethods]
impl Call {
    fn result(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let job = self.0.get_mut()?.take();
        let mut job = job.ok_or_else(|| PyRuntimeError::new_err("the result was taken"))?;
        self.0
            .runtime
            .block(py, move |waiter| waiter.wait(&mut job))?(py)
    }
}
