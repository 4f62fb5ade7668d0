//! The `flitfs` command. Data goes to standard output, and everything else to standard error.

mod abstract_sockets;
mod advice;
mod bench;
mod capture;
mod cat;
mod connection_args;
mod cp;
mod df;
mod du;
mod key;
mod limits;
mod ls;
mod manual;
mod mkdir;
mod mount;
mod mv;
mod operands;
mod output;
mod parse;
mod probe;
mod rdma;
mod rm;
mod serve;
mod session;
mod shell;
mod signals;
mod stat;
mod status;
mod sync;
mod transfer;
mod walk;

use std::io::{self, Write};
use std::process::ExitCode;
use std::{env, fmt};

use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use session::WithServer;
use tracing::Level;

/// Each call allocates futures that are too large for the per-thread cache of glibc's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about, max_term_width = 80, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Say more on standard error; repeat for more still
    #[arg(short, long, global = true, action = ArgAction::Count, display_order = 900)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a directory, or those of an exports file
    Serve(serve::Args),
    /// Show the exports, clients and locks of the server on this machine
    Status(status::Args),
    /// Print your public key, which a colleague gives to `serve --allow-key`
    Key,
    /// Mount a directory of a server, without root
    Mount(mount::Args),
    /// Save what was written to a mount, and end it
    #[command(alias = "umount")]
    Unmount(mount::unmount::Args),
    /// List a directory
    Ls(WithServer<ls::Args>),
    /// Show a file's attributes
    Stat(WithServer<stat::Args>),
    /// Show how full a file system is
    Df(WithServer<df::Args>),
    /// Show how much space a tree takes
    Du(WithServer<du::Args>),
    /// Write files to standard output
    Cat(WithServer<cat::Args>),
    /// Copy a file or tree to, from or between servers
    Cp(WithServer<cp::Args>),
    /// Copy what is missing or different, and resume what was interrupted
    Sync(WithServer<sync::Args>),
    /// Make a directory
    Mkdir(WithServer<mkdir::Args>),
    /// Rename a file within an export
    Mv(WithServer<mv::Args>),
    /// Remove a file or tree
    Rm(WithServer<rm::Args>),
    /// Check a server step by step, and say where NFS over RDMA breaks
    Probe(WithServer<probe::Args>),
    /// Measure a server's throughput and latency
    Bench(WithServer<bench::Args>),
    /// Measure the latency and bandwidth of a bare RDMA connection
    Rdma(rdma::Args),
    /// Print a completion script for a shell
    Completions(manual::Completions),
    /// Write the man pages to a directory
    Man(manual::Man),
}

fn run(command: Command) -> anyhow::Result<()> {
    // A mount may start a program, which must get the caller's limits and signal dispositions.
    if !matches!(command, Command::Mount(_)) {
        limits::prepare()?;
    }
    match command {
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => status::run(args),
        Command::Key => key::run(),
        Command::Mount(args) => mount::run(args),
        Command::Unmount(args) => mount::unmount::run(&args),
        Command::Ls(command) => command.run(),
        Command::Stat(command) => command.run(),
        Command::Df(command) => command.run(),
        Command::Du(command) => command.run(),
        Command::Cat(command) => command.run(),
        Command::Cp(command) => command.run(),
        Command::Sync(command) => command.run(),
        Command::Mkdir(command) => command.run(),
        Command::Mv(command) => command.run(),
        Command::Rm(command) => command.run(),
        Command::Probe(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Rdma(args) => rdma::run(args),
        Command::Completions(args) => args.run(Cli::command()),
        Command::Man(args) => args.run(Cli::command()),
    }
}

fn main() -> ExitCode {
    let words = mount::fstab::expand(env::args_os().collect(), Cli::command);
    let cli = Cli::parse_from(words.unwrap_or_else(|error| error.exit()));
    start_logging(cli.verbose);
    match run(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) if error.is::<Reported>() => ExitCode::FAILURE,
        Err(error) => {
            report(&advice::explain(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

/// A failure whose causes have been reported already.
#[derive(Debug, thiserror::Error)]
#[error("see above")]
struct Reported;

fn report(error: &impl fmt::Display) {
    // If standard error cannot be written, there is nowhere to report that.
    let _ = writeln!(io::stderr(), "flitfs: {error:#}");
}

fn start_logging(verbose: u8) {
    let level = match verbose {
        0 => Level::INFO,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(io::stderr)
        .init();
}
