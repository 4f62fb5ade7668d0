//! TID RDMA over real sockets.

use super::*;

const MIB: usize = 1 << 20;

/// A connection whose ends have had time to negotiate.
async fn connect_and_negotiate(server: &mut Server) -> (Connection, Connection) {
    let (mut a, mut b) = server.connect().await;
    for _ in 0..3 {
        assert_alive(&mut a, &mut b).await;
    }
    (a, b)
}

/// Has each server end read `data` and each client end write it, all at once. Returns the server
/// ends' counts of WRITE and READ segments.
async fn transfer(subject: Subject, connections: usize, data: Bytes) -> Vec<(u64, u64)> {
    let mut server = subject.listen(1);
    let mut ends = Vec::new();
    for _ in 0..connections {
        ends.push(connect_and_negotiate(&mut server).await);
    }
    for (client, server) in &mut ends {
        let (room, into) = (
            server.pool().take(data.len()),
            server.pool().take(data.len()),
        );
        let to = server.expose_writable(room).unwrap();
        server.read(
            1,
            into,
            vec![(0, client.expose_readable(data.clone()).unwrap())],
        );
        client.write(data.clone(), to);
        client.send(1, "written".into(), Some(to.key));
    }
    let mut counts = Vec::new();
    for (_, server) in &mut ends {
        for _ in ["received", "read", "revoked"] {
            match next(server).await.unwrap() {
                Completion::Received { invalidated, .. } => server.revoke(2, invalidated.unwrap()),
                Completion::Read { buffer, .. } => assert!(*buffer == data),
                Completion::Revoked { buffer, .. } => assert!(*buffer.unwrap() == data),
                other => panic!("{other:?}"),
            }
        }
        let counters = server.counters().unwrap();
        counts.push((counters.tid_write_segments, counters.tid_read_segments));
    }
    counts
}

#[tokio::test]
async fn large_transfers_go_as_tid_rdma_on_9b_only() {
    for (subject, converts) in [
        (Subject::At(Provider::Opa, "127.0.0.1"), true),
        (Subject::Opa("::1", [0xBFFF, 0xBFFE]), true),
        (Subject::Opa("127.0.0.1", [7, 0xC000]), false),
        (Subject::At(Provider::Roce, "127.0.0.1"), false),
    ] {
        let (writes, reads) = transfer(subject, 1, pattern(MIB)).await[0];
        // A small socket buffer makes READ segments shorter.
        assert!(if converts {
            writes == 4 && reads >= 4
        } else {
            writes + reads == 0
        });
    }
}

#[tokio::test]
async fn more_connections_than_flows_all_get_their_turn() {
    let counts = transfer(
        Subject::At(Provider::Opa, "127.0.0.1"),
        48,
        pattern(MIB / 2),
    )
    .await;
    assert!(
        counts
            .iter()
            .all(|&(writes, reads)| writes == 2 && reads >= 2),
        "{counts:?}"
    );
}
