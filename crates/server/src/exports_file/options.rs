//! Parses the options of one client.

use std::path::PathBuf;

use flitfs_rpc::Flavor;
use siphasher::sip::SipHasher24;

use crate::policy::{NO_ID, Options, Squash, User, XprtSec};

/// The options that have been parsed so far, on top of nfsd's defaults.
#[derive(Clone)]
pub(super) struct ParsedOptions {
    /// The current values, whichever flavor they were given for.
    latest: PerFlavor,
    /// The flavors that `sec=` has named, in order, each with its values.
    flavors: Vec<(Flavor, PerFlavor)>,
    /// What `xprtsec=` has named.
    xprtsec: Vec<XprtSec>,
    is_async: bool,
    crosses_mounts: bool,
    nohide: bool,
    checks_subtree: bool,
    fsid_number: Option<u64>,
    fsid_uuid: Option<u64>,
    anonymous: User,
    /// The path that must be a mount point. An empty path stands for the export itself.
    pub(super) mount_point: Option<PathBuf>,
    /// Why an option that would restrict access cannot be honoured.
    unsupported: Option<String>,
}

/// The options that apply only to the flavors of the `sec=` before them (Linux's
/// `NFSEXP_SECINFO_FLAGS`).
#[derive(Clone, Copy)]
struct PerFlavor {
    writable: bool,
    root_squash: bool,
    all_squash: bool,
    secure: bool,
}

impl ParsedOptions {
    pub(super) const DEFAULT: Self = Self {
        latest: PerFlavor {
            writable: false,
            root_squash: true,
            all_squash: false,
            secure: true,
        },
        flavors: Vec::new(),
        xprtsec: Vec::new(),
        is_async: false,
        crosses_mounts: false,
        nohide: false,
        checks_subtree: false,
        fsid_number: None,
        fsid_uuid: None,
        anonymous: User::NOBODY,
        mount_point: None,
        unsupported: None,
    };

    /// Adds a list of options, and returns the warnings.
    pub(super) fn apply(&mut self, list: &str) -> Result<Vec<String>, String> {
        let mut warnings = Vec::new();
        // The flavors of the last `sec=`.
        let mut current = Vec::new();
        for option in list.split_terminator(',').map(str::trim_ascii) {
            if self.latest.apply(option) {
                let flavors = self.flavors.iter_mut();
                for (_, own) in flavors.filter(|(flavor, _)| current.contains(flavor)) {
                    own.apply(option);
                }
            } else if let Some(flavors) = option.strip_prefix("sec=") {
                current = self.add_flavors(flavors)?;
            } else if let Some(kinds) = option.strip_prefix("xprtsec=") {
                for name in kinds.split(':') {
                    let unknown = || format!("{name:?} is none of none, tls and mtls");
                    self.xprtsec.push(XprtSec::named(name).ok_or_else(unknown)?);
                }
            } else {
                let warning = self
                    .set(option)
                    .map_err(|why| format!("{option:?} {why}"))?;
                warnings.extend(warning.map(|why| format!("{option:?} has no effect: {why}")));
            }
        }
        Ok(warnings)
    }

    /// Returns the final options. Fails if they are well formed, but ask for something unsupported.
    pub(super) fn finish(&self) -> Result<Options, String> {
        if let Some(why) = &self.unsupported {
            return Err(why.clone());
        }
        let sys = self
            .flavors
            .iter()
            .find(|(flavor, _)| *flavor == Flavor::Sys);
        let mut options = sys.map_or(self.latest, |&(_, sys)| sys).options();
        if !self.flavors.is_empty() {
            options = options.flavors([]);
        }
        for (flavor, own) in &self.flavors {
            options = options.with_flavor(*flavor, &own.options());
        }
        if !self.xprtsec.is_empty() {
            options = options.xprtsec(self.xprtsec.iter().copied());
        }
        let options = options
            .async_writes(self.is_async)
            .crossmnt(self.crosses_mounts)
            .nohide(self.nohide)
            .subtree_check(self.checks_subtree)
            .mounts_as_root(true)
            .squash_to(self.anonymous)
            .anonymous(self.anonymous)
            .root_keeps_groups(true);
        Ok(match self.fsid_number.or(self.fsid_uuid) {
            Some(fsid) => options.fsid(fsid),
            None => options,
        })
    }

    /// Applies the list of a `sec=` option, and returns its flavors. One that is new starts with the
    /// current values.
    fn add_flavors(&mut self, names: &str) -> Result<Vec<Flavor>, String> {
        let mut named = Vec::new();
        for name in names.split(':') {
            let flavor = match name {
                "unix" => Flavor::Sys,
                "null" => Flavor::None,
                _ => Flavor::named(name)
                    .ok_or_else(|| format!("{name:?} is not a security flavor"))?,
            };
            if self.flavors.iter().all(|(listed, _)| *listed != flavor) {
                self.flavors.push((flavor, self.latest));
            }
            named.push(flavor);
        }
        Ok(named)
    }

