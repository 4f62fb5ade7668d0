//! A test takes a [`Lab`], starts a [`Server`] in it and has the guest [`Mount`] that. Each of
//! them cleans up when dropped, and prints its log if the test is failing.

mod case;
mod device;
mod host;
mod lab;
mod link;
mod mount;
mod network;
mod realm;
mod server;
mod tlshd;

pub(crate) use case::{Case, Step};
pub(crate) use device::{GuestServer, USUAL_LIMIT_KIB};
pub(crate) use flitfs_test_support::Checked;
pub(crate) use host::{
    cargo, give_to_user, host_script, in_namespaces, on_loopback_as_user, write_pattern,
};
pub(crate) use lab::Lab;
pub(crate) use link::Link;
pub(crate) use mount::Mount;
pub(crate) use network::Network;
pub(crate) use realm::Realm;
pub(crate) use server::{Mounter, Server};
pub(crate) use tlshd::Tlshd;

/// The root of the repository.
pub(crate) const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// The command under test, as built.
pub(crate) const FLITFS: &str = flitfs_test_support::flitfs_path!();

/// The guest's /etc/hosts under Kerberos and TLS, whose daemons need a name for each address.
const HOSTS: &str = "127.0.0.1 localhost\n10.77.0.1 lab-host\n10.77.0.2 lab-guest\n";

/// Who runs a command. `Ordinary` has the same user and group ID on the host and in the guest.
#[derive(Clone, Copy)]
pub(crate) enum User {
    Root,
    Ordinary,
}

impl User {
    fn id(self) -> u32 {
        match self {
            Self::Root => 0,
            Self::Ordinary => 1000,
        }
    }

    /// The words that make the command after them run as this user.
    fn prefix(self) -> String {
        format!("setpriv --reuid={0} --regid={0} --clear-groups", self.id())
    }
}

/// A command line on which bash runs `script` as `user` and stops at the first failure.
fn shell(user: User, script: &str) -> String {
    let script = format!("{}\n{script}", script!("prelude")).replace('\'', r"'\''");
    format!("{} bash -c '{script}'", user.prefix())
}
