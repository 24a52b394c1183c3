//! Istream and Dstream messages under load and kill -9, and a geofence over rows that are out of order.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use rand::prelude::*;
use serde_json::Value;

use crate::server::{Client, Server};

/// The rows of a query's messages after some `seq`, in their order. No `seq` may be missing.
async fn sent(client: &Client, query: &str, after: u64) -> (Vec<Value>, u64) {
    let mut rows = Vec::new();
    let mut seq = after;
    let sql = format!("SELECT payload FROM star.messages WHERE query = '{query}' AND seq > {after} ORDER BY seq, part");
    for payload in client.rows(&sql).await {
        let mut message: Value = serde_json::from_str(&payload).unwrap();
        seq += u64::from(message["part"] == 1);
        assert_eq!(message["seq"], seq, "{payload}");
        rows.append(message["rows"].as_array_mut().unwrap_or_else(|| panic!("{payload}")));
    }
    (rows, seq)
}

fn numbers(rows: &[Value]) -> Vec<String> {
    let mut numbers: Vec<_> = rows.iter().map(|row| row["n"].to_string()).collect();
    numbers.sort();
    numbers
}

#[tokio::test(flavor = "multi_thread")]
async fn a_listener_that_resumes_after_kill_9_gets_each_row_once() {
    let mut server = Server::start(&["--snapshot-interval", "200ms"]);
    let mut random = StdRng::seed_from_u64(41);
    let schema = "CREATE STREAM s (n int8) WITH (max_size = '256kB'); CREATE STREAM every (n int8);
        CREATE CONTINUOUS QUERY came AS SELECT n FROM every;
        CREATE CONTINUOUS QUERY batched AS SELECT Istream(n) FROM every SYNC 70 ms;
        CREATE CONTINUOUS QUERY ranked AS SELECT Istream(n, rank() OVER (PARTITION BY n)) FROM every WHERE n % 50 = 0 SYNC 70 ms;
        CREATE CONTINUOUS QUERY expired AS SELECT Dstream(n) FROM every [RANGE 300 ms];
        CREATE CONTINUOUS QUERY shed AS SELECT Dstream(n) FROM s;
        CREATE CONTINUOUS QUERY counted AS SELECT Count() FROM every";
    server.connect().await.rows(schema).await;
    let mut heard = Vec::new();
    let mut seq = 0;
    for round in 0..6 {
        let mut listener = server.connect().await;
        listener.rows("LISTEN came").await;
        let missed = sent(&listener, "came", seq).await;
        seq = missed.1;
        heard.extend(missed.0);
        let mut writers = Vec::new();
        for (writer, size) in (0..).zip([1, 20, 1500]) {
            let client = server.connect().await;
            writers.push(tokio::spawn(async move {
                for first in ((round * 10 + writer) * 1_000_000..).step_by(size) {
                    let rows = format!("SELECT generate_series({first}, {})", first + size - 1);
                    if client.try_rows(&format!("INSERT INTO s {rows}; INSERT INTO every {rows}")).await.is_err() {
                        break;
                    }
                    tokio::time::sleep(Duration::from_micros(100 * size as u64)).await;
                }
            }));
        }
        tokio::time::sleep(Duration::from_millis(random.random_range(600..1600))).await;
        server.crash();
        futures::future::join_all(writers).await;
        // A message counts once its last part has come.
        let mut parts = Vec::new();
        while let Some(tokio_postgres::AsyncMessage::Notification(notification)) = listener.messages.recv().await {
            let mut message: Value = serde_json::from_str(notification.payload()).unwrap();
            assert_eq!(message["seq"], seq + 1);
            parts.append(message["rows"].as_array_mut().unwrap());
            if message["part"] == message["parts"] {
                heard.append(&mut parts);
                seq += 1;
            }
        }
    }
    let client = server.connect().await;
    let all = async |sql: &str| {
        let mut rows = client.rows(sql).await;
        rows.sort();
        rows
    };
    client.rows("CHECKPOINT; SELECT pg_sleep(0.5)").await;
    let every = all("SELECT n FROM every").await;
    assert!(heard.len() > 3000, "only {} rows were heard", heard.len());
    heard.extend(sent(&client, "came", seq).await.0);
    assert!(numbers(&heard) == every, "came");
    assert!(numbers(&sent(&client, "batched", 0).await.0) == every, "batched");
    assert_eq!(client.rows("SELECT * FROM counted").await, [every.len().to_string()]);
    let gone = all("SELECT n FROM every EXCEPT SELECT n FROM s").await;
    assert!(!gone.is_empty() && numbers(&sent(&client, "shed", 0).await.0) == gone, "shed");
    // A row that waits long for its commit is too old to enter the window at all.
    let expired = numbers(&sent(&client, "expired", 0).await.0);
    assert!(expired.len() > every.len() / 4 && expired.is_sorted_by(|a, b| a < b), "expired");
    let ranked = all("SELECT n FROM every WHERE n % 50 = 0").await;
    while sent(&client, "ranked", 0).await.0.len() < ranked.len() {
        assert_eq!(
            client.rows("SELECT error FROM star.queries WHERE name = 'ranked' AND lag < '1 minute'").await,
            ["NULL"]
        );
    }
    assert!(numbers(&sent(&client, "ranked", 0).await.0) == ranked, "ranked");
}

