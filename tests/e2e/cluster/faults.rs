//! Faults under load. `FAULT_SEEDS=0..20` runs more of them.

use std::time::Duration;

use rand::prelude::*;

use super::workload::Workload;
use super::{Cluster, eventually, settled};
use crate::server::{Client, sqlstate};

async fn node_where(client: &Client, condition: &str) -> usize {
    let sql = format!("SELECT min(id) FROM star.nodes WHERE {condition}");
    eventually(client, &format!("SELECT ({sql}) IS NOT NULL"), &["t"]).await;
    client.rows(&sql).await[0].parse().unwrap()
}

fn seeds() -> std::ops::Range<u64> {
    crate::server::seeds("FAULT_SEEDS", 0..1)
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_pauses_and_partitions_lose_nothing() {
    for seed in seeds() {
        let mut cluster = Cluster::start(3, &[]);
        let mut random = StdRng::seed_from_u64(seed);
        let workload = Workload::start(&cluster, seed).await;
        let victims = ["role = 'leader'", "role = 'follower'", "runs_queries"];
        let mut faults: Vec<_> =
            ["kill", "pause", "isolate"].into_iter().flat_map(|fault| victims.map(|victim| (fault, victim))).collect();
        faults.shuffle(&mut random);
        for (fault, victim) in faults {
            workload.goes_on("calm").await;
            let node = node_where(&cluster.connect().await, victim).await;
            let witness = cluster.client_of(node % 3 + 1).await;
            tokio::time::sleep(Duration::from_millis(random.random_range(0..200))).await;
            match fault {
                "kill" => cluster.node(node).kill(),
                "pause" => cluster.node(node).signal("STOP"),
                _ => cluster.network.isolate(cluster.ip(node)),
            }
            workload.goes_on(&format!("seed {seed}: {fault} of node {node}, where {victim}")).await;
            // At times it stays away until its cells have been copied again.
            if random.random_bool(0.25) {
                settled(&witness, 2).await;
            }
            match fault {
                "kill" => cluster.node(node).restart(),
                "pause" => cluster.node(node).signal("CONT"),
                _ => cluster.network.heal(),
            }
            workload.find_nodes(&cluster);
            settled(&witness, 3).await;
        }
        cluster.nodes.iter_mut().for_each(|node| node.kill());
        cluster.nodes.iter_mut().for_each(|node| node.restart());
        workload.find_nodes(&cluster);
        workload.goes_on("a kill of all nodes").await;
        workload.check(&cluster.connect().await).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_node_grows_and_shrinks_under_load_with_kills_in_mid_move() {
    for seed in seeds() {
        let mut cluster = Cluster::start(1, &[]);
        let workload = Workload::start(&cluster, seed).await;
        let client = cluster.client_of(1).await;
        for size in 2..=4 {
            workload.goes_on("calm").await;
            cluster.add(Some(size - 1));
            if size > 2 {
                // The first kill hits the node that receives cells, and the second one that gives them.
                let moving = format!("SELECT count(*) > 0 FROM star.partitions WHERE {size} = ANY(moving_to)");
                eventually(&client, &moving, &["t"]).await;
                cluster.node(if size == 3 { 3 } else { 2 }).crash();
            }
            workload.find_nodes(&cluster);
            eventually(&client, "SELECT count(*) FROM star.nodes WHERE rows > 0", &[&size.to_string()]).await;
            settled(&client, size).await;
        }
        // Cells return to nodes that may still have their old rows. The founder goes too, by its own statement.
        for (node, asked) in [(4, 2), (1, 1), (3, 2)] {
            cluster.client_of(asked).await.rows(&format!("ALTER CLUSTER DROP NODE {node}")).await;
            cluster.node(node).kill();
            workload.goes_on(&format!("node {node} has left")).await;
        }
        cluster.node(2).crash();
        workload.find_nodes(&cluster);
        workload.goes_on("a restart of the last node").await;
        let last = cluster.client_of(2).await;
        assert_eq!(last.rows("SELECT id, role, state FROM star.nodes").await, ["2|leader|up"]);
        workload.check(&last).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_copy_or_a_quorum_a_statement_fails() {
    let mut cluster = Cluster::start(3, &[]);
    let client = cluster.client_of(1).await;
    client
        .rows(
            "CREATE STREAM s (n int, loc geometry) WITH (replicas = 1); CREATE TABLE t (n int); INSERT INTO t VALUES (1);
             INSERT INTO s SELECT n, ST_Point(n % 100, n / 100) FROM generate_series(0, 4999) n",
        )
        .await;
    let inside = |node| {
        format!("SELECT ST_AsText(ST_Centroid(cell)) FROM star.partitions WHERE node = {node} AND rows > 0 LIMIT 1")
    };
    let kept = client.rows(&inside(1)).await.remove(0);
    let lost = client.rows(&inside(3)).await.remove(0);
    cluster.node(3).kill();
    eventually(&client, "SELECT state FROM star.nodes WHERE id = 3", &["down"]).await;
    let other = cluster.client_of(2).await;
    let insert = format!("INSERT INTO s VALUES (-1, '{kept}'), (-1, '{lost}')");
    let (read, written) = tokio::join!(client.try_rows("SELECT count(*) FROM s"), other.try_rows(&insert));
    assert_eq!([sqlstate(read), sqlstate(written)], ["57P03"; 2]);
    assert_eq!(sqlstate(client.try_rows("ALTER CLUSTER DROP NODE 3").await), "55000");
    other.rows(&format!("INSERT INTO s VALUES (-2, '{kept}')")).await;
    assert_eq!(other.rows(&format!("SELECT sum(n) FROM s WHERE loc INSIDE '{kept}' AND n < 0")).await, ["-2"]);

    cluster.node(2).kill();
    eventually(&client, "SELECT count(*) FROM star.nodes WHERE state = 'unreachable'", &["2"]).await;
    for sql in ["SELECT * FROM t", "INSERT INTO t VALUES (2)", "CREATE TABLE u (n int)"] {
        assert_eq!(sqlstate(client.try_rows(sql).await), "57P03", "{sql}");
    }
    [2, 3].into_iter().for_each(|node| cluster.node(node).restart());
    eventually(&client, "SELECT count(*), (SELECT sum(n) FROM t) FROM s", &["5001|1"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_the_log_has_left_behind_starts_from_a_snapshot() {
    let mut cluster = Cluster::start(3, &[]);
    let client = cluster.client_of(1).await;
    client
        .rows(
            "CREATE STREAM s (n int, loc geometry) WITH (replicas = 1); CREATE STREAM emptied (n int); CREATE TABLE t (filler text);
             INSERT INTO s SELECT n, ST_Point(n % 100, n / 100) FROM generate_series(0, 4999) n;
             INSERT INTO emptied SELECT generate_series(1, 100)",
        )
        .await;
    // It is killed without a checkpoint, so it has its only copy of some rows as staged ones.
    cluster.node(3).kill();
    client.rows("TRUNCATE emptied").await;
    for _ in 0..80 {
        client.rows("TRUNCATE t; INSERT INTO t VALUES (repeat('x', 1000000))").await;
    }
    for node in [1, 2] {
        let first_file = cluster.node(node).folder.path().join("stardb-data/raft/0000000000000001.log");
        while first_file.exists() {
            client.rows("TRUNCATE t; INSERT INTO t VALUES (repeat('x', 1000000))").await;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
    for _ in 0..2 {
        cluster.node(3).crash();
        let sql = "SELECT count(*), sum(n), (SELECT count(*) FROM emptied), (SELECT sum(length(filler)) FROM t) FROM s";
        eventually(&cluster.client_of(3).await, sql, &["5000|12497500|0|1000000"]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_stop_one_by_one_find_each_other_again() {
    let mut cluster = Cluster::start(3, &[]);
    let client = cluster.client_of(1).await;
    client.rows("CREATE TABLE t (n int)").await;
    // The founder's log is then the longest, and its checkpoint knows no other node.
    cluster.node(3).kill();
    client.rows("INSERT INTO t VALUES (1)").await;
    cluster.node(2).signal("STOP");
    _ = tokio::time::timeout(Duration::from_millis(300), client.try_rows("INSERT INTO t VALUES (0)")).await;
    (1..=2).for_each(|node| cluster.node(node).kill());
    [1, 3].into_iter().for_each(|node| cluster.node(node).restart());
    eventually(&cluster.client_of(3).await, "SELECT sum(n) FROM t", &["1"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_queries_go_on_once_a_stream_with_lost_cells_is_truncated() {
    let mut cluster = Cluster::start(3, &[]);
    let mut client = cluster.client_of(2).await;
    client
        .rows(
            "CREATE STREAM s (n int) WITH (replicas = 1); INSERT INTO s SELECT generate_series(1, 3000);
             CREATE CONTINUOUS QUERY total AS SELECT Count() FROM s; LISTEN total",
        )
        .await;
    // The owner goes with its cells, so the next one cannot load the query.
    cluster.node(1).kill();
    eventually(&client, "SELECT runs_queries FROM star.nodes WHERE id = 1", &["f"]).await;
    client.rows("TRUNCATE s").await;
    client.rows("ALTER CLUSTER DROP NODE 1").await;
    client.rows("INSERT INTO s VALUES (1), (2)").await;
    while !client.notification().await.1.contains(r#"[{"count":2}]"#) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_result_reaches_a_listener_on_another_node() {
    let cluster = Cluster::with_manual_clock(2);
    let mut client = cluster.client_of(2).await;
    client
        .rows(
            "CREATE TABLE t AS SELECT repeat('x', 5000) AS filler FROM generate_series(1, 2000);
             CREATE CONTINUOUS QUERY q AS SELECT * FROM t SYNC 1 second; LISTEN q",
        )
        .await;
    client.rows("SELECT star.set_clock(to_timestamp(1))").await;
    for seq in 1..=2 {
        for part in 1..=2000 {
            let (_, payload) = client.notification().await;
            assert!(payload.contains(&format!(r#""seq":{seq},"#)) && payload.contains(&format!(r#""part":{part},"#)));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_of_tables_wait_once_stalled_queries_are_far_behind() {
    let mut cluster = Cluster::start(3, &["--clock=manual", "--memory-limit=128MB"]);
    let client = cluster.client_of(1).await;
    client
        .rows(
            "CREATE STREAM s (n int, loc geometry) WITH (replicas = 1); CREATE TABLE t (note text); INSERT INTO t VALUES ('');
             INSERT INTO s SELECT n, ST_Point(n % 90, n % 79) FROM generate_series(1, 5000) n;
             CREATE CONTINUOUS QUERY q AS SELECT n % 2, Count() FROM s GROUP BY 1",
        )
        .await;
    let owner = node_where(&client, "runs_queries").await;
    cluster.node(owner).kill();
    let client = cluster.client_of(owner % 3 + 1).await;
    node_where(&client, "state = 'down'").await;
    client.rows("SET statement_timeout = '5s'").await;
    let update = "UPDATE t SET note = repeat('x', 1000000) || random()";
    let mut states = Vec::new();
    while states.len() < 40 && states.last().is_none_or(String::is_empty) {
        states.push(sqlstate(client.try_rows(update).await));
    }
    assert!((10..25).contains(&states.len()) && states.last().unwrap() == "57014", "{states:?}");
    cluster.node(owner).restart();
    client.rows("RESET statement_timeout").await;
    client.rows(update).await;
    eventually(&client, "SELECT * FROM q ORDER BY 1", &["0|2500", "1|2500"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_streams_fail_over_and_come_back_together() {
    let mut cluster = Cluster::with_manual_clock(3);
    let client = cluster.client_of(1).await;
    let create = |number| {
        format!(
            "CREATE STREAM s{number} (loc geometry); INSERT INTO s{number} SELECT ST_Point(n, n) FROM generate_series(1, 20) n;"
        )
    };
    client.rows(&String::from_iter((0..150).map(create))).await;
    cluster.node(3).kill();
    for up in [2, 3] {
        settled(&client, up).await;
        assert_eq!(client.rows("SELECT count(*), min(rows), max(rows) FROM star.streams").await, ["150|20|20"]);
        assert_eq!(client.rows("SELECT sum(rows) FROM star.nodes").await, ["3000"]);
        if up == 2 {
            cluster.node(3).restart();
        }
    }
}
