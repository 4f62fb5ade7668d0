//! A connection to one export, and the operations on its paths.

use std::ffi::OsString;
use std::path::PathBuf;

use flitfs_client::{self as nfs, Access, Location, Metadata, Mode, Transfer, Url};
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
        let runtime = Runtime::current(py)?;
        let options = options.0.clone();
        let connect = async move { nfs::Client::connect(&url, &options).await };
        let client = runtime.block(py, |waiter| waiter.run(connect))?;
        let client = client.map_err(|error| error::at_url(&name, &error))?;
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
            if follow {
                client.metadata(path).await.map(Stat)
            } else {
                client.symlink_metadata(path).await.map(Stat)
            }
        })
    }

    fn list(&self, path: PathBuf) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            let mut entries = client.read_dir(path).await?;
            let mut listed = Vec::new();
            while let Some(entry) = entries.next().await.transpose()? {
                listed.push((entry.name().to_owned(), Stat(*entry.metadata())));
            }
            Ok(listed)
        })
    }

    fn read_link(&self, path: PathBuf) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            client.read_link(path).await.map(OsString::from)
        })
    }

    fn open(&self, path: PathBuf, access: &str) -> PyResult<Call> {
        let access = parse_access(access)?;
        self.start_opening(path, |client, path| async move {
            client.open_for(path, access).await
        })
    }

    fn open_or_create(&self, path: PathBuf, access: &str, mode: u32, umask: u32) -> PyResult<Call> {
        let access = parse_access(access)?;
        let mode = Mode::new(mode, umask);
        self.start_opening(path, |client, path| async move {
            client.open_or_create(path, access, mode).await
        })
    }

    fn create_new(&self, path: PathBuf, mode: u32, umask: u32) -> PyResult<Call> {
        self.start_opening(path, |client, path| async move {
            let file = client.create_new(path, Mode::new(mode, umask)).await?;
            let metadata = file.metadata().await?;
            Ok((file, metadata))
        })
    }

    fn create_copy(
        &self,
        path: PathBuf,
        source: &Permissions,
        replaced: Option<&Permissions>,
    ) -> PyResult<Call> {
        let source = source.0.clone();
        let replaced = replaced.map(|it| it.0.clone());
        self.start_opening(path, |client, path| async move {
            source.create_copy(&client, path, replaced.as_ref()).await
        })
    }

    fn touch(&self, path: PathBuf) -> PyResult<Call> {
        self.start(path, |client, path| async move { client.touch(path).await })
    }

    fn set_mode(&self, path: PathBuf, mode: u32) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            client.set_mode(path, mode).await
        })
    }

    fn make_dir(&self, path: PathBuf, mode: u32, umask: u32) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            client.create_dir(path, Mode::new(mode, umask)).await
        })
    }

    fn symlink(&self, path: PathBuf, target: PathBuf) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            client.symlink(target, path).await
        })
    }

    fn hard_link(&self, path: PathBuf, to: PathBuf) -> PyResult<Call> {
        self.start(path, |client, path| async move {
            client.hard_link(path, to).await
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
            if recursive {
                client.remove_all(path).await
            } else {
                client.remove_file(path).await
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
        let connection = self.connection.clone();
        let name = self.name(&path);
        let work = operation(connection.get()?.clone(), path);
        Ok(Call::start(connection.runtime, async move {
            let _in_use = connection;
            work.await.map_err(|error| error::at_url(&name, &error))
        }))
    }

    fn start_opening<F>(
        &self,
        path: PathBuf,
        open: impl FnOnce(nfs::Client, PathBuf) -> F,
    ) -> PyResult<Call>
    where
        F: Future<Output = nfs::Result<(nfs::File, Metadata)>> + Send + 'static,
    {
        let connection = self.connection.clone();
        let name = self.name(&path);
        self.start(path, |client, path| {
            let opening = open(client.clone(), path);
            async move {
                let (file, metadata) = opening.await?;
                Ok(File::new(connection, &client, file, name, &metadata))
            }
        })
    }

    fn name(&self, path: impl Into<OsString>) -> OsString {
        OsString::from_iter([self.origin.clone(), path.into()])
    }
}

fn parse_access(access: &str) -> PyResult<Access> {
    match access {
        "r" => Ok(Access::Read),
        "w" => Ok(Access::Write),
        "rw" => Ok(Access::ReadWrite),
        _ => Err(PyValueError::new_err("access must be r, w or rw")),
    }
}

/// A client, or none for this machine, and a path there.
type ClientPath<'py> = (Option<Bound<'py, Client>>, PathBuf);

/// Converts a path for the client library, and adds its connection, if any, to `in_use`.
fn locate((client, path): ClientPath, in_use: &mut Vec<Connection>) -> PyResult<Location> {
    let Some(client) = client else {
        return Ok(Location::local(path));
    };
    let connection = &client.get().connection;
    in_use.push(connection.clone());
    Ok(Location::remote(connection.get()?, path))
}

/// Copies a file or, if `recursive`, also a tree or a symlink itself. For `exact`, see
/// [`Transfer::exact_dest`].
#[pyfunction]
pub(crate) fn copy(
    py: Python<'_>,
    source: ClientPath,
    dest: ClientPath,
    recursive: bool,
    exact: bool,
) -> PyResult<Call> {
    let mut in_use = Vec::new();
    let transfer = Transfer::new(locate(source, &mut in_use)?, locate(dest, &mut in_use)?);
    let transfer = transfer.recursive(recursive).exact_dest(exact);
    Ok(Call::start(Runtime::current(py)?, async move {
        let _in_use = in_use;
        let copied = transfer.run().await.map(|progress| progress.bytes);
        copied.map_err(|error| error::from_error(&error))
    }))
}

/// All that decides who may use a file or directory.
#[pyclass(frozen, module = "flitfs._core")]
pub(crate) struct Permissions(nfs::Permissions);

#[pyfunction]
pub(crate) fn permissions(py: Python<'_>, location: ClientPath) -> PyResult<Call> {
    start_at(py, location, |location| async move {
        location.permissions().await.map(Permissions)
    })
}

/// See [`Location::create_dir_copy`].
#[pyfunction]
pub(crate) fn make_dir_copy(
    py: Python<'_>,
    location: ClientPath,
    sources: Vec<PyRef<'_, Permissions>>,
    umask: u32,
) -> PyResult<Call> {
    let sources = Vec::from_iter(sources.iter().map(|it| it.0.clone()));
    start_at(py, location, |location| async move {
        location.create_dir_copy(&sources, umask).await
    })
}

/// See [`Location::narrow_dir`].
#[pyfunction]
pub(crate) fn narrow_dir(
    py: Python<'_>,
    location: ClientPath,
    sources: Vec<PyRef<'_, Permissions>>,
) -> PyResult<Call> {
    let sources = Vec::from_iter(sources.iter().map(|it| it.0.clone()));
    start_at(py, location, |location| async move {
        location.narrow_dir(&sources).await
    })
}

/// Like [`Client::start`], for a path that may be on this machine.
fn start_at<T, F>(
    py: Python<'_>,
    (client, path): ClientPath,
    operation: impl FnOnce(Location) -> F,
) -> PyResult<Call>
where
    F: Future<Output = nfs::Result<T>> + Send + 'static,
    T: for<'py> IntoPyObject<'py> + Send + 'static,
{
    if let Some(client) = client {
        let remote = |client, path| operation(Location::remote(&client, path));
        return client.get().start(path, remote);
    }
    let work = operation(Location::local(&path));
    Ok(Call::start(Runtime::current(py)?, async move {
        work.await
            .map_err(|error| error::at_url(path.as_os_str(), &error))
    }))
}
