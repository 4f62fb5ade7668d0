//! Nothing that came with NFSv4.1 reaches an NFSv4.0 client.

use flitfs_nfs::v4::*;
use flitfs_rpc::PAYLOAD_BYTES_MAX;

use super::client::Client40;
use crate::v4::harness::*;

#[test]
fn the_operations_of_later_versions_are_illegal() {
    let (server, ..) = start();
    let client = Client40::new(&server, "a");
    for number in Opcode::BACKCHANNEL_CTL.0..=Opcode::REMOVEXATTR.0 {
        let mut results = client.run(Ops::new().raw(Opcode(number), &()));
        let illegal = OpResult {
            opcode: Opcode::ILLEGAL,
            status: NfsStat(Err(Status::OP_ILLEGAL)),
        };
        assert_eq!(results.rest.decode(), Ok(illegal));
    }
}

#[test]
fn the_later_forms_of_open_cannot_be_decoded() {
    let (server, ..) = start();
    let client = Client40::new(&server, "a");
    let changes: [fn(&mut Open); 3] = [
        |call| call.claim = Claim::Fh,
        |call| call.access |= Open::WANT_NO_DELEG,
        |call| call.create = Some(CreateHow::Exclusive41([0; 8], mode(0))),
    ];
    for change in changes {
        let mut call = client.owner("o").open_call("file");
        change(&mut call);
        assert_eq!(client.on(client.root(), call), Err(Status::BADXDR));
    }
}

#[test]
fn later_attributes_are_neither_listed_nor_returned() {
    let (server, ..) = start();
    let client = Client40::new(&server, "a");
    let later = (56..96).fold(Bitmap::EMPTY, |all, number| all | Bitmap::bit(number));
    let asked = GetAttr(later | Bitmap::SUPPORTED_ATTRS);
    let found = client.on(client.root(), asked).unwrap();
    assert_eq!(found.mask(), Bitmap::SUPPORTED_ATTRS);
    assert!(!found.supported_attrs.unwrap().intersects(later));
}

#[test]
fn failures_have_the_statuses_of_rfc_7530() {
    let (server, ..) = start();
    let client = Client40::new(&server, "a");
    let root = client.root();
    let create = Create {
        kind: CreateKind::Fifo,
        name: b"fifo",
        attributes: mode(0o666),
    };
    let fifo = client.follow(root, create).unwrap();
    assert_eq!(client.owner("o").open("fifo"), Err(Status::SYMLINK));
    assert_eq!(client.on(fifo, read(0, 1)), Err(Status::INVAL));
    assert_eq!(client.on(fifo, ReadLink), Err(Status::INVAL));
    assert_eq!(client.on(fifo, RestoreFh), Err(Status::RESTOREFH));
    assert_eq!(client.follow(root, SecInfo(b"fifo")), Ok(root));
}

#[test]
fn too_many_operations_or_too_long_a_reply_get_resource() {
    let (server, v3, _) = start();
    let client = Client40::new(&server, "a");
    let file = v3.create(v3.root(), "a", 0o644).unwrap();
    v3.write(file, 0, &vec![1; PAYLOAD_BYTES_MAX]).unwrap();
    let whole = read(0, PAYLOAD_BYTES_MAX as u32);
    let results = client.run(Ops::on(fh(file)).op(whole).op(whole));
    assert_eq!(
        (results.status(), results.header.count),
        (Err(Status::RESOURCE), 3)
    );

    let remove = Ops::on(client.root()).op(Remove(b"a"));
    let ops = (0..255).fold(remove, |ops, _| ops.op(PutRootFh));
    assert_eq!(client.run(ops).status(), Err(Status::RESOURCE));
    assert_eq!(v3.lookup(v3.root(), "a"), Ok(file));
}
