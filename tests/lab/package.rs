//! The Debian package and what it holds, judged by dpkg, systemd and Prometheus's own tools.

use crate::harness::in_namespaces;

lab_tests! {
    fn the_package_serves_as_its_unit_says() {
        in_namespaces(script!("package"));
    }
}
