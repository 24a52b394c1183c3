//! What an operator sees and does: sessions, metrics, health, the log of slow statements, and stopping.

use crate::cluster::{Cluster, eventually};
use crate::server::{Client, Server, sqlstate, stardb};

#[tokio::test]
async fn sessions_are_listed_cancelled_and_ended_by_those_who_may() {
    let server = Server::with_manual_clock();
    let admin = server.connect().await;
    admin.rows("CREATE USER one PASSWORD 'x'; CREATE USER two PASSWORD 'x'").await;
    let connect = async |user| Client::connect(server.port, user, "x").await.unwrap();
    let (one, same, two) = (connect("one").await, connect("one").await, connect("two").await);
    let pid = one.number("SET application_name = 'fleet'; BEGIN; SELECT pg_backend_pid()").await;
    let seen = format!("SELECT usename, application_name, state, query FROM pg_stat_activity WHERE pid = {pid}");
    assert!(admin.rows(&seen).await[0].starts_with("one|fleet|idle in transaction|SET"));
    one.rows("COMMIT; ALTER USER one PassWord 'hidden'").await;
    assert_eq!(admin.rows(&seen).await, ["one|fleet|idle|COMMIT; ALTER USER one PassWord"]);
    assert_eq!(two.rows(&seen).await, ["one|fleet|NULL|<insufficient privilege>"]);

    for (who, function, state) in [(&same, "cancel", "57014"), (&admin, "terminate", "57P01")] {
        let signal = format!("SELECT pg_{function}_backend({pid})");
        let stop = async {
            eventually(who, &seen, &["one|fleet|active|SELECT pg_sleep($1)"]).await;
            assert_eq!(sqlstate(two.try_rows(&signal).await), "42501");
            assert_eq!(who.rows(&signal).await, ["t"]);
        };
        assert_eq!(sqlstate(tokio::join!(one.query("SELECT pg_sleep($1)", &[&600.0]), stop).0), state);
    }
    eventually(&admin, &seen, &[]).await;
    assert_eq!(admin.rows(&format!("SELECT pg_cancel_backend({pid})")).await, ["f"]);
}

#[tokio::test]
async fn metrics_need_a_login_and_slow_statements_are_logged() {
    let server = Server::start(&["--http=127.0.0.1:0", "--password=x", "--slow-query=300ms"]);
    let client = Client::connect(server.port, "star", "x").await.unwrap();
    client.rows(r#"CREATE STREAM "a""b" (n int); INSERT INTO "a""b" VALUES (1), (2)"#).await;
    client.rows(r#"CREATE CONTINUOUS QUERY q AS SELECT Count() FROM "a""b""#).await;
    assert_eq!(sqlstate(client.try_rows("SELECT 1 / 0").await), "22012");
    client.rows("SELECT pg_sleep(0.3),\n'second line'").await;
    assert!(server.logged("pg_sleep").ends_with(r#"sql="SELECT pg_sleep(0.3),\n'second line'""#));

    assert_eq!(server.get("/health", ""), (200, "ok\n".to_owned()));
    assert_eq!(server.get("/metrics", "star:y").0, 401);
    let (_, metrics) = server.get("/metrics", "star:x");
    for line in [
        r#"stardb_stream_rows{stream="a\"b"} 2"#,
        r#"stardb_errors_total{sqlstate="22012"} 1"#,
        "stardb_written_rows_total 2",
        "stardb_statement_seconds_count 4",
        "stardb_continuous_failed_queries 0.0",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    }
}

#[test]
fn a_node_without_a_majority_is_not_healthy() {
    let tasks = tokio::runtime::Runtime::new().unwrap();
    let _inside = tasks.enter();
    let mut cluster = Cluster::start(2, &["--http=127.0.0.1:0"]);
    assert_eq!(cluster.node(2).get("/health", "").0, 200);
    cluster.node(1).kill();
    assert_eq!(cluster.node(2).get("/health", "").0, 503);
    assert!(cluster.node(2).get("/metrics", "").1.contains("stardb_nodes 2.0"));
}

#[tokio::test]
async fn sigterm_tells_the_clients_and_keeps_what_was_acknowledged() {
    let mut server = Server::with_manual_clock();
    let writer = server.connect().await;
    let sleeper = server.connect().await;
    let mut acknowledged = 0.0;
    writer.rows("CREATE STREAM s (n int)").await;
    let write = async {
        eventually(&writer, "SELECT count(*) FROM pg_stat_activity WHERE state = 'active'", &["2"]).await;
        while writer.try_rows("INSERT INTO s VALUES (1)").await.is_ok() {
            acknowledged += 1.0;
            if acknowledged == 20.0 {
                server.signal("TERM");
            }
        }
    };
    assert_eq!(sqlstate(tokio::join!(sleeper.try_rows("SELECT pg_sleep(600)"), write).0), "57P01");
    assert!(server.process.wait().unwrap().success());
    server.restart();
    assert!(
        (acknowledged..=acknowledged + 1.0).contains(&server.connect().await.number("SELECT Count() FROM s").await)
    );
}

#[cfg(debug_assertions)]
#[tokio::test]
async fn a_panic_in_the_background_shows_in_the_health_or_ends_the_process() {
    let mut server = Server::start(&["--http=127.0.0.1:0"]);
    let client = server.connect().await;
    client.rows("CREATE STREAM s (n int); CREATE CONTINUOUS QUERY q AS SELECT Count() FROM s").await;
    for work in ["quick maintenance", "slow maintenance", "checkpointer"] {
        client.rows(&format!("SELECT star.panic_in('{work}'); INSERT INTO s VALUES (1)")).await;
        assert_eq!(server.await_probe("/health", 503), "the maintenance of its data fails\n", "{work}");
        assert_eq!(server.get("/ready", "").0, 503);
        client.rows("SELECT star.panic_in('')").await;
        server.await_probe("/health", 200);
    }
    for work in ["committer", "engine of the continuous queries"] {
        let client = server.connect().await;
        let writers = [server.connect().await, server.connect().await];
        _ = client.try_rows(&format!("SELECT star.panic_in('{work}')")).await;
        let write = async |writer: &Client| while writer.try_rows("INSERT INTO s VALUES (2)").await.is_ok() {};
        tokio::join!(write(&writers[0]), write(&writers[1]));
        assert_eq!(server.process.wait().unwrap().code(), Some(70), "{work}");
        server.restart();
    }
    let sql = "SELECT count(*) FILTER (WHERE n = 1), count(*) = (SELECT count FROM q) FROM s";
    assert_eq!(server.connect().await.rows(sql).await, ["3|t"]);

    let mut cluster = Cluster::start(2, &["--in-memory"]);
    _ = cluster.client_of(2).await.try_rows("SELECT star.panic_in('work of a member')").await;
    assert_eq!(cluster.node(2).process.wait().unwrap().code(), Some(70));
}

#[test]
fn a_signal_ends_a_server_that_is_still_starting() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let join = format!("--join={}", silent.local_addr().unwrap());
    let flags = ["serve", "--in-memory", "--listen=127.0.0.1:0", "--peer=127.0.0.1:0", "--http=off", &join];
    let mut process = stardb().args(flags).spawn().unwrap();
    let _joining = silent.accept().unwrap();
    assert!(
        std::process::Command::new("sh").args(["-c", &format!("kill {}", process.id())]).status().unwrap().success()
    );
    assert_eq!(process.wait().unwrap().code(), Some(0));
}
