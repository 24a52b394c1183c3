//! Seeded random rows and queries give the same answers with the indexes and kernels as with a
//! plain scan, which `SET star.use_indexes = off` selects.

use rand::prelude::*;

use crate::cluster::{Cluster, eventually};
use crate::server::{Client, Server, sqlstate};

const WORDS: [&str; 5] = ["rain", "Sun", "the", "été", "北京"];

const COPY: &str = "COPY s (id, time, loc, text, topic, kind, fare, price) FROM STDIN";

struct Dice(StdRng);

impl Dice {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    /// Half of the coordinates lie on a lattice that rows, borders and the quadtree share.
    fn coordinate(&mut self) -> f64 {
        if self.0.random_bool(0.5) {
            f64::from(self.0.random_range(-4..=4)) / 2.0
        } else {
            self.0.random_range(-2.0..2.0)
        }
    }

    fn point(&mut self) -> String {
        format!("{} {}", self.coordinate(), self.coordinate())
    }

    fn polygon(&mut self) -> String {
        let ring: Vec<_> = (0..self.0.random_range(3..9)).map(|_| self.point()).collect();
        format!("POLYGON(({},{}))", ring.join(","), ring[0])
    }

    /// Around a change to summer time, in no order.
    fn time(&mut self) -> String {
        format!(
            "2024-03-{} {}:{}Z",
            self.0.random_range(9..12),
            self.0.random_range(0..24),
            self.pick(&["00", "29:59.999999", "30", "47:11"])
        )
    }

    fn row(&mut self, id: usize) -> String {
        let place = match self.0.random_range(0..30) {
            0 => self
                .pick(&["\\N", "POINT EMPTY", "POINT(200 100)", "POINT(180 1)", "POINT(-180 -1)", "POINT(360.5 0)"])
                .to_owned(),
            _ => format!("POINT({})", self.point()),
        };
        let text = (0..self.0.random_range(0..4)).map(|_| self.pick(&WORDS)).collect::<Vec<_>>().join(" ");
        let text = if id.is_multiple_of(17) { "\\N" } else { &text };
        let topic = self.pick(&["a", "b", "", "\\N"]);
        let fare = self.pick(&["0.25", "-3", "1024.5", "\\N"]);
        let price = self.pick(&["0.10", "19.99", "-5", "\\N"]);
        format!(
            "{id}\t{}\t{place}\t{text}\t{topic}\t{}\t{fare}\t{price}\n",
            self.time(),
            self.pick(&["1", "2", "-7", "\\N"])
        )
    }

    fn condition(&mut self) -> String {
        let x = self.coordinate();
        let y = self.coordinate();
        let point = format!("'SRID=4326;POINT({})'", self.point());
        match self.0.random_range(0..15) {
            0 => format!("loc INSIDE '{}'", self.polygon()),
            1 => format!("loc INSIDE bbox({x}, {y}, {}, {})", self.coordinate(), y + 1.5),
            2 => format!("loc INSIDE circle({x}, {y}, {})", self.pick(&[0, 55_660, 150_000, 19_000_000])),
            3 => format!("text CONTAINS '{}'", self.pick(&["rain", "SUN rain", "été", "京", "", "snow"])),
            4 => format!("time {} '{}'", self.pick(&["AFTER", "BEFORE", ">=", "<=", "="]), self.time()),
            5 => format!("time AFTER '{} hours ago'", self.0.random_range(1..60)),
            6 => {
                format!("{} {} '{}'", self.pick(&["date", "hour", "minute"]), self.pick(&["=", "<", ">="]), self.time())
            }
            7 => format!("ST_{}('{}', loc)", self.pick(&["Contains", "Covers", "Intersects"]), self.polygon()),
            8 => format!("ST_DWithin(loc, {point}, {})", self.pick(&[0.0, 0.5, 1.25])),
            9 => format!("ST_DWithin({point}::geography, loc::geography, {})", self.pick(&[1, 120_000])),
            10 => format!("loc && ST_MakeEnvelope({x}, {y}, {}, {}, 4326)", x + 1.0, y + 2.0),
            11 => format!("({} OR NOT {})", self.condition(), self.condition()),
            12 => format!("fare * 2 + kind > {x}"),
            _ => format!("loc INSIDE '{}'", self.polygon()),
        }
    }

