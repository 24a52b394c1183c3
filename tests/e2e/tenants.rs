//! A restricted user asks in every way, and gets what a stream with only their rows would give.

use futures::TryStreamExt;
use rand::prelude::*;

use crate::cluster::Cluster;
use crate::server::{Client, seeds, sqlstate};
use crate::tiles::Layer;

const COLUMNS: &str = "(time timestamptz, tenant text, n int, code text, text text, loc geometry(Point, 4326))";

/// `@` is the relation, and `?` a condition.
const QUERIES: &[&str] = &[
    "SELECT count(*) FROM @",
    "SELECT count(*), sum(n), max(n), min(time), max(text), count(DISTINCT tenant) FROM @ WHERE ?",
    "SELECT tenant, hour, count(*) FROM @ WHERE ? GROUP BY 1, 2 ORDER BY 1, 2",
    "SELECT TopK(text, 3) FROM @ WHERE ?",
    "SELECT topk_counts(text, 3) FROM @",
    "SELECT n, text FROM @ WHERE ? ORDER BY time DESC, n LIMIT 3",
    "SELECT n FROM @ ORDER BY loc <-> ST_Point(1, 1, 4326), n LIMIT 3",
    "SELECT DISTINCT ON (tenant) tenant, n FROM @ WHERE ? ORDER BY tenant, time DESC, n",
    "SELECT z.name, count(*) FROM @ p JOIN zones z ON p.loc INSIDE z.geom WHERE ? GROUP BY 1 ORDER BY 1",
    "SELECT name, (SELECT count(*) FROM @ WHERE loc INSIDE geom) FROM zones ORDER BY 1",
    "SELECT EXISTS (SELECT FROM @ WHERE text CONTAINS 'secret'), 1000001 IN (SELECT n FROM @)",
    "WITH RECURSIVE r (n) AS (SELECT max(n) FROM @ UNION SELECT p.n FROM @ p, r WHERE p.n > r.n) SELECT n FROM r",
    "SELECT max(c) FROM (SELECT count(*) OVER () c FROM @ WHERE ?) x",
    "SELECT count(*) FROM @ [RANGE 100 days] WHERE ?",
    "SELECT quadtree_cell(loc, 8), count(*) FROM @ GROUP BY 1 ORDER BY 1",
    "SELECT ST_Extent(loc), ST_EstimatedExtent('@', 'loc') FROM @",
    "SELECT count(*) FROM @ TABLESAMPLE BERNOULLI (100)",
    // These would fail on another tenant's row.
    "SELECT count(*) FROM @ WHERE code::int >= 0",
    "SELECT count(*) FROM @ WHERE 1 / (n / 1000000 - 1) < 0 AND ?",
    "SELECT code::int, count(*) FROM @ GROUP BY 1 ORDER BY 1",
    "SELECT sum(code::int) FROM @ WHERE ?",
    "SELECT count(*) FROM @ p JOIN zones z ON p.code::int = length(z.name)",
    "SELECT count(*) FROM (SELECT * FROM @ OFFSET 0) x WHERE code::int >= 0",
];

const POLICIES: &[&str] = &[
    "tenant = current_user",
    "tenant IN (SELECT tenant FROM members WHERE name = current_user)",
    "EXISTS (SELECT FROM members m WHERE m.name = current_user AND m.tenant = TENANT)",
    "tenant = (SELECT min(m.tenant) FROM members m WHERE m.name = current_user AND m.tenant <= TENANT) OR n < 0",
    "lower(tenant) LIKE 'ac%'",
];

const CONDITIONS: &[&str] = &[
    "true",
    "loc INSIDE bbox(0, 0, 1.5, 1.5)",
    "text CONTAINS 'rain'",
    "text MATCHES 'sec* OR rain'",
    "tenant = 'other' OR n < 500",
    "tenant <> 'acme'",
    "time AFTER '2024-01-01 03:30'",
    "n = 1000001",
];

fn rows(random: &mut StdRng, is_own: bool, count: usize) -> String {
    let row = |n: usize| {
        let (hour, word) = (random.random_range(0..8), ["rain", "sun", "fog"].choose(random).unwrap());
        let place = format!(
            "POINT({} {})",
            random.random_range(0.0..2.0),
            random.random_range(0.0..if is_own { 2.0 } else { 3.0 })
        );
        match is_own {
            true => format!("2024-01-01 0{hour}:00\tacme\t{n}\t{}\t{word}\t{place}\n", n % 5),
            false => format!("2024-01-01 0{hour}:01\tother\t{}\tsecret\tsecret {word}\t{place}\n", 1_000_000 + n),
        }
    };
    (0..count).map(row).collect()
}

async fn copied(client: &Client, sql: &str) -> Vec<String> {
    let pieces: Vec<_> = client.copy_out(sql).await.unwrap().try_collect().await.unwrap();
    let mut lines = Vec::from_iter(String::from_utf8(pieces.concat()).unwrap().lines().map(str::to_owned));
    lines.sort();
    lines
}

