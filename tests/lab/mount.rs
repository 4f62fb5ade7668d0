//! `flitfs mount` of other projects' servers, beside a local directory.

use crate::harness::{FLITFS, Lab, Link, PROJECT};
use crate::peers::with_ganesha;

lab_tests! {
    fn programs_work_on_nfsd_over_rdma_on_v3() { programs_work_on_nfsd("3") }
    fn programs_work_on_nfsd_over_rdma_on_v4() { programs_work_on_nfsd("4.2") }

    fn programs_work_on_ganesha() {
        with_ganesha(&format!(
            "{}
            url=nfs://127.0.0.1:12049/run/bench/export version=3 mount_workload --mount-port 12048
            # Ganesha has no extended attributes here, and a hole at a file's end counts as data.
            url=nfs://127.0.0.1:12049/bench version=4.2 lacks=v42_ mount_workload",
            script!("mount-workload")
        ));
    }
}

fn programs_work_on_nfsd(version: &str) {
    let lab = Lab::take(Link::ROCE);
    lab.on_host(&format!(
        "cd {scratch:?}; FLITFS={FLITFS} PROJECT={PROJECT}\n{}
        on_server() {{ {PROJECT}/lab/lab guest \"cd /export; $1\"; }}
        url={url} version={version} mount_workload --transport roce",
        script!("mount-workload"),
        scratch = lab.scratch(),
        url = lab.url("/export"),
    ));
}