    fn correction(&mut self) -> String {
        let condition = format!("id % 5 = {} AND {}", self.0.random_range(0..5), self.condition());
        let change = self.pick(&[
            "kind = kind + 1, text = 'rain'",
            "loc = ST_Point(1, 0.5, 4326)",
            "time = time - interval '1 day'",
        ]);
        format!("DELETE FROM s WHERE id % 3 = 0 AND {condition}; UPDATE s SET {change} WHERE {condition}")
    }

    fn query(&mut self) -> String {
        let conditions: Vec<_> = (0..self.0.random_range(0..3)).map(|_| self.condition()).collect();
        // A constant condition is left to the optimiser, and so takes the query off the direct path.
        let filter = [conditions.join(" AND "), self.pick(&["true", "time > '2000-01-01'"]).to_owned()];
        let filter = filter.join(" AND ").trim_start_matches(" AND ").to_owned();
        let keys = self.pick(&[
            "topic",
            "kind",
            "date",
            "hour",
            "topic, minute",
            "kind, topic, date",
            "price",
            "date_trunc('hour', time)",
        ]);
        let functions = [
            "Count()",
            "count(fare)",
            "count(topic)",
            "sum(kind)",
            "sum(id)",
            "avg(kind)",
            "sum(fare)",
            "avg(fare)",
            "sum(price)",
            "avg(price)",
            "min(fare)",
            "max(price)",
            "min(time)",
            "max(kind)",
            "TopK(3)",
            "variance(kind)",
            "stddev_pop(price)",
            "round(stddev(fare)::numeric, 4)",
            "topk_counts()",
            "count(DISTINCT topic)",
        ];
        let functions = [self.pick(&functions), self.pick(&functions), self.pick(&functions)].join(", ");
        let on = self.pick(&[
            "s.loc INSIDE z.geom",
            "ST_Contains(z.geom, s.loc)",
            "ST_DWithin(s.loc, z.geom, 0.25)",
            "s.loc INSIDE z.geom AND s.kind < z.zone",
        ]);
        match self.0.random_range(0..13) {
            6 => format!(
                "SELECT zone % 4, {keys}, {functions} FROM s, z WHERE {on} AND zone <> 2 AND {filter} GROUP BY 1, {keys}"
            ),
            7 => format!(
                "SELECT {keys}, Count() FROM s WHERE {filter} GROUP BY {keys} ORDER BY Count() DESC, {keys} LIMIT 5 OFFSET 1"
            ),
            0 => format!("SELECT * FROM s WHERE {filter}"),
            1 => format!("SELECT {functions} FROM s WHERE {filter}"),
            2 => format!(
                "SELECT zone, Count(), sum(id) FROM (SELECT * FROM s WHERE {filter}) s {} JOIN z ON {on} GROUP BY 1",
                self.pick(&["", "LEFT", "RIGHT", "FULL"])
            ),
            3 => format!(
                "SELECT zone FROM z WHERE {} EXISTS (SELECT FROM s WHERE {on} AND {filter} AND id < 40)",
                self.pick(&["", "NOT"])
            ),
            4 => format!(
                "SELECT id FROM s WHERE {filter} AND {} EXISTS (SELECT FROM z WHERE {on})",
                self.pick(&["", "NOT"])
            ),
            5 => format!(
                "SELECT id FROM s WHERE {filter} ORDER BY loc{0} <-> 'POINT({1})'{0}, id LIMIT 7",
                self.pick(&["::geometry", "::geography"]),
                self.point()
            ),
            _ => format!("SELECT {keys}, {functions} FROM s WHERE {filter} GROUP BY {keys}"),
        }
    }
}

