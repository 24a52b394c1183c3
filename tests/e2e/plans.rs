//! Seeded random continuous queries, through late and repeated rows, corrections, clock steps, ALTER and restarts.
//!
//! A second server with no continuous query takes each commit one event time at a time, visits every
//! instant, and runs the snapshot queries there. The messages must be just the differences that it sees.
//! `PLAN_SEEDS=0..200 cargo test plans` tries more.

use std::collections::BTreeMap;

use rand::prelude::*;
use serde_json::Value;

use crate::cluster::Cluster;
use crate::server::{Client, Server, seeds};

const SECOND: i64 = 1_000_000;
const PERIOD: i64 = 4 * SECOND;
const SCHEMA: &str = "
    CREATE STREAM s (time timestamptz, id int, k int, x float8, loc geometry(Point), text text);
    CREATE STREAM u (time timestamptz, id int, k int, x float8, loc geometry(Point), text text, UNIQUE (id, time))
        WITH (retention = '9 seconds', on_duplicate = 'ignore');
    CREATE TABLE z (zone int, k int, geom geometry);
    INSERT INTO z VALUES (1, 1, bbox(0, 0, 2, 2)), (2, NULL, 'POLYGON((1 1, 3 1, 1 3, 1 1))'), (3, 2, NULL);
    SELECT star.set_clock(to_timestamp(100))";

/// Rows with signed counts.
type Bag = BTreeMap<String, i64>;

struct Dice(StdRng);

impl Dice {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    fn row(&mut self, second: i64) -> String {
        let place = format!("ST_Point({}, {})", self.pick(&[0.0, 0.5, 1.0, 2.5]), self.pick(&[0.0, 1.5, 2.0]));
        format!(
            "(to_timestamp({second}), {}, {}, {}, {}, {})",
            self.0.random_range(0..4),
            self.pick(&["0", "1", "1", "2", "NULL"]),
            self.pick(&["0.25", "-3", "7.5", "1024", "NULL"]),
            self.pick(&[&place, &place, &place, &place, "NULL", "'POINT(200 1)'"]),
            self.pick(&["'rain'", "'sun and rain'", "'fog Sun'", "NULL"])
        )
    }

    fn window(&mut self) -> String {
        let windows = [
            "",
            "[RANGE 3 seconds]",
            "[RANGE 6 seconds]",
            "[ROWS 2]",
            "[ROWS 5]",
            "[PARTITION BY id ROWS 1]",
            "[PARTITION BY k, id ROWS 2]",
        ];
        format!("{} {}", self.pick(&["s", "s", "u"]), self.pick(&windows))
    }

    fn condition(&mut self, of: &str) -> String {
        let conditions = [
            "true",
            "#.x > 0",
            "#.loc INSIDE bbox(0, 0, 1, 2)",
            "#.loc INSIDE circle(0.5, 1.5, 90000) AND #.text CONTAINS 'rain'",
            "#.text CONTAINS 'sun rain'",
            "#.time AFTER '5 seconds ago'",
            "#.time <= now() - interval '2 seconds'",
            "now() - #.time BETWEEN '1 second' AND '6 seconds'",
            "(#.k = 1 OR #.x IS NULL)",
        ];
        self.pick(&conditions).replace('#', of)
    }

    fn correction(&mut self) -> String {
        let stream = self.pick(&["s", "s", "u"]);
        let condition = format!("id <> {} AND {}", self.0.random_range(0..4), self.condition(stream));
        let change = self.pick(&["k = k + 1", "x = NULL, text = 'rain'", "loc = ST_Point(0.5, 1.5)"]);
        match self.0.random_range(0..8) {
            0..3 => format!("DELETE FROM {stream} WHERE {condition}"),
            3..6 => format!("UPDATE {stream} SET {change} WHERE {condition}"),
            6 => format!("VACUUM {stream}"),
            _ => format!("ALTER STREAM {stream} DROP COLUMN IF EXISTS extra, ADD COLUMN extra int DEFAULT 7"),
        }
    }

