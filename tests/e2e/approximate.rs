//! Queries with `max_error`: their bounds against the exact answers, and what they do when memory is short.

use std::collections::BTreeMap;

use rand::prelude::*;
use serde_json::Value;

use crate::cluster::Cluster;
use crate::server::{Client, Server};

/// A query's latest message, with the rows of all its parts.
pub async fn latest(client: &Client, query: &str) -> Value {
    let parts = client
        .rows(&format!("SELECT payload FROM star.messages WHERE query = '{query}' ORDER BY seq DESC, part"))
        .await;
    let mut parts = parts.iter().map(|part| serde_json::from_str::<Value>(part).unwrap());
    let mut message = parts.next().unwrap();
    for mut part in parts.take_while(|part| part["part"] != 1) {
        message["rows"].as_array_mut().unwrap().append(part["rows"].as_array_mut().unwrap());
    }
    message
}

fn is_within(estimate: &Value, truth: f64, error: &Value) -> bool {
    (estimate.as_f64().unwrap() - truth).abs() <= (error.as_f64().unwrap_or(0.0) + 1e-12) * truth.abs()
}

#[tokio::test]
async fn over_a_thousand_refreshes_the_truth_lies_within_the_bound() {
    const ROWS: usize = 160;
    const WINDOW: usize = 20;
    let server = Server::start(&["--clock", "manual", "--in-memory"]);
    let mut random = StdRng::seed_from_u64(11);
    let client = server.connect().await;
    let mut listener = server.connect().await;
    // The join gives a tenth of the rows 4 copies, so the rows of its result are not independent.
    let sampled = "WITH (max_error = 0.4, confidence = 0.9, always_sample = on) AS SELECT";
    let from = format!("FROM s [RANGE {} ms]", WINDOW * 1000 - 1);
    client
        .rows(&format!(
            "CREATE STREAM s (time timestamptz, k int, copies int, x float8);
            CREATE TABLE t AS SELECT 1 AS copies UNION ALL SELECT 4 FROM generate_series(1, 4);
            CREATE CONTINUOUS QUERY grouped {sampled} k, Count(), sum(x) {from} WHERE x + 0 > 0 GROUP BY k ORDER BY k SYNC 1 second;
            CREATE CONTINUOUS QUERY joined {sampled} Count() {from} JOIN t USING (copies) SYNC 1 second;
            CREATE CONTINUOUS QUERY exact AS SELECT Count() {from} JOIN t USING (copies) WHERE k = 2 SYNC 1 second"
        ))
        .await;
    listener.rows("LISTEN grouped; LISTEN joined; LISTEN exact").await;
    let mut all = Vec::new();
    let mut tally = BTreeMap::<String, [usize; 3]>::new();
    for second in 1..=1000 + WINDOW {
        for row in 0..ROWS {
            // One row in a thousand has a value that would spoil a sum if it were missed or scaled.
            let x = if random.random_bool(0.001) { 300.0 } else { f64::from(random.random_range(5..15)) };
            all.push((
                if row == 0 { 2 } else { i64::from(row % 4 == 1) },
                if random.random_bool(0.1) { 4 } else { 1 },
                x,
            ));
        }
        let line = |(k, copies, x): &(i64, i32, f64)| {
            format!("1970-01-01 00:{:02}:{:02}Z,{k},{copies},{x}\n", second / 60, second % 60)
        };
        client
            .copy("COPY s FROM STDIN (FORMAT csv)", all[all.len() - ROWS..].iter().map(line).collect::<String>())
            .await
            .unwrap();
        client.rows(&format!("SELECT star.set_clock(to_timestamp({second}))")).await;
        let window = &all[all.len().saturating_sub(WINDOW * ROWS)..];
        for _ in 0..3 {
            let (query, payload) = listener.notification().await;
            let message: Value = serde_json::from_str(&payload).unwrap();
            let rows = message["rows"].as_array().unwrap();
            let of = |k: Option<i64>| window.iter().filter(move |row| k.is_none_or(|k| row.0 == k));
            let holds = match query.as_str() {
                "grouped" => {
                    assert_eq!(
                        (rows.len(), &rows[2]["count"]),
                        (3, &Value::from(of(Some(2)).count())),
                        "the small group is exact"
                    );
                    rows.iter().all(|row| {
                        let k = row["k"].as_i64();
                        let error = &row["star.error"];
                        assert!(error.as_f64() <= message["error"].as_f64());
                        is_within(&row["count"], of(k).count() as f64, error)
                            && is_within(&row["sum"], of(k).map(|row| row.2).sum(), error)
                    })
                }
                _ => is_within(
                    &rows[0]["count"],
                    of((query == "exact").then_some(2)).map(|row| f64::from(row.1)).sum(),
                    &message["error"],
                ),
            };
            let is_sampled = message["sample_rate"].as_f64().is_some_and(|rate| rate < 0.5);
            let is_allowed = message["error"].as_f64().is_none_or(|error| error <= 0.4);
            let counts = tally.entry(query).or_default().iter_mut().zip([holds, is_sampled, is_allowed]);
            counts.filter(|_| second > WINDOW).for_each(|(count, is_so)| *count += usize::from(is_so));
        }
    }
    println!("FIGURE within the bound, sampled, and within max_error: {tally:?}");
    assert_eq!(tally["exact"], [1000, 0, 1000]);
    assert!(["grouped", "joined"].iter().all(|query| tally[*query].iter().all(|count| *count >= 900)), "{tally:?}");
}

