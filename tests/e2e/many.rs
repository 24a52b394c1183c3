//! Very many continuous queries: shared plans against unshared ones, dormant queries, and the catalog.

use rand::prelude::*;
use serde_json::Value;

use crate::server::{Client, Server, seeds, sqlstate};

/// Creates as many unread queries as the server keeps up to date, so that later ones are dormant.
pub async fn fill_the_eager_places(client: &Client) {
    let create = |number| format!("CREATE CONTINUOUS QUERY eager{number} AS SELECT Count() FROM filler SYNC 1 hour;");
    client.rows(&format!("CREATE STREAM filler (n int); {}", String::from_iter((0..256).map(create)))).await;
}

/// Each column with the values that rows and conditions have for it.
const COLUMNS: [(&str, &[&str]); 7] = [
    ("small int2", &["-32768", "-1", "0", "1", "2", "3", "32767"]),
    ("big int8", &["-9223372036854775808", "-5", "0", "7", "4294967296", "9223372036854775807"]),
    ("x float8", &["'-Infinity'", "-2.5", "'-0'", "0", "0.1", "3", "'Infinity'", "'NaN'"]),
    ("y float4", &["-1", "'-0'", "0.1", "0.5", "'NaN'"]),
    ("price numeric(8, 2)", &["-0.01", "0", "1.5", "1.505", "999999"]),
    ("label varchar(9)", &["''", "'a'", "'A'", "'a '", "'é'"]),
    ("day date", &["'1969-12-31'", "'2024-02-29'", "'2024-03-01'", "'infinity'"]),
];

fn comparison(random: &mut StdRng, column: usize) -> String {
    let (declaration, values) = COLUMNS[column];
    let name = declaration.split(' ').next().unwrap();
    let [a, b] = [(); 2].map(|()| values.choose(random).unwrap());
    match random.random_range(0..7) {
        0 | 1 => format!("{name} = {a}"),
        2 => format!("{name} IN ({a}, {b}, NULL)"),
        3 => format!("{name} BETWEEN {a} AND {b}"),
        4 => format!("{a} < {name}"),
        5 => format!("{name} < {a}"),
        _ => format!("{name} >= {a}"),
    }
}

fn place(random: &mut StdRng) -> String {
    let (x, y) = (random.random_range(-4..4), random.random_range(-4..4));
    let size = 1 << random.random_range(0..4);
    match random.random_range(0..5) {
        0 | 1 => format!("loc INSIDE bbox({x}, {y}, {}, {})", x + size, y + size),
        2 => format!("ST_Within(loc, 'POLYGON(({x} {y}, {} {y}, {x} {}, {x} {y}))')", x + size, y + size),
        3 => format!("ST_DWithin(loc, ST_Point({x}, {y}), {size})"),
        _ => format!("ST_DWithin(loc::geography, ST_Point({x}, {y})::geography, {size}00000)"),
    }
}

fn row(random: &mut StdRng, second: usize) -> String {
    let values =
        COLUMNS.map(|(_, values)| if random.random_bool(0.1) { "NULL" } else { values.choose(random).unwrap() });
    let location = match random.random_range(0..30) {
        0 => "NULL".to_owned(),
        1 => "'POINT EMPTY'".to_owned(),
        2 => "'POINT(361 1)'".to_owned(),
        3 => "'LINESTRING(0 0, 1 1)'".to_owned(),
        _ => format!("ST_Point({}, {})", random.random_range(-5..6), random.random_range(-5..6)),
    };
    format!("(to_timestamp({second}), {}, {location}, {})", random.random_range(0..40), values.join(", "))
}

