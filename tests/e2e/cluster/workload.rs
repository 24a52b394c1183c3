//! Writers, readers and listeners that run through any fault, and what must hold for them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rand::prelude::*;
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_postgres::AsyncMessage;

use super::Cluster;
use crate::server::{Client, PATIENCE};

const SCHEMA: &str = "
    CREATE STREAM events (id int8, n int, time timestamptz, loc geometry(Point), text text);
    CREATE TABLE ledger (id int8 PRIMARY KEY, size int8);
    CREATE CONTINUOUS QUERY firsts AS SELECT Istream(id) FROM events WHERE n = 0;
    CREATE CONTINUOUS QUERY expired AS SELECT Dstream(id) FROM events [RANGE 1 second] WHERE n = 0 AND time > '2000-01-01';
    CREATE CONTINUOUS QUERY total AS SELECT Count() FROM events SYNC 200 ms";
/// So many regional queries are spread over the nodes.
const FENCES: usize = 36;
/// A single row, a few, enough for every node, and enough for files.
const SIZES: [u64; 8] = [1, 1, 5, 5, 60, 60, 300, 9000];
/// What a statement may fail with while nodes are lost: no quorum or copy, and an unknown outcome.
const OUTAGES: [&str; 2] = ["57P03", "08007"];

#[derive(Default)]
struct Shared {
    /// Each node's port, which changes when it restarts.
    ports: Mutex<Vec<u16>>,
    /// How often the ports have been set, which sends the writers and readers back to their own nodes.
    homecomings: AtomicU64,
    is_over: AtomicBool,
    acknowledged: Mutex<BTreeMap<u64, u64>>,
    /// The transactions that have been told that they did not commit.
    refused: Mutex<BTreeSet<u64>>,
    reads: AtomicU64,
}

pub struct Workload {
    shared: Arc<Shared>,
    tasks: Vec<JoinHandle<()>>,
    listeners: Vec<(Arc<Mutex<Heard>>, JoinHandle<()>)>,
}

/// For each query the last `seq` that a listener has had, and the ids that it has heard, in order.
type Heard = BTreeMap<String, (u64, Vec<u64>)>;

/// The rows that a regional query is about.
fn fence(number: usize) -> String {
    let [x, y] = [-74.1 + (number % 6) as f64 * 0.06, 40.5 + (number / 6) as f64 * 0.06];
    format!("FROM events WHERE n < 5 AND loc INSIDE bbox({x}, {y}, {}, {})", x + 0.1, y + 0.1)
}

impl Shared {
    /// A client of some node, or of the next that answers.
    async fn connect(&self, node: &mut usize) -> Client {
        loop {
            let ports = self.ports.lock().unwrap().clone();
            if let Ok(Ok(client)) =
                timeout(Duration::from_secs(1), Client::connect(ports[*node % ports.len()], "star", "")).await
            {
                return client;
            }
            *node += 1;
        }
    }

    /// Moves on to another node after a failure, which must be an outage or a lost connection.
    async fn recover(&self, error: tokio_postgres::Error, node: &mut usize) -> Client {
        assert!(error.code().is_none_or(|code| OUTAGES.contains(&code.code()) || code.code() == "57P01"), "{error:?}");
        *node += 1;
        self.connect(node).await
    }

    async fn go_home(&self, client: &mut Client, node: &mut usize, home: usize, seen: &mut u64) {
        if std::mem::replace(seen, self.homecomings.load(Ordering::Relaxed)) != *seen {
            *node = home;
            *client = self.connect(node).await;
        }
    }

    fn rows(&self) -> u64 {
        self.acknowledged.lock().unwrap().values().sum()
    }
}

async fn write(shared: Arc<Shared>, mut node: usize, seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    let first = node as u64 * 1_000_000;
    let home = node;
    let mut seen = 0;
    let mut client = shared.connect(&mut node).await;
    for id in (first..).take_while(|_| !shared.is_over.load(Ordering::Relaxed)) {
        shared.go_home(&mut client, &mut node, home, &mut seen).await;
        let size = *SIZES[..if id % 16 == 0 { 8 } else { 7 }].choose(&mut random).unwrap();
        let row = |n| match random.random_range(0..10) {
            0 => format!("{id}\t{n}\t\\N\tw{}\n", n % 7),
            _ => format!(
                "{id}\t{n}\tPOINT({} {})\tw{}\n",
                random.random_range(-74.1..-73.7),
                random.random_range(40.5..40.9),
                n % 7
            ),
        };
        let rows: String = (0..size).map(row).collect();
        let transaction = async {
            client.batch_execute(&format!("BEGIN; INSERT INTO ledger VALUES ({id}, {size})")).await?;
            client.copy("COPY events (id, n, loc, text) FROM STDIN", rows).await?;
            client.batch_execute("COMMIT").await
        };
        match transaction.await {
            Ok(()) => _ = shared.acknowledged.lock().unwrap().insert(id, size),
            Err(error) => {
                shared
                    .refused
                    .lock()
                    .unwrap()
                    .extend(error.code().filter(|code| code.code() == OUTAGES[0]).map(|_| id));
                client = shared.recover(error, &mut node).await;
            }
        }
        sleep(Duration::from_millis(20)).await;
    }
}