async fn answer(client: &Client, sql: &str) -> Vec<String> {
    let mut rows = client.rows(sql).await;
    rows.sort();
    rows
}

#[tokio::test]
async fn indexes_and_kernels_change_no_answer() {
    compare_with_naive_plans(Cluster::with_manual_clock(1), None).await;
}

#[tokio::test]
async fn a_cluster_gives_the_answers_of_one_node() {
    compare_with_naive_plans(Cluster::with_manual_clock(3), Some(Server::with_manual_clock())).await;
}

/// The naive plans run on a server of their own, if one is given.
async fn compare_with_naive_plans(mut server: Cluster, lone: Option<Server>) {
    let mut dice = Dice(StdRng::seed_from_u64(50 + u64::from(lone.is_some())));
    let twin = match &lone {
        Some(lone) => Some(lone.connect().await),
        None => None,
    };
    let zones: Vec<_> = (0..6).map(|zone| format!("({zone}, '{}')", dice.polygon())).collect();
    let schema = format!(
        "CREATE STREAM s (id int8, time timestamptz, loc geometry(Point), text text, topic text, kind int, fare float8, price numeric(8,2));
         CREATE TABLE z (zone int, geom geometry);
         INSERT INTO z VALUES {}, (6, NULL);
         SELECT star.set_clock('2024-03-11 12:00Z')",
        zones.join(", ")
    );
    for client in twin.iter().chain([&server.connect().await]) {
        client.rows(&schema).await;
    }
    let mut count = 0;
    let mut answered = 0;
    for (size, queries) in [(60, 80), (700, 80), (5000, 50)] {
        let writer = server.connect().await;
        for size in [1, 1, 3, size, 2] {
            let rows: String = (count..count + size).map(|id| dice.row(id)).collect();
            // The same rows twice are twice as many.
            for _ in 0..if size < 4 { 2 } else { 1 } {
                for writer in twin.iter().chain([&writer]) {
                    writer.copy(COPY, rows.clone()).await.unwrap();
                }
            }
            count += size;
        }
        let correction = dice.correction();
        let alteration = "ALTER STREAM s DROP COLUMN IF EXISTS extra, ADD COLUMN extra int DEFAULT 7";
        for writer in twin.iter().chain([&writer]) {
            writer.rows(&format!("{correction}; {alteration}")).await;
        }
        server.crash();
        let fast = server.connect().await;
        let naive = server.connect().await;
        let naive = twin.as_ref().unwrap_or(&naive);
        naive.rows("SET star.use_indexes = off").await;
        for _ in 0..queries {
            let zone = dice.pick(&["UTC", "America/New_York", "Asia/Kathmandu"]);
            let sql = format!("SET TimeZone = '{zone}'; {}", dice.query());
            let (got, expected) = tokio::join!(answer(&fast, &sql), answer(naive, &sql));
            assert_eq!(got, expected, "{sql}");
            answered += usize::from(got.len() > 1);
        }
    }
    assert!(answered > 100, "only {answered} queries had several rows");
}

