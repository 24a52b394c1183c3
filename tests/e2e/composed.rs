//! The parts of a scan, composed at random, give the answers of the general plan: conditions, key indexes, expressions
//! as keys and arguments, joins by key, first rows and windows. `SET star.use_indexes = off` selects the general plan.

use rand::prelude::*;

use crate::cluster::Cluster;
use crate::server::{Client, Server, seeds, sqlstate};

const SCHEMA: &str = "
    CREATE STREAM s (id int8, time timestamptz, lon float8, lat float8, vehicle int, plate text, topic text, fare float8,
        small float4, price numeric(8,2), day date, flag bool, text text,
        loc geometry(Point, 4326) GENERATED ALWAYS AS (ST_Point(lon, lat, 4326)));
    CREATE TABLE vehicles (id int PRIMARY KEY, plate text UNIQUE, fleet text, seats int);
    INSERT INTO vehicles SELECT n, 'p' || n, nullif('f' || n % 5, 'f0'), nullif(n % 7, 3) FROM generate_series(-3, 350) n;
    CREATE INDEX ON vehicles (fleet);
    CREATE INDEX ON s (plate, time);
    CREATE TABLE topics (name text PRIMARY KEY, kind int, low float8, high float8, opens timestamptz);
    INSERT INTO topics VALUES ('a', 1, -0.0, 10, '2024-03-10 05:30Z'), ('b', 1, 10, 20.25, '2024-03-10 05:40Z'),
        ('', NULL, 50, 'NaN', '2024-03-10 08:00Z'), ('x', 2, NULL, 0, NULL);
    CREATE TABLE stops (stop int, place geometry(Point, 4326));
    INSERT INTO stops SELECT n, CASE WHEN n > 1 THEN ST_Point(2 * sin(n), 2 * cos(n * 1.7), 4326) END FROM generate_series(1, 60) n;
    CREATE TABLE z (zone int, geom geometry);
    INSERT INTO z VALUES (1, 'POLYGON((-1 -1,1 -1,0 2,-1 -1))'), (2, 'POLYGON((0 0,2 0,2 1,0 1,0 0))'), (3, NULL);
    SELECT star.set_clock('2024-03-11 12:00Z')";
const COPY: &str = "COPY s (id, time, lon, lat, vehicle, plate, topic, fare, small, price, day, flag, text) FROM STDIN";

struct Dice(StdRng);

impl Dice {
    fn pick(&mut self, choices: &[&str]) -> String {
        (*choices.choose(&mut self.0).unwrap()).to_owned()
    }

    fn number(&mut self, range: std::ops::Range<i32>) -> i32 {
        self.0.random_range(range)
    }

    fn or_null(&mut self, value: impl ToString) -> String {
        if self.number(0..25) == 0 { "\\N".to_owned() } else { value.to_string() }
    }

    /// Multiples of a power of two, so that sums do not depend on their order.
    fn coordinate(&mut self) -> f64 {
        f64::from(self.number(-2048..2048)) / 1024.0
    }

    fn time(&mut self) -> String {
        format!("2024-03-10 {}:{}:{}Z", self.number(5..9), self.number(0..60), self.number(0..60))
    }

    fn row(&mut self, id: usize) -> String {
        let words = ["rain", "Rainy", "sun", "the", "été", "a_b", "50%"];
        let values = [
            self.coordinate().to_string(),
            self.coordinate().to_string(),
            self.number(-5..400).to_string(),
            format!("p{}", self.number(0..900)),
            self.pick(&["a", "b", "c", ""]),
            (f64::from(self.number(-40..400)) / 4.0).to_string(),
            self.pick(&["0", "-0", "0.1", "1.5", "NaN", "Infinity", "-Infinity"]),
            (f64::from(self.number(-99..9999)) / 100.0).to_string(),
            format!("2024-02-{}", self.number(1..29)),
            self.pick(&["t", "f"]),
            (0..self.number(0..4)).map(|_| self.pick(&words)).collect::<Vec<_>>().join(" "),
        ];
        format!("{id}\t{}\t{}\n", self.time(), values.map(|value| self.or_null(value)).join("\t"))
    }

