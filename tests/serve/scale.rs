//! A large export under small limits.
//!
//! The tests assert how many searches of the export are needed. They also print the time of each
//! step, but assert nothing about it.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_nfs::v3::{Handle, Status};
use flitfs_rpc::Transport;
use tokio::task::JoinSet;

use crate::home::{EXPORT, Home, Server};
use crate::nfs3_client::Nfs3Client;

#[tokio::test]
async fn more_files_than_descriptors_need_no_search_and_deleted_files_share_one() {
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
    let export = home.path(EXPORT);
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
    let mut dirs = run.client.list(run.client.mount("/").await.unwrap()).await;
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
    // A search's result is reused for at least a second, so a slow machine may need one a second.
    let searches_max = 1 + run.since.elapsed().as_secs() as usize;
    run.report("deleted files", deleted.len());
    assert!((1..=searches_max).contains(&home.searches()));
    run.server.stop();

    fs::remove_file(home.path("state/index")).unwrap();
    let mut run = Run::start(&home).await;
    run.read(kept, |path| Ok(path.to_owned())).await;
    run.report("old handles, no index", kept.len());
    assert!(home.searches() <= 2);
}

/// One run of the server, and the time and CPU time at its last report.
struct Run<'a> {
    home: &'a Home,
    server: Server,
    client: Nfs3Client,
    since: Instant,
    cpu: Duration,
}

impl<'a> Run<'a> {
    async fn start(home: &'a Home) -> Self {
        Self {
            home,
            since: Instant::now(),
            server: home.serve_confined(),
            client: Nfs3Client::connect(home, Transport::Tcp).await,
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
                    assert_eq!(client.read_text(*handle).await, expected(path));
                }
            });
        }
        readers.join_all().await;
    }

    /// Prints what the step since the last report has cost.
    fn report(&mut self, what: &str, count: usize) {
        let stat = fs::read_to_string(self.server.proc_path("stat")).unwrap();
        // utime and stime, in hundredths of a second.
        let ticks = stat.split(' ').skip(13).take(2);
        let cpu =
            Duration::from_millis(ticks.map(|ticks| 10 * ticks.parse::<u64>().unwrap()).sum());

        println!(
            "  {what:<22} {count:>8} files {:>7.2} s {:>7.2} s of CPU, peak RSS {} kB, {} searches",
            self.since.elapsed().as_secs_f64(),
            (cpu - self.cpu).as_secs_f64(),
            self.server.proc_number("status", "VmHWM:"),
            self.home.searches(),
        );
        self.since = Instant::now();
        self.cpu = cpu;
    }
}

/// How many reads are in flight.
const DEPTH: usize = 32;