    /// A query with the integer columns `id` and `k`.
    fn pairs(&mut self, depth: u32) -> String {
        let a = self.condition("a");
        let b = self.condition("b");
        let window = self.window();
        let other = self.window();
        let on = self.pick(&[
            "a.k = b.k",
            "a.id = b.id AND a.x < b.x",
            "a.id + 1 = b.k",
            "a.k > b.id",
            "ST_DWithin(a.loc, b.loc, 1)",
        ]);
        let outer = self.pick(&["", "", "LEFT", "RIGHT", "FULL"]);
        let in_zone = self.pick(&["a.loc INSIDE z.geom", "a.k = z.k", "a.loc INSIDE z.geom AND a.id <> z.zone"]);
        let not = self.pick(&["", "NOT"]);
        match self.0.random_range(0..if depth == 0 { 8 } else { 13 }) {
            0 => format!("SELECT id, k FROM {window} a WHERE {a}"),
            1 => format!("SELECT a.id, b.k FROM {window} a {outer} JOIN {other} b ON {on} WHERE {a}"),
            2 => format!("SELECT a.id, z.zone AS k FROM {window} a {outer} JOIN z ON {in_zone}"),
            3 => format!("SELECT id, k FROM {window} a WHERE {not} EXISTS (SELECT FROM {other} b WHERE {on} AND {b})"),
            4 => format!("SELECT id, k FROM {window} a WHERE k {not} IN (SELECT b.k FROM {other} b WHERE {b})"),
            5 => format!(
                "SELECT a.id, c.k FROM {window} a, {other} b, {} c WHERE a.id = b.id AND b.k = c.k AND {b}",
                self.window()
            ),
            6 => format!("SELECT id, k FROM {window} a WHERE x > 1 OR {not} EXISTS (SELECT FROM z WHERE {in_zone})"),
            7 => format!(
                "SELECT id, max(k) AS k FROM {window} a GROUP BY id HAVING max(time) < now() - interval '3 seconds'"
            ),
            8 | 9 => {
                let operator = self.pick(&["UNION", "UNION ALL", "EXCEPT", "EXCEPT ALL", "INTERSECT", "INTERSECT ALL"]);
                format!("SELECT id, k FROM (({}) {operator} ({})) t", self.pairs(depth - 1), self.pairs(0))
            }
            10 => format!("SELECT DISTINCT id, k FROM ({}) t", self.pairs(depth - 1)),
            11 => format!(
                "SELECT id, k FROM ({} ORDER BY 2 DESC, 1 LIMIT 3 OFFSET {}) t",
                self.pairs(depth - 1),
                self.pick(&[0, 1])
            ),
            _ => format!("SELECT id, k FROM ({}) t WHERE k >= (SELECT avg(b.k) FROM {other} b)", self.pairs(depth - 1)),
        }
    }

    /// A select list and all that follows it, with a placeholder for each constant that [`Self::filled`] replaces.
    fn template(&mut self) -> (String, String) {
        let conditions = [
            "k = $int",
            "k IN ($int, $int, NULL) AND id = $int",
            "(id = $int OR id = $int) AND x > $float",
            "x >= $float AND x < $float",
            "$float > x",
            "text = 'rain' AND k <= $int",
            "loc INSIDE $box",
            "loc INSIDE $box AND text CONTAINS 'rain' AND x <> $float",
            "loc INSIDE circle($float, 1.5, 120000) AND id = $int",
            "ST_DWithin(loc, ST_Point($float, 1), 1.5) AND 6 / k > $int",
        ];
        let condition = self.pick(&conditions);
        let rest = format!("FROM {} WHERE {condition} AND id <> $any", self.window());
        match self.0.random_range(0..6) {
            0 => ("id, Count() AS n, max(x) AS m".to_owned(), rest + " GROUP BY id"),
            1 => ("id, 6 / k AS ratio".to_owned(), rest),
            2 => ("$any AS tag, id".to_owned(), rest),
            _ => ("id, k".to_owned(), rest),
        }
    }