#[tokio::test]
async fn synopses_shrink_to_sketches_and_say_so() {
    let server = Server::start(&["--clock", "manual", "--in-memory"]);
    let client = server.connect().await;
    client.rows("CREATE STREAM s (time timestamptz, id int, x float8, text text); CREATE STREAM u (id int)").await;
    let window = "s [RANGE 2 seconds]";
    let queries = [
        ("hyperloglog", "count(DISTINCT id) AS n FROM s".to_owned()),
        ("hyperloglog", format!("count(DISTINCT id) AS n FROM {window}")),
        ("histogram", format!("max(x) AS n FROM {window} WHERE id <> 0")),
        ("count-min sketch", format!("(topk_counts(3)->2->>'count')::int AS n FROM {window}")),
        ("bloom filter", "Count() AS n FROM (SELECT DISTINCT id FROM s) t".to_owned()),
        ("bloom filter", format!("Count() AS n FROM (SELECT id FROM {window} EXCEPT SELECT id FROM u) t")),
        ("bloom filter", "Count() AS n FROM (SELECT id FROM s INTERSECT SELECT id FROM u) t".to_owned()),
        ("sample", format!("sum(x) AS n FROM {window} JOIN u [ROWS 200] ON s.id % 200 = u.id / 3 % 200")),
    ];
    for (number, (_, query)) in queries.iter().enumerate() {
        let options = format!("max_state = '{}', max_error = 0.1", if number == 7 { "3MB" } else { "600kB" });
        client
            .rows(&format!("CREATE CONTINUOUS QUERY q{number} WITH ({options}) AS SELECT {query} SYNC 1 second"))
            .await;
    }
    for second in 1..=5 {
        let ids = format!("generate_series({second} * 5000, {second} * 5000 + 4999) n");
        let words = "'w' || n || ' w' || n % 3 || CASE n % 7 WHEN 0 THEN ' rain' ELSE '' END";
        client.rows(&format!("INSERT INTO s SELECT to_timestamp({second}), n, sqrt(n), {words} FROM {ids}")).await;
        client.rows(&format!("INSERT INTO u SELECT n FROM {ids} WHERE n % 3 = 0; COMMIT; SELECT star.set_clock(to_timestamp({second}))")).await;
    }
    for (number, (method, query)) in queries.iter().enumerate() {
        let message = latest(&client, &format!("q{number}")).await;
        let truth = client.number(&format!("SELECT {query}")).await;
        assert_eq!(message["approximation"][0], *method, "{query}: {message}");
        assert!(
            message["error"].as_f64().unwrap() <= 0.1 && is_within(&message["rows"][0]["n"], truth, &message["error"]),
            "{query}: {truth}, {message}"
        );
    }
    let states = "SELECT count(*) FILTER (WHERE state_bytes < 620000), max(state_bytes) < 3200000 FROM star.queries WHERE method = 'operators'";
    assert_eq!(client.rows(states).await, ["7|t"]);
}

