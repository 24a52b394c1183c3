//! Nodes that are stopped in turn, or started from an old copy of their directory.

use std::process::Command;

use super::{Cluster, eventually, settled};
use crate::server::{Client, stardb};

async fn insert(client: &Client, rows: usize) {
    client
        .rows(&format!("INSERT INTO s SELECT ST_Point(n % 90, n % 79, 4326) FROM generate_series(1, {rows}) n"))
        .await;
}

#[tokio::test]
async fn once_all_are_ready_the_next_node_can_be_stopped() {
    let mut cluster = Cluster::start(3, &["--clock=manual", "--http=127.0.0.1:0"]);
    cluster.connect().await.rows("CREATE STREAM s (loc geometry(Point, 4326))").await;
    insert(&cluster.connect().await, 20_000).await;
    for (round, node) in (1..).zip([3, 2, 1, 3]) {
        cluster.nodes.iter().for_each(|node| _ = node.await_probe("/ready", 200));
        cluster.node(node).kill();
        let other = node % 3 + 1;
        assert_eq!(cluster.node(other).get("/ready", "").0, 503);
        let client = cluster.client_of(other).await;
        assert_eq!(client.number("SELECT count(*) FROM s").await, f64::from(round * 20_000));
        insert(&client, 20_000).await;
        assert_eq!(cluster.node(other).get("/health", "").0, 200);
        cluster.node(node).restart();
    }
}

/// Stops a node, and copies its directory to another name or back.
fn copy_directory(cluster: &mut Cluster, node: usize, from: &str, to: &str) {
    cluster.node(node).kill();
    let script = format!("rm -rf {to} && cp -a {from} {to}");
    assert!(
        Command::new("sh").args(["-c", &script]).current_dir(&cluster.node(node).folder).status().unwrap().success()
    );
}

#[tokio::test]
async fn a_node_that_starts_from_an_old_copy_fetches_what_it_lacks() {
    let mut cluster = Cluster::with_manual_clock(3);
    let client = cluster.client_of(1).await;
    client.rows("CREATE STREAM s (loc geometry(Point, 4326)); CREATE TABLE t (text text)").await;
    insert(&client, 5000).await;
    copy_directory(&mut cluster, 3, "stardb-data", "old");
    cluster.node(3).restart();
    // The second time it is too far behind for the log, and gets a snapshot.
    for (round, padding) in [(2, 0), (3, 80)] {
        settled(&client, 3).await;
        insert(&client, 5000).await;
        cluster.client_of(3).await.rows("CHECKPOINT").await;
        for _ in 0..padding {
            client.rows("TRUNCATE t; INSERT INTO t VALUES (repeat('x', 1000000))").await;
        }
        copy_directory(&mut cluster, 3, "old", "stardb-data");
        cluster.node(3).restart();
        cluster.node(3).logged("its directory is an old copy");
        assert_eq!(cluster.client_of(3).await.number("SELECT count(*) FROM s").await, f64::from(round * 5000));
    }
    settled(&client, 3).await;
    cluster.node(2).kill();
    insert(&client, 5000).await;
    assert_eq!(cluster.client_of(3).await.rows("SELECT count(*) FROM s").await, ["20000"]);
}

#[tokio::test]
async fn an_old_copy_does_not_serve_in_the_place_of_rows_that_only_its_node_had() {
    let mut cluster = Cluster::with_manual_clock(3);
    let client = cluster.client_of(1).await;
    client.rows("CREATE STREAM s (loc geometry(Point, 4326)) WITH (replicas = 1)").await;
    copy_directory(&mut cluster, 3, "stardb-data", "old");
    cluster.node(3).restart();
    settled(&client, 3).await;
    insert(&client, 5000).await;
    copy_directory(&mut cluster, 3, "stardb-data", "new");
    let peer = format!("--peer={}:{}", cluster.ip(3), super::PEER_PORT);
    let advertised = cluster.address(3);
    let flags =
        ["serve", "--data-dir=old", "--clock=manual", "--listen=127.0.0.1:0", &peer, "--advertise", &advertised];
    let output = stardb().args(flags).current_dir(&cluster.node(3).folder).output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains(r#"no other node has some rows of stream "s""#),
        "{output:?}"
    );
    cluster.node(3).restart();
    eventually(&client, "SELECT count(*) FROM s", &["5000"]).await;
}

#[tokio::test]
async fn a_truncate_in_a_transaction_gives_up_the_cells_that_are_lost() {
    let mut cluster = Cluster::with_manual_clock(3);
    let client = cluster.client_of(1).await;
    client.rows("CREATE STREAM s (loc geometry(Point, 4326)) WITH (replicas = 1)").await;
    insert(&client, 5000).await;
    cluster.node(3).kill();
    client.rows("BEGIN; TRUNCATE s; COMMIT").await;
    eventually(&client, "SELECT count(*) FROM star.partitions WHERE node = 3", &["0"]).await;
    insert(&client, 100).await;
    assert_eq!(client.rows("SELECT count(*) FROM s").await, ["100"]);
}
