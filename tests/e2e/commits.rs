//! What is acknowledged stays, what has failed has not happened, and all is heard in the order of the commits.

use futures::future::join_all;

use crate::cluster::Cluster;
use crate::server::{Server, sqlstate};

#[tokio::test]
async fn notifications_come_in_the_order_of_their_commits() {
    for nodes in [1, 2] {
        let cluster = Cluster::with_manual_clock(nodes);
        let mut listener = cluster.connect().await;
        listener.rows("CREATE STREAM s (n int); CREATE CONTINUOUS QUERY arrivals AS SELECT n FROM s; LISTEN c").await;
        let write = async |first: usize| {
            let writer = cluster.connect().await;
            for n in first..first + 60 {
                writer.rows(&format!("INSERT INTO s VALUES ({n}); NOTIFY c, '{n}'")).await;
            }
        };
        join_all((0..8).map(|writer| write(writer * 60))).await;
        let mut heard = Vec::new();
        for _ in 0..480 {
            heard.push(listener.notification().await.1);
        }
        let payloads = listener.rows("SELECT payload FROM star.messages ORDER BY seq, part").await;
        let rows =
            payloads.iter().map(|payload| serde_json::from_str::<serde_json::Value>(payload).unwrap()["rows"].take());
        let committed =
            rows.flat_map(|rows| Vec::from_iter(rows.as_array().unwrap().iter().map(|row| row["n"].to_string())));
        assert_eq!(heard, committed.collect::<Vec<_>>());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_fails_has_not_happened_unless_it_says_that_it_cannot_tell() {
    let cluster = Cluster::start(2, &["--in-memory"]);
    let client = cluster.client_of(1).await;
    client.rows("CREATE STREAM s (n int); CREATE TABLE t (id int)").await;
    let commit_until_failure = async |first: usize| {
        let writer = cluster.client_of(1).await;
        writer.rows("SET statement_timeout = '2s'").await;
        for id in first.. {
            writer
                .try_rows(&format!("UNLISTEN *; BEGIN; INSERT INTO t VALUES ({id}); SELECT Istream(n) FROM s"))
                .await
                .ok()?;
            if let state = sqlstate(writer.try_rows("COMMIT").await)
                && !state.is_empty()
            {
                return Some((id, state));
            }
        }
        None
    };
    let pause = async {
        crate::cluster::eventually(&client, "SELECT count(*) > 40 FROM t", &["t"]).await;
        cluster.nodes[1].signal("STOP");
    };
    let (failures, ()) = tokio::join!(join_all((0..16).map(|writer| commit_until_failure(writer * 100_000))), pause);
    cluster.nodes[1].signal("CONT");
    crate::cluster::eventually(&client, "SELECT count(*) > 40 FROM t", &["t"]).await;
    let stored = client.rows("SELECT id FROM t").await;
    for (id, state) in failures.into_iter().flatten() {
        assert!(state == "08007" || !stored.contains(&id.to_string()), "{id} is stored after {state}");
    }
}

#[tokio::test]
async fn a_cursor_is_ended_only_with_a_statement_that_reads_it_and_then_says_so() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    client
        .rows("DECLARE kept CURSOR WITH HOLD FOR SELECT n FROM generate_series(1, 100000) n WHERE n % 25000 = 0")
        .await;
    client
        .rows(
            "DECLARE slow CURSOR WITH HOLD FOR SELECT count(*) FROM generate_series(1, 100000000000) n WHERE n % 7 = 0",
        )
        .await;
    assert_eq!(client.rows("FETCH kept").await, ["25000"]);
    for sql in ["SELECT pg_sleep(600)", "FETCH slow"] {
        assert_eq!(sqlstate(client.try_rows(&format!("SET LOCAL statement_timeout = 50; {sql}")).await), "57014");
    }
    assert_eq!(client.rows("FETCH ALL kept").await, ["50000", "75000", "100000"]);
    assert_eq!(sqlstate(client.try_rows("FETCH slow").await), "55000");
}
