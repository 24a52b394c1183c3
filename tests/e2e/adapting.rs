//! The reoptimizer and the k-constraints: what they save, and that they change no result.
//!
//! A query with `adaptive = off` is the naive twin.

use rand::prelude::*;
use regex::Regex;

use crate::cluster::Cluster;
use crate::server::{Client, Server, seeds};

async fn profile(client: &Client, query: &str) -> String {
    client.rows(&format!("EXPLAIN ANALYZE SELECT * FROM {query}")).await.join("\n")
}

fn figure(profile: &str, pattern: &str) -> f64 {
    Regex::new(pattern).unwrap().captures(profile).unwrap_or_else(|| panic!("{pattern} in {profile}"))[1]
        .parse()
        .unwrap()
}

async fn state(client: &Client, query: &str) -> f64 {
    client.number(&format!("SELECT state_bytes FROM star.queries WHERE name = '{query}'")).await
}

const ORDERS: &str = "CREATE STREAM orders (id int, price int); CREATE STREAM fills (order_id int, amount int)";
const FILLED: &str = "FROM orders o JOIN fills f ON o.id = f.order_id";

/// Every order gets two fills, up to 200 orders later.
async fn trade(client: &Client, batches: std::ops::Range<i32>) {
    for first in batches.map(|batch| batch * 500) {
        let ids = format!("generate_series({first}, {first} + 499) n");
        client.rows(&format!("INSERT INTO orders SELECT n, n % 97 FROM {ids}")).await;
        client.rows(&format!("INSERT INTO fills SELECT n - lag, lag FROM {ids}, (VALUES (20), (200)) l (lag) WHERE n >= lag ORDER BY n")).await;
    }
}

#[tokio::test]
async fn a_join_of_unbounded_streams_keeps_little_and_loses_nothing() {
    for (nodes, sync) in [(1, ""), (3, "SYNC 1 second")] {
        let mut server = Cluster::with_manual_clock(nodes);
        let client = server.connect().await;
        let sums = "Count(), sum(price * amount)";
        client
            .rows(&format!(
                "{ORDERS}; CREATE CONTINUOUS QUERY q WITH (max_state = '8MB') AS SELECT {sums} {FILLED} {sync}"
            ))
            .await;
        let check = async |client: &Client| {
            client.rows("SELECT star.set_clock(now() + interval '1 second')").await;
            assert_eq!(client.rows("SELECT * FROM q").await, client.rows(&format!("SELECT {sums} {FILLED}")).await);
            state(client, "q").await
        };
        trade(&client, 0..4).await;
        let short = check(&client).await;
        trade(&client, 4..40).await;
        let long = check(&client).await;
        println!("FIGURE state: {short} bytes, and {long} after ten times the rows");
        assert!(long < 3.0 * short, "{short} and {long} bytes");

        let constraints =
            "SELECT stream, kind, columns, violations > 0 FROM star.constraints WHERE holds ORDER BY 1, 2";
        assert_eq!(
            client.rows(constraints).await,
            [
                "fills|clustered arrival|{order_id}|f",
                "fills|ordered arrival|{order_id}|f",
                "fills|referential integrity|{order_id}|f",
                "orders|clustered arrival|{id}|f",
                "orders|ordered arrival|{id}|f"
            ]
        );
        let k = "SELECT k FROM star.constraints WHERE stream = 'fills' AND kind = 'ordered arrival'";
        let before = client.number(k).await;
        client.rows("INSERT INTO fills VALUES (0, 1000), (1, 1000)").await;
        check(&client).await;
        assert!(client.number(k).await > before);
        assert_eq!(client.rows(&k.replace("SELECT k", "SELECT violations")).await, ["2"]);

        // All the rows would not fit.
        server.crash();
        let client = server.connect().await;
        client.rows("INSERT INTO orders VALUES (2, 5000)").await;
        assert!(check(&client).await < 8e6);
        assert_eq!(client.rows("SELECT method FROM star.queries").await, ["operators"]);
    }
}

