//! Keys, DELETE, UPDATE, ALTER and VACUUM on a stream, against a table that gets the same statements.

use std::path::Path;

use rand::prelude::*;

use crate::cluster::{Cluster, eventually, settled};
use crate::server::{Client, files_under, seeds};

const COLUMNS: &str = "(time timestamptz, id int, k int, loc geometry(Point, 4326), text text, UNIQUE (id, time))";
const STANDING: [&str; 4] = [
    "SELECT k, count(*), sum(id) FROM # GROUP BY k",
    "SELECT count(*), max(id) FROM # WHERE loc INSIDE bbox(-100, -9, 60, 9) AND text CONTAINS 'rain'",
    "SELECT id, text FROM # WHERE id % 400 = 0",
    "SELECT name, count(*), min(id) FROM # JOIN kinds USING (k) GROUP BY name",
];

fn condition(random: &mut StdRng) -> String {
    let n = random.random_range(0..50);
    match random.random_range(0..5) {
        0 => format!("id % 50 = {n}"),
        1 => format!("loc INSIDE bbox({n}, -9, {}, 9)", n + 20),
        2 => format!("text CONTAINS 'w{}'", n % 11),
        3 => format!("time < to_timestamp({})", n * 40),
        _ => format!("id = {}", n * 400),
    }
}

/// A statement with `#` for the relation. `has_extra` says whether that has the column that comes and goes.
fn statement(random: &mut StdRng, has_extra: &mut bool) -> String {
    let n = random.random_range(0..7);
    match random.random_range(0..10) {
        0..4 => {
            let first = random.random_range(0..20) * 400;
            let last = first + [0, 30, 5000].choose(random).unwrap();
            format!(
                "INSERT INTO # (time, id, k, loc, text) SELECT to_timestamp(n * 3), n, nullif((n + {n}) % 4, 3), \
                 ST_Point((n * {n}) % 340 - 170, n % 5), CASE WHEN n % 3 = 0 THEN 'Rain, ' ELSE 'sun ' END || 'w' || n % 11 \
                 FROM generate_series({first}, {last}) n ON CONFLICT DO NOTHING"
            )
        }
        4 | 5 => format!("DELETE FROM # WHERE {}", condition(random)),
        6 => format!("UPDATE # SET k = {n}, loc = ST_Point({n} * 20, 1), text = 'RAIN' WHERE {}", condition(random)),
        7 => format!("UPDATE # SET id = 400, time = to_timestamp(1200) WHERE id = {}", n * 400),
        8 => "VACUUM #".to_owned(),
        _ if std::mem::replace(has_extra, !*has_extra) => "ALTER TABLE # DROP COLUMN extra".to_owned(),
        _ => format!("ALTER TABLE # ADD COLUMN extra int DEFAULT {n}"),
    }
}

/// The sorted rows, or the SQLSTATE.
async fn outcome(client: &Client, sql: &str) -> Result<Vec<String>, String> {
    let mut rows = client.try_rows(sql).await.map_err(|error| error.code().unwrap().code().to_owned())?;
    rows.sort();
    Ok(rows)
}

async fn follows_a_table(nodes: usize, seed: u64) {
    let mut cluster = Cluster::with_manual_clock(nodes);
    let mut random = StdRng::seed_from_u64(seed);
    let mut client = cluster.connect().await;
    client.rows(&format!("CREATE STREAM s {COLUMNS}; CREATE TABLE t {COLUMNS}")).await;
    client.rows("CREATE TABLE kinds (k int, name text); INSERT INTO kinds VALUES (0, 'a'), (1, 'b'), (2, 'a')").await;
    client.rows("SELECT star.set_clock(to_timestamp(50000))").await;
    for (number, query) in STANDING.iter().enumerate() {
        client.rows(&format!("CREATE CONTINUOUS QUERY q{number} AS {}", query.replace('#', "s"))).await;
    }
    let mut has_extra = false;
    for step in 0..24 {
        let sql = statement(&mut random, &mut has_extra);
        let case = format!("seed {seed}, step {step}: {sql}");
        let expected = outcome(&client, &sql.replace('#', "t")).await;
        assert!(expected.as_ref().err().is_none_or(|code| code == "23505"), "{case}: {expected:?}");
        assert_eq!(outcome(&client, &sql.replace('#', "s")).await, expected, "{case}");
        if step % 8 == 7 {
            cluster.crash();
            client = cluster.connect().await;
        }
        let extra = if has_extra { "sum(extra)" } else { "1" };
        let totals = format!("SELECT k, count(*), {extra} FROM # WHERE {} GROUP BY k", condition(&mut random));
        for query in [&totals, "SELECT * FROM # WHERE id % 7 = 0"] {
            let expected = outcome(&client, &query.replace('#', "t")).await.unwrap();
            assert_eq!(outcome(&client, &query.replace('#', "s")).await.unwrap(), expected, "{case}: {query}");
        }
        for (number, query) in STANDING.iter().enumerate() {
            let expected = outcome(&client, &query.replace('#', "t")).await;
            assert_eq!(outcome(&client, &format!("SELECT * FROM q{number}")).await, expected, "{case}: {query}");
        }
    }
}

#[tokio::test]
async fn a_corrected_stream_and_its_queries_equal_a_table() {
    for seed in seeds("CORRECTION_SEEDS", 0..1) {
        follows_a_table(1, seed).await;
    }
}

