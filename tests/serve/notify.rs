//! The notifications that the server sends to systemd, as in sd_notify(3).

use std::fs;
use std::os::unix::net::UnixDatagram;

use flitfs_test_support::{TIMEOUT, flitfs};
use rustix::process::Signal;

use crate::home::Home;

#[test]
fn systemd_is_notified_of_the_start_a_reload_and_the_stop() {
    let home = Home::new();
    fs::write(home.path("exports"), "").unwrap();
    let socket = UnixDatagram::bind(home.path("notify")).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let receive = || {
        let mut text = [0; 64];
        let len = socket.recv(&mut text).unwrap();
        text[..len].escape_ascii().to_string()
    };
    let mut flitfs = flitfs!();
    flitfs.env("NOTIFY_SOCKET", home.path("notify"));
    let server = home.serve_with(flitfs, &["--exports", "exports"]).unwrap();
    assert_eq!(receive(), r"READY=1\n");

    // The server is ready again whatever the file holds.
    fs::write(home.path("exports"), "bad").unwrap();
    server.signal(Signal::HUP);
    assert_eq!([receive(), receive()], [r"RELOADING=1\n", r"READY=1\n"]);
    server.signal(Signal::TERM);
    assert_eq!(receive(), r"STOPPING=1\n");
}
