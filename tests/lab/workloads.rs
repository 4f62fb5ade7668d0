//! Copies, a long symlink, git and a large listing as one workload, to run on each kind of mount.

use std::path::Path;

use crate::harness::{Mount, User, write_pattern};
use crate::kernel_client;

/// Writes the files that [`run`] copies into `original`.
pub(crate) fn write_originals(original: &Path) {
    // Of the sizes around the inline threshold, every 21st is enough to cover each length of
    // padding.
    let is_skipped = |size: &usize| (3000..4000).contains(size) && !size.is_multiple_of(21);
    for size in kernel_client::file_sizes().filter(|size| !is_skipped(size)) {
        write_pattern(&original.join(size.to_string()), size);
    }
}

/// Needs a new mount, and `original/` and `large/` in the export. `locally` runs a script in the
/// exported directory itself.
pub(crate) fn run(mount: &Mount<'_>, locally: impl Fn(&str) -> String) {
    // The last run's files are removed first and not at the end, where the recalls would race with
    // the unmount. Linux 6.12 deadlocks if its callback thread is the last to let go of a server.
    locally("rm -rf buffered direct link repository");
    let target: String = ('a'..='y').chain(['/']).cycle().take(4093).collect();
    let (copy, git) = (script!("copy-sizes"), script!("git"));
    mount.run(
        User::Ordinary,
        &format!("ln -s {target} link\n{copy}\n{git}"),
    );

    mount.remount();
    let describe = "diff -r original buffered; diff -r original direct; readlink link
        ls -f large | sort | md5sum";
    let seen = mount.run(User::Ordinary, describe);
    assert!(seen.starts_with(&target), "{seen}");
    assert_eq!(seen, locally(describe));
    mount.run(User::Ordinary, "git -C repository fsck --strict");
}