#[tokio::test]
async fn dropped_rows_change_no_message() {
    for seed in seeds("PLAN_SEEDS", 0..2) {
        let server = Server::start(&["--clock", "manual", "--in-memory"]);
        let mut random = StdRng::seed_from_u64(seed);
        let client = server.connect().await;
        let key = if seed % 2 == 0 { "#" } else { "(# * 7919 % 100003)::text" };
        let on = format!("ON {} = {}", key.replace('#', "o.id"), key.replace('#', "f.order_id"));
        let query = format!(
            "SELECT id, price, amount FROM orders o JOIN fills f {on} WHERE amount > 0 AND price + amount <> 7"
        );
        client.rows(ORDERS).await;
        for (name, options) in [("pruned", "max_state = '4MB'"), ("naive", "adaptive = off")] {
            client.rows(&format!("CREATE CONTINUOUS QUERY {name} WITH ({options}) AS {query}")).await;
        }
        for first in (0..6000).step_by(150) {
            // Late and repeated keys come now and then, and for a while in every commit.
            let strays = if (4000..5500).contains(&first) { 2 } else { usize::from(random.random_bool(0.1)) };
            let mut rows = |spread: i32| {
                let mut keys: Vec<_> =
                    (first..first + 150).map(|n| (n - random.random_range(0..=spread)).to_string()).collect();
                keys.extend(
                    (0..strays).map(|_| random.random_range(0..first + 1).to_string()).chain(["NULL".to_owned()]),
                );
                keys.iter().map(|key| format!("({key}, {})", random.random_range(0..6))).collect::<Vec<_>>().join(", ")
            };
            client.rows(&format!("INSERT INTO orders VALUES {}; INSERT INTO fills VALUES {}", rows(0), rows(40))).await;
        }
        let sent = |query: &str| {
            let rows = format!(
                "SELECT seq, json_array_elements(payload::json->'rows') AS r FROM star.messages WHERE query = '{query}'"
            );
            format!("SELECT seq, r::text FROM ({rows}) m ORDER BY 1, 2")
        };
        let pruned = client.rows(&sent("pruned")).await;
        let naive = client.rows(&sent("naive")).await;
        assert!(naive.len() > 3000 && pruned == naive, "seed {seed}: {} and {} rows", pruned.len(), naive.len());
        let whole = |query: &str| format!("SELECT * FROM ({query}) t ORDER BY 1, 2, 3");
        assert!(client.rows(&whole("SELECT * FROM pruned")).await == client.rows(&whole(&query)).await, "seed {seed}");
        assert!(figure(&profile(&client, "pruned").await, r"read again=(\d+)") > 0.0);
    }
}

#[tokio::test]
async fn a_multiway_join_follows_its_selectivities() {
    let server = Server::start(&["--clock", "manual", "--in-memory"]);
    let client = server.connect().await;
    // Keys below 10 have 30 rows in b and none in c, and the next ten the reverse. Only 99 has both.
    let tables = "CREATE STREAM a (k int, j int); CREATE TABLE b (k int, n int); CREATE TABLE c (j int, n int);
        INSERT INTO b SELECT n % 10, n FROM generate_series(1, 300) n UNION ALL SELECT 99, 1;
        INSERT INTO c SELECT 10 + n % 10, n FROM generate_series(1, 300) n UNION ALL SELECT 99, 2";
    let query = "SELECT Count(), sum(b.n * c.n) FROM a JOIN b ON a.k = b.k JOIN c ON a.j = c.j";
    client.rows(&format!("{tables}; CREATE CONTINUOUS QUERY q AS {query}")).await;
    for (offset, route) in [(0, "3, 2"), (10, "2, 3"), (0, "3, 2")] {
        let key = format!("CASE n % 500 WHEN 0 THEN 99 ELSE {offset} + n % 10 END");
        client.rows(&format!("INSERT INTO a SELECT {key}, {key} FROM generate_series(1, 15000) n")).await;
        let profile = profile(&client, "q").await;
        assert!(profile.contains(&format!("Route from input 1: {route};")), "{profile}");
        assert!(figure(&profile, r"input 1: .*visits=([\d.]+)") < 1.0, "{profile}");
        assert_eq!(client.rows("SELECT * FROM q").await, client.rows(query).await);
    }
}