#[tokio::test]
async fn a_window_shrinks_only_if_it_may_and_a_distinct_istream_repeats_nothing() {
    let mut server = Cluster::with_manual_clock(1);
    let client = server.connect().await;
    let query =
        "AS SELECT Count(), min(max) FROM (SELECT id, max(time) FROM s [RANGE 80 seconds] GROUP BY id) t SYNC 1 second";
    client
        .rows(&format!(
            "CREATE STREAM s (time timestamptz, id int); SELECT star.set_clock(to_timestamp(100));
            CREATE CONTINUOUS QUERY shorter WITH (max_error = 0.1, max_state = '700kB', min_window = '5 seconds') {query};
            CREATE CONTINUOUS QUERY fixed WITH (max_error = 0.1, max_state = '700kB') {query};
            CREATE CONTINUOUS QUERY fresh WITH (max_error = 0.01, max_state = '200kB') AS SELECT DISTINCT id FROM s"
        ))
        .await;
    for first in (0..10_000).step_by(1000) {
        client
            .rows(&format!(
                "INSERT INTO s SELECT to_timestamp(n / 100), n FROM generate_series({first}, {first} + 999) n"
            ))
            .await;
    }
    client.rows("SELECT star.set_clock(to_timestamp(101))").await;
    let shorter = latest(&client, "shorter").await;
    assert_eq!((&shorter["window"], &shorter["rows"][0]["count"]), (&"00:00:20".into(), &1900.into()), "{shorter}");
    assert_eq!(latest(&client, "fixed").await["sqlstate"], "54000");

    server.crash();
    let client = server.connect().await;
    client.rows("INSERT INTO s SELECT now(), n FROM generate_series(9000, 10999) n").await;
    assert_eq!(latest(&client, "fresh").await["approximation"][0], "bloom filter");
    let sent =
        "SELECT json_array_elements(payload::json->'rows')->>'id' AS id FROM star.messages WHERE query = 'fresh'";
    assert_eq!(
        client.rows(&format!("SELECT count(DISTINCT id) = Count(), Count() >= 10890 FROM ({sent}) t")).await,
        ["t|t"]
    );
    assert!(client.number("SELECT Count() FROM fresh").await >= 10890.0);
}

#[tokio::test]
async fn sketches_give_one_answer_from_rows_views_workers_panes_and_operators() {
    let list = "approx_count_distinct(id), approx_count_distinct(name) AS names, approx_percentile(x, 0.9), approx_percentile(id, 0.5) AS median";
    let query = format!("SELECT k, {list} FROM s [RANGE 1 minute] WHERE loc INSIDE bbox(0, 0, 90, 80) GROUP BY k");
    let mut answers = Vec::new();
    for nodes in [1, 3] {
        let server = Cluster::with_manual_clock(nodes);
        let client = server.connect().await;
        client.rows("CREATE STREAM s (time timestamptz, k int, id int, name text, x float8, text text, loc geometry(Point))").await;
        client
            .rows(&format!(
                "CREATE CONTINUOUS QUERY panes AS {query} SYNC 1 second; CREATE CONTINUOUS QUERY steps AS {query}"
            ))
            .await;
        let values = "to_timestamp(n / 12000), n % 2, n % 5003, 'n' || n % 40, nullif(n % 701, 0) * 1.5, 'w' || n || ' w' || ceil(ln(n))";
        client
            .rows(&format!("INSERT INTO s SELECT {values}, ST_Point(n % 100, n % 79) FROM generate_series(1, 30000) n"))
            .await;
        client.rows("SELECT star.set_clock(to_timestamp(61))").await;
        let top = "SELECT approx_topk(3) = TopK(3) FROM s";
        for setting in ["star.use_views = on", "star.use_views = on", "star.use_indexes = off"] {
            client.rows(&format!("CHECKPOINT; SET {setting}")).await;
            answers.push(client.rows(&format!("{query} ORDER BY k")).await);
            client.rows(&format!("SELECT {list}, approx_topk(3) FROM s;").repeat(3)).await;
            assert_eq!(client.rows(top).await, ["t"]);
        }
        assert!(nodes > 1 || client.number("SELECT Count() FROM star.views WHERE definition LIKE '%frequent terms%distinct(id)%histogram(x)%' AND hits > 0").await > 0.0);
        for query in ["panes", "steps"] {
            answers.push(client.rows(&format!("SELECT * FROM {query} ORDER BY k")).await);
        }
        let close = "SELECT abs(approx_count_distinct(id) - 5003) < 125, abs(approx_count_distinct(name) - 40) < 2, abs(approx_percentile(x, 0.9) - 945) < 6 FROM s";
        assert_eq!(client.rows(close).await, ["t|t|t"]);
    }
    assert!(answers[0].len() == 2 && answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
}
