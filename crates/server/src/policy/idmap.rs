//! Finds the IDs of users and groups that NFSv4 clients send as `name@domain`, as rpc.idmapd does.
//!
//! A name counts only in this machine's NFSv4 domain. Any other name is refused, since `root` of
//! another domain is not our root. Replies need no mapping: under AUTH_SYS they carry numbers, as
//! nfsd's do, and every client understands those.
//!
//! A name service can hang, so lookups run on a few threads, and a call waits only so long. The
//! user database belongs to the process, so all its servers share those threads and one cache.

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

/// The ID that `name` stands for on this machine.
pub(crate) async fn id_of(kind: IdKind, name: &[u8]) -> Result<u32, MapError> {
    static SYSTEM: LazyLock<IdMap> = LazyLock::new(|| IdMap::new(look_up));
    SYSTEM.id_of(kind, name).await
}

struct IdMap {
    look_up: fn(IdKind, &[u8]) -> Option<u32>,
    answers: Arc<Mutex<HashMap<Question, Answer>>>,
    workers: Workers,
    /// A lookup holds a permit until it returns, so that hung ones leave no queue behind them.
    free_threads: Arc<Semaphore>,
}

type Question = (IdKind, Box<[u8]>);

#[derive(Clone, Copy)]
struct Answer {
    id: Option<u32>,
    expires: Instant,
}

impl IdMap {
    fn new(look_up: fn(IdKind, &[u8]) -> Option<u32>) -> Self {
        Self {
            look_up,
            answers: Arc::default(),
            workers: Workers::new("flitfs-idmap", THREADS_MAX),
            free_threads: Arc::new(Semaphore::new(THREADS_MAX)),
        }
    }

    async fn id_of(&self, kind: IdKind, name: &[u8]) -> Result<u32, MapError> {
        if name.len() > NAME_BYTES_MAX {
            return Err(MapError::Unknown);
        }
        // nfsd also takes a number that has leading zeros.
        if let Some(id) = str::from_utf8(name).ok().and_then(|it| it.parse().ok()) {
            return Ok(id);
        }
        let question = (kind, name.into());
        let cached = self.answers.lock().get(&question).copied();
        let id = match cached {
            Some(answer) if Instant::now() < answer.expires => answer.id,
            _ => tokio::time::timeout(WAIT_MAX, self.ask(question))
                .await
                .map_err(|_| MapError::Slow)?,
        };
        id.ok_or(MapError::Unknown)
    }

    /// The thread itself caches the answer, so that one which comes late serves the client's retry.
    async fn ask(&self, question: Question) -> Option<u32> {
        let permit = self.free_threads.clone().acquire_owned().await;
        let look_up = self.look_up;
        let answers = self.answers.clone();
        let job = self.workers.run(move || {
            let _permit = permit;
            let began = Instant::now();
            let id = look_up(question.0, &question.1);
            // A name that is quickly found to be unknown is asked for again, since its user may be
            // added at any moment.
            if id.is_some() || began.elapsed() >= WAIT_MAX / 2 {
                let mut answers = answers.lock();
                if answers.len() >= ANSWERS_MAX {
                    answers.clear();
                }
                let expires = Instant::now() + LIFETIME;
                answers.insert(question, Answer { id, expires });
            }
            id
        });
        job.await
    }
}

/// Asks the name services that `/etc/nsswitch.conf` configures.
fn look_up(kind: IdKind, name: &[u8]) -> Option<u32> {
    let config = std::fs::read("/etc/idmapd.conf").unwrap_or_default();
    look_up_under(&String::from_utf8_lossy(&config), kind, name)
}

/// `config` is the text of idmapd.conf(5).
fn look_up_under(config: &str, kind: IdKind, name: &[u8]) -> Option<u32> {
    let find = |name| match kind {
        IdKind::User => Some(uzers::get_user_by_name(OsStr::from_bytes(name))?.uid()),
        IdKind::Group => Some(uzers::get_group_by_name(OsStr::from_bytes(name))?.gid()),
    };
    // Where the name service knows several domains, the local names include theirs.
    let keeps_domain = general_setting(config, "No-Strip").is_some_and(|which| {
        let own = if kind == IdKind::User {
            "user"
        } else {
            "group"
        };
        which.eq_ignore_ascii_case(own) || which.eq_ignore_ascii_case("both")
    });
    if keeps_domain && let Some(id) = find(name) {
        return Some(id);
    }
    let at = name.iter().rposition(|&byte| byte == b'@')?;
    let domain = general_setting(config, "Domain").map_or_else(default_domain, str::to_owned);
    if !name[at + 1..].eq_ignore_ascii_case(domain.as_bytes()) {
        let name = name.escape_ascii();
        tracing::debug!("\"{name}\" is not in the NFSv4 domain {domain:?}");
        return None;
    }
    find(&name[..at])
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
const ANSWERS_MAX: usize = 4096;
const LIFETIME: Duration = Duration::from_secs(60);
const THREADS_MAX: usize = 4;
const WAIT_MAX: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn only_a_name_of_the_configured_domain_is_a_local_one() {
        let config = "[Mapping]\nDomain = other.org\n[general]\n# Domain = old.org\n\
                      domain = Example.org  # ours\n";
        for kind in [IdKind::User, IdKind::Group] {
            let id = |name: &str| look_up_under(config, kind, name.as_bytes());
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
        assert_eq!(look_up_under(config, IdKind::Group, b"root"), Some(0));
        assert_eq!(look_up_under(config, IdKind::User, b"root"), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_hung_name_service_costs_a_few_threads_and_its_late_answer_is_used() {
        static RECOVERED: OnceLock<()> = OnceLock::new();
        static LOOKUPS: AtomicUsize = AtomicUsize::new(0);
        let map = IdMap::new(|_, _| {
            LOOKUPS.fetch_add(1, SeqCst);
            RECOVERED.wait();
            Some(7)
        });
        for _ in 0..3 * THREADS_MAX {
            assert_eq!(map.id_of(IdKind::User, b"a@b").await, Err(MapError::Slow));
        }
        assert_eq!(map.id_of(IdKind::User, b"007").await, Ok(7));
        RECOVERED.set(()).unwrap();
        assert!(map.workers.wait_until_idle(Duration::from_secs(60)));
        assert_eq!(map.id_of(IdKind::User, b"a@b").await, Ok(7));
        assert_eq!(LOOKUPS.load(SeqCst), THREADS_MAX);
    }
}