#[tokio::test]
async fn a_tenant_never_sees_anothers_row_term_count_or_message() {
    for (seed, nodes) in seeds("TENANT_SEEDS", 0..5).zip([1, 3, 1, 1].into_iter().cycle()) {
        let mut random = StdRng::seed_from_u64(seed);
        let cluster = Cluster::start(nodes, &["--clock=manual", "--http=127.0.0.1:0"]);
        let admin = cluster.client_of(1).await;
        let policy = POLICIES[seed as usize % POLICIES.len()];
        let [on_pings, on_listed] = ["pings.tenant", "listed.tenant"].map(|column| policy.replace("TENANT", column));
        let setup = format!(
            "CREATE STREAM pings {COLUMNS}; CREATE STREAM twin {COLUMNS}; CREATE TABLE listed {COLUMNS};
            CREATE TABLE zones AS SELECT 'all' AS name, bbox(0, 0, 3, 3) AS geom UNION ALL SELECT 'half', bbox(0, 0, 1, 3);
            CREATE TABLE members AS SELECT 'acme' AS name, 'acme' AS tenant; CREATE VIEW seen AS SELECT * FROM pings;
            CREATE USER acme PASSWORD 'x' RESTRICTED; GRANT SELECT ON zones, members, seen TO acme; GRANT ALL ON pings, listed TO acme;
            ALTER STREAM pings ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON pings USING ({on_pings});
            ALTER TABLE listed ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON listed USING ({on_listed});
            CREATE CONTINUOUS QUERY everyone AS SELECT text FROM pings [NOW];
            CREATE VIEW onto AS SELECT * FROM everyone; GRANT SELECT ON onto TO acme"
        );
        admin.rows("SELECT star.set_clock('2024-01-02')").await;
        admin.rows(&setup).await;
        let own = rows(&mut random, true, 5000);
        admin.copy("COPY pings FROM STDIN", own.clone() + &rows(&mut random, false, 15_321)).await.unwrap();
        admin.copy("COPY twin FROM STDIN", own).await.unwrap();
        admin.rows("INSERT INTO listed SELECT * FROM pings").await;
        admin.rows("CHECKPOINT").await;
        cluster.client_of(nodes).await.rows("SELECT 1").await;
        let mut tenant = Client::connect(cluster.nodes[nodes - 1].port, "acme", "x").await.unwrap();

        for query in QUERIES {
            let query = query.replace('?', CONDITIONS.choose(&mut random).unwrap());
            // The administrator's runs leave views and indexes of all rows behind.
            _ = admin.try_rows(&query.replace('@', "pings")).await;
            let expected = admin.rows(&query.replace('@', "twin")).await;
            let needs_stream =
                ["hour", "TopK", "topk", "RANGE", "TABLESAMPLE", "Estimated"].iter().any(|word| query.contains(word));
            for relation in &["pings", "seen", "listed"][..if needs_stream { 1 } else { 3 }] {
                let query = query.replace('@', relation);
                let ways = [
                    query.clone(),
                    format!("PREPARE p AS {query}; EXECUTE p; DEALLOCATE p"),
                    format!("BEGIN; DECLARE c CURSOR FOR {query}; FETCH ALL c; END"),
                ];
                assert_eq!(tenant.rows(ways.choose(&mut random).unwrap()).await, expected, "{seed} {query}");
            }
        }
        assert_eq!(copied(&tenant, "COPY pings TO STDOUT").await, copied(&admin, "COPY twin TO STDOUT").await);
        for relation in ["pings", "seen", "listed"] {
            assert_eq!(Layer::fetch(&cluster.nodes[0], &format!("/tiles/{relation}/0/0/0.mvt"), "acme:x").rows(), 5000);
        }
        assert_eq!(Layer::fetch(&cluster.nodes[0], "/tiles/pings/0/0/0.mvt?contains=secret", "acme:x").rows(), 0);
        for path in [
            "/tiles/twin/0/0/0.mvt",
            "/tiles/twin.json",
            "/tiles/everyone.json",
            "/queries/everyone/events",
            "/metrics",
        ] {
            assert_eq!(cluster.nodes[0].get(path, "acme:x").0, 403, "{path}");
        }

        let views =
            admin.rows("SELECT 'star.' || table_name FROM information_schema.tables WHERE table_schema = 'star'").await;
        assert!(views.len() > 5);
        for view in views.iter().map(String::as_str).chain(["pg_stat_activity", "pg_class", "pg_stat_user_tables"]) {
            let shown = tenant.try_rows(&format!("TABLE {view}")).await.unwrap_or_default().join("|");
            assert!(!shown.contains("secret") && !shown.split('|').any(|cell| cell == "20321"), "{view}: {shown}");
        }
        let messages = "SELECT count(*) > 0 FROM star.messages";
        assert_eq!([admin.rows(messages).await, tenant.rows(messages).await], [["t"], ["f"]]);
        for sql in [
            "TABLE twin",
            "TABLE everyone",
            "TABLE onto",
            "LISTEN everyone",
            "EXPLAIN ANALYZE SELECT count(*) FROM pings",
            "INSERT INTO pings (tenant) VALUES ('other')",
            "UPDATE listed SET tenant = 'other'",
            "TRUNCATE pings",
            "ALTER STREAM pings DISABLE ROW LEVEL SECURITY",
            "DROP POLICY own ON pings",
            "GRANT SELECT ON twin TO acme",
            "SET ROLE star",
            "ALTER USER acme UNRESTRICTED",
        ] {
            let state = sqlstate(tenant.try_rows(sql).await);
            assert!(["42501", "0A000"].contains(&state.as_str()), "{sql}: {state}");
        }

        assert_eq!(tenant.rows("SELECT count(*), max(text) FROM pings SYNC 1 minute").await, ["5000|sun"]);
        admin.rows("INSERT INTO pings (tenant, text) VALUES ('other', 'zzz secret'), ('acme', 'wind')").await;
        admin.rows("SELECT star.set_clock('2024-01-02 00:01')").await;
        let message = tenant.notification().await.1;
        assert!(message.contains(r#""rows":[{"count":5001,"max":"wind"}]"#), "{message}");
        tenant.rows("DELETE FROM pings WHERE code::int >= 0; UPDATE listed SET n = 0").await;
        assert_eq!(
            admin.rows("SELECT count(*) FROM pings; SELECT count(*) FROM listed WHERE n > 0").await,
            ["15323", "15321"]
        );
    }
}
