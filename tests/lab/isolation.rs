//! Linux goes on using a healthy export while it writes to a frozen one of the same server, in
//! NFSv3 and 4.2 over TCP and RoCE.

use crate::harness::Step::{Client, Server};
use crate::harness::{Case, Lab, Link};

lab_tests! {
    fn writes_beyond_the_memory_budget_hold_up_no_other_mount() {
        let lab = Lab::take(Link::ROCE);
        let ours = working_mounts(64 * 1024, 6 * 1024, 60, |case| case.with_flitfs(&lab));
        assert_eq!(ours, MOUNT_TYPES);
    }

    fn writes_that_fill_slots_and_credits_hold_up_no_more_mounts_than_with_nfsd() {
        let lab = Lab::take(Link::ROCE);
        // The frozen export takes all of nfsd's threads, so a longer wait would only cost time.
        let theirs = working_mounts(4096, 512, 10, |case| case.with_nfsd(&lab));
        let ours = working_mounts(4096, 512, 60, |case| case.with_flitfs(&lab));
        assert_eq!(ours, MOUNT_TYPES, "with nfsd, {theirs} got through");
        println!("healthy mounts that worked: {ours}, and {theirs} with nfsd");
    }
}

/// Has each type of mount write a file of `kib` KiB to the frozen export, in calls of `wsize`
/// bytes, and checks those files after the thaw. Returns how many types could use the healthy
/// export within `seconds` during the freeze. `run` runs the case on one of the servers.
fn working_mounts(wsize: usize, kib: usize, seconds: u32, run: impl Fn(&Case) -> String) -> usize {
    let in_guest = |command: &str| format!("{}\n{command}", script!("frozen-export"));
    let printed = run(&Case {
        exports: "/srv/frozen *(rw,insecure,no_subtree_check,no_root_squash,fsid=7)\n\
                  /srv/healthy *(rw,insecure,no_subtree_check,no_root_squash,fsid=8)",
        prepare: "cd /srv; mkdir frozen healthy
            mkfs.ext4 -q image 64M >/dev/null
            mount -o loop image frozen",
        options: "--memory 16M",
        steps: &[
            Client(&in_guest(&format!("mount_all {wsize} {kib}"))),
            Server("fsfreeze --freeze /srv/frozen"),
            Client(&in_guest(&format!("write_and_use_healthy {seconds}"))),
            Server("fsfreeze --unfreeze /srv/frozen"),
            Client(&in_guest("finish")),
            Server("for file in /srv/frozen/?; do md5sum <$file; done"),
        ],
    });
    let (summary, sums) = printed.split_once('\n').unwrap();
    // The guest prints the source's checksum, and the server that of each copy.
    let source_sum = sums.split_inclusive('\n').next().unwrap();
    assert_eq!(sums, source_sum.repeat(1 + MOUNT_TYPES), "{printed}");
    let used = summary.strip_prefix("while frozen: ");
    let used = used.and_then(|rest| rest.strip_suffix(" used, 0 written"));
    used.expect(&printed).parse().unwrap()
}

/// The number of `mount_types` in the script.
const MOUNT_TYPES: usize = 4;