#[tokio::test]
async fn a_corrected_stream_and_its_queries_equal_a_table_in_a_cluster() {
    for seed in seeds("CORRECTION_SEEDS", 1..2) {
        follows_a_table(3, seed).await;
    }
}

#[tokio::test]
async fn concurrent_writers_store_each_key_once_wherever_its_place_is() {
    for nodes in [1, 3] {
        let cluster = Cluster::start(nodes, &[]);
        let client = cluster.connect().await;
        client.rows(&format!("CREATE STREAM s {COLUMNS} WITH (on_duplicate = 'ignore')")).await;
        let write = async |writer: usize| {
            let client = cluster.client_of(writer % nodes + 1).await;
            let mut stored = 0;
            for first in (0..200).step_by(10) {
                let sql = format!(
                    "INSERT INTO s (time, id, loc) SELECT to_timestamp(n), n, ST_Point({writer} * 100 - 150, 0) \
                     FROM generate_series({first}, {first} + 14) n"
                );
                stored += client.execute(&sql, &[]).await.unwrap();
            }
            stored
        };
        let stored: u64 = futures::future::join_all((0..4).map(write)).await.into_iter().sum();
        assert_eq!(stored, 205);
        assert_eq!(client.rows("SELECT count(*), count(DISTINCT id) FROM s").await, ["205|205"]);
    }
}

#[tokio::test]
async fn concurrent_statements_on_one_row_all_count() {
    for nodes in [1, 3] {
        let cluster = Cluster::start(nodes, &[]);
        let client = cluster.connect().await;
        client.rows("CREATE TABLE t (k int PRIMARY KEY, n int); CREATE TABLE once (k int PRIMARY KEY)").await;
        client.rows("CREATE STREAM s (n int); INSERT INTO s VALUES (0)").await;
        let write = async |writer: usize| {
            let client = cluster.client_of(writer % nodes + 1).await;
            let mut stored = 0;
            for key in 0..15 {
                let upsert = "INSERT INTO t VALUES ($1, 1) ON CONFLICT (k) DO UPDATE SET n = t.n + 1";
                assert_eq!(client.execute(upsert, &[&key]).await.unwrap(), 1);
                stored += client.execute("INSERT INTO once VALUES ($1) ON CONFLICT DO NOTHING", &[&key]).await.unwrap();
                client.rows("UPDATE s SET n = n + 1").await;
            }
            stored
        };
        assert_eq!(futures::future::join_all((0..4).map(write)).await.into_iter().sum::<u64>(), 15);
        assert_eq!(client.rows("SELECT count(*), min(n), max(n), (SELECT n FROM s) FROM t").await, ["15|4|4|60"]);
    }
}

fn files_with(cluster: &Cluster, text: &str) -> Vec<std::path::PathBuf> {
    let has_text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).contains(text);
    let files = cluster.nodes.iter().flat_map(|node| files_under(&node.data()));
    files.filter(|file| std::fs::read(file).is_ok_and(has_text)).collect()
}

#[tokio::test]
async fn vacuum_leaves_a_deleted_row_in_no_file() {
    for nodes in [1, 3] {
        let cluster = Cluster::start(nodes, &[]);
        let client = cluster.connect().await;
        client.rows("CREATE STREAM s (loc geometry, text text, driver text); CREATE TABLE t (driver text)").await;
        client.rows("CREATE CONTINUOUS QUERY q AS SELECT driver, Count() FROM s GROUP BY driver").await;
        for rows in [5000, 10] {
            let who = "CASE WHEN n % 9 = 0 THEN 'erasedname' ELSE 'keptname' END";
            let list = format!("ST_Point(n % 300 - 150, 0), {who}, {who}");
            client.rows(&format!("INSERT INTO s SELECT {list} FROM generate_series(1, {rows}) n")).await;
        }
        client.rows("INSERT INTO t VALUES ('erasedname')").await;
        client.rows("CHECKPOINT").await;
        assert!(!files_with(&cluster, "erasedname").is_empty());
        client.rows("DELETE FROM s WHERE driver = 'erasedname'; DELETE FROM t").await;
        client.rows("DELETE FROM star.messages").await;
        client.rows("VACUUM").await;
        assert_eq!(files_with(&cluster, "erasedname"), [] as [&Path; 0]);
        assert_eq!(client.rows("SELECT * FROM q").await, ["keptname|4454"]);
    }
}

#[tokio::test]
async fn a_member_mends_a_damaged_segment_from_another_copy() {
    let mut cluster = Cluster::start(2, &[]);
    let client = cluster.connect().await;
    settled(&client, 2).await;
    client.rows("CREATE STREAM s (loc geometry, n int)").await;
    client.rows("INSERT INTO s SELECT ST_Point(n % 300 - 150, n % 9), n FROM generate_series(1, 20000) n").await;
    cluster.client_of(2).await.rows("CHECKPOINT").await;
    cluster.node(2).kill();
    let damaged = files_under(&cluster.nodes[1].data().join("segments"));
    assert!(!damaged.is_empty());
    for file in &damaged {
        let mut bytes = std::fs::read(file).unwrap();
        let half = bytes.len() / 2;
        bytes[8..half].fill(0);
        std::fs::write(file, bytes).unwrap();
    }
    cluster.node(2).restart();
    let client = cluster.client_of(2).await;
    eventually(&client, "SELECT count(loc), sum(n) FROM s", &["20000|200010000"]).await;
    cluster.nodes[1].logged("mended");
}
