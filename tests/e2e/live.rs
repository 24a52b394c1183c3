//! What happens over time: refreshes under the real clock, cancelling, slow listeners, the demo.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::NoTls;

use crate::server::{Client, PATIENCE, Server, launch, sqlstate, stardb};

async fn payload(client: &mut Client) -> Value {
    serde_json::from_str(&client.notification().await.1).unwrap()
}

#[tokio::test]
async fn an_idle_listener_sees_a_window_fill_and_empty() {
    let server = Server::start(&[]);
    let mut listener = server.connect().await;
    let writer = server.connect().await;
    writer.rows("CREATE STREAM s (n int)").await;
    listener
        .rows(
            "LISTEN q; CREATE CONTINUOUS QUERY q AS SELECT Count() FROM s WHERE time AFTER '3 seconds ago' SYNC 100 ms",
        )
        .await;
    let mut seq = 0;
    for count in [0, 1, 0] {
        if count == 1 {
            writer.rows("INSERT INTO s VALUES (1)").await;
        }
        loop {
            let message = payload(&mut listener).await;
            seq += 1;
            assert!(seq < 600);
            assert_eq!(message["seq"], seq);
            if message["rows"] == json!([{"count": count}]) {
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_large_result_comes_in_parts() {
    let server = Server::with_manual_clock();
    let mut client = server.connect().await;
    let query = "SELECT n, repeat('é', CASE n WHEN 500 THEN 20000 ELSE 10 END) AS n FROM generate_series(1, 1000) n ORDER BY 1 SYNC 1 minute";
    client.rows(&format!("LISTEN q; CREATE CONTINUOUS QUERY q AS {query}")).await;
    let mut numbers = Vec::new();
    for part in 1.. {
        let text = client.notification().await.1;
        let message: Value = serde_json::from_str(&text).unwrap();
        let rows = message["rows"].as_array().unwrap();
        assert!(text.len() < 8000 || rows.len() == 1 && rows[0]["n_2"].as_str().unwrap().len() == 40_000);
        assert_eq!((&message["seq"], &message["part"]), (&json!(1), &json!(part)));
        numbers.extend(rows.iter().map(|row| row["n"].as_i64().unwrap()));
        if message["parts"] == part {
            break;
        }
    }
    assert_eq!(numbers, (1..=1000).collect::<Vec<_>>());
}

#[tokio::test]
async fn the_copy_form_streams_until_it_is_cancelled() {
    let server = Server::with_manual_clock();
    let watcher = server.connect().await;
    let other = server.connect().await;
    other.rows("CREATE STREAM s (n int)").await;
    let mut lines = Box::pin(
        watcher.copy_out("COPY (SELECT Count() FROM s SYNC 1 second) TO STDOUT (FORMAT csv, HEADER)").await.unwrap(),
    );
    other.rows("INSERT INTO s VALUES (1); COMMIT; SELECT star.set_clock('1970-01-01 00:00:05.5Z')").await;
    let first: Vec<_> = lines.by_ref().take(3).try_collect().await.unwrap();
    assert_eq!(first.concat(), b"seq,instant,count\n1,1970-01-01 00:00:00+00,0\n2,1970-01-01 00:00:05+00,1\n");
    watcher.cancel_token().cancel_query(NoTls).await.unwrap();
    assert_eq!(sqlstate(lines.try_next().await), "57014");
    assert_eq!(watcher.rows("SELECT 1").await, ["1"]);
}

#[tokio::test]
async fn a_long_statement_can_be_cancelled_or_time_out() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    client.rows("CREATE STREAM s (n int8)").await;
    let endless = [
        "SELECT count(*) FROM generate_series(1, 1e15::int8)",
        "INSERT INTO s SELECT * FROM generate_series(1, 1e15::int8)",
        "SELECT pg_sleep(1000)",
    ];
    for sql in endless {
        let cancel = async {
            for _ in 0..300 {
                tokio::time::sleep(Duration::from_millis(200)).await;
                client.cancel_token().cancel_query(NoTls).await.unwrap();
            }
        };
        tokio::select! {
            outcome = client.try_rows(sql) => assert_eq!(sqlstate(outcome), "57014"),
            () = cancel => panic!("{sql} goes on"),
        }
    }
    let client = server.connect().await;
    assert_eq!(client.rows("SELECT Count() FROM s").await, ["0"]);
    let error = client.try_rows(&format!("SET statement_timeout = 100; {}", endless[0])).await.unwrap_err();
    assert_eq!(error.as_db_error().unwrap().message(), "canceling statement due to statement timeout");
}

#[tokio::test]
async fn a_listener_that_never_reads_is_told_and_cut_off() {
    let server = Server::with_manual_clock();
    let mut stalled = tokio::net::TcpStream::connect(("127.0.0.1", server.port)).await.unwrap();
    stalled.write_all(b"\0\0\0\x13\0\x03\0\0user\0star\0\0Q\0\0\0\x0dLISTEN c\0").await.unwrap();
    let mut heard = Vec::new();
    while !heard.windows(7).any(|tag| tag == b"LISTEN\0") {
        assert!(stalled.read_buf(&mut heard).await.unwrap() > 0);
    }
    let mut sender = server.connect().await;
    sender.rows("LISTEN other").await;
    for _ in 0..14 {
        sender.rows("SELECT count(pg_notify('c', repeat('x', 7900) || n)) FROM generate_series(1, 1000) n").await;
    }
    sender.rows("NOTIFY other, 'unharmed'").await;
    assert_eq!(sender.notification().await.1, "unharmed");
    tokio::time::timeout(PATIENCE, stalled.read_to_end(&mut heard)).await.unwrap().unwrap();
    assert!(heard.len() < 40 << 20);
    assert!(String::from_utf8_lossy(&heard[heard.len() - 200..]).contains("C53400"));
}

#[tokio::test]
async fn max_size_and_the_memory_limit_hold() {
    let mut server = Server::start(&["--clock", "manual", "--memory-limit", "8MB"]);
    let client = server.connect().await;
    client
        .rows("CREATE STREAM small (time timestamptz, n int) WITH (max_size = '200kB'); CREATE STREAM large (n int8)")
        .await;
    client.rows("INSERT INTO small SELECT to_timestamp(n), n FROM generate_series(1, 100000) n").await;
    client.rows("CHECKPOINT").await;
    client.rows("INSERT INTO large SELECT * FROM generate_series(1, 1000000)").await;
    let held = "SELECT bytes < 4 << 20, (SELECT bool_or(NOT in_memory) FROM star.slots WHERE stream = name) FROM star.streams WHERE name = 'large'";
    assert_eq!(client.rows(held).await, ["t|t"]);
    let groups = "SELECT count(*), sum(count) FROM (SELECT n, Count() FROM large GROUP BY n) groups";
    assert_eq!(client.rows(groups).await, ["1000000|1000000"]);
    assert_eq!(client.rows("SELECT n FROM generate_series(1, 1000000) n ORDER BY -n OFFSET 999999").await, ["1"]);
    assert_eq!(sqlstate(client.try_rows("SELECT array_agg(n) FROM large").await), "53200");
    server.crash();
    let kept = "SELECT max(n), max(n) - min(n) + 1 = Count(), (SELECT sum(bytes) BETWEEN 100000 AND 204800 FROM star.slots WHERE stream = 'small'), (SELECT sum(n) FROM large) FROM small";
    assert_eq!(server.connect().await.rows(kept).await, ["100000|t|t|500000500000"]);
}

#[tokio::test]
async fn every_line_that_the_demo_prints_answers() {
    struct Demo(std::process::Child);
    impl Drop for Demo {
        fn drop(&mut self) {
            _ = self.0.kill();
            _ = self.0.wait();
        }
    }
    let (process, port) =
        launch(stardb().args(["demo", "--http", "127.0.0.1:0"]).stdout(Stdio::piped()), Default::default());
    let mut demo = Demo(process);
    let mut printed = BufReader::new(demo.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let lines: Vec<_> =
        printed.by_ref().filter_map(|line| Some(line.strip_prefix("    ")?.to_owned())).take(8).collect();
    assert_eq!(lines[0], format!("psql -h 127.0.0.1 -p {port} -U star"));
    for line in &lines[1..] {
        let mut client = Client::connect(port, "star", "").await.unwrap();
        if line.starts_with("COPY") {
            assert_eq!(client.copy_out(line).await.unwrap().take(2).try_collect::<Vec<_>>().await.unwrap().len(), 2);
        } else {
            assert!(!client.rows(line.split("\\watch").next().unwrap()).await.is_empty(), "{line}");
        }
        if line.starts_with("LISTEN") {
            assert!(payload(&mut client).await["rows"][0]["count"].as_i64().unwrap() > 100);
        }
    }
}
