//! Mounts by the guest's kernel.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;
use std::{fs, thread};

use super::{Lab, User};

/// An NFS mount on the guest's `/mnt`.
pub(crate) struct Mount<'a> {
    lab: &'a Lab,
    command: String,
}

impl<'a> Mount<'a> {
    /// Mounts the guest's own nfsd over NFSv3, to compare flitfs with.
    pub(crate) fn nfsd(lab: &'a Lab) -> Self {
        Self::nfsd_with(lab, &lab.link.v3_options())
    }

    /// Without a `vers` in `options`, this is NFSv4.2.
    pub(crate) fn nfsd_with(lab: &'a Lab, options: &str) -> Self {
        let source = format!("{}:/export", lab.link.bracket(lab.link.guest()));
        Self::new(lab, &source, options)
    }

    pub(super) fn new(lab: &'a Lab, source: &str, options: &str) -> Self {
        let link = lab.link.mount_options();
        let command = format!("mount -t nfs -o {link},retry=0,{options} '{source}' /mnt");
        lab.run(&command);
        Self { lab, command }
    }

    /// Makes the kernel forget all that it has cached.
    pub(crate) fn remount(&self) {
        self.lab.run(&format!("umount /mnt; {}", self.command));
    }

    /// Runs `script` in the mounted directory, and returns all that it printed.
    #[track_caller]
    pub(crate) fn run(&self, user: User, script: &str) -> String {
        self.lab.run_as(user, &format!("cd /mnt\n{script}"))
    }

    /// Runs `script`, and calls `on_host` while the script waits in `pause` with its files open.
    pub(crate) fn run_with_pause(&self, user: User, script: &str, on_host: impl FnOnce()) {
        let paused = self.lab.share().join("paused");
        thread::scope(|scope| {
            let guest = scope.spawn(|| self.run(user, script));
            // `lab guest` limits the script's time, which may be longer than that of `wait_until`.
            while !paused.exists() {
                assert!(!guest.is_finished(), "the script ended before its pause");
                thread::sleep(Duration::from_millis(50));
            }
            // The scope waits for the script, even if `on_host` fails.
            let outcome = panic::catch_unwind(AssertUnwindSafe(on_host));
            fs::remove_file(&paused).unwrap();
            outcome.unwrap_or_else(|failure| panic::resume_unwind(failure));
        });
    }
}

impl Drop for Mount<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.lab.run("umount /mnt");
        }
    }
}
