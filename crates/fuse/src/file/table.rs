//! Finding the files that are in use, and letting go of what they no longer need.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use flitfs_client::Access;
use flitfs_client::mount::Handle;
use parking_lot::Mutex;

use super::{Delegated, File};

#[derive(Default)]
pub(crate) struct Files {
    by_handle: Mutex<HashMap<Handle, Weak<File>>>,
    /// Keeps the delegated files in the table while they are not open.
    delegated: Mutex<HashMap<Handle, Arc<File>>>,
}

impl Files {
    /// How often [`Self::clean_up`] is to be called.
    pub(crate) const CLEAN_UP_INTERVAL: Duration = Duration::from_millis(500);

    pub(crate) fn get(&self, handle: &Handle) -> Option<Arc<File>> {
        self.by_handle.lock().get(handle)?.upgrade()
    }

    pub(crate) fn get_or_insert(&self, handle: Handle) -> Arc<File> {
        let mut files = self.by_handle.lock();
        let entry = files.entry(handle).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let file = Arc::new(File::new(handle));
            *entry = Arc::downgrade(&file);
            file
        })
    }

    pub(crate) fn all(&self) -> Vec<Arc<File>> {
        let files = self.by_handle.lock();
        files.values().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn has_room_for_delegation(&self) -> bool {
        self.delegated.lock().len() < DELEGATIONS_MAX
    }

    pub(crate) fn keep_delegation(&self, file: &Arc<File>, delegated: Delegated) {
        file.state.lock().delegated = Some(delegated);
        self.delegated.lock().insert(file.handle, file.clone());
    }

    pub(crate) fn clean_up(&self) {
        for file in self.all() {
            let mut state = file.state.lock();
            state.readahead.drop_idle_streams();
            state.delegated.take_if(|delegated| {
                !delegated.delegation.is_held()
                    || delegated.used_at.elapsed() > DELEGATION_IDLE_TIME_MAX
            });
            // An NFSv4 server keeps a file that is open there, even if another client removes it.
            let deferred = &mut state.deferred_open;
            if let Some((open, _)) = deferred.take_if(|it| it.1.elapsed() > Self::CLEAN_UP_INTERVAL)
                && let Some(open) = open.upgrade()
            {
                tokio::spawn(async move { drop(open.open_now(Access::Read, false).await) });
            }
        }
        let is_delegated = |file: &File| file.state.lock().delegated.is_some();
        self.delegated.lock().retain(|_, file| is_delegated(file));
        self.by_handle.lock().retain(|_, it| it.strong_count() > 0);
    }
}

/// Each keeps a file open on the server.
const DELEGATIONS_MAX: usize = 512;
const DELEGATION_IDLE_TIME_MAX: Duration = Duration::from_secs(60);
