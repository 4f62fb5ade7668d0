//! Event loops and workers, with jobs that really block.

use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use flitfs_runtime::{EventLoops, Workers, is_event_loop, is_in_brief_job, run_between_turns};
use flitfs_test_support::{TIMEOUT, until};

fn run<T: Send + 'static>(loops: &EventLoops, task: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, result) = mpsc::channel();
    loops.handles()[0].spawn(async move { sender.send(task.await) });
    result.recv_timeout(TIMEOUT).unwrap()
}

#[test]
fn a_brief_job_borrows_the_thread_of_its_loop_and_any_other_does_not() {
    let loops = EventLoops::start(1).unwrap();
    let workers = Workers::new("test", 4);
    let context = || (is_event_loop(), is_in_brief_job());
    let contexts = run(&loops, async move {
        [
            context(),
            workers.run_brief(context).await,
            workers.run(context).await,
        ]
    });
    assert_eq!(contexts, [(true, false), (false, true), (false, false)]);
}

#[test]
fn the_task_of_a_stuck_job_goes_on_and_later_gets_its_result() {
    let loops = EventLoops::start(1).unwrap();
    let workers = Workers::new("test", 4);
    let result = run(&loops, async move {
        let (release, released) = mpsc::channel();
        let stuck = workers.run_brief(move || released.recv().unwrap());
        // The pool's next job must not get a second thread of the loop stuck.
        assert!(!workers.run_brief(is_in_brief_job).await);
        assert!(Workers::new("healthy", 1).run_brief(is_in_brief_job).await);
        // The loop's timers work on its new thread too.
        tokio::time::sleep(Duration::from_millis(1)).await;
        release.send(7).unwrap();
        stuck.await
    });
    assert_eq!(result, 7);
}

#[test]
fn a_pool_whose_job_slept_stays_off_the_loop_only_for_a_while() {
    let loops = EventLoops::start(1).unwrap();
    let workers = Workers::new("test", 4);
    run(&loops, async move {
        let nap = workers.run_brief(|| thread::sleep(Duration::from_millis(1)));
        let next = workers.run_brief(is_in_brief_job);
        nap.await;
        assert!(!next.await);
        until(async move || workers.run_brief(is_in_brief_job).await).await;
    });
}

#[test]
fn stopping_waits_for_no_job_and_drops_the_tasks() {
    let loops = EventLoops::start(2).unwrap();
    let (release, released) = mpsc::channel::<()>();
    let (began, has_begun) = mpsc::channel();
    let (held, is_dropped) = mpsc::channel::<()>();
    loops.handles()[1].spawn(async move {
        let _held = held;
        run_between_turns(move || (began.send(()), released.recv())).await
    });
    has_begun.recv_timeout(TIMEOUT).unwrap();
    drop(loops);
    assert_eq!(is_dropped.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    drop(release);
}

#[test]
fn a_pool_runs_as_many_jobs_at_once_as_it_has_threads_and_no_more() {
    let workers = Workers::new("test", 3);
    let meeting = Arc::new(Barrier::new(3));
    let (sender, threads) = mpsc::channel();
    for _ in 0..30 {
        let meeting = meeting.clone();
        let sender = sender.clone();
        workers.defer(move || {
            meeting.wait();
            sender.send(thread::current().id()).unwrap();
        });
    }
    assert!(workers.wait_until_idle(TIMEOUT));
    let threads: std::collections::HashSet<_> = threads.try_iter().collect();
    assert_eq!(threads.len(), 3);
}

#[test]
fn a_panic_in_a_job_reaches_its_task_and_spares_the_loop() {
    let loops = EventLoops::start(1).unwrap();
    let workers = Workers::new("test", 1);
    run(&loops, async move {
        for job in [workers.run_brief(|| panic!()), workers.run(|| panic!())] {
            let outcome: Result<(), _> = tokio::spawn(job).await;
            assert!(outcome.unwrap_err().is_panic());
        }
        assert_eq!(workers.run(|| 7).await, 7);
    });
}
