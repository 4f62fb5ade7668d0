//! The client and the server, unchanged, under faults of the network, the disk and the machines.
//!
//! All hosts share one thread and a simulated [kernel], so a seed decides everything. Each seed
//! runs in a process of its own, since tokio keeps some state for the life of a process.
//! `docs/internals/testing.md` says how to run more seeds and how to replay one.

mod counters;
mod disk;
mod environment;
mod host;
mod kernel;
mod lockers;
mod model;
mod plan;
mod regressions;
mod scenario;
mod stall;
mod user;
mod world;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::{env, fmt, panic, thread};

use rustix::process::{Resource, Rlimit, setrlimit};
use tracing_subscriber::fmt::format::Writer;

use crate::plan::{Plan, Sabotage};

#[test]
fn every_seed_passes() {
    let seeds = env::var("SIM_SEEDS").unwrap_or(QUICK_SEEDS.into());
    let (first, end) = seeds.split_once("..").expect("SIM_SEEDS is like 0..100");
    let (mut totals, mut failed) = (BTreeMap::<String, u64>::new(), Vec::new());
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        match run(seed, &[]) {
            Ok(report) => {
                for (count, what) in report.lines().filter_map(|line| line.split_once(" × ")) {
                    *totals.entry(what.into()).or_default() += count.parse::<u64>().unwrap();
                }
            }
            Err(why) => {
                println!("seed {seed}: {why}");
                failed.push(seed);
            }
        }
    }
    println!("{totals:#?}");
    assert!(
        failed.is_empty(),
        "seeds {failed:?} fail; for one's log, run\n{REPLAY}"
    );
    for what in MUST_HAPPEN {
        assert!(totals.contains_key(what), "there were no {what}");
    }
}

#[test]
fn a_seed_repeats_its_run_exactly_even_with_a_log() {
    for seed in 0..8 {
        let [quiet, logged] = [&[][..], &[("SIM_LOG", "debug")]].map(|env| run(seed, env).unwrap());
        assert_eq!(quiet, logged, "seed {seed}");
    }
}

#[test]
fn a_commit_that_flushes_nothing_is_caught() {
    assert_caught("fsync", "is not durable");
}

#[test]
fn a_reply_cache_that_never_hits_is_caught() {
    assert_caught("reply-cache", "a call ran twice");
}

fn assert_caught(sabotage: &str, verdict: &str) {
    let version_3 = (0..1000).filter(|seed| seed / 4 % 2 == 0);
    let mut runs = version_3.map(|seed| (seed, run(seed, &[("SIM_SABOTAGE", sabotage)])));
    let caught = runs.find_map(|(seed, run)| Some((seed, run.err()?)));
    let (seed, why) = caught.expect("some seed fails");
    println!("seed {seed}: {why}");
    assert!(why.contains(verdict));
}

/// Runs a seed in a new process. Returns its report, or why it failed.
fn run(seed: u64, settings: &[(&str, &str)]) -> Result<String, String> {
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "replay", "--ignored", "--nocapture", "--quiet"])
        .env("SIM_SEED", seed.to_string())
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let [report, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    match report.rsplit_once("\nend of run") {
        Some((report, _)) if output.status.success() => Ok(report.into()),
        _ => {
            let panic = log.lines().skip_while(|line| !line.contains("panicked"));
            Err(format!(
                "{}: {:?}",
                output.status,
                panic.take(2).collect::<Vec<_>>()
            ))
        }
    }
}

#[test]
#[ignore = "runs the one seed in SIM_SEED, and must be alone in its process"]
fn replay() {
    let seed = env::var("SIM_SEED")
        .expect("SIM_SEED is set")
        .parse()
        .unwrap();
    let sabotage = env::var("SIM_SABOTAGE").ok().map(|name| match &*name {
        "fsync" => Sabotage::Fsync,
        "reply-cache" => Sabotage::ReplyCache,
        _ => panic!("SIM_SABOTAGE is fsync or reply-cache"),
    });
    if let Ok(level) = env::var("SIM_LOG") {
        tracing_subscriber::fmt()
            .with_max_level(level.parse::<tracing::Level>().unwrap())
            .with_timer(time_and_host as fn(&mut Writer) -> fmt::Result)
            .with_writer(std::io::stderr)
            .init();
    }
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        world::HAS_PANICKED.store(true, Ordering::Relaxed);
        print(info);
    }));
    // No virtual deadline ends a task that never yields.
    let limit = Rlimit {
        current: Some(CPU_SECONDS_MAX),
        maximum: Some(CPU_SECONDS_MAX),
    };
    setrlimit(Resource::Cpu, limit).unwrap();

    let mut plan = Plan::new(seed);
    plan.sabotage = sabotage;
    // The server cannot call back a host whose address keeps changing.
    plan.has_lockers &= sabotage != Some(Sabotage::ReplyCache);
    let scratch = tempfile::tempdir().unwrap();
    let run = || (scenario::run(plan, scratch.path()), counters::take());
    let (digest, counts) = thread::scope(|scope| scope.spawn(run).join()).expect("the run passes");
    for (what, count) in counts {
        println!("{count} × {what}");
    }
    println!("traffic {digest:016x}\nend of run");
}

fn time_and_host(out: &mut Writer) -> fmt::Result {
    let seconds = kernel::clock::now().as_secs_f64();
    let host = kernel::HOST.get();
    write!(out, "{seconds:10.6} host {host}")
}

const QUICK_SEEDS: &str = "0..64";
const CPU_SECONDS_MAX: u64 = 60;
const REPLAY: &str = "SIM_SEED=N SIM_LOG=debug \
    cargo test -p flitfs-client --test simulation -- --ignored --nocapture";
const MUST_HAPPEN: [&str; 25] = [
    "losses",
    "duplicates",
    "reorderings",
    "corruptions",
    "partitions",
    "disconnects",
    "kills",
    "power cuts",
    "power cuts in a call",
    "full disks",
    "I/O errors",
    "failed flushes",
    "writes reported lost",
    "timeouts",
    "syncs",
    "copies",
    "locks",
    "NLM grants",
    "NLM reclaims",
    "NFSv4.0 locks",
    "NFSv4.0 reclaims",
    "stalls among other faults",
    "stalled calls",
    "calls that outlasted a stall",
    "locks that outlasted a stall",
];
