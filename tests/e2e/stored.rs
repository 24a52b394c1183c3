//! Backups, and the data of every released format, hold what a server that has run the same SQL holds.

use std::path::Path;
use std::process::Command;

use crate::cluster::Cluster;
use crate::server::{Client, Server, sqlstate, stardb};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");

async fn fill(client: &Client) {
    for sql in include_str!("../fixtures/contents.sql").lines() {
        client.rows(sql).await;
    }
}

/// Goes on with a database, and gives all that it then has and has sent.
async fn future_of(server: &Server) -> Vec<Vec<String>> {
    let client = Client::connect(server.port, "viewer", "secret").await.unwrap();
    let mut results = Vec::new();
    for sql in [
        "INSERT INTO posts (time, loc, text, n) VALUES (now(), 'POINT(-20 20)', 'bus', 10000)",
        "SELECT star.set_clock(now() + interval '1 minute')",
    ] {
        server.connect().await.rows(sql).await;
    }
    for sql in [
        "SELECT * FROM posts ORDER BY n",
        "SELECT Count() FROM posts WHERE loc INSIDE west AND text CONTAINS 'rain'",
        "SELECT * FROM every_type",
        "SELECT * FROM zones ORDER BY name",
        "SELECT * FROM star.topics",
        "SELECT * FROM by_zone ORDER BY zone",
        "SELECT * FROM loose",
        "SELECT name, retention, max_size FROM star.streams",
        "SELECT query, seq, part, (SELECT string_agg(row::text, ',' ORDER BY row::text) FROM jsonb_array_elements(payload::jsonb -> 'rows') AS rows (row))
         FROM star.messages WHERE query IN ('arrivals', 'leaving') ORDER BY 1, 2, 3",
    ] {
        assert!(!results.push_mut(client.rows(sql).await).is_empty(), "{sql}");
    }
    results
}

async fn expected_future() -> Vec<Vec<String>> {
    let server = Server::with_manual_clock();
    fill(&server.connect().await).await;
    future_of(&server).await
}

/// Runs a command in a folder, and gives its complaint if it fails.
fn run(folder: &Path, arguments: &[&str]) -> Result<(), String> {
    let output = stardb().args(arguments).current_dir(folder).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

fn serve(folder: &Path, name: &str) -> Server {
    // The fixture's member is alone in its cluster, and known there by this address.
    let peer = ["--peer=127.0.0.1:0", "--advertise=127.0.0.1:7924"];
    Server::start(&[peer[0], peer[1], "--clock=manual", "--data-dir", folder.join(name).to_str().unwrap()])
}

#[tokio::test]
async fn the_data_of_format_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let expected = expected_future().await;
    let archive = format!("{FIXTURES}/format-1.tar.gz");
    assert!(Command::new("tar").args(["-xzf", &archive]).current_dir(&folder).status().unwrap().success());
    run(folder.path(), &["restore", "backup", "--data-dir", "restored"]).unwrap();
    for name in ["lone", "member", "restored"] {
        assert!(future_of(&serve(folder.path(), name)).await == expected, "{name}");
    }
    std::fs::write(folder.path().join("lone/format"), b"STAR\x03\0\0\0").unwrap();
    let refusal = run(folder.path(), &["serve", "--data-dir=lone", "--listen=127.0.0.1:0", "--http=off"]).unwrap_err();
    assert!(refusal.contains("has format version 3, and this StarDB reads"), "{refusal}");
}

/// Each transaction adds one number to a table, and a row for it in each of two places to a stream.
async fn write_forever(client: Client) {
    for n in 1.. {
        let rows = format!("INSERT INTO pairs (loc, n) VALUES ('POINT(-100 10)', {n}), ('POINT(100 -10)', {n})");
        client.rows(&format!("{rows}; INSERT INTO numbers VALUES ({n})")).await;
    }
}

