//! flitfs against other implementations, above all a real Linux kernel. `lab/test` runs these
//! tests, and docs/internals/testing.md describes the lab.

/// Declares lab tests, which a plain `cargo test` lists as ignored.
macro_rules! lab_tests {
    ($($(#[$attribute:meta])* fn $name:ident() $body:block)+) => {$(
        $(#[$attribute])*
        #[test]
        #[ignore = "needs root and the lab; run lab/test"]
        fn $name() $body
    )+};
}

/// Makes one test for each link out of each function that takes a `Link`. Guest time is scarce,
/// so each function names the iWARP and IPv6 links that it is worth running on.
macro_rules! on_every_link {
    ($($test:ident $(+ $name:ident: $link:ident)*),+) => {$(
        mod $test {
            use crate::harness::Link;

            lab_tests! {
                fn roce_mtu_1500() { super::$test(Link::ROCE_MTU_1500) }
                fn roce_mtu_9000() { super::$test(Link::ROCE) }
                fn tcp() { super::$test(Link::TCP) }
                $(fn $name() { super::$test(Link::$link) })*
            }
        }
    )+};
}

/// The text of a shell script in `scripts/`.
macro_rules! script {
    ($name:literal) => {
        include_str!(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/lab/scripts/",
            $name,
            ".sh"
        ))
    };
}

mod acls;
mod beside_nfsd;
mod capture;
mod client_handles;
mod client_open;
mod client_v4;
mod conformance;
mod delegations;
mod devices;
mod durability;
mod exports;
mod file_systems;
mod handles;
mod harness;
mod install;
mod interop;
mod isolation;
mod kerberos;
mod kernel_client;
mod kernel_client_v4;
mod kernel_server;
mod libnfs;
mod locks;
mod mount;
mod nlm;
mod package;
mod padding;
mod peers;
mod probe;
mod secure;
mod tls;
mod verbs;
mod workloads;
