//! Which user a caller is mapped to.

use std::sync::Arc;

use flitfs_nfs::v3::{SetAttributes, Status};
use flitfs_rpc::Credential;
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Server, Squash, StartError, User};

use crate::harness::*;

/// The user that the server maps `client` to, as shown by the owner of a file that the client makes.
fn identity(client: &Client) -> Result<User, Status> {
    let made = client.stat(client.create(client.root(), "probe", 0o600)?);
    client.remove(client.root(), "probe")?;
    Ok(User {
        uid: made.uid,
        gid: made.gid,
    })
}

#[test]
fn the_default_is_read_only_with_root_squashed() {
    let (_server, root) = start(Server::builder().any_ports());
    assert_eq!(identity(&root), Err(Status::ROFS));
    let (_server, root) = start(
        Server::builder()
            .any_ports()
            .writable(true)
            .acts_as_caller(true),
    );
    assert_eq!(identity(&root), Ok(User::NOBODY));
    assert_eq!(identity(&root.user(ALICE, &[])), Ok(user(ALICE)));
}

#[test]
fn roots_group_is_squashed_too() {
    let fs = Arc::new(MemoryFs::new());
    let trusting = builder().start(fs.clone()).unwrap();
    let root = Client::connect(&trusting);
    let file = root.create(root.root(), "f", 0o640).unwrap();
    assert!(root.user(BOB, &[0]).read(file, 0, 1).is_ok());

    let squashing = builder().squash(Squash::Root).start(fs).unwrap();
    let root = Client::connect(&squashing);
    let file = root.lookup(root.root(), "f").unwrap();
    assert_eq!(root.read(file, 0, 1), Err(Status::ACCES));
    assert_eq!(root.user(BOB, &[0]).read(file, 0, 1), Err(Status::ACCES));
}

#[test]
fn all_squash_makes_everyone_the_squash_user_without_their_groups() {
    let (_server, root) = start(builder().squash(Squash::All).squash_to(user(BOB)));
    let alice = root.user(ALICE, &[STAFF]);
    assert_eq!([identity(&root), identity(&alice)], [Ok(user(BOB)); 2]);
    let file = alice.create(root.root(), "f", 0o600).unwrap();
    assert_eq!(
        alice.set(
            file,
            SetAttributes {
                gid: Some(STAFF),
                ..Default::default()
            }
        ),
        Err(Status::PERM)
    );
}

#[test]
fn a_caller_without_a_usable_identity_is_nobody() {
    let (_server, mut client) = start(builder());
    assert_eq!(identity(&client.user(u32::MAX, &[])), Ok(User::NOBODY));
    client.credential = Credential::None;
    assert_eq!(identity(&client), Ok(User::NOBODY));
}

#[test]
fn an_unprivileged_server_lets_others_create_only_under_all_squash() {
    let unprivileged = builder().acts_as_caller(false);
    let (_server, root) = start(unprivileged.clone().squash(Squash::Root));
    assert_eq!(identity(&root), Ok(User::current()));
    assert_eq!(identity(&root.user(ALICE, &[])), Err(Status::ACCES));
    let shared = root.create(root.root(), "shared", 0o666).unwrap();
    assert!(root.user(ALICE, &[]).write(shared, 0, b"x").is_ok());

    let everyone = unprivileged.squash(Squash::All);
    let (_server, root) = start(everyone.clone());
    assert_eq!(identity(&root.user(ALICE, &[])), Ok(User::current()));
    let impossible = everyone.squash_to(user(BOB)).check();
    assert!(matches!(
        impossible,
        Err(StartError::CannotActAs { squash: BOB, .. })
    ));
}
