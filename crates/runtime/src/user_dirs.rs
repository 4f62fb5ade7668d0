//! Where a user's own files of flitfs are, by the XDG Base Directory Specification.

use std::env;
use std::path::PathBuf;

/// `$XDG_CONFIG_HOME/flitfs`, which holds the user's key. `None` if the user has no home.
pub fn config_dir() -> Option<PathBuf> {
    user_dir("XDG_CONFIG_HOME", ".config")
}

/// `$XDG_STATE_HOME/flitfs`. `None` if the user has no home.
pub fn state_dir() -> Option<PathBuf> {
    user_dir("XDG_STATE_HOME", ".local/state")
}

fn user_dir(variable: &str, in_home: &str) -> Option<PathBuf> {
    // The specification has relative paths ignored.
    let is_absolute = |path: &PathBuf| path.is_absolute();
    let named = env::var_os(variable).map(PathBuf::from).filter(is_absolute);
    let base = named.or_else(|| Some(env::home_dir()?.join(in_home)));
    Some(base.filter(is_absolute)?.join("flitfs"))
}
