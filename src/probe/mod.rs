//! `flitfs probe`.

mod advice;

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use flitfs_client::probe::{Check, Fact, Probe, Problem, Report, Status, Step, Verdict, Working};
use flitfs_client::{Transport, Url, UrlError, Version};
use flitfs_server::XprtSec;
use serde_json::{Map, Value, json};

use crate::session::{Command, Session};
use crate::{Reported, output, shell};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The export, or a directory or file in it, as HOST:/PATH or nfs://HOST[:PORT]/PATH
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_source))]
    url: Url,
    /// Also write a scratch file, check its contents, and remove it
    #[arg(long)]
    write: bool,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

impl Command for Args {
    const TIMEOUT: Option<Duration> = Some(Probe::DEFAULT_STEP_TIMEOUT);

    async fn run(self, session: &Session) -> anyhow::Result<()> {
        let options = session.options();
        anyhow::ensure!(
            options.transport != Some(Transport::Tcp),
            "the probe checks RDMA, and TCP on the way: name an RDMA transport, or none"
        );
        let probe = Probe::new(self.url.clone(), options.clone());
        let probe = probe.step_timeout(options.timeout).write(self.write).run();
        let report = if self.write {
            session.run_to_completion(probe).await?
        } else {
            probe.await
        };
        let written = output::write(if self.json {
            format!("{:#}\n", to_json(&self.url, &report))
        } else {
            Text(&report).to_string()
        });
        // The exit status gives the verdict, even if standard output was closed early.
        match (written.await, report.verdict) {
            (Err(error), _) if !error.is::<output::Closed>() => Err(error),
            (_, Verdict::Works(_)) => Ok(()),
            (_, Verdict::Broken(_)) => Err(Reported.into()),
        }
    }
}

/// A URL, or `HOST:/PATH` as mount(8) takes it.
fn parse_source(text: OsString) -> anyhow::Result<Url> {
    match Url::parse(&text) {
        Err(UrlError::Scheme) => {}
        parsed => return Ok(parsed?),
    }
    let text = text.as_bytes();
    let slash = text.iter().position(|&byte| byte == b'/');
    let (source, path) = text.split_at(slash.unwrap_or(0));
    match source.strip_suffix(b":") {
        // With two slashes, it is a URL of another scheme.
        Some(host) if !path.starts_with(b"//") => {
            let url = [b"nfs://", host, path].concat();
            Ok(Url::parse(OsStr::from_bytes(&url))?)
        }
        _ => anyhow::bail!("expected HOST:/PATH or nfs://HOST[:PORT]/PATH"),
    }
}

/// A report for people.
struct Text<'a>(&'a Report);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for section in self.0.checks.chunk_by(|a, b| heading(a) == heading(b)) {
            writeln!(f, "{}", heading(&section[0]))?;
            let same_skip = |a: &Check, b: &Check| {
                is_skipped(a) && is_skipped(b) && advice::summary(a) == advice::summary(b)
            };
            for run in section.chunk_by(same_skip) {
                row(f, run)?;
            }
            writeln!(f)?;
        }
        match &self.0.verdict {
            Verdict::Works(working) => self.works(f, working),
            Verdict::Broken(check) => broken(f, check),
        }
    }
}

impl Text<'_> {
    fn works(&self, f: &mut Formatter, working: &Working) -> fmt::Result {
        let names: Vec<_> = working
            .transports
            .iter()
            .map(Transport::to_string)
            .collect();
        writeln!(
            f,
            "Verdict: NFS over RDMA works, over {}.",
            names.join(" and ")
        )?;
        let untried = self.0.checks.iter().filter(|check| {
            check.transport == Some(working.transports[0])
                && is_skipped(check)
                && !matches!(check.step, Step::ScratchFile | Step::Session)
        });
        for check in untried {
            writeln!(f, "  Not checked: {}.", check.step)?;
        }
        if !working.is_mountable() {
            return writeln!(f, "Only flitfs can use that; Linux cannot mount it.");
        }
        if !working.has_locks {
            wrapped(f, "", NO_LOCKS)?;
        }
        let note = working
            .mount_note
            .map(|note| format!(", {}", advice::mount_note(note)));
        wrapped(f, "", &format!("To mount it{}:", note.unwrap_or_default()))?;
        writeln!(f, "  {}", mount_command(working))
    }
}

fn broken(f: &mut Formatter, check: &Check) -> fmt::Result {
    write!(f, "Verdict: NFS over RDMA does not work")?;
    let Some(problem) = check.status.problem() else {
        return writeln!(f, ".");
    };
    writeln!(f, ": {}.", causes(problem))?;
    let over = check.transport.map(|transport| format!("{transport}, "));
    wrapped(
        f,
        "  Seen:  ",
        &format!(
            "{}{}: {}",
            over.unwrap_or_default(),
            check.step,
            advice::summary(check)
        ),
    )?;
    wrapped(f, "  To do: ", &advice::cure(check, problem))
}

