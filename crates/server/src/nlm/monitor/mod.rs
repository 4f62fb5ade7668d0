//! The status monitor (NSM): learning that a client has restarted, and so has lost its locks.
//!
//! A host has a *state* number, which changes when it restarts. It sends the new number in
//! SM_NOTIFY to the status monitor of each server on which it had locks. That is this server, or
//! else this machine's `rpc.statd`, which passes it on (`statd`).
//!
//! An SM_NOTIFY is believed at once if it names the host and comes from its address, and from a
//! privileged port if the host's locks did. Any other [`RestartReport`] could be about another
//! machine, so the host's own monitor is then asked for its state.

mod notify;
mod statd;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use flitfs_nfs::nlm::{self, FreeAll, Netobj};
use flitfs_nfs::{Request, nsm};
use flitfs_rpc::Refusal;
use flitfs_rpc::server::{Call, Peer};
use flitfs_xdr::Message;
use tokio::time::sleep;

use super::caller::is_privileged;
use super::hosts::Host;
use super::restart_report::{ReportSource, RestartReport};
use super::{Nlm, Task};

impl Nlm {
    /// Serves NSM, and statd's callback. `peer` need not be admitted.
    pub(crate) fn monitor_call(
        &self,
        peer: &Peer,
        mut call: Call<'_>,
        out: &mut Message,
    ) -> Result<(), Refusal> {
        if call.procedure.program == nlm::PROGRAM {
            self.status_changed(call.arguments.decode()?);
            return Ok(());
        }
        let state = self.state.nsm_state;
        match call.procedure.number {
            // mount.nfs and statd send this to learn whether statd is running. This machine's own
            // mounts need a real one, because the server monitors only its own clients.
            nsm::Null::NUMBER if peer.addr.ip().is_loopback() => {
                return Err(Refusal::ProgramUnavailable);
            }
            nsm::Null::NUMBER => {}
            number @ (nsm::Stat::NUMBER | nsm::Monitor::NUMBER) => {
                let has_failed = number == nsm::Monitor::NUMBER;
                out.put(&nsm::StatResults { has_failed, state });
            }
            nsm::Notify::NUMBER => self.notified(peer, call.arguments.decode()?),
            _ => return Err(Refusal::ProcedureUnavailable),
        }
        Ok(())
    }

    /// SM_NOTIFY.
    fn notified(&self, sender: &Peer, nsm::Notify { host: name, state }: nsm::Notify<'_>) {
        let address = sender.addr.ip();
        let is_at_address = |host: &Host| host.client.host == address;
        let hosts = self
            .hosts
            .matching(|host| is_at_address(host) || is_named(host, name));
        // Several machines can be behind one address, and then only the name tells them apart. An
        // unknown name may be that of one which holds no locks, as when `sm-notify` has just had
        // them freed with its first notice. But one machine may also have two names.
        let is_name_known = hosts
            .iter()
            .any(|host| is_at_address(host) && is_named(host, name));
        for host in hosts {
            let is_named = is_named(&host, name);
            if is_name_known && !is_named || host.nsm_state.load(SeqCst) == state {
                continue;
            }
            let source = if !is_trusted_for(sender, &host) {
                ReportSource::Anybody
            } else if !is_named {
                ReportSource::SameAddress
            } else {
                self.end_restarted(&host);
                continue;
            };
            self.check_report(host, RestartReport { state, source });
        }
    }

    /// FREE_ALL.
    pub(super) fn free_all(&self, sender: &Peer, FreeAll { caller, .. }: FreeAll<'_>) {
        let is_meant =
            |host: &Host| is_trusted_for(sender, host) && *host.client.name.owner == *caller.0;
        for host in self.hosts.matching(is_meant) {
            self.end_restarted(&host);
        }
    }

