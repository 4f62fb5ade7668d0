//! Linux gets read delegations, and gives them back when the server calls it over the backchannel.

use crate::harness::{Checked, Lab, Link, Server, User, host_script};

lab_tests! {
    fn recalls_reach_linux_over_roce() { recalls_reach_linux(Link::ROCE, "infiniband") }
    fn recalls_reach_linux_over_iwarp() { recalls_reach_linux(Link::IWARP, "iwarp_ddp_rdmap") }
    fn recalls_reach_linux_over_tcp() { recalls_reach_linux(Link::TCP, "tcp") }
}

/// Defines `is_delegated FILE` and `is_returned FILE`, for a script in the exported directory.
pub(crate) const LEASES: &str = r#"
    is_delegated() { grep -q "LEASE.*:$(stat -c %i "$1") " /proc/locks; }
    is_returned() { ! is_delegated "$1"; }
"#;

const FILES: [&str; 5] = ["written", "renamed", "closed", "removed", "by-v3"];

/// `layer` is what must lie beneath the callbacks in the capture.
fn recalls_reach_linux(link: Link, layer: &str) {
    let lab = Lab::take(link);
    let server = Server::start_with(&lab, User::Ordinary, "--capture server.pcap");
    let export = server.export();
    let files = FILES.join(" ");
    let locally = |script: &str| host_script(&export, &format!("{LEASES}{script}"));
    locally(&format!("echo old | tee {files}; chown 1000:1000 *"));
    let mount = server.mount_with("");
    mount.run(User::Ordinary, &format!("cat {files}"));
    locally(&format!("for file in {files}; do is_delegated $file; done"));
    let status = lab
        .flitfs_as(User::Root)
        .args(["status", "--state-dir", "state"])
        .succeeds();
    for file in FILES {
        let expected = format!("  delegation: /{file} (read)\n");
        assert!(status.contains(&expected), "{status}");
    }

    // The writer waits for the delegation to come back; the others do not.
    locally(
        "echo new >written; mv renamed moved; chmod 0 closed; ln removed ../link; rm removed
        for file in written moved closed ../link; do await is_returned $file; done
        is_delegated by-v3",
    );
    server.through_v3("echo new >by-v3");
    locally("is_returned by-v3");
    // With a delegation, Linux would answer all this from its cache.
    let seen = mount.run(
        User::Ordinary,
        "cat written by-v3; cat renamed closed removed || true",
    );
    assert!(
        seen.starts_with("new\nnew\n") && !seen.contains("old"),
        "{seen}"
    );

    let count = |filter: &str| {
        let script = format!("tshark -r server.pcap -2 -Y '{layer} && {filter}' | wc -l");
        host_script(lab.scratch(), &script)
            .trim()
            .parse::<usize>()
            .unwrap()
    };
    let answered = "rpc.msgtyp == 1 && !(nfs.nfsstat4 > 0)";
    assert!(
        count("nfs.cb.operation == 4 && rpc.msgtyp == 0") >= FILES.len(),
        "CB_RECALL"
    );
    assert!(
        count(&format!("nfs.cb.operation == 4 && {answered}")) >= FILES.len(),
        "its reply"
    );
    assert!(
        count("nfs.opcode == 8 && rpc.msgtyp == 0") >= FILES.len(),
        "DELEGRETURN"
    );
}
