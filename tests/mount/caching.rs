//! What a mount caches, how few calls that leaves, and when it sees what others have done.

use std::os::unix::fs::MetadataExt;

use flitfs_test_support::wait_until;

use crate::harness::{Server, VERSIONS};

/// Nothing expires while a test runs.
const LONG_CACHE: &str = "--cache-seconds 1000";

#[test]
fn an_open_sees_what_another_mount_has_closed() {
    let server = Server::start();
    for version in VERSIONS {
        let mounts = [(); 2].map(|()| server.mount(version, LONG_CACHE));
        let [mut writer, mut reader] = [0, 1].map(|index| mounts[index].python());
        let name = format!("f = Path('{version}')");
        writer.exec(&name);
        reader.exec(&name);
        // Most rounds leave the size and the mtime as they were.
        let sizes = [5, 5, 5, 9000, 9000, 0, 3, 700_000, 700_000, 5, 5, 5];
        for (round, size) in sizes.into_iter().enumerate() {
            let data = format!("bytes([{round}]) * {size}");
            writer.exec(&format!("f.write_bytes({data}); os.utime(f, (1, 1))"));
            for _ in 0..3 {
                let is_seen = reader.eval(&format!("f.read_bytes() == {data}"));
                assert_eq!(is_seen, "True", "round {round} on {version}");
            }
            assert_eq!(reader.eval("f.stat().st_size"), size.to_string());
        }
    }
}

#[test]
fn a_cached_name_leads_to_the_file_that_has_replaced_it() {
    let server = Server::start();
    for version in VERSIONS {
        let mount = server.mount(version, LONG_CACHE);
        for round in 0..4 {
            server.run(&format!("echo {round} >new; mv new file"));
            assert_eq!(mount.run("cat file file"), format!("{round}\n{round}\n"));
        }
        server.run("rm file");
        assert_eq!(mount.python().eval("open('file')"), "ENOENT");
    }
}

#[test]
fn a_cached_name_leads_to_the_directory_that_has_replaced_it() {
    let server = Server::start();
    for version in VERSIONS {
        let mount = server.mount(version, LONG_CACHE);
        for round in 0..3 {
            server.run(&format!("rm -rf dir; mkdir dir; touch dir/{round}"));
            assert_eq!(mount.run("ls dir"), format!("{round}\n"));
        }
    }
}

/// Unlike read(2), these calls do not make the kernel ask for the file's size.
#[test]
fn any_call_after_an_open_finds_that_the_file_has_grown() {
    let server = Server::start();
    for version in VERSIONS {
        let mount = server.mount(version, LONG_CACHE);
        let mut python = mount.python();
        python.exec("copy = os.open('copy', O_CREAT | O_WRONLY)");
        for (call, result) in [
            ("os.sendfile(copy, fd, 0, 99)", "7"),
            ("os.copy_file_range(fd, copy, 99)", "7"),
            ("os.write(fd, b'x'); os.lseek(fd, 0, SEEK_CUR)", "8"),
        ] {
            let name = fastrand::u64(..);
            server.run(&format!("printf old >{name}"));
            mount.run(&format!("stat {name}"));
            server.run(&format!("printf more >>{name}"));
            python.exec(&format!("fd = os.open('{name}', O_RDWR | O_APPEND)"));
            assert_eq!(python.eval(call), result, "{call} on {version}");
            assert_eq!(python.eval("os.pread(fd, 7, 0)"), "b'oldmore'");
        }
    }
}

#[test]
fn creating_a_file_that_another_has_just_made_opens_it() {
    let server = Server::start();
    for version in VERSIONS {
        let mount = server.mount(version, LONG_CACHE);
        mount.run("[[ ! -e appended && ! -e cut && ! -e exclusive ]]");
        server.run("echo theirs | tee appended cut exclusive");
        mount.run("echo ours >>appended; echo ours >cut");
        let exclusive = mount.python().eval("open('exclusive', 'x')");
        assert_eq!(exclusive, "EEXIST");
        assert_eq!(mount.run("cat appended cut"), "theirs\nours\nours\n");
        assert_eq!(server.run("cat appended cut; rm *"), "theirs\nours\nours\n");
    }
}

