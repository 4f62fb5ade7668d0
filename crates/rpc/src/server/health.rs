//! The health check: whether a server's event loops still run.

use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

/// A way to check on a server's event loops from outside them.
#[derive(Debug)]
pub struct HealthCheck {
    loops: Vec<Handle>,
    /// The tasks of a check that was cancelled. The next check waits for them, so that tasks do not
    /// pile up on a loop that hangs.
    probes: Mutex<JoinSet<()>>,
}

impl HealthCheck {
    pub(super) fn new(loops: Vec<Handle>) -> Self {
        Self {
            loops,
            probes: Mutex::default(),
        }
    }

    /// Runs a task on every loop. Returns false if a loop has ended, and waits for as long as a
    /// loop hangs.
    pub async fn is_alive(&self) -> bool {
        let mut probes = self.probes.lock().await;
        while probes.join_next().await.is_some() {}
        for event_loop in &self.loops {
            probes.spawn_on(async {}, event_loop);
        }
        while let Some(probe) = probes.join_next().await {
            if probe.is_err() {
                return false;
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use flitfs_runtime::EventLoops;

    use super::*;

    #[tokio::test]
    async fn the_health_check_passes_only_while_every_loop_runs() {
        let loops = EventLoops::start(2).unwrap();
        let health = HealthCheck::new(loops.handles().to_vec());
        for event_loop in &health.loops {
            assert!(health.is_alive().await);
            let (release, released) = mpsc::channel::<()>();
            event_loop.spawn(async move { released.recv() });
            for _ in 0..3 {
                let check = tokio::time::timeout(Duration::from_millis(5), health.is_alive());
                assert!(check.await.is_err());
            }
            assert!(health.probes.lock().await.len() <= health.loops.len());
            drop(release);
        }
        drop(loops);
        assert!(!health.is_alive().await);
    }
}
