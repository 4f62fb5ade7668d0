//! Calls that run twice, because the first reply is lost with its connection.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use flitfs_nfs::Request;
use flitfs_nfs::v3;

use crate::server::{Scripted, TOP};
use crate::{local_file, on_call, upload};

#[tokio::test]
async fn a_change_that_runs_twice_succeeds() {
    upload_and_remove::<v3::Create>().await;
    upload_and_remove::<v3::Rename>().await;
    upload_and_remove::<v3::Remove>().await;
}

/// The first reply to `P` is lost.
async fn upload_and_remove<P: Request>() {
    let cut = Arc::new(AtomicBool::new(false));
    let asked = cut.clone();
    let mut server = Scripted::start(on_call::<P>(1, move |_| {
        asked.store(true, Ordering::SeqCst);
        None
    }));
    server.port = relay(server.port, cut);

    let (client, source) = (server.connect().await, local_file(b"data"));
    upload(&client, &source).run().await.unwrap();
    assert_eq!(server.files().nodes[TOP].entries, [(b"file".into(), 1)]);
    assert_eq!(server.files().nodes[1].stable, b"data");
    client.remove_file("/export/file").await.unwrap();

    let files = server.files();
    assert_eq!(files.nodes[TOP].entries, []);
    assert_eq!(files.log.iter().filter(|&&n| n == P::NUMBER).count(), 2);
}

/// A port that leads to `port`. Once `cut` is set, the next reply ends its connection instead.
fn relay(port: u16, cut: Arc<AtomicBool>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own_port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming() {
            let client = Arc::new(client.unwrap());
            let server = Arc::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
            let (from, to) = (client.clone(), server.clone());
            thread::spawn(move || io::copy(&mut &*from, &mut &*to));
            let mut reply = [0; 4096];
            while let Ok(len @ 1..) = (&*server).read(&mut reply)
                && !cut.swap(false, Ordering::SeqCst)
            {
                (&*client).write_all(&reply[..len]).unwrap();
            }
            let _ = client.shutdown(Shutdown::Both);
        }
    });
    own_port
}