#[test]
fn an_append_follows_what_another_mount_has_appended() {
    let server = Server::start();
    for version in VERSIONS {
        let mounts = [(); 2].map(|()| server.mount(version, LONG_CACHE));
        for (index, mount) in mounts.iter().cycle().take(6).enumerate() {
            mount.run(&format!("printf {index} >>{version}"));
        }
        for mount in &mounts {
            assert_eq!(mount.run(&format!("cat {version}")), "012345");
        }
    }
}

#[test]
fn a_file_has_its_data_by_the_time_that_it_gets_another_name() {
    let server = Server::start();
    let mount = server.mount("4.2", "");
    let mut python = mount.python();
    python.exec("f = open('new', 'wb', 0); f.write(b'one'); os.rename('new', 'renamed')");
    assert_eq!(server.run("cat renamed"), "one");
    python.exec("f.write(b' two'); os.link('renamed', 'linked')");
    assert_eq!(server.run("cat linked"), "one two");
}

#[test]
fn attributes_and_names_are_cached_for_as_long_as_asked() {
    let server = Server::start();
    server.run("touch grows goes");
    let [none, short, long] =
        ["0", "1", "1000"].map(|it| server.mount("4.2", &format!("--cache-seconds {it}")));
    let look = "stat -c '%n %s' comes goes grows 2>/dev/null || true";
    for mount in [&none, &short, &long] {
        assert_eq!(mount.run(look), "goes 0\ngrows 0\n");
    }
    server.run("echo >grows; mv goes comes");
    assert_eq!(none.run(look), "comes 0\ngrows 1\n");
    wait_until(|| short.run(look) == "comes 0\ngrows 1\n");
    assert_eq!(long.run(look), "goes 0\ngrows 0\n");
    assert_eq!(long.run("ls"), "comes\ngrows\n");
}

#[test]
fn a_file_that_stays_open_shows_a_change_once_its_attributes_expire() {
    let server = Server::start();
    for version in VERSIONS {
        server.run("printf old >file; touch -d @1 file");
        let mount = server.mount(version, "--cache-seconds 1");
        let mut python = mount.python();
        python.exec("fd = os.open('file', O_RDONLY)");
        assert_eq!(python.eval("os.pread(fd, 9, 0)"), "b'old'");
        server.run("printf new 1<>file; touch -d @1 file");
        wait_until(|| python.eval("os.pread(fd, 9, 0)") == "b'new'");
        server.run("printf er >>file");
        wait_until(|| python.eval("os.pread(fd, 9, 0)") == "b'newer'");
    }
}

#[test]
fn inode_numbers_are_the_servers_on_every_mount() {
    let server = Server::start();
    server.run("mkdir dir; touch dir/file; ln dir/file link; ln -s link symlink");
    let numbers = "stat -c '%n %i' . * dir/*; ls -i dir; find . -printf '%p %i\n' | sort";
    for version in VERSIONS {
        assert_eq!(server.mount(version, "").run(numbers), server.run(numbers));
    }
}

#[test]
fn a_file_that_gets_the_number_of_a_removed_one_is_another_file() {
    let server = Server::start();
    server.run("for n in {1..50}; do echo old >old$n; done");
    let mount = server.mount("3", LONG_CACHE);
    mount.run("cat old*");
    // Most file systems now give the same numbers out again, while the kernel still knows them.
    server.run("rm old*; for n in {1..25}; do echo new >file$n; mkdir dir$n; done");
    let describe = "stat -c '%n %i %F' *; cat file*";
    assert_eq!(mount.run(describe), server.run(describe));
    let number = server.export().join("file1").metadata().unwrap().ino();
    let listed = "next(it.inode() for it in os.scandir() if it.name == 'file1')";
    assert_eq!(mount.python().eval(listed), number.to_string());
}

#[test]
fn cached_data_is_not_read_again() {
    let server = Server::start();
    server.run("head -c 3M /dev/urandom >long; echo >short; sleep 0.1");
    for version in VERSIONS {
        let mount = server.mount(version, "--cache-seconds 0");
        let mut python = mount.python();
        // The kernel is slow to reclaim pages that are mapped.
        python.exec("held = [mmap(os.open(it, 0), 0, prot=1) for it in ('long', 'short')]");
        python.exec("for it in held: it[:]");
        let reads = server.count("READ");
        assert!(reads > 0);
        let sums = "md5sum long short long short";
        assert_eq!(mount.run(sums), server.run(sums));
        assert_eq!(server.count("READ"), reads, "on {version}");
    }
}

