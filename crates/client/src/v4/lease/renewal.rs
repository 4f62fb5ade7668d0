//! The task that renews a lease while no call does. It also binds the backchannel to each new
//! connection, returns delegations, and in the end closes every file and destroys the
//! client ID.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use flitfs_nfs::v4::{self, SequenceOk, Status};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

use super::Lease;
use crate::connection::Connection;
use crate::task::{Tasks, within};
use crate::v4::backchannel::{Backchannel, PATH_FLAGS, REVOCATION_FLAGS};
use crate::v4::compound::Compound;
use crate::{Cause, Version};

/// A lease that has its renewal task. It is ended when the last clone is dropped, if not before.
#[derive(Clone)]
pub(crate) struct RenewedLease {
    lease: Arc<Lease>,
    /// The task ends the lease on a message, or when the last sender is dropped.
    stop: mpsc::Sender<()>,
}

impl RenewedLease {
    /// Gets a lease in the `named` minor version, or else in the highest that the server has.
    pub(crate) async fn establish(
        connection: Connection,
        named: Option<Version>,
    ) -> Result<Self, Cause> {
        let backchannel = Arc::new(Backchannel::default());
        connection.callbacks.set_handler(backchannel.clone());
        let versions = [Version::V4_2, Version::V4_1].into_iter();
        let versions = versions.filter(move |&version| named.is_none_or(|named| named == version));
        connection
            .clone()
            .run_to_completion(async move {
                for version in versions {
                    let lease =
                        Arc::new(Lease::new(connection.clone(), version, backchannel.clone()));
                    match lease.session().await {
                        Ok(_) => return Ok(Self::start(lease)),
                        Err(Cause::NoVersion) => {}
                        // A server that ignores the version of a call answers as version 3 would.
                        Err(Cause::Rpc(flitfs_rpc::Error::Malformed(_))) => end(&lease).await,
                        Err(cause) => {
                            end(&lease).await;
                            return Err(cause);
                        }
                    }
                }
                Err(Cause::NoVersion)
            })
            .await
    }

    /// Closes every file and has the server forget us, for all clones.
    pub(crate) async fn end(&self) {
        // If the channel is full or closed, the task is ending the lease already.
        let _ = self.stop.try_send(());
        self.stop.closed().await;
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.lease, &other.lease)
    }

    fn start(lease: Arc<Lease>) -> Self {
        let (stop, mut stopped) = mpsc::channel(1);
        let maintained = lease.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = stopped.recv() => {}
                () = maintain(&maintained) => {}
                never = maintained.return_queued_delegations() => match never {},
            }
            end(&maintained).await;
        });
        Self { lease, stop }
    }
}

impl Deref for RenewedLease {
    type Target = Arc<Lease>;

    fn deref(&self) -> &Arc<Lease> {
        &self.lease
    }
}

/// The task's loop, which returns when the connection is closed for good.
async fn maintain(lease: &Arc<Lease>) {
    let mut connections = lease.connection.first().connections();
    let mut last_check = Instant::now();
    let mut next_flags = Instant::now();
    loop {
        // A call may have come just after the last check, so the server can go for two intervals
        // without hearing from us.
        let next_check = last_check + CHECK_INTERVAL_MAX.min(lease.period() / 4);
        let done = tokio::select! {
            () = sleep_until(next_check) => {
                last_check = Instant::now();
                renew(lease).await
            }
            changed = connections.changed() => match changed {
                Ok(()) => bind(lease, false).await,
                Err(_) => return,
            },
            mut flags = lease.backchannel.next_pending_flags() => {
                // A status flag stays set until its cause is gone, which the client may be unable
                // to bring about. So flags are acted on only once in each interval.
                if Instant::now() < next_flags {
                    flags = 0;
                } else if flags != 0 {
                    next_flags = Instant::now() + FLAGS_INTERVAL;
                }
                act_on_flags(lease, flags).await
            }
        };
        if let Err(cause) = done {
            debug!("while looking after the lease: {cause}");
        }
    }
}

