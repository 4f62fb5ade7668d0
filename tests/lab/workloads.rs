//! Copies, a long symlink, git and a large listing as one workload, to run on each kind of mount.
//! Mounts whose calls are signed or encrypted are slow in the guest, and get a shorter one.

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

/// Writes the files that [`run_briefly`] copies and lists into `export`.
pub(crate) fn write_brief_originals(export: &Path) {
    for size in BRIEF_SIZES {
        write_pattern(&export.join(format!("original/{size}")), size);
    }
    for entry in 0..300 {
        write_pattern(&export.join(format!("large/{entry:0100}")), 0);
    }
}

/// Each length of padding, both sides of the inline threshold, and more than one call can carry.
pub(crate) const BRIEF_SIZES: [usize; 8] = [0, 1, 2, 3, 3901, 4094, 65_539, (1 << 20) + 4097];

/// Copies and lists as the ordinary user, who must own the copies. `locally` is as for [`run`].
pub(crate) fn run_briefly(mount: &Mount<'_>, locally: impl Fn(&str) -> String) {
    locally("rm -rf buffered direct");
    let describe = "diff -r original buffered; diff -r original direct
        stat -c %u:%g buffered direct/1; ls -f large | sort | md5sum";
    // The direct copies are not in the guest's cache, so reading them tests the way back.
    let seen = mount.run(
        User::Ordinary,
        &format!("{}\n{describe}", script!("copy-sizes")),
    );
    assert!(seen.starts_with("1000:1000\n1000:1000\n"), "{seen}");
    assert_eq!(seen, locally(describe));
}

/// Takes a lock, which the server's kernel must show while it is held and not afterwards.
pub(crate) fn lock(mount: &Mount<'_>, locally: impl Fn(&str) -> String) {
    let is_locked = r#"grep -q " WRITE .*:$(stat -c %i locked) 0 EOF" /proc/locks"#;
    let script = "exec 3<>locked; flock 3; pause";
    mount.run_with_pause(User::Ordinary, script, || _ = locally(is_locked));
    locally(&format!("is_free() {{ ! {is_locked}; }}; await is_free"));
}
