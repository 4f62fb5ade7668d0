//! RDMA that joins a session which was made with a key.

use flitfs_nfs::v3;
use flitfs_nfs::v4::{self, Operation, SessionId, Status};
use flitfs_rpc::client::{Client, Reply, ReplySize};
use flitfs_rpc::rdma::Provider;
use flitfs_rpc::{Error, Procedure, Transport};
use flitfs_test_support::Checked;
use flitfs_xdr::{Encode, Message};

use super::{assert_contains, home};
use crate::home::Home;
use crate::nfs3_client::root_credential;
use crate::raw_rpc::procedure;

fn options(home: &Home) -> String {
    let colleague = home.key_of("colleague");
    format!("--rw --allow-key {colleague} --clear-rdma --transport tcp,roce,iwarp,opa --opa-port 0")
}

#[test]
fn data_travels_over_rdma_only_if_both_ends_say_so() {
    let home = home();
    let server = home
        .serve_as("me", &format!("{} --metrics 127.0.0.1:0", options(&home)))
        .unwrap();
    assert_contains(&home.read("log"), &["whoever can read the fabric"]);
    for transport in ["roce", "iwarp", "opa"] {
        // The server names its ports itself.
        let options = format!("--clear-rdma --transport {transport} --connections 2");
        home.copies_both_ways(|line| home.client("me", line), &options);
        let metrics = home.http_get("/metrics");
        let label = format!("flitfs_sent_bytes_total{{transport=\"{transport}\"}} ");
        let sent = metrics.lines().find_map(|line| line.strip_prefix(&label));
        assert!(sent.unwrap().parse::<usize>().unwrap() > super::DATA_BYTES);
    }
    home.client("me", "probe @/data --clear-rdma --transport iwarp")
        .succeeds();
    assert_contains(
        &home.client("me", "ls @/ --transport roce").fails(),
        &["--clear-rdma"],
    );
    let version_3 = "ls @/ --transport roce --clear-rdma --nfs-version 3";
    assert_contains(&home.client("me", version_3).fails(), &["version 3 lacks"]);
    drop(server);

    let _server = home
        .serve_as("me", &format!("--allow-key {}", home.key_of("colleague")))
        .unwrap();
    let said = home
        .client("me", "ls @/ --transport roce --clear-rdma")
        .fails();
    assert_contains(&said, &["takes no roce in clear text"]);
    home.client("me", "ls @/ --clear-rdma").succeeds();
}

#[tokio::test]
async fn an_rdma_connection_can_use_its_session_and_nothing_else() {
    let home = home();
    let _server = home.serve_as("me", &options(&home)).unwrap();
    let session = create_session(&home.connect_as("me").await).await;
    let (addr, config) = home.endpoint(Transport::Rdma(Provider::Iwarp));
    let rdma = Client::connect(addr, config).await.unwrap();
    let root = [operation(&v4::PutRootFh), operation(&v4::GetFh)];

    let mut guess = session;
    guess[15] ^= 1;
    assert_eq!(
        in_session(&rdma, guess, 1, &root).await,
        Some(Status::BADSESSION)
    );
    assert_eq!(in_session(&rdma, session, 1, &root).await, None);

    // Having joined gives the connection itself no right.
    assert!(compound(&rdma, &root).await.is_err());
    assert!(compound(&rdma, &[exchange_id()]).await.is_err());
    assert_eq!(
        in_session(&rdma, session, 2, &[exchange_id()]).await,
        Some(Status::PERM)
    );
    let object = v3::Handle::new(&[0; 8]).unwrap();
    let size = ReplySize::new(512);
    let call = rdma.call(
        procedure::<v3::GetAttr>(),
        &root_credential(),
        &v3::GetAttr { object },
        size,
    );
    assert!(call.await.is_err());

    // Nor is the session of any use to another key.
    let colleague = home.connect_as("colleague").await;
    assert_eq!(
        in_session(&colleague, session, 3, &root).await,
        Some(Status::WRONG_CRED)
    );

    let status = home.status_json();
    assert_eq!(
        status["clients"][0]["principal"],
        home.key_of("me").to_string()
    );
    let shown = status.to_string() + &home.status().succeeds() + &home.read("log");
    let hex = format!("{:032x}", u128::from_be_bytes(session));
    assert!(!shown.contains(&hex[..12]) && !shown.contains(&format!("{session:?}")));
    rdma.close().await;
}

