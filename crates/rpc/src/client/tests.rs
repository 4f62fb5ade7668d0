//! The driver against a scripted RDMA server, on a virtual clock.

use flitfs_rdma::{Completion, Connection};
use flitfs_xdr::Message;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout, timeout_at};

use super::*;
use crate::ReplyHeader;
use crate::rpcrdma::{Body, ChunkLists, Header, RdmaRequester, private_data};

/// Hands the far end of each new connection to the test, and fails once the test stops listening.
struct PairConnector(mpsc::UnboundedSender<Connection>);

impl Connector for PairConnector {
    type Requester = RdmaRequester;

    async fn connect(&mut self) -> Result<RdmaRequester, Error> {
        let (near, far) = Connection::pair(&RdmaRequester::config(), &[], &private_data(true));
        self.0.send(far).map_err(|_| Error::Disconnected)?;
        Ok(RdmaRequester::new(near, Padding::Auto))
    }

    async fn close(requester: RdmaRequester) {
        requester.close().await;
    }
}

async fn start() -> (Client, mpsc::UnboundedReceiver<Connection>) {
    let (sender, connections) = mpsc::unbounded_channel();
    (
        Client::start(PairConnector(sender), &Config::default())
            .await
            .unwrap(),
        connections,
    )
}

fn call(client: &Client) -> JoinHandle<Result<Reply, Error>> {
    let client = client.clone();
    let procedure = Procedure {
        program: 1,
        version: 1,
        number: 1,
    };
    tokio::spawn(async move {
        client
            .call(procedure, &Credential::None, &(), ReplySize::new(0))
            .await
    })
}

/// The XIDs of the calls that arrive before the client has nothing more to send.
async fn arrivals(server: &mut Connection) -> Vec<u32> {
    let mut xids = Vec::new();
    while let Ok(Ok(completion)) = timeout(Duration::from_secs(1), server.completion()).await {
        if let Completion::Received { data, .. } = completion {
            xids.push(Header::parse(&data).unwrap().0.xid);
        }
    }
    xids
}

fn answer(server: &mut Connection, xid: u32, credits: u32) {
    let mut send: Message = Header {
        xid,
        credits,
        body: Body::Message(ChunkLists::default()),
    }
    .to_message();
    send.put(&ReplyHeader {
        xid,
        status: Ok(()),
    });
    server.send(0, send.into_bytes().unwrap(), None);
}

/// Answers the NULL call with which a connection begins if it has calls to repeat.
async fn grant(server: &mut Connection, credits: u32) {
    let [ping] = arrivals(server).await[..] else {
        panic!("not one call")
    };
    answer(server, ping, credits);
}

