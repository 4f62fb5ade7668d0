//! The status monitor (NSM): learning that a client has restarted, and so has lost its locks.
//!
//! A host has a *state* number, which changes when it restarts. It sends the new number in
//! SM_NOTIFY to the status monitor of each server on which it had locks. That is this server, or
//! else this machine's `rpc.statd`, which passes it on (`statd`).
//!
//! An SM_NOTIFY is believed at once if it comes from the host's own address, and from a privileged
//! port if the host's locks did. Any other [`RestartReport`] could have come from anybody, so the
//! host's own monitor is then asked for its state.

mod notify;
mod statd;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use flitfs_nfs::nlm::{self, FreeAll, Netobj};
use flitfs_nfs::{Request, nsm};
use flitfs_rpc::Refusal;
use flitfs_rpc::server::{Call, Peer};
use flitfs_xdr::Message;

use super::caller::is_privileged;
use super::hosts::Host;
use super::restart_report::RestartReport;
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
        // Several machines can be behind one address, and then only the name tells them apart. But
        // one machine may use another name for NSM than for NLM.
        let is_name_known = hosts
            .iter()
            .any(|host| is_at_address(host) && is_named(host, name));
        for host in hosts {
            if is_name_known && !is_named(&host, name) || host.nsm_state.load(SeqCst) == state {
                continue;
            }
            if is_trusted_for(sender, &host) {
                self.end_restarted(&host);
            } else {
                let is_from_statd = false;
                self.check_report(
                    host,
                    RestartReport {
                        state,
                        is_from_statd,
                    },
                );
            }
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

    pub(super) async fn verify(&self, host: Arc<Host>) {
        let next = || host.restart_report.lock().pop();
        while let Some(report) = next() {
            let has_restarted = match (self.ask_state(&host).await, host.nsm_state.load(SeqCst)) {
                (None, _) => report.is_from_statd,
                (Some(state), 0) => report.is_from_statd && state == report.state,
                (Some(state), known) => state != known,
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
        && (is_privileged(sender) || !host.is_privileged.load(SeqCst))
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