    fn test(&mut self) -> String {
        let operator = self.pick(&["=", "=", "<>", "<", "<=", ">", ">="]);
        let not = self.pick(&["", "", "NOT "]);
        let (x, y, vehicle) = (self.coordinate(), self.coordinate(), self.number(-6..401));
        match self.number(0..25) {
            0..3 => format!("vehicle = {vehicle}"),
            3 => format!("vehicle {operator} {}", self.pick(&["7", "7.5", "7::int8", "3000000000", "NULL"])),
            4 => format!("vehicle {not}IN ({vehicle}, 1, 2, {})", self.pick(&["3, 4", "NULL, 9"])),
            5 => format!("s.plate {} 'p{}'", self.pick(&["=", "=", "<>", "<"]), vehicle),
            6 => format!("topic {not}IN ('a', {})", self.pick(&["''", "'b', 'x', 'y'", "NULL"])),
            7 => format!("fare {operator} {}", self.pick(&["0", "20.25", "'NaN'", "-0.0::float8", "50"])),
            8 => format!("small {operator} {}", self.pick(&["0", "0.1", "0.1::float4", "'NaN'", "'-Infinity'"])),
            9 => format!("price {operator} {}", self.pick(&["12.34", "12.345", "50", "1e12"])),
            10 => format!("{} IS {not}NULL", self.pick(&["fare", "topic", "loc", "text", "vehicle"])),
            11 => {
                self.pick(&["flag", "flag IS NOT TRUE", "day >= '2024-02-20'", "day < '2024-02-10 10:00'::timestamp"])
            }
            12 => format!("lon BETWEEN {x} AND {} AND lat {operator} {y}", x + 0.5),
            13 => format!("loc INSIDE 'POLYGON(({x} {y},1 1,-1 0.5,{x} {y}))'"),
            14 => format!("loc && ST_Expand(ST_Point({x}, {y}, 4326), 0.25)"),
            15 => format!("ST_DWithin(loc::geography, ST_Point({x}, {y}, 4326)::geography, 60000)"),
            16 if self.number(0..2) == 0 => {
                let searches =
                    ["rain -sun", "su* OR été", "\"sun rain\" OR -r*", "-\"rain sun\" rain", "-snow", "", "\"sun r\"*"];
                format!("text MATCHES '{}'", self.pick(&searches))
            }
            16 => format!("text CONTAINS '{}'", self.pick(&["rain", "sun été", "snow"])),
            17 => {
                let pattern =
                    self.pick(&["%rain%", "%ain %", "rain%", "%é", "%a\\_b%", "%n_s%", "%0\\%%", "%", "% the %"]);
                format!("text {not}{} '{pattern}'", self.pick(&["LIKE", "ILIKE"]))
            }
            18 => format!("time {operator} '{}'", self.time()),
            19 => format!("time BETWEEN '{0}' AND '{0}'::timestamptz + interval '20 s'", self.time()),
            20 => format!("fare * 2 + vehicle {operator} {vehicle}"),
            21 | 22 => {
                let shape = self.pick(&["LINESTRING(# ,1 1,-1 0.5)", "POLYGON((#,1 1,-1 0.5,#))", "MULTIPOINT(#,1 1)"]);
                let shape = format!("'SRID=4326;{}'", shape.replace('#', &format!("{x} {y}")));
                let test = self
                    .pick(&["ST_DWithin(loc, #::geometry, 0.7)", "ST_DWithin(loc::geography, #::geography, 90000)"]);
                test.replace('#', &shape)
            }
            23 => {
                let pattern =
                    self.pick(&["rain", "^Rainy? .*sun", "(sun|the) é", "(rain)?the", "a_b|50%", "\\mRAIN", "rai+n|x"]);
                format!("text {} '{pattern}'", self.pick(&["~", "~*", "!~"]))
            }
            _ => self.pick(&[
                "vehicle = ANY(ARRAY[1, 2 + 5, NULL, 9])",
                "vehicle <> 0 AND 100 / vehicle > 1",
                "extract(hour FROM time) = 6",
                "text = 'rain'",
            ]),
        }
    }

    fn condition(&mut self, depth: usize) -> String {
        match if depth == 0 { 0 } else { self.number(0..6) } {
            0..3 => format!("({})", self.test()),
            3 => format!("(NOT {})", self.condition(depth - 1)),
            4 => format!("({} OR {})", self.condition(depth - 1), self.condition(depth - 1)),
            _ => format!("({} AND {})", self.condition(depth - 1), self.condition(depth - 1)),
        }
    }

