//! NFSv3's READDIR and READDIRPLUS.

use flitfs_nfs::v3::{Entry, EntryPlus, Handle, Listing, ReadDir, ReadDirPlus, Results, Status};

use crate::harness::*;

fn read_dir(dir: Handle, cookie: u64, count: u32) -> ReadDir {
    ReadDir {
        dir,
        cookie,
        verifier: [0; 8],
        count,
    }
}

fn read_dir_plus(dir: Handle, dir_count: u32, max_count: u32) -> ReadDirPlus {
    ReadDirPlus {
        dir,
        cookie: 0,
        verifier: [0; 8],
        dir_count,
        max_count,
    }
}

/// Makes files with names of many lengths, and returns all that a listing should show, sorted.
fn fill(client: &Client, count: usize) -> Vec<Vec<u8>> {
    let dir = client.root();
    let mut names = vec![b".".to_vec(), b"..".to_vec()];
    for index in 0..count {
        let name = format!("{index:03}{}", "x".repeat(index % 9));
        client.create(dir, &name, 0o600).unwrap();
        names.push(name.into());
    }
    names
}

#[test]
fn every_name_is_listed_once_while_earlier_ones_are_removed() {
    let (_server, root) = start(builder());
    let dir = root.root();
    let expected = fill(&root, 40);
    let mut names = Vec::new();
    let mut cookie = 0;
    loop {
        // Room for one entry, so that every cookie is used.
        let page: Listing<Entry> = root.call(read_dir(dir, cookie, 150)).unwrap();
        for entry in page.entries.0 {
            cookie = entry.cookie;
            names.push(entry.name.to_vec());
            let _ = root.remove(dir, str::from_utf8(entry.name).unwrap());
        }
        if page.eof {
            break;
        }
    }
    names.sort();
    assert_eq!(names, expected);
}

#[test]
fn a_reply_fills_its_byte_count_and_never_passes_it() {
    let (_server, root) = start(builder());
    let dir = root.root();
    fill(&root, 40);
    let mut plain = 0;
    let mut plus = 0;
    for count in 0..700 {
        let replies = [
            root.encoded(&read_dir(dir, 0, count)),
            root.encoded(&read_dir_plus(dir, 0, count)),
        ];
        for (reply, longest) in replies
            .map(Result::unwrap)
            .into_iter()
            .zip([&mut plain, &mut plus])
        {
            if reply[..4] != [0; 4] {
                assert_eq!(
                    decode::<Results<ReadDir>>(reply).into_result(),
                    Err(Status::TOOSMALL)
                );
            } else if std::mem::replace(longest, reply.len()) != reply.len() {
                assert_eq!(
                    reply.len(),
                    count as usize,
                    "an entry appears as soon as it fits"
                );
            }
        }
    }
    assert!(plain > 650 && plus > 500);
}

#[test]
fn a_huge_count_gets_a_bounded_reply() {
    let (_server, root) = start(builder());
    fill(&root, 1000);
    let reply = root
        .encoded(&read_dir_plus(root.root(), u32::MAX, u32::MAX))
        .unwrap();
    assert!((100 << 10..=128 << 10).contains(&reply.len()));
}

#[test]
fn the_directory_count_limits_entries_but_lets_one_through() {
    let (_server, root) = start(builder());
    fill(&root, 10);
    let entries = |dir_count| {
        root.call(read_dir_plus(root.root(), dir_count, 8192))
            .unwrap()
            .entries
            .0
            .len()
    };
    assert_eq!([entries(1), entries(48), entries(0)], [1, 2, 12]);
}

#[test]
fn handles_and_attributes_come_only_with_search_permission() {
    let (_server, root) = start(builder());
    let dir = root.mkdir(root.root(), "d", 0o744).unwrap();
    let file = root.create(dir, "f", 0o644).unwrap();
    let list = |client: &Client| -> Vec<EntryPlus> {
        client.call(read_dir_plus(dir, 0, 8192)).unwrap().entries.0
    };
    let handles: Vec<_> = list(&root).iter().map(|entry| entry.handle).collect();
    assert_eq!(handles, [dir, root.root(), file].map(Some));
    assert_eq!(list(&root)[2].attributes, Some(root.stat(file)));

    let blind = list(&root.user(BOB, &[]));
    assert_eq!(blind.len(), 3);
    assert!(
        blind
            .iter()
            .all(|entry| entry.handle.is_none() && entry.attributes.is_none())
    );
    root.set(dir, mode(0o711)).unwrap();
    assert_eq!(
        root.user(BOB, &[]).call(read_dir(dir, 0, 8192)),
        Err(Status::ACCES)
    );
}
