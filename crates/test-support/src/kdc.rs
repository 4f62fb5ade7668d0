//! A Kerberos realm for one test, served by MIT's KDC.

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::process::{Checked, KillOnDrop, wrapped};
use crate::wait::eventually;

/// A KDC that runs as the current user until it is dropped. It needs Debian's krb5-kdc,
/// krb5-admin-server and krb5-user.
///
/// Every user may use the keytabs and ticket caches, so a test can give them to any process.
#[derive(Debug)]
pub struct Kdc {
    _process: KillOnDrop,
    directory: TempDir,
}

impl Kdc {
    /// The realm of all principals, which is also the default realm.
    pub const REALM: &str = "FLITFS.TEST";

    /// Starts a KDC on loopback.
    pub fn start() -> Self {
        Self::start_under(&[], Ipv4Addr::LOCALHOST)
    }

    /// Starts a KDC on `address`, under a `wrapper` that ends by executing its arguments.
    pub fn start_under(wrapper: &[&str], address: Ipv4Addr) -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path();
        set_mode(path, 0o755);
        fs::create_dir(path.join("replay")).unwrap();
        set_mode(&path.join("replay"), 0o1777);
        fs::write(path.join("kdc.conf"), kdc_profile(path, address)).unwrap();
        fs::write(path.join("krb5.conf"), profile(path, "")).unwrap();
        set_mode(&path.join("krb5.conf"), 0o644);
        tool(path, &[], "/usr/sbin/kdb5_util")
            .args(["create", "-s", "-P", "master"])
            .succeeds();

        let mut command = tool(path, wrapper, "/usr/sbin/krb5kdc");
        let mut process = KillOnDrop::spawn(command.arg("-n").stderr(Stdio::null()));
        let port = eventually(|| {
            let log = fs::read_to_string(path.join("log")).unwrap_or_default();
            assert_eq!(process.try_wait().unwrap(), None, "the KDC ended: {log}");
            let is_ready = log.contains("commencing operation");
            is_ready.then(|| listening_port(process.id())).flatten()
        });
        let location = format!("kdc = {address}:{port}");
        fs::write(path.join("krb5.conf"), profile(path, &location)).unwrap();
        Self {
            _process: process,
            directory,
        }
    }

    /// The variables that put a client or server in this realm, for [`Command::envs`].
    ///
    /// They name a ticket cache and a keytab that do not exist, which hides the user's own.
    pub fn environment(&self) -> [(&'static str, PathBuf); 5] {
        environment(self.directory.path())
    }

    /// The realm's krb5.conf. It forbids DNS look-ups, so a host's name is used as it is given.
    pub fn config(&self) -> PathBuf {
        self.directory.path().join("krb5.conf")
    }

    /// Sets the clock skew that later processes allow, which is 300 s by default.
    ///
    /// MIT's library keeps an accepted context valid for this long after its ticket has expired.
    pub fn set_clock_skew(&self, skew: Duration) {
        let config = fs::read_to_string(self.config()).unwrap();
        let skew = skew.as_secs();
        // The first value of a setting is the one that counts.
        let config = format!("[libdefaults]\nclockskew = {skew}\n{config}");
        fs::write(self.config(), config).unwrap();
    }

    /// Returns a new keytab for `principals`, such as `nfs/localhost`, and adds those that are new.
    pub fn keytab(&self, principals: &[&str]) -> PathBuf {
        let keytab = self.new_path("keytab");
        let admin = || tool(self.directory.path(), &[], "/usr/sbin/kadmin.local");
        for principal in principals {
            // This fails if the principal exists. Any other failure makes `ktadd` fail too.
            let mut add = admin();
            add.args(["addprinc", "-randkey", principal]);
            add.output().unwrap();
            admin()
                .args(["ktadd", "-norandkey", "-k"])
                .arg(&keytab)
                .arg(principal)
                .succeeds();
        }
        set_mode(&keytab, 0o644);
        keytab
    }

    /// Returns a new ticket cache for `principal`, and adds the principal if it is new. The path
    /// is a value for `KRB5CCNAME`, and the ticket ends after `lifetime`, or a day at most.
    ///
    /// The calling thread must be in the KDC's network namespace.
    pub fn ticket_cache(&self, principal: &str, lifetime: Duration) -> PathBuf {
        let cache = self.new_path("cache");
        tool(self.directory.path(), &[], "/usr/bin/kinit")
            .args(["-l", &format!("{}s", lifetime.as_secs()), "-k", "-t"])
            .arg(self.keytab(&[principal]))
            .arg("-c")
            .arg(&cache)
            .arg(principal)
            .succeeds();
        set_mode(&cache, 0o666);
        cache
    }

    fn new_path(&self, name: &str) -> PathBuf {
        let directory = TempDir::new_in(&self.directory).unwrap().keep();
        set_mode(&directory, 0o755);
        directory.join(name)
    }
}

fn environment(directory: &Path) -> [(&'static str, PathBuf); 5] {
    [
        ("KRB5_CONFIG", "krb5.conf"),
        ("KRB5RCACHEDIR", "replay"),
        ("KRB5CCNAME", "no-cache"),
        ("KRB5_KTNAME", "no-keytab"),
        ("KRB5_CLIENT_KTNAME", "no-keytab"),
    ]
    .map(|(variable, name)| (variable, directory.join(name)))
}

fn tool(directory: &Path, wrapper: &[&str], program: &str) -> Command {
    assert!(
        Path::new(program).exists(),
        "{program} is missing; install krb5-kdc, krb5-admin-server and krb5-user"
    );
    let mut command = wrapped(wrapper, program);
    command
        .envs(environment(directory))
        .env("KRB5_KDC_PROFILE", directory.join("kdc.conf"));
    command
}

/// The text of krb5.conf, with `location` as the realm's entry. Clients use TCP.
fn profile(directory: &Path, location: &str) -> String {
    let (realm, directory) = (Kdc::REALM, directory.display());
    format!(
        r#"[libdefaults]
default_realm = {realm}
dns_canonicalize_hostname = false
dns_lookup_kdc = false
dns_lookup_realm = false
dns_uri_lookup = false
rdns = false
qualify_shortname = ""
udp_preference_limit = 1
k5login_directory = {directory}
[realms]
{realm} = {{
{location}
}}
"#
    )
}

/// The text of kdc.conf. The kernel chooses the ports, so no other process can take them first.
fn kdc_profile(directory: &Path, address: Ipv4Addr) -> String {
    let (realm, directory) = (Kdc::REALM, directory.display());
    format!(
        "[kdcdefaults]
kdc_listen = {address}:0
kdc_tcp_listen = {address}:0
kdc_tcp_listen_backlog = 128
[realms]
{realm} = {{
database_name = {directory}/database
key_stash_file = {directory}/master-key
}}
[logging]
default = FILE:{directory}/log
"
    )
}

/// The TCP port on which process `pid` listens, in whichever network namespace it is.
fn listening_port(pid: u32) -> Option<u16> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    let open: Vec<_> = links.flat_map(|link| link.path().read_link()).collect();
    let sockets = fs::read_to_string(format!("/proc/{pid}/net/tcp")).ok()?;
    sockets.lines().skip(1).find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (local, inode) = (fields[1], fields[9]);
        let port = u16::from_str_radix(local.split_once(':')?.1, 16).ok()?;
        let is_its_own = open.contains(&format!("socket:[{inode}]").into());
        is_its_own.then_some(port)
    })
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}
