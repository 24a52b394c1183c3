//! The command line.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::load_formats::{DateOrder, DecimalMark};

const DEFAULT_DATA_DIR: &str = "./stardb-data";
const DEFAULT_LISTEN: &str = "127.0.0.1:7827";

#[derive(Parser)]
#[command(name = "stardb", version, about = "A database for live spatial data that speaks the PostgreSQL protocol")]
pub enum Command {
    /// Run a server
    Serve(Box<Serve>),
    /// Run a server in memory, with a simulated city streaming in
    Demo(Demo),
    /// Load CSV, JSON, GeoJSON, Parquet, a shapefile, GPX or a spreadsheet into a stream or a table
    Load(Box<Load>),
    /// Print the messages of a continuous query, one a line
    Listen(Listen),
    /// List, add or remove the nodes of a cluster
    Node(Node),
    /// Copy a running server or cluster into one file, as of one commit
    Backup(Backup),
    /// Make a new data directory from a backup
    Restore(Restore),
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Clock {
    /// The system's time
    #[default]
    Real,
    /// Starts at 1970, and moves only by `SELECT star.set_clock(...)`
    Manual,
}

#[derive(Args)]
pub struct Serve {
    /// Where the data is kept
    #[arg(long, env = "STARDB_DATA_DIR", default_value = DEFAULT_DATA_DIR, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// Keep nothing on disk
    #[arg(long, env = "STARDB_IN_MEMORY", conflicts_with = "data_dir", value_parser = clap::builder::BoolishValueParser::new())]
    pub in_memory: bool,
    /// The address for the PostgreSQL protocol
    #[arg(long, env = "STARDB_LISTEN", default_value = DEFAULT_LISTEN, value_name = "ADDR", value_parser = address)]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub console: Console,
    /// The address for other nodes [default: 127.0.0.1:7829]
    #[arg(long, env = "STARDB_PEER", value_name = "ADDR", value_parser = address)]
    pub peer: Option<SocketAddr>,
    /// The address that other nodes dial, if that is not `--peer`
    #[arg(long, env = "STARDB_ADVERTISE", value_name = "ADDR")]
    pub advertise: Option<String>,
    /// The peer address of any node of a cluster to join. A member ignores it
    #[arg(long, env = "STARDB_JOIN", value_name = "ADDR")]
    pub join: Option<String>,
    /// The secret that all nodes share [default: the password]. Prefer the variable
    #[arg(long, env = "STARDB_PEER_SECRET", hide_env_values = true, value_name = "SECRET", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub peer_secret: Option<String>,
    /// The authority that has signed every node's certificate, as PEM. With it, nodes speak TLS
    #[arg(long, env = "STARDB_PEER_CA", value_name = "FILE", requires = "tls_cert")]
    pub peer_ca: Option<PathBuf>,
    /// The memory for rows, indexes and queries [default: half of the machine's, or of the cgroup's]
    #[arg(long, env = "STARDB_MEMORY_LIMIT", value_name = "SIZE", value_parser = size)]
    pub memory_limit: Option<usize>,
    /// The disk space for the temporary files of queries that do not fit in memory [default: 100GB]
    #[arg(long, env = "STARDB_SPILL_LIMIT", value_name = "SIZE", value_parser = size)]
    pub spill_limit: Option<usize>,
    /// How many threads compute at once [default: one for each core]
    #[arg(long, env = "STARDB_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// How often the views are saved for a quick restart, or `off`
    #[arg(long, env = "STARDB_SNAPSHOT_INTERVAL", default_value = "1m", value_name = "TIME", value_parser = interval)]
    pub snapshot_interval: Duration,
    /// Log the statements that take this long, or `off`
    #[arg(long, env = "STARDB_SLOW_QUERY", default_value = "off", value_name = "TIME", value_parser = interval)]
    pub slow_query: Duration,
    #[arg(long, env = "STARDB_CLOCK", value_enum, default_value_t)]
    pub clock: Clock,
    /// The administrator's password, which is needed off loopback. Prefer the variable: other
    /// users of the machine can read a command line
    #[arg(long, env = "STARDB_PASSWORD", hide_env_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub password: Option<String>,
    /// The certificate chain for TLS, as PEM
    #[arg(long, env = "STARDB_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The private key for TLS, as PEM
    #[arg(long, env = "STARDB_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub enum Http {
    Off,
    At(SocketAddr),
}

#[derive(Args, Clone, Default)]
pub struct Console {
    /// The address for the console, the metrics and the health check, or `off` [default: 127.0.0.1:7828, if that is free]
    #[arg(long, env = "STARDB_HTTP", value_name = "ADDR", value_parser = http)]
    pub http: Option<Http>,
    /// The host names that the console answers to, besides localhost and any address
    #[arg(long, env = "STARDB_HTTP_HOST", value_name = "NAME,...", value_delimiter = ',')]
    pub http_host: Vec<String>,
    /// The sites whose pages may read vector tiles, such as https://maps.example.com
    #[arg(long, env = "STARDB_HTTP_ORIGIN", value_name = "URL,...", value_delimiter = ',')]
    pub http_origin: Vec<String>,
    /// Raster tiles for the console's map, such as https://tiles.example.com/{z}/{x}/{y}.png
    #[arg(long, env = "STARDB_TILES", value_name = "URL")]
    pub tiles: Option<String>,
}

#[derive(Args)]
pub struct Demo {
    /// How many nodes to run, all in this process
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    pub nodes: u8,
    #[command(flatten)]
    pub console: Console,
    /// The loopback address for the PostgreSQL protocol
    #[arg(long, env = "STARDB_LISTEN", default_value = DEFAULT_LISTEN, value_name = "ADDR", value_parser = address)]
    pub listen: SocketAddr,
}

/// How an ordinary client finds its server. The password is `PGPASSWORD`.
#[derive(Args)]
pub struct Client {
    #[arg(long, env = "PGHOST", default_value = "127.0.0.1", global = true)]
    pub host: String,
    #[arg(long, env = "PGPORT", default_value_t = 7827, global = true)]
    pub port: u16,
    #[arg(long, env = "PGUSER", default_value = "star", global = true)]
    pub user: String,
    /// The authority that has signed the server's certificate, as PEM. With it, the certificate is checked
    #[arg(long, env = "PGSSLROOTCERT", value_name = "FILE", global = true)]
    pub tls_ca: Option<PathBuf>,
    /// As in libpq [default: verify-full with --tls-ca, and otherwise prefer]
    #[arg(long, env = "PGSSLMODE", value_enum, value_name = "MODE", global = true)]
    pub ssl_mode: Option<SslMode>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Args)]
