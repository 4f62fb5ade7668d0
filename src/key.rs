//! `flitfs key`.

use anyhow::{Context, Result};
use flitfs_rpc::tls::{KeyDirectory, PrivateKey};

use crate::output;

/// Prints the public half of the user's key.
pub(crate) fn run() -> Result<()> {
    output::print(format!("{}\n", own_key()?.public()))
}

/// The user's key, which is made if there is none yet.
pub(crate) fn own_key() -> Result<PrivateKey> {
    let directory = KeyDirectory::of_user()
        .context("there is no home directory for a key; set HOME or XDG_CONFIG_HOME")?;
    directory.key().context("cannot use your key")
}