    fn key(&mut self) -> String {
        self.pick(&[
            "topic",
            "vehicle",
            "s.plate",
            "flag",
            "small + 0",
            "price",
            "day",
            "vehicle % 7",
            "upper(topic)",
            "topic || '-' || vehicle % 3",
            "(string_to_array(text, ' '))[2]",
            "coalesce(topic, 'none')",
            "CASE WHEN fare > 50 THEN 'high' WHEN text CONTAINS 'sun' THEN 'sunny' END",
            "loc INSIDE bbox(0, 0, 1, 1)",
            "date_bin('5 minutes', time, '2000-01-01')",
            "date_bin('7 minutes', time, '2031-01-01 00:00:11')",
            "date_trunc('day', time)",
            "extract(hour FROM time)",
            "time::date",
            "CASE WHEN fare > 50 THEN 1 WHEN topic = 'a' THEN NULL WHEN vehicle < 99 OR flag THEN 3 ELSE 4 END",
            "extract(hour FROM time AT TIME ZONE 'Asia/Kolkata' - interval '1 day 10 minutes')",
            "to_char(time, 'DD HH24:MI OF') || to_char(time - interval '10 s', 'MI')",
            "to_char(time, 'HH24:MI')",
            "date_bin('1 minute', time::timestamp, '2000-01-01')",
            "floor(extract(epoch FROM time) / 300) * 300",
            "floor(extract(epoch FROM time) / 70)",
            "round(lon::numeric * price / 7, 1)",
            "(fare / 4)::int",
            "round(lat::numeric, 2)",
            "round(fare::numeric, 1)",
            "ST_SnapToGrid(loc, 0.5)",
            "ST_X(ST_SnapToGrid(loc, 0.3, 0.25))",
            "h3_latlng_to_cell(loc, 4)",
            "floor(ST_Y(loc)) + 0",
        ])
    }

    fn function(&mut self) -> String {
        let function = self.pick(&[
            "count(*)",
            "count(*)",
            "count(fare + 1)",
            "sum(fare * 1.5)",
            "sum(vehicle * 2)",
            "sum(CASE WHEN topic = 'a' THEN fare * 2 WHEN flag THEN NULL WHEN topic IN ('b', NULL) THEN lon ELSE 1 END)",
            "sum(CASE WHEN vehicle <> 0 THEN 100 / vehicle END)",
            "bool_and(CASE WHEN topic <> 'a' THEN flag ELSE fare > -9 END)",
            "count(DISTINCT topic)",
            "avg(price)",
            "max(ST_X(loc))",
            "min(length(text))",
            "max(s.plate)",
            "first(topic, time)",
            "last(fare, small)",
            "max(ST_YMin(loc))",
            "bool_or(fare > 99)",
            "every(flag)",
            "sum(DISTINCT vehicle)",
            "regr_count(fare, lon)",
            "array_agg(topic ORDER BY small DESC, s.id)",
            "array_agg(s.id ORDER BY time, -s.id)",
            "array_agg(DISTINCT price ORDER BY price DESC)",
            "string_agg(DISTINCT topic, '+')",
            "string_agg(text, '+' ORDER BY topic NULLS FIRST, s.id)",
            "mode() WITHIN GROUP (ORDER BY topic)",
            "percentile_cont(ARRAY[0.5, 1]) WITHIN GROUP (ORDER BY fare)",
            "count(DISTINCT vehicle)",
            "count(DISTINCT s.plate)",
            "count(DISTINCT small)",
            "count(DISTINCT lower(text))",
            "percentile_cont(0.25) WITHIN GROUP (ORDER BY fare)",
            "percentile_cont(0.9) WITHIN GROUP (ORDER BY vehicle)",
            "percentile_disc(0.5) WITHIN GROUP (ORDER BY time)",
        ]);
        match self.number(0..12) {
            0..3 => format!("{function} FILTER (WHERE {})", self.condition(1)),
            3 => "sum(100 / vehicle) FILTER (WHERE vehicle <> 0)".to_owned(),
            _ => function,
        }
    }

    fn order(&mut self) -> String {
        let column = self.pick(&["time", "time", "time", "fare", "small", "price", "vehicle", "day"]);
        format!("{column} {}", self.pick(&["", "DESC", "DESC NULLS LAST", "NULLS FIRST"]))
    }

