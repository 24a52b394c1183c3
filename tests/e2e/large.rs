//! Large values and many rows, through every function and each kind of operator. Whatever a statement answers, it keeps
//! near the memory limit and ends soon after its timeout. `LARGE_SEEDS=0..20` tries other arguments.

use std::time::{Duration, Instant};

use rand::prelude::*;

use crate::server::{Client, Server, seeds, sqlstate};

const LIMIT_MB: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(1);

/// One row of large values, and many rows of small ones.
const SCHEMA: [&str; 3] = [
    "CREATE TABLE big AS SELECT 1 AS k,
        repeat('ab ', 700000) AS words, repeat('a', 100000) AS letters, repeat('%1$s', 20000) AS patterns,
        repeat('ab', 1000000)::bytea AS bytes,
        (SELECT array_agg(n) FROM generate_series(1, 200000) n) AS numbers,
        (SELECT array_agg(n::text) FROM generate_series(1, 100000) n) AS texts,
        ('{\"items\": [' || repeat('{\"a\": \"padding\"},', 20000) || '1]}')::jsonb AS document,
        ('[' || repeat('\"padding\",', 50000) || '1]')::jsonb AS list,
        (SELECT ST_GeomFromText('POLYGON((15 10,' || string_agg((10 + 5 * cos(n / 3184.0::float8)) || ' ' || (10 + 5 * sin(n / 3184.0::float8)), ',' ORDER BY n) || ',15 10))', 4326)
         FROM generate_series(1, 20000) n) AS disc,
        (SELECT ST_GeomFromText('POLYGON((0 0,' || string_agg(n * 7919 % 10007 / 500.0 || ' ' || n * 104729 % 10009 / 500.0, ',' ORDER BY n) || ',0 0))', 4326)
         FROM generate_series(1::int8, 10000) n) AS tangle,
        (SELECT ST_GeomFromText('LINESTRING(' || string_agg(n / 1000.0 || ' ' || n % 2 * 20, ',' ORDER BY n) || ')', 4326)
         FROM generate_series(1, 20000) n) AS zigzag",
    "CREATE STREAM many (k int, n int, loc geometry(Point, 4326))",
    "INSERT INTO many SELECT 1, n, ST_Point(n % 200 / 10.0, n / 1000.0, 4326) FROM generate_series(1, 20000) n",
];

const OPERATORS: &[&str] = &[
    "SELECT # FROM many JOIN big USING (k) ORDER BY n DESC OFFSET 19999",
    "SELECT count(#) FROM many LEFT JOIN big ON many.n > big.k",
    "SELECT count(*) FROM many, big WHERE length(#::text) + n > 0",
    "SELECT count(*) FROM (SELECT DISTINCT n, # FROM many, big) d",
    "SELECT count(*) FROM (SELECT n, # FROM many, big GROUP BY 1, 2) g",
    "SELECT count(*) FROM (SELECT n, # FROM many, big EXCEPT SELECT 0, # FROM big) e",
    "SELECT count(v) FROM (SELECT # AS v FROM many, big UNION ALL SELECT # FROM big) u",
    "SELECT count(v) FROM (SELECT first_value(#) OVER (ORDER BY n) AS v FROM many LEFT JOIN big ON n = big.k) w",
    "SELECT count(v) FROM (SELECT lag(#) OVER (PARTITION BY n % 2 ORDER BY n) AS v FROM many, big) w",
    "SELECT count(v) FROM (SELECT array_agg(#::text) OVER (ORDER BY n) AS v FROM many LEFT JOIN big ON n = big.k) w",
    "SELECT cardinality(array_agg(#::text)) FROM many, big",
    "SELECT length(jsonb_agg(#::text)::text), length(string_agg('a', #::text)) FROM many, big",
    "SELECT count(DISTINCT n || #::text), mode() WITHIN GROUP (ORDER BY #::text) FROM many, big",
    "SELECT count(v) FROM (SELECT (SELECT # FROM big WHERE k <= n ORDER BY k LIMIT 1) AS v FROM many) s",
    "SELECT count(v) FROM (SELECT coalesce(CASE WHEN n > 0 THEN (SELECT # FROM big) END, NULL) AS v FROM many) s",
    "SELECT count(v) FROM (SELECT # AS v, unnest(numbers) FROM big) u",
    "SELECT count(v) FROM many, LATERAL (SELECT # AS v FROM big WHERE k <= n LIMIT 1) l",
    "WITH RECURSIVE r (v) AS (SELECT #::text FROM big UNION ALL SELECT v || v FROM r) SELECT count(*) FROM r",
    "BEGIN; CREATE TABLE copied AS SELECT n, # FROM many, big",
    "BEGIN; CREATE STREAM copied (v text); INSERT INTO copied SELECT #::text FROM many, big",
];

