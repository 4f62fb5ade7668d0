//! `flitfs status`.

pub(crate) mod socket;

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde_json::{Value, json};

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
    let servers = args.servers()?;
    if let Some(target) = &args.evict {
        return evict(&servers, target);
    }
    let request = if args.json {
        Request::Json
    } else {
        Request::Text
    };
    let (answers, outcome) = ask_all(&servers, &request);
    let text = if args.json {
        let servers = answers.iter().map(|answer| serde_json::from_str(answer));
        let servers = servers.collect::<Result<Vec<Value>, _>>()?;
        format!("{:#}\n", json!({ "servers": servers }))
    } else {
        without_control_characters(&answers.join("\n"))
    };
    output::print(text)?;
    outcome
}

impl Args {
    /// The servers to ask, of which there is at least one.
    fn servers(&self) -> Result<Vec<SocketName>> {
        let mut servers = SocketName::all().context("cannot read /proc/net/unix")?;
        let mut none =
            "no flitfs server runs on this machine, in this network namespace".to_owned();
        if let Some(dir) = &self.state_dir {
            let id = directory_id(dir).with_context(|| format!("cannot find {dir:?}"))?;
            servers.retain(|server| server.state_dir == id);
            none += &format!(", with its state in {dir:?}");
        }
        let uid = servers.first().context(none)?.uid;
        servers.retain(|server| geteuid().is_root() || server.uid == geteuid().as_raw());
        ensure!(
            !servers.is_empty(),
            "the server runs as user {uid}, and answers only that user and root"
        );
        Ok(servers)
    }
}

fn evict(servers: &[SocketName], target: &str) -> Result<()> {
    ensure!(
        servers.len() == 1 || target.parse::<IpAddr>().is_err(),
        "{} servers are running; choose one with --state-dir, or name the client by its ID",
        servers.len()
    );
    let (answers, outcome) = ask_all(servers, &Request::Evict(target));
    let counts = answers.iter().filter_map(|count| count.parse::<u32>().ok());
    match counts.map(u64::from).sum() {
        0 => {
            outcome?;
            bail!(
                "no client that can hold anything has the ID or address {target}; see flitfs status"
            )
        }
        1u64 => report(&"evicted 1 client"),
        count => report(&format_args!("evicted {count} clients")),
    }
    Ok(())
}

/// Returns the answers, and an error if a server gave none. That is reported, and does not keep the
/// others from being asked.
fn ask_all(servers: &[SocketName], request: &Request) -> (Vec<String>, Result<()>) {
    let mut answers = Vec::new();
    let mut outcome = Ok(());
    for server in servers {
        match ask(server, request) {
            Ok(answer) => answers.push(answer),
            Err(error) => {
                report(&error.context(format!("cannot ask a server of user {}", server.uid)));
                outcome = Err(Reported.into());
            }
        }
    }
    (answers, outcome)
}

fn ask(server: &SocketName, request: &Request) -> Result<String> {
    let mut stream = UnixStream::connect_addr(&server.address()?)?;
    let peer = socket_peercred(&stream)?;
    ensure!(
        geteuid().is_root() || peer.uid == geteuid(),
        "its socket belongs to user {}",
        peer.uid.as_raw()
    );
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(request.to_string().as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    match io::read_to_string(stream.take(ANSWER_BYTES_MAX)) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            bail!(
                "process {} gave no answer in {TIMEOUT:?}",
                peer.pid.as_raw_pid()
            )
        }
        Ok(answer) if answer.is_empty() => bail!("it closed the connection"),
        answer => Ok(answer?),
    }
}

/// A server escapes names itself. But root also asks other users' servers, which may be anything.
fn without_control_characters(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "?")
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
