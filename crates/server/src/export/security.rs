//! Whether an export accepts the way in which a caller is authenticated: `sec=`, `xprtsec=` and
//! `secure`.
//!
//! A client learns what an export accepts by asking with whatever flavor it has. Such questions are
//! answered under a [`Waiver`]. MOUNT and NLM always have one, since Linux makes those calls with
//! AUTH_SYS in clear text, whatever it was told to mount with.

use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use flitfs_fs::{Error, Result};
use flitfs_rpc::{Flavor, Principal};

use super::{FileId, Port, Protocol, RequestContext};
use crate::metrics::Event;
use crate::policy::{FlavorOptions, Options, XprtSec};

/// While this lives, its request reaches exports that do not accept its flavor or its connection.
pub(crate) struct Waiver<'a>(&'a AtomicU8);

impl Drop for Waiver<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl RequestContext<'_> {
    pub(crate) fn waive_security(&self) -> Waiver<'_> {
        self.waivers.fetch_add(1, Relaxed);
        Waiver(&self.waivers)
    }

    /// A waiver if `handle` is the top of an export that accepts Kerberos and this connection. An
    /// NFSv3 client may mount before any user has a ticket (RFC 2623 §2.3.2).
    pub(crate) fn waive_for_mounting(&self, handle: &[u8]) -> Option<Waiver<'_>> {
        let table = &self.view.table;
        let tag = super::handle::tag_of(handle);
        let position = table.position(tag)?;
        let options = self.view.options(position)?;
        let is_waived = options.of_flavor(self.principal.flavor()).is_none()
            && options
                .by_flavor()
                .any(|(flavor, _)| matches!(flavor, Flavor::Kerberos(_)))
            && options.accepts(self.view.security)
            && table.signer(tag).verify(handle).ok()? == table.exports[position].instance.fs.root();
        is_waived.then(|| self.waive_security())
    }

    /// Checks that the export of `id` accepts this call.
    pub(crate) fn check_security(&self, id: &FileId) -> Result<()> {
        let position = self.view.table.position(id.export);
        position.map_or(Ok(()), |position| self.checked_options(position).map(drop))
    }

    /// Whether the export of `id` accepts this call's kind of connection.
    pub(crate) fn accepts_connection(&self, id: &FileId) -> bool {
        self.options_of(id)
            .is_none_or(|options| options.accepts(self.view.security))
    }

    /// Whether the export of `id` accepts this call's flavor and connection without a waiver.
    pub(super) fn accepts_security(&self, id: &FileId) -> bool {
        let has_flavor = |options: &Options| options.of_flavor(self.principal.flavor()).is_some();
        self.accepts_connection(id) && self.options_of(id).is_none_or(has_flavor)
    }

    fn options_of(&self, id: &FileId) -> Option<&Options> {
        self.view.options(self.view.table.position(id.export)?)
    }

    /// The flavors that a client should try on `id`, the preferred first.
    ///
    /// The pseudo file system accepts all. But a client keeps its flavor until an export refuses it,
    /// so those of the exports are listed, with Kerberos first as by nfsd.
    pub(crate) fn flavors(&self, id: &FileId) -> Vec<Flavor> {
        let of = |position| {
            let options = self.view.options(position).into_iter();
            options.flat_map(|options| options.by_flavor().map(|(flavor, _)| flavor))
        };
        let mut flavors = Vec::new();
        if let Some(position) = self.view.table.position(id.export) {
            flavors.extend(of(position));
        } else {
            let positions = 0..self.view.table.exports.len();
            let all = positions.clone().flat_map(of);
            for flavor in all.filter(|flavor| matches!(flavor, Flavor::Kerberos(_))) {
                if !flavors.contains(&flavor) {
                    flavors.push(flavor);
                }
            }
            flavors.push(Flavor::Sys);
            let mut options = positions.filter_map(|position| self.view.options(position));
            if options.all(|options| options.of_flavor(Flavor::None).is_some()) {
                flavors.push(Flavor::None);
            }
        }
        // An empty list would mean that any flavor will do.
        let is_usable =
            |flavor: &Flavor| self.common.has_keytab || !matches!(flavor, Flavor::Kerberos(_));
        if flavors.iter().any(is_usable) {
            flavors.retain(is_usable);
        }
        flavors
    }

    /// The caller's options for the export at `position`, and those for its flavor. If the caller may
    /// not use that export, this logs why and returns the error that Linux nfsd would.
    pub(super) fn checked_options(&self, position: usize) -> Result<(&Options, FlavorOptions)> {
        let Some(options) = self.view.options(position) else {
            self.log_export_refusal(position, format_args!("is not exported to that host"));
            return Err(Error::Stale);
        };
        let own = match options.of_flavor(self.principal.flavor()) {
            Some(own) if options.accepts(self.view.security) => own,
            own if matches!(self.protocol, Protocol::Mount | Protocol::Nlm) => {
                own.unwrap_or(options.common)
            }
            _ if self.waivers.load(Relaxed) > 0 => FlavorOptions {
                writable: false,
                secure: false,
                ..options.common
            },
            _ => return Err(self.refuse_security(position, options)),
        };
        let needs_port = match self.principal {
            Principal::Anonymous | Principal::Sys(_) => own.secure,
            Principal::Kerberos(..) | Principal::Key(_) => false,
        };
        if needs_port && self.view.port != Port::Privileged {
            self.log_insecure_port(position, options);
            return Err(Error::NotPermitted);
        }
        Ok((options, own))
    }

    #[cold]
    fn refuse_security(&self, position: usize, options: &Options) -> Error {
        self.common.count(Event::WrongSecurity);
        let flavor = self.principal.flavor();
        let (option, used, names) = if options.of_flavor(flavor).is_none() {
            let names = options.by_flavor().map(|(flavor, _)| flavor.name());
            ("sec", flavor.name(), Vec::from_iter(names))
        } else {
            let names = options.xprtsec.iter().copied().map(XprtSec::name);
            ("xprtsec", self.view.security.name(), Vec::from_iter(names))
        };
        let names = names.join(" or ");
        let why = format_args!("does not accept {option}={used}; mount with {option}={names}");
        self.log_export_refusal(position, why);
        Error::WrongSecurity
    }

    #[cold]
    fn log_insecure_port(&self, position: usize, options: &Options) {
        let (why, advice) = match self.view.port {
            Port::Rdma => (
                "RDMA has no privileged ports",
                options.advice.rdma_to_secure_export,
            ),
            _ => (
                "the source port is not privileged",
                options.advice.unprivileged_port,
            ),
        };
        self.log_export_refusal(position, format_args!("is secure, and {why}; {advice}"));
    }

    #[cold]
    fn log_export_refusal(&self, position: usize, why: fmt::Arguments<'_>) {
        let path = &self.view.table.exports[position].paths[0];
        self.log_refusal(format_args!("{path:?} {why}"));
    }
}
