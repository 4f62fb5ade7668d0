//! Serves a set of [`Export`]s that the embedding program provides.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::TableInstaller;
use crate::export::BackendInstance;
use crate::hang_guard::NO_ANSWER;
use crate::policy::Advice;
use crate::{Export, StartError};

pub(crate) struct SetLoader {
    /// Each tuple drops its export first, so that the back end instance is the last owner of the
    /// file system, and closes it on another thread.
    served: HashMap<PathBuf, (Export, Arc<BackendInstance>)>,
    pub(crate) installer: TableInstaller,
}

impl SetLoader {
    pub(crate) fn new(installer: TableInstaller) -> Self {
        let served = HashMap::new();
        Self { served, installer }
    }

    /// Puts `exports` in force. If this fails, nothing changes.
    pub(crate) fn load(
        &mut self,
        exports: Vec<Export>,
        default_advice: &'static Advice,
    ) -> Result<(), StartError> {
        Export::check_all(&exports)?;
        let mut served = HashMap::new();
        let mut entries = Vec::new();
        for export in exports {
            let instance = self.instance_for(&export)?;
            entries.push(export.served_from(instance.clone()));
            served.insert(export.path().to_owned(), (export, instance));
        }
        let table = self.installer.table(entries, default_advice)?;
        if let Err(path) = self.installer.install_if_resolved(table) {
            let source = format!("the way to it cannot be looked up, or {NO_ANSWER}").into();
            return Err(StartError::Export { path, source });
        }
        self.served = served;
        Ok(())
    }

    /// Reuses the back end of the same export if its settings are unchanged, or else opens one.
    fn instance_for(&self, export: &Export) -> Result<Arc<BackendInstance>, StartError> {
        let same_path = self.served.get(export.path());
        let earlier = same_path.filter(|(earlier, _)| export.is_same_export_as(earlier));
        let earlier = earlier.map(|(_, instance)| instance);
        if let Some(instance) = earlier
            && instance.settings == export.instance_settings(Some(instance))?
        {
            return Ok(instance.clone());
        }
        let instance_opener = &self.installer.instance_opener;
        Ok(instance_opener.open(export, export.path(), earlier.map(Arc::as_ref))?)
    }
}
