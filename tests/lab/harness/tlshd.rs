//! TLS in the lab: certificates for both ends, and Linux's handshake daemon in the guest.

use std::{fs, thread};

use super::lab::tools;
use super::{HOSTS, Lab, give_to_user, host_script};

/// While this exists, the guest's client and nfsd can use `xprtsec=`.
///
/// The scratch directory's `tls/` holds the certificates that `scripts/certificates.sh` describes.
/// The guest trusts `ca` and shows `guest`.
pub(crate) struct Tlshd<'a> {
    lab: &'a Lab,
}

impl<'a> Tlshd<'a> {
    pub(crate) fn start(lab: &'a Lab) -> Self {
        let directory = lab.scratch().join("tls");
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("hosts"), HOSTS).unwrap();
        let script = format!(
            "{}\ncp -r . {shared:?}; cp -r {:?} {shared:?}",
            script!("certificates"),
            tools().join("trixie"),
            shared = lab.share().join("tls"),
        );
        host_script(&directory, &script);
        give_to_user(&directory);
        let tlshd = Self { lab };
        tlshd.run("start_tlshd guest");
        tlshd
    }

    /// Has the guest show the certificate `name` from now on.
    pub(crate) fn show(&self, name: &str) {
        self.run(&format!("stop_tlshd; start_tlshd {name}"));
    }

    fn run(&self, script: &str) {
        self.lab.run(&format!("{}\n{script}", script!("tlshd")));
    }
}

impl Drop for Tlshd<'_> {
    fn drop(&mut self) {
        let shared = self.lab.share().join("tls");
        if thread::panicking() {
            let log = fs::read_to_string(shared.join("log")).unwrap_or_default();
            eprintln!("---- tlshd's log ----\n{log}");
        } else {
            self.run("stop_tlshd");
            fs::remove_dir_all(shared).unwrap();
        }
    }
}
