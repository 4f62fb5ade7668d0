//! A large export under small limits. The tests count; the times that they print are for people.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_nfs::v3::{Handle, Status};
use tokio::task::JoinSet;

use crate::handles::Client;
use crate::{EXPORT, Home, Server};

#[tokio::test]
async fn more_files_than_descriptors_cost_no_search_and_deleted_ones_share_one() {
    exercise(2500).await;
}

#[tokio::test]
#[ignore = "makes 1,320,000 files under TMPDIR; docs/internals/testing.md has the command"]
async fn a_million_files_cost_no_more_searches_than_a_hundred_thousand() {
    exercise(100_000).await;
    exercise(1_000_000).await;
}

/// Serves `count` files in directories of 500, and a fifth as many in one more.
async fn exercise(count: usize) {
    let home = Home::new();
    let export = home.0.path().join(EXPORT);
    let narrow = (0..count / 500).map(|number| (format!("dir-{number}"), 500));
    for (dir, len) in narrow.chain([("wide".to_owned(), count / 5)]) {
        fs::create_dir(export.join(&dir)).unwrap();
        for path in (0..len).map(|number| format!("{dir}/file-{number}")) {
            fs::write(export.join(&path), &path).unwrap();
        }
    }
    println!("{count} files, and {} in one directory", count / 5);

    let mut run = Run::start(&home).await;
    let mut files = Vec::new();
    let mut dirs = run.client.list(run.client.mount("/").await).await;
    dirs.sort_by_key(|(name, _)| name == "wide");
    for (dir, handle) in dirs {
        if dir == "wide" {
            run.report("list the tree", files.len());
        }
        let entries = run.client.list(handle).await.into_iter();
        files.extend(entries.map(|(name, handle)| (format!("{dir}/{name}"), handle)));
    }
    run.report("list the directory", count / 5);
    assert_eq!(files.len(), count + count / 5);
    run.read(&files, |path| Ok(path.to_owned())).await;
    run.report("read every file", files.len());
    assert_eq!(home.searches(), 0);
    run.server.stop();

    fastrand::Rng::with_seed(7).shuffle(&mut files);
    let (kept, deleted) = files[..count / 5].split_at(count / 10);
    let mut run = Run::start(&home).await;
    run.read(&kept[..1], |path| Ok(path.to_owned())).await;
    run.report("restart, first handle", 1);
    run.read(kept, |path| Ok(path.to_owned())).await;
    run.report("old handles", kept.len());
    assert_eq!(home.searches(), 0);

    for (path, _) in deleted {
        fs::remove_file(export.join(path)).unwrap();
    }
    run.since = Instant::now();
    run.read(deleted, |_| Err(Status::STALE)).await;
    // A search is trusted for a second at least, which a slow machine may outlast.
    let searches_max = 1 + run.since.elapsed().as_secs() as usize;
    run.report("deleted files", deleted.len());
    assert!((1..=searches_max).contains(&home.searches()));
    run.server.stop();

    fs::remove_file(home.0.path().join("state/index")).unwrap();
    let mut run = Run::start(&home).await;
    run.read(kept, |path| Ok(path.to_owned())).await;
    run.report("old handles, no index", kept.len());
    assert!(home.searches() <= 2);
}

/// One run of the server, and the time and CPU time at its last report.
struct Run<'a> {
    home: &'a Home,
    server: Server,
    client: Client,
    since: Instant,
    cpu: Duration,
}

impl<'a> Run<'a> {
    async fn start(home: &'a Home) -> Self {
        Self {
            home,
            since: Instant::now(),
            server: home.serve_confined(),
            client: Client::connect(home).await,
            cpu: Duration::ZERO,
        }
    }

    /// Reads `files` in their order, several at a time.
    async fn read(&self, files: &[(String, Handle)], expected: fn(&str) -> Result<String, Status>) {
        let files = Arc::<[_]>::from(files);
        let mut readers = JoinSet::new();
        for first in 0..DEPTH {
            let files = files.clone();
            let client = self.client.clone();
            readers.spawn(async move {
                for (path, handle) in files.iter().skip(first).step_by(DEPTH) {
                    assert_eq!(client.read(*handle).await, expected(path));
                }
            });
        }
        readers.join_all().await;
    }

    fn report(&mut self, what: &str, count: usize) {
        let read = |file| fs::read_to_string(format!("/proc/{}/{file}", self.server.0.id()));
        let (stat, status) = (read("stat").unwrap(), read("status").unwrap());
        // utime and stime, in hundredths of a second.
        let ticks = stat.split(' ').skip(13).take(2);
        let cpu = Duration::from_millis(ticks.map(|it| 10 * it.parse::<u64>().unwrap()).sum());
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        println!(
            "  {what:<22} {count:>8} files {:>7.2} s {:>7.2} s of CPU, peak RSS {}, {} searches",
            self.since.elapsed().as_secs_f64(),
            (cpu - self.cpu).as_secs_f64(),
            peak.unwrap().trim(),
            self.home.searches(),
        );
        self.since = Instant::now();
        self.cpu = cpu;
    }
}

const DEPTH: usize = 32;