    /// Notes the state that a LOCK claims, and ends the host if it has restarted. Its SM_NOTIFY can
    /// come much later, and would then free the new locks with the old.
    ///
    /// The claim alone is not enough, because all containers on a Linux machine claim the state of
    /// whichever statd has last answered the kernel.
    pub(super) async fn note_state(&self, host: &Host, state: i32) {
        let known = host.nsm_state.compare_exchange(0, state, SeqCst, SeqCst);
        if state == 0 || known.is_ok() || known == Err(state) {
            return;
        }
        let mut checked = host.checked_state.lock().await;
        if std::mem::replace(&mut *checked, state) != state
            && self.ask_state(host).await == Some(state)
        {
            self.end_restarted(host);
        }
    }

    fn check_report(&self, host: Arc<Host>, report: RestartReport) {
        let needs_task = host.restart_report.lock().push(report);
        if needs_task {
            self.post(Task::Verify(host));
        }
    }

    /// Checks the reports about `host` with its own monitor.
    pub(super) async fn verify(&self, host: Arc<Host>) {
        let next = || host.restart_report.lock().pop();
        let mut delays = RETRY_SECONDS.into_iter().map(Duration::from_secs);
        while let Some(report) = next().filter(|_| !host.client.lease.has_ended()) {
            let present = self.ask_state(&host).await;
            let known = host.nsm_state.load(SeqCst);
            let has_restarted = match (present, report.source) {
                (Some(_), ReportSource::Anybody) if known == 0 => false,
                // A state that merely differs from the known one proves nothing. The monitor may be
                // that of a gateway, and a container may have claimed the state of another.
                (Some(state), _) => state == report.state && state != known,
                (None, ReportSource::Statd) => true,
                (None, ReportSource::Anybody) => false,
                // Linux sends its notices at boot, but starts its monitor only for a mount.
                (None, ReportSource::SameAddress) => {
                    if let Some(delay) = delays.next() {
                        sleep(delay).await;
                        host.restart_report.lock().retry(report);
                    } else {
                        warn_unconfirmed(&host);
                    }
                    false
                }
            };
            if has_restarted {
                return self.end_restarted(&host);
            }
        }
    }

    /// Asks the monitor of `host` for its present state.
    async fn ask_state(&self, host: &Host) -> Option<i32> {
        let monitor = self.remote.find::<nsm::Stat>(host.route).await.ok()?;
        // Linux's statd answers only about a name that it can resolve.
        let host = Netobj(b"localhost");
        let reply = monitor.call(&nsm::Stat { host }).await.ok()?;
        let results: nsm::StatResults = reply.decode().ok()?;
        (!results.has_failed).then_some(results.state)
    }

    fn end_restarted(&self, host: &Host) {
        let client = &host.client;
        let (name, address) = (client.name.owner.escape_ascii(), client.host);
        tracing::info!("client \"{name}\" at {address} has restarted, and loses its locks");
        self.state.end_client(client);
    }
}

/// Whether a call from `sender` is as trustworthy as those that took the locks of `host`.
fn is_trusted_for(sender: &Peer, host: &Host) -> bool {
    sender.addr.ip() == host.client.host
        && (is_privileged(sender) || *host.is_privileged.lock() == Some(false))
}

/// Whether `name` is that of `host`. `sm-notify` sends a name both with and without its domain.
fn is_named(host: &Host, Netobj(name): Netobj<'_>) -> bool {
    let own = &*host.client.name.owner;
    let is_short_for = |short: &[u8], long: &[u8]| {
        let first = long.split(|&byte| byte == b'.').next();
        first.is_some_and(|first| first.eq_ignore_ascii_case(short))
    };
    own.eq_ignore_ascii_case(name) || is_short_for(own, name) || is_short_for(name, own)
}

fn warn_unconfirmed(host: &Host) {
    let (name, address) = (host.client.name.owner.escape_ascii(), host.client.host);
    tracing::warn!(
        "client \"{name}\" keeps its locks: {address} has announced a restart under another name, \
         and its status monitor does not answer"
    );
}

/// The waits before a silent monitor is asked again. They add up to about ten minutes.
const RETRY_SECONDS: [u64; 16] = [1, 2, 4, 8, 15, 30, 30, 30, 60, 60, 60, 60, 60, 60, 60, 60];
