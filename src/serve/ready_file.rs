//! The file that tells a script that the server is up, and on which ports.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use flitfs_server::Ports;

/// The ready file, which exists from [`Self::publish`] until this value is dropped.
pub(super) struct ReadyFile {
    path: PathBuf,
    is_published: bool,
}

impl ReadyFile {
    /// Removes any file that a killed server left at `path`, so that no script takes it to mean
    /// that this server is ready.
    pub(super) fn reserve(path: &Path) -> Result<Self> {
        match path.symlink_metadata() {
            Ok(found) if !found.is_file() => {
                bail!("the ready file {path:?} exists and is not a regular file")
            }
            Ok(_) => fs::remove_file(path),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
        .with_context(|| format!("cannot replace the ready file {path:?}"))?;
        Ok(Self {
            path: path.to_owned(),
            is_published: false,
        })
    }

    pub(super) fn publish(mut self, ports: Ports, metrics: Option<u16>) -> Result<Self> {
        let json = |port: Option<u16>| port.map_or("null".to_owned(), |port| port.to_string());
        let tcp = ports.tcp;
        let rdma = json(ports.rdma);
        let udp = json(ports.udp);
        let opa = ports
            .opa
            .map_or(String::new(), |port| format!(",\"opa_port\":{port}"));
        let metrics = metrics.map_or(String::new(), |port| format!(",\"metrics_port\":{port}"));
        let text = format!(
            "{{\"tcp_port\":{tcp},\"rdma_port\":{rdma},\"udp_port\":{udp}{opa}{metrics}}}\n"
        );
        write_atomically(&self.path, &text)
            .with_context(|| format!("cannot write the ready file {:?}", self.path))?;
        self.is_published = true;
        Ok(self)
    }
}

impl Drop for ReadyFile {
    fn drop(&mut self) {
        if self.is_published {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn write_atomically(path: &Path, text: &str) -> io::Result<()> {
    let temporary = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file = File::create_new(&temporary)?;
    file.write_all(text.as_bytes())
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| _ = fs::remove_file(&temporary))
}
