//! A continuous query that would take hours holds up only the writers of what it reads, and nothing for good.

use std::time::{Duration, Instant};

use crate::cluster::{Cluster, eventually};
use crate::server::{Client, Server, sqlstate};

/// It takes milliseconds for each row, and holds for none.
const SLOW: &str = "regexp_replace(repeat('ab', 4000) || n, '(a)(b)', 'ba', 'g') = 'x'";
const SCHEMA: &str =
    "CREATE STREAM s (n int); CREATE STREAM other (n int); CREATE CONTINUOUS QUERY light AS SELECT Count() FROM other";
const BURST: &str = "INSERT INTO s SELECT generate_series(1, 300000)";

/// Writes more than may wait for a query, and expects the light one to keep up.
async fn write_to_other(client: &Client) {
    let before = client.number("SELECT Count() FROM other").await;
    for _ in 0..4 {
        client.rows("INSERT INTO other SELECT generate_series(1, 200000)").await;
    }
    assert_eq!(client.number("SELECT * FROM light").await, before + 800_000.0);
}

#[tokio::test]
async fn a_slow_query_holds_up_only_its_own_writers_and_can_be_dropped() {
    for query in ["SELECT Istream(n) FROM s WHERE #", "SELECT Count() FROM s WHERE # SYNC 100 ms"] {
        let mut server = Server::start(&[]);
        let client = server.connect().await;
        client.rows(&format!("{SCHEMA}; CREATE CONTINUOUS QUERY slow AS {}", query.replace('#', SLOW))).await;
        client.rows(BURST).await;
        eventually(&client, "SELECT name FROM star.queries WHERE runs_apart", &["slow"]).await;
        client.rows("INSERT INTO s SELECT generate_series(1, 500000)").await;
        write_to_other(&client).await;
        client.rows("SET statement_timeout = '300ms'").await;
        let start = Instant::now();
        for sql in ["INSERT INTO s VALUES (0)", "SELECT * FROM slow", "CHECKPOINT"] {
            assert_eq!(sqlstate(client.try_rows(sql).await), "57014", "{query}: {sql}");
        }
        assert!(start.elapsed() < Duration::from_secs(5));
        assert_eq!(sqlstate(client.try_rows("BACKUP").await), "57014");

        server.crash();
        let client = server.connect().await;
        client.rows("DROP CONTINUOUS QUERY slow").await;
        client.rows(&format!("{BURST}; COMMIT; CHECKPOINT")).await;
        assert_eq!(client.rows("SELECT Count(), (SELECT count FROM light) FROM s").await, ["1100000|800000"]);
    }
}

#[tokio::test]
async fn one_that_is_slow_to_start_or_cannot_move_can_be_dropped_too() {
    let server = Server::start(&["--in-memory"]);
    let client = server.connect().await;
    client
        .rows(&format!("{SCHEMA}; CREATE CONTINUOUS QUERY slow AS SELECT Count() FROM s WHERE {SLOW} SYNC 100 ms"))
        .await;
    client.rows("CREATE CONTINUOUS QUERY reader AS SELECT count + 1 AS n FROM slow").await;
    client.rows(BURST).await;
    for _ in 0..4 {
        client.rows("INSERT INTO other SELECT generate_series(1, 200000)").await;
    }
    client.rows("DROP CONTINUOUS QUERY slow CASCADE").await;
    assert_eq!(client.rows("SELECT * FROM light").await, ["800000"]);

    client.rows(&format!("CREATE CONTINUOUS QUERY late AS SELECT Istream(n) FROM s WHERE {SLOW}")).await;
    write_to_other(&client).await;
    client.rows("DROP CONTINUOUS QUERY late").await;
    assert_eq!(client.rows("SELECT name FROM star.queries").await, ["light"]);
}

#[tokio::test]
async fn a_query_that_moves_in_the_middle_of_a_commit_sends_each_row_once() {
    let reader = "CREATE CONTINUOUS QUERY reader AS SELECT count(*) FROM slow";
    for (nodes, in_the_same_commit) in [(1, ""), (2, ""), (1, reader)] {
        let mut cluster = Cluster::start(nodes, &[]);
        let client = cluster.connect().await;
        let condition = SLOW.replace('=', "<>").replace("4000", "100");
        client.rows(&format!("{SCHEMA}; CREATE CONTINUOUS QUERY slow AS SELECT n FROM s WHERE {condition}")).await;
        client.rows("INSERT INTO s VALUES (0)").await;
        client.rows(&format!("INSERT INTO s SELECT generate_series(1, 4000); {in_the_same_commit}")).await;
        client.rows("INSERT INTO s VALUES (4001)").await;
        if in_the_same_commit.is_empty() {
            eventually(&client, "SELECT name FROM star.queries WHERE runs_apart", &["slow"]).await;
        } else {
            let pair =
                format!("CREATE CONTINUOUS QUERY h AS SELECT count(DISTINCT n) FROM s WHERE {condition} SYNC 1 hour");
            client.rows(&format!("{pair}; CREATE CONTINUOUS QUERY r AS SELECT count FROM h")).await;
            assert_eq!(client.rows("TABLE r; TABLE reader").await, ["4002", "4002"]);
        }
        cluster.crash();
        let sent = "SELECT count(*), count(DISTINCT row) FROM star.messages, jsonb_array_elements(payload::jsonb -> 'rows') r (row) WHERE query = 'slow'";
        eventually(&cluster.connect().await, sent, &["4002|4002"]).await;
    }
}

#[tokio::test]
async fn a_read_only_users_slow_query_is_ended_and_slows_no_writer() {
    for nodes in [1, 2] {
        let cluster = Cluster::start(nodes, &["--in-memory"]);
        let client = cluster.connect().await;
        client.rows(&format!("{SCHEMA}; CREATE USER guest PASSWORD 'x' READ ONLY")).await;
        let connect = async || Client::connect(cluster.nodes[0].port, "guest", "x").await.unwrap();
        let mut slow = connect().await;
        let mut quick = connect().await;
        slow.rows(&format!("SELECT Istream(n) FROM s WHERE {SLOW}")).await;
        quick.rows("SELECT Istream(n) FROM s WHERE n = 0").await;
        let mut endless = connect().await;
        let recursion =
            "WITH RECURSIVE r (x) AS (SELECT max(n)::int8 FROM s UNION ALL SELECT x + 1 FROM r WHERE x > 0)";
        endless.rows(&format!("{recursion} SELECT Istream(count(*)) FROM r SYNC 100 ms")).await;
        for _ in 0..3 {
            client.rows(BURST).await;
        }
        assert!(slow.notification().await.1.contains("53400"));
        assert!(endless.notification().await.1.contains("53400"));
        client.rows("INSERT INTO s VALUES (0)").await;
        let (_, message) = quick.notification().await;
        assert!(message.contains(r#"[{"n":0}]"#), "{message}");
    }
}