const COUNTLESS: &[&str] = &[
    "SELECT max(n::float8 / s) FROM (SELECT n, sum(n) OVER () AS s FROM generate_series(1::int8, 900000000) n) w",
    "SELECT max(cardinality(a)) FROM (SELECT array_agg(n) OVER (ORDER BY n) AS a FROM many) w",
    "SELECT max(m) FROM (SELECT stddev(n) OVER (ORDER BY n ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) AS m FROM many) w",
    "SELECT max(cardinality(a)) FROM (SELECT array_agg(n) OVER () AS a FROM many) w",
    "SELECT count(v) FROM (SELECT max(CASE WHEN n = 1 THEN repeat('x', 200000) END) OVER () AS v FROM many) w",
    "BEGIN; CREATE STREAM d (n int, t text DEFAULT repeat('y', 1000000)); INSERT INTO d (n) SELECT n FROM many",
    "BEGIN; CREATE TABLE d (n int, t text GENERATED ALWAYS AS (repeat('y', 1000000))); INSERT INTO d SELECT n FROM many",
    "SELECT count(*) FROM many a, many b, many c WHERE a.n + b.n + c.n = 0",
    "SELECT count(*) FROM many a JOIN many b USING (k) JOIN many c USING (k)",
    "SELECT n FROM generate_series(1, 900000000) n ORDER BY -n OFFSET 800000000",
    "SELECT count(*) FROM (SELECT repeat('x', 30000000), n FROM many ORDER BY n DESC) c",
    "SELECT repeat('x', 4000000) || n LIKE '%' || repeat('x_', 5000) || 'y%' FROM many",
];

/// Large values of a type, as expressions over `big`.
fn arguments(data_type: &str) -> &'static [&'static str] {
    match data_type {
        "text" | "character varying" => &["words", "words", "letters", "patterns", "'a'", "'g'"],
        "bytea" => &["bytes"],
        "integer" | "oid" => &["2000000000", "200000000", "15", "1"],
        "bigint" => &["9000000000000000000", "200000000", "1::int8"],
        "double precision" => &["1e300::float8", "1e-7::float8", "0.5::float8"],
        "numeric" => &["1e20", "0.000001"],
        "json" => &["document::json", "list::json"],
        "jsonb" => &["document", "list"],
        "geometry" => &["disc", "tangle", "zigzag"],
        "geography" => &["disc::geography", "tangle::geography", "zigzag::geography"],
        "text[]" => &["texts"],
        "anycompatiblearray" | "integer[]" => &["numbers", "numbers", "texts"],
        "\"any\"" | "anycompatible" => &["words", "numbers", "document", "1"],
        "boolean" => &["true"],
        "interval" => &["interval '1 microsecond'", "interval '100000 years'"],
        _ => &[],
    }
}

/// A call of a function or an operator, unless none of its arguments can be large.
fn call(name: &str, types: &str, random: &mut StdRng) -> Option<String> {
    let types: Vec<_> = types.split(',').collect();
    let can_be_large = |data_type: &&str| {
        arguments(data_type)
            .iter()
            .any(|value| !value.starts_with(|c: char| c.is_ascii_digit() || c == 'i') && *value != "true")
    };
    if !types.iter().any(can_be_large) && !name.starts_with(char::is_lowercase) {
        return None;
    }
    let pick = |data_type: &&str| {
        arguments(data_type).choose(random).map_or(format!("'2000-01-01'::{data_type}"), ToString::to_string)
    };
    let values: Vec<_> = types.iter().filter(|data_type| !data_type.is_empty()).map(pick).collect();
    match &values[..] {
        _ if name.starts_with(char::is_lowercase) => Some(format!("{name}({})", values.join(", "))),
        [left, right] => Some(format!("{left} {name} {right}")),
        _ => None,
    }
}

