//! A server and its clients on loopback.

mod limits;
mod listeners;
mod waiting;

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use flitfs_rpc::client::{Callbacks, Client, Config, ReplySize};
use flitfs_rpc::rdma::Provider;
use flitfs_rpc::server::{Backchannel, Call, Peer, Program, Server, Service};
use flitfs_rpc::{
    Credential, Error, PAYLOAD_BYTES_MAX, Procedure, Refusal, SysCredential, Transport,
};
use flitfs_test_support::pattern;
use flitfs_xdr::{Bulk, Decoder, Encode, FileRange, Message};
use tokio::sync::Barrier;
use tokio::task::JoinSet;

const ECHO: u32 = 1;
const WHO_AM_I: u32 = 2;
const RENDEZVOUS: u32 = 3;
const READ_FILE: u32 = 4;
const BIND: u32 = 5;

static BOUND: Mutex<Option<Backchannel>> = Mutex::new(None);

const TRANSPORTS: [Transport; 3] = [
    Transport::Tcp,
    Transport::Rdma(Provider::Roce),
    Transport::Rdma(Provider::Iwarp),
];

const PROGRAMS: &[Program<()>] = &[Program {
    number: 9,
    versions: 1..=1,
    transports: |_| true,
    handler: (),
}];

struct EchoService {
    meeting: Barrier,
    file: Arc<File>,
}

impl Service for EchoService {
    type Session = ();
    type Handler = ();

    fn programs(&self) -> &[Program<()>] {
        PROGRAMS
    }

    async fn admit(&self, peer: &Peer) -> Option<()> {
        peer.addr.is_ipv4().then_some(())
    }

    async fn call(
        &self,
        (): &(),
        (): (),
        mut call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        match (call.procedure.number, call.principal) {
            (ECHO, _) => results.put(&call.arguments.decode::<Bulk>()?),
            (WHO_AM_I, flitfs_rpc::Principal::Sys(sys)) => results.put(&sys.groups[..]),
            (RENDEZVOUS, _) => results.put(&self.meeting.wait().await.is_leader()),
            (READ_FILE, _) if call.takes_files => {
                let len = call.arguments.decode::<u32>()? as usize;
                results.put(&Bulk::File(FileRange {
                    file: self.file.clone(),
                    offset: 1,
                    len,
                }))
            }
            (READ_FILE, _) => results.put(&b"from memory"[..]),
            (BIND, _) => {
                *BOUND.lock().unwrap() = Some(call.backchannel.clone());
                results
            }
            _ => return Err(Refusal::ProcedureUnavailable),
        };
        Ok(())
    }
}

fn echo_service() -> Arc<EchoService> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&pattern(PAYLOAD_BYTES_MAX)).unwrap();
    Arc::new(EchoService {
        meeting: Barrier::new(2),
        file: Arc::new(file),
    })
}

fn serve(transport: Transport, addr: SocketAddr, udp_port: u16) -> (Server, SocketAddr, Config) {
    let server = Server::new().unwrap();
    let (addr, config) = listen(&server, echo_service(), transport, addr, udp_port);
    (server, addr, config)
}

/// Returns where the server listens, and how to reach it.
fn listen(
    server: &Server,
    service: Arc<impl Service>,
    transport: Transport,
    addr: SocketAddr,
    udp_port: u16,
) -> (SocketAddr, Config) {
    let mut config = Config {
        transport,
        ..Config::default()
    };
    let addr = match transport {
        Transport::Tcp => server.listen_tcp(service, addr).unwrap().local_addr(),
        Transport::Udp => server.listen_udp(service, addr).unwrap().local_addr(),
        Transport::Rdma(provider) => {
            config.opa.udp_port = udp_port;
            let bound = server
                .listen_rdma(service, provider, addr, udp_port, config.opa)
                .unwrap();
            config.udp_port = bound.udp_port.unwrap_or(0);
            config.opa.udp_port = config.udp_port;
            bound.addr
        }
    };
    (addr, config)
}

async fn connect(transport: Transport) -> (Server, Client) {
    let (server, addr, config) = serve(transport, (Ipv4Addr::LOCALHOST, 0).into(), 0);
    (server, Client::connect(addr, config).await.unwrap())
}

fn procedure(number: u32) -> Procedure {
    Procedure {
        program: 9,
        version: 1,
        number,
    }
}