#[tokio::test]
async fn the_fast_paths_are_taken() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    client.rows("CREATE STREAM s (time timestamptz, loc geometry(Point), text text, n int); CREATE TABLE z (name text, geom geometry)").await;
    client.rows("INSERT INTO s VALUES ('2024-01-01', 'POINT(1 1)', 'a', 1)").await;
    for (query, operator) in [
        (
            "SELECT hour, avg(n), TopK() FROM s WHERE loc INSIDE circle(0, 0, 9) AND text CONTAINS 'A' GROUP BY 1",
            r#"StreamAggregate: s, nodes=[1], slots=1, segments=1 of 1, regions=1, terms=["a"]"#,
        ),
        (
            "SELECT minute, Count() FROM s WHERE time AFTER '1 hour ago' GROUP BY 1 ORDER BY 2 LIMIT 3",
            "Direct: aggregate, sort, limit",
        ),
        ("SELECT name, avg(n) FROM s JOIN z ON loc INSIDE geom GROUP BY 1", "zones=0"),
        (
            "SELECT n FROM s WHERE time BEFORE '2020-01-01' AND n > 0",
            "StreamScan: s, nodes=[1], slots=0, segments=0 of 1",
        ),
        ("SELECT n FROM s WHERE ST_Within(loc, ST_MakeEnvelope(0, 0, 2, 2, 4326))", "regions=1"),
        ("SELECT n FROM s WHERE ST_DWithin(loc::geography, 'POINT(0 0)', 100)", "regions=1"),
        ("SELECT n FROM s WHERE loc && ST_MakeEnvelope(0, 0, 2, 2, 4326)", "regions=1"),
        ("SELECT n FROM s ORDER BY loc <-> 'POINT(0 0)' LIMIT 1", "nearest rows=1"),
        ("SELECT count(*) FROM s WHERE text CONTAINS 'a' OR NOT loc INSIDE bbox(0, 0, 1, 1)", "conditions=1"),
        ("SELECT n % 2, sum(n * 2) FILTER (WHERE n > 0), count(DISTINCT text) FROM s GROUP BY 1", "Direct: aggregate"),
        ("SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY n) FROM s WHERE n % 3 = 0", "expressions=1"),
        ("SELECT ST_SnapToGrid(loc, 1), h3_latlng_to_cell(loc, 5), Count() FROM s GROUP BY 1, 2", "Direct: aggregate"),
        ("SELECT geom, Count() FROM s LEFT JOIN z ON name = text GROUP BY 1", "StreamAggregate"),
        ("SELECT n FROM s WHERE n = 1 ORDER BY time DESC LIMIT 3", "first rows=3"),
        ("SELECT DISTINCT ON (n) n, loc FROM s ORDER BY n, time DESC", "first row of each key"),
        ("SELECT lag(loc) OVER (PARTITION BY n ORDER BY time) FROM s", "PartitionedWindow"),
        ("SELECT name, Count() FROM z LEFT JOIN s ON loc INSIDE geom GROUP BY 1", "SpatialJoin"),
        ("SELECT n FROM s, z WHERE ST_Intersects(geom, loc)", "SpatialJoin"),
    ] {
        let explain = format!("EXPLAIN {query}");
        let plan = client.rows(&explain).await.join("\n");
        assert!(plan.contains(operator), "{query}\n{plan}");
        let naive = client.rows(&format!("SET LOCAL star.use_indexes = off; {explain}")).await.join("\n");
        assert!(!naive.contains(operator), "{query}\n{naive}");
    }
}

