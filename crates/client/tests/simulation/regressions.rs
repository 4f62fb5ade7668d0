//! Faults that seeds have found, each as a script, since a change to the code moves every seed.

use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use flitfs_client::{Client, File, LockKind, Transport, Version};

use crate::kernel::{self, Kernel, SERVER};
use crate::plan::Plan;
use crate::world::World;

#[test]
fn a_file_that_is_dropped_in_an_outage_loses_its_lock_afterwards() {
    run(|world, [client, other]| {
        let file = open(world, 1, &client);
        assert!(try_lock(world, 1, &file).unwrap());
        cut(1, SERVER);
        world.run(1, async move { drop(file) });
        world.wait(3 * OUTAGE);
        let file = open(world, 2, &other);
        assert!(try_lock(world, 2, &file).unwrap());
    });
}

#[test]
fn unlock_releases_a_lock_whose_reply_never_came() {
    run(|world, [client, other]| {
        let (file, others) = (open(world, 1, &client), open(world, 2, &other));
        cut(SERVER, 1);
        assert_eq!(try_lock(world, 1, &file), Err(ErrorKind::TimedOut));
        world.wait(2 * OUTAGE);
        assert!(!try_lock(world, 2, &others).unwrap());
        let same = file.clone();
        world.run(1, async move { same.unlock(..).await.unwrap() });
        assert!(try_lock(world, 2, &others).unwrap());
    });
}

#[test]
fn a_call_outlasts_restarts_in_a_grace_period() {
    run(|world, [client, other]| {
        let held = open(world, 2, &other);
        assert!(try_lock(world, 2, &held).unwrap());
        world.hosts[2].frozen_until = Duration::MAX;
        let create = world.start(
            1,
            async move { client.create_new("/main/new", 0o644).await },
        );
        for _ in 0..3 {
            world.crash(true);
            world.start_server();
            world.wait(OUTAGE);
            assert!(!create.is_finished());
        }
        world.finish(create).unwrap();
    });
}

#[test]
fn a_connection_that_is_cut_off_before_its_first_long_reply_is_no_mtu_mismatch() {
    assert_first_long_read_survives(Transport::Roce, Kernel::disconnect);
}

/// iWARP counts no packets, so only a new connection tells a stuck connection from a path that
/// drops long packets.
#[test]
fn a_connection_that_is_stuck_at_its_first_long_reply_is_replaced_before_the_mtu_is_blamed() {
    assert_first_long_read_survives(Transport::Iwarp, Kernel::block);
}

#[test]
fn a_long_reply_that_a_lossy_link_never_completes_is_no_mtu_mismatch() {
    let plan = Plan {
        transport: Transport::Roce,
        timeout: Duration::from_secs(9),
        ..plan()
    };
    run_with(plan, |world, [client, _]| {
        let data = flitfs_test_support::pattern(1 << 20);
        let written = data.clone();
        let read = world.run(1, async move {
            let file = client.create_new("/main/long", 0o644).await?;
            file.write_at(0, written).await?;
            kernel::with(|kernel| kernel.network.faults.loss = 0.5);
            let lossy = file.read_at(0, 1 << 20).await.map_err(|error| error.kind());
            assert_eq!(lossy.map(drop), Err(ErrorKind::TimedOut));
            kernel::with(|kernel| kernel.network.faults.loss = 0.0);
            file.read_at(0, 1 << 20).await
        });
        assert!(read.unwrap() == data);
    });
}

/// Does `fault` to the client's host just before its first long READ.
fn assert_first_long_read_survives(transport: Transport, fault: fn(&mut Kernel, usize)) {
    let plan = Plan {
        transport,
        version: Version::V3,
        timeout: 6 * OUTAGE,
        ..plan()
    };
    run_with(plan, |world, [client, _]| {
        let read = world.run(1, async move {
            let file = client.open("/main/source/2").await?;
            kernel::with(|kernel| fault(kernel, 1));
            file.read_at(0, 20_000).await
        });
        assert!(read.unwrap() == world.environment.sources[2][..20_000]);
    });
}

/// Runs `test` with a client of NFSv4.2 on each of hosts 1 and 2, and no faults but its own.
fn run(test: impl FnOnce(&mut World, [Client; 2]) + Send) {
    run_with(plan(), test);
}

fn plan() -> Plan {
    Plan {
        transport: Transport::Tcp,
        version: Version::V4_2,
        clients: 2,
        timeout: OUTAGE / 3,
        lease: OUTAGE * 9,
        keeps_records: true,
        has_lockers: false,
        ..Plan::new(0)
    }
}

fn run_with(plan: Plan, test: impl FnOnce(&mut World, [Client; 2]) + Send) {
    let scratch = tempfile::tempdir().unwrap();
    let run_test = || {
        let world = &mut World::new(plan, scratch.path());
        let clients = [1, 2].map(|host| world.connect(host));
        test(world, clients);
    };
    thread::scope(|scope| scope.spawn(run_test).join()).unwrap();
}

/// Has the server open `/main/shared`.
fn open(world: &mut World, host: usize, client: &Client) -> File {
    let client = client.clone();
    world.run(host, async move {
        let file = client.open("/main/shared").await.unwrap();
        file.write_at(0, "open").await.unwrap();
        file.sync().await.unwrap();
        file
    })
}

fn try_lock(world: &mut World, host: usize, file: &File) -> Result<bool, ErrorKind> {
    let file = file.clone();
    let lock = async move { file.try_lock(.., LockKind::Exclusive).await };
    world.run(host, lock).map_err(|error| error.kind())
}

fn cut(from: usize, to: usize) {
    kernel::with(|kernel| kernel.network.cut(from, to, OUTAGE));
}

/// Longer than a client's timeout, and shorter than its lease.
const OUTAGE: Duration = Duration::from_secs(10);
