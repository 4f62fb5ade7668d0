use flitfs_nfs::v4::{BackchannelCtl, Channel};

use super::*;
use crate::state::{ServerOwner, Unreachable};

const LEASE: Duration = Duration::from_secs(90);
const SECOND: Duration = Duration::from_secs(1);

struct Fixture {
    clients: ClientTable,
    host: u8,
    now: Instant,
}

fn root() -> Principal {
    Principal::Sys(flitfs_rpc::SysCredential {
        uid: 0,
        gid: 0,
        groups: Default::default(),
    })
}

fn name(owner: &str, uid: u32) -> ClientName {
    ClientName {
        server: ServerOwner::Main,
        owner: owner.as_bytes().into(),
        principal: PrincipalId::Uid(uid),
    }
}

fn request(client: ClientId, sequence: u32) -> CreateSession<'static> {
    let channel = Channel {
        header_pad_bytes: 0,
        request_bytes_max: 8192,
        response_bytes_max: 8192,
        cached_bytes_max: 8192,
        operations_max: 8,
        slots: 1000,
        rdma_ird: None,
    };
    CreateSession {
        client,
        sequence,
        flags: 0,
        fore: channel,
        back: channel,
        callbacks: BackchannelCtl {
            program: 0,
            security: Vec::new(),
        },
    }
}

impl Fixture {
    fn new() -> Self {
        Self {
            clients: ClientTable::new([7; 16], LEASE, Arc::new(Unreachable)),
            host: 0,
            now: Instant::now(),
        }
    }

    fn exchange(&mut self, owner: &str, uid: u32, run: u8) -> Result<ClientId, Status> {
        let name = name(owner, uid);
        let host = [192, 0, 2, self.host].into();
        let exchanged = self.clients.exchange(
            name,
            StateProtection::None,
            [run; 8],
            host,
            |_| false,
            self.now,
        )?;
        Ok(exchanged.id)
    }

    fn create(&mut self, id: ClientId, sequence: u32) -> Result<CreateSessionOk, Status> {
        let request = request(id, sequence);
        let created = self.clients.create_session(&request, &root(), 1, self.now);
        Ok(created.map_err(|failure| failure.status())?.0)
    }

    fn join(&mut self, owner: &str) -> Arc<Session> {
        let id = self.exchange(owner, 0, 1).unwrap();
        let created = self.create(id, 1).unwrap();
        self.clients.session(&created.session).unwrap()
    }
}

#[test]
fn an_unconfirmed_record_is_replaced_and_a_confirmed_one_repeated() {
    let mut fixture = Fixture::new();
    let first = fixture.exchange("a", 0, 1).unwrap();
    let session = fixture.join("a");
    assert_eq!(fixture.create(first, 1), Err(Status::STALE_CLIENTID));
    assert_eq!(fixture.exchange("a", 0, 1), Ok(session.client.id));
}

#[test]
fn a_restarted_client_replaces_itself_only_once_it_has_a_session() {
    let mut fixture = Fixture::new();
    let old = fixture.join("a");
    let new = fixture.exchange("a", 0, 2).unwrap();
    assert!(fixture.clients.session(&old.id).is_ok());
    let created = fixture
        .clients
        .create_session(&request(new, 1), &root(), 1, fixture.now);
    assert_eq!(created.unwrap().1.unwrap().id, old.client.id);
    assert!(fixture.clients.session(&old.id).is_err());
    assert_eq!(fixture.exchange("a", 0, 2), Ok(new));
}

#[test]
fn another_user_takes_over_a_client_name_only_when_it_is_idle() {
    let mut fixture = Fixture::new();
    let session = fixture.join("a");
    assert_eq!(fixture.exchange("a", 1, 1), Err(Status::CLID_INUSE));
    fixture.clients.destroy_session(&session, None).unwrap();
    let host = [192, 0, 2, 0].into();
    let holding = fixture.clients.exchange(
        name("a", 1),
        StateProtection::None,
        [1; 8],
        host,
        |_| true,
        fixture.now,
    );
    assert_eq!(holding.err(), Some(Status::CLID_INUSE));
    let id = fixture.exchange("a", 1, 1).unwrap();
    assert_eq!(
        fixture.create(session.client.id, 2),
        Err(Status::STALE_CLIENTID)
    );
    assert_eq!(fixture.create(id, 1), Err(Status::CLID_INUSE));
}