    fn query(&mut self) -> String {
        let filter = if self.number(0..6) == 0 { String::new() } else { format!("WHERE {}", self.condition(2)) };
        let (key, other, order) = (self.key(), self.key(), self.order());
        let functions = format!("{}, {}", self.function(), self.function());
        let ordered = order.split(' ').next().unwrap().replace("small", "small + 0");
        let partition = self.pick(&["vehicle", "topic", "plate", "flag"]);
        let limit = self.pick(&["1", "1", "10", "100 OFFSET 5", "0", "5 OFFSET 10100"]);
        match self.number(0..33) {
            0 => format!("SELECT {functions} FROM s {filter}"),
            1 | 2 => format!("SELECT {key}, {functions} FROM s {filter} GROUP BY 1"),
            3 => format!("SELECT {key}, {other}, {functions} FROM s {filter} GROUP BY 1, 2 HAVING count(*) > 1"),
            4 => format!("SELECT id, {key}, fare FROM s WHERE {} AND id % 4 = 0", self.condition(2)),
            5 => format!("SELECT {ordered} FROM s {filter} ORDER BY {order} LIMIT {limit}"),
            6 => format!("SELECT id, {key} FROM s {filter} ORDER BY {order}, id LIMIT {limit}"),
            7 => format!("SELECT DISTINCT ON ({partition}) {partition}, {ordered} FROM s {filter} ORDER BY {partition}, {order}"),
            8 => format!("SELECT DISTINCT ON (topic, flag) id, loc FROM s {filter} ORDER BY topic, flag, {order}, id"),
            9 | 10 => format!(
                "SELECT {}, {functions} FROM s {} JOIN vehicles v ON {} {filter} GROUP BY 1",
                self.pick(&["fleet", "seats + 1", "fleet || topic", "topic"]),
                self.pick(&["", "LEFT"]),
                self.pick(&["v.id = vehicle", "v.plate = s.plate", "v.id = vehicle + 1 AND seats > 2", "v.id = vehicle AND fleet = 'f1'"]),
            ),
            11 => format!("SELECT zone, {key}, {functions} FROM s JOIN z ON loc INSIDE geom {filter} GROUP BY 1, 2"),
            12 => format!(
                "SELECT count(*), sum(a * id), sum(b * id) FROM (SELECT id, rank() OVER w a, dense_rank() OVER w b FROM s {filter}
                 WINDOW w AS (PARTITION BY {partition} ORDER BY {order})) ranked"
            ),
            13 => format!(
                "SELECT {partition}, sum(a * n), sum(b) FROM (SELECT {partition}, lag(fare) OVER w a, lead(vehicle, 2) OVER w b,
                 row_number() OVER w n FROM s {filter} WINDOW w AS (PARTITION BY {partition} ORDER BY id DESC)) steps GROUP BY 1"
            ),
            14..17 => {
                let call = self.pick(&["sum(fare)", "sum(price)", "avg(vehicle)", "count(topic)", "min(small + 0)", "max(day)"]);
                let call = call + &self.pick(&["", "", " FILTER (WHERE flag)"]);
                let by_rows = self.pick(&["2 PRECEDING AND CURRENT ROW", "1 FOLLOWING AND 3 FOLLOWING", "UNBOUNDED PRECEDING AND 2 PRECEDING"]);
                let (call, frame) = match self.number(0..6) {
                    0 => (call, String::new()),
                    1 => (call, format!("ORDER BY {order}{}", self.pick(&["", ", topic"]))),
                    2 => (call, "ORDER BY time DESC RANGE BETWEEN '1 minute' PRECEDING AND '5 s' FOLLOWING".to_owned()),
                    3 => (call, "ORDER BY vehicle RANGE BETWEEN 2 PRECEDING AND 1 PRECEDING".to_owned()),
                    4 => (call, format!("ORDER BY {order}, id ROWS BETWEEN {by_rows}")),
                    _ => (self.pick(&["first_value(fare)", "last_value(id)"]), format!("ORDER BY id ROWS BETWEEN {by_rows}")),
                };
                let partition = self.pick(&["topic, flag", "vehicle", "day"]);
                format!("SELECT id, {call} OVER (PARTITION BY {partition} {frame}) FROM s WHERE id % 8 = 0 AND {}", self.condition(1))
            }
            17 => format!(
                "SELECT * FROM (SELECT {partition}, {ordered}, {} OVER (PARTITION BY {partition} ORDER BY {order}{}) place
                 FROM s {filter}) ranked WHERE place {}",
                self.pick(&["rank()", "row_number()", "dense_rank()"]),
                self.pick(&["", ", id"]),
                self.pick(&["= 1", "<= 3", "< 3", "= 2", "< 1", "> 2"]),
            ),
            18 | 19 => format!(
                "SELECT {key}, {functions} FROM s WHERE {} AND {} (SELECT FROM vehicles v WHERE {}) GROUP BY 1",
                self.condition(1),
                self.pick(&["EXISTS", "NOT EXISTS"]),
                self.pick(&["v.id = vehicle AND fleet = 'f1'", "seats = vehicle % 9", "v.id = vehicle AND seats > fare", "v.plate = s.plate AND flag"]),
            ),
            20..23 => {
                let on = self.pick(&[
                    "name = topic",
                    "fare >= low AND fare < high",
                    "fare BETWEEN low AND high",
                    "opens < time AND time <= opens + interval '10 minutes' AND kind = 1",
                ]);
                let third = self.pick(&["", "JOIN z ON loc INSIDE geom", "JOIN vehicles v ON v.id = kind + vehicle", "LEFT JOIN vehicles v ON v.id = vehicle"]);
                let third_key = if third.contains("geom") { "zone" } else if third.is_empty() { "flag" } else { "seats + kind" };
                format!("SELECT kind, {third_key}, {functions} FROM s {} JOIN topics ON {on} {third} {filter} GROUP BY 1, 2", self.pick(&["", "LEFT"]))
            }
            23 => format!(
                "SELECT {}, {} FROM {} AND {} GROUP BY 1",
                self.pick(&["n", "n % 2"]),
                self.pick(&["count(time), sum(fare * 2)", "count(*)", "count(DISTINCT vehicle), max(n)", "max(fare)"]),
                self.pick(&[
                    "z zones(n) LEFT JOIN s ON loc INSIDE geom",
                    "topics t(name, n) LEFT JOIN s ON name = topic",
                    "generate_series(-20, 120, 20) n LEFT JOIN s ON vehicle >= n AND vehicle < n + 20",
                ]),
                self.condition(1)
            ),
            24 => {
                let distance = self.pick(&["place <-> loc", "loc::geography <-> place::geography", "ST_Distance(place::geography, loc::geography)"]);
                let nearest = format!("FROM stops WHERE stop <> 7 ORDER BY {distance} LIMIT");
                let rows = "(SELECT id, loc FROM s WHERE id % 200 = 1 AND loc IS NOT NULL) s";
                match self.number(0..3) {
                    0 => format!("SELECT id, (SELECT stop + id {nearest} 1) FROM {rows}"),
                    1 => format!("SELECT id, ARRAY(SELECT stop {nearest} 4) FROM {rows}"),
                    _ => format!("SELECT id, n.* FROM {rows}, LATERAL (SELECT stop, {distance} {nearest} 2) n"),
                }
            }
            25 => format!(
                "SELECT id, rank() OVER (PARTITION BY fleet ORDER BY topic DESC, {order}), sum(step) OVER (ORDER BY id) FROM (SELECT s.*, fleet,
                 vehicle - lag(vehicle) OVER (PARTITION BY flag ORDER BY s.id) step FROM s JOIN vehicles v ON v.id = vehicle {filter}) steps"
            ),
            26..32 => {
                let small = self.pick(&[
                    "SELECT id, plate, NULL::timestamptz FROM vehicles WHERE id % 30 = 1",
                    "SELECT seats::int8, plate, now() - id * interval '30 minutes' FROM vehicles WHERE id BETWEEN 56 AND 60",
                    "SELECT id, plate, now() FROM vehicles WHERE id < -9",
                    "SELECT vehicle, min(plate), max(time) FROM s WHERE fare > 99 GROUP BY 1",
                    "SELECT vehicle, plate, time FROM s ORDER BY time, id LIMIT 20",
                ]);
                let large = self.pick(&[
                    "SELECT vehicle, plate, time, fare FROM s",
                    "SELECT vehicle, min(plate), max(time), sum(fare) FROM s GROUP BY 1",
                    "SELECT vehicle, plate, time, sum(fare) OVER (PARTITION BY vehicle) FROM s",
                    "SELECT vehicle, s.plate, time, fare FROM topics FULL JOIN s ON name = topic",
                ]);
                let (small, large) = (format!("({small}) few(key, label, at)"), format!("({large}) many(vehicle, plate, time, fare)"));
                let on = self.pick(&[
                    "key = vehicle",
                    "label = plate",
                    "at = time AND key = vehicle",
                    "time > at - interval '20 minutes' AND at >= time",
                    "fare BETWEEN key AND key + 30 AND label <> plate",
                    "vehicle < key AND vehicle + 3 > key",
                ]);
                let kind = self.pick(&["", "", "LEFT", "RIGHT", "FULL"]);
                match self.number(0..4) {
                    0 => format!("SELECT * FROM {small} WHERE {} (SELECT FROM {large} WHERE {on})", self.pick(&["EXISTS", "NOT EXISTS"])),
                    1 => format!("SELECT vehicle % 9, vehicle NOT IN (SELECT key FROM {small}), count(*) FROM {large} GROUP BY 1, 2"),
                    _ => format!("SELECT key, count(*), count(time), sum(fare) FROM {small} {kind} JOIN {large} ON {on} GROUP BY 1"),
                }
            }
            _ => format!(
                "SELECT loc <-> ST_Point({0}, 1, 4326) FROM s {filter} ORDER BY loc <-> ST_Point({0}, 1, 4326) LIMIT {limit}",
                self.coordinate()
            ),
        }
    }
}

