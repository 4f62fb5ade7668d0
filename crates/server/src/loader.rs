//! Opens the directories of an exports file, and keeps them open across reloads.

use std::collections::HashMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use flitfs_fs::{LocalFs, PrivateMounts, SharedState};

use crate::export::{Export, Store, Table};
use crate::exports_file::{Directory, Numbers};
use crate::policy::{Clients, Rule, Source};
use crate::{Exports, StartError};

pub(crate) struct Loader {
    state: SharedState,
    /// Whether the server listens on loopback alone.
    is_private: bool,
    /// One that has left the table may still be serving a call.
    stores: HashMap<(PathBuf, Numbers), Weak<Store<LocalFs>>>,
}

impl Loader {
    pub(crate) fn new(state: SharedState, is_private: bool) -> Self {
        Self {
            state,
            is_private,
            stores: HashMap::new(),
        }
    }

    pub(crate) fn load(&mut self, exports: &Exports) -> Result<Table<LocalFs>, StartError> {
        self.stores.retain(|_, store| store.strong_count() > 0);
        let export = |directory: &Directory| {
            Ok(Export {
                store: self.store(directory)?,
                paths: directory.paths.clone(),
                rules: directory.rules.iter().map(|it| self.narrow(it)).collect(),
            })
        };
        let exports: Result<_, StartError> = exports.directories.iter().map(export).collect();
        Table::new(exports?, self.state.key(), Source::File)
    }

    /// Whoever keeps a server to loopback does not mean `*` to let its other users claim any ID.
    fn narrow(&self, rule: &Rule) -> Rule {
        let mut rule = rule.clone();
        if self.is_private && rule.clients == Clients::Anyone {
            rule.clients = Clients::OwnUsers;
        }
        rule
    }

    fn store(&mut self, directory: &Directory) -> Result<Arc<Store<LocalFs>>, StartError> {
        let path = directory.paths[0].clone();
        let key = (path.clone(), directory.numbers);
        if let Some(store) = self.stores.get(&key).and_then(Weak::upgrade) {
            return Ok(store);
        }
        let store = self.open(&path);
        let store = Arc::new(store.map_err(|source| StartError::Export { path, source })?);
        self.stores.insert(key, Arc::downgrade(&store));
        Ok(store)
    }

    fn open(&self, path: &Path) -> Result<Store<LocalFs>, Box<dyn Error + Send + Sync>> {
        let state = self.state.of_export(path)?;
        let key = state.key();
        // A client gets into a mount only if the file exports it, or says `crossmnt`.
        let fs = LocalFs::open_with(path, state, PrivateMounts::Serve)?;
        let acts_as_caller = fs.acts_as_caller();
        Ok(Store::new(Arc::new(fs), key, acts_as_caller)?)
    }
}