    fn filled(&mut self, template: &str) -> String {
        let mut text = template.to_owned();
        while text.contains('$') {
            let corner = self.0.random_range(-1.0..1.0);
            let constants = [
                ("$int", self.0.random_range(0..3).to_string()),
                ("$any", self.0.random_range(4..1_000_000).to_string()),
                ("$float", self.pick(&["-3", "0", "0.25", "1", "7.5"]).to_owned()),
                ("$box", format!("bbox({corner}, 0, {}, 2)", self.pick(&[1.0, 2.5]))),
            ];
            constants.iter().for_each(|(placeholder, constant)| text = text.replacen(placeholder, constant, 1));
        }
        text
    }

    /// A select list, and all that follows it.
    fn query(&mut self) -> (String, String) {
        let window = self.window();
        let condition = self.condition("a");
        let functions = [
            "Count()",
            "count(x)",
            "sum(x)",
            "avg(k)",
            "min(x)",
            "max(k)",
            "stddev(x)",
            "variance(k)",
            "count(DISTINCT k)",
            "sum(DISTINCT x)",
            "array_to_string(TopK(2), ' ')",
            "string_agg(text, '+' ORDER BY text)",
            "sum(6 / k) FILTER (WHERE k > 0)",
            "bool_or(x > 1)::int",
        ];
        let kernel = [self.pick(&functions[..8]), self.pick(&functions[..8])].join(" AS m, ") + " AS n";
        let any = [self.pick(&functions), self.pick(&functions)].join(" AS m, ") + " AS n";
        match self.0.random_range(0..9) {
            0 => (kernel, format!("FROM {window} a WHERE {condition}")),
            1 => (
                format!("k, {kernel}"),
                format!("FROM {window} a WHERE {condition} GROUP BY k HAVING Count() > 1 ORDER BY k LIMIT 2"),
            ),
            2 => (format!("id, {any}"), format!("FROM {window} a WHERE {condition} GROUP BY id")),
            3 => (any, format!("FROM {window} a WHERE {condition}")),
            4 => ("id, 6 / k AS ratio".to_owned(), format!("FROM {} [ROWS 2]", self.pick(&["s", "u"]))),
            5 => ("id, Count() AS n, min(k) AS least".to_owned(), format!("FROM ({}) t GROUP BY id", self.pairs(1))),
            _ => ("id, k".to_owned(), format!("FROM ({}) t", self.pairs(2))),
        }
    }
}

fn cell(text: &str) -> String {
    text.parse::<f64>().map_or(text.to_owned(), |number| format!("{:.6}", number + 0.0))
}

/// A query's rows, or `None` if it divides by zero.
async fn result(client: &Client, sql: &str) -> Option<Bag> {
    let rows = match client.try_rows(sql).await {
        Err(error) if error.code().is_some_and(|code| code.code() == "22012") => return None,
        other => other.unwrap_or_else(|error| panic!("{sql}: {error:?}")),
    };
    let mut bag = Bag::new();
    rows.iter().for_each(|row| *bag.entry(row.split('|').map(cell).collect::<Vec<_>>().join("|")).or_default() += 1);
    Some(bag)
}

struct Watched {
    name: String,
    sql: String,
    columns: Vec<String>,
    has_sync: bool,
    /// The last result without an error, and the result at the last instant.
    published: Option<Bag>,
    latest: Option<Bag>,
    /// The rows that must have been gained and lost, each led by its instant.
    expected: [Bag; 2],
}

