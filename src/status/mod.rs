//! `flitfs status`.

pub(crate) mod socket;

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{io, mem};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::geteuid;
use serde_json::{Map, Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use self::socket::{Request, SocketName, directory_id};
use crate::{Reported, output, report};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Ask only the server that keeps its state here [default: all of yours, or as root everybody's]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Take all opens, locks and delegations from the client with this ID, or all at this address
    #[arg(long, value_name = "ID|ADDR", conflicts_with = "json", value_parser = parse_client)]
    evict: Option<String>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut servers = Servers::find(&args).await?;
        match &args.evict {
            Some(target) => servers.evict(target).await?,
            None if args.json => servers.print_json().await?,
            None => servers.print_text().await?,
        }
        ensure!(!servers.has_failed, Reported);
        Ok(())
    })
}

/// The servers to ask. Any user can run one, or bind a name like theirs and answer anything or
/// nothing. So one that fails is reported, and does not keep the others from being asked.
struct Servers {
    /// The caller's own come first.
    connections: Vec<Connection>,
    has_failed: bool,
}

struct Connection {
    stream: UnixStream,
    /// The server's user, as the kernel tells it.
    uid: u32,
}

/// A server's answer, which may have yet to come.
struct Answer {
    uid: u32,
    text: JoinHandle<Result<String>>,
}

impl Servers {
    /// Connects to the servers that `args` mean. It is an error if there is none.
    async fn find(args: &Args) -> Result<Self> {
        let mut names = SocketName::all().context("cannot read /proc/net/unix")?;
        let mut none =
            "no flitfs server runs on this machine, in this network namespace".to_owned();
        let mut dir_owner = None;
        if let Some(dir) = &args.state_dir {
            let metadata = dir.metadata();
            let metadata = metadata.with_context(|| format!("cannot find {dir:?}"))?;
            names.retain(|name| name.state_dir == directory_id(&metadata));
            dir_owner = Some(metadata.uid());
            none += &format!(", with its state in {dir:?}");
        }
        let (mut connections, mut errors) = (Vec::new(), Vec::new());
        for name in &names {
            match Connection::open(name).await {
                Ok(connection) => connections.push(connection),
                // The server has stopped meanwhile.
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
                Err(error) => errors.push(error),
            }
        }
        // Only one server can have a state directory, though anybody can claim to have it.
        let is_credible = |it: &Connection| it.uid == 0 || Some(it.uid) == dir_owner;
        if dir_owner.is_some() && connections.iter().any(is_credible) {
            connections.retain(is_credible);
            errors.clear();
        }
        for error in &errors {
            report(&format_args!("cannot connect to a server: {error}"));
        }
        let has_failed = !errors.is_empty();
        ensure!(!has_failed || !connections.is_empty(), Reported);

        let own = geteuid().as_raw();
        let uid = connections.first().context(none)?.uid;
        connections.retain(|connection| own == 0 || connection.uid == own);
        ensure!(
            !connections.is_empty(),
            "the server runs as user {uid}, and answers only that user and root"
        );
        connections.sort_by_key(|connection| connection.uid);
        Ok(Self {
            connections,
            has_failed,
        })
    }

    async fn print_text(&mut self) -> Result<()> {
        let mut separator = "";
        for answer in self.ask(&Request::Text) {
            let heading = match answer.uid {
                uid if uid == geteuid().as_raw() => String::new(),
                uid => format!("A server of user {uid} says:\n"),
            };
            if let Some(text) = self.receive(answer, Ok).await {
                let text = escape_control_characters(&text);
                output::write(format!("{separator}{heading}{text}")).await?;
                separator = "\n";
            }
        }
        Ok(())
    }

    async fn print_json(&mut self) -> Result<()> {
        let parse = |text: String| Ok(serde_json::from_str::<Map<String, Value>>(&text)?);
        let mut servers = Vec::new();
        for answer in self.ask(&Request::Json) {
            let uid = answer.uid;
            if let Some(mut server) = self.receive(answer, parse).await {
                server.insert("uid".into(), uid.into());
                servers.push(server);
            }
        }
        let text = format!("{:#}\n", json!({ "servers": servers }));
        output::write(escape_control_characters(&text)).await
    }

    async fn evict(&mut self, target: &str) -> Result<()> {
        let servers = self.connections.len();
        ensure!(
            servers == 1 || target.parse::<IpAddr>().is_err(),
            "{servers} servers are running; choose one with --state-dir, or name the client by its ID"
        );
        let mut evicted = 0;
        for answer in self.ask(&Request::Evict(target)) {
            let count = self.receive(answer, |text| Ok(text.parse::<u32>()?)).await;
            evicted += u64::from(count.unwrap_or(0));
        }
        match evicted {
            0 if self.has_failed => {}
            0 => bail!(
                "no client that can hold anything has the ID or address {target}; see flitfs status"
            ),
            1 => report(&"evicted 1 client"),
            count => report(&format_args!("evicted {count} clients")),
        }
        Ok(())
    }

    /// Sends `request` to all servers at once.
    fn ask(&mut self, request: &Request) -> Vec<Answer> {
        let ask = |connection: Connection| Answer {
            uid: connection.uid,
            text: tokio::spawn(connection.ask(request.to_string())),
        };
        mem::take(&mut self.connections)
            .into_iter()
            .map(ask)
            .collect()
    }

    /// Waits for `answer` and parses it, or reports why that fails.
    async fn receive<T>(&mut self, answer: Answer, parse: fn(String) -> Result<T>) -> Option<T> {
        let parsed = async { parse(answer.text.await??).context("its answer makes no sense") };
        let failed = |error: anyhow::Error| {
            report(&error.context(format!("cannot ask a server of user {}", answer.uid)));
            self.has_failed = true;
        };
        parsed.await.map_err(failed).ok()
    }
}

impl Connection {
    /// This never waits: a socket whose queue is full fails at once.
    async fn open(name: &SocketName) -> io::Result<Self> {
        let stream = UnixStream::connect(name.path()).await?;
        let uid = stream.peer_cred()?.uid();
        Ok(Self { stream, uid })
    }

    async fn ask(mut self, request: String) -> Result<String> {
        let pid = self.stream.peer_cred()?.pid().unwrap_or(0);
        let mut answer = String::new();
        let exchange = async {
            self.stream.write_all(request.as_bytes()).await?;
            self.stream.shutdown().await?;
            let mut limited = self.stream.take(ANSWER_BYTES_MAX);
            limited.read_to_string(&mut answer).await
        };
        let timed_out = |_| anyhow!("process {pid} gave no answer in {TIMEOUT:?}");
        timeout(TIMEOUT, exchange).await.map_err(timed_out)??;
        ensure!(!answer.is_empty(), "it closed the connection");
        Ok(answer)
    }
}

/// Writes each control character but the newline as JSON would. JSON's own escapes leave out those
/// from U+007F on, and another user's server may escape nothing at all.
fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\n' {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

fn parse_client(text: &str) -> Result<String, &'static str> {
    let is_id = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !is_id && text.parse::<IpAddr>().is_err() {
        return Err("expected a client's ID or IP address, as flitfs status shows them");
    }
    Ok(text.to_ascii_lowercase())
}

const TIMEOUT: Duration = Duration::from_secs(30);
const ANSWER_BYTES_MAX: u64 = 1 << 30;