/// A query that does not adapt has operators of its own, which see every row.
#[tokio::test]
async fn shared_plans_send_what_unshared_ones_do() {
    for seed in seeds("PLAN_SEEDS", 0..2) {
        let random = &mut StdRng::seed_from_u64(seed);
        let server = Server::start(&["--clock", "manual", "--in-memory"]);
        let client = server.connect().await;
        let columns = COLUMNS.map(|(declaration, _)| declaration).join(", ");
        client.rows(&format!("CREATE STREAM s (time timestamptz, id int, loc geometry, {columns})")).await;
        let mut queries = Vec::new();
        for form in 0..8 {
            let window = ["", "[PARTITION BY id ROWS 1]", "[RANGE 20 seconds]", "[PARTITION BY id ROWS 1]"][form % 4];
            let list = ["Istream(id, x)", "Dstream(id, x)"].choose(random).unwrap();
            let columns = [(); 2].map(|()| random.random_range(0..COLUMNS.len()));
            for _ in 0..40 {
                let first = if form < 4 { comparison(random, columns[0]) } else { place(random) };
                let second = if random.random_bool(0.5) { comparison(random, columns[1]) } else { "true".to_owned() };
                queries.push(match random.random_range(0..5) {
                    0 => format!("SELECT Istream(count(id), count(x)) FROM s {window} WHERE {first} AND {second}"),
                    _ => format!("SELECT {list} FROM s {window} WHERE {first} AND {second}"),
                });
            }
        }
        let create = |(number, query): (usize, &String)| {
            format!(
                "CREATE CONTINUOUS QUERY a{number} AS {query};
                 CREATE CONTINUOUS QUERY b{number} WITH (adaptive = off) AS {query};"
            )
        };
        client.rows(&String::from_iter(queries.iter().enumerate().map(create))).await;
        for second in (10..60).step_by(10) {
            let rows: Vec<_> = (0..40).map(|number| row(random, second - number % 8)).collect();
            client.rows(&format!("SELECT star.set_clock(to_timestamp({second}))")).await;
            client.rows(&format!("INSERT INTO s VALUES {}", rows.join(", "))).await;
        }
        let mut plans = String::new();
        let mut sent = 0;
        for (number, query) in queries.iter().enumerate() {
            let mut messages = Vec::new();
            for name in ["a", "b"] {
                let sql =
                    format!("SELECT replace(payload, query, '') FROM star.messages WHERE query = '{name}{number}'");
                messages.push(client.rows(&sql).await);
            }
            assert_eq!(messages[0], messages[1], "seed {seed}: {query}");
            sent += messages[0].len();
            plans += &client.rows(&format!("EXPLAIN ANALYZE SELECT * FROM a{number}")).await.concat();
        }
        assert!(sent > queries.len(), "only {sent} messages were sent");
        let (shared, indexed) = (plans.matches("Shared plan").count(), plans.matches(", indexed)").count());
        assert!(shared > 80 && indexed > 5, "{shared} queries share a plan, and {indexed} filters are indexed");
    }
}

async fn server_with_dormant_queries() -> (Server, Client) {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    fill_the_eager_places(&client).await;
    client.rows("CREATE STREAM s (k int); INSERT INTO s VALUES (1), (2)").await;
    for (name, list) in [("counted", "Count() AS n"), ("summed", "sum(6 / k) AS n")] {
        for copy in 1..=3 {
            client.rows(&format!("CREATE CONTINUOUS QUERY {name}{copy} AS SELECT {list} FROM s SYNC 1 minute")).await;
        }
    }
    assert_eq!(client.rows("SELECT count(*), sum(state_bytes) FROM star.queries WHERE dormant").await, ["6|0"]);
    (server, client)
}

async fn move_clock(client: &Client, minutes: u32) {
    client.rows(&format!("SELECT star.set_clock(now() + interval '{minutes} minutes')")).await;
}

#[tokio::test]
async fn a_dormant_query_is_read_as_of_its_latest_instant() {
    let (_server, client) = server_with_dormant_queries().await;
    client.rows("INSERT INTO s VALUES (3)").await;
    assert_eq!(client.rows("SELECT * FROM counted1, summed1").await, ["2|9"]);
    move_clock(&client, 1).await;
    client.rows("TRUNCATE s; INSERT INTO s VALUES (0)").await;
    client.rows("VACUUM").await;
    assert_eq!(client.rows("SELECT * FROM counted2, summed2").await, ["3|11"]);

    // A query that reads one wakes it, and sees it change only at its instants.
    client.rows("CREATE CONTINUOUS QUERY reader AS SELECT Istream(a.n, b.n AS m) FROM counted3 a, summed3 b").await;
    assert_eq!(client.rows("SELECT * FROM reader").await, ["3|11"]);
    client.rows("UPDATE s SET k = 6").await;
    move_clock(&client, 1).await;
    assert_eq!(client.rows("SELECT * FROM reader").await, ["1|1"]);
    assert_eq!(client.rows("SELECT DISTINCT seq FROM star.queries WHERE name ~ '^(counted|summed)'").await, ["3"]);

    client.rows("CREATE CONTINUOUS QUERY failing AS SELECT sum(1 / (k - 6)) FROM s SYNC 1 minute").await;
    assert_eq!(sqlstate(client.try_rows("SELECT * FROM failing").await), "22012");
    let status = "SELECT dormant, error IS NOT NULL FROM star.queries WHERE name = 'failing'";
    assert_eq!(client.rows(status).await, ["t|t"]);
    move_clock(&client, 1).await;
    assert_eq!(client.rows(status).await, ["f|t"]);
}

