//! Measures a bare RoCE connection on loopback, with one thread for each end.
//!
//! `cargo run --release -p flitfs-rdma --example bandwidth -- [write|read|send] [BYTES] [DEPTH]`
//!
//! The pattern is that of an RPC: the client sends a request, the server moves the data with an
//! RDMA Write or Read, or not at all, and then it sends a reply.

use std::error::Error;
use std::time::{Duration, Instant};
use std::{env, future, thread};

use bytes::{Buf, BufMut};
use flitfs_rdma::{Completion, Config, Connection, Key, Listener, Provider, Segment};
use tokio::runtime::Builder;

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

#[derive(Clone, Copy, Debug)]
enum Mode {
    Write,
    Read,
    Send,
}

fn main() -> Outcome {
    let mut args = env::args().skip(1);
    let mode = match args.next().as_deref() {
        None | Some("write") => Mode::Write,
        Some("read") => Mode::Read,
        Some("send") => Mode::Send,
        Some(_) => return Err("the mode is write, read or send".into()),
    };
    let bytes = args.next().map_or(Ok(1 << 20), |arg| arg.parse())?;
    let depth = args.next().map_or(Ok(16), |arg| arg.parse())?;

    let server = Builder::new_current_thread().enable_all().build()?;
    let mut config = Config {
        udp_port: 0,
        ..Config::default()
    };
    let listener = Listener::bind(
        Provider::Roce,
        "127.0.0.1:0".parse()?,
        &config,
        &[server.handle().clone()],
    )?;
    config.udp_port = listener.udp_port().ok_or("no UDP port")?;
    let addr = listener.local_addr();
    server.spawn(serve(listener, mode, bytes));
    thread::Builder::new()
        .name("server".into())
        .spawn(move || server.block_on(future::pending::<()>()))?;

    let client = Builder::new_current_thread().enable_all().build()?;
    client.block_on(async {
        let connection = Connection::connect(Provider::Roce, addr, &config, &[]).await?;
        measure(connection, mode, bytes, depth).await
    })
}

async fn serve(mut listener: Listener, mode: Mode, bytes: usize) -> Outcome {
    let mut connection = listener.accept().await?.accept(&[])?;
    let data = connection.pool().copy_from(&vec![1; bytes]).freeze();
    loop {
        let key = match connection.completion().await? {
            Completion::Received {
                data: mut request, ..
            } => {
                let segment = Segment {
                    key: Key(request.get_u32()),
                    len: request.get_u32(),
                    addr: request.get_u64(),
                };
                match mode {
                    Mode::Write => connection.write(data.clone(), segment),
                    Mode::Read => {
                        connection.read(
                            segment.key.0.into(),
                            connection.pool().take(bytes),
                            vec![(0, segment)],
                        );
                        continue;
                    }
                    Mode::Send => {}
                }
                segment.key
            }
            Completion::Read { id, .. } => Key(id as u32),
            _ => continue,
        };
        connection.send(0, "reply".into(), Some(key));
    }
}

async fn measure(mut connection: Connection, mode: Mode, bytes: usize, depth: usize) -> Outcome {
    let source = connection.pool().copy_from(&vec![1; bytes]).freeze();
    let (start, mut outstanding, mut done) = (Instant::now(), 0, 0_u32);
    while start.elapsed() < Duration::from_secs(2) {
        for _ in outstanding..depth {
            let segment = match mode {
                Mode::Write => connection.expose_writable(connection.pool().take(bytes))?,
                Mode::Read | Mode::Send => connection.expose_readable(source.clone())?,
            };
            let mut request = Vec::new();
            request.put_u32(segment.key.0);
            request.put_u32(segment.len);
            request.put_u64(segment.addr);
            connection.send(0, request.into(), None);
        }
        outstanding = depth;
        match connection.completion().await? {
            Completion::Received {
                invalidated: Some(key),
                ..
            } => connection.revoke(0, key),
            Completion::Revoked { .. } => (outstanding, done) = (depth - 1, done + 1),
            _ => {}
        }
    }
    let rate = f64::from(done) / start.elapsed().as_secs_f64();
    match mode {
        Mode::Send => println!("{mode:?}: {rate:.0} round trips/s"),
        _ => println!(
            "{mode:?}: {rate:.0} ops/s, {:.0} MiB/s",
            rate * bytes as f64 / f64::from(1 << 20)
        ),
    }
    connection.close().await;
    Ok(())
}
