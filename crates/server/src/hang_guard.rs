//! Bounded waits for file systems that may never answer.
//!
//! A system call on a hung file system cannot be cancelled, so it is made on a thread that can be
//! abandoned. One thread runs a batch of tasks in turn. Whenever a task is slow, a new thread takes
//! over the rest of the batch. Each task has a key, such as its path. After a task has timed out,
//! no other task with that key is started until it returns, so a key costs at most one stuck
//! thread. The late answer is then given to the next task with that key.
//!
//! A start or a reload runs several batches, and a file system that hangs in one tends to hang in
//! the next. So a caller that has just had a timeout uses a shorter one for further quick tasks.

use std::cell::Cell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;

/// Runs tasks that may hang. Each task computes a `T` for a key `K`.
pub(crate) struct HangGuard<K, T> {
    /// How long a task may run before a new thread takes over the rest. This halves with each slow
    /// task in a row, so that many hung tasks cost little more time than one.
    handover_after: Duration,
    /// How long to wait for the next answer once every task has started.
    timeout: Duration,
    /// Replaces `timeout` if the calling thread has just had a timeout in any guard.
    timeout_after_hang: Duration,
    stuck: Mutex<Vec<StuckBatch<K, T>>>,
}

/// The tasks of one batch that timed out and have not returned yet.
struct StuckBatch<K, T> {
    keys: HashSet<K>,
    answers: Receiver<Answer<K, T>>,
    /// Whether the answers are dropped when they come.
    is_outdated: bool,
}

/// A task's key, its result, and when it finished.
type Answer<K, T> = (K, T, Instant);

impl<K: Clone + Eq + Hash + Send + 'static, T: Send + 'static> HangGuard<K, T> {
    /// A guard for tasks that make only a few system calls.
    pub(crate) const fn for_quick_tasks() -> Self {
        let mut guard = Self::new(Duration::from_millis(10), Duration::from_secs(3));
        guard.timeout_after_hang = Duration::from_millis(300);
        guard
    }

    pub(crate) const fn new(handover_after: Duration, timeout: Duration) -> Self {
        Self {
            handover_after,
            timeout,
            timeout_after_hang: timeout,
            stuck: Mutex::new(Vec::new()),
        }
    }

    /// Runs one task. Returns `None` if it does not answer in time.
    pub(crate) fn run(&self, key: K, task: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        self.run_all([(key.clone(), task)]).remove(&key)
    }

    /// Runs the tasks in order, but only the first for each key. Those that do not answer in time
    /// are missing from the result.
    pub(crate) fn run_all<P: FnOnce() -> T + Send + 'static>(
        &self,
        tasks: impl IntoIterator<Item = (K, P)>,
    ) -> HashMap<K, T> {
        let (mut late, stuck) = self.late_answers();
        let mut found = HashMap::new();
        let mut keys = HashSet::new();
        let mut queue = VecDeque::new();
        for (key, task) in tasks {
            if let Some(answer) = late.remove(&key) {
                found.insert(key, answer);
            } else if !found.contains_key(&key) && !stuck.contains(&key) && keys.insert(key.clone())
            {
                queue.push_back((key, task));
            }
        }
        let queue = Arc::new(Mutex::new(queue));
        let (sender, answers) = mpsc::channel();
        let mut needs_thread = true;
        let mut handover_after = self.handover_after;
        while !keys.is_empty() {
            if needs_thread && let Err(error) = spawn_worker(queue.clone(), sender.clone()) {
                tracing::warn!("cannot start a thread to look at the exports: {error}");
                for (key, _) in queue.lock().drain(..) {
                    keys.remove(&key);
                }
            }
            let have_all_begun = queue.lock().is_empty();
            let wait = if have_all_begun {
                self.timeout()
            } else {
                handover_after
            };
            needs_thread = match answers.recv_timeout(wait) {
                Ok((key, answer, _)) => {
                    keys.remove(&key);
                    found.insert(key, answer);
                    handover_after = self.handover_after;
                    false
                }
                Err(_) if have_all_begun => {
                    self.stuck.lock().push(StuckBatch {
                        keys,
                        answers,
                        is_outdated: false,
                    });
                    LAST_TIMEOUT.set(Some(Instant::now()));
                    break;
                }
                Err(_) => {
                    handover_after = (handover_after / 2).max(HANDOVER_AFTER_MIN);
                    !queue.lock().is_empty()
                }
            };
        }
        found
    }

    /// Drops the answers of all tasks that have timed out so far, including those yet to come.
    pub(crate) fn discard_late_answers(&self) {
        for batch in self.stuck.lock().iter_mut() {
            batch.is_outdated = true;
        }
        self.late_answers();
    }

    fn timeout(&self) -> Duration {
        match LAST_TIMEOUT.get() {
            Some(at) if at.elapsed() < self.timeout => self.timeout_after_hang,
            _ => self.timeout,
        }
    }

    /// Takes the answers that have come late, and says which keys are still stuck.
    fn late_answers(&self) -> (HashMap<K, T>, HashSet<K>) {
        let mut late = HashMap::new();
        let mut stuck = self.stuck.lock();
        stuck.retain_mut(|batch| {
            loop {
                let (key, answer, made) = match batch.answers.try_recv() {
                    Ok(answer) => answer,
                    Err(error) => return error == TryRecvError::Empty,
                };
                batch.keys.remove(&key);
                if !batch.is_outdated && made.elapsed() < ANSWER_LIFETIME {
                    late.insert(key, answer);
                }
            }
        });
        let keys = stuck.iter().flat_map(|batch| &batch.keys);
        (late, keys.cloned().collect())
    }
}

