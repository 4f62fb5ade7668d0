//! The public description of an export: what is served, where, and to whom. A loader opens it, and
//! turns it into an entry of the export table.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use flitfs_fs::{FileSystem, LocalFs, Name};
use flitfs_runtime::Workers;
use parking_lot::Mutex;
use siphasher::sip::SipHasher24;

use crate::StartError;
use crate::export::{self, Backend, BackendInstance, InstanceSettings};
use crate::policy::{Clients, Options, Rule, Squash, User};
use crate::random::random;

/// A file system, the path at which clients find it, and who may use it with which options.
///
/// ```
/// use std::sync::Arc;
///
/// use flitfs_server::{Clients, Export, IpNet, Options, Server, fs::MemoryFs};
///
/// let lab: IpNet = "192.0.2.0/24".parse()?;
/// let scratch = Export::new("/scratch", Arc::new(MemoryFs::new()))
///     .client(Clients::OwnUsers, Options::new().writable(true))
///     .client(lab, Options::new());
/// let server = Server::builder().any_ports().start_with([scratch.clone()])?;
///
/// let more = Export::new("/more", Arc::new(MemoryFs::new()));
/// server.set_exports([scratch, more])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Export {
    /// The export's path, followed by any other paths that lead there through symlinks.
    pub(crate) paths: Vec<PathBuf>,
    backend: Arc<dyn Fn() -> Backend + Send + Sync>,
    /// The address of the file system in memory, which identifies it for as long as it exists.
    fs_address: usize,
    is_local: bool,
    key: Option<[u8; 16]>,
    acts_as_caller: bool,
    has_real_path: bool,
    keeps_fsids: bool,
    pub(crate) rules: Vec<Rule>,
}

impl Export {
    /// Serves `fs` at the absolute `path`, which need not exist on this machine.
    ///
    /// An export without any [client](Self::client) is read-only, for root and the serving user on
    /// this machine.
    pub fn new<F: FileSystem>(path: impl AsRef<Path>, fs: Arc<F>) -> Self {
        Self {
            paths: vec![path.as_ref().components().collect()],
            fs_address: Arc::as_ptr(&fs).addr(),
            is_local: TypeId::of::<F>() == TypeId::of::<LocalFs>(),
            backend: Arc::new(move || Backend::new(fs.clone())),
            key: None,
            acts_as_caller: User::current().uid == 0,
            has_real_path: false,
            keeps_fsids: false,
            rules: Vec::new(),
        }
    }

    /// Lets `clients` in, with `options`. If several calls name a host, the first one counts.
    pub fn client(mut self, clients: impl Into<Clients>, options: Options) -> Self {
        let clients = clients.into();
        self.rules.push(Rule {
            name: clients.name(),
            clients,
            options,
        });
        self
    }

    /// Sets the secret that signs the export's file handles. Give each export its own key, and keep
    /// it for as long as the file system's ids mean the same files.
    ///
    /// The default is a random key, so that handles last only until the export is withdrawn.
    pub fn key(mut self, key: [u8; 16]) -> Self {
        self.key = Some(key);
        self
    }

    /// Declares whether the file system can create files that belong to any caller. The default is
    /// `true` if this process runs as root. If it cannot, only root and the serving user may create
    /// files.
    pub fn acts_as_caller(mut self, acts_as_caller: bool) -> Self {
        self.acts_as_caller = acts_as_caller;
        self
    }

    /// Declares that the file system is the directory at the export's path on this machine.
    ///
    /// MOUNT then follows absolute symlinks that end inside it. Only such exports can lie inside
    /// one another.
    pub fn real_path(mut self, is_real: bool) -> Self {
        self.has_real_path = is_real;
        self
    }

    /// Shows clients the fsids as the file system gives them. They must then differ from those of
    /// the other exports, unless the files are the same.
    ///
    /// By default, a hash of the export's path is mixed into each fsid to make them differ.
    pub fn keep_fsids(mut self, keeps: bool) -> Self {
        self.keeps_fsids = keeps;
        self
    }

    /// The path at which clients find the export.
    pub fn path(&self) -> &Path {
        &self.paths[0]
    }

