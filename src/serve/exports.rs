//! `flitfs serve --exports`: checking, reading and reloading the file.

use std::path::Path;

use anyhow::Result;
use flitfs_server::{Exports, Server};
use tracing::{error, info, warn};

use crate::{Reported, output, report};

/// Prints what the file comes to.
pub(super) fn check(file: &Path) -> Result<()> {
    let table = output::write(read(file)?.to_string());
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(table)
}

pub(super) fn read(file: &Path) -> Result<Exports> {
    let exports = Exports::read(file).map_err(|error| {
        error.remarks().iter().for_each(report);
        Reported
    })?;
    (exports.warnings().iter()).for_each(|it| report(&format_args!("warning: {it}")));
    Ok(exports)
}

pub(super) fn reload(file: &Path, server: &Server) {
    match Exports::read(file) {
        Err(error) => error.remarks().iter().for_each(|it| error!("{it}")),
        Ok(exports) => {
            exports.warnings().iter().for_each(|it| warn!("{it}"));
            match server.reload(&exports) {
                Ok(()) => return info!("reloaded {file:?}: {}", count(&exports)),
                Err(error) => error!("{}", super::describe(&error)),
            }
        }
    }
    error!("cannot reload {file:?}; the old exports stay in force");
}

pub(super) fn count(exports: &Exports) -> String {
    match exports.paths().len() {
        1 => "1 export".to_owned(),
        count => format!("{count} exports"),
    }
}