#[tokio::test]
async fn views_change_no_answer_through_merges_eviction_and_restarts() {
    let mut server = Server::start(&["--clock", "manual", "--memory-limit", "64MB"]);
    let mut dice = Dice(StdRng::seed_from_u64(51));
    let client = server.connect().await;
    let schema = format!(
        "CREATE STREAM s (id int8, time timestamptz, loc geometry(Point), text text, topic text, kind int, fare float8, price numeric(8,2));
         CREATE STREAM ballast (time timestamptz, n text);
         CREATE TABLE z (zone int, geom geometry);
         INSERT INTO z VALUES (1, '{}'), (2, '{}');
         SELECT star.set_clock('2024-03-11 12:00Z')",
        dice.polygon(),
        dice.polygon()
    );
    client.rows(&schema).await;
    let shapes = [
        "SELECT topic, kind, Count(), avg(fare), min(price), max(fare), variance(kind) FROM s WHERE # GROUP BY 1, 2",
        "SELECT topic, sum(fare) FROM s WHERE # GROUP BY 1",
        "SELECT date, Count(), round(stddev(fare)::numeric, 4) FROM s WHERE # GROUP BY 1",
        "SELECT kind, topk_counts() FROM s WHERE # GROUP BY 1",
        "SELECT Count(), count(fare) FROM s WHERE # AND text CONTAINS 'rain'",
        "SELECT zone, topic, Count() FROM s JOIN z ON loc INSIDE geom WHERE # GROUP BY 1, 2",
    ];
    let mut hits = 0;
    let mut read_evicted = 0;
    for (round, upheaval) in [
        "CHECKPOINT",
        "SELECT star.set_clock('2025-03-11 12:00Z')",
        "INSERT INTO ballast SELECT '2030-01-01', repeat('x', 2000) || n FROM generate_series(1, 20000) n",
    ]
    .into_iter()
    .enumerate()
    {
        let client = server.connect().await;
        for first in [round * 10_000, round * 10_000 + 5000] {
            client.copy(COPY, (first..first + 5000).map(|id| dice.row(id)).collect::<String>()).await.unwrap();
        }
        client.rows("CHECKPOINT").await;
        for shape in shapes.repeat(3) {
            client.rows(&shape.replace('#', "time > '2000-01-01'")).await;
        }
        client.rows(upheaval).await;
        client.rows("CHECKPOINT").await;
        server.crash();
        let fast = server.connect().await;
        let plain = server.connect().await;
        let evicted = "SELECT Count() > 0 FROM star.slots WHERE stream = 's' AND NOT in_memory";
        plain.rows(if round == 0 { "SET star.use_indexes = off" } else { "SET star.use_views = off" }).await;
        for (step, shape) in shapes.repeat(4).into_iter().enumerate() {
            if step == 12 {
                fast.rows(&dice.correction()).await;
            }
            let region = [format!("loc INSIDE '{}'", dice.polygon()), "loc INSIDE bbox(-1.1, -3, 3, 3)".to_owned()];
            let bound = dice.pick(&["2000-01-01", "2000-01-01", "2024-03-10 07:00Z", "2024-03-10 07:30Z"]);
            let condition = format!("{} AND time >= '{bound}'", dice.pick(&region));
            let zone = dice.pick(&["UTC", "America/New_York", "Asia/Kathmandu"]);
            let sql = format!("SET TimeZone = '{zone}'; {}", shape.replace('#', &condition));
            if round == 2 {
                // The ballast is newer, so reading it evicts the others.
                eventually(&plain, &format!("SELECT max(length(n)) > 0, ({evicted}) FROM ballast"), &["t|t"]).await;
            }
            let (got, expected) = tokio::join!(answer(&fast, &sql), answer(&plain, &sql));
            assert_eq!(got, expected, "{sql}");
            read_evicted += usize::from(round == 2 && plain.rows(evicted).await == ["t"]);
        }
        hits += fast.rows("SELECT coalesce(sum(hits), 0) FROM star.views").await[0].parse::<u32>().unwrap();
    }
    assert!(hits > 10, "views were used {hits} times");
    assert!(read_evicted >= 20, "{read_evicted} of the compared queries had evicted rows before and after");
}

