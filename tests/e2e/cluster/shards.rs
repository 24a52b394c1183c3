//! Regional continuous queries on the nodes that hold their cells.

use rand::prelude::*;

use super::{Cluster, eventually, settled};
use crate::server::{Client, Server, sqlstate, stardb};

const NODES_IN_USE: &str = "SELECT count(DISTINCT node) FROM star.queries";

/// Queries of each way to run, over boxes that overlap each other and the cells' edges.
fn regional_queries(random: &mut StdRng) -> String {
    let kinds = [
        "SELECT Istream(n) FROM s WHERE INSIDE",
        "SELECT Count(), sum(n) FROM s [RANGE 30 seconds] WHERE INSIDE SYNC 10 seconds",
        "SELECT Dstream(n) FROM s [RANGE 20 seconds] WHERE INSIDE",
        "SELECT Istream(n % 3, count(DISTINCT n % 7)) FROM s [RANGE 40 seconds] WHERE INSIDE GROUP BY 1 SYNC 20 seconds",
        "SELECT Istream(n, name) FROM s [NOW] JOIN names USING (kind) WHERE INSIDE",
    ];
    let query = |number: usize| {
        let [x, y] = [(); 2].map(|()| random.random_range(0.0..0.8));
        let inside = format!("loc INSIDE bbox({x}, {y}, {}, {})", x + 0.2, y + 0.2);
        format!("CREATE CONTINUOUS QUERY q{number} AS {};", kinds[number % kinds.len()].replace("INSIDE", &inside))
    };
    (0..60).map(query).collect()
}

/// A cluster and a lone node that get the same statements.
struct Twins {
    clients: [Client; 2],
    random: StdRng,
    rounds: u64,
}

impl Twins {
    async fn run(&self, sql: &str) {
        for client in &self.clients {
            client.rows(sql).await;
        }
    }

    /// Adds rows, of which some have no location, and moves the clock.
    async fn write(&mut self, rounds: u64) {
        for _ in 0..rounds {
            self.rounds += 1;
            let row = |n| match [(); 2].map(|()| self.random.random_range(0.0..1.0)) {
                _ if n % 20 == 0 => format!("({n}, {}, NULL)", n % 3),
                [x, y] => format!("({n}, {}, 'POINT({x} {y})')", n % 3),
            };
            let rows: Vec<_> = (self.rounds * 200..(self.rounds + 1) * 200).map(row).collect();
            self.run(&format!("INSERT INTO s (n, kind, loc) VALUES {}", rows.join(", "))).await;
            self.run(&format!("SELECT star.set_clock(to_timestamp({}))", self.rounds * 10)).await;
        }
    }

