//! The progress bar.

use std::fs::File;
use std::io::Read;

use rustix::pty::{self, OpenptFlags};

use crate::fixture::Fixture;
use crate::tap::Tap;

#[test]
fn the_bar_shows_the_whole_tree_while_most_of_it_is_still_to_come() {
    let fixture = Fixture::new("tcp");
    // More long files than a copy has in flight.
    for n in 0..80 {
        fixture.put(format!("tree/{n}"), "");
        let file = File::options()
            .write(true)
            .open(fixture.path(format!("tree/{n}")));
        file.unwrap().set_len(1 << 20).unwrap();
    }
    fixture.put("tree/skipped", vec![0; 1 << 20]);
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = pty::openpt(flags).unwrap();
    pty::unlockpt(&screen).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&screen, flags).unwrap();
    let tap = Tap::new(&fixture);
    let mut sync = tap.command("sync --exclude skipped tree @/tree");
    let mut child = tap.hold(sync.env("TERM", "xterm").stderr(terminal), 20_000);
    drop(sync);

    let mut screen = File::from(screen);
    let mut shown = Vec::new();
    let mut wait_for = |text: &str| {
        while !String::from_utf8_lossy(&shown).contains(text) {
            let mut more = [0; 4096];
            // This fails if the command ends first.
            let len = screen.read(&mut more).expect(text);
            shown.extend(&more[..len]);
        }
    };
    wait_for(" of 80.00 MiB");
    tap.open();
    wait_for("copied 80 files, 80.00 MiB, in ");
    assert!(child.wait().unwrap().success());
}
