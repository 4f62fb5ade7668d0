//! The export `/other` stands still for three leases, with calls on it from every connection.
//!
//! No other fault is left, so every call on `/main` must succeed meanwhile.

use std::time::Duration;

use flitfs_client::{Client, File, LockKind, Version};
use tokio::task::JoinHandle;

use crate::counters::count;
use crate::disk::Stall;
use crate::kernel;
use crate::world::World;

pub(crate) struct Stalled {
    /// The calls that wait, each with the path of the file or directory that it makes.
    calls: Vec<(String, JoinHandle<flitfs_client::Result<()>>)>,
    /// A file of `/main` that the first client has locked and the last wants, and their hosts.
    lock: Option<[(usize, File); 2]>,
}

impl Stalled {
    pub(crate) fn begin(world: &mut World, clients: &[(usize, Client)], stall: Stall) -> Self {
        let attach = |(host, client): (usize, Client)| {
            let url = "nfs://127.0.0.1/other".parse().unwrap();
            let other = world.run(host, async move { client.connect_also(&url).await });
            (host, other.unwrap())
        };
        let others = Vec::from_iter(clients.iter().cloned().map(attach));
        world.environment.other_disk.state().stall = Some((stall, Duration::MAX));
        let mut calls = Vec::new();
        for (host, client) in others {
            for number in 0..world.rng.usize(1..5) {
                let path = format!("/other/{host}-{number}");
                let call = make(client.clone(), path.clone(), world.rng.bool());
                calls.push((path, world.start(host, call)));
            }
            world.wait(Duration::from_millis(100));
            if world.rng.bool() {
                // The calls that wait are sent again.
                kernel::with(|kernel| kernel.disconnect(host));
                world.wait(RECONNECTION_MAX);
            }
        }

        let has_locks = world.environment.plan.version != Version::V3;
        let lock = has_locks.then(|| {
            world.environment.disk.put(LOCKED, Some(b""));
            let files = [0, clients.len() - 1].map(|index| {
                let (host, client) = clients[index].clone();
                let file = world.run(host, async move { client.open(LOCKED).await });
                (host, file.unwrap())
            });
            assert!(try_lock(world, &files[0]));
            files
        });
        Self { calls, lock }
    }

    pub(crate) fn end(self, world: &mut World) {
        let plan = world.environment.plan.clone();
        for _ in 0..3 {
            world.wait(plan.lease);
            if let Some([_, rival]) = &self.lock {
                assert!(!try_lock(world, rival), "a stall cost a lock");
            }
        }
        assert_eq!(world.environment.other_disk.state().changes, 0);
        world.environment.other_disk.state().stall = None;

        for (path, call) in self.calls {
            match world.finish(call) {
                Ok(()) => {
                    assert!(world.environment.other_disk.find(&path).is_some());
                    count("calls that outlasted a stall");
                }
                Err(error) => panic!("no fault explains this error: {error}"),
            }
        }
        for (host, file) in self.lock.into_iter().flatten() {
            // This fails for a client that has lost its lock.
            world.run(host, async move { file.read_at(0, 1).await.unwrap() });
            count("locks that outlasted a stall");
        }
    }
}

async fn make(client: Client, path: String, is_dir: bool) -> flitfs_client::Result<()> {
    if is_dir {
        return client.create_dir(path, 0o755).await;
    }
    let file = client.create_new(path, 0o644).await?;
    file.write_at(0, "data").await?;
    file.sync().await
}

fn try_lock(world: &mut World, (host, file): &(usize, File)) -> bool {
    let file = file.clone();
    let lock = async move { file.try_lock(.., LockKind::Exclusive).await };
    world.run(*host, lock).unwrap()
}

const LOCKED: &str = "/main/locked";
/// In this time every transport notices a lost connection.
const RECONNECTION_MAX: Duration = Duration::from_secs(45);
