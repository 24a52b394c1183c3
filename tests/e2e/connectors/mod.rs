//! Sources and sinks, against librdkafka's mock cluster, Debian's mosquitto, and an HTTP server of the test's own.

mod http;
mod kafka;
mod mqtt;

use crate::cluster::Cluster;
use crate::server::Client;

/// Kills the node that runs the connectors. Gives a client of another, or of the same once it is back if it is alone.
async fn fail_over(cluster: &mut Cluster) -> Client {
    if cluster.nodes.len() == 1 {
        cluster.crash();
        return cluster.client_of(1).await;
    }
    let leader = cluster.client_of(1).await.number("SELECT id FROM star.nodes WHERE role = 'leader'").await as usize;
    cluster.node(leader).kill();
    cluster.client_of(leader % cluster.nodes.len() + 1).await
}

/// The `n` of the rows in some payloads, each message once. Fails if a message is before one that it follows.
fn alerts(payloads: impl IntoIterator<Item = String>) -> Vec<i64> {
    let (mut latest, mut found) = (0, Vec::new());
    for payload in payloads {
        let message: serde_json::Value = serde_json::from_str(&payload).unwrap();
        let seq = message["seq"].as_u64().unwrap();
        assert!(latest == 0 || seq <= latest + 1, "{seq} after {latest}");
        if seq > latest {
            found.extend(message["rows"].as_array().unwrap().iter().map(|row| row["n"].as_i64().unwrap()));
            latest = seq;
        }
    }
    found
}
