//! Arguments with extreme values, which must get an answer like any others.

use flitfs_nfs::v4::*;
use flitfs_xdr::Message;

use super::harness::*;
use crate::harness::Client;

/// The words that make counts, offsets, lengths and discriminants interesting.
const WORDS: [u32; 10] = [0, 0, 0, 0, 1, 1, 2, 4, i32::MAX as u32, u32::MAX];

#[test]
fn every_operation_survives_arbitrary_arguments() {
    let (_server, v3, session) = start();
    try_all(&v3, &session, Opcode::REMOVEXATTR, 5);
}

#[test]
fn every_operation_of_4_0_survives_arbitrary_arguments() {
    let (server, v3, _) = start();
    let session = Session::minor0(Connection::tcp(&server));
    try_all(&v3, &session, Opcode::RELEASE_LOCKOWNER, 4);
}

/// Tries the operations up to `last`. Each reply must have `count` results.
fn try_all(v3: &Client, session: &Session, last: Opcode, count: u32) {
    let file = v3.create(v3.root(), "a", 0o644).unwrap();
    let link = v3.symlink(v3.root(), "link", b"a").unwrap();
    v3.write(file, 0, b"contents").unwrap();
    let files = [file, file, link, v3.root()].map(fh);
    let mut random = fastrand::Rng::with_seed(4);
    for number in Opcode::ACCESS.0..=last.0 {
        for _ in 0..40 {
            let mut arguments = Message::new();
            // Anonymous stateids let the operations that begin with them get further.
            for _ in 0..random.u32(0..3) {
                arguments.put(&Stateid::ANONYMOUS);
            }
            for _ in 0..24 {
                arguments.put(&random.choice(WORDS).unwrap());
            }
            let [saved, current] = [(); 2].map(|()| random.choice(files).unwrap());
            let ops = Ops::on(saved).op(SaveFh).op(PutFh(current));
            let results = session.run(ops.raw(Opcode(number), &arguments));
            assert_eq!(results.header.count, count, "{:?}", Opcode(number));
        }
    }
}