    /// Checks a set of exports, as far as that is possible without opening them.
    pub(crate) fn check_all(exports: &[Self]) -> Result<(), StartError> {
        let mut by_path = HashMap::new();
        for export in exports {
            export.check()?;
            if by_path.insert(export.path(), export).is_some() {
                return Err(export.error("another export has the same path"));
            }
        }
        for inner in exports {
            let above = inner.path().ancestors().skip(1);
            let mut outer = above.filter_map(|path| by_path.get(path));
            if let Some(outer) = outer.find(|outer| !outer.has_real_path || !inner.has_real_path) {
                return Err(inner.error(format!(
                    "it lies inside the export {:?}, where clients would not find it; \
                     only exports with real paths can be nested",
                    outer.path()
                )));
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<(), StartError> {
        let is_name =
            |part| matches!(part, Component::Normal(name) if Name::new(name.as_bytes()).is_ok());
        if !self.path().is_absolute() {
            return Err(self.error("its path is not absolute"));
        } else if !self.path().components().skip(1).all(is_name) {
            return Err(self.error("its path has \"..\", a NUL byte or a name that is too long"));
        }
        let serving = User::current().uid;
        for Rule { options, .. } in &self.rules {
            let squash_rules = &options.squash_rules;
            let squash = options.squash_rules.squash_user().uid;
            let creates_as_squash_user = options
                .by_flavor()
                .any(|(_, own)| own.writable && own.squash == Squash::All);
            if squash_rules.uses_invalid_id() {
                return Err(self.error("4294967295 is not a user or group"));
            } else if creates_as_squash_user && !self.acts_as_caller && squash != serving {
                return Err(self.error(StartError::CannotActAs { serving, squash }));
            }
        }
        Ok(())
    }

    pub(crate) fn error(
        &self,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> StartError {
        let path = self.path().to_owned();
        let source = cause.into();
        StartError::Export { path, source }
    }

    /// Whether this has the same path, file system and key as `earlier`. Its clients and options
    /// may differ.
    pub(crate) fn is_same_export_as(&self, earlier: &Self) -> bool {
        (self.path(), self.fs_address, self.key)
            == (earlier.path(), earlier.fs_address, earlier.key)
    }

    /// The settings with which to open the back end. `earlier` is the back end of the export that
    /// this one replaces, whose key is kept if this one has none.
    pub(crate) fn instance_settings(
        &self,
        earlier: Option<&BackendInstance>,
    ) -> io::Result<InstanceSettings> {
        let key = self.key.or(earlier.map(|instance| instance.settings.key));
        let path_hash = SipHasher24::new().hash(self.path().as_os_str().as_bytes());
        Ok(InstanceSettings {
            key: key.map_or_else(random, Ok)?,
            acts_as_caller: self.acts_as_caller,
            // A local file has the same id in every export. Local exports therefore share one id
            // space, so that overlapping ones see each other's changes.
            id_space: if self.is_local {
                0
            } else {
                id_space_of(self.fs_address)
            },
            fsid_mask: if self.keeps_fsids { 0 } else { path_hash },
        })
    }

    pub(crate) fn open(
        &self,
        earlier: Option<&BackendInstance>,
        closers: Option<Workers>,
    ) -> io::Result<BackendInstance> {
        BackendInstance::new((self.backend)(), self.instance_settings(earlier)?, closers)
    }

    /// Makes the export's entry for a table, from a back end that [`Self::open`] returned.
    pub(crate) fn served_from(&self, instance: Arc<BackendInstance>) -> export::ServedExport {
        if self.rules.is_empty() {
            let for_own_users = self.clone().client(Clients::OwnUsers, Options::new());
            return for_own_users.served_from(instance);
        }
        export::ServedExport {
            paths: self.paths.clone(),
            has_real_path: self.has_real_path,
            rules: self.rules.clone(),
            instance,
        }
    }
}

/// Leaves out the key, which is a secret.
impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export")
            .field("path", &self.path())
            .field("clients", &self.rules)
            .finish_non_exhaustive()
    }
}

/// Numbers the back ends from 1, in the order of their first use. The address itself would tell
/// them apart too, but it differs between runs. Hashes of it decide which files share a change
/// counter, and a simulated run must repeat exactly.
fn id_space_of(fs_address: usize) -> u64 {
    static NUMBERS: Mutex<BTreeMap<usize, u64>> = Mutex::new(BTreeMap::new());
    let mut numbers = NUMBERS.lock();
    let next = numbers.len() as u64 + 1;
    *numbers.entry(fs_address).or_insert(next)
}
