//! What every seed goes through: work under faults, work after they have stopped, perhaps more work
//! beside a stalled export, and a last power cut.

use std::path::Path;

use crate::kernel;
use crate::lockers::Lockers;
use crate::plan::Plan;
use crate::stall::Stalled;
use crate::user::User;
use crate::world::World;

/// Runs `plan` on this thread, which must be new, and returns the digest of its traffic.
pub(crate) fn run(plan: Plan, scratch: &Path) -> u64 {
    let world = &mut World::new(plan.clone(), scratch);
    let lockers = plan.has_lockers.then(|| Lockers::start(world));
    if plan.connects_during_faults {
        world.begin_faults();
    }
    let clients: Vec<_> = (1..=plan.clients)
        .map(|host| (host, world.connect(host)))
        .collect();
    if !plan.connects_during_faults {
        world.begin_faults();
    }
    let clients_by_user = clients
        .iter()
        .cycle()
        .take(plan.clients * plan.users_per_client);
    let users = clients_by_user.enumerate().map(|(n, (host, client))| {
        let environment = world.environment.clone();
        let dir = format!("/main/home{n}");
        (
            *host,
            User::new(environment, client.clone(), dir, world.rng.fork()),
        )
    });
    let users = users.collect();
    let users = all(world, users, User::work);

    world.end_faults();
    if plan.may_time_out() {
        // A call that joins others whose time is nearly up fails with them.
        world.wait(plan.timeout);
    }
    let mut users = all(world, users, User::settle);
    if let Some(lockers) = lockers {
        lockers.stop(world);
    }
    if let Some(stall) = plan.other_stall {
        let stalled = Stalled::begin(world, &clients, stall);
        users = all(world, users, User::work);
        users = all(world, users, User::settle);
        stalled.end(world);
    }
    world.crash(false);
    world.start_server();
    let users = all(world, users, User::read_back);
    all(world, users, async |user| drop(user));
    all(world, clients, async |client| client.close().await);
    kernel::with(|kernel| kernel.network.digest())
}

/// Runs `act` on all `subjects` concurrently, each on its host.
fn all<A, F: Future<Output: Send> + Send + 'static>(
    world: &mut World,
    subjects: Vec<(usize, A)>,
    act: impl Fn(A) -> F,
) -> Vec<(usize, F::Output)> {
    let start = |(host, subject)| (host, world.start(host, act(subject)));
    let jobs: Vec<_> = subjects.into_iter().map(start).collect();
    let finish = |(host, job)| (host, world.finish(job));
    jobs.into_iter().map(finish).collect()
}
