//! Seeded random queries in event time, whose rows come in any order within the lateness, through clock jumps and crashes.
//!
//! A second server has all rows from the start and no continuous query. It visits every instant, and runs the snapshot
//! queries there. `EVENT_SEEDS=0..200 cargo test event_time` tries more.

use std::collections::BTreeMap;

use rand::prelude::*;

use crate::cluster::Cluster;
use crate::server::{Client, Server, seeds};

const START: i64 = 100;
const LAST_ROW: i64 = 130;
const END: i64 = 144;
const LATENESS: i64 = 5;
const SCHEMA: &str = "
    CREATE STREAM s (time timestamptz, id int, k int, x float8, loc geometry(Point), text text);
    CREATE TABLE z (name text, geom geometry);
    INSERT INTO z VALUES ('a', bbox(0, 0, 2, 2)), ('b', 'POLYGON((1 1, 3 1, 1 3, 1 1))'), ('a', bbox(4, 4, 5, 5)), ('c', NULL);
    SELECT star.set_clock(to_timestamp(99))";

/// Rows as text, with how often each occurs.
type Bag = BTreeMap<String, i64>;

fn pick<T: Clone>(random: &mut StdRng, choices: &[T]) -> T {
    choices.choose(random).unwrap().clone()
}

/// Rows with their seconds. A key has one place at a time, so that the order of arrival decides no crossing.
fn rows(random: &mut StdRng) -> Vec<(i64, String)> {
    let mut rows = Vec::new();
    for (second, id) in (START..=LAST_ROW).flat_map(|second| (0..3).map(move |id| (second, id))) {
        let places =
            ["'POINT(0.5 0.5)'", "'POINT(1.5 1.5)'", "'POINT(2.2 1.2)'", "'POINT(4.5 4.5)'", "'POINT(9 9)'", "NULL"];
        let row = format!(
            "(to_timestamp({second}), {id}, {}, {}, {}, {})",
            pick(random, &["0", "1", "2", "NULL"]),
            pick(random, &["0.25", "-3", "7.5", "NULL"]),
            pick(random, &places),
            pick(random, &["'rain'", "'sun and rain'", "'fog Sun'", "NULL"])
        );
        let is_quiet = (112..120).contains(&second);
        rows.extend(vec![(second, row); if is_quiet { 0 } else { pick(random, &[0, 0, 1, 1, 1, 2]) }]);
    }
    rows
}

struct Query {
    /// It has the columns `a` and `b`.
    sql: String,
    /// Its SLIDE in seconds, which makes it an Rstream. Any other is an Istream.
    slide: Option<i64>,
    has_since: bool,
}

fn window_function(random: &mut StdRng) -> String {
    let partition = pick(random, &["PARTITION BY id", "PARTITION BY id", "PARTITION BY id, k"]);
    let frames =
        ["", "ROWS 2 PRECEDING", "RANGE interval '3 seconds' PRECEDING", "ROWS BETWEEN 3 PRECEDING AND 1 PRECEDING"];
    let (call, frame) = match random.random_bool(0.5) {
        true => (pick(random, &["lag(x)", "lag(k, 2, -1)", "row_number()", "rank()", "dense_rank()"]), ""),
        false => {
            let calls = [
                "sum(x)",
                "count(*)",
                "min(k)",
                "max(x)",
                "avg(x)",
                "first_value(x)",
                "last_value(k)",
                "count(*) FILTER (WHERE x > 0)",
            ];
            (pick(random, &calls), pick(random, &frames))
        }
    };
    format!("{call} OVER ({partition} ORDER BY time {frame})")
}