#[test]
fn an_update_must_match_a_confirmed_record() {
    let mut fixture = Fixture::new();
    fixture.join("a");
    fixture.exchange("b", 0, 1).unwrap();
    let update = |owner, uid, run| fixture.clients.update(&name(owner, uid), [run; 8]).err();
    assert_eq!(update("a", 0, 1), None);
    assert_eq!(update("a", 1, 1), Some(Status::PERM));
    assert_eq!(update("a", 0, 2), Some(Status::NOT_SAME));
    assert_eq!(update("b", 0, 1), Some(Status::NOENT));
}

#[test]
fn create_session_runs_once_for_each_sequence_id() {
    let mut fixture = Fixture::new();
    let id = fixture.exchange("a", 0, 1).unwrap();
    assert_eq!(fixture.create(id, 0), Err(Status::SEQ_MISORDERED));
    let first = fixture.create(id, 1).unwrap();
    assert_eq!(fixture.create(id, 1), Ok(first));
    assert_eq!(fixture.create(id, 3), Err(Status::SEQ_MISORDERED));
    assert_ne!(fixture.create(id, 2).unwrap().session, first.session);
    assert_eq!(fixture.clients.sessions_of(id).len(), 2);
}

#[test]
fn an_unconfirmed_record_lasts_for_a_lease_and_a_removed_client_leaves_nothing() {
    let mut fixture = Fixture::new();
    let session = fixture.join("a");
    let unconfirmed = fixture.exchange("b", 0, 1).unwrap();
    fixture.now += LEASE + SECOND;
    assert_eq!(fixture.create(unconfirmed, 1), Err(Status::STALE_CLIENTID));
    assert!(fixture.create(session.client.id, 2).is_ok());
    fixture.clients.remove(session.client.id).unwrap();
    assert!(fixture.clients.sessions.is_empty() && fixture.clients.hosts.is_empty());
}

#[test]
fn a_running_call_delays_the_end_of_its_session_but_not_a_restart() {
    let mut fixture = Fixture::new();
    let old = fixture.join("a");
    old.occupy();
    assert_eq!(
        fixture.clients.destroy_session(&old, None),
        Err(Status::DELAY)
    );
    assert!(!old.is_busy(Some(old.id)));
    let new = fixture.exchange("a", 0, 2).unwrap();
    assert!(fixture.create(new, 1).is_ok());
}

#[test]
fn unconfirmed_records_clients_and_sessions_are_bounded() {
    let mut fixture = Fixture::new();
    let oldest = fixture.exchange("oldest", 0, 1).unwrap();
    fixture.now += SECOND;
    for index in 0..UNCONFIRMED_MAX {
        fixture.exchange(&format!("u{index}"), 0, 1).unwrap();
    }
    assert_eq!(fixture.create(oldest, 1), Err(Status::STALE_CLIENTID));

    let sessions = (0..limits::SESSIONS.max).map(|index| {
        fixture.host = index as u8;
        fixture.join(&index.to_string())
    });
    let slots: u32 = sessions.map(|session| session.limits.fore.slots).sum();
    assert_eq!(slots, 63 * 1024);
    let late = fixture.exchange("late", 0, 1).unwrap();
    assert_eq!(fixture.create(late, 1), Err(Status::NOSPC));
    let restarted = fixture.exchange("0", 0, 2).unwrap();
    let session = fixture.create(restarted, 1).unwrap().session;

    // A client without a session still counts against the limit on clients.
    let session = fixture.clients.session(&session).unwrap();
    fixture.clients.destroy_session(&session, None).unwrap();
    assert_eq!(fixture.create(late, 1), Err(Status::NOSPC));
    assert!(fixture.create(restarted, 2).is_ok());
}

#[test]
fn neither_one_client_nor_one_host_takes_all_the_sessions() {
    let mut fixture = Fixture::new();
    let greedy = fixture.exchange("greedy", 0, 1).unwrap();
    let own = (1..)
        .take_while(|&n| fixture.create(greedy, n).is_ok())
        .count();
    assert_eq!(own, 16);
    let others: Vec<_> = (own..1024).map(|n| fixture.join(&n.to_string())).collect();
    fixture.clients.destroy_session(&others[0], None).unwrap();
    let late = fixture.exchange("late", 0, 1).unwrap();
    assert_eq!(fixture.create(late, 1), Err(Status::NOSPC));
    assert!(fixture.create(others[0].client.id, 2).is_ok());

    fixture.host = 1;
    fixture.join("elsewhere");
    fixture.host = 0;
    let restarted = fixture.exchange("greedy", 0, 2).unwrap();
    assert!(fixture.create(restarted, 1).is_ok());
    assert!(fixture.create(late, 1).is_ok());
}
