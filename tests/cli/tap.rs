//! A relay to a server's TCP port, which counts the bytes and can hold them up.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::sync::Arc;
use std::thread;

use flitfs_test_support::wait_until;
use parking_lot::{Condvar, Mutex};

use crate::fixture::{Fixture, succeed};

pub(crate) struct Tap<'a> {
    fixture: &'a Fixture,
    port: u16,
    flow: Arc<(Mutex<Flow>, Condvar)>,
}

struct Flow {
    /// The bytes relayed so far, in both directions together.
    passed: usize,
    limit: usize,
}

impl<'a> Tap<'a> {
    pub(crate) fn new(fixture: &'a Fixture) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let passed = 0;
        let limit = usize::MAX;
        let tap = Self {
            fixture,
            port: listener.local_addr().unwrap().port(),
            flow: Arc::new((Mutex::new(Flow { passed, limit }), Condvar::new())),
        };
        let flow = tap.flow.clone();
        let server_port = fixture.server.ports().tcp;
        thread::spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                let server = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
                pump(&client, &server, flow.clone());
                pump(&server, &client, flow.clone());
            }
        });
        tap
    }

    /// Like [`Fixture::command`], with URLs that lead through the tap.
    pub(crate) fn command(&self, line: &str) -> Command {
        let url = format!("nfs://127.0.0.1:{}", self.port);
        self.fixture.command(&line.replace('@', &url))
    }

    /// Starts `command`, and returns once it has moved `bytes`. The rest waits for [`Self::open`].
    pub(crate) fn hold(&self, command: &mut Command, bytes: usize) -> Child {
        let limit = {
            let mut flow = self.flow.0.lock();
            flow.limit = flow.passed + bytes;
            flow.limit
        };
        let mut child = command.spawn().unwrap();
        wait_until(|| {
            assert_eq!(child.try_wait().unwrap(), None);
            self.flow.0.lock().passed >= limit
        });
        child
    }

    /// Runs a command that must succeed. Returns how many bytes it moved.
    #[track_caller]
    pub(crate) fn measure(&self, line: &str) -> usize {
        let passed = || self.flow.0.lock().passed;
        let before = passed();
        succeed(&mut self.command(line));
        passed() - before
    }

    pub(crate) fn open(&self) {
        self.flow.0.lock().limit = usize::MAX;
        self.flow.1.notify_all();
    }
}

fn pump(from: &TcpStream, to: &TcpStream, flow: Arc<(Mutex<Flow>, Condvar)>) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            let is_held = |flow: &mut Flow| flow.passed >= flow.limit;
            let (flow, opened) = &*flow;
            let mut flow = flow.lock();
            opened.wait_while(&mut flow, is_held);
            flow.passed += len;
            drop(flow);
            if to.write_all(&buffer[..len]).is_err() {
                break;
            }
        }
        for stream in [from, to] {
            let _ = stream.shutdown(Shutdown::Both);
        }
    });
}
