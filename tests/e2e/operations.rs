//! What an operator sees and does: sessions, metrics, health, the log of slow statements, and stopping.

use std::io::{Read, Write};

use base64::prelude::*;

use crate::cluster::{Cluster, eventually};
use crate::server::{Client, Server, sqlstate};

/// The status and the body.
fn get(server: &Server, path: &str, login: &str) -> (u16, String) {
    let address = server.logged("the console is at").rsplit('/').next().unwrap().to_owned();
    let (mut socket, mut reply) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    let login = BASE64_STANDARD.encode(login);
    write!(socket, "GET {path} HTTP/1.0\r\nHost: localhost\r\nAuthorization: Basic {login}\r\n\r\n").unwrap();
    socket.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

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

    assert_eq!(get(&server, "/health", ""), (200, "ok\n".to_owned()));
    assert_eq!(get(&server, "/metrics", "star:y").0, 401);
    let (_, metrics) = get(&server, "/metrics", "star:x");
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
    assert_eq!(get(cluster.node(2), "/health", "").0, 200);
    cluster.node(1).kill();
    assert_eq!(get(cluster.node(2), "/health", "").0, 503);
    assert!(get(cluster.node(2), "/metrics", "").1.contains("stardb_nodes 2.0"));
}

#[tokio::test]
async fn sigterm_tells_the_clients_and_keeps_what_was_acknowledged() {
    let mut server = Server::start(&[]);
    let (writer, sleeper, mut acknowledged) = (server.connect().await, server.connect().await, 0.0);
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
