//! What a service manager is told.

use std::os::unix::net::UnixDatagram;

use flitfs_test_support::TIMEOUT;

use super::*;

#[test]
fn systemd_hears_of_the_start_a_reload_and_the_stop() {
    let home = Home::new();
    fs::write(home.0.path().join("exports"), "").unwrap();
    let socket = UnixDatagram::bind(home.0.path().join("notify")).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let hear = || {
        let mut text = [0; 64];
        let len = socket.recv(&mut text).unwrap();
        text[..len].escape_ascii().to_string()
    };
    let mut flitfs = flitfs!();
    flitfs.env("NOTIFY_SOCKET", home.0.path().join("notify"));
    let server = home.serve_with(flitfs, &["--exports", "exports"]).unwrap();
    assert_eq!(hear(), r"READY=1\n");

    // The server is ready again whatever the file holds.
    fs::write(home.0.path().join("exports"), "bad").unwrap();
    kill_process(Pid::from_child(&server.0), Signal::HUP).unwrap();
    assert_eq!([hear(), hear()], [r"RELOADING=1\n", r"READY=1\n"]);
    kill_process(Pid::from_child(&server.0), Signal::TERM).unwrap();
    assert_eq!(hear(), r"STOPPING=1\n");
}
