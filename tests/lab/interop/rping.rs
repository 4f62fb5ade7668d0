//! `rping`, which connects through connection management.
//!
//! In each round the client offers a string, which the server reads, and then a buffer, to which
//! the server writes it back. The server answers each offer with a Send of the same length.

use flitfs_rdma::{Completion, Config, Connection, Listener, Provider};

use super::{addr, decode, encode, next, receive, run_both_ends, take_back, text, when_listening};
use crate::harness::Lab;

pub(super) fn in_both_roles(lab: &Lab) {
    let rping = format!("$limit rping -V -C {ROUNDS} -S {SIZE} -p {PORT} -v");
    let host = lab.host_address();
    let guest = lab.guest_address();

    let printed = run_both_ends(lab, &format!("{rping} -c -a {host}"), async {
        let listener = Listener::bind(Provider::Roce, addr(host, PORT), &Config::default(), &[]);
        let request = listener.unwrap().accept().await.unwrap();
        serve(request.accept(&[]).unwrap()).await;
    });
    assert_eq!(printed.matches("ping data: rdma-ping-").count(), ROUNDS);

    let printed = run_both_ends(lab, &format!("{rping} -s -a {guest}"), async {
        let server = addr(guest, PORT);
        let config = Config::default();
        let connect = || Connection::connect(Provider::Roce, server, &config, &[]);
        ping(when_listening(connect).await).await;
    });
    assert_eq!(printed.matches("server ping data: ").count(), ROUNDS);
}

async fn serve(mut connection: Connection) {
    let go_ahead = || vec![0; 16].into();
    for round in 0..ROUNDS {
        let source = decode(receive(&mut connection).await);
        connection.read(0, connection.pool().take(SIZE), vec![(0, source)]);
        let Completion::Read { buffer, .. } = next(&mut connection).await else {
            panic!("the Read did not finish")
        };
        assert!(buffer.starts_with(format!("rdma-ping-{round}: ").as_bytes()));
        connection.send(0, go_ahead(), None);
        let sink = decode(receive(&mut connection).await);
        connection.write(buffer.freeze(), sink);
        connection.send(0, go_ahead(), None);
    }
    while connection.completion().await.is_ok() {}
}

async fn ping(mut connection: Connection) {
    for round in 0..ROUNDS {
        let ping = text(round, SIZE, |index| index == SIZE - 1);
        let source = connection.expose_readable(ping.clone()).unwrap();
        let sink = connection.pool().take(SIZE);
        let sink = connection.expose_writable(sink).unwrap();
        for offer in [source, sink] {
            connection.send(0, encode(offer), None);
            receive(&mut connection).await;
        }
        assert_eq!(take_back(&mut connection, sink).await, ping);
    }
    connection.close().await;
}

const PORT: u16 = 7174;
const ROUNDS: usize = 5;
/// Three packets, the last of them padded.
const SIZE: usize = 9001;