impl Watched {
    async fn instant(&mut self, oracle: &Client, time: i64) {
        self.latest = result(oracle, &self.sql).await;
        let (Some(now), Some(before)) = (&self.latest, &self.published) else { return };
        for (expected, (more, less)) in self.expected.iter_mut().zip([(now, before), (before, now)]) {
            for (row, count) in more
                .iter()
                .map(|(row, count)| (row, count - less.get(row).unwrap_or(&0)))
                .filter(|(_, count)| *count > 0)
            {
                *expected.entry(format!("{time}: {row}")).or_default() += count;
            }
        }
        self.published.clone_from(&self.latest);
    }

    fn add_rows(&self, message: &Value, time: &str, bag: &mut Bag) {
        for row in message["rows"].as_array().into_iter().flatten() {
            let text = |column: &String| match &row[column] {
                Value::Null => "NULL".to_owned(),
                Value::String(text) => text.clone(),
                other => cell(&other.to_string()),
            };
            *bag.entry(format!("{time}{}", self.columns.iter().map(text).collect::<Vec<_>>().join("|")))
                .or_default() += 1;
        }
    }

    /// The checks that hold after every step, and with `whole` those on all messages so far.
    async fn check(&self, client: &Client, is_readable: bool, whole: bool, context: &str) {
        let context = format!("{context}: {} (SYNC: {})", self.sql, self.has_sync);
        for operator in ["r", "i"].into_iter().filter(|_| is_readable) {
            assert_eq!(
                result(client, &format!("SELECT * FROM {}{operator}", self.name)).await,
                self.latest,
                "{operator} {context}"
            );
        }
        if let Some(latest) = self.latest.as_ref().filter(|_| is_readable && whole) {
            let mut sent = Bag::new();
            for part in client.rows(&format!("SELECT payload FROM star.messages WHERE query = '{}r'", self.name)).await
            {
                self.add_rows(&serde_json::from_str(&part).unwrap(), "", &mut sent);
            }
            assert_eq!(sent, *latest, "{context}");
        }
        for (operator, expected) in ["i", "d"].into_iter().zip(&self.expected).filter(|_| whole) {
            let sql = format!(
                "SELECT seq, (extract(epoch FROM (payload::json->>'time')::timestamptz) * 1e6)::int8, payload
                 FROM star.messages WHERE query = '{}{operator}' ORDER BY seq",
                self.name
            );
            let mut sent = Bag::new();
            for (line, seq) in client.rows(&sql).await.iter().zip(1..) {
                let [number, time, payload] = line.splitn(3, '|').collect::<Vec<_>>()[..] else { panic!() };
                assert_eq!(number, seq.to_string(), "{context}");
                self.add_rows(&serde_json::from_str(payload).unwrap(), &format!("{time}: "), &mut sent);
            }
            assert_eq!(sent, *expected, "{operator} {context}");
        }
    }
}

/// Creates many queries that differ only in their constants, drops some, and returns one more of their form.
async fn one_of_many(name: &str, sync: &str, dice: &mut Dice, client: &Client) -> (String, String) {
    let (list, rest) = dice.template();
    let query = format!("SELECT Istream({list}) {rest} {sync}");
    let mut statements: Vec<_> =
        (0..24).map(|number| format!("CREATE CONTINUOUS QUERY {name}_{number} AS {}", dice.filled(&query))).collect();
    client.rows(&statements.join("; ")).await;
    statements = (10..24).step_by(4).map(|number| format!("DROP CONTINUOUS QUERY {name}_{number}")).collect();
    client.rows(&statements.join("; ")).await;
    (dice.filled(&list), dice.filled(&rest))
}

async fn watch(name: String, is_crowded: bool, dice: &mut Dice, client: &Client, oracle: &Client) -> Option<Watched> {
    let (mut list, mut rest) = dice.query();
    let has_sync = dice.0.random_bool(0.4);
    let sync = if has_sync { "SYNC 4 seconds" } else { "" };
    if is_crowded && dice.0.random_bool(0.75) {
        (list, rest) = one_of_many(&name, sync, dice, client).await;
    }
    let sql = format!("SELECT {list} {rest}");
    let first = result(oracle, &sql).await?;
    for operator in ["istream", "dstream", "rstream"] {
        client
            .rows(&format!(
                "CREATE CONTINUOUS QUERY {name}{} AS SELECT {operator}({list}) {rest} {sync}",
                &operator[..1]
            ))
            .await;
    }
    let columns = oracle.prepare(&sql).await.unwrap().columns().iter().map(|column| column.name().to_owned()).collect();
    Some(Watched {
        name,
        sql,
        columns,
        has_sync,
        published: Some(first.clone()),
        latest: Some(first),
        expected: Default::default(),
    })
}