/// Starts a thread that runs the tasks in `queue`. Each batch starts its own threads, so that they
/// inherit the caller's mount namespace and working directory.
fn spawn_worker<K: Send + 'static, T: Send + 'static, P: FnOnce() -> T + Send + 'static>(
    queue: Arc<Mutex<VecDeque<(K, P)>>>,
    answers: Sender<Answer<K, T>>,
) -> io::Result<()> {
    let next = move || queue.lock().pop_front();
    let work = move || {
        while let Some((key, task)) = next() {
            _ = answers.send((key, task(), Instant::now()));
        }
    };
    let thread = thread::Builder::new().name("flitfs-probe".to_owned());
    thread.spawn(work).map(drop)
}

thread_local! {
    /// When this thread last stopped waiting for a task.
    static LAST_TIMEOUT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The error message for a path whose task timed out.
pub(crate) const NO_ANSWER: &str = "its file system does not answer";
const HANDOVER_AFTER_MIN: Duration = Duration::from_millis(1);
/// How long a late answer stays usable. A running server asks again each second.
const ANSWER_LIFETIME: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use super::*;

    type Task = Box<dyn FnOnce() -> u32 + Send>;

    #[test]
    fn a_stuck_task_holds_up_no_other_and_is_not_repeated_until_it_returns() {
        let guard = HangGuard::new(Duration::from_millis(1), Duration::from_millis(20));
        let (release, released) = mpsc::channel();
        let mut batch: Vec<(&str, Task)> = vec![
            ("hung", Box::new(move || released.recv().unwrap())),
            ("healthy", Box::new(|| 1)),
        ];
        let mut found = HashMap::new();
        // On a busy machine the healthy one may be late too.
        while found.is_empty() {
            found = guard.run_all(batch);
            batch = vec![("hung", Box::new(|| 0)), ("healthy", Box::new(|| 1))];
        }
        assert_eq!(found, HashMap::from([("healthy", 1)]));
        assert_eq!(guard.run("hung", || 0), None);

        release.send(7).unwrap();
        let mut answers = std::iter::repeat_with(|| guard.run("hung", || 8)).flatten();
        assert_eq!([answers.next(), answers.next()], [Some(7), Some(8)]);
    }

    #[test]
    fn an_answer_that_is_discarded_before_it_comes_is_never_used() {
        let guard = HangGuard::new(Duration::from_millis(1), Duration::from_millis(20));
        let (release, released) = mpsc::channel();
        assert_eq!(guard.run((), move || released.recv().unwrap()), None);
        guard.discard_late_answers();
        release.send(7).unwrap();
        let mut answers = std::iter::repeat_with(|| guard.run((), || 8)).flatten();
        assert_eq!(answers.next(), Some(8));
    }

    #[test]
    fn after_one_hang_another_guard_uses_its_short_timeout() {
        let moment = Duration::from_millis(1);
        let first = HangGuard::new(moment, moment);
        let mut second = HangGuard::new(moment, Duration::from_secs(3600));
        second.timeout_after_hang = moment;
        for guard in [first, second] {
            let (_release, released) = mpsc::channel::<()>();
            let hang = move || released.recv_timeout(Duration::from_secs(60));
            assert_eq!(guard.run((), hang), None);
        }
    }
}
