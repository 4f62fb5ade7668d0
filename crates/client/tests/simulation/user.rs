//! A program that uses the client library at random, and checks every result.
//!
//! Each user has a directory of its own and never uses a name twice, so it knows what every call
//! must return. Every error must be explained by a fault that could have caused it.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use flitfs_client::{Cause, Client, Error, File, Location, LockKind, Transfer, Version};
use tokio::time::sleep;

use crate::counters::count;
use crate::environment::Environment;
use crate::model::{Contents, WriteOutcome};

pub(crate) struct User {
    environment: Arc<Environment>,
    client: Client,
    rng: Rng,
    dir: String,
    files: Vec<OwnedFile>,
    names: u32,
    /// Once the faults have stopped, a timeout fails the run.
    have_faults_stopped: bool,
}

struct OwnedFile {
    path: String,
    file: File,
    contents: Contents,
    /// The disk's losses when the first write since the last sync began.
    unsynced_since: Option<u64>,
}

impl User {
    pub(crate) fn new(
        environment: Arc<Environment>,
        client: Client,
        dir: String,
        rng: Rng,
    ) -> Self {
        Self {
            environment,
            client,
            rng,
            dir,
            files: Vec::new(),
            names: 0,
            have_faults_stopped: false,
        }
    }

    pub(crate) async fn work(mut self) -> Self {
        for _ in 0..self.environment.plan.operations_per_user {
            let index = self.rng.usize(..self.files.len().max(1));
            match self.rng.u8(..20) {
                _ if self.files.is_empty() => self.create().await,
                0 => self.create().await,
                1..6 => self.write(index).await,
                6..9 => _ = self.sync(index).await,
                9..11 => self.read(index).await,
                11 => self.rename(index).await,
                12 => self.remove(index).await,
                13 => self.make_and_remove_dir().await,
                14 => self.link().await,
                15 => self.list().await,
                16 => self.copy().await,
                17 => self.idle().await,
                _ if self.environment.plan.version == Version::V3 => self.rename(index).await,
                _ => self.take_turn_at_shared_file().await,
            }
        }
        self
    }

    /// With the faults gone, every file takes a write and a sync.
    pub(crate) async fn settle(mut self) -> Self {
        self.have_faults_stopped = true;
        for index in 0..self.files.len() {
            self.sync(index).await;
            self.write(index).await;
            assert!(self.sync(index).await, "a sync failed with no fault left");
        }
        self
    }

    pub(crate) async fn read_back(self) -> Self {
        for index in 0..self.files.len() {
            let len = self.files[index].contents.len_max() + 1;
            self.read_range(index, 0, len).await;
        }
        self
    }
}

/// The contents of files.
impl User {
    async fn create(&mut self) {
        let path = self.new_path();
        if let Some(file) = self.expect(self.client.create_new(&path, 0o644)).await {
            assert_eq!(self.environment.disk.durable(&path), [], "{path} is new");
            let contents = Contents::default();
            let unsynced_since = None;
            self.files.push(OwnedFile {
                path,
                file,
                contents,
                unsynced_since,
            });
        }
    }

    /// Makes a few writes at once, and perhaps a sync among them.
    async fn write(&mut self, index: usize) {
        let (failures, losses) = self.disk_counts();
        let owned = &mut self.files[index];
        owned.unsynced_since.get_or_insert(losses);
        let file = owned.file.clone();
        let earlier = owned.contents.writes();
        let mut offset = self.rng.usize(..3) * self.rng.choice([1, 1000, 4096]).unwrap();
        let mut writes = Vec::new();
        for _ in 0..self.rng.choice([1, 1, 2, 4]).unwrap() {
            let file = file.clone();
            let data = self.data();
            let sent = data.clone();
            let next = offset + data.len();
            let write = tokio::spawn(async move { file.write_at(offset as u64, sent).await });
            self.files[index].contents.note(offset, data);
            writes.push(write);
            offset = next;
        }
        if !self.have_faults_stopped && self.rng.u8(..4) == 0 {
            self.sync_first(index, earlier).await;
        }
        for (number, write) in (earlier..).zip(writes) {
            let outcome = match write.await.unwrap() {
                Ok(()) => WriteOutcome::Unsynced { losses },
                Err(error) => self.assert_explained(&error, failures),
            };
            self.files[index].contents.answer(number, outcome);
        }
    }