async fn fetch(
    client: &Client,
    number: u32,
    arguments: &impl Encode,
    len: usize,
) -> Result<Bytes, Error> {
    let size = ReplySize::new(4).with_bulk(len);
    let reply = client
        .call(procedure(number), &Credential::None, arguments, size)
        .await?;
    Ok(reply.decode::<Bulk>()?.into_bytes()?)
}

async fn echo(client: &Client, len: usize) -> Result<(), Error> {
    let echoed = fetch(client, ECHO, &Bulk::from(pattern(len)), len).await?;
    assert!(echoed == pattern(len), "{len} bytes came back changed");
    Ok(())
}

#[tokio::test]
async fn many_calls_of_all_sizes_at_once_come_back_whole() {
    for transport in TRANSPORTS {
        let (_server, client) = connect(transport).await;
        let mut calls = JoinSet::new();
        for len in (0..5)
            .chain(8000..8200)
            .chain(PAYLOAD_BYTES_MAX - 9..=PAYLOAD_BYTES_MAX)
        {
            let client = client.clone();
            calls.spawn(async move { echo(&client, len).await.unwrap() });
        }
        calls.join_all().await;
        assert!(matches!(
            echo(&client, 2 * PAYLOAD_BYTES_MAX).await,
            Err(Error::TooLong { .. })
        ));
    }
}

#[tokio::test]
async fn a_blocked_call_holds_up_no_other() {
    for transport in TRANSPORTS {
        let (_server, client) = connect(transport).await;
        echo(&client, 0).await.unwrap();
        let meet = || {
            client.call(
                procedure(RENDEZVOUS),
                &Credential::None,
                &(),
                ReplySize::new(4),
            )
        };
        let (first, second) = tokio::join!(meet(), async {
            echo(&client, 5).await.unwrap();
            meet().await
        });
        assert_ne!(
            first.unwrap().decode::<bool>(),
            second.unwrap().decode::<bool>()
        );
    }
}

#[derive(Debug)]
struct Doubler;

impl Callbacks for Doubler {
    fn call(
        &self,
        _: Procedure,
        mut arguments: Decoder<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        let number: u32 = arguments.decode().map_err(|_| Refusal::GarbageArguments)?;
        results.put(&(2 * number));
        Ok(())
    }
}

#[tokio::test]
async fn callbacks_cross_a_transfer_and_end_with_their_connection() {
    for transport in TRANSPORTS {
        let (_server, addr, mut config) = serve(transport, (Ipv4Addr::LOCALHOST, 0).into(), 0);
        config.callbacks = Some(Arc::new(Doubler));
        let client = Client::connect(addr, config).await.unwrap();
        let bind = client.call(procedure(BIND), &Credential::None, &(), ReplySize::new(0));
        bind.await.unwrap();
        let backchannel = BOUND.lock().unwrap().take().unwrap();
        let call_back = |arguments: &dyn Encode| {
            backchannel.call(procedure(1), &Credential::None, &arguments.to_message())
        };
        let credits = client.credits();

        let mut calls = JoinSet::new();
        for number in 0..100u32 {
            let client = client.clone();
            let doubled = call_back(&number);
            calls.spawn(async move { echo(&client, 50_000).await.unwrap() });
            calls.spawn(async move { assert_eq!(doubled.await.unwrap().decode(), Ok(2 * number)) });
        }
        calls.join_all().await;
        assert!(matches!(
            call_back(&()).await,
            Err(Error::Refused(Refusal::GarbageArguments))
        ));
        assert!(matches!(
            call_back(&[0u8; 8192]).await,
            Err(Error::TooLong { .. })
        ));
        assert_eq!(client.credits(), credits);

        client.close().await;
        backchannel.closed().await;
        assert!(matches!(call_back(&1u32).await, Err(Error::Disconnected)));
    }
}

#[tokio::test]
async fn calls_go_on_after_a_restart() {
    for transport in TRANSPORTS {
        let (server, addr, config) = serve(transport, (Ipv4Addr::LOCALHOST, 0).into(), 0);
        let client = Client::connect(addr, config.clone()).await.unwrap();
        echo(&client, 1).await.unwrap();
        drop(server);
        let (echoed, _server) = tokio::join!(echo(&client, 100_001), async {
            tokio::task::yield_now().await;
            serve(transport, addr, config.udp_port)
        });
        echoed.unwrap();
        assert!(*client.connections().borrow() > 1);
    }
}

