//! Parses the options of one client.

use std::path::PathBuf;

use siphasher::sip::SipHasher24;

use crate::policy::{NO_ID, Options, Squash, User};

/// The options that have been parsed so far, on top of nfsd's defaults.
#[derive(Clone)]
pub(super) struct ParsedOptions {
    /// The current values, whichever flavor they were given for.
    latest: PerFlavor,
    /// The values for AUTH_SYS, once a `sec=` has named that flavor.
    sys: Option<PerFlavor>,
    has_flavors: bool,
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
        sys: None,
        has_flavors: false,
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
        let mut is_for_sys = false;
        for option in list.split_terminator(',').map(str::trim_ascii) {
            if self.latest.apply(option) {
                if is_for_sys && let Some(sys) = &mut self.sys {
                    sys.apply(option);
                }
            } else if let Some(flavors) = option.strip_prefix("sec=") {
                is_for_sys = self.add_flavors(flavors, &mut warnings)?;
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
        let sys = match self.sys {
            Some(sys) => sys,
            None if !self.has_flavors => self.latest,
            None => return Err("\"sec=\" leaves out sys, and no other flavor is served".into()),
        };
        let squash = if sys.all_squash {
            Squash::All
        } else if sys.root_squash {
            Squash::Root
        } else {
            Squash::None
        };
        let options = Options::new()
            .writable(sys.writable)
            .async_writes(self.is_async)
            .secure(sys.secure)
            .crossmnt(self.crosses_mounts)
            .nohide(self.nohide)
            .subtree_check(self.checks_subtree)
            .mounts_as_root(true)
            .squash(squash)
            .squash_to(self.anonymous)
            .anonymous(self.anonymous)
            .root_keeps_groups(true);
        Ok(match self.fsid_number.or(self.fsid_uuid) {
            Some(fsid) => options.fsid(fsid),
            None => options,
        })
    }

    /// Applies the list of a `sec=` option, and returns whether AUTH_SYS is in it.
    fn add_flavors(&mut self, flavors: &str, warnings: &mut Vec<String>) -> Result<bool, String> {
        let mut has_sys = false;
        for flavor in flavors.split(':') {
            match flavor {
                "sys" | "unix" => has_sys = true,
                "krb5" | "krb5i" | "krb5p" | "none" | "null" => {
                    warnings.push(format!("sec={flavor} is not served; clients must use sys"));
                }
                _ => return Err(format!("{flavor:?} is not a security flavor")),
            }
        }
        self.has_flavors = true;
        self.sys = self.sys.or(has_sys.then_some(self.latest));
        Ok(has_sys)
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
            ("xprtsec", Some(modes)) if modes.split(':').any(|mode| mode == "none") => {}

            ("no_acl", None) => return Ok(Some("ACLs are always enforced")),
            ("no_auth_nlm" | "insecure_locks", None) => {
                return Ok(Some("a lock always needs permission"));
            }
            ("nordirplus", None) => return Ok(Some("READDIRPLUS is always served")),
            ("pnfs", None) => return Ok(Some("pNFS is not served")),
            ("security_label", None) => return Ok(Some("labels are not served")),
            ("replicas", Some(_)) => return Ok(Some("clients are told of no other location")),
            ("reexport", Some(_)) => return Ok(Some("handles need no fsid")),

            ("xprtsec", Some(_)) => self.refuse(option, "TLS is not served"),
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