pub struct Node {
    #[command(subcommand)]
    pub action: NodeAction,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Backup {
    /// The file to write, which must not exist
    pub file: PathBuf,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Args)]
pub struct Restore {
    /// A file that `stardb backup` has written
    pub file: PathBuf,
    /// The directory, which must have no database in it
    #[arg(long, env = "STARDB_DATA_DIR", default_value = DEFAULT_DATA_DIR, value_name = "DIR")]
    pub data_dir: PathBuf,
}

#[derive(Subcommand)]
pub enum NodeAction {
    /// Show the nodes
    List,
    /// Add a running node that is empty
    Join { peer_addr: String },
    /// Move a node's data to the others, and remove it
    Leave { node_id: u32 },
}

impl Demo {
    /// The first node, or one that joins it.
    pub fn node(&self, join: Option<String>) -> Serve {
        let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
        Serve {
            data_dir: PathBuf::new(),
            in_memory: true,
            listen: if join.is_none() { self.listen } else { any_port },
            console: if join.is_none() {
                self.console.clone()
            } else {
                Console { http: Some(Http::Off), ..Console::default() }
            },
            peer: Some(any_port),
            advertise: None,
            join,
            peer_secret: None,
            peer_ca: None,
            memory_limit: None,
            spill_limit: None,
            threads: None,
            snapshot_interval: Duration::ZERO,
            slow_query: Duration::ZERO,
            clock: Clock::Real,
            password: None,
            tls_cert: None,
            tls_key: None,
        }
    }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.ok_or_else(|| format!("expected a host and a port, such as {DEFAULT_LISTEN}"))
}