async fn read(shared: Arc<Shared>, mut node: usize) {
    let queries = [
        "SELECT count(*) FROM events",
        "SELECT count(n + 1) FROM events",
        "SELECT sum(rows) FROM (SELECT count(*) AS rows FROM events WHERE loc INSIDE bbox(-75, 40, -73, 41)
                                UNION ALL SELECT count(*) FROM events WHERE loc IS NULL) parts",
    ];
    let home = node;
    let mut seen = 0;
    let mut client = shared.connect(&mut node).await;
    for query in queries.iter().cycle().take_while(|_| !shared.is_over.load(Ordering::Relaxed)) {
        shared.go_home(&mut client, &mut node, home, &mut seen).await;
        let acknowledged = shared.rows();
        match client.try_rows(&format!("SELECT ({query}), (SELECT coalesce(sum(size), 0) FROM ledger)")).await {
            Ok(rows) => {
                let (counted, expected) = rows[0].split_once('|').unwrap();
                assert_eq!(counted, expected, "{query} has seen a part of a transaction");
                assert!(counted.parse::<u64>().unwrap() >= acknowledged, "{query} has missed an acknowledged row");
                shared.reads.fetch_add(1, Ordering::Relaxed);
            }
            Err(error) => client = shared.recover(error, &mut node).await,
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Takes a message. After a reconnection some come twice, from `star.messages` and as notifications.
fn hear(heard: &mut Heard, payload: &str, caught_up: &BTreeMap<String, u64>) {
    let message: Value = serde_json::from_str(payload).unwrap();
    let query = message["query"].as_str().unwrap();
    let seq = message["seq"].as_u64().unwrap();
    let (last, ids) = heard.entry(query.to_owned()).or_default();
    let rows = message["rows"].as_array().unwrap_or_else(|| panic!("{payload}"));
    if caught_up.get(query).is_some_and(|caught_up| seq <= *caught_up) {
        return;
    }
    if query == "total" {
        assert!(seq > *last && rows[0]["count"].as_u64() >= ids.last().copied(), "{payload} after {last}");
        ids.extend(rows[0]["count"].as_u64());
    } else {
        assert_eq!(seq, *last + u64::from(message["part"] == 1), "{payload}");
        ids.extend(rows.iter().map(|row| row["id"].as_u64().unwrap()));
    }
    *last = seq;
}

async fn listen(shared: Arc<Shared>, mut node: usize, heard: Arc<Mutex<Heard>>) {
    let mut client = shared.connect(&mut node).await;
    loop {
        let last = |query: &str| heard.lock().unwrap().get(query).map_or(0, |(seq, _)| *seq);
        let resume = format!(
            "SELECT payload FROM star.messages WHERE query = 'firsts' AND seq > {} OR query = 'expired' AND seq > {} ORDER BY seq, part",
            last("firsts"),
            last("expired")
        );
        let missed = async {
            client.batch_execute("LISTEN firsts; LISTEN expired; LISTEN total").await?;
            client.try_rows(&resume).await
        };
        match missed.await {
            Ok(missed) => missed.iter().for_each(|payload| hear(&mut heard.lock().unwrap(), payload, &BTreeMap::new())),
            Err(error) => {
                client = shared.recover(error, &mut node).await;
                continue;
            }
        }
        let caught_up = heard.lock().unwrap().iter().map(|(query, (seq, _))| (query.clone(), *seq)).collect();
        while let Some(message) = client.messages.recv().await {
            if let AsyncMessage::Notification(notification) = message {
                hear(&mut heard.lock().unwrap(), notification.payload(), &caught_up);
            }
        }
        client = shared.connect(&mut node).await;
    }
}

impl Workload {
    pub async fn start(cluster: &Cluster, seed: u64) -> Self {
        let fences =
            (0..FENCES).map(|n| format!("; CREATE CONTINUOUS QUERY fence{n} AS SELECT Istream(id, n) {}", fence(n)));
        cluster.client_of(1).await.rows(&format!("{SCHEMA}{}", fences.collect::<String>())).await;
        let mut workload = Self { shared: Arc::default(), tasks: Vec::new(), listeners: Vec::new() };
        workload.find_nodes(cluster);
        for node in 0..3 {
            let shared = &workload.shared;
            let heard = Arc::<Mutex<Heard>>::default();
            workload.tasks.extend([
                tokio::spawn(write(shared.clone(), node, seed + node as u64)),
                tokio::spawn(read(shared.clone(), node)),
            ]);
            workload.listeners.push((heard.clone(), tokio::spawn(listen(shared.clone(), node, heard))));
        }
        workload
    }

    pub fn find_nodes(&self, cluster: &Cluster) {
        *self.shared.ports.lock().unwrap() = cluster.nodes.iter().map(|node| node.port).collect();
        self.shared.homecomings.fetch_add(1, Ordering::Relaxed);
    }

    async fn until(&self, what: &str, holds: impl Fn() -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !holds() {
            let all = self.tasks.iter().chain(self.listeners.iter().map(|(_, task)| task));
            assert!(!all.into_iter().any(JoinHandle::is_finished), "a client has failed while waiting until {what}");
            assert!(Instant::now() < deadline, "it never came to pass that {what}");
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits until more has been written and read.
    pub async fn goes_on(&self, after: &str) {
        let progress = || (self.shared.acknowledged.lock().unwrap().len(), self.shared.reads.load(Ordering::Relaxed));
        let (writes, reads) = progress();
        let start = Instant::now();
        self.until(&format!("work goes on after {after}"), || progress().0 > writes + 8 && progress().1 > reads + 3)
            .await;
        eprintln!("work went on within {:?} after {after}", start.elapsed());
    }

    /// Ends the work, and checks what the cluster and the listeners have.
    pub async fn check(mut self, client: &Client) {
        self.shared.is_over.store(true, Ordering::Relaxed);
        for task in self.tasks.drain(..) {
            task.await.unwrap();
        }
        let ledger = client.rows("SELECT id, size, size * (size - 1) / 2 FROM ledger ORDER BY 1").await;
        assert_eq!(client.rows("SELECT id, count(*), sum(n) FROM events GROUP BY 1 ORDER BY 1").await, ledger);
        let ids: Vec<u64> = ledger.iter().map(|row| row.split('|').next().unwrap().parse().unwrap()).collect();
        assert!(self.shared.acknowledged.lock().unwrap().keys().all(|id| ids.contains(id)), "a transaction is lost");
        assert!(
            self.shared.refused.lock().unwrap().iter().all(|id| !ids.contains(id)),
            "a refused transaction is there"
        );
        for number in 0..FENCES {
            let messages = format!("FROM star.messages WHERE query = 'fence{number}'");
            let sent = format!(
                "SELECT (row ->> 'id')::int8, (row ->> 'n')::int
                 FROM (SELECT jsonb_array_elements(payload::jsonb -> 'rows') AS row {messages}) rows ORDER BY 1, 2"
            );
            assert_eq!(
                client.rows(&sent).await,
                client.rows(&format!("SELECT id, n {} ORDER BY 1, 2", fence(number))).await
            );
            assert_eq!(client.rows(&format!("SELECT coalesce(max(seq), 0) = count(*) {messages}")).await, ["t"]);
        }
        let total: u64 = client.rows("SELECT sum(size) FROM ledger").await[0].parse().unwrap();
        let heard_of =
            |heard: &Mutex<Heard>, query: &str| heard.lock().unwrap().get(query).cloned().unwrap_or_default().1;
        let first = &self.listeners[0].0;
        for (heard, _) in &self.listeners {
            let has_all =
                || heard_of(heard, "firsts").len() >= ids.len() && heard_of(heard, "total").last() == Some(&total);
            self.until("a listener has heard everything", has_all).await;
            assert_eq!(heard_of(heard, "firsts"), heard_of(first, "firsts"), "listeners hear one order");
            let mut firsts = heard_of(heard, "firsts");
            firsts.sort_unstable();
            assert_eq!(firsts, ids);
            // A row that took more than a second to commit was never in the window.
            let expired = heard_of(heard, "expired");
            assert!(
                expired.len() > ids.len() / 4 && expired.len() == BTreeSet::from_iter(&expired).len(),
                "{expired:?}"
            );
        }
        self.listeners.iter().for_each(|(_, task)| task.abort());
    }
}
