//! Where rows and queries go, and how that follows the load.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use super::{Cluster, eventually, settled};
use crate::server::sqlstate;

#[tokio::test(flavor = "multi_thread")]
async fn a_query_goes_to_the_workers_that_it_overlaps_and_uses_their_views() {
    let cluster = Cluster::with_manual_clock(4);
    let client = cluster.client_of(1).await;
    client
        .rows(
            "CREATE STREAM s (n int, loc geometry, text text) WITH (replicas = 1);
             INSERT INTO s SELECT n, ST_Point(-74 + n % 250 / 1000.0, 40.6 + n / 250 / 1000.0), 'all w' || n % 5 || ' only' || n / 20000
             FROM generate_series(0, 59999) n",
        )
        .await;
    assert_eq!(client.rows("SELECT max(rows) < 1.1 * avg(rows), sum(rows) FROM star.nodes").await, ["t|60000"]);
    let cell = client.rows("SELECT ST_X(ST_Centroid(cell)) || ', ' || ST_Y(ST_Centroid(cell)) FROM star.partitions WHERE node = 3 AND rows > 0").await;
    let plan = client.rows(&format!("EXPLAIN SELECT count(*) FROM s WHERE loc INSIDE circle({}, 1)", cell[0])).await;
    assert!(plan.concat().contains("nodes=[3]"), "{plan:?}");

    let top = "SELECT count(*), topk_counts(5) FROM s";
    let counts = r#"60000|[{"term": "all", "count": 60000}, {"term": "only0", "count": 20000}, {"term": "only1", "count": 20000}"#;
    client.rows("ALTER STREAM s SET (stop_words = 'none')").await;
    let expected = client.rows(top).await;
    assert!(expected[0].replace(' ', "").starts_with(&counts.replace(' ', "")), "{expected:?}");
    for node in 1..=4 {
        cluster.client_of(node).await.rows(&format!("{top}; {top}; {top}; CHECKPOINT")).await;
    }
    let plan = client.rows(&format!("EXPLAIN {top}")).await.concat();
    assert!(plan.contains("nodes=[1, 2, 3, 4]") && !plan.contains("view_cells=0"), "{plan}");
    assert_eq!(client.rows(top).await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_load_is_evened_out_after_a_hot_spot_has_moved_and_then_nothing_moves() {
    let cluster = Cluster::start(3, &["--in-memory"]);
    let client = cluster.connect().await;
    let writer = cluster.connect().await;
    let centre = Arc::new(AtomicI32::new(-74));
    client.rows("CREATE STREAM s (loc geometry)").await;
    let spot = centre.clone();
    let writing = tokio::spawn(async move {
        let mut rows = 0;
        while let west @ ..180 = spot.load(Ordering::Relaxed) {
            let point = |_| {
                format!(
                    "POINT({} {})\n",
                    f64::from(west) + rand::random::<f64>() / 10.0,
                    40.0 + rand::random::<f64>() / 10.0
                )
            };
            rows += writer.copy("COPY s FROM STDIN", (0..400).map(point).collect::<String>()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        rows
    });
    let ratio = "SELECT max(load) / nullif(avg(load), 0)";
    eventually(&client, &format!("{ratio} < 1.3 FROM star.nodes"), &["t"]).await;
    centre.store(12, Ordering::Relaxed);
    // The rows themselves show that all nodes share the new spot, whatever the monitor believes.
    let shared = "SELECT count(DISTINCT node) FROM star.partitions WHERE rows > 0 AND ST_Intersects(cell, bbox(12, 40, 12.1, 40.1))";
    eventually(&client, shared, &["3"]).await;
    tokio::time::sleep(Duration::from_secs(15)).await;
    settled(&client, 3).await;
    let rows = "SELECT rows FROM star.nodes ORDER BY id";
    let owners = "SELECT node, sum(ST_Area(cell)) FROM star.partitions GROUP BY 1 ORDER BY 1";
    let before = (client.rows(rows).await, client.rows(owners).await);
    tokio::time::sleep(Duration::from_secs(5)).await;
    let gains = client
        .rows(rows)
        .await
        .into_iter()
        .zip(before.0)
        .map(|(now, then)| now.parse::<f64>().unwrap() - then.parse::<f64>().unwrap());
    let gains: Vec<_> = gains.collect();
    assert_eq!(client.rows(owners).await, before.1);
    assert!(gains.iter().all(|gain| *gain < 1.3 * gains.iter().sum::<f64>() / 3.0), "{gains:?}");
    centre.store(180, Ordering::Relaxed);
    let written = writing.await.unwrap().to_string();
    assert_eq!(client.rows("SELECT count(*) FROM s").await, [written]);
}

#[tokio::test(flavor = "multi_thread")]
async fn continuous_queries_are_fed_from_the_cells_round_their_regions() {
    let cluster = Cluster::with_manual_clock(3);
    let client = cluster.connect().await;
    let insert = "INSERT INTO s SELECT now(), ST_Point(n % 100, n / 100) FROM generate_series(0, 7999) n";
    client.rows(&format!("CREATE STREAM s (time timestamptz, loc geometry) WITH (replicas = 1); {insert}")).await;
    let sent = async || client.rows("SELECT sum(sent_bytes) FROM star.nodes").await[0].parse::<u64>().unwrap();
    let mut costs = Vec::new();
    for (position, region) in
        ["bbox(90, 70, 92, 72)", "bbox(0, 0, 3, 3)", "bbox(-180, -90, 180, 90)"].into_iter().enumerate()
    {
        let query = format!("SELECT Count() FROM s [RANGE 15 seconds] WHERE loc INSIDE {region}");
        client.rows(&format!("CREATE CONTINUOUS QUERY q{position} AS {query}; CREATE CONTINUOUS QUERY p{position} AS {query} SYNC 10 seconds")).await;
        client.rows("SELECT FROM star.queries").await;
        let before = sent().await;
        client.rows(insert).await;
        client.rows(&format!("SELECT star.set_clock(to_timestamp({position} * 10 + 10))")).await;
        costs.push(sent().await - before);
        let all = client.rows(&format!("SELECT ({query}), * FROM q{position}, p{position}")).await;
        assert_eq!(all, [["18|18|18", "16|16|16", "8000|8000|8000"][position]]);
    }
    assert!(costs[1] * 3 < costs[2] * 2, "{costs:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_evaluate_expressions_and_joins_and_send_few_bytes() {
    let cluster = Cluster::with_manual_clock(3);
    let (client, naive) = (cluster.client_of(1).await, cluster.client_of(2).await);
    client
        .rows(
            "CREATE STREAM s (time timestamptz, n int, note text, loc geometry) WITH (replicas = 1);
             INSERT INTO s SELECT to_timestamp(-60 * n), n, md5(n::text), ST_Point(n % 100, n / 400) FROM generate_series(0, 29999) n;
             CREATE TABLE kinds AS SELECT n id, 'kind ' || n % 3 AS kind FROM generate_series(0, 49) n",
        )
        .await;
    let settings = "SET TimeZone = 'Asia/Kathmandu'; SET DateStyle = 'ISO, DMY'";
    client.rows(settings).await;
    naive.rows(&format!("{settings}; SET star.use_indexes = off")).await;
    let sent = async || client.number("SELECT sum(sent_bytes) FROM star.nodes").await;
    for query in [
        "SELECT n % 3, count(*) FILTER (WHERE note < '8'), sum(n * 1.5) FROM s WHERE note LIKE '%a%b%' GROUP BY 1 ORDER BY 1",
        "SELECT to_char(time, 'HH24'), max(('1/2/' || 1970 + n % 9)::date), min(ascii(note)) FROM s GROUP BY 1 ORDER BY 1",
        "SELECT kind, count(*), max(ascii(upper(note))) FROM s JOIN kinds ON id = n % 60 GROUP BY 1 ORDER BY 1",
        "SELECT CASE n % 3 WHEN 0 THEN 'a' WHEN 1 THEN NULL ELSE 'c' END, max(ascii(note)) FROM s WHERE n % 7 NOT IN (1, 2) GROUP BY 1 ORDER BY 1",
        "SELECT n, note FROM s WHERE reverse(note) > 'f' ORDER BY time DESC LIMIT 5",
        "SELECT n, note FROM s WHERE n % 5 <> 0 AND 100 / (n % 5) = 25 AND reverse(note) > 'ff' AND random() < 2 ORDER BY note",
    ] {
        let before = sent().await;
        let answer = client.rows(query).await;
        let between = sent().await;
        assert!(!answer.is_empty() && answer == naive.rows(query).await, "{query}");
        let costs = (between - before, sent().await - between);
        assert!(5.0 * costs.0 < costs.1, "{query}: {costs:?}");
    }
    // One worker has the row that fails.
    assert_eq!(sqlstate(client.try_rows("SELECT sum(1 / (n - 29999)), sum(1 / n) FROM s").await), "22012");
    assert_eq!(client.rows("SELECT count(*) FROM s WHERE n + random() < 10").await, ["10"]);
    client.rows("BEGIN; INSERT INTO s (n, note) VALUES (-1, 'zz'); DELETE FROM s WHERE n + 1 = 30000").await;
    assert_eq!(client.rows("SELECT max(ascii(note)), max(n + 1) FROM s").await, ["122|29999"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn max_size_holds_for_the_whole_cluster() {
    // All rows are behind the clock, or all are ahead of it.
    for first_day in ["1969-01-01Z", "1971-01-01Z"] {
        keep_to_size(first_day).await;
    }
}

async fn keep_to_size(first_day: &str) {
    let cluster = Cluster::with_manual_clock(3);
    let client = cluster.connect().await;
    client.rows("CREATE STREAM s (time timestamptz, n int) WITH (max_size = '200kB'); CREATE CONTINUOUS QUERY total AS SELECT Count() FROM s").await;
    for first in (0..60_000).step_by(10_000) {
        client
            .rows(&format!("INSERT INTO s SELECT '{first_day}'::timestamptz + n * interval '1 s', n FROM generate_series({first}, {first} + 9999) n"))
            .await;
    }
    eventually(&client, "SELECT bytes BETWEEN 100000 AND 230000 FROM star.streams", &["t"]).await;
    let newest = "SELECT max(n), count(*) = max(n) - min(n) + 1, count(*) = (SELECT * FROM total) FROM s";
    for node in 1..=3 {
        eventually(&cluster.client_of(node).await, newest, &["59999|t|t"]).await;
    }
}
