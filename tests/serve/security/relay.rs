//! A relay of RPC records to a server's TCP port, which can change them on the way.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use flitfs_test_support::{read_record, record};
use parking_lot::Mutex;

use crate::raw_rpc::connect;

pub(super) struct Relay {
    pub(super) port: u16,
    /// Every record that has passed, in either direction, as it was sent on.
    pub(super) records: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Relay {
    /// `change` sees each record, and whether it is a call.
    pub(super) fn start(server_port: u16, change: fn(&mut [u8], bool)) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            records: Arc::default(),
        };
        let records = relay.records.clone();
        let pump = move |from: &TcpStream, to: &TcpStream, is_call| {
            let [from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
            let records = records.clone();
            thread::spawn(move || {
                while let Ok(message) = read_record(&from) {
                    let mut message = message.to_vec();
                    change(&mut message, is_call);
                    records.lock().push(message.clone());
                    _ = to.write_all(&record(&message));
                }
                _ = to.shutdown(Shutdown::Both);
            });
        };
        thread::spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                let server = connect(server_port);
                pump(&client, &server, true);
                pump(&server, &client, false);
            }
        });
        relay
    }
}
