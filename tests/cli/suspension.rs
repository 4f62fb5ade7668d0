//! A command that is stopped for longer than its timeout, as by Ctrl-Z.

use std::process::Child;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{Fixture, TRANSPORTS};

#[test]
fn a_copy_goes_on_after_a_suspension_longer_than_the_timeout() {
    let data = vec![7; 24 << 20];
    let copy = |transport, version| {
        let fixture = Fixture::new(transport);
        fixture.put("big", &data);
        let line = format!("cp big @/ --timeout 4 --nfs-version {version}");
        let mut child = fixture.command(&line).spawn().unwrap();
        // Polled often, so that the signal comes while most of the file is still to be sent.
        while !has_data(&fixture) && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(1));
        }
        suspend(&child, Duration::from_secs(5));
        let output = child.wait_with_output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{transport}, {version}: {stderr}");
        assert!(fs::read(fixture.path("export/big")).unwrap() == data);
    };
    thread::scope(|scope| {
        for (transport, version) in TRANSPORTS.into_iter().zip(["3", "4.2", "4.1", "3"]) {
            scope.spawn(move || copy(transport, version));
        }
    });
}

fn has_data(fixture: &Fixture) -> bool {
    let mut entries = fs::read_dir(fixture.path("export")).unwrap();
    entries.any(|entry| entry.unwrap().metadata().is_ok_and(|file| file.len() > 0))
}

fn suspend(child: &Child, time: Duration) {
    kill_process(Pid::from_child(child), Signal::STOP).unwrap();
    // The process must see real time pass.
    thread::sleep(time);
    kill_process(Pid::from_child(child), Signal::CONT).unwrap();
}