#[tokio::test]
async fn a_session_cannot_be_joined_from_another_host() {
    let home = home();
    let options = format!("{} --listen 127.0.0.1 --listen ::1", options(&home));
    let _server = home.serve_as("me", &options).unwrap();
    let session = create_session(&home.connect_as("me").await).await;
    let (mut addr, config) = home.endpoint(Transport::Rdma(Provider::Iwarp));
    addr.set_ip(std::net::Ipv6Addr::LOCALHOST.into());
    let rdma = Client::connect(addr, config).await.unwrap();
    assert_eq!(
        in_session(&rdma, session, 1, &[]).await,
        Some(Status::BADSESSION)
    );
    rdma.close().await;
}

fn operation<O: Operation>(operation: &O) -> Message {
    let mut message = O::OPCODE.to_message();
    message.put(operation);
    message
}

fn exchange_id() -> Message {
    operation(&v4::ExchangeId {
        verifier: [0; 8],
        owner: b"client",
        flags: 0,
        protection: v4::Protection::None,
        implementation: None,
    })
}

async fn compound(client: &Client, operations: &[Message]) -> Result<Reply, Error> {
    let mut call = v4::Compound {
        tag: b"",
        minor_version: 1,
        count: operations.len() as u32,
    }
    .to_message();
    operations
        .iter()
        .for_each(|operation| _ = call.put(operation));
    let procedure = Procedure {
        program: v4::PROGRAM,
        version: v4::VERSION,
        number: v4::COMPOUND,
    };
    client
        .call(procedure, &root_credential(), &call, ReplySize::new(800))
        .await
}

/// The results of the only operation of a COMPOUND.
fn results<'a, T: flitfs_xdr::Decode<'a>>(reply: &'a Reply) -> T {
    let mut decoder = reply.decoder();
    decoder
        .decode::<v4::CompoundResults>()
        .unwrap()
        .status
        .0
        .unwrap();
    decoder.decode::<v4::OpResult>().unwrap();
    decoder.decode().unwrap()
}

async fn create_session(client: &Client) -> SessionId {
    let reply = compound(client, &[exchange_id()]).await.unwrap();
    let exchanged: v4::ExchangeIdOk = results(&reply);
    let channel = v4::Channel {
        header_pad_bytes: 0,
        request_bytes_max: 4096,
        response_bytes_max: 4096,
        cached_bytes_max: 1024,
        operations_max: 8,
        slots: 1,
        rdma_ird: None,
    };
    let create = operation(&v4::CreateSession {
        client: exchanged.client,
        sequence: exchanged.sequence,
        flags: 0,
        fore: channel,
        back: channel,
        callbacks: v4::BackchannelCtl {
            program: 0,
            security: Vec::new(),
        },
    });
    results::<v4::CreateSessionOk>(&compound(client, &[create]).await.unwrap()).session
}

/// The error of a COMPOUND that starts with SEQUENCE, if it has one.
async fn in_session(
    client: &Client,
    session: SessionId,
    sequence: u32,
    operations: &[Message],
) -> Option<Status> {
    let first = operation(&v4::Sequence {
        session,
        sequence,
        slot: 0,
        highest_slot: 0,
        cache_this: false,
    });
    let reply = compound(client, &[&[first], operations].concat())
        .await
        .unwrap();
    reply
        .decode::<v4::CompoundResults>()
        .unwrap()
        .status
        .0
        .err()
}