/// Positions in Austin in no order of time, or those of the file that `BUSES_CSV` names.
fn positions() -> String {
    std::env::var("BUSES_CSV").map(|path| std::fs::read_to_string(path).unwrap()).unwrap_or_else(|_| {
        let mut random = StdRng::seed_from_u64(42);
        let mut rows: Vec<_> = (0..1500)
            .map(|n| (n % 20, n / 20))
            .map(|(bus, step)| {
                let (lat, lon) = (random.random_range(30.22..30.32), random.random_range(-97.78..-97.70));
                format!(
                    "{bus},2015-03-18T21:{:02}:{:02}-05:00,0,1,1,{lat},{lon},NORTHBOUND\n",
                    step / 2,
                    step % 2 * 30 + bus % 3
                )
            })
            .collect();
        rows.shuffle(&mut random);
        format!("header\n{}", rows.concat())
    })
}

#[tokio::test]
async fn one_copy_gives_the_events_of_its_rows_one_by_one_in_time_order() {
    let server = Server::start(&["--clock", "manual", "--in-memory"]);
    let client = server.connect().await;
    let zones = "VALUES ('downtown', bbox(-97.76, 30.25, -97.73, 30.29)), ('campus', circle(-97.735, 30.285, 1500))";
    client.rows(&format!("CREATE TABLE zones (name text, geom geometry); INSERT INTO zones {zones}; SELECT star.set_clock('2016-01-01')")).await;
    for name in ["whole", "single"] {
        let columns =
            "id int, time timestamptz, speed float8, route text, trip text, lat float8, lon float8, sign text";
        client
            .rows(&format!(
                "CREATE STREAM {name} ({columns}, loc geometry(Point) GENERATED ALWAYS AS (ST_Point(lon, lat, 4326)))"
            ))
            .await;
        for operator in ["istream", "dstream"] {
            let from = format!("FROM {name} [PARTITION BY id ROWS 1] v JOIN zones z ON v.loc INSIDE z.geom");
            client
                .rows(&format!("CREATE CONTINUOUS QUERY {name}_{operator} AS SELECT {operator}(v.id, z.name) {from}"))
                .await;
        }
    }
    let file = positions();
    client.copy("COPY whole FROM STDIN (FORMAT csv, HEADER)", file.clone()).await.unwrap();
    let mut rows: Vec<Vec<_>> = file.lines().skip(1).map(|line| line.split(',').collect()).collect();
    rows.sort_by_key(|cells| cells[1]);
    let insert = client
        .prepare("INSERT INTO single (id, time, lat, lon) VALUES ($1, $2::text::timestamptz, $3, $4)")
        .await
        .unwrap();
    let inserts = futures::stream::iter(&rows).map(async |cells| {
        let id: i32 = cells[0].parse().unwrap();
        let lat: f64 = cells[5].parse().unwrap();
        let lon: f64 = cells[6].parse().unwrap();
        client.execute(&insert, &[&id, &cells[1], &lat, &lon]).await
    });
    inserts.buffered(1).try_collect::<Vec<_>>().await.unwrap();
    for operator in ["istream", "dstream"] {
        let mut events = Vec::new();
        for name in ["whole", "single"] {
            let rows = events.push_mut(sent(&client, &format!("{name}_{operator}"), 0).await.0);
            rows.sort_by_key(|row| (row["id"].as_i64(), row["name"].to_string()));
        }
        assert!(
            events[0].len() > 100 && events[0] == events[1],
            "{operator}: {} and {} events",
            events[0].len(),
            events[1].len()
        );
    }
}
