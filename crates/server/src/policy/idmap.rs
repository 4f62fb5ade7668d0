//! Finds the IDs of users and groups that NFSv4 clients send as `name@domain`, as rpc.idmapd does.
//!
//! A name counts only in this machine's NFSv4 domain. Any other name is refused, since `root` of
//! another domain is not our root. Replies need no mapping: under AUTH_SYS they carry numbers, as
//! nfsd's do, and every client understands those.
//!
//! A name service can hang, so lookups run on a few threads, and a call waits only so long. All the
//! names of a call are looked up in one job, which outlives that wait and caches its answers
//! together. Otherwise the first answers could expire before the last came, and no retry would ever
//! succeed.
//!
//! The user database belongs to the process, so all its servers share those threads and one cache.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use flitfs_runtime::Workers;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::sys;

/// Whether a name is a user's or a group's.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum IdKind {
    User,
    Group,
}

/// Why a name has no ID.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum MapError {
    /// This machine has no such name, or the domain is foreign.
    Unknown,
    /// The name service has not answered yet.
    Slow,
}

/// The IDs that `names` stand for on this machine, in the same order.
pub(crate) async fn ids_of(names: &[(IdKind, &[u8])]) -> Result<Vec<u32>, MapError> {
    static SYSTEM: LazyLock<IdMap> = LazyLock::new(|| IdMap::new(look_up));
    SYSTEM.ids_of(names).await
}

struct IdMap {
    /// Returns the IDs of the names that come before the first unknown one.
    look_up: fn(&[Name]) -> Vec<u32>,
    cache: Arc<Mutex<HashMap<Name, CacheEntry>>>,
    workers: Workers,
    /// A lookup holds a permit until it returns, so that hung ones leave no queue behind them.
    free_threads: Arc<Semaphore>,
}

type Name = (IdKind, Box<[u8]>);

struct CacheEntry {
    /// `None` if the name is unknown.
    id: Option<u32>,
    expires: Instant,
}

impl IdMap {
    fn new(look_up: fn(&[Name]) -> Vec<u32>) -> Self {
        Self {
            look_up,
            cache: Arc::default(),
            workers: Workers::new("flitfs-idmap", THREADS_MAX),
            free_threads: Arc::new(Semaphore::new(THREADS_MAX)),
        }
    }

    async fn ids_of(&self, names: &[(IdKind, &[u8])]) -> Result<Vec<u32>, MapError> {
        if names.iter().any(|(_, name)| name.len() > NAME_BYTES_MAX) {
            return Err(MapError::Unknown);
        }
        let names = Vec::from_iter(names.iter().map(|&(kind, name)| (kind, name.into())));
        let ids = match self.cached(&names) {
            Some(ids) => ids,
            None => tokio::time::timeout(WAIT_MAX, self.look_up_and_cache(names.clone()))
                .await
                .map_err(|_| MapError::Slow)?,
        };
        if ids.len() < names.len() {
            return Err(MapError::Unknown);
        }
        Ok(ids)
    }

    /// What `look_up` would return, if the cache can tell.
    fn cached(&self, names: &[Name]) -> Option<Vec<u32>> {
        let cache = self.cache.lock();
        let now = Instant::now();
        let find = |name: &Name| match number(&name.1) {
            Some(id) => Some(Some(id)),
            None => Some(cache.get(name).filter(|entry| now < entry.expires)?.id),
        };
        let mut ids = Vec::new();
        for name in names {
            let Some(id) = find(name)? else { break };
            ids.push(id);
        }
        Some(ids)
    }

    /// The thread itself fills the cache, so that a late answer serves the client's retry.
    async fn look_up_and_cache(&self, names: Vec<Name>) -> Vec<u32> {
        let permit = self.free_threads.clone().acquire_owned().await;
        let look_up = self.look_up;
        let cache = self.cache.clone();
        let job = self.workers.run(move || {
            let _permit = permit;
            let began = Instant::now();
            let ids = look_up(&names);
            // A name that is quickly found to be unknown is asked for again, since its user may be
            // added at any moment.
            let unknown = (began.elapsed() >= WAIT_MAX / 2).then_some(None);
            let answers = ids.iter().copied().map(Some).chain(unknown);
            let mut cache = cache.lock();
            if cache.len() + names.len() > CACHED_MAX {
                cache.clear();
            }
            let expires = Instant::now() + LIFETIME;
            let entries = answers.map(|id| CacheEntry { id, expires });
            cache.extend(names.into_iter().zip(entries));
            ids
        });
        job.await
    }
}

/// Asks the name services that `/etc/nsswitch.conf` configures.
fn look_up(names: &[Name]) -> Vec<u32> {
    let config = std::fs::read("/etc/idmapd.conf").unwrap_or_default();
    look_up_under(&String::from_utf8_lossy(&config), names)
}