struct Trial {
    server: Server,
    client: Client,
    complaints: Vec<String>,
    peak: usize,
}

impl Trial {
    async fn start() -> Self {
        let server = Server::start(&["--clock=manual", &format!("--memory-limit={LIMIT_MB}MB")]);
        let client = server.connect().await;
        for sql in SCHEMA {
            client.rows(sql).await;
        }
        Self { server, client, complaints: Vec::new(), peak: LIMIT_MB * 13 / 10 }
    }

    async fn time(&self, sql: &str) -> (String, Duration) {
        self.client.rows(&format!("ROLLBACK; SET statement_timeout = {}", TIMEOUT.as_millis())).await;
        let start = Instant::now();
        (sqlstate(self.client.try_rows(sql).await), start.elapsed())
    }

    /// Runs a statement, and says whether it was a valid one.
    async fn run(&mut self, sql: &str) -> bool {
        let (state, mut elapsed) = self.time(sql).await;
        // A statement that cannot be stopped is late again, and one that a busy machine has held up is not.
        if elapsed > 2 * TIMEOUT {
            elapsed = self.time(sql).await.1;
        }
        let peak = self.server.peak_megabytes();
        if elapsed > 2 * TIMEOUT || peak > self.peak || state == "XX000" {
            self.complaints.push(format!("{sql}: {state} after {elapsed:?}, with a peak of {peak} MB"));
            self.peak = self.peak.max(peak);
        }
        !state.starts_with("42") && state != "0A000"
    }
}

#[tokio::test]
async fn every_function_and_operator_keeps_to_the_memory_limit_and_the_timeout() {
    for seed in seeds("LARGE_SEEDS", 0..1) {
        let mut trial = Trial::start().await;
        let mut random = StdRng::seed_from_u64(seed);
        let mut valid = 0;
        for operator in OPERATORS {
            let sql =
                operator.replace('#', ["words", "bytes", "texts", "document", "disc"].choose(&mut random).unwrap());
            valid += usize::from(trial.run(&sql).await);
        }
        assert!(valid + 2 >= OPERATORS.len(), "{valid}");
        for sql in COUNTLESS {
            assert!(trial.run(sql).await, "{sql}");
        }
        for signature in trial.client.rows("SELECT unnest(star.signatures())").await {
            let (name, types) = signature.rsplit_once('|').unwrap();
            let guesses = ["text,text,text", "text,text,integer", "text,text", "text,integer", "text"];
            for types in if types == "?" { &guesses[..] } else { std::slice::from_ref(&types) } {
                let Some(call) = call(name, types, &mut random) else { continue };
                if trial.run(&format!("SELECT count(value) FROM (SELECT {call} AS value FROM big) calls")).await {
                    valid += 1;
                    break;
                }
            }
        }
        assert!(valid > 300, "{valid}");
        assert!(trial.complaints.is_empty(), "seed {seed}: {:#?}", trial.complaints);
    }
}

#[tokio::test]
async fn many_points_are_joined_with_one_detailed_polygon() {
    let trial = Trial::start().await;
    let expected = trial.client.number("SELECT Count() FROM many WHERE loc INSIDE (SELECT disc FROM big)").await;
    assert!((3000.0..5000.0).contains(&expected));
    for sql in [
        "SELECT count(*) FROM many JOIN big USING (k) WHERE ST_Intersects(disc, loc)",
        "SELECT 20000 - count(*) FROM many, big WHERE NOT ST_Intersects(disc, loc)",
    ] {
        assert_eq!(trial.client.number(sql).await, expected);
    }
    assert!(trial.server.peak_megabytes() < LIMIT_MB, "{} MB", trial.server.peak_megabytes());
}

#[tokio::test]
async fn a_merge_of_rows_that_repeat_a_long_text_keeps_to_the_memory_limit() {
    let server = Server::start(&["--clock=manual", &format!("--memory-limit={LIMIT_MB}MB")]);
    let client = server.connect().await;
    client.rows("CREATE STREAM s (note text, text text)").await;
    for _ in 0..8 {
        client.rows("INSERT INTO s (note) SELECT repeat('x', 20000) FROM generate_series(1, 5000)").await;
    }
    client.rows("INSERT INTO s (note) SELECT n FROM generate_series(1, 40000) n").await;
    client.rows("SELECT star.set_clock(now() + interval '1 day')").await;
    client.rows("CHECKPOINT").await;
    assert_eq!(client.rows("SELECT count(*) FROM s").await, ["80000"]);
    assert!(server.peak_megabytes() < LIMIT_MB * 13 / 10, "{} MB", server.peak_megabytes());
}

