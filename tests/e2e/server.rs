//! A `stardb` process on a free port, and clients of it.

use std::io::{BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use base64::prelude::*;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio_postgres::{AsyncMessage, Config, Error, NoTls, SimpleQueryMessage};

/// Only a test that is about to fail waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// No process that a test starts lives longer, so a test that waits for one fails rather than hangs.
const LIFETIME_SECONDS: u32 = 600;

#[expect(unsafe_code, reason = "an alarm that outlasts `exec` can only be set between that and `fork`")]
pub fn stardb() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stardb"));
    // SAFETY: the calls are async-signal-safe, and take no pointer.
    unsafe {
        command.pre_exec(|| {
            libc::alarm(LIFETIME_SECONDS);
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            // Kafka's mock leaves its sockets open across `exec`, and could not listen again if a server held them.
            libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC as i32);
            Ok(())
        });
    }
    command
}

/// The seeds that a variable names, as in `0..100`.
pub fn seeds(variable: &str, default: Range<u64>) -> Range<u64> {
    let given = std::env::var(variable).ok();
    given
        .as_deref()
        .and_then(|seeds| seeds.split_once(".."))
        .map_or(default, |(first, end)| first.parse().unwrap()..end.parse().unwrap())
}

pub struct Server {
    pub process: Child,
    pub port: u16,
    flags: Vec<String>,
    pub folder: TempDir,
    log: Log,
}

type Log = Arc<Mutex<Vec<String>>>;

/// Starts a process, and returns it with the port that it says it listens on.
pub fn launch(command: &mut Command, kept: Log) -> (Child, u16) {
    let mut process = command.args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
    let mut log = lines.inspect(move |line| kept.lock().unwrap().push(line.clone()));
    let listening = log.by_ref().inspect(|line| eprintln!("{line}")).find(|line| line.contains("listening"));
    std::thread::spawn(move || log.filter(|line| !line.contains("WARN")).for_each(|line| eprintln!("{line}")));
    (process, listening.expect("the server starts").rsplit(':').next().unwrap().parse().unwrap())
}

impl Server {
    pub fn start(flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::default();
        let (process, port) = launch(stardb().arg("serve").args(flags).current_dir(&folder), log.clone());
        Self { process, port, flags: flags.iter().map(|flag| flag.to_string()).collect(), folder, log }
    }