#[tokio::test]
async fn a_peer_that_is_not_admitted_is_told_at_once() {
    for transport in TRANSPORTS {
        let (_server, addr, config) = serve(transport, (Ipv6Addr::LOCALHOST, 0).into(), 0);
        let refused = async { echo(&Client::connect(addr, config).await?, 0).await };
        let error = refused.await.unwrap_err();
        assert!(
            matches!(error, Error::Dropped(_) | Error::Rdma(_)),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_credential_carries_its_first_sixteen_groups() {
    let (_server, client) = connect(Transport::Tcp).await;
    let credential = Credential::Sys(SysCredential {
        uid: 1,
        gid: 2,
        groups: (0..20).collect(),
    });
    let reply = client.call(procedure(WHO_AM_I), &credential, &(), ReplySize::new(68));
    assert_eq!(
        reply.await.unwrap().decode(),
        Ok((0..16).collect::<Vec<u32>>())
    );
}

#[tokio::test]
async fn a_file_that_falls_short_is_never_padded_out() {
    let (_server, client) = connect(Transport::Tcp).await;
    let read = async |len: usize| fetch(&client, READ_FILE, &(len as u32), len).await.unwrap();
    assert!(read(PAYLOAD_BYTES_MAX - 1).await == pattern(PAYLOAD_BYTES_MAX).slice(1..));
    assert_eq!(read(PAYLOAD_BYTES_MAX).await, "from memory");
}

#[test]
fn refusals_have_the_wire_form_of_the_rfc() {
    let (_server, addr, _) = serve(Transport::Tcp, (Ipv4Addr::LOCALHOST, 0).into(), 0);
    let mut stream = TcpStream::connect(addr).unwrap();
    let record = |words: &[u32]| -> Vec<u8> {
        let mark = 1 << 31 | (4 * words.len() as u32);
        [&[mark], words]
            .concat()
            .iter()
            .flat_map(|word| word.to_be_bytes())
            .collect()
    };
    let exchanges: [(&[u32], &[u32]); 7] = [
        (&[7, 0, 2, 8, 1, 0, 0, 0, 0, 0], &[7, 1, 0, 0, 0, 1]),
        (&[7, 0, 2, 9, 2, 0, 0, 0, 0, 0], &[7, 1, 0, 0, 0, 2, 1, 1]),
        (&[7, 0, 3, 9, 1, 0, 0, 0, 0, 0], &[7, 1, 1, 0, 2, 2]),
        (&[7, 0, 2, 9, 1, 0, 6, 0, 0, 0], &[7, 1, 1, 1, 1]),
        // An AUTH_SYS body that stops short, with more words after it.
        (
            &[7, 0, 2, 9, 1, 2, 1, 8, 0, 0, 0, 0, 0, 0, 0],
            &[7, 1, 1, 1, 1],
        ),
        (&[7, 0, 2, 9, 1, 99, 0, 0, 0, 0], &[7, 1, 0, 0, 0, 3]),
        (&[7, 0, 2, 9, 1, ECHO, 0, 0, 0, 0, 5], &[7, 1, 0, 0, 0, 4]),
    ];
    for (call, expected) in exchanges {
        stream.write_all(&record(call)).unwrap();
        let mut reply = vec![0; record(expected).len()];
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(reply, record(expected));
    }
    // A reply to no callback is dropped; what is neither call nor reply ends the connection.
    stream.write_all(&record(&[7, 1])).unwrap();
    stream.write_all(&record(&[7, 2])).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[tokio::test]
async fn an_unanswered_call_follows_a_switch_from_rdma_to_tcp() {
    let server = Server::new().unwrap();
    let echo_service = echo_service();
    let iwarp = Transport::Rdma(Provider::Iwarp);
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    let (addr, config) = listen(&server, echo_service.clone(), iwarp, any_port, 0);
    let client = Client::connect(addr, config).await.unwrap();
    let (addr, config) = listen(&server, echo_service, Transport::Tcp, any_port, 0);
    // The call is answered only once it has arrived twice.
    let meeting = client.call(
        procedure(RENDEZVOUS),
        &Credential::None,
        &(),
        ReplySize::new(4),
    );
    let (met, ()) = tokio::join!(biased; meeting, async {
        echo(&client, 1).await.unwrap();
        echo(&client, 1).await.unwrap();
        client.switch_to_tcp(addr, &config);
    });
    assert!(met.unwrap().was_retransmitted());
    assert_eq!(client.transport(), Transport::Tcp);
    echo(&client, PAYLOAD_BYTES_MAX).await.unwrap();
    client.close().await;
}