fn query(random: &mut StdRng) -> Query {
    let condition = pick(random, &["true", "x > 0", "text MATCHES 'rain -sun OR fo*'", "loc INSIDE bbox(0, 0, 2, 2)"]);
    let slide = pick(random, &[2, 3, 4]);
    let sliding = format!("s [RANGE {} seconds SLIDE {slide} seconds]", pick(random, &[slide, slide, 1, 7]));
    let window = pick(random, &["s", "s", "s", "s [RANGE 6 seconds]"]);
    let aggregate =
        pick(random, &["count(*)", "sum(x)", "max(k)", "count(DISTINCT k)", "first(time, time)", "last(id, time)"]);
    let min_stay = pick(random, &["", ", min_stay => interval '2 seconds'"]);
    let function = window_function(random);
    let (sql, has_slide) = match random.random_range(0..12) {
        0 => (format!("SELECT id AS a, x AS b FROM {window} WHERE {condition}"), false),
        1..4 => (format!("SELECT concat(id, time) AS a, {function} AS b FROM {window} WHERE {condition}"), false),
        4 | 5 => {
            let from = format!("crossings('s', 'id', 'z', 'name'{min_stay})");
            (format!("SELECT concat(key, zone, event, ST_AsText(loc)) AS a, time AS b FROM {from}"), false)
        }
        6 => {
            (format!("SELECT id AS a, {aggregate} AS b FROM s [RANGE 4 seconds] WHERE {condition} GROUP BY id"), false)
        }
        7 => ("SELECT id AS a, region_of(loc, 'z', 'name') AS b FROM s [PARTITION BY id ROWS 1]".to_owned(), false),
        8 => (format!("SELECT id AS a, {aggregate} AS b FROM {sliding} WHERE {condition} GROUP BY id"), true),
        9 => (
            format!("SELECT now() AS a, sum(k) AS b FROM {sliding} JOIN z ON loc INSIDE geom HAVING count(*) > 0"),
            true,
        ),
        10 => (format!("SELECT id AS a, {function} AS b FROM {sliding}"), true),
        _ => (format!("SELECT time_bucket('2 seconds', time) AS a, count(*) AS b FROM {sliding} GROUP BY 1"), true),
    };
    Query { sql, slide: has_slide.then_some(slide), has_since: random.random_bool(0.3) }
}

async fn bag(client: &Client, sql: &str) -> Bag {
    let mut bag = Bag::new();
    client.rows(sql).await.into_iter().for_each(|row| *bag.entry(row).or_default() += 1);
    bag
}

fn set_clock(microseconds: i64) -> String {
    format!("SELECT star.set_clock(to_timestamp(0) + interval '{microseconds} microseconds')")
}

/// What each query must have sent by the end, each row led by its instant.
async fn expected(queries: &[Query], rows: &[(i64, String)]) -> Vec<Bag> {
    let plain = Server::start(&["--clock", "manual", "--in-memory"]);
    let oracle = plain.connect().await;
    oracle.rows(SCHEMA).await;
    let mut sent = vec![Bag::new(); queries.len()];
    let mut results = sent.clone();
    for (second, is_whole) in (START..=END).flat_map(|second| [(second, true), (second, false)]) {
        let instant = second * 1_000_000 + i64::from(!is_whole);
        oracle.rows(&set_clock(instant)).await;
        for (_, row) in rows.iter().filter(|(own, _)| *own == second && is_whole) {
            oracle.rows(&format!("INSERT INTO s VALUES {row}")).await;
        }
        for ((query, sent), before) in queries.iter().zip(&mut sent).zip(&mut results) {
            if query.slide.is_some_and(|slide| !is_whole || second % slide > 0) || (second, is_whole) == (END, false) {
                continue;
            }
            let now = bag(&oracle, &format!("SELECT {instant}, * FROM ({}) q", query.sql)).await;
            let unstamped = |row: &str| row.split_once('|').unwrap().1.to_owned();
            for (row, count) in &now {
                let known = before.get(&unstamped(row)).filter(|_| query.slide.is_none()).unwrap_or(&0);
                sent.extend((count > known).then(|| (row.clone(), count - known)));
            }
            *before = now.iter().map(|(row, count)| (unstamped(row), *count)).collect();
        }
    }
    sent
}

