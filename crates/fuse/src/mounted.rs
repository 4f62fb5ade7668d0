//! The flitfs mounts in the kernel's mount table, and unmounting them.
//!
//! Finding and unmounting a mount sends it no request, since its process may be gone or its server
//! away.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use nix::mount::{MntFlags, umount2};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// A flitfs mount, which any process may have made.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Mounted {
    /// The absolute path of the mount point.
    pub dir: PathBuf,
    /// Its [`Options::source`](crate::Options::source).
    pub source: OsString,
    /// The user who mounted it.
    pub owner: u32,
    /// The file system's device number as `MAJOR:MINOR`, which its bind mounts share.
    pub device: String,
    id: u64,
}

impl Mounted {
    /// The type that the mount table shows.
    pub const TYPE: &str = "fuse.flitfs";

    /// The flitfs mount whose mount point `dir` leads to, if there is one.
    pub fn at(dir: &Path) -> io::Result<Option<Self>> {
        let open =
            |path: &Path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let named = open(dir)?;
        let dir = fs::read_link(format!("/proc/self/fd/{}", named.as_raw_fd()))?;
        // A working directory stays what it was when something is mounted on it.
        let top = open(&dir)?;
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", top.as_raw_fd()))?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
        let id = id.and_then(|id| id.trim().parse().ok());
        let is_it = |mount: &Self| Some(mount.id) == id && mount.dir == dir;
        Ok(Self::all()?.into_iter().find(is_it))
    }

    /// Every mount of this one's file system in this mount namespace, which are itself and its bind
    /// mounts. Once the file system is gone, another can get its device number.
    pub fn with_bind_mounts(&self) -> io::Result<Vec<Self>> {
        let mut mounts = Self::all()?;
        mounts.retain(|mount| mount.device == self.device);
        Ok(mounts)
    }

    /// Whether the mount's process is gone. If it is not, this waits for its server.
    pub fn is_dead(&self) -> bool {
        let usage = rustix::fs::statfs(&self.dir);
        matches!(usage, Err(Errno::NOTCONN | Errno::CONNABORTED))
    }

    /// Unmounts it, or fails with [`io::ErrorKind::ResourceBusy`] if it is in use.
    pub fn unmount(&self) -> io::Result<()> {
        self.remove(MntFlags::empty(), "-u")
    }

    /// Frees the mount point even if the mount is in use, as `umount --lazy` does. Fails if another
    /// mount covers it.
    pub fn detach(&self) -> io::Result<()> {
        if Self::at(&self.dir)?.as_ref() != Some(self) {
            return Err(io::Error::other("another mount is in its place"));
        }
        self.remove(MntFlags::MNT_DETACH, "-uz")
    }

    fn remove(&self, flags: MntFlags, helper_flags: &str) -> io::Result<()> {
        match umount2(&self.dir, flags | MntFlags::UMOUNT_NOFOLLOW) {
            Err(nix::Error::EPERM) => {}
            result => return Ok(result?),
        }
        let helper =
            helper(&self.dir).ok_or_else(|| io::Error::other("fusermount3 is not installed"))?;
        let mut command = Command::new(helper);
        command.args([helper_flags, "--"]).arg(&self.dir);
        let output = command.env("LC_ALL", "C").stdin(Stdio::null()).output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        if output.status.success() {
            Ok(())
        } else if message.trim_end().ends_with("busy") {
            Err(Errno::BUSY.into())
        } else {
            let message = flitfs_client::escape(message.trim_end());
            Err(io::Error::other(message.to_string()))
        }
    }

    fn all() -> io::Result<Vec<Self>> {
        let table = fs::read("/proc/self/mountinfo")?;
        let rows = table.split(|&byte| byte == b'\n');
        Ok(rows.filter_map(Self::parse).collect())
    }

    /// Reads a row of the table (proc_pid_mountinfo(5)), unless it is of another type.
    fn parse(row: &[u8]) -> Option<Self> {
        let fields = Vec::from_iter(row.split(|&byte| byte == b' '));
        let [id, _, device, _, dir, .., kind, source, options] = fields[..] else {
            return None;
        };
        if kind != Self::TYPE.as_bytes() {
            return None;
        }
        let mut options = str::from_utf8(options).ok()?.split(',');
        let owner = options.find_map(|option| option.strip_prefix("user_id="))?;
        Some(Self {
            dir: unescape(dir).into(),
            source: unescape(source),
            owner: owner.parse().ok()?,
            device: str::from_utf8(device).ok()?.to_owned(),
            id: str::from_utf8(id).ok()?.parse().ok()?,
        })
    }
}

/// The set-user-ID program that mounts and unmounts for ordinary users, from where fuser takes it.
/// It is not looked for under `mount_point`.
pub(crate) fn helper(mount_point: &Path) -> Option<PathBuf> {
    if let Some(named) = env::var_os("FUSERMOUNT_PATH") {
        return Some(PathBuf::from(named)).filter(|path| path.is_file());
    }
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    let dirs = Vec::from_iter(env::split_paths(&path).chain(["/sbin".into(), "/bin".into()]));
    let names = ["fusermount3", "fusermount"].into_iter();
    let mut paths = names.flat_map(|name| dirs.iter().map(move |dir| dir.join(name)));
    paths.find(|path| !path.starts_with(mount_point) && path.is_file())
}

/// The table has a backslash and three octal digits for a backslash or white space.
fn unescape(field: &[u8]) -> OsString {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_of_the_mount_table_is_unescaped() {
        let row = br"61 2 0:52 / /a\040b\134 rw shared:1 - fuse.flitfs nfs://h/x\040y rw,user_id=7";
        let mount = Mounted::parse(row).unwrap();
        assert_eq!(mount.dir, Path::new(r"/a b\"));
        assert_eq!(mount.source, "nfs://h/x y");
        assert_eq!((mount.id, mount.owner, &*mount.device), (61, 7, "0:52"));
        let other = b"61 2 0:52 / /a rw - fuse.sshfs fuse.flitfs rw,user_id=7";
        assert_eq!(Mounted::parse(other), None);
    }
}
