//! A connection to one export, and the operations on its paths.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::SystemTime;

use flitfs_client::{self as nfs, Location, Transfer, Url};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call::Call;
use crate::connection::{self, Connection};
use crate::error;
use crate::file::File;
use crate::options::Options;
use crate::runtime::Runtime;
use crate::stat::Stat;

/// A connection to one export. Its methods take the server's paths.
#[pyclass(frozen, module = "flitfs._core")]
pub(crate) struct Client {
    connection: Connection,
    /// `nfs://HOST[:PORT]`, for errors.
    origin: OsString,
}

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python<'_>, origin: OsString, path: PathBuf, options: &Options) -> PyResult<Self> {
        let name = OsString::from_iter([origin.as_os_str(), path.as_os_str()]);
        let url = Url::parse(&name);
        let url = url.map_err(|error| PyValueError::new_err(format!("{name:?}: {error}")))?;
        let (runtime, options) = (Runtime::current(py)?, options.0.clone());
        let connect = async move { nfs::Client::connect(&url, &options).await };
        let client = runtime.block(py, |waiter| waiter.run(connect))?;
        let client = client.map_err(|error| error::at(&name, &error))?;
        let connection = connection::register(py, runtime, client);
        Ok(Self { connection, origin })
    }

    #[getter]
    fn transport(&self) -> PyResult<String> {
        Ok(self.connection.get()?.transport().to_string())
    }

    #[getter]
    fn nfs_version(&self) -> PyResult<&'static str> {
        Ok(self.connection.get()?.nfs_version())
    }

    fn covers(&self, path: PathBuf) -> PyResult<bool> {
        Ok(self.connection.get()?.covers(path))
    }

    fn stat(&self, path: PathBuf, follow: bool) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            match follow {
                true => client.metadata(path).await.map(Stat::from),
                false => client.symlink_metadata(path).await.map(Stat::from),
            }
        })
    }

    fn list(&self, path: PathBuf) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            let (mut entries, mut listed) = (client.read_dir(path).await?, Vec::new());
            while let Some(entry) = entries.next().await.transpose()? {
                listed.push((entry.name().to_owned(), Stat::from(*entry.metadata())));
            }
            Ok(listed)
        })
    }

    fn open(&self, path: PathBuf) -> PyResult<Call> {
        let (connection, name) = (self.connection.clone(), self.name(&path));
        self.start(path, |client, path| async move {
            let (file, metadata) = client.open_with_metadata(path).await?;
            Ok(File::new(connection, &client, file, name, &metadata))
        })
    }

    fn create(&self, path: PathBuf, mode: u32, exclusive: bool) -> PyResult<Call> {
        let (connection, name) = (self.connection.clone(), self.name(&path));
        self.start(path, |client, path| async move {
            let created = client.create_new(&path, mode).await;
            let is_new = created.is_ok();
            let opened = match created {
                Ok(file) => file.metadata().await.map(|metadata| (file, metadata)),
                Err(error) if exclusive => Err(error),
                Err(error) => match error.kind() {
                    ErrorKind::AlreadyExists => client.open_with_metadata(&path).await,
                    // A directory that is closed to us may hold a file that is not.
                    ErrorKind::PermissionDenied => {
                        client.open_with_metadata(&path).await.or(Err(error))
                    }
                    _ => Err(error),
                },
            };
            let (file, metadata) = opened?;
            let mut file = File::new(connection, &client, file, name, &metadata);
            file.is_new = is_new;
            Ok(file)
        })
    }

    fn touch(&self, path: PathBuf) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            let file = client.open(path).await?;
            file.set_modified(SystemTime::now()).await
        })
    }

    fn make_dir(&self, path: PathBuf, mode: u32, parents: bool) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            match parents {
                true => client.create_dir_all(path, mode).await,
                false => client.create_dir(path, mode).await,
            }
        })
    }

    fn rename(&self, path: PathBuf, to: PathBuf) -> PyResult<Call> {
        self.start(
            path,
            |client, path| async move { client.rename(path, to).await },
        )
    }

    fn remove(&self, path: PathBuf, recursive: bool) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            match recursive {
                true => client.remove_all(path).await,
                false => client.remove_file(path).await,
            }
        })
    }

    fn remove_dir(&self, path: PathBuf) -> PyResult<Call> {
        self.start(
            path,
            |client, path| async move { client.remove_dir(path).await },
        )
    }
}

impl Client {
    fn start<T, F>(
        &self,
        path: PathBuf,
        operation: impl FnOnce(nfs::Client, PathBuf) -> F,
    ) -> PyResult<Call>
    where
        F: Future<Output = nfs::Result<T>> + Send + 'static,
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let (connection, name) = (self.connection.clone(), self.name(&path));
        let work = operation(connection.get()?.clone(), path);
        Ok(Call::start(connection.runtime, async move {
            let _in_use = connection;
            work.await.map_err(|error| error::at(&name, &error))
        }))
    }

    fn name(&self, path: impl Into<OsString>) -> OsString {
        OsString::from_iter([self.origin.clone(), path.into()])
    }
}

/// A client, or none for this machine, and a path there.
type Place<'py> = (Option<Bound<'py, Client>>, PathBuf);

/// Copies a file or, if `as_link`, a symlink itself.
#[pyfunction]
pub(crate) fn copy(py: Python<'_>, source: Place, dest: Place, as_link: bool) -> PyResult<Call> {
    let mut in_use = Vec::new();
    let mut locate = |(client, path): Place| match client {
        Some(client) => {
            let connection = &client.get().connection;
            in_use.push(connection.clone());
            PyResult::Ok(Location::remote(connection.get()?, path))
        }
        None => Ok(Location::local(path)),
    };
    let transfer = Transfer::new(locate(source)?, locate(dest)?).recursive(as_link);
    Ok(Call::start(Runtime::current(py)?, async move {
        let _in_use = in_use;
        let copied = transfer.run().await.map(|progress| progress.bytes);
        copied.map_err(|error| error::anywhere(&error))
    }))
}
