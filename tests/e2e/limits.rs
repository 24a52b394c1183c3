//! Past each limit comes an error that says so, and the server goes on.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::cluster::eventually;
use crate::server::{Client, Server, sqlstate};

const LOGIN: &[u8] = b"\0\0\0\x13\0\x03\0\0user\0star\0\0";

#[tokio::test]
async fn what_is_too_large_is_refused_within_the_memory_limit() {
    let server = Server::start(&["--memory-limit=400MB"]);
    let mut client = server.connect().await;
    client.rows("CREATE STREAM s (n int, text text)").await;
    let long = "x".repeat(120 << 20);
    for (sql, state) in [
        (format!("INSERT INTO s (n) VALUES {}(1)", "(1),".repeat(500_000)), "53200"),
        (format!("SELECT '{long}'"), "53200"),
        ("SELECT repeat('x', 250000000)".to_owned(), "53200"),
        ("SELECT repeat('x', 300000000)".to_owned(), "54000"),
        ("SELECT sum(length(repeat(repeat('x', 1000), 1000 + n))) FROM generate_series(1, 2000) n".to_owned(), "53200"),
        ("SELECT ('LINESTRING(' || repeat('1 1,', 1000000) || '1 1)')::geometry".to_owned(), "54000"),
        (format!("SELECT '\\x{}'::bytea::geometry", "010700000001000000".repeat(40)), "54000"),
    ] {
        assert_eq!(sqlstate(client.try_rows(&sql).await), state, "{}", &sql[..sql.len().min(60)]);
    }
    assert_eq!(sqlstate(client.query("SELECT $1::text", &[&long]).await), "53200");
    let piece = (b'd', &long.as_bytes()[..40 << 20]);
    let messages = [(b'Q', &b"COPY s FROM STDIN\0"[..]), piece, piece, (b'c', b""), (b'Q', b"SELECT 1\0")];
    assert_eq!(crate::driver::converse(server.port, &messages).await, "GE(53200)ZTDCZ");

    let transaction = client.transaction().await.unwrap();
    let mut portals = Vec::new();
    while let Ok(portal) = transaction.bind("SELECT length($1::text)", &[&&long[..10 << 20]]).await {
        portals.push(portal);
        assert!(portals.len() < 10);
    }
    transaction.rollback().await.unwrap();
    drop(portals);

    let mut outcomes = Vec::new();
    for number in 0..13 {
        outcomes.push(sqlstate(client.try_rows(&format!("PREPARE p{number} AS SELECT{}1", " ".repeat(200_000))).await));
    }
    assert_eq!((outcomes[10].as_str(), outcomes[12].as_str()), ("", "54000"));

    let mut socket = TcpStream::connect(("127.0.0.1", server.port)).await.unwrap();
    let mut reply = Vec::new();
    socket.write_all(&[LOGIN, b"Q\x11\0\0\0"].concat()).await.unwrap();
    socket.read_to_end(&mut reply).await.unwrap();
    assert!(String::from_utf8_lossy(&reply).contains("C08P01"));
    assert_eq!(client.rows("SELECT Count() FROM s").await, ["0"]);
    assert!(server.peak_megabytes() < 400, "{} MB", server.peak_megabytes());
}

#[tokio::test]
async fn a_transaction_that_does_not_fit_leaves_nothing() {
    let server = Server::start(&["--memory-limit=8MB"]);
    let client = server.connect().await;
    client.rows("CREATE TABLE t (text text); BEGIN").await;
    let mut inserts = 0;
    while sqlstate(client.try_rows("INSERT INTO t VALUES (repeat('x', 500000))").await) != "53200" {
        inserts += 1;
        assert!(inserts < 20);
    }
    assert_eq!(client.rows("ROLLBACK; CREATE TABLE IF NOT EXISTS t (text text); SELECT count(*) FROM t").await, ["0"]);
}

#[tokio::test]
async fn connections_are_counted_and_a_silent_one_is_closed() {
    let server = Server::start(&["--in-memory"]);
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let mut silent = TcpStream::connect(("127.0.0.1", server.port)).await.unwrap();
    let first = server.connect().await;
    let mut others = Vec::new();
    for _ in 1..1000 {
        others.push(server.connect().await);
    }
    assert_eq!(sqlstate(Client::connect(server.port, "star", "").await), "53300");
    drop(others);
    eventually(&first, "SELECT count(*) FROM pg_stat_activity", &["1"]).await;
    server.connect().await;
    assert_eq!(tokio::time::timeout(crate::server::PATIENCE, silent.read(&mut [0])).await.unwrap().unwrap(), 0);
}

#[tokio::test]
async fn a_timeout_reaches_a_join_under_an_aggregate() {
    let server = Server::start(&["--in-memory"]);
    let sql = "SET statement_timeout = '100ms';
               SELECT cardinality(array_agg(n)) FROM generate_series(1, 9000000) n, generate_series(1, 10) m";
    assert_eq!(sqlstate(server.connect().await.try_rows(sql).await), "57014");
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_little_and_can_be_ended() {
    let server = Server::start(&["--in-memory"]);
    let client = server.connect().await;
    let mut stalled = TcpStream::connect(("127.0.0.1", server.port)).await.unwrap();
    let sql = b"SELECT repeat('x', 1000), n FROM generate_series(1, 100000000) n\0";
    stalled.write_all(&[LOGIN, b"Q", &(sql.len() as u32 + 4).to_be_bytes(), sql].concat()).await.unwrap();
    stalled.read_exact(&mut [0; 100_000]).await.unwrap();
    client
        .rows("SELECT pg_sleep(2), pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid()")
        .await;
    eventually(&client, "SELECT count(*) FROM pg_stat_activity", &["1"]).await;
    assert!(server.peak_megabytes() < 300, "{} MB", server.peak_megabytes());
}

#[cfg(debug_assertions)]
#[tokio::test]
async fn a_panic_ends_only_its_query() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    client.rows("CREATE STREAM s (n int8); CREATE CONTINUOUS QUERY good AS SELECT Count() FROM s").await;
    client.rows("CREATE CONTINUOUS QUERY bad AS SELECT star.panic(n) FROM s").await;
    client.rows("INSERT INTO s SELECT generate_series(1, 40000)").await;
    for sql in ["SELECT star.panic(1)", "SELECT n, max(star.panic(n)) FROM s GROUP BY n", "SELECT * FROM bad"] {
        assert_eq!(sqlstate(client.try_rows(sql).await), "XX000", "{sql}");
    }
    assert_eq!(client.rows("INSERT INTO s VALUES (0)").await, [""; 0]);
    assert_eq!(client.rows("SELECT * FROM good").await, ["40001"]);
}