/// `config` is the text of idmapd.conf(5).
fn look_up_under(config: &str, names: &[Name]) -> Vec<u32> {
    let domain = LazyCell::new(|| {
        general_setting(config, "Domain").map_or_else(default_domain, str::to_owned)
    });
    let no_strip = general_setting(config, "No-Strip").map(str::to_ascii_lowercase);
    let id_of = |(kind, name): &Name| {
        if let Some(id) = number(name) {
            return Some(id);
        }
        // Where the name service knows several domains, the local names include theirs.
        let keeps_domain = matches!(
            (kind, no_strip.as_deref()),
            (IdKind::User, Some("user")) | (IdKind::Group, Some("group")) | (_, Some("both"))
        );
        if keeps_domain && let Some(id) = local_id(*kind, name) {
            return Some(id);
        }
        let at = name.iter().rposition(|&byte| byte == b'@')?;
        if !name[at + 1..].eq_ignore_ascii_case(domain.as_bytes()) {
            let name = name.escape_ascii();
            tracing::debug!("\"{name}\" is not in the NFSv4 domain {:?}", *domain);
            return None;
        }
        local_id(*kind, &name[..at])
    };
    names.iter().map_while(id_of).collect()
}

fn local_id(kind: IdKind, name: &[u8]) -> Option<u32> {
    let name = OsStr::from_bytes(name);
    match kind {
        IdKind::User => Some(uzers::get_user_by_name(name)?.uid()),
        IdKind::Group => Some(uzers::get_group_by_name(name)?.gid()),
    }
}

/// A number with leading zeros arrives as a name. nfsd takes it as a number too.
fn number(name: &[u8]) -> Option<u32> {
    str::from_utf8(name).ok()?.parse().ok()
}

/// The value of `key` in the section `[General]`.
fn general_setting<'a>(config: &'a str, key: &str) -> Option<&'a str> {
    let lines = config.lines().map(str::trim);
    let general = lines
        .skip_while(|line| !line.eq_ignore_ascii_case("[General]"))
        .skip(1)
        .take_while(|line| !line.starts_with('['));
    let mut settings = general.filter_map(|line| line.split_once('='));
    let (_, value) = settings.find(|(name, _)| name.trim_end().eq_ignore_ascii_case(key))?;
    let value = value.split_whitespace().next()?;
    Some(value.trim_matches(['"', '\'']))
}

/// This machine's DNS domain, or else the name that libnfsidmap falls back on.
fn default_domain() -> String {
    let system = rustix::system::uname();
    let host = system.nodename();
    let host = sys::canonical_name(host).unwrap_or_else(|| host.to_string_lossy().into());
    match host.split_once('.') {
        Some((_, domain)) if !domain.is_empty() => domain.to_owned(),
        _ => "localdomain".to_owned(),
    }
}

/// Linux's `IDMAP_NAMESZ`, less its NUL.
const NAME_BYTES_MAX: usize = 127;
/// This is more than the names of any one call.
const CACHED_MAX: usize = 8192;
const LIFETIME: Duration = Duration::from_secs(60);
const THREADS_MAX: usize = 4;
const WAIT_MAX: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    fn id_under(config: &str, kind: IdKind, name: &str) -> Option<u32> {
        look_up_under(config, &[(kind, name.as_bytes().into())]).pop()
    }

    #[test]
    fn only_a_name_of_the_configured_domain_is_a_local_one() {
        let config = "[Mapping]\nDomain = other.org\n[general]\n# Domain = old.org\n\
                      domain = Example.org  # ours\n";
        for kind in [IdKind::User, IdKind::Group] {
            let id = |name: &str| id_under(config, kind, name);
            assert_eq!(id("root@example.ORG"), Some(0));
            for unknown in [
                "root",
                "root@",
                "root@other.org",
                "root@old.org",
                "root@other.org@example.org",
                "root\0@example.org",
                "no such name@example.org",
                "@example.org",
            ] {
                assert_eq!(id(unknown), None, "{unknown:?}");
            }
        }
    }

    #[test]
    fn no_strip_looks_up_the_whole_name() {
        let config = "[General]\nDomain = example.org\nNo-Strip = group\n";
        assert_eq!(id_under(config, IdKind::Group, "root"), Some(0));
        assert_eq!(id_under(config, IdKind::User, "root"), None);
    }

    #[test]
    fn a_lookup_ends_at_the_first_unknown_name() {
        let names = ["007", "root@a", "root@b", "root@a"];
        let names = names.map(|name| (IdKind::User, name.as_bytes().into()));
        assert_eq!(look_up_under("[General]\nDomain = a", &names), [7, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_hung_name_service_costs_a_few_threads_and_its_late_answers_serve_one_retry() {
        static RECOVERED: OnceLock<()> = OnceLock::new();
        static LOOKUPS: AtomicUsize = AtomicUsize::new(0);
        let map = IdMap::new(|names| {
            LOOKUPS.fetch_add(1, SeqCst);
            RECOVERED.wait();
            names.iter().map(|(_, name)| name[0].into()).collect()
        });
        let names = [b"a@x", b"b@x", b"c@x"].map(|name| (IdKind::User, &name[..]));
        for _ in 0..3 * THREADS_MAX {
            assert_eq!(map.ids_of(&names).await, Err(MapError::Slow));
        }
        assert_eq!(map.ids_of(&[(IdKind::User, b"007")]).await, Ok(vec![7]));
        RECOVERED.set(()).unwrap();
        assert!(map.workers.wait_until_idle(Duration::from_secs(60)));
        assert_eq!(map.ids_of(&names).await, Ok(vec![97, 98, 99]));
        assert_eq!(LOOKUPS.load(SeqCst), THREADS_MAX);
    }
}
