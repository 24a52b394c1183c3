//! `stardb load`, on one set of rows saved in many ways.

use std::io::Write;
use std::process::Stdio;

use flate2::write::GzEncoder;

use crate::server::{Client, PATIENCE, Server, stardb};

const CLEAN: &str = "When,Longitude,Latitude,Fare Total,ZIP,Badge,Note\n\
    2024-03-04 08:05:00,-73.981,40.752,1234.5,10001,007,Café queue\n\
    2024-03-13 17:30:00,-73.9,40.7,NA,10002,12,\"two\nlines, \"\"quoted\"\" \\N\"\n\
    2024-03-05 00:00:00,,,0.25,10003,8,NA\n";
const ROWS: [&str; 3] = [
    "2024-03-04 13:05:00+00|POINT(-73.981 40.752)|1234.5|10001|007|Café queue",
    "2024-03-05 05:00:00+00|NULL|0.25|10003|8|NULL",
    "2024-03-13 21:30:00+00|POINT(-73.9 40.7)|NULL|10002|12|two\nlines, \"quoted\" \\N",
];

/// Loads standard input into `t`, and gives what was printed.
pub fn load(server: &Server, bytes: impl AsRef<[u8]>, flags: &str) -> Result<String, String> {
    let mut command = stardb();
    command.args(["load", "-", "--into", "t", "--host", "127.0.0.1", "--port", &server.port.to_string()]);
    command.args(flags.split_whitespace()).current_dir(&server.folder);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(bytes.as_ref()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub async fn started() -> (Server, Client) {
    let server = Server::start(&["--in-memory"]);
    let client = server.connect().await;
    (server, client)
}

fn with_times(times: [&str; 3]) -> String {
    let clean = ["2024-03-04 08:05:00", "2024-03-13 17:30:00", "2024-03-05 00:00:00"];
    clean.iter().zip(times).fold(CLEAN.to_owned(), |text, (old, new)| text.replace(old, new))
}

#[tokio::test]
async fn a_file_gives_the_same_rows_however_it_is_saved() {
    let (server, client) = started().await;
    let mut gzip = GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(CLEAN.as_bytes()).unwrap();
    let separated = |mark: &str| CLEAN.replace(',', mark).replace(&format!("lines{mark}"), "lines,");
    let lines = r#"{"when": 1709557500, "lng": -73.981, "lat": 40.752, "fareTotal": 1234.5, "zip": "10001", "badge": "007", "note": "Café queue"}

        {"when": 1710365400, "lng": -73.9, "lat": 40.7, "zip": "10002", "badge": "12", "note": "two\nlines, \"quoted\" \\N"}
        {"note": null, "when": 1709614800, "fareTotal": 0.25, "zip": "10003", "badge": "8"}"#
        .replace("when", "timestamp");
    let features: Vec<_> = (lines.lines().filter(|line| !line.is_empty()))
        .zip([
            r#"{"type": "Point", "coordinates": [-73.981, 40.752]}"#,
            r#"{"type": "Point", "coordinates": [-73.9, 40.7]}"#,
            "null",
        ])
        .map(|(row, shape)| format!(r#"{{"geometry": {shape}, "type": "Feature", "properties": {row}}}"#))
        .collect();
    let texts = [
        CLEAN.to_owned(),
        separated("\t"),
        CLEAN.replace(',', ", ").replace(", \"", ",\"").replace("lines,\"", "lines, \"").replace("lines,  ", "lines, "),
        separated(";").replace('.', ",").replace("1234,5", "1.234,5"),
        CLEAN.replace("1234.5", "\"1,234.50\""),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r").trim_end().to_owned(),
        format!("Trips, March,,,,,\n,,,,,,\n\n{}\n,,,,,,\n", CLEAN.replace("queue\n", "queue\n\n")),
        format!("Trips of March\n{}", separated(";")),
        CLEAN.replace("Longitude,Latitude,Fare Total", " LONGITUDE , LATITUDE,FARE_TOTAL"),
        with_times(["3/4/24 8:05 AM", "3/13/24 5:30 PM", "3/5/24 12:00 AM"]),
        with_times(["04.03.2024 08:05", "13.03.2024 17:30", "05.03.2024 00:00"]),
        with_times(["4 Mar 2024 08:05", "\"March 13, 2024 17:30\"", "2024-03-05T05:00:00Z"]),
        with_times(["04/03/2024,8:05", "13/03/2024,17:30", "05/03/2024,0:00"]).replace("When", "Day,Time"),
        with_times(["2024,3,4,8,5", "2024,3,13,17,30", "2024,3,5,0,0"]).replace("When", "year,month,day,hour,minute"),
        with_times(["1709557500000", "1710365400000", "1709614800000"]).replace("When", "ts"),
        with_times(["202403040805", "202403131730", "202403050000"]).replace("When", "DateTime"),
        CLEAN
            .replace("Longitude,Latitude", "wkt")
            .replace("-73.981,40.752", "POINT(-73.981 40.752)")
            .replace("-73.9,40.7", "POINT (-73.9 40.7)")
            .replace(",,,", ",,"),
        format!("{{\"features\": [{}],\n\"type\": \"FeatureCollection\"}}", features.join(",")),
        features.join("\n"),
        format!("{{\"tags\": [{{}}], \"data\": {{\"n\": 3, \"trips\": [{}]}}}}", features.join(",")),
        CLEAN.replace("-73.981,40.752", "73.981 W,N40.752").replace("-73.9,40.7", "73°54'W,40° 42' N"),
        CLEAN
            .replace("Longitude,Latitude", "lon,EW,lat,NS")
            .replace("-73.981,40.752", "73.981,W,40.752,N")
            .replace("-73.9,40.7", "73.9,west,40.7,n")
            .replace(",,,", ",,,,,"),
        CLEAN
            .replace("Longitude,Latitude", "Position")
            .replace("-73.981,40.752", "\"40.752, -73.981\"")
            .replace("-73.9,40.7", "\"(40.7,-73.9)\"")
            .replace(",,,", ",,"),
        CLEAN
            .replace("Longitude,Latitude", "longitudeE7,latitudeE7")
            .replace("-73.981,40.752", "-739810000,407520000")
            .replace("-73.9,40.7", "-739000000,407000000"),
        with_times([
            "Mon Mar 04 2024 08:05:00 GMT-0500 (Eastern Standard Time)",
            "Wed Mar 13 2024 23:30:00 GMT+0200",
            "Tue Mar 05 05:00:00 +0000 2024",
        ]),
        lines
            .replace("\"lng\"", "\"fix\": {\"lng\"")
            .replace(", \"fareTotal\": 1", "}, \"fareTotal\": 1")
            .replace("40.7, ", "40.7}, "),
        lines,
    ];
    let encoded = [
        (gzip.finish().unwrap(), ""),
        (CLEAN.split_once('\n').unwrap().1.into(), "--columns when,lon,lat,fare_total,zip,badge,note"),
        (CLEAN.into(), "--follow"),
        (CLEAN.chars().map(|letter| letter as u8).collect(), "--encoding latin1"),
        (format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect(), ""),
    ];
    for (bytes, flags) in texts.map(|text| (text.into_bytes(), "")).into_iter().chain(encoded) {
        let shown = String::from_utf8_lossy(&bytes);
        let printed = load(&server, &bytes, &format!("--timezone America/New_York {flags}"));
        assert!(printed.as_ref().is_ok_and(|text| text.contains("America/New_York")), "{shown}\n{printed:?}");
        let sql =
            "SELECT time, ST_AsText(loc), fare_total + 0, zip || '', badge, note FROM t ORDER BY 1; DROP STREAM t";
        assert_eq!(client.rows(sql).await, ROWS, "{shown}");
    }
}

#[tokio::test]
async fn a_doubt_or_a_bad_row_is_named_and_nothing_is_loaded() {
    let (server, client) = started().await;
    for (text, message) in [
        (with_times(["3/4/24 8:05", "3/12/24 17:30", "3/5/24 0:00"]), "--date-order"),
        (with_times(["3/14/24 8:05", "13/3/24 17:30", "3/5/24 0:00"]), "1 with the day first"),
        (with_times(["24/03/04 8:05", "24/03/13 17:30", "24/03/05 0:00"]), "a year of two digits"),
        ("time;size\n2024-03-04;1.234\n".to_owned(), "--decimal"),
        (
            CLEAN.replace("03-05 00", "02-30 00").replace('\n', "\r\n"),
            "line 5, column \"When\", value \"2024-02-30 00:00:00\"",
        ),
        (CLEAN.replace(",,,", ",west,40,"), "line 5, column \"Longitude\", value \"west\""),
        (format!("{CLEAN}\nTotal,3\n"), "line 7: it has 2 cells"),
        (CLEAN.replace("8,NA", "8,\"open"), "line 5 opens a quote"),
        ("lon,lat\n35.6,139.7\n".to_owned(), "--lon lat --lat lon"),
        ("x,y\n987654.5,201234.5\n".to_owned(), "projected"),
        ("name,wkt\na,POINT(987654 201234)\n".to_owned(), "projected"),
        (CLEAN.split_once('\n').unwrap().1.to_owned(), "no header"),
        ("{\"a\": 1}\n{\"a\": \n".to_owned(), "line 2: it is not a JSON object"),
        ("lon,lat\n73.9 N,40.7 W\n".to_owned(), "other axis"),
        ("SQLite format 3\0".to_owned(), "GeoPackage"),
        ("<?xml version=\"1.0\"?>\n<kml>\n</kml>".to_owned(), "KML"),
        ("a,b\n".to_owned(), "no rows"),
        ("\n".to_owned(), "empty"),
    ] {
        let outcome = load(&server, &text, "");
        assert!(outcome.as_ref().is_err_and(|error| error.contains(message)), "{text}\n{outcome:?}");
        assert_eq!(client.rows("SELECT count(*) FROM pg_class WHERE relname = 't'").await, ["0"]);
    }
    assert!(load(&server, b"a,b\ncaf\xe9,1\n", "").unwrap_err().contains("--encoding"));
    assert!(load(&server, "lon,lat\n40.7,-73.9\n", "").unwrap().contains("swapped"));
}

#[tokio::test]
async fn codes_stay_as_they_are_written() {
    let (server, client) = started().await;
    let text = "id,big,tel,build,country,sizes,\"a\"\"); DROP\",n\n1E5,12345678901234567890,+4930123,1.2.10,NA,\"1,2\",x,1.5\n\
        2E3,1,+4930124,1.3.11,DE,\"3,4\",y,2\n";
    load(&server, text, "").unwrap();
    assert_eq!(client.rows("SELECT * FROM t LIMIT 1").await, ["1E5|12345678901234567890|+4930123|1.2.10|NA|1,2|x|1.5"]);
}

#[tokio::test]
async fn an_existing_stream_takes_the_columns_that_it_has_and_bad_rows_are_kept() {
    let (server, client) = started().await;
    let create = "CREATE STREAM t (seen timestamptz, longitude float8, latitude float8, badge int2, note varchar(10), \
        loc geometry(Point, 4326) GENERATED ALWAYS AS (ST_Point(longitude, latitude, 4326)))";
    client.rows(create).await;
    let printed = load(&server, CLEAN, "--rejects bad.jsonl").unwrap();
    assert!(
        printed.contains("fare_total, zip") && printed.contains("Loaded 2 rows into t, and set 1 aside"),
        "{printed}"
    );
    let rows = client.rows("SELECT seen, badge, ST_X(loc) FROM t ORDER BY 1").await;
    assert_eq!(rows, ["2024-03-04 08:05:00+00|7|-73.981", "2024-03-05 00:00:00+00|8|NULL"]);
    let kept: serde_json::Value =
        serde_json::from_slice(&std::fs::read(server.folder.path().join("bad.jsonl")).unwrap()).unwrap();
    assert_eq!(kept["Badge"], "12");
    assert!(kept["_rejected"].as_str().unwrap().starts_with("line 3, column \"Note\""), "{kept}");
}

#[tokio::test]
async fn a_replay_is_in_time_order_and_starts_now() {
    let (server, client) = started().await;
    let text = "n,time\n3,2020-01-01 00:01:00\n1,2020-01-01 00:00:00\n2,2020-01-01 00:00:30\n";
    let before = client.rows("SELECT now()").await.remove(0);
    load(&server, text, "--replay 60").unwrap();
    let sql = format!("SELECT n, time - min(time) OVER (), time BETWEEN '{before}' AND now() FROM t ORDER BY time");
    assert_eq!(client.rows(&sql).await, ["1|00:00:00|t", "2|00:00:00.5|t", "3|00:00:01|t"]);
    assert_eq!(client.rows("SELECT n FROM t [ROWS 1]").await, ["3"]);
}

#[tokio::test]
async fn geojson_keeps_its_heights_and_is_transformed_from_another_crs() {
    let file = |crs: &str, second: &str| {
        let feature = |position: &str| {
            format!(
                r#"{{"type": "Feature", "properties": {{"time": "2024-01-01 10:00"}}, "geometry": {{"type": "Point", "coordinates": [{position}]}}}}"#
            )
        };
        format!(
            r#"{{"type": "FeatureCollection", "features": [{}, {}], "crs": {{"type": "name", "properties": {{"name": "{crs}"}}}}}}"#,
            feature("1, 2, 3"),
            feature(second)
        )
    };
    for (second, stored) in [("4, 5, 6", "SRID=4326;POINT(4 5 6)"), ("4, 5", "SRID=4326;POINT(4 5)")] {
        let (server, client) = started().await;
        assert!(load(&server, file("EPSG:3857", "1113194.9079327357, 0"), "").unwrap().contains("EPSG:3857"));
        assert_eq!(
            client.rows("SELECT round(max(ST_X(loc))::numeric, 9), max(ST_Z(loc)) FROM t; DROP STREAM t").await,
            ["10.000000000|3"]
        );
        load(&server, file("urn:ogc:def:crs:OGC:1.3:CRS84", second), "").unwrap();
        assert_eq!(client.rows("SELECT ST_AsEWKT(loc) FROM t ORDER BY 1").await, ["SRID=4326;POINT(1 2 3)", stored]);
    }
}

#[tokio::test]
async fn repeats_are_counted_and_a_broken_check_names_its_line() {
    let (server, client) = started().await;
    let columns = "(time timestamptz, n int CHECK (n > 0), note text, UNIQUE (n, time))";
    client.rows(&format!("CREATE STREAM t {columns} WITH (on_duplicate = 'ignore')")).await;
    let file = "time,n,note\n2024-03-04,1,\"two\nlines\"\n\n2024-03-04,1,again\n2024-03-04,2,b\n";
    let refused = load(&server, format!("{file}2024-03-04,-5,c\n"), "").unwrap_err();
    assert!(refused.contains("line 7: new row"), "{refused}");
    assert!(load(&server, file, "").unwrap().ends_with("Loaded 2 rows into t, passed over 1 that repeat a key.\n"));
    assert_eq!(client.rows("SELECT count(*) FROM t").await, ["2"]);
}

#[tokio::test]
async fn a_file_of_many_blocks_keeps_its_rows_and_their_numbers() {
    const COUNT: usize = 4000;
    let (server, client) = started().await;
    let note = |n: usize| format!("{}\n\"{n}\"", "é".repeat(300 + n % 97));
    // Only the last rows show that the fares have fractions, and have a member `late`.
    let fare = |n: usize| if n == COUNT { "0.5".to_owned() } else { n.to_string() };
    let time = |n: usize| if n == COUNT - 1 { "soon" } else { "2024-03-04" };
    let line = |n: usize| format!("{},{},\"{}\"\r\n", time(n), fare(n), note(n).replace('"', "\"\""));
    let object = |n: usize| {
        let late = if n == COUNT { "\"late\": true, " } else { "" };
        format!("{{{late}\"time\": \"{}\", \"fare\": {}, \"note\": {:?}}}", time(n), fare(n), note(n))
    };
    let objects = Vec::from_iter((1..=COUNT).map(object));
    for (file, place, columns) in [
        (format!("A title\r\ntime,fare,note\r\n{}", String::from_iter((1..=COUNT).map(line))), "line 7999,", "3"),
        (objects.join("\n"), "line 3999,", "4"),
        (format!("[{}]", objects.join(",\n")), "item 3999,", "4"),
    ] {
        let refused = load(&server, &file, "").unwrap_err();
        assert!(refused.contains(place), "{refused}");
        assert!(load(&server, &file, "--rejects bad").unwrap().contains("Loaded 3999 rows"));
        let whole = "note = repeat('é', 300 + fare::int % 97) || E'\\n\"' || fare || '\"'";
        assert_eq!(
            client.rows(&format!("SELECT sum(fare), count(*) FILTER (WHERE {whole}) FROM t")).await,
            ["7994001.5|3998"]
        );
        assert_eq!(
            client.rows("SELECT count(*) FROM information_schema.columns WHERE table_name = 't'").await,
            [columns]
        );
        client.rows("DROP STREAM t").await;
    }
}

#[tokio::test]
async fn what_only_looks_like_something_else_is_kept() {
    let (server, client) = started().await;
    for (text, query, expected) in [
        ("icao\n400e14\n406123\n", "min(icao)", "400e14"),
        ("country,n\nNA,1\nZA,NA\n", "count(country), count(n)", "2|1"),
        ("n\ttext\n1\t\"Late\n2\tso\"\n3\t\"Hi\" she said\n", "count(*), min(text)", "3|\"Hi\" she said"),
        ("n\ttext\n1\t\"two\nlines\"\n2\t\"a\tb\"\n", "count(*), min(text)", "2|a\tb"),
        ("lon,lat,heading\n1.5,2.5,W\n", "ST_AsText(geom)", "POINT(1.5 2.5)"),
        (r#"{"lon": 1, "lat": 2, "stops": [{"n": 1}, {"n": 2}]}"#, "count(*)", "1"),
        ("server_time,fix_time\n2024-01-02,2024-01-01\n", "time::date", "2024-01-01"),
        (
            r#"{"geo": {"type": "Point", "coordinates": [2, 1]}, "coordinates": {"type": "Point", "coordinates": [1, 2]}}"#,
            "ST_AsText(geom)",
            "POINT(1 2)",
        ),
    ] {
        load(&server, text, "").unwrap();
        let kind = if query.starts_with("time") { "STREAM" } else { "TABLE" };
        assert_eq!(client.rows(&format!("SELECT {query} FROM t; DROP {kind} t")).await, [expected], "{text}");
    }
    let printed = load(&server, "fare\n1\n2.5\n12.5x\n", "").unwrap();
    assert!(printed.contains("fare is text, because line 4 has \"12.5x\"."), "{printed}");
}

#[tokio::test]
async fn a_growing_file_is_followed_row_by_row() {
    let (server, client) = started().await;
    let mut file = std::fs::File::create(server.folder.path().join("t.csv")).unwrap();
    let mut command = stardb();
    command.args(["load", "t.csv", "--follow", "--port", &server.port.to_string()]).current_dir(&server.folder);
    let follower = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    for (more, expected) in [
        ("time,n,note\n2024-03-04,1,a\n2024-03-04,2,\"b\n", "1|a"),
        ("c\"\n2024-03-04,0.5,", "3|b\nc"),
        ("d\n", "3.5|d"),
    ] {
        file.write_all(more.as_bytes()).unwrap();
        let is_there = async {
            while client.try_rows("SELECT sum(n), max(note) FROM t").await.unwrap_or_default() != [expected] {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(PATIENCE, is_there).await.expect(expected);
    }
    file.write_all(b"2024-03-04,many,e\n").unwrap();
    let error = String::from_utf8(follower.wait_with_output().unwrap().stderr).unwrap();
    assert!(error.contains("line 6, column \"n\"") && error.contains("3 earlier rows are loaded"), "{error}");
}
