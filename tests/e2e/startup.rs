//! What a client asks for when it connects.

use tokio_postgres::{Config, NoTls};

use crate::cluster::eventually;
use crate::server::{Server, sqlstate};

/// The one value that a query gives under some options, or else the SQLSTATE of the login.
async fn under(server: &Server, options: &str, sql: &str) -> String {
    match Config::new().host("127.0.0.1").port(server.port).user("star").options(options).connect(NoTls).await {
        Ok((client, connection)) => {
            tokio::spawn(connection);
            client.query_one(sql, &[]).await.unwrap().get(0)
        }
        refused => sqlstate(refused),
    }
}

#[tokio::test]
async fn options_are_read_as_postgresql_reads_them() {
    let server = Server::with_manual_clock();
    for (options, sql, expected) in [
        (r"-c application_name=a\ b\\c", "SHOW application_name", r"a b\c"),
        (r"-c DateStyle=ISO,\ DMY", "SELECT '01/02/2024'::date::text", "2024-02-01"),
        ("-e", "SELECT '01/02/2024'::date::text", "2024-02-01"),
        ("  --statement-timeout=5s\t-cwork_mem=64MB ", "SHOW statement_timeout", "5s"),
        ("-c extra_float_digits=0", "SELECT (0.1::float8 + 0.2)::text", "0.3"),
        ("-c extra_float_digits=3", "SELECT (0.1::float8 + 0.2)::text", "0.30000000000000004"),
        ("-c work_mem", "", "42601"),
        ("stray", "", "42601"),
        ("-Z", "", "0A000"),
    ] {
        assert_eq!(under(&server, options, sql).await, expected, "{options}");
    }
}

#[tokio::test]
async fn a_session_that_is_idle_in_a_transaction_for_too_long_is_ended() {
    let server = Server::with_manual_clock();
    let idle = server.connect().await;
    let watcher = server.connect().await;
    watcher.rows("CREATE TABLE t (n int); SET idle_in_transaction_session_timeout = 50").await;
    idle.rows("SET idle_in_transaction_session_timeout = '200ms'; BEGIN; INSERT INTO t VALUES (1)").await;
    eventually(&watcher, "SELECT count(*) FROM pg_stat_activity", &["1"]).await;
    assert!(idle.try_rows("COMMIT").await.is_err());
    assert_eq!(watcher.rows("SELECT count(*) FROM t").await, ["0"]);
}

#[tokio::test]
async fn a_clients_socket_has_keepalive() {
    let server = Server::with_manual_clock();
    let _client = server.connect().await;
    let deadline = std::time::Instant::now() + crate::server::PATIENCE;
    // The columns are the local address, the state and the timer, which is of kind 2 for keepalive.
    let has_timer = |line: &str| {
        let columns: Vec<_> = line.split_whitespace().collect();
        columns[1].ends_with(&format!(":{:04X}", server.port)) && columns[3] == "01" && columns[5].starts_with("02:")
    };
    while !std::fs::read_to_string("/proc/net/tcp").unwrap().lines().any(has_timer) {
        assert!(std::time::Instant::now() < deadline);
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}