    /// Applies an option that does not depend on the flavor. If it has no effect and that could
    /// surprise the user, returns the reason.
    fn set(&mut self, option: &str) -> Result<Option<&'static str>, &'static str> {
        let (name, value) = match option.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (option, None),
        };
        match (name, value) {
            ("sync" | "async", None) => self.is_async = name == "async",
            ("crossmnt" | "nocrossmnt", None) => self.crosses_mounts = name == "crossmnt",
            ("nohide" | "hide", None) => self.nohide = name == "nohide",
            ("subtree_check" | "no_subtree_check", None) => {
                self.checks_subtree = name == "subtree_check";
            }
            ("anonuid", Some(value)) => self.anonymous.uid = id(value)?,
            ("anongid", Some(value)) => self.anonymous.gid = id(value)?,
            ("fsid", Some(value)) => match fsid_number(value) {
                Some(number) => self.fsid_number = Some(number.into()),
                None => self.fsid_uuid = Some(fsid_uuid(value)?),
            },
            ("mountpoint" | "mp", path) => self.mount_point = Some(path.unwrap_or("").into()),

            // These describe what is done anyway, or tune what does not exist here.
            ("wdelay" | "no_wdelay" | "sign_fh" | "no_pnfs", None) => {}
            ("auth_nlm" | "secure_locks" | "acl", None) => {}

            ("no_acl", None) => return Ok(Some("ACLs are always enforced")),
            ("no_auth_nlm" | "insecure_locks", None) => {
                return Ok(Some("a lock always needs permission"));
            }
            ("nordirplus", None) => return Ok(Some("READDIRPLUS is always served")),
            ("pnfs", None) => return Ok(Some("pNFS is not served")),
            ("security_label", None) => return Ok(Some("labels are not served")),
            ("replicas", Some(_)) => return Ok(Some("clients are told of no other location")),
            ("reexport", Some(_)) => return Ok(Some("handles need no fsid")),

            ("refer", Some(_)) => self.refuse(option, "referrals are not served"),
            ("squash_uids" | "squash_gids", Some(_)) => {
                self.refuse(option, "only root or everybody can be squashed");
            }
            _ => return Err("is not an export option"),
        }
        Ok(None)
    }

    fn refuse(&mut self, option: &str, why: &str) {
        self.unsupported = Some(format!("{option:?} cannot be honoured: {why}"));
    }
}

impl PerFlavor {
    fn options(self) -> Options {
        let squash = if self.all_squash {
            Squash::All
        } else if self.root_squash {
            Squash::Root
        } else {
            Squash::None
        };
        Options::new()
            .writable(self.writable)
            .secure(self.secure)
            .squash(squash)
    }

    /// Applies `option` if it is a per-flavor option, and returns whether it was.
    fn apply(&mut self, option: &str) -> bool {
        match option {
            "rw" | "ro" => self.writable = option == "rw",
            "root_squash" | "no_root_squash" => self.root_squash = option == "root_squash",
            "all_squash" | "no_all_squash" => self.all_squash = option == "all_squash",
            "secure" | "insecure" => self.secure = option == "secure",
            _ => return false,
        }
        true
    }
}

/// Parses a user or group ID. A negative number wraps around, as in the customary `anonuid=-2`.
fn id(value: &str) -> Result<u32, &'static str> {
    let id = value.parse().or(value.parse().map(i32::cast_unsigned));
    id.ok()
        .filter(|&id| id != NO_ID)
        .ok_or("needs a numeric ID other than -1")
}

/// Parses `root`, or a number as in C: decimal, octal or hexadecimal.
fn fsid_number(value: &str) -> Option<u32> {
    match value.as_bytes() {
        b"root" => Some(0),
        [b'0', b'x' | b'X', ..] => u32::from_str_radix(&value[2..], 16).ok(),
        [b'0', ..] => u32::from_str_radix(value, 8).ok(),
        _ => value.parse().ok(),
    }
}

/// Hashes a UUID, which is 32 hexadecimal digits among any punctuation. The result is larger than
/// every numeric fsid, so it cannot equal one.
fn fsid_uuid(value: &str) -> Result<u64, &'static str> {
    let digits = value.to_ascii_lowercase().into_bytes().into_iter();
    let digits: Vec<u8> = digits.filter(u8::is_ascii_hexdigit).collect();
    if digits.len() != 32 {
        return Err("needs a number, a UUID or root");
    }
    Ok(SipHasher24::new().hash(&digits) >> 2 | 1 << 62)
}
