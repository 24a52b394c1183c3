//! The `stardb` command: a database for live spatial data that speaks the PostgreSQL protocol.

mod backup;
mod client;
mod connectors;
mod decode;
mod demo;
mod embedded;
mod feed;
mod http;
mod ingest;
mod listen;
mod load;
mod load_formats;
mod memory;
mod messages;
mod node;
mod options;
mod protocol;
mod server;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::options::Command;
use crate::server::Server;

/// Queries compute on these threads, so there are some to spare for other connections.
const SPARE_THREADS: usize = 2;
const NUDGE_EVERY: Duration = Duration::from_millis(100);

fn main() -> ExitCode {
    let command = Command::parse();
    let filter = EnvFilter::try_from_env("STARDB_LOG")
        .unwrap_or_else(|_| EnvFilter::new("warn,stardb=info,geo=error,openraft::raft::responder=error"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("stardb: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Pins a thread of the pool to each core, unless the process has only a share of more cores. Otherwise the system
/// often wakes a thread on a busy core, and moves it milliseconds later.
fn start_pool(count: usize) -> anyhow::Result<()> {
    let cores = core_affinity::get_core_ids().filter(|cores| cores.len() == count).unwrap_or_default();
    let pin = move |thread: usize| {
        if let Some(core) = cores.get(thread) {
            _ = core_affinity::set_for_current(*core);
        }
    };
    Ok(rayon::ThreadPoolBuilder::new().num_threads(count).start_handler(pin).build_global()?)
}

/// Tokio has one thread attend to timers and sockets, and wakes no other when that one starts on a long computation.
/// A task from outside wakes another, so timeouts and cancels are seen in time.
fn nudge(runtime: tokio::runtime::Handle) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(NUDGE_EVERY);
            runtime.spawn(async {});
        }
    });
}

fn run(command: Command) -> anyhow::Result<()> {
    // The usual soft limit is less than the connections need.
    rlimit::increase_nofile_limit(u64::MAX)?;
    let threads = match &command {
        Command::Serve(options) => options.threads,
        _ => None,
    };
    let threads = threads.map_or(std::thread::available_parallelism()?.get(), usize::from);
    if matches!(command, Command::Serve(_) | Command::Demo(_)) {
        start_pool(threads)?;
    }
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads + SPARE_THREADS)
        .thread_stack_size(stardb_functions::STACK_BYTES)
        .enable_all()
        .build()?;
    nudge(runtime.handle().clone());
    let work = runtime.spawn(async move {
        match command {
            Command::Serve(options) => Server::start(&options).await?.run().await,
            Command::Load(options) => load::run(*options).await,
            Command::Listen(options) => listen::run(options).await,
            Command::Node(options) => node::run(options).await,
            Command::Backup(options) => backup::take(options).await,
            Command::Restore(options) => backup::restore(options),
            Command::Demo(options) => demo::run(options).await,
        }
    });
    let outcome = runtime.block_on(work)?;
    // Everything that was acknowledged is durable, so nothing has to be waited for.
    runtime.shutdown_background();
    outcome
}