async fn outcome(client: &Client, sql: &str) -> Result<Vec<String>, String> {
    let mut rows = client.try_rows(sql).await.map_err(|error| format!("{:?}", error.as_db_error().unwrap()))?;
    rows.sort();
    Ok(rows)
}

async fn compare(server: Cluster, sizes: &[usize], queries: usize, seed: u64) {
    let mut dice = Dice(StdRng::seed_from_u64(seed));
    let (fast, naive) = (server.connect().await, server.connect().await);
    fast.rows(SCHEMA).await;
    naive.rows("SET star.use_indexes = off").await;
    let mut count = 0;
    for size in sizes {
        fast.copy(COPY, (count..count + size).map(|id| dice.row(id)).collect::<String>()).await.unwrap();
        count += size;
    }
    fast.rows("DELETE FROM s WHERE id % 41 = 0; UPDATE vehicles SET fleet = 'f1' WHERE id % 50 = 0").await;
    let mut answered = 0;
    for _ in 0..queries {
        let zone = dice.pick(&["UTC", "America/New_York", "Asia/Kathmandu"]);
        let sql = format!("SET TimeZone = '{zone}'; {}", dice.query());
        let (got, expected) = tokio::join!(outcome(&fast, &sql), outcome(&naive, &sql));
        assert_eq!(got, Ok(expected.unwrap_or_else(|error| panic!("{sql}: {error}"))), "{sql}");
        answered += usize::from(got.unwrap().len() > 1);
    }
    assert!(answered > queries / 3, "only {answered} queries had several rows");
}

