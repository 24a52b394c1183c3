//! Row locks, advisory locks and REPEATABLE READ between sessions.

use crate::server::{Server, sqlstate};

#[tokio::test]
async fn a_locked_row_is_read_and_written_by_one_at_a_time() {
    let server = Server::start(&[]);
    server
        .connect()
        .await
        .rows("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0)")
        .await;
    let count_up = async |_| {
        let client = server.connect().await;
        for _ in 0..10 {
            let n = client.number("BEGIN; SELECT n FROM t WHERE id = 1 FOR UPDATE").await;
            client.rows(&format!("UPDATE t SET n = {n} + 1 WHERE id = 1; COMMIT")).await;
        }
    };
    futures::future::join_all((0..4).map(count_up)).await;
    let (holder, other) = (server.connect().await, server.connect().await);
    assert_eq!(holder.rows("BEGIN; SELECT n FROM t WHERE id = 1 FOR UPDATE").await, ["40"]);
    assert_eq!(other.rows("SELECT id FROM t ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED").await, ["2"]);
    assert_eq!(sqlstate(other.try_rows("SELECT FROM t FOR SHARE NOWAIT").await), "55P03");
    let upsert = other.rows("INSERT INTO t VALUES (1, 0) ON CONFLICT (id) DO UPDATE SET n = t.n + 1 RETURNING n");
    let holding = async {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        holder.rows("UPDATE t SET n = 100 WHERE id = 1; COMMIT").await;
    };
    assert_eq!(tokio::join!(upsert, holding).0, ["101"]);
}

#[tokio::test]
async fn a_deadlock_fails_one_session_and_a_lock_ends_with_its_own() {
    let server = Server::start(&[]);
    let (first, second) = (server.connect().await, server.connect().await);
    first.rows("BEGIN; SELECT pg_advisory_xact_lock(1)").await;
    second.rows("BEGIN; SELECT pg_advisory_xact_lock(2)").await;
    let outcomes = tokio::join!(
        first.try_rows("SELECT pg_advisory_xact_lock(2)"),
        second.try_rows("SELECT pg_advisory_xact_lock(1)")
    );
    let failed = Vec::from_iter([outcomes.0, outcomes.1].into_iter().filter(Result::is_err).map(sqlstate));
    assert_eq!(failed, ["40P01"]);
    first.rows("ROLLBACK; SELECT pg_advisory_lock(3)").await;
    assert_eq!(second.rows("ROLLBACK; SELECT pg_try_advisory_lock(3)").await, ["f"]);
    drop(first);
    second.rows("SELECT pg_advisory_lock(3)").await;
}

#[tokio::test]
async fn repeatable_read_holds_the_rows_still_and_loses_no_update() {
    let server = Server::start(&[]);
    let (reader, writer) = (server.connect().await, server.connect().await);
    writer
        .rows("CREATE STREAM s (n int); CREATE TABLE t (n int); INSERT INTO s VALUES (1); INSERT INTO t VALUES (1)")
        .await;
    let sums = "SELECT (SELECT sum(n) FROM s), (SELECT sum(n) FROM t)";
    assert_eq!(reader.rows(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {sums}")).await, ["1|1"]);
    writer.rows("INSERT INTO s VALUES (2); UPDATE t SET n = 5").await;
    writer.rows("CHECKPOINT").await;
    assert_eq!(reader.rows(&format!("INSERT INTO s VALUES (10); {sums}")).await, ["11|1"]);
    assert_eq!(sqlstate(reader.try_rows("UPDATE t SET n = n + 1; COMMIT").await), "40001");
    assert_eq!(reader.rows(&format!("ROLLBACK; {sums}")).await, ["3|5"]);
}
