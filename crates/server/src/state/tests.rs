use flitfs_fs::MemoryFs;
use flitfs_nfs::v4::Stateid;
use futures_util::FutureExt;

use super::*;
use crate::export::RequestContext;
use crate::export::tests::TestExport;

const LEASE: Duration = Duration::from_secs(90);
const TICK: Duration = Duration::from_secs(1);
const HOST: [u8; 4] = [192, 0, 2, 1];

/// A state whose leases are swept by the test, and not by the reaper.
struct Fixture {
    state: State,
    now: Instant,
}

impl Fixture {
    fn new() -> Self {
        let state = State::new(LEASE, None).unwrap();
        let now = state.now();
        Self { state, now }
    }

    fn join(&self, id: ClientId, host: [u8; 4]) -> Arc<Client> {
        let name = ClientName {
            server: ServerOwner::Main,
            owner: id.to_be_bytes().into(),
            principal: super::PrincipalId::Anonymous,
        };
        let client = Arc::new(Client::new(id, name, host.into(), Arc::new(Unreachable)));
        self.state.start_lease(&client);
        client
    }

    /// Pauses [`HOST`] from half way between two sweeps.
    fn pause(&self) -> Pause {
        self.state.pauses.begin(HOST.into(), self.now + TICK / 2)
    }

    /// Delegates a new file to `client`, and recalls it.
    async fn recall_from(&self, client: &Arc<Client>, request: &RequestContext<'_>) -> Stateid {
        let state = &self.state;
        let file = request.make(&client.id.to_string(), 0o644).await;
        let opening = OpenRequest {
            client,
            owner: b"",
            file: file.id,
            share: Share::READ,
        };
        let access = opening.share.access();
        let authorized = AuthorizedFile::open(request, &file, access, false)
            .await
            .unwrap();
        let _reservation = state.reserve_share(&opening).await.unwrap();
        let delegated = state.delegate(request, client, &file, authorized, async { true });
        let stateid = delegated.await.ok().unwrap();
        assert!(state.recall(&file.id));
        stateid
    }

    fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_secs() {
            self.now += TICK;
            self.state.sweep(self.now, TICK);
        }
    }
}

#[test]
fn a_lease_stands_still_while_the_calls_of_its_host_are_not_read() {
    let mut fixture = Fixture::new();
    let paused = fixture.join(1, HOST);
    let other = fixture.join(2, [192, 0, 2, 2]);
    fixture.pass(LEASE / 2);
    let pause = fixture.pause();
    fixture.pass(LEASE * 3);
    assert!(paused.lease.is_valid() && other.lease.has_ended());
    drop(pause);
    fixture.pass(LEASE / 2);
    assert!(paused.lease.is_valid());
    fixture.pass(TICK);
    assert!(paused.lease.has_ended());
}

#[tokio::test]
async fn the_time_to_return_a_delegation_stands_still_while_the_calls_of_its_host_are_not_read() {
    let mut fixture = Fixture::new();
    let export = TestExport::new(MemoryFs::new());
    let paused = fixture.join(1, HOST);
    let other = fixture.join(2, [192, 0, 2, 2]);
    let delegation = fixture.recall_from(&paused, &export.request(0)).await;
    fixture.recall_from(&other, &export.request(0)).await;
    fixture.pass(LEASE / 2);
    let pause = fixture.pause();
    fixture.pass(LEASE * 3);
    drop(pause);
    fixture.pass(LEASE / 3);
    fixture.state.revoke_overdue(fixture.now).await;
    assert!(other.has_revoked() && !paused.has_revoked());
    fixture.pass(LEASE / 3);
    fixture.state.revoke_overdue(fixture.now).await;
    let tested = fixture.state.stateids().test(paused.id, delegation);
    assert_eq!(tested, Err(Error::Revoked));
}

#[test]
fn short_pauses_do_not_keep_a_silent_client_alive_even_if_they_overlap() {
    let mut fixture = Fixture::new();
    let client = fixture.join(1, HOST);
    let mut pause = fixture.pause();
    for _ in 0..LEASE.as_secs() + 2 {
        fixture.pass(TICK);
        drop(std::mem::replace(&mut pause, fixture.pause()));
    }
    assert!(client.lease.has_ended());
}

#[test]
fn the_longest_silent_courtesy_client_is_evicted_first() {
    let fixture = Fixture::new();
    let clients = [1, 2, 3].map(|id| fixture.join(id, HOST));
    for (client, silence) in clients.iter().zip([LEASE * 2, LEASE * 3, LEASE]) {
        client.lease.sweep(TICK, LEASE, || false);
        client.lease.sweep(silence, LEASE, || false);
    }
    fixture.state.list_courtesy_clients();
    let evict = || fixture.state.evict_for_limit(limits::CLIENTS, HOST.into());
    let evicted = [(); 3].map(|()| evict().map(|client| client.id));
    assert_eq!(evicted, [Some(2), Some(1), None]);
}

#[test]
fn a_client_that_holds_nothing_comes_and_goes_although_the_state_directory_has_stalled() {
    let fixture = Fixture::new();
    let client = fixture.join(1, HOST);
    let recovery = &fixture.state.recovery;
    let _stall = recovery.stall();
    let complete = || recovery.complete(&client).now_or_never();
    assert_eq!(complete(), Some(Ok(())));
    assert_eq!(complete(), Some(Err(Error::CompleteAlready)));
    fixture.state.end_client(&client);
    assert_eq!(
        recovery.wait_until_removed(&client).now_or_never(),
        Some(())
    );
}

#[tokio::test]
async fn a_client_that_has_had_a_record_ends_only_once_the_state_directory_answers() {
    let fixture = Fixture::new();
    let client = fixture.join(1, HOST);
    let recovery = &fixture.state.recovery;
    recovery.complete(&client).await.unwrap();
    recovery.raise_record(&client, ReclaimLevel::Opens).await;
    let stall = recovery.stall();
    fixture.state.end_client(&client);
    assert_eq!(recovery.wait_until_removed(&client).now_or_never(), None);
    drop(stall);
    recovery.wait_until_removed(&client).await;
}

#[test]
fn stopping_gives_up_on_a_stalled_state_directory() {
    let fixture = Fixture::new();
    fixture.join(1, HOST);
    let _stall = fixture.state.recovery.stall();
    fixture.state.stop(|| {});
    assert!(!fixture.state.recovery.flush(Duration::ZERO));
}