#[tokio::test]
async fn composed_scans_change_no_answer() {
    for seed in seeds("COMPOSED_SEEDS", 0..1) {
        compare(Cluster::with_manual_clock(1), &[9000, 5000, 300, 2], 300, seed).await;
    }
}

#[tokio::test]
async fn composed_scans_change_no_answer_in_a_cluster() {
    for seed in seeds("COMPOSED_SEEDS", 1..2) {
        compare(Cluster::with_manual_clock(3), &[1500, 30], 100, seed).await;
    }
}

#[tokio::test]
async fn a_long_insert_stores_and_refuses_what_the_general_one_does() {
    let server = Server::with_manual_clock();
    let mut dice = Dice(StdRng::seed_from_u64(21));
    let (fast, naive) = (server.connect().await, server.connect().await);
    naive.rows("SET star.use_indexes = off").await;
    let columns: [(&str, &[&str], &[&str]); 8] = [
        (
            "int2",
            &["1", "-7", "'12'", "2.5", "-0", "1 + 2", "NULL", "DEFAULT", "-3::int2", "7 / 2", "1e2"],
            &["40000", "'x'", "1 / 0", "true"],
        ),
        (
            "float8",
            &[
                "1.5",
                "-0.0",
                "-2e-3",
                ".5",
                "3",
                "'NaN'",
                "0.1 + 0.2",
                "sqrt(2.0)",
                "1.10::float8",
                "-0.0::float8",
                "7 / 2",
            ],
            &["1e999", "1e-999", "sqrt(-1)"],
        ),
        ("float4", &["0.1", "16777217", "'0.1'", "1.00000005960464477539062501", "0.1::float8"], &["1e39"]),
        ("numeric", &["1.50", "2", "1e3", "1.0 * 3", "-1.25::numeric(4,1)", "round(2.345, 2)"], &["'1,5'"]),
        (
            "varchar(4)",
            &["'a'", "'it''s'", "''", "1.50", "12", "upper('é')", "'a,)('", "'abcd  '", "concat('a', 1)", "E'\\\\'"],
            &["'abcde'", "f(1)"],
        ),
        (
            "timestamptz",
            &[
                "'2024-03-10 02:30'",
                "now()",
                "to_timestamp(1700000000.5)",
                "timestamp '2024-01-01'",
                "'2024-01-01'::date + 1",
                "'2024-01-01'::timestamptz - interval '1 day'",
            ],
            &["'2024-13-01'", "5"],
        ),
        (
            "geometry",
            &[
                "'POINT(1 2)'",
                "ST_SetSRID(ST_MakePoint(-73.5, 40), 4326)",
                "ST_Point(1, -2.25, 4326)",
                "ST_GeomFromText('POINT(1 2)', 4326)",
            ],
            &["'POINT(1)'", "ST_Point(1)"],
        ),
        (
            "jsonb",
            &["'{\"b\": 1, \"a\": [1.0]}'", "to_jsonb(1.50)", "jsonb_build_object('a', 1, 'b', '2')", "'1'::jsonb"],
            &["'{'", "1"],
        ),
    ];
    let definitions = Vec::from_iter((0..).zip(&columns).map(|(number, (kind, ..))| format!("c{number} {kind}")));
    for name in ["fast", "naive"] {
        fast.rows(&format!(
            "CREATE TABLE {name} ({}); ALTER TABLE {name} ALTER c0 SET DEFAULT 9",
            definitions.join(", ")
        ))
        .await;
    }
    let mut stored = 0;
    for _ in 0..400 {
        let chosen = Vec::from_iter((0..columns.len()).filter(|number| *number == 0 || dice.number(0..4) == 0));
        let forms = Vec::from_iter(chosen.iter().map(|number| [(); 2].map(|()| dice.pick(columns[*number].1))));
        let mut cell = |(number, forms): (&usize, &[String; 2])| match dice.number(0..60) {
            0 => dice.pick(columns[*number].2),
            form => forms[form as usize % 2].clone(),
        };
        let rows = Vec::from_iter((0..5).map(|_| Vec::from_iter(chosen.iter().zip(&forms).map(&mut cell)).join(", ")));
        let names = Vec::from_iter(chosen.iter().map(|number| format!("c{number}")));
        let sql = format!("INSERT INTO # ({}) VALUES ({})", names.join(", "), rows.join("),\n("));
        let state = sqlstate(fast.try_rows(&sql.replace('#', "fast")).await);
        assert_eq!(state, sqlstate(naive.try_rows(&sql.replace('#', "naive")).await), "{sql}");
        let take = |name: &str| format!("DELETE FROM {name} RETURNING *");
        assert_eq!(fast.rows(&take("fast")).await, fast.rows(&take("naive")).await, "{sql}");
        stored += usize::from(state.is_empty());
    }
    assert!((200..400).contains(&stored), "{stored}");
}

