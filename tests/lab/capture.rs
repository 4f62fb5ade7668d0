//! Wireshark reads what `--capture` writes.

use std::path::Path;

use crate::harness::{FLITFS, on_loopback_as_user};

lab_tests! {
    fn tshark_decodes_roce() { decodes("roce", "127.0.0.1", "infiniband") }
    fn tshark_decodes_iwarp() { decodes("iwarp", "127.0.0.1", "iwarp_ddp_rdmap") }
    fn tshark_decodes_iwarp_over_ipv6() { decodes("iwarp", "[::1]", "iwarp_ddp_rdmap") }
    fn tshark_decodes_tcp() { decodes("tcp", "127.0.0.1", "tcp") }
    fn tshark_decodes_omni_path() { on_loopback_as_user(Path::new(FLITFS), script!("capture_opa")) }
}

/// Captures a copy at both ends, and looks for its NFS calls on top of `layer`.
fn decodes(transport: &str, host: &str, layer: &str) {
    let variables = format!("transport={transport} host='{host}' layer={layer}");
    on_loopback_as_user(
        Path::new(FLITFS),
        &format!("{variables}\n{}", script!("capture")),
    );
}
