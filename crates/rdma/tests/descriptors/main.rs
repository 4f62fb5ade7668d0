//! What a listener takes from the budget of descriptors. Counting them needs a process of its own.

use std::net::Ipv4Addr;

use flitfs_rdma::{Config, Listener, Provider};
use flitfs_runtime::{EventLoops, descriptors};

#[test]
fn the_descriptors_that_grow_with_the_cores_are_in_the_budget() {
    let uncounted = |cores| {
        let loops = EventLoops::start(cores).unwrap();
        let config = Config {
            udp_port: 0,
            ..Config::default()
        };
        let addr = (Ipv4Addr::LOCALHOST, 0).into();
        let _listener = Listener::bind(Provider::Roce, addr, &config, loops.handles()).unwrap();
        let open = std::fs::read_dir("/proc/self/fd").unwrap().count();
        open.saturating_sub(descriptors().used())
    };
    let with_one = uncounted(1);
    assert!(uncounted(32) <= with_one);
}