/// Gives the rows in an order of its own, and returns each query's stored rows and its messages.
async fn run(queries: &[Query], rows: &[(i64, String)], nodes: usize, random: &mut StdRng) -> Vec<(Bag, Vec<String>)> {
    let mut server = Cluster::with_manual_clock(nodes);
    let mut client = server.connect().await;
    client.rows(SCHEMA).await;
    let create = async |client: &Client, has_since: bool| {
        for (number, query) in queries.iter().enumerate().filter(|(_, query)| query.has_since == has_since) {
            let since = if has_since { ", since = '1970-01-01 00:01:39Z'" } else { "" };
            client.rows(&format!("CREATE STREAM t{number} (time timestamptz, a text, b text)")).await;
            let options = format!("lateness = '{LATENESS} seconds'{since}");
            client
                .rows(&format!("CREATE CONTINUOUS QUERY q{number} INTO t{number} WITH ({options}) AS {}", query.sql))
                .await;
        }
    };
    create(&client, false).await;
    let mut waiting =
        Vec::from_iter(rows.iter().map(|(second, row)| (second + random.random_range(-3..LATENESS), row)));
    waiting.shuffle(random);
    let mut has_created_all = false;
    let mut now = START - 1;
    while now < END + LATENESS {
        let next = (now + pick(random, &[1, 1, 2, 3, 9])).min(END + LATENESS);
        let due = Vec::from_iter(waiting.extract_if(.., |(arrival, _)| *arrival < next).map(|(_, row)| row.as_str()));
        for batch in due.chunks(random.random_range(1..8)) {
            client.rows(&format!("INSERT INTO s VALUES {}", batch.join(", "))).await;
        }
        if random.random_bool(0.15) {
            client.rows(pick(random, &["CHECKPOINT", "VACUUM s", "SELECT 1"])).await;
            server.crash();
            client = server.connect().await;
        }
        now = next;
        client.rows(&set_clock(now * 1_000_000)).await;
        if now > 122 && !std::mem::replace(&mut has_created_all, true) {
            create(&client, true).await;
        }
    }
    assert_eq!(
        client.rows("SELECT name, error FROM star.queries WHERE late_rows > 0 OR error IS NOT NULL").await,
        [""; 0]
    );
    let mut outcome = Vec::new();
    for number in 0..queries.len() {
        let stored = bag(&client, &format!("SELECT (extract(epoch FROM time) * 1e6)::int8, a, b FROM t{number}")).await;
        let messages = format!("SELECT payload FROM star.messages WHERE query = 'q{number}' ORDER BY seq, part");
        outcome.push((stored, client.rows(&messages).await));
    }
    outcome
}

/// Messages without their `seq`, and with their rows in one order.
fn contents(payloads: &[String]) -> Vec<(String, Vec<String>)> {
    let messages = payloads.iter().map(|payload| serde_json::from_str::<serde_json::Value>(payload).unwrap());
    let content = |message: serde_json::Value| {
        let mut rows = Vec::from_iter(message["rows"].as_array().unwrap().iter().map(ToString::to_string));
        rows.sort();
        (message["time"].to_string(), rows)
    };
    messages.map(content).filter(|(_, rows)| !rows.is_empty()).collect()
}

async fn compare(seed: u64, nodes: usize) -> i64 {
    let random = &mut StdRng::seed_from_u64(seed);
    let rows = rows(random);
    let queries = Vec::from_iter((0..12).map(|_| query(random)));
    let expected = expected(&queries, &rows).await;
    let one = run(&queries, &rows, nodes, random).await;
    let other = run(&queries, &rows, 1, random).await;
    for (((query, expected), one), other) in queries.iter().zip(&expected).zip(one).zip(other) {
        let context = format!("seed {seed}, since: {}, {}", query.has_since, query.sql);
        assert_eq!(one.0, *expected, "{context}");
        assert_eq!(other.0, *expected, "{context}");
        assert_eq!(contents(&one.1), contents(&other.1), "{context}");
    }
    expected.iter().flat_map(Bag::values).sum()
}

#[tokio::test]
async fn any_order_within_the_lateness_gives_the_rows_of_the_snapshot_queries() {
    for seed in seeds("EVENT_SEEDS", 0..4) {
        assert!(compare(seed, 1).await > 50);
    }
}

#[tokio::test]
async fn event_time_is_exact_in_a_cluster() {
    for seed in seeds("EVENT_SEEDS", 4..6) {
        assert!(compare(seed, 3).await > 50);
    }
}