#[tokio::test]
async fn a_cache_comes_and_goes_and_changes_nothing() {
    let server = Server::start(&["--clock", "manual", "--in-memory"]);
    let mut random = StdRng::seed_from_u64(7);
    let client = server.connect().await;
    let streams = "CREATE STREAM a (k int); CREATE STREAM b (k int, j int); CREATE STREAM c (j int, n int);
        INSERT INTO b SELECT n % 10, n FROM generate_series(1, 200) n; INSERT INTO c VALUES (1, 1), (2, 2), (2, 2)";
    let query =
        "SELECT a.k, Count(), sum(n) FROM a [ROWS 50] JOIN b ON a.k = b.k JOIN c [ROWS 3] ON b.j = c.j GROUP BY 1";
    client.rows(&format!("{streams}; CREATE CONTINUOUS QUERY q AS {query}")).await;
    let mut step = async |rows: i32, other: &str| {
        let (k, j) = (random.random_range(0..10), random.random_range(1..200));
        let other = if other == "b" { format!("b VALUES ({k}, {j})") } else { format!("c VALUES ({j}, {k})") };
        client
            .rows(&format!(
                "INSERT INTO a SELECT (n + {k}) % 10 FROM generate_series(1, {rows}) n; COMMIT; INSERT INTO {other}"
            ))
            .await;
        assert_eq!(client.rows("SELECT * FROM q ORDER BY 1").await, client.rows(&format!("{query} ORDER BY 1")).await);
    };
    for other in ["b", "c"].repeat(6) {
        step(400, other).await;
    }
    assert!(figure(&profile(&client, "q").await, r"input 1: .*cache=(\d+) keys") <= 10.0);
    // Every change of c empties it, and here each is followed by a single one of a.
    let rows = "to_timestamp(0) - interval '1 hour' + n * interval '1 ms' FROM generate_series(1, 9000) n";
    client.rows("DROP CONTINUOUS QUERY q; CREATE STREAM d (k int, time timestamptz); CREATE STREAM e (j int, time timestamptz)").await;
    client.rows("CREATE CONTINUOUS QUERY q AS SELECT Count() FROM d [ROWS 1] JOIN b ON d.k = b.k JOIN e [ROWS 1] ON b.j = e.j").await;
    client.rows(&format!("INSERT INTO d SELECT n % 10, {rows}; INSERT INTO e SELECT n % 200, {rows}")).await;
    assert!(figure(&profile(&client, "q").await, r"input 1: .*caches dropped=(\d+)") > 0.0);
}

#[tokio::test]
async fn conditions_run_in_the_order_that_costs_least() {
    let server = Server::start(&["--clock", "manual", "--in-memory"]);
    let client = server.connect().await;
    let query = "SELECT Count(), avg(x) FROM s WHERE k <> 0 AND 100 / k + length(upper(text || text)) > 0 AND x < 0";
    client.rows(&format!("CREATE STREAM s (k int, x float8, text text); CREATE CONTINUOUS QUERY q AS {query}")).await;
    client.rows("INSERT INTO s SELECT n % 7, CASE n % 50 WHEN 1 THEN -4 ELSE 4 END, 'row ' || n FROM generate_series(1, 20000) n").await;
    assert_eq!(client.rows("SELECT * FROM q").await, client.rows(query).await);
    let profile = profile(&client, "q").await;
    let first = profile.lines().find(|line| line.contains("Condition:")).unwrap();
    assert!(first.contains(" < "), "{profile}");
    assert_eq!((figure(&profile, r"window=(\d+) rows"), figure(&profile, r"mean=(\S+),")), (20000.0, -4.0));
    assert!((0.01..0.02).contains(&figure(&profile, r"Select: .*selectivity=([\d.]+)")), "{profile}");
}