async fn renew(lease: &Arc<Lease>) -> Result<(), Cause> {
    if !lease.was_renewed.swap(false, Ordering::Relaxed) {
        lease.call(Compound::new()).await?.check()?;
        lease.was_renewed.store(false, Ordering::Relaxed);
    }
    Ok(())
}

/// Binds the backchannel to the connection, if the connection is new or the server demands it.
async fn bind(lease: &Arc<Lease>, is_demanded: bool) -> Result<(), Cause> {
    let session = lease.session().await?;
    let connection_number = *lease.connection.first().connections().borrow();
    let is_new = session.bound_to.swap(connection_number, Ordering::Relaxed) != connection_number;
    if !session.has_backchannel || !(is_new || is_demanded) {
        return Ok(());
    }
    debug!("binding the backchannel again");
    let answer = lease.bind(&lease.connection, session.id, v4::Direction::Both);
    let answer = answer.await?;
    if answer.status == Some(Status::BADSESSION) {
        session.mark_broken();
        return lease.session().await.map(drop);
    }
    answer.check()
}

async fn act_on_flags(lease: &Arc<Lease>, flags: u32) -> Result<(), Cause> {
    if flags & REVOCATION_FLAGS != 0 {
        for owner in lease.owners() {
            owner.test_stateids().await?;
        }
    }
    if flags & SequenceOk::BACKCHANNEL_FAULT != 0 {
        // The backchannel's slot is out of step, which only a new session mends (RFC 8881
        // §18.46.3).
        lease.session().await?.mark_broken();
        lease.session().await?;
    } else if flags & PATH_FLAGS != 0 {
        bind(lease, true).await?;
    }
    Ok(())
}

async fn end(lease: &Arc<Lease>) {
    lease.is_ending.store(true, Ordering::Relaxed);
    lease.delegations().give_up_all();
    let released = tokio::select! {
        biased;
        released = release_all(lease) => released,
        cause = outage_of_hard_client(&lease.connection) => {
            // The calls that run to completion would otherwise wait for ever.
            lease.connection.close().await;
            Err(cause)
        }
    };
    if let Err(cause) = released {
        debug!("the server may remember us until our lease runs out: {cause}");
    }
    lease.has_ended.store(true, Ordering::Relaxed);
    if let Some(session) = lease.usable_session() {
        session.mark_broken();
    }
}

async fn release_all(lease: &Arc<Lease>) -> Result<(), Cause> {
    lease.connection.check_alive()?;
    let wait_max = END_STEP_TIMEOUT.min(lease.connection.timeout);
    let mut closes = Tasks::new();
    for delegation in lease.delegations().all() {
        closes.spawn(lease.clone().return_through_outage(delegation));
    }
    for owner in lease.owners() {
        closes.spawn(owner.close());
    }
    let mut next_close = async || Ok(closes.next().await);
    while within(wait_max, next_close()).await?.is_some() {}
    within(wait_max, lease.deregister()).await
}

/// Returns if the client is hard and its server is away. No call of such a client times out, so
/// nothing else would show that there is no point in cleaning up.
async fn outage_of_hard_client(connection: &Connection) -> Cause {
    if !connection.rpc.is_hard() {
        return std::future::pending().await;
    }
    loop {
        sleep(RECONNECT_WAIT).await;
        if connection.rpc.is_server_away() || connection.first().is_server_away() {
            return Cause::Rpc(flitfs_rpc::Error::Disconnected);
        }
    }
}

/// Longer than the pause between two attempts to connect, in case the server has just come back.
const RECONNECT_WAIT: Duration = Duration::from_millis(1500);
/// However long the lease, a restart is noticed this soon, so that the server's grace period need
/// not wait long for this client.
const CHECK_INTERVAL_MAX: Duration = Duration::from_secs(3);
const FLAGS_INTERVAL: Duration = Duration::from_secs(1);
/// How long each step of ending a lease waits for a server that may have gone.
const END_STEP_TIMEOUT: Duration = Duration::from_secs(10);