    async fn sync(&mut self, index: usize) -> bool {
        let is_synced = self
            .sync_first(index, self.files[index].contents.writes())
            .await;
        if is_synced.is_some() {
            self.files[index].unsynced_since = None;
        }
        is_synced == Some(true)
    }

    /// Syncs a file whose first `writes` have finished. Returns whether those are durable, if known.
    async fn sync_first(&mut self, index: usize, writes: usize) -> Option<bool> {
        let (failures, _) = self.disk_counts();
        let synced = self.files[index].file.sync().await;
        let (_, losses) = self.disk_counts();
        let OwnedFile {
            path,
            contents,
            unsynced_since,
            ..
        } = &mut self.files[index];
        match synced {
            Ok(()) => {
                count("syncs");
                contents.settle(writes, WriteOutcome::Durable);
                let durable = self.environment.disk.durable(path);
                if let Err(fault) = contents.check(0..usize::MAX, &durable, None) {
                    panic!("synced data is not durable in {path}: {fault}");
                }
                Some(true)
            }
            Err(error) if matches!(error.cause(), Cause::WritesLost) => {
                count("writes reported lost");
                let is_explained = unsynced_since.is_some_and(|then| then != losses);
                assert!(is_explained, "nothing was lost, but: {error}");
                contents.settle(writes, WriteOutcome::Doubtful);
                Some(false)
            }
            Err(error) => {
                self.assert_explained(&error, failures);
                None
            }
        }
    }

    async fn read(&mut self, index: usize) {
        let len = self.files[index].contents.len_max();
        let offset = self.rng.usize(..=len) * self.rng.usize(..2);
        let len = self.rng.usize(1..len + 100);
        self.read_range(index, offset, len).await;
    }

    async fn read_range(&self, index: usize, offset: usize, len: usize) {
        let OwnedFile {
            path,
            file,
            contents,
            ..
        } = &self.files[index];
        if let Some(found) = self.expect(file.read_at(offset as u64, len)).await {
            let (_, losses) = self.disk_counts();
            if let Err(fault) = contents.check(offset..offset + len, &found, Some(losses)) {
                panic!("a read of {len} bytes at {offset} of {path} is wrong: {fault}");
            }
        }
    }

    /// Copies `/main/source`, or one file of it.
    async fn copy(&mut self) {
        let path = self.new_path();
        let sources = &self.environment.sources;
        let (from, copies) = match self.rng.usize(..=sources.len()) {
            n if n < sources.len() => (format!("/main/source/{n}"), vec![(path.clone(), n)]),
            all => (
                "/main/source".into(),
                (0..all).map(|n| (format!("{path}/{n}"), n)).collect(),
            ),
        };
        let [from, to] = [&from, &path].map(|path| Location::remote(&self.client, path));
        let transfer = Transfer::new(from, to).recursive(true);
        let is_done = self.expect(transfer.run()).await.is_some();
        for (path, n) in copies {
            // Even a copy that failed leaves nothing partial under its name.
            if is_done || self.environment.disk.find(&path).is_some() {
                count("copies");
                let is_whole = self.environment.disk.durable(&path) == sources[n];
                assert!(is_whole, "copied data is not durable in {path}");
            }
        }
    }

    /// Whoever holds the lock, and is not told that it was lost, finds what it wrote.
    async fn take_turn_at_shared_file(&mut self) {
        let Some(file) = self.expect(self.client.open("/main/shared")).await else {
            return;
        };
        let mark = Bytes::from(self.rng.u128(..).to_ne_bytes().to_vec());
        let pause = self.pause();
        let turn = async {
            file.lock(.., LockKind::Exclusive).await?;
            let _holding = self.environment.clone().hold_lock();
            file.write_at(0, mark.clone()).await?;
            match file.sync().await {
                Err(error) if matches!(error.cause(), Cause::WritesLost) => return Ok(()),
                synced => synced?,
            }
            sleep(pause).await;
            let found = file.read_at(0, mark.len()).await?;
            assert!(found == mark, "two users held one lock");
            count("locks");
            Ok(())
        };
        self.expect(turn).await;
        // After a failure, the lock goes with the file.
        let unlock = async {
            match file.unlock(..).await {
                Err(error) if matches!(error.cause(), Cause::WritesLost) => Ok(()),
                unlocked => unlocked,
            }
        };
        self.expect(unlock).await;
    }
}