    /// An Rstream's `seq` jumps at a move, so only its result is compared.
    async fn compare(&self, after: &str) {
        let sent = "SELECT query, seq, row::text FROM star.messages, jsonb_array_elements(payload::jsonb -> 'rows') row
                    WHERE payload::jsonb ->> 'op' <> 'rstream' ORDER BY 1, 2, 3";
        let results = (1..60).step_by(5).map(|number| format!("SELECT * FROM q{number}"));
        for sql in results.chain([sent.to_owned(), "SELECT name, method, error FROM star.queries".to_owned()]) {
            let [ours, expected] = [self.clients[0].rows(&sql).await, self.clients[1].rows(&sql).await];
            let difference = ours.iter().zip(&expected).find(|(ours, expected)| ours != expected);
            assert!(!ours.is_empty() && ours == expected, "{sql} after {after}: {difference:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_send_what_one_node_does_through_moves_failures_and_a_backup() {
    let mut cluster = Cluster::with_manual_clock(3);
    let lone = Server::with_manual_clock();
    let client = cluster.client_of(2).await;
    let clients = [cluster.client_of(2).await, lone.connect().await];
    let mut twins = Twins { clients, random: StdRng::seed_from_u64(1), rounds: 0 };
    twins
        .run(
            "CREATE STREAM s (n int, kind int, loc geometry);
             CREATE TABLE names AS SELECT kind, 'kind ' || kind AS name FROM generate_series(0, 2) kind;
             CREATE CONTINUOUS QUERY everywhere AS SELECT Istream(count(*)) FROM s",
        )
        .await;
    let queries = regional_queries(&mut twins.random);
    twins.run(&queries).await;
    twins.write(3).await;
    eventually(&client, NODES_IN_USE, &["3"]).await;
    twins.write(3).await;
    twins.compare("the first move").await;

    let elsewhere = "SELECT name FROM star.queries WHERE method = 'panes'
                     AND node <> (SELECT node FROM star.queries WHERE name = 'everywhere') LIMIT 1";
    let read = client.rows(elsewhere).await.remove(0);
    twins
        .run(&format!(
            "CREATE CONTINUOUS QUERY reader AS SELECT Istream(count * 2) FROM {read}; DROP CONTINUOUS QUERY q0"
        ))
        .await;
    assert_eq!(client.rows(&format!("{NODES_IN_USE} WHERE name IN ('reader', '{read}')")).await, ["1"]);
    twins.write(2).await;
    twins.compare("a query has got a reader").await;

    cluster.node(1).kill();
    twins.write(2).await;
    twins.compare("the owner has failed").await;
    cluster.node(1).restart();
    cluster.add(Some(2));
    settled(&client, 4).await;
    eventually(&client, "SELECT count(*) > 0 FROM star.queries WHERE node = 4", &["t"]).await;
    twins.run("INSERT INTO s (n, kind, loc) VALUES (-1, 1, 'LINESTRING(0.5 0.5, 0.51 0.51)')").await;
    twins.write(2).await;
    client.rows("ALTER CLUSTER DROP NODE 3").await;
    twins.write(2).await;
    twins.compare("a node has joined and one has left").await;

    let port = cluster.node(2).port.to_string();
    for arguments in [["backup", "file", "--port", &port], ["restore", "file", "--data-dir", "restored"]] {
        assert!(stardb().args(arguments).current_dir(&lone.folder).status().unwrap().success());
    }
    for node in [1, 2, 4] {
        cluster.node(node).kill();
    }
    [1, 2, 4].into_iter().for_each(|node| cluster.node(node).restart());
    twins.clients[0] = cluster.client_of(4).await;
    twins.compare("a restart of all nodes").await;

    let restored =
        Server::start(&["--clock=manual", "--data-dir", lone.folder.path().join("restored").to_str().unwrap()]);
    twins.clients[0] = restored.connect().await;
    twins.write(3).await;
    twins.compare("a restore").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_cell_stalls_only_the_queries_that_need_it() {
    let mut cluster = Cluster::start(3, &[]);
    let mut client = cluster.client_of(2).await;
    client
        .rows(
            "CREATE STREAM s (n int, loc geometry) WITH (replicas = 1); CREATE STREAM other (n int);
             INSERT INTO s SELECT n, ST_Point(n % 100, n / 100) FROM generate_series(0, 4999) n",
        )
        .await;
    let mut places = Vec::new();
    for (name, node) in [("lost", 1), ("kept", 3)] {
        let cell = format!(
            "SELECT ST_AsText(ST_Centroid(cell)) FROM star.partitions WHERE node = {node} AND rows > 0 LIMIT 1"
        );
        let place = client.rows(&cell).await.remove(0);
        let inside = format!("loc INSIDE ST_Buffer('{place}'::geometry, 0.01)");
        client
            .rows(&format!("CREATE CONTINUOUS QUERY {name} AS SELECT Istream(sum(n)) FROM s WHERE n < 0 AND {inside}"))
            .await;
        places.push(place);
    }
    client
        .rows(
            "CREATE CONTINUOUS QUERY total AS SELECT Istream(count(*)) FROM s;
             CREATE CONTINUOUS QUERY twice AS SELECT Istream(count * 2 AS count) FROM total;
             CREATE CONTINUOUS QUERY dropped AS SELECT Istream(sum(n)) FROM s;
             CREATE CONTINUOUS QUERY apart AS SELECT Istream(n) FROM other",
        )
        .await;
    // The owner goes with its cells, so the next one cannot load all queries.
    cluster.node(1).kill();
    client.rows("DROP CONTINUOUS QUERY dropped").await;
    let waiting = "SELECT name FROM star.queries WHERE method = 'waiting' AND node IS NULL AND error IS NOT NULL";
    eventually(&client, waiting, &["lost", "total", "twice"]).await;
    client.rows("LISTEN kept; LISTEN apart; LISTEN twice").await;
    client.rows(&format!("INSERT INTO s VALUES (-5, '{}')", places[1])).await;
    assert!(client.notification().await.1.contains(r#"[{"sum":-5}]"#));
    client.rows("INSERT INTO other VALUES (7)").await;
    assert!(client.notification().await.1.contains(r#"[{"n":7}]"#));
    assert_eq!(sqlstate(client.try_rows("SELECT * FROM total").await), "57P03");

    cluster.node(1).restart();
    assert!(client.notification().await.1.contains(r#"[{"count":10002}]"#));
    client.rows(&format!("INSERT INTO s VALUES (-3, '{}')", places[0])).await;
    assert_eq!(client.rows("SELECT * FROM lost, kept, total").await, ["-3|-5|5002"]);
}