/// Returns how many rows have been sent. In a crowded run, queries share plans and are dormant.
async fn run(seed: u64, nodes: usize, is_crowded: bool) -> i64 {
    let mut server = Cluster::with_manual_clock(nodes);
    let plain = Server::start(&["--clock", "manual", "--in-memory"]);
    let mut client = server.connect().await;
    let oracle = plain.connect().await;
    let mut dice = Dice(StdRng::seed_from_u64(seed));
    tokio::join!(client.rows(SCHEMA), oracle.rows(SCHEMA));
    if is_crowded {
        crate::many::fill_the_eager_places(&client).await;
    }
    // After a restart, the result of a query with SYNC may be newer than its last instant.
    let mut now = 100 * SECOND;
    let mut queries = Vec::new();
    let mut is_refreshed = true;
    for step in 0..24 {
        if step % 3 == 0 {
            queries.extend(watch(format!("q{step}"), is_crowded, &mut dice, &client, &oracle).await);
        }
        // Statements for the oracle, each of which leads to an instant at some time.
        let (statement, steps): (String, Vec<(String, i64)>) = match dice.0.random_range(0..24) {
            0..10 => {
                let stream = dice.pick(&["s", "s", "u"]);
                let seconds = [0, 0, 0, 1, 2, -1, -2, -7].map(|late| now / SECOND + late);
                let rows: Vec<_> = (0..dice.0.random_range(1..6)).map(|_| dice.pick(&seconds)).collect::<Vec<_>>();
                let rows: Vec<_> = rows.into_iter().map(|second| (second, dice.row(second))).collect();
                let insert = |rows: &[(i64, String)]| {
                    format!(
                        "INSERT INTO {stream} (time, id, k, x, loc, text) VALUES {}",
                        rows.iter().map(|(_, row)| row.as_str()).collect::<Vec<_>>().join(", ")
                    )
                };
                let mut sorted = rows.clone();
                sorted.sort_by_key(|(second, _)| *second);
                (insert(&rows), sorted.chunk_by(|a, b| a.0 == b.0).map(|rows| (insert(rows), now)).collect())
            }
            10..17 => {
                let set =
                    |time: i64| format!("SELECT star.set_clock(to_timestamp(0) + interval '{time} microseconds')");
                let seconds = now / SECOND + 1..=now / SECOND + dice.0.random_range(1..4);
                let instants: Vec<_> = [now / SECOND * SECOND + 1]
                    .into_iter()
                    .chain(seconds.flat_map(|second| [second * SECOND, second * SECOND + 1]))
                    .collect();
                let instants = &instants[usize::from(instants[0] == now)..instants.len() - dice.pick(&[0, 1])];
                now = instants[instants.len() - 1];
                (set(now), instants.iter().map(|time| (set(*time), *time)).collect())
            }
            17..21 => {
                let statement = dice.correction();
                (statement.clone(), vec![(statement, now)])
            }
            _ => {
                let statement = dice.pick(&[
                    "UPDATE z SET geom = bbox(0, 1, 3, 3), k = 0 WHERE zone = 1",
                    "DELETE FROM z WHERE zone = 2",
                    "INSERT INTO z VALUES (4, 1, circle(0, 0, 120000))",
                    "TRUNCATE s",
                    "ALTER STREAM s SET (retention = '5 seconds')",
                    "CHECKPOINT",
                ]);
                (statement.to_owned(), vec![(statement.to_owned(), now)])
            }
        };
        client.rows(&statement).await;
        let crashes = dice.0.random_bool(0.12);
        if crashes {
            if dice.0.random_bool(0.5) {
                client.rows("CHECKPOINT").await;
            }
            server.crash();
            client = server.connect().await;
            is_refreshed = false;
        }
        for (statement, time) in steps {
            oracle.rows(&statement).await;
            let is_refresh = statement.contains("set_clock") && time % PERIOD == 0;
            is_refreshed |= is_refresh && !crashes;
            for query in queries.iter_mut().filter(|query| !query.has_sync || is_refresh) {
                query.instant(&oracle, time).await;
            }
        }
        for query in &queries {
            query
                .check(
                    &client,
                    is_refreshed || !query.has_sync,
                    step % 6 == 5,
                    &format!("seed {seed}, step {step}, {statement}"),
                )
                .await;
        }
    }
    assert_eq!(client.rows("SELECT name FROM star.queries WHERE method NOT IN ('panes', 'operators')").await, [""; 0]);
    queries.iter().flat_map(|query| &query.expected).flat_map(Bag::values).sum()
}