#[tokio::test]
async fn a_declared_index_is_built_at_once_and_outlasts_a_restart() {
    let mut server = Server::with_manual_clock();
    let client = server.connect().await;
    client
        .rows(
            "CREATE STREAM s (time timestamptz, vehicle int); CREATE TABLE t (id int, fleet text);
             INSERT INTO s SELECT '2024-01-01', n % 5000 FROM generate_series(1, 50000) n;
             INSERT INTO t SELECT n, 'f' || n % 1000 FROM generate_series(1, 5000) n",
        )
        .await;
    client.rows("CHECKPOINT").await;
    let is_indexed = async |client: &Client| {
        client.rows("EXPLAIN SELECT time FROM s WHERE vehicle = 7").await.concat().contains("with key index=1")
    };
    assert!(!is_indexed(&client).await);
    client.rows("CREATE INDEX ON s (vehicle, time DESC); CREATE INDEX fleets ON t USING btree (fleet)").await;
    assert!(is_indexed(&client).await);
    assert_eq!(sqlstate(client.try_rows("CREATE INDEX fleets ON s (vehicle)").await), "42P07");
    assert_eq!(sqlstate(client.try_rows("CREATE INDEX ON s (missing)").await), "42703");
    server.crash();
    let client = server.connect().await;
    client.rows("CHECKPOINT").await;
    client.rows("CHECKPOINT").await;
    assert!(is_indexed(&client).await);
    let definitions = "SELECT pg_get_indexdef(indexrelid) FROM pg_index ORDER BY 1";
    assert_eq!(
        client.rows(definitions).await,
        [
            "CREATE INDEX fleets ON t USING btree (fleet)",
            "CREATE INDEX s_vehicle_time_idx ON s USING btree (vehicle, \"time\")"
        ]
    );
    client.rows("UPDATE t SET fleet = 'f7' WHERE fleet = 'f8' AND id > 3000").await;
    assert_eq!(client.rows("SELECT count(*), sum(id) FROM t WHERE fleet = 'f7'").await, ["7|17051"]);
    let plan = client.rows("EXPLAIN SELECT count(*) FROM t WHERE fleet = 'f7'").await.join("\n");
    assert!(plan.contains("t by key, rows=7"), "{plan}");
    assert_eq!(client.rows("SELECT count(*) FROM s WHERE vehicle = 7").await, ["10"]);
    client.rows("DROP INDEX s_vehicle_time_idx; ALTER TABLE t DROP COLUMN fleet").await;
    assert_eq!(client.rows(definitions).await, [""; 0]);
}

