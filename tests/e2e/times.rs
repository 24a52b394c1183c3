//! Rows with stray times, and machines whose clocks are wrong.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::cluster::{Cluster, eventually, settled};
use crate::server::{Client, Server};

const YEAR: i64 = 365 * 86_400;

/// Whether `now()` is within a minute of the test's own time plus some seconds.
fn is_ahead_by(seconds: i64) -> String {
    let expected = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64 + seconds;
    format!("SELECT abs(extract(epoch FROM now()) - {expected}) < 60")
}

async fn await_count(listener: &mut Client, count: usize) {
    while !listener.notification().await.1.contains(&format!(r#"[{{"count":{count}}}]"#)) {}
}

#[tokio::test]
async fn a_clock_that_was_a_year_ahead_for_a_while_costs_no_row() {
    for (nodes, restarts) in [(1, false), (1, true), (2, false)] {
        let mut cluster = Cluster::start(nodes, &[]);
        let schema = "CREATE STREAM s (time timestamptz, n int) WITH (retention = '30 days');
            CREATE CONTINUOUS QUERY recent AS SELECT Count() FROM s WHERE time BEFORE now() SYNC 100 ms;
            CREATE CONTINUOUS QUERY exact AS SELECT Rstream(Count()) FROM s [RANGE 1 day] WHERE n > 0;
            INSERT INTO s (n) SELECT generate_series(1, 5000)";
        cluster.connect().await.rows(schema).await;
        for (shift, rows) in [(YEAR, 1), (0, 5001), (2 * YEAR, 1)] {
            for node in &mut cluster.nodes {
                if restarts {
                    node.kill();
                    node.restart_with(&[("STARDB_TEST_CLOCK_SHIFT", &shift.to_string())]);
                } else {
                    node.connect().await.rows(&format!("SELECT star.shift_host_clock({shift})")).await;
                }
            }
            let mut client = cluster.connect().await;
            eventually(&client, &is_ahead_by(shift), &["t"]).await;
            client.rows("LISTEN recent; INSERT INTO s (n) VALUES (1)").await;
            client.rows("CHECKPOINT").await;
            await_count(&mut client, rows).await;
            let counts = "SELECT Count(), (SELECT count FROM exact) FROM s [RANGE 1 day]";
            assert_eq!(client.rows(counts).await, [format!("{rows}|{rows}")], "{nodes} {restarts} {shift}");
        }
    }
}

#[tokio::test]
async fn all_nodes_answer_by_one_clock_and_show_a_machine_whose_own_is_wrong() {
    let cluster = Cluster::start(3, &["--in-memory"]);
    let first = cluster.client_of(1).await;
    first.rows("CREATE STREAM s (n int); INSERT INTO s SELECT generate_series(1, 3000)").await;
    // The first node leads.
    for (node, shift) in [(2, 7200), (3, -7200), (1, 7200)] {
        let client = cluster.client_of(node).await;
        client.rows(&format!("SELECT star.shift_host_clock({shift})")).await;
        let skewed = "SELECT id, round(extract(epoch FROM clock_skew) / 3600) FROM star.nodes WHERE clock_skew NOT BETWEEN '-1 min' AND '1 min'";
        eventually(&first, skewed, &[&format!("{node}|{}", shift / 3600)]).await;
        cluster.nodes[node - 1].logged("a machine's clock differs");
        for asked in [&first, &client] {
            assert_eq!(
                asked.rows(&format!("{}; SELECT Count() FROM s [RANGE 1 hour]", is_ahead_by(0))).await,
                ["t", "3000"]
            );
        }
        client.rows("SELECT star.shift_host_clock(0)").await;
        eventually(&first, skewed, &[]).await;
        // The leader reads each clock four times a second, and must not find two wrong at once.
        first.rows("SELECT pg_sleep(1)").await;
    }
}

#[tokio::test]
async fn rows_dated_ahead_do_not_change_what_max_size_keeps() {
    for nodes in [1, 3] {
        let cluster = Cluster::with_manual_clock(nodes);
        let client = cluster.connect().await;
        client
            .rows("CREATE STREAM s (time timestamptz, batch int, loc geometry(Point, 4326)) WITH (max_size = '1MB')")
            .await;
        for batch in 0..30 {
            client
                .rows(&format!("SELECT star.set_clock('2030-01-01Z'::timestamptz + {batch} * interval '1 hour')"))
                .await;
            let rows = format!(
                "INSERT INTO s SELECT now() + CASE WHEN n % 100 = 0 THEN interval '1 year' ELSE interval '0' END, {batch},
                        ST_Point(n % 300 - 150, n % 160 - 80, 4326) FROM generate_series(1, 2000) n"
            );
            client.rows(&rows).await;
        }
        settled(&client, nodes).await;
        let kept = "SELECT min(batch) BETWEEN 1 AND 26, max(batch), count(*) = 1980 * (30 - min(batch)) FROM s WHERE time <= now()";
        eventually(&client, kept, &["t|29|t"]).await;
        // Too many of them go themselves.
        client.rows("INSERT INTO s SELECT now() + n * interval '1 minute' + interval '1 year', -1, NULL FROM generate_series(1, 100000) n").await;
        eventually(&client, "SELECT count(*) < 100000 FROM s WHERE time > now()", &["t"]).await;
        assert_eq!(client.rows(kept).await, ["t|29|t"]);
    }
}

#[tokio::test]
async fn a_row_dated_ahead_keeps_no_expired_row_in_memory() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    let rows = "CREATE STREAM s (time timestamptz, n int) WITH (retention = '1 hour');
        INSERT INTO s SELECT CASE WHEN n % 5000 = 0 THEN '2099-01-01' ELSE now() END, n FROM generate_series(1, 50000) n";
    client.rows(rows).await;
    client.rows("SELECT star.set_clock(now() + interval '1 day')").await;
    eventually(&client, "SELECT (SELECT count(*) FROM s), bytes < 50000 FROM star.streams", &["10|t"]).await;
}

#[tokio::test]
async fn a_restart_after_the_clock_has_stepped_back_doubles_no_message() {
    let mut server = Server::start(&[]);
    let client = server.connect().await;
    client.rows("CREATE STREAM s (n int); CREATE CONTINUOUS QUERY q AS SELECT n FROM s [RANGE 1 hour]").await;
    client.rows("INSERT INTO s VALUES (1)").await;
    client.rows("SELECT star.shift_host_clock(7200); CREATE TABLE t (n int)").await;
    client.rows("SELECT star.shift_host_clock(0)").await;
    let latest = "SELECT max(seq) FROM star.messages";
    eventually(&client, latest, &["2"]).await;
    server.crash();
    assert_eq!(server.connect().await.rows(latest).await, ["2"]);
}