#[tokio::test]
async fn a_listener_wakes_a_dormant_query_whose_seq_never_goes_back() {
    let (mut server, mut client) = server_with_dormant_queries().await;
    let next = async |client: &mut Client| {
        move_clock(client, 1).await;
        let mut heard = Vec::new();
        for _ in 0..2 {
            let message: Value = serde_json::from_str(&client.notification().await.1).unwrap();
            heard.push((message["seq"].as_u64().unwrap(), message["rows"][0]["n"].as_u64().unwrap()));
        }
        heard
    };
    move_clock(&client, 1).await;
    client.rows("LISTEN counted1; LISTEN summed1; INSERT INTO s VALUES (3)").await;
    assert_eq!(next(&mut client).await, [(3, 3), (3, 11)]);
    assert_eq!(next(&mut client).await, [(4, 3), (4, 11)]);

    let awake = "SELECT name FROM star.queries WHERE NOT dormant AND name NOT LIKE 'eager%'";
    client.rows("UNLISTEN *").await;
    move_clock(&client, 5).await;
    assert_eq!(client.rows(awake).await, ["counted1", "summed1"]);
    move_clock(&client, 5).await;
    assert_eq!(client.rows(awake).await, [""; 0]);
    client.rows("LISTEN counted1; LISTEN summed1; INSERT INTO s VALUES (6)").await;
    assert_eq!(next(&mut client).await, [(7, 4), (7, 12)]);

    server.crash();
    let mut client = server.connect().await;
    assert_eq!(client.rows(awake).await, [""; 0]);
    client.rows("LISTEN counted1; LISTEN summed1").await;
    let heard = next(&mut client).await;
    assert!(matches!(heard[..], [(8.., 4), (8.., 12)]), "{heard:?}");
}

#[tokio::test]
async fn system_views_give_the_same_rows_when_they_pass_over_queries() {
    let (_server, client) = server_with_dormant_queries().await;
    let oid = client.number("SELECT 'summed2'::regclass::oid::int8").await;
    for (view, condition, count) in [
        ("star.queries", "name = 'summed2'".to_owned(), 1),
        ("star.queries", "name IN ('eager7', 'counted1', 's', 'none', 'eager7')".to_owned(), 2),
        ("star.messages", "query = 'summed2' AND seq >= 1".to_owned(), 1),
        ("pg_class", "relname ~ '^(summed2)$'".to_owned(), 1),
        ("pg_class", "relname ~ '^(summed.)$'".to_owned(), 3),
        ("pg_class", format!("oid = {oid}"), 1),
        ("pg_class", "relkind IN ('r', 'p', '')".to_owned(), 2),
        ("pg_class", "relkind IN ('r', 'm')".to_owned(), 264),
        ("pg_attribute", format!("attrelid = '{oid}'"), 1),
        ("pg_matviews", "matviewname = 'eager0' OR matviewname = 'summed1'".to_owned(), 2),
        ("information_schema.columns", "table_name = 'counted1'".to_owned(), 1),
    ] {
        let rows = client.rows(&format!("SELECT * FROM {view} WHERE {condition}")).await;
        assert_eq!(rows.len(), count, "{view}: {condition}");
        assert_eq!(rows, client.rows(&format!("SELECT * FROM {view} WHERE coalesce({condition}, false)")).await);
    }
}