#[tokio::test]
async fn prepared_statements_by_key_and_of_arrays_do_what_the_general_plan_does() {
    let server = Server::with_manual_clock();
    let mut dice = Dice(StdRng::seed_from_u64(21));
    let statements = [
        "SELECT * FROM # WHERE id = $1",
        "SELECT n + $2, upper(name) FROM # WHERE $1 = id AND n > $2 ORDER BY n LIMIT 1",
        "SELECT id FROM # WHERE id = $1::int8 * 3000000000",
        "SELECT id FROM # WHERE id = $1 / 2.0",
        "SELECT 10 / n FROM # WHERE name = 'v' || $1::int AND part = $2",
        "SELECT id FROM # WHERE part = $1",
        "SELECT id, (SELECT max(n) FROM #) FROM # WHERE id = $1",
        "UPDATE # SET n = n + $2 WHERE id = $1 RETURNING *",
        "UPDATE # SET n = 100 / $2, part = DEFAULT WHERE id = $1 AND n <> 3",
        "UPDATE # SET id = $2 WHERE id = $1 RETURNING id",
        "UPDATE # SET name = 'v' || $2::int * 9 WHERE id = $1",
        "UPDATE # SET n = (SELECT count(*) FROM #) WHERE id = $1",
        "DELETE FROM # WHERE id = $1 AND n < $2 RETURNING name",
        "INSERT INTO # VALUES ($1, 'v' || $1::int, $2, 0) ON CONFLICT (id) DO UPDATE SET n = #.n + excluded.part RETURNING *",
        "INSERT INTO # VALUES ($1, 'w', $2, $2) ON CONFLICT (id) DO UPDATE SET n = excluded.n WHERE #.n < excluded.n",
        "INSERT INTO # VALUES ($1, 'x', 1, 1), ($2, 'x', 2, 2) ON CONFLICT (id) DO UPDATE SET n = excluded.n",
        "SELECT * FROM unnest(ARRAY[$1::int, $2, 3], array_remove(ARRAY[$2::int], 1), NULL::text[])",
        "SELECT a / b FROM unnest(ARRAY[$1::int, 7], ARRAY[2, $2::int]) pairs(a, b) WHERE a > 2 ORDER BY 1 LIMIT 5",
    ];
    let mut sides = Vec::new();
    for (table, setting) in [("fast", "on"), ("naive", "off")] {
        let client = server.connect().await;
        let columns = "id int PRIMARY KEY, name varchar(3), part int2 DEFAULT 1, n int, UNIQUE (name, part)";
        client.rows(&format!("SET star.use_indexes = {setting}; CREATE TABLE {table} ({columns})")).await;
        for (number, sql) in statements.iter().enumerate() {
            client.rows(&format!("PREPARE s{number}(int, int) AS {}", sql.replace('#', table))).await;
        }
        sides.push((client, table));
    }
    let mut answered = 0;
    for _ in 0..1500 {
        let second = dice.pick(&["0", "1", "2", "3", "12", "NULL"]);
        let call = format!("EXECUTE s{}({}, {second})", dice.number(0..statements.len() as i32), dice.number(0..8));
        let mut outcomes = Vec::new();
        for (client, table) in &sides {
            let result = client.try_rows(&call).await.map_err(|error| error.code().cloned());
            let result = result.map(std::collections::BTreeSet::from_iter);
            outcomes.push((result, client.rows(&format!("SELECT * FROM {table} ORDER BY id")).await));
        }
        assert_eq!(outcomes[0], outcomes[1], "{call}");
        answered += usize::from(outcomes[0].0.as_ref().is_ok_and(|rows| !rows.is_empty()));
    }
    assert!(answered > 300, "{answered}");
}

#[tokio::test]
async fn a_batch_of_prepared_inserts_does_what_each_alone_does() {
    let server = Server::with_manual_clock();
    let mut dice = Dice(StdRng::seed_from_u64(21));
    let client = server.connect().await;
    client.rows("CREATE STREAM s (time timestamptz, n int, share int, zone text)").await;
    let insert =
        client.prepare("INSERT INTO s (n, share, zone) VALUES ($1, 100 / $1, to_char(now(), 'OF'))").await.unwrap();
    let mut expected = Vec::new();
    for _ in 0..60 {
        let mut pending = Vec::new();
        let mut has_failed = false;
        let mut zone = "+00";
        client.rows("BEGIN; SET LOCAL TimeZone = 'UTC'").await;
        for _ in 0..12 {
            if !has_failed && dice.number(0..8) == 0 {
                client.rows("SET LOCAL TimeZone = 'Asia/Tokyo'").await;
                zone = "+09";
            }
            let number = dice.number(0..30);
            let state = sqlstate(client.execute(&insert, &[&number]).await);
            assert_eq!(
                state,
                if has_failed {
                    "25P02"
                } else if number == 0 {
                    "22012"
                } else {
                    ""
                }
            );
            has_failed |= number == 0;
            pending.push(format!("{number}|{}|{zone}", 100 / number.max(1)));
        }
        client.rows("COMMIT").await;
        expected.extend(pending.into_iter().filter(|_| !has_failed));
    }
    expected.sort();
    assert_eq!(outcome(&client, "SELECT n, share, zone FROM s").await, Ok(expected));
}

#[tokio::test]
async fn a_regression_loses_no_digits_to_large_means() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    client
        .rows(
            "CREATE STREAM s (time timestamptz, part int, x float8, y float8);
             INSERT INTO s SELECT '2024-01-01', n % 2, 1e9 + n % 5, nullif(n % 5 * n % 7, 6) FROM generate_series(1, 7000) n",
        )
        .await;
    let calls = ["corr", "covar_samp", "regr_slope", "regr_r2", "regr_avgy", "regr_sxx", "regr_count"];
    let calls = calls.map(|name| format!("round({name}(y, x)::numeric, 3)")).join(", ");
    for setting in ["on", "off"] {
        let sql = format!("SET star.use_indexes = {setting}; SELECT {calls} FROM s GROUP BY part ORDER BY part");
        assert_eq!(client.rows(&sql).await, ["0.416|1.093|0.530|0.173|1.935|6387.097|3100.000"; 2]);
    }
}