async fn back_up_while_writing(nodes: usize) {
    let cluster = Cluster::with_manual_clock(nodes);
    let folder = tempfile::tempdir().unwrap();
    let client = cluster.connect().await;
    let port = cluster.nodes[nodes - 1].port.to_string();
    fill(&client).await;
    client.rows("CREATE TABLE numbers (n int); CREATE STREAM pairs (loc geometry, n int) WITH (replicas = 1)").await;
    client.rows("CREATE CONTINUOUS QUERY each AS SELECT n FROM pairs WHERE ST_X(loc) > 0").await;
    let writer = tokio::spawn(write_forever(cluster.connect().await));
    crate::cluster::eventually(&client, "SELECT count(*) > 5 FROM numbers", &["t"]).await;
    let before = client.number("SELECT max(n) FROM numbers").await;
    let path = folder.path().to_owned();
    tokio::task::spawn_blocking(move || run(&path, &["backup", "file", "--port", &port])).await.unwrap().unwrap();
    writer.abort();
    drop(cluster);

    run(folder.path(), &["restore", "file", "--data-dir", "restored"]).unwrap();
    let restored = serve(folder.path(), "restored");
    let client = restored.connect().await;
    let last = client.number("SELECT max(n) FROM numbers").await;
    assert!(last >= before);
    let counts = "SELECT (SELECT count(*) FROM numbers), Count() / 2, max(n), (SELECT count(*) FROM star.messages WHERE query = 'each') FROM pairs";
    assert_eq!(client.rows(counts).await, [format!("{last}|{last}|{last}|{last}")]);
    client.rows("DROP STREAM pairs CASCADE").await;
    assert!(future_of(&restored).await == expected_future().await);
}

#[tokio::test]
async fn a_backup_of_one_node_is_of_one_commit() {
    back_up_while_writing(1).await;
}

#[tokio::test]
async fn a_backup_of_three_nodes_is_of_one_commit() {
    back_up_while_writing(3).await;
}

#[tokio::test]
async fn a_backup_overwrites_nothing_and_a_damaged_one_is_never_served() {
    let server = Server::with_manual_clock();
    let folder = server.folder.path();
    let port = server.port.to_string();
    let client = server.connect().await;
    client.rows("CREATE USER writer PASSWORD 'x'; CREATE STREAM s (n int); INSERT INTO s VALUES (1)").await;
    assert_eq!(sqlstate(Client::connect(server.port, "writer", "x").await.unwrap().try_rows("BACKUP").await), "42501");
    run(folder, &["backup", "file", "--port", &port]).unwrap();
    assert!(run(folder, &["backup", "file", "--port", &port]).unwrap_err().contains("exists already"));
    assert!(run(folder, &["restore", "file"]).unwrap_err().contains("in use by another server"));
    run(folder, &["restore", "file", "--data-dir", "new"]).unwrap();
    assert!(run(folder, &["restore", "file", "--data-dir", "new"]).unwrap_err().contains("has a database"));

    let mut bytes = std::fs::read(folder.join("file")).unwrap();
    std::fs::write(folder.join("short"), &bytes[..bytes.len() - 16]).unwrap();
    *bytes.iter_mut().nth_back(40).unwrap() ^= 1;
    std::fs::write(folder.join("flipped"), bytes).unwrap();
    for name in ["short", "flipped"] {
        let directory = format!("--data-dir={name}-data");
        assert!(run(folder, &["restore", name, &directory]).unwrap_err().contains(&format!("\"{name}\" is damaged")));
        let refusal = run(folder, &["serve", &directory, "--listen=127.0.0.1:0", "--http=off"]).unwrap_err();
        assert!(refusal.contains("a restore that did not finish"), "{refusal}");
    }
}

#[tokio::test]
async fn a_slow_backup_of_a_cluster_has_the_rows_that_are_deleted_meanwhile() {
    let cluster = Cluster::with_manual_clock(2);
    let folder = tempfile::tempdir().unwrap();
    let mut reader = cluster.connect().await;
    let client = cluster.connect().await;
    client
        .rows("CREATE STREAM s (time timestamptz); INSERT INTO s SELECT '1960-01-01' FROM generate_series(1, 5000)")
        .await;
    let transaction = reader.transaction().await.unwrap();
    let portal = transaction.bind("BACKUP", &[]).await.unwrap();
    let mut rows = transaction.query_portal(&portal, 1).await.unwrap();
    client.rows("SELECT pg_sleep(0.5); ALTER STREAM s SET (retention = '1 hour')").await;
    client.rows("SELECT pg_sleep(4)").await;
    rows.extend(transaction.query_portal(&portal, 0).await.unwrap());
    std::fs::write(folder.path().join("file"), Vec::from_iter(rows.iter().map(|row| row.get::<_, &[u8]>(0))).concat())
        .unwrap();
    run(folder.path(), &["restore", "file", "--data-dir", "restored"]).unwrap();
    assert_eq!(serve(folder.path(), "restored").connect().await.rows("SELECT Count() FROM s").await, ["5000"]);
}
