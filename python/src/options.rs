//! How to connect, from Python's keywords.

use std::num::NonZeroU16;
use std::path::{self, PathBuf};
use std::time::Duration;

use flitfs_client::{Flavor, Transport, Version};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Checked options. One that is `None` keeps its default.
#[pyclass(frozen, module = "flitfs._core")]
pub(crate) struct Options(pub(crate) flitfs_client::Options);

#[pymethods]
impl Options {
    #[new]
    fn new(given: &Bound<'_, PyDict>) -> PyResult<Self> {
        let mut options = flitfs_client::Options::default();
        for (name, value) in given.iter().filter(|(_, value)| !value.is_none()) {
            let name: String = name.extract()?;
            let wrong =
                |wanted: &str| PyValueError::new_err(format!("{name} is {value:?}; {wanted}"));
            let port = || {
                let port = value.extract().map(NonZeroU16::get);
                port.map_err(|_: PyErr| wrong("give a port from 1 to 65535"))
            };
            let id = || {
                value
                    .extract::<u32>()
                    .map_err(|_| wrong("give an ID as a number"))
            };
            let file = || {
                let path = value
                    .extract::<PathBuf>()
                    .map_err(|_| wrong("give a path"))?;
                PyResult::Ok(Some(path::absolute(path)?))
            };
            match name.as_str() {
                "transport" if value.eq("auto")? => {}
                "transport" => {
                    let named = TRANSPORTS.into_iter().find(|it| spells(&value, it));
                    let wrong = || wrong("give auto, verbs, roce, iwarp, opa or tcp");
                    options.transport = Some(named.ok_or_else(wrong)?);
                }
                "nfs_version" => {
                    let named = VERSIONS.into_iter().find(|it| spells(&value, it));
                    options.nfs_version = Some(named.ok_or_else(|| wrong("give 3, 4.1 or 4.2"))?);
                }
                "rdma_port" => options.rdma_port = port()?,
                "udp_port" => options.udp_port = port()?,
                "opa_port" => options.opa.udp_port = port()?,
                "mount_port" => options.mount_port = Some(port()?),
                "uid" => options.uid = Some(id()?),
                "gid" => options.gid = Some(id()?),
                "connections" => {
                    let most = flitfs_client::Options::CONNECTIONS_MAX;
                    let count = value.extract().ok().filter(|it| (1..=most).contains(it));
                    let wanted = format!("give a number from 1 to {most}");
                    options.connections = count.ok_or_else(|| wrong(&wanted))?;
                }
                "timeout" => {
                    let seconds = value.extract::<f64>().ok();
                    let seconds = seconds.filter(|&it| it > 0.0 && it <= TIMEOUT_SECONDS_MAX);
                    let wrong = || wrong("give seconds, above 0 and up to 1e9");
                    options.timeout = Duration::from_secs_f64(seconds.ok_or_else(wrong)?);
                }
                "server_key" => {
                    let key = value.to_string().parse();
                    options.server_key =
                        Some(key.map_err(|_| wrong("give what `flitfs key` prints"))?);
                }
                "clear_rdma" => {
                    options.clear_rdma =
                        value.extract().map_err(|_| wrong("give True or False"))?;
                }
                "tls_ca" => options.tls_ca = file()?,
                "tls_cert" => options.tls_cert = file()?,
                "tls_key" => options.tls_key = file()?,
                "sec" => {
                    let named = Flavor::named(&value.to_string()).filter(|&it| it != Flavor::None);
                    options.sec =
                        Some(named.ok_or_else(|| wrong("give sys, krb5, krb5i or krb5p"))?);
                }
                _ => return Err(PyTypeError::new_err(format!("{name:?} is not an option"))),
            }
        }
        Ok(Self(options))
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.0.timeout.as_secs_f64()
    }
}

fn spells(value: &Bound<'_, PyAny>, choice: impl ToString) -> bool {
    value.to_string() == choice.to_string()
}

const TRANSPORTS: [Transport; 5] = [
    Transport::Verbs,
    Transport::Roce,
    Transport::Iwarp,
    Transport::Opa,
    Transport::Tcp,
];
const VERSIONS: [Version; 3] = [Version::V3, Version::V4_1, Version::V4_2];
/// Small enough that adding the timeout to an `Instant` cannot overflow.
const TIMEOUT_SECONDS_MAX: f64 = 1e9;
