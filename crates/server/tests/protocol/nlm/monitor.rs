//! Clients that reboot, with and without a statd beside the server.

use flitfs_nfs::nlm::{self, Status, StatusChanged};
use flitfs_nfs::{Request, nsm};
use flitfs_rpc::Refusal;
use flitfs_server::Transport;
use flitfs_test_support::wait_until;

use super::host::*;
use crate::harness::{Client, builder, procedure};
use crate::v4::harness::block_on;

#[test]
fn a_host_that_reboots_loses_its_locks_and_a_waiter_gets_them() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let ([mut a, b], file) = (site.hosts(transport), site.file);
        assert_eq!(a.lock(file, ALL), Status::GRANTED);
        assert_eq!(b.lock_blocking(file, ALL), Status::BLOCKED);
        a.reboot();
        a.notify("another name of it", a.state);
        assert_eq!(b.granted(), ALL);
    }
}

#[test]
fn a_notice_about_another_host_is_believed_only_if_that_host_confirms_it() {
    let site = Site::new();
    let ([mut a, b], file) = (site.hosts(Transport::Udp), site.file);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    // Checks run one after another, so the first is over when the second begins.
    for checks in 1..=2 {
        b.notify(&a.name, 99);
        wait_until(|| a.services.answers.lock().stat_calls == checks);
    }
    assert_eq!(b.lock(file, ALL), Status::DENIED);
    a.reboot();
    b.notify(&a.name, a.state);
    wait_until(|| b.lock(file, ALL) == Status::GRANTED);
}

#[test]
fn of_the_machines_behind_one_address_only_the_one_that_is_named_loses_its_locks() {
    let site = Site::new();
    let ([mut shared, other], file) = (site.hosts(Transport::Tcp), site.file);
    for (at, name) in [(0, "first.example"), (1, "second.example")] {
        shared.name = name.into();
        assert_eq!(shared.lock(file, (at, 1)), Status::GRANTED);
    }
    // The monitor at the address is that of a gateway, which has a state of its own.
    shared.services.answers.lock().nsm_state = 77;
    shared.notify("first.example", 3);
    assert_eq!(other.holder(file, (0, 1)), None);
    // sm-notify repeats its notice without the domain, and a machine without locks sends one too.
    for (name, checks) in [("first", 1), ("third.example", 2)] {
        shared.notify(name, 3);
        assert!(other.holder(file, (1, 1)).is_some());
        wait_until(|| shared.services.answers.lock().stat_calls == checks);
    }
    assert!(other.holder(file, (1, 1)).is_some());
}

#[test]
fn a_notice_under_another_name_is_confirmed_by_a_monitor_that_starts_later() {
    let site = Site::new();
    let ([mut a, b], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    let ports = std::mem::take(&mut a.services.answers.lock().ports);
    a.reboot();
    a.notify("another name of it", a.state);
    // The monitor is looked for on both transports.
    wait_until(|| a.services.answers.lock().lookups >= 2);
    assert_eq!(b.lock(file, ALL), Status::DENIED);
    a.services.answers.lock().ports = ports;
    wait_until(|| b.lock(file, ALL) == Status::GRANTED);
}

#[test]
fn a_notice_that_comes_after_the_first_new_lock_leaves_that_lock_alone() {
    let site = Site::new();
    let ([mut a, b], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.lock(file, (0, 1)), Status::GRANTED);
    a.reboot();
    assert_eq!(a.lock(file, (1, 1)), Status::GRANTED);
    a.notify(&a.name, a.state);
    assert_eq!(b.holder(file, (0, 1)), None);
    assert!(b.holder(file, (1, 1)).is_some());
}

#[test]
#[ignore = "needs root, to bind a privileged port"]
fn an_ordinary_user_cannot_announce_the_reboot_of_a_host_whose_kernel_has_locks() {
    let site = Site::new();
    let ([mut a, b], file) = (site.hosts(Transport::Udp), site.file);
    let mut ports = 700..1024;
    ports
        .find_map(|port| a.reconnect(&site.server, port))
        .unwrap();
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    a.reconnect(&site.server, 0).unwrap();
    for checks in 1..=2 {
        a.notify(&a.name, 99);
        wait_until(|| a.services.answers.lock().stat_calls == checks);
    }
    assert_eq!(b.lock(file, ALL), Status::DENIED);
    ports
        .find_map(|port| a.reconnect(&site.server, port))
        .unwrap();
    a.notify(&a.name, 99);
    assert_eq!(b.lock(file, ALL), Status::GRANTED);
}

#[test]
fn a_silent_host_keeps_its_locks_and_one_without_any_is_forgotten() {
    let site = Site::with(builder().lease_seconds(1.try_into().unwrap()));
    let ([silent, idle], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(silent.lock(file, ALL), Status::GRANTED);
    assert_eq!(idle.lock(file, ALL), Status::DENIED);
    wait_until(|| {
        let clients = block_on(site.server.admin().status()).unwrap().clients;
        clients.iter().all(|it| it.name != idle.name.as_bytes())
    });
    assert_eq!(idle.lock(file, ALL), Status::DENIED);
}

#[test]
fn this_machines_own_mounts_are_told_that_no_statd_is_running() {
    let site = Site::new();
    let refusal = Client::connect(&site.server).raw(procedure::<nsm::Null>(), &());
    assert_eq!(refusal, Err(Refusal::ProgramUnavailable));
}

#[test]
fn a_statd_that_starts_later_monitors_the_hosts_and_only_its_callback_is_believed() {
    let site = Site::new();
    let ([mut a], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    let statd = &site.network.server_host;
    statd.answers.lock().ports = [
        (nlm::PROGRAM, site.server.ports().mount_udp),
        (nsm::PROGRAM, statd.port),
    ]
    .into();
    let nsm::Monitor { id, private } = statd.expect(nsm::PROGRAM, nsm::Monitor::NUMBER);
    assert_eq!(id.host.0, b"127.0.0.2");
    assert_eq!(
        (id.program, id.procedure),
        (nlm::PROGRAM, StatusChanged::NUMBER)
    );

    let call_back = |state, private| {
        Client::connect(&site.server).request(StatusChanged {
            host: id.host,
            state,
            private,
        });
    };
    let holds_lock = || {
        let clients = block_on(site.server.admin().status()).unwrap().clients;
        clients.iter().any(|client| !client.held.is_empty())
    };
    // Anybody can make statd call back, so the host is asked too.
    for checks in 1..=2 {
        call_back(99, [0; 16]);
        call_back(99, private);
        wait_until(|| a.services.answers.lock().stat_calls == checks);
    }
    assert!(holds_lock());
    a.reboot();
    call_back(a.state, private);
    wait_until(|| !holds_lock());
    assert_eq!(id, statd.expect(nsm::PROGRAM, nsm::Unmonitor::NUMBER));
}