#[tokio::test]
async fn the_memory_that_statements_hold_fails_no_continuous_query() {
    let server = Server::start(&["--clock=manual", &format!("--memory-limit={LIMIT_MB}MB")]);
    let client = server.connect().await;
    let mut hoarder = server.connect().await;
    client
        .rows("CREATE STREAM s (n int); CREATE CONTINUOUS QUERY q AS SELECT length(repeat('x', n)) FROM s [ROWS 1]")
        .await;
    let transaction = hoarder.transaction().await.unwrap();
    let mut portals = Vec::new();
    while let Ok(portal) = transaction.bind("SELECT length($1::text)", &[&"x".repeat(4 << 20)]).await {
        portals.push(portal);
    }
    assert_eq!(sqlstate(client.try_rows("SELECT length(repeat('x', 30000000))").await), "53200");
    client.rows("INSERT INTO s VALUES (30000000)").await;
    assert_eq!(client.rows("TABLE q").await, ["30000000"]);
}

#[tokio::test]
async fn deep_nesting_is_answered_or_refused_at_once() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    client.rows("CREATE TABLE many AS SELECT 1 AS n, 2 AS k").await;
    let nested = |form: &str| (0..40).fold("n".to_owned(), |inner, _| form.replace('#', &inner));
    let chain: String =
        (1..40).map(|level| format!(", c{level} AS (SELECT a.n FROM c{0} a, c{0} b)", level - 1)).collect();
    for (sql, state) in [
        (format!("SELECT {} FROM many LIMIT 1", nested("greatest(abs(#), 0)")), ""),
        (format!("SELECT {} FROM many LIMIT 1", nested("coalesce(#, k)")), ""),
        (format!("SELECT {} FROM many", nested("coalesce(#, 0) + 1")), ""),
        (format!("SELECT {} FROM many", nested("CASE # WHEN 1 THEN 2 WHEN 2 THEN 3 END")), ""),
        (format!("SELECT {} FROM many", nested("(# BETWEEN 0 AND 5)::int")), ""),
        (format!("SELECT {} FROM many", nested("(SELECT #)")), ""),
        (format!("SELECT {} FROM many", nested("(SELECT (SELECT #))")), "54001"),
        (format!("WITH c0 AS (SELECT 1 AS n){chain} TABLE c39"), "54001"),
    ] {
        assert_eq!(sqlstate(client.try_rows(&sql).await), state, "{sql}");
    }
}

#[tokio::test]
async fn a_copy_into_a_stream_with_a_large_default_keeps_to_the_memory_limit() {
    let server = Server::start(&["--clock=manual", &format!("--memory-limit={LIMIT_MB}MB")]);
    let client = server.connect().await;
    client.rows("CREATE STREAM d (n int, t text DEFAULT repeat('y', 250000))").await;
    assert_eq!(client.copy("COPY d (n) FROM STDIN", "1\n".repeat(3000)).await.unwrap(), 3000);
    assert!(server.peak_megabytes() < LIMIT_MB, "{} MB", server.peak_megabytes());
}

#[tokio::test]
async fn a_continuous_query_that_repeats_a_large_value_stops_within_the_memory_limit() {
    let mut trial = Trial::start().await;
    for query in [
        "SELECT n, repeat('x', 1000000) FROM s",
        "SELECT n, words FROM s LEFT JOIN big USING (k)",
        "SELECT k, string_agg(repeat('x', 20000), ',') FROM s GROUP BY k",
    ] {
        trial
            .client
            .rows(&format!(
                "SET statement_timeout = 0; CREATE STREAM s (n int, k int); CREATE CONTINUOUS QUERY q AS {query}"
            ))
            .await;
        trial.client.rows("INSERT INTO s SELECT generate_series(1, 5000), 1").await;
        assert_eq!(sqlstate(trial.client.try_rows("TABLE q").await), "54000", "{query}");
        assert!(trial.run("DROP STREAM s CASCADE").await && trial.complaints.is_empty(), "{:?}", trial.complaints);
    }
}