#[tokio::test(start_paused = true)]
async fn credits_start_at_one_on_every_connection_and_calls_keep_their_xids_and_order() {
    let (client, mut connections) = start().await;
    let calls: Vec<_> = (0..6).map(|_| call(&client)).collect();

    let mut server = connections.recv().await.unwrap();
    let [first] = arrivals(&mut server).await[..] else {
        panic!("not one call")
    };
    let xids =
        |range: std::ops::Range<u32>| range.map(|n| first.wrapping_add(n)).collect::<Vec<_>>();
    answer(&mut server, first, 3);
    assert_eq!(arrivals(&mut server).await, xids(1..4));
    drop(server);

    let mut server = connections.recv().await.unwrap();
    grant(&mut server, 64).await;
    assert_eq!(arrivals(&mut server).await, xids(1..6));
    xids(1..6)
        .into_iter()
        .for_each(|xid| answer(&mut server, xid, 64));

    for (index, call) in calls.into_iter().enumerate() {
        assert_eq!(
            call.await.unwrap().unwrap().was_retransmitted(),
            (1..4).contains(&index)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_gets_one_call_per_connection_until_the_timeout() {
    let (client, mut connections) = start().await;
    let began = Instant::now();
    let calls = [call(&client), call(&client)];
    for call in calls {
        assert!(matches!(
            call.await.unwrap(),
            Err(Error::TimedOut { cause: None, .. })
        ));
    }
    assert_eq!(began.elapsed().as_secs(), 60);
    assert_eq!(connections.len(), 3);
    while let Ok(mut server) = connections.try_recv() {
        assert_eq!(arrivals(&mut server).await.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_server_that_keeps_answering_is_waited_for() {
    let (client, mut connections) = start().await;
    let calls: Vec<_> = (0..10).map(|_| call(&client)).collect();
    let mut server = connections.recv().await.unwrap();
    for call in calls {
        let xids = arrivals(&mut server).await;
        tokio::time::sleep(Duration::from_secs(15)).await;
        answer(&mut server, xids[0], 1);
        assert!(!call.await.unwrap().unwrap().was_retransmitted());
    }
}

/// Answers NULL calls at once, and any other after `delay`. Returns how that call ended, when, and
/// how often it was sent.
async fn lone_call(timeout: u64, delay: u64) -> (Result<Reply, Error>, u64, usize) {
    let (sender, mut connections) = mpsc::unbounded_channel();
    let config = Config {
        timeout: Duration::from_secs(timeout),
        ..Config::default()
    };
    let client = Client::start(PairConnector(sender), &config).await.unwrap();
    let mut transmissions = 0;
    let serve = async {
        while let Some(mut server) = connections.recv().await {
            let mut slow = 0;
            let mut due = Instant::now() + Duration::from_secs(1 << 20);
            loop {
                match timeout_at(due, server.completion()).await {
                    Err(_) => {
                        answer(&mut server, slow, 2);
                        due += Duration::from_secs(1 << 20);
                    }
                    Ok(Ok(Completion::Received { data, .. })) => {
                        let (Header { xid, .. }, call) = Header::parse(&data).unwrap();
                        if call[20..24] == [0; 4] {
                            answer(&mut server, xid, 2);
                        } else {
                            slow = xid;
                            due = Instant::now() + Duration::from_secs(delay);
                            transmissions += 1;
                        }
                    }
                    Ok(Ok(_)) => {}
                    Ok(Err(_)) => break,
                }
            }
        }
    };
    let began = Instant::now();
    let outcome = tokio::select! {
        outcome = call(&client) => outcome.unwrap(),
        () = serve => unreachable!(),
    };
    (outcome, began.elapsed().as_secs(), transmissions)
}

#[tokio::test(start_paused = true)]
async fn a_lone_slow_call_is_waited_for_while_the_server_shows_that_it_is_alive() {
    // The first transmission has the only credit, and is given up after a third of the timeout.
    assert!(matches!(lone_call(3, 50).await, (Ok(_), 51, 2)));
    assert!(matches!(lone_call(60, 100).await, (Ok(_), 180, 3)));
    let (outcome, seconds, transmissions) = lone_call(60, 1000).await;
    assert_eq!((seconds, transmissions), (920, 5));
    assert_eq!(
        outcome.unwrap_err().to_string(),
        "the server is alive, but has not finished this call in 900s"
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_that_stays_away_is_reported_with_the_last_cause() {
    let (client, connections) = start().await;
    drop(connections);
    let error = call(&client).await.unwrap().unwrap_err();
    assert_eq!(
        error.to_string(),
        "no reply from the server in 60s (the peer closed the connection)"
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_that_only_ever_hangs_up_is_reported_at_once() {
    let (client, mut connections) = start().await;
    let began = Instant::now();
    let call = call(&client);
    for _ in 0..3 {
        arrivals(&mut connections.recv().await.unwrap()).await;
    }
    assert!(matches!(call.await.unwrap(), Err(Error::Dropped(_))));
    assert_eq!(began.elapsed().as_secs(), 3);
}

#[tokio::test(start_paused = true)]
async fn calls_far_back_in_line_outlast_connections_that_each_answer_one() {
    let (client, mut connections) = start().await;
    let calls: Vec<_> = (0..40).map(|_| call(&client)).collect();
    for (index, call) in calls.into_iter().enumerate() {
        assert!(!call.is_finished());
        let mut server = connections.recv().await.unwrap();
        if index > 0 {
            grant(&mut server, 64).await;
        }
        let oldest = arrivals(&mut server).await[0];
        answer(&mut server, oldest, 64);
        arrivals(&mut server).await;
        call.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_client_reconnects_only_for_a_call_and_closing_fails_calls() {
    let (client, mut connections) = start().await;
    drop(connections.recv().await);
    tokio::time::sleep(Duration::from_secs(600)).await;
    assert!(connections.is_empty());

    let pending = call(&client);
    let mut server = connections.recv().await.unwrap();
    assert_eq!(arrivals(&mut server).await.len(), 1);
    client.close().await;
    assert!(matches!(pending.await.unwrap(), Err(Error::Closed)));
    assert!(server.completion().await.is_err());
}

/// Moves the clock on with no task running, as when the process is stopped.
async fn suspend() {
    tokio::time::advance(Duration::from_secs(3600)).await;
}

#[tokio::test(start_paused = true)]
async fn a_suspension_does_not_count_as_the_servers_silence() {
    let (client, mut connections) = start().await;
    let call = call(&client);
    let mut server = connections.recv().await.unwrap();
    let xid = arrivals(&mut server).await[0];
    suspend().await;
    arrivals(&mut server).await;
    answer(&mut server, xid, 1);
    assert!(!call.await.unwrap().unwrap().was_retransmitted());
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_ended_during_a_suspension_is_made_again() {
    let (client, mut connections) = start().await;
    let call = call(&client);
    let mut server = connections.recv().await.unwrap();
    let xid = arrivals(&mut server).await[0];
    drop(server);
    suspend().await;
    let server = timeout(Duration::from_secs(1), connections.recv()).await;
    let mut server = server.unwrap().unwrap();
    assert_eq!(arrivals(&mut server).await, [xid]);
    answer(&mut server, xid, 1);
    call.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_still_times_out_after_a_suspension() {
    let (client, _connections) = start().await;
    let call = call(&client);
    tokio::time::sleep(Duration::from_secs(30)).await;
    suspend().await;
    let resumed = Instant::now();
    assert!(matches!(call.await.unwrap(), Err(Error::TimedOut { .. })));
    assert!((20..=35).contains(&resumed.elapsed().as_secs()));
}

/// Takes a second to connect, and fails if that has become ten.
struct SlowConnector(PairConnector);

impl Connector for SlowConnector {
    type Requester = RdmaRequester;

    async fn connect(&mut self) -> Result<RdmaRequester, Error> {
        let began = Instant::now();
        tokio::time::sleep(Duration::from_secs(1)).await;
        if began.elapsed() > Duration::from_secs(10) {
            return Err(Error::Disconnected);
        }
        self.0.connect().await
    }

    async fn close(_: RdmaRequester) {}
}

#[tokio::test(start_paused = true)]
async fn a_suspension_while_connecting_or_reconnecting_is_no_failure() {
    let (sender, mut connections) = mpsc::unbounded_channel();
    let suspend_soon = async || {
        tokio::time::sleep(Duration::from_millis(100)).await;
        suspend().await;
    };
    let connector = SlowConnector(PairConnector(sender));
    let config = Config::default();
    let (client, ()) = tokio::join!(Client::start(connector, &config), suspend_soon());
    let client = client.unwrap();

    drop(connections.recv().await);
    let call = call(&client);
    suspend_soon().await;
    let server = timeout(Duration::from_secs(10), connections.recv()).await;
    let mut server = server.unwrap().unwrap();
    let xid = arrivals(&mut server).await[0];
    answer(&mut server, xid, 1);
    call.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn asking_for_the_counters_does_not_keep_a_client_from_reconnecting() {
    let (sender, mut connections) = mpsc::unbounded_channel();
    let connector = SlowConnector(PairConnector(sender));
    let client = Client::start(connector, &Config::default()).await.unwrap();
    let _call = call(&client);
    drop(connections.recv().await);
    for _ in 0..6 {
        tokio::time::sleep(Duration::from_millis(500)).await;
        client.counters().await;
    }
    assert!(connections.try_recv().is_ok());
}
