//! `flitfs completions` and `flitfs man`, both made from the command line's own definition.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::output;

#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell to complete for
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self, mut command: Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "flitfs", &mut script);
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        runtime.block_on(output::write(script))
    }
}

#[derive(clap::Args)]
pub(crate) struct Man {
    /// Where to write flitfs.1 and a page for each command, such as ~/.local/share/man/man1
    dir: PathBuf,
}

impl Man {
    pub(crate) fn run(self, command: Command) -> Result<()> {
        fs::create_dir_all(&self.dir)
            .and_then(|()| clap_mangen::generate_to(command, &self.dir))
            .with_context(|| format!("cannot write the manual to {:?}", self.dir))
    }
}
