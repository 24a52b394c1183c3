//! Clusters of real processes, each on a loopback address of its own.

mod faults;
mod membership;
mod network;
mod restarts;
mod shards;
mod spreading;
mod workload;

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use self::network::Network;
use crate::server::{Client, PATIENCE, Server};

/// A node listens for peers on the first port, and the others reach it through a relay on the second.
const PEER_PORT: u16 = 7829;
const RELAY_PORT: u16 = 7830;

pub struct Cluster {
    /// By their ids less one.
    pub nodes: Vec<Server>,
    pub network: Network,
    subnet: [u8; 2],
    flags: Vec<String>,
    connections: AtomicUsize,
    crashes: usize,
}

/// Waits until a query gives some rows.
pub async fn eventually(client: &Client, sql: &str, expected: &[&str]) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match client.try_rows(sql).await {
            Ok(rows) if rows == expected => return,
            other => assert!(Instant::now() < deadline, "{sql}: {other:?}, and not {expected:?}"),
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

impl Cluster {
    /// One node is a lone one.
    pub fn start(size: usize, flags: &[&str]) -> Self {
        let (subnet, claim) = network::claim_subnet();
        // The relays keep their ports until the process ends.
        std::mem::forget(claim);
        let mut cluster = Self {
            nodes: Vec::new(),
            network: Network::default(),
            subnet,
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            connections: AtomicUsize::new(1),
            crashes: 0,
        };
        (0..size).for_each(|position| _ = cluster.add((position > 0).then_some(1)));
        cluster
    }

    pub fn with_manual_clock(size: usize) -> Self {
        Self::start(size, &["--clock", "manual"])
    }

    pub fn ip(&self, node: usize) -> Ipv4Addr {
        Ipv4Addr::new(127, self.subnet[0], self.subnet[1], node as u8)
    }

    pub fn address(&self, node: usize) -> String {
        format!("{}:{RELAY_PORT}", self.ip(node))
    }

    /// Starts another process, which joins through a node if one is given, and returns its number.
    pub fn add(&mut self, through: Option<usize>) -> usize {
        let node = self.nodes.len() + 1;
        self.network.relay(self.ip(node), RELAY_PORT, PEER_PORT);
        let mut flags =
            vec![format!("--peer={}:{PEER_PORT}", self.ip(node)), format!("--advertise={}", self.address(node))];
        flags.extend(through.map(|member| format!("--join={}", self.address(member))));
        self.nodes.push(Server::start(&flags.iter().chain(&self.flags).map(String::as_str).collect::<Vec<_>>()));
        node
    }

    pub fn node(&mut self, node: usize) -> &mut Server {
        &mut self.nodes[node - 1]
    }

    pub async fn client_of(&self, node: usize) -> Client {
        self.nodes[node - 1].connect().await
    }

    /// Connects to each node in turn.
    pub async fn connect(&self) -> Client {
        self.nodes[self.connections.fetch_add(1, Ordering::Relaxed) % self.nodes.len()].connect().await
    }

    /// Kills and restarts each node in turn.
    pub fn crash(&mut self) {
        let position = self.crashes % self.nodes.len();
        self.nodes[position].crash();
        self.crashes += 1;
    }
}

/// Waits until some number of nodes are up, and every cell has its copies on them.
pub async fn settled(client: &Client, nodes: usize) {
    let sql = "SELECT (SELECT count(*) FROM star.nodes WHERE state = 'up'), count(*) FROM star.partitions p, star.streams s
               WHERE s.name = p.stream AND (cardinality(moving_to) > 0 OR cardinality(p.replicas) <> least(s.replicas, NODES)
                  OR p.replicas && (SELECT array_agg(id) FROM star.nodes WHERE state <> 'up'))";
    eventually(client, &sql.replace("NODES", &nodes.to_string()), &[&format!("{nodes}|0")]).await;
}
