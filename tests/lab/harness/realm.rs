//! Kerberos in the lab: a KDC at the host's end of the link, and Linux's daemons in the guest.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use flitfs_test_support::Kdc;

use super::{HOSTS, Lab, User};

/// While this exists, the guest is a Kerberos client and server.
///
/// Root in the guest acts as `nfs/lab-guest`, and the ordinary user has a ticket as `user`. Both
/// ends map principals with the guest's accounts, where `user` is also in the group `staff`.
pub(crate) struct Realm<'a> {
    lab: &'a Lab,
    kdc: Kdc,
}

impl<'a> Realm<'a> {
    /// The words that put a command on the host in the realm. Its keytab is `host.keytab`.
    pub(crate) const PREFIX: &'static str = "unshare --mount sh in-realm";

    /// Longer than any test.
    pub(crate) const LIFETIME: Duration = Duration::from_secs(3600);

    pub(crate) fn start(lab: &'a Lab) -> Self {
        let address = lab.host_address().parse().unwrap();
        let kdc = at_host(lab, || Kdc::start_under(&[], address));
        let realm = Self { lab, kdc };
        realm.write_guest_files();
        realm.write_host_files();
        lab.run(&format!("{}\njoin_realm", script!("kerberos")));
        realm.give_ticket(User::Ordinary.id(), "user", Self::LIFETIME);
        realm
    }

    /// Gives the guest's user `uid` a ticket as `principal`, in place of any earlier one.
    pub(crate) fn give_ticket(&self, uid: u32, principal: &str, lifetime: Duration) {
        let cache = self.ticket_cache(principal, lifetime);
        fs::copy(cache, self.shared().join("cache")).unwrap();
        self.lab.run(&format!(
            "install -m 600 -o {uid} /share/realm/cache /tmp/new; mv /tmp/new /tmp/krb5cc_{uid}"
        ));
    }

    /// Like [`Lab::client`], for the ordinary user with a ticket as `principal`.
    pub(crate) fn client(&self, principal: &str, subcommand: &str) -> Command {
        let cache = self.ticket_cache(principal, Self::LIFETIME);
        let mut command = self.lab.flitfs(&format!(
            "{} env KRB5CCNAME={} timeout 300 {}",
            Self::PREFIX,
            cache.display(),
            User::Ordinary.prefix()
        ));
        command.args([subcommand, "--transport", self.lab.link.transport]);
        command
    }

    fn ticket_cache(&self, principal: &str, lifetime: Duration) -> PathBuf {
        at_host(self.lab, || self.kdc.ticket_cache(principal, lifetime))
    }

    fn write_guest_files(&self) {
        let shared = self.shared();
        fs::create_dir(&shared).unwrap();
        // Linux asks for a server by its name, and flitfs by the host of the URL.
        let by_address = format!("nfs/{}", self.lab.guest_address());
        let keytab = self.kdc.keytab(&["nfs/lab-guest", &by_address]);
        fs::copy(keytab, shared.join("guest.keytab")).unwrap();
        fs::copy(self.kdc.config(), shared.join("krb5.conf")).unwrap();
        fs::write(shared.join("hosts"), HOSTS).unwrap();
        let idmapd = format!(
            "[General]\nDomain = localdomain\nLocal-Realms = {}\n\
             [Mapping]\nNobody-User = nobody\nNobody-Group = nogroup\n",
            Kdc::REALM
        );
        fs::write(shared.join("idmapd.conf"), idmapd).unwrap();
    }

    fn write_host_files(&self) {
        let scratch = self.lab.scratch();
        let keytab = self.kdc.keytab(&["nfs/lab-host"]);
        fs::copy(keytab, scratch.join("host.keytab")).unwrap();
        let environment = self.kdc.environment();
        let variables = environment.map(|(name, value)| format!("{name}={}", value.display()));
        let script = format!(
            r#"set -e
            for file in passwd group idmapd.conf; do mount --bind {}/$file /etc/$file; done
            exec env {} "$@""#,
            self.shared().display(),
            variables.join(" ")
        );
        fs::write(scratch.join("in-realm"), script).unwrap();
    }

    fn shared(&self) -> PathBuf {
        self.lab.share().join("realm")
    }
}

impl Drop for Realm<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            let script = format!("{}\nleave_realm", script!("kerberos"));
            self.lab.run(&script);
            fs::remove_dir_all(self.shared()).unwrap();
        }
    }
}

/// Runs `task` in a thread whose child processes are at the host's end of the link.
fn at_host<T: Send>(lab: &Lab, task: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let thread = scope.spawn(|| {
            lab.enter_host();
            task()
        });
        thread.join().unwrap()
    })
}