fn http(text: &str) -> Result<Http, String> {
    if text == "off" { Ok(Http::Off) } else { address(text).map(Http::At) }
}

/// `off` is zero.
fn interval(text: &str) -> Result<Duration, String> {
    match text {
        "off" => Ok(Duration::ZERO),
        _ => humantime::parse_duration(text).map_err(|_| "expected a time, such as 30s or 1m, or off".to_owned()),
    }
}

fn size(text: &str) -> Result<usize, String> {
    stardb_types::parse_size(text).ok_or_else(|| "expected a size, such as 4GB".to_owned())
}

/// What a user may say about how rows are written.
#[derive(Parser, Clone)]
#[command(about = None, long_about = None)]
pub struct Choices {
    /// The names of the columns, if no row has them
    #[arg(long, value_name = "COL[,COL...]", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// The event time: one column, a date and a time of day, or year, month, day and so on
    #[arg(long, value_name = "COL[,COL...]", value_delimiter = ',')]
    pub time: Vec<String>,
    /// The column of longitudes
    #[arg(long, value_name = "COL", requires = "lat")]
    pub lon: Option<String>,
    /// The column of latitudes
    #[arg(long, value_name = "COL", requires = "lon")]
    pub lat: Option<String>,
    /// The column of shapes, or of points in one cell
    #[arg(long, value_name = "COL", conflicts_with_all = ["lon", "no_point"])]
    pub shape: Option<String>,
    /// Make no point or shape, and keep coordinates as they are
    #[arg(long, conflicts_with = "lon")]
    pub no_point: bool,
    /// The zone of times that have no offset
    #[arg(long, value_name = "ZONE", default_value = "UTC", allow_hyphen_values = true)]
    pub timezone: String,
    /// Whether 01/02/2024 has the month or the day first
    #[arg(long)]
    pub date_order: Option<DateOrder>,
    /// The decimal mark, where 1,234 or 1.234 could be read either way
    #[arg(long)]
    pub decimal: Option<DecimalMark>,
}

#[derive(Args)]
pub struct Listen {
    /// The continuous query
    pub query: String,
    /// Start with the kept messages whose seq is above this [default: only new ones]
    #[arg(long, value_name = "SEQ")]
    pub after: Option<u64>,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Parser)]
pub struct Load {
    /// The file, which may be gzipped, or - for standard input
    pub file: PathBuf,
    /// The stream or table, which is created if needed [default: the file's stem]
    #[arg(long, value_name = "NAME")]
    pub into: Option<String>,
    /// Create a table even if the rows have a time
    #[arg(long, conflicts_with_all = ["time", "replay"])]
    pub table: bool,
    #[command(flatten)]
    pub choices: Choices,
    /// The file's encoding, such as windows-1252 [default: UTF-8, or that of its byte order mark]
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<String>,
    /// Write bad rows to this file, as JSON Lines, and load the rest
    #[arg(long, value_name = "FILE")]
    pub rejects: Option<PathBuf>,
    /// Feed the rows in time order, shifted to now, at this many times their speed
    #[arg(long, value_name = "SPEED", value_parser = speed)]
    pub replay: Option<f64>,
    /// Go on reading a pipe or a growing file, and commit its rows as they come
    #[arg(long, conflicts_with = "replay")]
    pub follow: bool,
    #[command(flatten)]
    pub client: Client,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|speed| (0.001..=1e12).contains(speed)).ok_or("a speed is a number from 0.001 to 1e12")
}
