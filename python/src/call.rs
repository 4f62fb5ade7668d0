//! An operation that Python has started, and may wait for later.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::runtime::{ProcessLocal, Runtime, Task};

/// An operation under way. Dropping it cancels the operation.
#[pyclass(module = "flitfs._core")]
pub(crate) struct Call(ProcessLocal<Option<Task<IntoPython>>>);

/// Converts the result to a Python object. That needs the GIL, so the waiting thread does it.
type IntoPython = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

impl Call {
    pub(crate) fn start<T>(
        runtime: &'static Runtime,
        work: impl Future<Output = PyResult<T>> + Send + 'static,
    ) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let task = runtime.spawn(async {
            let result = work.await;
            Box::new(|py: Python<'_>| result?.into_py_any(py)) as IntoPython
        });
        Self(ProcessLocal::new(runtime, Some(task)))
    }
}

#[pymethods]
impl Call {
    fn result(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let task = self.0.get_mut()?.take();
        let mut task = task.ok_or_else(|| PyRuntimeError::new_err("the result was taken"))?;
        let runtime = self.0.runtime;
        let into_python = runtime.block(py, move |waiter| waiter.wait(&mut task))?;
        // The call's own error matters more than a warning that a filter has made one.
        let issued = runtime.warnings.issue(py);
        let result = into_python(py)?;
        issued.map(|()| result)
    }
}