#[test]
fn opens_under_a_delegation_take_no_call_until_it_is_recalled() {
    let server = Server::start();
    server.run("printf old >file; sleep 0.1");
    let mount = server.mount("4.2", LONG_CACHE);
    let mut python = mount.python();
    // The server gives a delegation only once it has tried the way back to the client.
    wait_until(|| {
        let calls = server.calls();
        let texts = python.eval("{Path('file').read_text() for _ in range(20)}");
        assert_eq!(texts, "{'old'}");
        server.calls() == calls
    });
    server.mount("4.2", "").run("printf new 1<>file");
    assert!(server.count("DELEGRETURN") > 0);
    assert_eq!(python.eval("Path('file').read_text()"), "new");
}

#[test]
fn a_listing_brings_attributes_and_a_small_file_then_takes_one_call() {
    const FILES: u64 = 200;
    let server = Server::start();
    server.run(&format!("for n in {{1..{FILES}}}; do seq $n >$n; done"));
    for version in VERSIONS {
        let mount = server.mount(version, LONG_CACHE);
        let calls = server.calls();
        assert_eq!(mount.run("ls -ln"), server.run("ls -ln"));
        assert!(server.calls() - calls < FILES / 10, "on {version}");

        let calls = server.calls();
        // No file system lists them in this order, so none is read ahead.
        let read = "cat $(printf '%s\\n' * | rev | sort | rev)";
        assert_eq!(mount.run(read), server.run(read));
        assert_eq!((server.calls() - calls) / FILES, 1, "on {version}");
    }
}

#[test]
fn files_that_were_read_ahead_in_the_order_of_the_listing_are_still_checked_at_their_open() {
    let server = Server::start();
    for version in VERSIONS {
        server.run("for n in {1..100}; do printf old >$n; done; sleep 0.1");
        let mount = server.mount(version, LONG_CACHE);
        let mut python = mount.python();
        let reads = server.count("READ");
        python.exec(
            "names = os.listdir(); read = lambda some: {Path(it).read_text() for it in some}",
        );
        assert_eq!(python.eval("read(names[:40])"), "{'old'}");
        wait_until(|| server.count("READ") > reads + 45);
        server.run("for n in {1..100}; do printf new 1<>$n; done");
        assert_eq!(python.eval("read(names[40:])"), "{'new'}", "on {version}");
    }
}

#[test]
fn a_large_directory_is_listed_again_in_place_of_a_lookup_for_each_file() {
    const FILES: u64 = 1000;
    let server = Server::start();
    server.run(&format!("seq {FILES} | xargs touch"));
    let mount = server.mount("4.2", "--cache-seconds 5");
    let mut python = mount.python();
    python.exec("import time; names = os.listdir(); time.sleep(5)");
    server.run("seq 10 | xargs truncate -s 7");
    let listings = server.count("READDIR");
    let total = |names| format!("sum(os.stat(it).st_size for it in {names})");
    python.eval(&total("names[:100]"));
    wait_until(|| server.count("READDIR") > listings);
    assert_eq!(python.eval(&total("names")), "70");
    assert!(server.count("LOOKUP") < FILES / 2);
}

#[test]
fn sendfile_copies_all_of_a_file_that_grew_while_another_program_had_it_open() {
    let server = Server::start();
    for version in VERSIONS {
        server.run("printf old >file");
        let mount = server.mount(version, LONG_CACHE);
        let mut python = mount.python();
        python.exec("held = os.open('file', os.O_RDONLY); copy = os.memfd_create('copy')");
        server.run("printf more >>file");
        let copied = python.eval("os.sendfile(copy, os.open('file', os.O_RDONLY), 0, 99)");
        assert_eq!(copied, "7", "on {version}");
        assert_eq!(python.eval("os.pread(copy, 99, 0)"), "b'oldmore'");
    }
}
