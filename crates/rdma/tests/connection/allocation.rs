//! Once its queues and pools have grown, a connection moves packets without the allocator.

use allocation_counter::measure;

use super::*;

/// Counts what both ends and their drivers allocate, over real sockets, while 1 MiB crosses each way.
fn allocations_in_steady_state(subject: Subject) -> u64 {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let (mut a, mut b) = runtime.block_on(async {
        let (mut a, mut b) = subject.listen(1).connect().await;
        assert_alive(&mut a, &mut b).await;
        (a, b)
    });
    let data = pattern(LEN);
    let source = b.expose_readable(data.clone()).unwrap();
    let target = b.expose_deferred(LEN).unwrap();
    // The runtime allocates each time that it is entered.
    let entry = measure(|| runtime.block_on(tokio::task::yield_now())).count_total;
    let mut round = || {
        let parts = vec![(0, source)];
        let mut read = None;
        let counted = measure(|| {
            a.write(data.clone(), target);
            a.read(1, a.pool().take(LEN), parts);
            read = Some(runtime.block_on(next(&mut a)));
        });
        assert!(matches!(read, Some(Ok(Completion::Read { buffer, .. })) if *buffer == data));
        counted.count_total - entry
    };
    // A queue still grows now and then, when timing first makes it longer. What each packet, batch
    // or transfer allocated would show in every round.
    (0..12).map(|_| round()).min().unwrap()
}

const LEN: usize = 1 << 20;

#[test]
fn roce_allocates_nothing() {
    assert_eq!(
        allocations_in_steady_state(Subject::At(Provider::Roce, "127.0.0.1")),
        0
    );
}

#[test]
fn iwarp_allocates_nothing() {
    assert_eq!(
        allocations_in_steady_state(Subject::At(Provider::Iwarp, "127.0.0.1")),
        0
    );
}

#[test]
fn omni_path_allocates_nothing() {
    let plain = Subject::Opa("127.0.0.1", [0xC000, 2]);
    assert_eq!(allocations_in_steady_state(plain), 0);
}

#[test]
fn tid_rdma_allocates_only_the_list_of_each_segment() {
    // A segment's list is allocated once as entries, and once as wire words at each end.
    const SEGMENTS: u64 = 2 * LEN as u64 / (256 << 10);
    assert!(allocations_in_steady_state(Subject::Opa("127.0.0.1", [1, 2])) <= 3 * SEGMENTS);
}