#[tokio::test]
async fn a_new_geofence_does_not_read_the_window_unless_a_row_may_fail() {
    let mut server = Server::with_manual_clock();
    let client = server.connect().await;
    client.rows("CREATE STREAM s (id int, loc geometry); INSERT INTO s SELECT n, ST_Point(n % 90, 50) FROM generate_series(1, 50000) n").await;
    let fence = |number: usize| {
        format!(
            "CREATE CONTINUOUS QUERY q{number} AS SELECT Istream(id) FROM s [PARTITION BY id ROWS 1] WHERE loc INSIDE circle({}, 1, 9000);",
            number as f64 / 100.0
        )
    };
    client.rows(&String::from_iter((0..20).map(fence))).await;
    client.rows(&format!("{} SELECT FROM star.queries", String::from_iter((20..2000).map(fence)))).await;
    server.crash();
    let client = server.connect().await;
    let messages = "SELECT count(*) FILTER (WHERE seq > 0), count(error) FROM star.queries";
    client.rows("SET statement_timeout = '30s'; INSERT INTO s VALUES (1, 'POINT(5 1)')").await;
    assert_eq!(client.rows(messages).await, ["17|0"]);
    // A circle cannot be tested on a line. A fence that starts while one is in the window counts it, and so recovers.
    client.rows(&format!("BEGIN; INSERT INTO s VALUES (2, 'LINESTRING(0 0, 30 3)'); COMMIT; {}", fence(2000))).await;
    assert_eq!(sqlstate(client.try_rows("SELECT * FROM q2000").await), "0A000");
    client.rows("INSERT INTO s VALUES (2, 'POINT(20 1)')").await;
    assert_eq!(client.rows("SELECT * FROM q2000").await, ["2"]);
}

#[tokio::test]
async fn a_result_is_that_of_the_instant_that_it_names() {
    let (mut server, client) = server_with_dormant_queries().await;
    client
        .rows(
            "CREATE CONTINUOUS QUERY at_once AS SELECT Istream(k) FROM s;
             CREATE CONTINUOUS QUERY gained AS SELECT Istream(k) FROM s SYNC 1 minute",
        )
        .await;
    client.rows("SELECT star.set_clock(to_timestamp(60))").await;
    client.rows("DELETE FROM s WHERE k = 1").await;
    assert_eq!(client.rows("SELECT * FROM gained ORDER BY 1").await, ["1", "2"]);
    client.rows("SELECT star.set_clock(to_timestamp(130))").await;
    assert_eq!(client.rows("SELECT * FROM gained").await, ["2"]);
    client.rows("INSERT INTO s VALUES (3)").await;
    let read = "SELECT n, extract(epoch FROM (payload::jsonb ->> 'time')::timestamptz)::int
                FROM counted1, star.messages WHERE query = 'counted1'";
    assert_eq!(client.rows(read).await, ["1|120"]);
    server.crash();
    assert_eq!(server.connect().await.rows(read).await, ["2|130"]);
}

#[tokio::test]
async fn queries_that_send_on_several_threads_lose_nothing_in_a_crash() {
    let mut server = Server::with_manual_clock();
    let client = server.connect().await;
    client.rows("CREATE STREAM s (vehicle int, n int)").await;
    let create = |vehicle: i32| {
        let options = if vehicle % 100 == 0 { "WITH (max_error = 0.1)" } else { "" };
        format!(
            "CREATE CONTINUOUS QUERY q{vehicle} {options} AS SELECT Istream(60 / n AS part) FROM s WHERE vehicle = {vehicle};"
        )
    };
    client.rows(&(1..=1200).map(create).collect::<String>()).await;
    for n in 1..=3 {
        let client = server.connect().await;
        let rows = format!("SELECT v, CASE WHEN v = 7 AND {n} = 3 THEN 0 ELSE {n} END FROM generate_series(1, 1200) v");
        client.rows(&format!("INSERT INTO s {rows}")).await;
        client.rows("SELECT count(*) FROM star.queries").await;
        server.crash();
    }
    let sent = "SELECT seq, payload::jsonb ->> 'rows', payload::jsonb ->> 'sqlstate', count(DISTINCT query), count(*)
                FROM star.messages GROUP BY 1, 2, 3 ORDER BY 1, 5";
    let expected = [
        r#"1|[{"part": 60}]|NULL|1200|1200"#,
        r#"2|[{"part": 30}]|NULL|1200|1200"#,
        "3|NULL|22012|1|1",
        r#"3|[{"part": 20}]|NULL|1199|1199"#,
    ];
    assert_eq!(server.connect().await.rows(sent).await, expected);
}