/// One check, or several in a row that were skipped for the same reason.
fn row(f: &mut Formatter, run: &[Check]) -> fmt::Result {
    let check = &run[0];
    let step = match run.len() {
        1 => check.step.to_string(),
        count => format!("{count} steps"),
    };
    let label = match check.status {
        Status::Passed => "ok",
        Status::Failed(_) => "FAILED",
        _ => status(check),
    };
    let start = format!("  {label:8}{step:17}");
    wrapped(f, &start, &advice::summary(check))?;
    if let Some(problem) = check.status.problem() {
        let indent = start.len();
        wrapped(f, &format!("{:>indent$}", "cause: "), &causes(problem))?;
        wrapped(
            f,
            &format!("{:>indent$}", "to do: "),
            &advice::cure(check, problem),
        )?;
    }
    Ok(())
}

/// Writes `start` and then `text`, wrapped and indented to the width of `start`.
fn wrapped(f: &mut Formatter, start: &str, text: &str) -> fmt::Result {
    let indent = " ".repeat(start.len());
    let options = textwrap::Options::new(LINE_COLUMNS)
        .initial_indent(start)
        .subsequent_indent(&indent);
    let options = options
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    writeln!(f, "{}", textwrap::fill(text, options))
}

fn heading(check: &Check) -> String {
    match (check.transport, check.step) {
        (Some(transport), _) => format!("RDMA over {transport}"),
        (None, Step::Devices | Step::LockedMemory | Step::SocketBuffers | Step::UdpPort) => {
            "This host".into()
        }
        (None, _) => "The server, over TCP".into(),
    }
}

fn causes(problem: &Problem) -> String {
    let causes = [&problem.cause].into_iter().chain(&problem.alternatives);
    causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(", or ")
}

fn is_skipped(check: &Check) -> bool {
    matches!(check.status, Status::Skipped(_))
}

fn status(check: &Check) -> &'static str {
    match check.status {
        Status::Passed => "passed",
        Status::Skipped(_) => "skipped",
        Status::Warning(_) => "warning",
        Status::Failed(_) => "failed",
    }
}

fn mount_command(working: &Working) -> String {
    let host = match working.addr.ip() {
        IpAddr::V4(ip) => ip.to_string(),
        IpAddr::V6(ip) => format!("[{ip}]"),
    };
    let mount = shell::Mount {
        host: &host,
        export: &working.export,
        netid: "rdma",
        flavor: working.flavor,
        xprtsec: XprtSec::None,
        port: working.addr.port(),
        version: match (working.nfs_version, working.mount_port) {
            (Version::V3, Some(mount_port)) => shell::Version::V3 {
                mount_port,
                has_locks: working.has_locks,
            },
            (Version::V4_1, _) => shell::Version::V4 { minor: 1 },
            _ => shell::Version::V4 { minor: 2 },
        },
    };
    mount.command()
}

/// The report for programs. Every key is always present, and is null where it does not apply.
fn to_json(url: &Url, report: &Report) -> Value {
    let (working, failure) = match &report.verdict {
        Verdict::Works(working) => (Some(working), None),
        Verdict::Broken(check) => (None, Some(check)),
    };
    let transports = working.iter().flat_map(|working| &working.transports);
    json!({
        "format": JSON_FORMAT,
        "url": url.to_string(),
        "works": working.is_some(),
        "transports": transports.map(Transport::to_string).collect::<Vec<_>>(),
        "mount_command": working.filter(|working| working.is_mountable()).map(mount_command),
        "mount_note": working.and_then(|working| working.mount_note).map(advice::mount_note),
        "failure": failure.map(check_to_json),
        "checks": report.checks.iter().map(check_to_json).collect::<Vec<_>>(),
    })
}

fn check_to_json(check: &Check) -> Value {
    let problem = check.status.problem();
    let alternatives = problem.iter().flat_map(|problem| &problem.alternatives);
    let facts = check.facts.iter().map(|(name, fact)| {
        let value = match fact {
            Fact::Number(number) => json!(number),
            Fact::Flag(flag) => json!(flag),
            Fact::Names(names) => json!(names),
        };
        (name.to_string(), value)
    });
    json!({
        "transport": check.transport.map(|transport| transport.to_string()),
        "step": check.step.name(),
        "status": status(check),
        "summary": advice::summary(check),
        "cause": problem.map(|problem| problem.cause.name()),
        "alternatives": alternatives.map(|cause| cause.name()).collect::<Vec<_>>(),
        "cure": problem.map(|problem| advice::cure(check, problem)),
        "facts": facts.collect::<Map<_, _>>(),
    })
}

const NO_LOCKS: &str = "The probe did not reach the server's lock service through rpcbind. So the \
    command below has nolock, and its locks protect nothing between machines.";
const LINE_COLUMNS: usize = 100;
/// Goes up only if a key is removed or changes its meaning.
const JSON_FORMAT: u32 = 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_taken_as_mount_takes_it() {
        let parse = |text: &str| parse_source(text.into()).map(|url| url.to_string());
        for (text, url) in [
            ("files:/", "nfs://files/"),
            ("nfs:/a:/b c", "nfs://nfs/a:/b c"),
            ("[fd00::1]:/a", "nfs://[fd00::1]/a"),
            ("nfs://files:7/a", "nfs://files:7/a"),
        ] {
            assert_eq!(parse(text).unwrap(), url);
        }
        for text in ["files", "files:a", "/a:/b", "http://files/a"] {
            assert!(parse(text).unwrap_err().to_string().contains("HOST:/PATH"));
        }
        let error = parse("fd00::1:/a").unwrap_err();
        assert!(error.to_string().contains("[brackets]"));
    }
}
