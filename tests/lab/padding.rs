//! XDR round-up padding in chunks (RFC 8166, sections 3.4.5.2 and 3.4.6.2), against nfsd.
//!
//! nfsd's private data turns padding off, so these tests force it on. nfsd's trace points tell
//! how long the chunks that it got really were.

use std::fs;
use std::os::unix::fs::symlink;

use crate::harness::{Checked, Lab, Link, User, give_to_user, host_script, write_pattern};

lab_tests! {
    fn padded_writes_and_reads_work_over_roce() { writes_and_reads_at_each_remainder(Link::ROCE) }
    fn padded_writes_and_reads_work_over_iwarp() { writes_and_reads_at_each_remainder(Link::IWARP) }
    fn padded_symlinks_work_over_roce() { symlinks_at_each_remainder(Link::ROCE) }
    fn padded_symlinks_work_over_iwarp() { symlinks_at_each_remainder(Link::IWARP) }

    fn private_data_from_nfsd_turns_padding_off() {
        let lab = Lab::take(Link::ROCE);
        write_pattern(&lab.scratch().join("file"), 8193);
        assert_eq!(copy(&lab, "auto", "file", &lab.url("/export/file")).read_chunk_bytes, 8193);
    }
}

fn writes_and_reads_at_each_remainder(link: Link) {
    let lab = Lab::take(link);
    for size in (8192..8196).chain(200_000..200_004) {
        let name = size.to_string();
        let padded = usize::next_multiple_of(size, 4);
        write_pattern(&lab.scratch().join(&name), size);
        let url = lab.url(&format!("/export/{name}"));

        assert_eq!(copy(&lab, "always", &name, &url).read_chunk_bytes, padded);
        let stored = lab.run(&format!("md5sum </export/{name}"));
        assert_eq!(
            stored,
            host_script(lab.scratch(), &format!("md5sum <{name}"))
        );

        let room = copy(&lab, "always", &url, "back").write_chunk_bytes;
        assert!(
            room >= padded && room.is_multiple_of(4),
            "{room} for {size}"
        );
        host_script(lab.scratch(), &format!("cmp {name} back; rm back"));
    }
}

fn symlinks_at_each_remainder(link: Link) {
    let lab = Lab::take(link);
    for length in 4000..4004 {
        let name = length.to_string();
        let padded = usize::next_multiple_of(length, 4);
        let target: String = ('a'..='z').cycle().take(length).collect();
        let directory = lab.scratch().join(&name);
        fs::create_dir(&directory).unwrap();
        symlink(&target, directory.join("link")).unwrap();
        give_to_user(&directory);
        let url = lab.url(&format!("/export/{name}"));

        assert_eq!(copy(&lab, "always", &name, &url).read_chunk_bytes, padded);
        assert_eq!(lab.run(&format!("readlink -n /export/{name}/link")), target);

        copy(&lab, "always", &url, "back");
        assert_eq!(
            host_script(lab.scratch(), "readlink -n back/link; rm -r back"),
            target
        );
    }
}

/// The lengths of all the segments that nfsd decoded, added up.
struct Offered {
    read_chunk_bytes: usize,
    write_chunk_bytes: usize,
}

fn copy(lab: &Lab, padding: &str, source: &str, destination: &str) -> Offered {
    lab.run(script!("trace-chunks"));
    lab.client(User::Ordinary, "cp")
        .args(["--nfs-version", "3"])
        .args(["-r", "--xdr-padding", padding, source, destination])
        .succeeds();
    let trace = lab.run("cd /sys/kernel/tracing; echo 0 >events/rpcrdma/enable; cat trace");
    Offered {
        read_chunk_bytes: segment_bytes(&trace, "svcrdma_decode_rseg").sum(),
        // The segments of one byte belong to the client's test of the path MTU.
        write_chunk_bytes: segment_bytes(&trace, "svcrdma_decode_wseg")
            .filter(|&bytes| bytes > 1)
            .sum(),
    }
}

/// A segment ends its line, as `LENGTH@OFFSET:HANDLE`.
fn segment_bytes(trace: &str, event: &str) -> impl Iterator<Item = usize> {
    trace
        .lines()
        .filter(move |line| line.contains(event))
        .map(|line| {
            line.rsplit([' ', '@'])
                .nth(1)
                .unwrap()
                .parse::<usize>()
                .unwrap()
        })
}