#[tokio::test]
async fn time_bounds_within_a_large_segment_change_no_answer() {
    let mut server = Server::with_manual_clock();
    let mut dice = Dice(StdRng::seed_from_u64(53));
    let schema = format!(
        "CREATE STREAM s (time timestamptz, loc geometry(Point), kind int);
         CREATE TABLE z (zone int, geom geometry);
         INSERT INTO z VALUES (1, '{}'), (2, '{}');
         SELECT star.set_clock('2024-03-11 12:00Z');
         INSERT INTO s SELECT to_timestamp(1710151200 + n / 50), ST_Point(n % 401 / 100.0::float8 - 2, n % 397 / 100.0::float8 - 2, 4326), n % 3
         FROM generate_series(0, 179999) n",
        dice.polygon(),
        dice.polygon()
    );
    server.connect().await.rows(&schema).await;
    // At first there is no view, and the segment is read in pieces.
    for has_views in [false, true] {
        server.connect().await.rows("CHECKPOINT").await;
        if has_views {
            server.crash();
        }
        let fast = server.connect().await;
        let plain = server.connect().await;
        plain.rows("SET star.use_indexes = off").await;
        for _ in 0..3 {
            let (from, to) = (dice.0.random_range(0..36), dice.0.random_range(0..36));
            let times = format!("time AFTER '2024-03-11 10:17:{from:02}Z' AND time <= '2024-03-11 10:49:{to:02}Z'");
            for rows in [
                format!("s WHERE loc INSIDE '{}' AND", dice.polygon()),
                "s WHERE".into(),
                "s, z WHERE loc INSIDE geom AND".into(),
            ] {
                let sql = format!("SELECT kind, Count(), min(time), max(time) FROM {rows} {times} GROUP BY 1");
                let (got, expected) = tokio::join!(answer(&fast, &sql), answer(&plain, &sql));
                assert_eq!(got, expected, "{sql}");
            }
        }
    }
    let views = server.connect().await.rows("SELECT definition FROM star.views WHERE hits >= 6").await;
    assert_eq!(
        views,
        ["count, min(time), max(time) BY kind AFTER '2024-03-11 10:17:36Z' BEFORE '2024-03-11 10:48:32Z'"]
    );
}

#[tokio::test]
async fn a_compiled_insert_stores_and_refuses_what_the_general_one_does() {
    let mut server = Server::with_manual_clock();
    let mut dice = Dice(StdRng::seed_from_u64(52));
    let fast = server.connect().await;
    let naive = server.connect().await;
    naive.rows("SET star.use_indexes = off").await;
    for (client, name) in [(&fast, "fast"), (&naive, "naive")] {
        let schema = format!(
            "CREATE STREAM {name} (time timestamptz, small int2 NOT NULL, lon float4, code varchar(2), day date DEFAULT current_date, flag bool,
                doc jsonb, raw bytea, text text, loc geometry(Point) GENERATED ALWAYS AS (ST_Point(lon, 6 / small, 4326)));
            PREPARE put (text, int, float8, text) AS INSERT INTO {name} (time, small, lon, code, flag, doc, raw, text)
                VALUES ($1::timestamptz, $2 * 2, $3 / 2, $4, 't', '{{\"b\": 1,\"a\": 2}}', $4::bytea, $4 || ' ' || $2);
            PREPARE bare (int) AS INSERT INTO {name} (small, day) VALUES ($1, DEFAULT)"
        );
        client.rows(&schema).await;
    }
    let mut stored = 0;
    for round in 0..300 {
        let times =
            [format!("'{}'", dice.time()), "'2024-01-01'".into(), "'now'".into(), "NULL".into(), "'infinity'".into()];
        let time = dice.pick(&times);
        let small = dice.pick(&["1", "1", "-3", "0", "20000", "NULL"]);
        let lon = dice.pick(&["0.1", "7", "'NaN'", "1e60", "NULL"]);
        let code = dice.pick(&["'é'", "''", "'ab '", "'abc'", "NULL"]);
        let sql = match round {
            100 => "SET TimeZone = 'America/New_York'".to_owned(),
            200 => "ALTER STREAM # ADD COLUMN more int".to_owned(),
            _ if round % 5 == 0 => {
                format!("EXECUTE bare ({small}); INSERT INTO # (small) VALUES (2); EXECUTE bare (3)")
            }
            _ => format!("EXECUTE put ({time}, {small}, {lon}, {code})"),
        };
        let state = sqlstate(fast.try_rows(&sql.replace('#', "fast")).await);
        assert_eq!(state, sqlstate(naive.try_rows(&sql.replace('#', "naive")).await), "{sql}");
        stored += usize::from(state.is_empty());
    }
    server.crash();
    let client = server.connect().await;
    assert!(stored > 40);
    assert_eq!(answer(&client, "SELECT * FROM fast").await, answer(&client, "SELECT * FROM naive").await);
}