    /// Waits for a line of its log with some text in it.
    pub fn logged(&self, text: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(line) = self.log.lock().unwrap().iter().find(|line| line.contains(text)) {
                return line.clone();
            }
            assert!(Instant::now() < deadline, "{text} is not logged");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn with_manual_clock() -> Self {
        Self::start(&["--clock", "manual"])
    }

    /// Ends the process with SIGKILL, and starts another on the same data.
    pub fn crash(&mut self) {
        self.kill();
        self.restart();
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.process.id())]).status().unwrap().success()
        );
    }

    /// Makes its writes past so many bytes of a file fail.
    pub fn limit_file_size(&self, bytes: &str) {
        let limits = [format!("--pid={}", self.process.id()), format!("--fsize={bytes}:")];
        assert!(Command::new("prlimit").args(limits).status().unwrap().success());
    }

    pub fn restart(&mut self) {
        self.restart_with(&[]);
    }

    /// Starts it again with some variables.
    pub fn restart_with(&mut self, variables: &[(&str, &str)]) {
        let mut command = stardb();
        command.arg("serve").args(&self.flags).envs(variables.iter().copied()).current_dir(&self.folder);
        self.log.lock().unwrap().clear();
        (self.process, self.port) = launch(&mut command, self.log.clone());
    }

    pub fn data(&self) -> std::path::PathBuf {
        self.folder.path().join("stardb-data")
    }

    pub fn peak_megabytes(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
    }

    /// The status and the body of a page on its HTTP port.
    pub fn get(&self, path: &str, login: &str) -> (u16, String) {
        let (status, _, body) = self.request(path, login, "");
        (status, String::from_utf8(body).unwrap())
    }

    /// The status, the head and the body of the answer to a request with more lines in its head.
    pub fn request(&self, path: &str, login: &str, lines: &str) -> (u16, String, Vec<u8>) {
        Self::answer(self.send(&format!("GET {path}"), login, lines, b""))
    }

    /// The status and the body of the answer to a POST.
    pub fn post(&self, path: &str, login: &str, media_type: &str, body: impl AsRef<[u8]>) -> (u16, String) {
        let lines = format!("Content-Type: {media_type}\r\nContent-Length: {}\r\n", body.as_ref().len());
        let (status, _, body) = Self::answer(self.send(&format!("POST {path}"), login, &lines, body.as_ref()));
        (status, String::from_utf8(body).unwrap())
    }

    /// Sends a request to its HTTP port.
    pub fn send(&self, request: &str, login: &str, lines: &str, body: &[u8]) -> std::net::TcpStream {
        let address = self.logged("the console is at").rsplit('/').next().unwrap().to_owned();
        let mut socket = std::net::TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let login = BASE64_STANDARD.encode(login);
        let head = format!("{request} HTTP/1.0\r\nHost: localhost\r\n{lines}Authorization: Basic {login}\r\n\r\n");
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
        socket
    }

    fn answer(mut socket: std::net::TcpStream) -> (u16, String, Vec<u8>) {
        let mut reply = Vec::new();
        socket.read_to_end(&mut reply).unwrap();
        let body = reply.split_off(reply.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4);
        let head = String::from_utf8(reply).unwrap();
        (head[9..12].parse().unwrap(), head, body)
    }

    /// Waits until a probe has a status, and gives its body.
    pub fn await_probe(&self, path: &str, status: u16) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.get(path, "") {
                (found, body) if found == status => return body,
                other => assert!(Instant::now() < deadline, "{path}: {other:?}"),
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub async fn connect(&self) -> Client {
        Client::connect(self.port, "star", "").await.unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

pub struct Client {
    inner: tokio_postgres::Client,
    pub messages: mpsc::UnboundedReceiver<AsyncMessage>,
}

impl std::ops::Deref for Client {
    type Target = tokio_postgres::Client;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl std::ops::DerefMut for Client {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inner
    }
}

impl Client {
    pub async fn connect(port: u16, user: &str, password: &str) -> Result<Self, Error> {
        let (inner, mut connection) =
            Config::new().host("127.0.0.1").port(port).user(user).password(password).connect(NoTls).await?;
        let (sender, messages) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut incoming = futures::stream::poll_fn(|context| connection.poll_message(context));
            while let Some(Ok(message)) = incoming.next().await {
                _ = sender.send(message);
            }
        });
        Ok(Self { inner, messages })
    }

    /// The rows of some statements, as `psql -At` prints them but with NULL spelt out.
    pub async fn try_rows(&self, sql: &str) -> Result<Vec<String>, Error> {
        let line = |message: SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|column| row.get(column).unwrap_or("NULL")).collect::<Vec<_>>().join("|"))
            }
            _ => None,
        };
        Ok(self.simple_query(sql).await?.into_iter().filter_map(line).collect())
    }

    pub async fn rows(&self, sql: &str) -> Vec<String> {
        self.try_rows(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }

    /// The one number that a query gives.
    pub async fn number(&self, sql: &str) -> f64 {
        let rows = self.rows(sql).await;
        assert_eq!(rows.len(), 1, "{sql}");
        rows[0].parse().unwrap_or_else(|_| panic!("{sql}: {rows:?}"))
    }

    pub async fn copy(&self, sql: &str, data: impl Into<Bytes>) -> Result<u64, Error> {
        let mut sink = std::pin::pin!(self.copy_in(sql).await?);
        sink.send(data.into()).await?;
        sink.finish().await
    }

    /// Waits for a notification, and returns its channel and payload.
    pub async fn notification(&mut self) -> (String, String) {
        loop {
            if let AsyncMessage::Notification(heard) =
                tokio::time::timeout(PATIENCE, self.messages.recv()).await.unwrap().unwrap()
            {
                return (heard.channel().to_owned(), heard.payload().to_owned());
            }
        }
    }
}

pub fn sqlstate<T>(outcome: Result<T, Error>) -> String {
    outcome.err().and_then(|error| Some(error.code()?.code().to_owned())).unwrap_or_default()
}

pub fn files_under(path: &std::path::Path) -> Vec<std::path::PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().flat_map(|entry| files_under(&entry.path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}