#[tokio::test]
async fn every_message_is_a_difference_between_snapshot_queries() {
    let mut sent = 0;
    for seed in seeds("PLAN_SEEDS", 0..6) {
        sent += run(seed, 1, false).await;
    }
    assert!(sent > 100, "only {sent} rows were sent");
}

#[tokio::test]
async fn every_message_among_many_queries_is_one_too() {
    let mut sent = 0;
    for seed in seeds("PLAN_SEEDS", 0..5) {
        sent += run(seed, 1, true).await;
    }
    assert!(sent > 50, "only {sent} rows were sent");
}

#[tokio::test]
async fn every_message_in_a_cluster_is_one_too() {
    let mut sent = 0;
    for seed in seeds("PLAN_SEEDS", 1..3) {
        sent += run(seed, 3, seed % 2 == 0).await;
    }
    assert!(sent > 20, "only {sent} rows were sent");
}

#[tokio::test]
async fn a_window_of_rows_has_those_that_row_number_ranks_first() {
    compare_windows(1).await;
    compare_windows(3).await;
}

async fn compare_windows(nodes: usize) {
    let server = Cluster::with_manual_clock(nodes);
    let mut dice = Dice(StdRng::seed_from_u64(3));
    let client = server.connect().await;
    client
        .rows("CREATE STREAM s (arrival int, time timestamptz, k float8); SELECT star.set_clock(to_timestamp(50))")
        .await;
    let mut count = 0;
    for size in [1, 40, 5000, 3, 700] {
        let row = |arrival| {
            format!(
                "({arrival}, to_timestamp({}), {})",
                dice.0.random_range(0..60),
                dice.pick(&["0", "'-0'", "1", "NULL"])
            )
        };
        let insert = format!("INSERT INTO s VALUES {}", (count..count + size).map(row).collect::<Vec<_>>().join(", "));
        count += size;
        // Its own rows are a transaction's latest.
        client.rows(&format!("BEGIN; {insert}")).await;
        for (partition, rows) in [("", 1), ("", 150), ("PARTITION BY k", 1), ("PARTITION BY k", 33)] {
            let ranked = format!(
                "SELECT arrival FROM (SELECT *, row_number() OVER ({} ORDER BY time DESC, arrival DESC) FROM s WHERE time <= now()) t
                 WHERE row_number <= {rows} AND time > to_timestamp(48) AND arrival % 3 > 0 ORDER BY 1",
                partition.replace('k', "k + 0")
            );
            let window = format!(
                "SELECT arrival FROM s [{partition} ROWS {rows}] WHERE time > to_timestamp(48) AND arrival % 3 > 0 ORDER BY 1"
            );
            assert_eq!(client.rows(&window).await, client.rows(&ranked).await, "{window}");
        }
        client.rows("COMMIT").await;
    }
}