/// Names. After a call has failed, nothing is known about the names that it used.
impl User {
    async fn rename(&mut self, index: usize) {
        let mut owned = self.files.swap_remove(index);
        let path = self.new_path();
        if self
            .expect(self.client.rename(&owned.path, &path))
            .await
            .is_some()
        {
            self.check_name(&owned.path, false);
            self.check_name(&path, true);
            owned.path = path;
            self.files.push(owned);
        }
    }

    async fn remove(&mut self, index: usize) {
        let OwnedFile { path, file, .. } = self.files.swap_remove(index);
        let _stays_open = self.rng.bool().then_some(file);
        if self.expect(self.client.remove_file(&path)).await.is_some() {
            self.check_name(&path, false);
        }
    }

    async fn make_and_remove_dir(&mut self) {
        let path = self.new_path();
        let both = async {
            self.client.create_dir(&path, 0o755).await?;
            self.check_name(&path, true);
            self.client.remove_all(&path).await?;
            self.check_name(&path, false);
            Ok(())
        };
        self.expect(both).await;
    }

    async fn link(&mut self) {
        let path = self.new_path();
        let target = "x".repeat(self.rng.usize(1..4000));
        let both = async {
            self.client.symlink(&target, &path).await?;
            assert!(self.client.read_link(&path).await?.as_os_str() == &*target);
            Ok(())
        };
        self.expect(both).await;
    }

    async fn list(&self) {
        let listing = async {
            let mut entries = self.client.read_dir(&self.dir).await?;
            let mut paths = Vec::new();
            while let Some(entry) = entries.next().await {
                paths.push(entry?.path().to_owned());
            }
            for OwnedFile { path, .. } in &self.files {
                let times = paths.iter().filter(|it| it.as_os_str() == &**path).count();
                assert_eq!(times, 1, "{path} is listed once");
            }
            Ok(())
        };
        self.expect(listing).await;
    }

    fn check_name(&self, path: &str, exists: bool) {
        let found = self.environment.disk.find(path).is_some();
        assert_eq!(
            found, exists,
            "a change to {path} succeeded and was not made"
        );
    }

    fn new_path(&mut self) -> String {
        self.names += 1;
        format!("{}/{}", self.dir, self.names)
    }
}

impl User {
    async fn idle(&mut self) {
        sleep(self.pause()).await;
    }

    fn pause(&mut self) -> Duration {
        Duration::from_millis(1 << self.rng.u32(..13))
    }

    fn data(&mut self) -> Bytes {
        let len = match self.rng.u8(..40) {
            // Long enough for TID RDMA.
            0 => 4096 * self.rng.usize(64..80),
            1..5 => self.rng.usize(16..100_000),
            5..15 => self.rng.usize(16..20_000),
            _ => self.rng.usize(16..2000),
        };
        let start = self.rng.usize(..self.environment.noise.len() - len);
        self.environment.noise.slice(start..start + len)
    }

    fn disk_counts(&self) -> (u64, u64) {
        let state = self.environment.disk.state();
        (state.failures, state.losses)
    }

    /// What `calls` return, or `None` if they fail and a fault explains that.
    async fn expect<T>(&self, calls: impl Future<Output = Result<T, Error>>) -> Option<T> {
        let (failures, _) = self.disk_counts();
        let result = calls.await;
        result
            .map_err(|error| self.assert_explained(&error, failures))
            .ok()
    }

    /// Checks that a fault explains the `error` of a call that began after the disk's `failures`.
    fn assert_explained(&self, error: &Error, failures: u64) -> WriteOutcome {
        tracing::debug!("failed: {error}");
        let plan = &self.environment.plan;
        let (what, is_explained, outcome) = match (error.cause(), error.kind()) {
            (_, ErrorKind::TimedOut) => (
                "timeouts",
                plan.may_time_out() && !self.have_faults_stopped,
                WriteOutcome::Unanswered,
            ),
            // Nothing proves that a directory or symlink was made by our first transmission.
            (_, ErrorKind::AlreadyExists) => (
                "names of doubtful origin",
                error.to_string().contains("reply was lost") && !self.have_faults_stopped,
                WriteOutcome::Doubtful,
            ),
            (Cause::LockLost, _) => ("locks lost", plan.may_lose_locks(), WriteOutcome::Doubtful),
            (Cause::Io(_), ErrorKind::StorageFull | ErrorKind::Other) => (
                "disk errors reported",
                self.disk_counts().0 != failures,
                WriteOutcome::Doubtful,
            ),
            _ => ("", false, WriteOutcome::Doubtful),
        };
        assert!(is_explained, "no fault explains this error: {error}");
        count(what);
        outcome
    }
}
