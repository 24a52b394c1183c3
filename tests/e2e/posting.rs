//! Rows in by POST, and messages out by server-sent events and `stardb listen`.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::Value;

use crate::server::{Server, stardb};

const JSON: &str = "application/json";

fn gzipped(text: &[u8]) -> Vec<u8> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text).unwrap();
    gzip.finish().unwrap()
}

#[tokio::test]
async fn posted_rows_are_durable_and_all_or_nothing() {
    let mut server = Server::start(&["--http=127.0.0.1:0"]);
    let setup = "CREATE STREAM s (time timestamptz, van int CHECK (van > 0), tags jsonb, loc geometry(Point, 4326));
        CREATE USER acme PASSWORD 'x' RESTRICTED; CREATE USER idle PASSWORD 'x' RESTRICTED; GRANT INSERT ON s TO acme;
        ALTER STREAM s ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON s USING (van = 5)";
    server.connect().await.rows(setup).await;
    let lines = "{\"van\": 3, \"loc\": \"POINT(3 4)\"}\n{\"van\": 4, \"other\": 1}";
    for (path, login, media_type, body, rows) in [
        ("", "star:", JSON, r#"{"van": 1, "tags": [{"a": 1}], "lon": 1, "lat": 2, "time": 1709557500}"#.into(), 1),
        (
            "?timezone=Asia/Tokyo&date_order=dmy",
            "star:",
            "text/csv; charset=utf-8",
            "Van;Time\r\n2;03/04/2024 9:00\r\n".into(),
            1,
        ),
        ("", "star:", "application/x-ndjson", gzipped(lines.as_bytes()), 2),
        ("", "acme:x", JSON, "[{\"van\": 5},\n {\"van\":\n\"5\"}]".into(), 2),
        ("", "star:", JSON, "[]".into(), 0),
    ] {
        assert_eq!(
            server.post(&format!("/streams/s{path}"), login, media_type, body),
            (200, format!("{{\"rows\": {rows}}}\n"))
        );
    }
    for (path, login, media_type, body, status, words) in [
        ("s", "star:", JSON, r#"[{"van": 6}, {"van": "x"}]"#.into(), 400, "item 2"),
        ("s", "star:", "text/csv", "van\n6\n\n-1\n".into(), 400, "line 4: new row"),
        ("s", "star:", JSON, r#"[{"van": 6}, {"van""#.into(), 400, "22P04"),
        ("s", "star:", JSON, r#"{"bus": 6}"#.into(), 400, "none of the columns"),
        ("s", "star:", "text/plain", "van\n6\n".into(), 400, "content type"),
        ("s?zone=UTC", "star:", JSON, "[]".into(), 400, "22023"),
        ("s", "star:", JSON, gzipped(&[b' '; 1 << 20]).repeat(65), 400, "54000"),
        ("t", "star:", JSON, "[]".into(), 404, "42P01"),
        ("s", "acme:x", JSON, r#"{"van": 6}"#.into(), 403, "42501"),
        ("s", "idle:x", JSON, r#"{"van": 5}"#.into(), 403, "42501"),
        ("s", "acme:y", JSON, r#"{"van": 5}"#.into(), 401, "28P01"),
    ] {
        let answer = server.post(&format!("/streams/{path}"), login, media_type, body);
        assert!(answer.0 == status && answer.1.contains(words), "{words}: {answer:?}");
    }
    server.crash();
    let sql = "SELECT van, CASE WHEN time < '2025-01-01' THEN time END, tags, ST_AsText(loc) FROM s ORDER BY 1";
    assert_eq!(
        server.connect().await.rows(sql).await,
        [
            r#"1|2024-03-04 13:05:00+00|[{"a": 1}]|POINT(1 2)"#,
            "2|2024-04-03 00:00:00+00|NULL|NULL",
            "3|NULL|NULL|POINT(3 4)",
            "4|NULL|NULL|NULL",
            "5|NULL|NULL|NULL",
            "5|NULL|NULL|NULL"
        ]
    );
}

/// A message's seq, and how many rows it has.
fn summary(line: &str) -> (u64, usize) {
    let message: Value = serde_json::from_str(line).unwrap();
    assert!(message["op"] == "dropped" || message["parts"] == 1, "{line}");
    (message["seq"].as_u64().unwrap(), message["rows"].as_array().map_or(0, Vec::len))
}

const QUERY: &str = "CREATE STREAM s (n int); CREATE CONTINUOUS QUERY q AS SELECT Istream(n) FROM s";

#[tokio::test]
async fn each_object_is_read_by_itself() {
    let server = Server::start(&["--in-memory", "--http=127.0.0.1:0"]);
    let client = server.connect().await;
    let columns = "time timestamptz, n int, speed float8, loc geometry(Point, 4326)";
    client.rows(&format!("CREATE STREAM s ({columns}); CREATE STREAM keyed ({columns}, UNIQUE (n, time))")).await;
    let good = r#"[{"n": 1, "ts": 1709557500, "speed": "1.234", "position": "52.5,13.4"},
        {"n": 2, "ts": 1709557500000, "speed": "1,5", "position": "-122.4,37.7"},
        {"n": 3, "created_at": 1709550000, "tst": 1709557500, "lat": 1, "lon": 2},
        {"n": 4, "serviced": "2020-03-01", "seen": "2024-03-04T13:05:00Z"}, {"n": 5, "time": null, "born": "1990-01-01"},
        {"updated": 1709557500, "data": {"vans": [{"n": 6}, {"n": 7}]}}, {"vans": []},
        {"type": "FeatureCollection", "features": [{"type": "Feature", "properties": {"n": 8}, "geometry": {"type": "Point", "coordinates": [3, 4]}}]}]"#;
    assert_eq!(server.post("/streams/s", "star:", JSON, good), (200, "{\"rows\": 8}\n".to_owned()));
    assert_eq!(
        client
            .rows("SELECT n, CASE WHEN time < '2025-01-01' THEN time END, speed, ST_AsText(loc) FROM s ORDER BY n")
            .await,
        [
            "1|2024-03-04 13:05:00+00|1.234|POINT(13.4 52.5)",
            "2|2024-03-04 13:05:00+00|1.5|POINT(-122.4 37.7)",
            "3|2024-03-04 13:05:00+00|NULL|POINT(2 1)",
            "4|2024-03-04 13:05:00+00|NULL|NULL",
            "5|NULL|NULL|NULL",
            "6|NULL|NULL|NULL",
            "7|NULL|NULL|NULL",
            "8|NULL|NULL|POINT(3 4)"
        ]
    );
    for (stream, body, words) in [
        ("s", r#"{"n": 1, "ts": 0}"#, "neither a date"),
        ("s", r#"{"n": 1, "lat": "abc", "lon": 1}"#, "not a number"),
        ("s", r#"[{"n": 1, "time": "13/02/2027 10:00"}, {"n": 1, "time": "01/02/2027 10:00"}]"#, "--date-order"),
        ("s", r#"{"_type": "lwt", "tst": 1709557500}"#, "none of the columns"),
        ("keyed", r#"{"n": 1}"#, "it has no time"),
    ] {
        let answer = server.post(&format!("/streams/{stream}"), "star:", JSON, body);
        assert!(answer.0 == 400 && answer.1.contains(words), "{words}: {answer:?}");
    }
}

#[tokio::test]
async fn events_are_whole_messages_and_resume() {
    let server = Server::start(&["--in-memory", "--http=127.0.0.1:0"]);
    let client = server.connect().await;
    client.rows(&format!("{QUERY}; CREATE USER idle PASSWORD 'x' RESTRICTED")).await;
    let open = |lines: &str| {
        let mut lines =
            BufReader::new(server.send("GET /queries/q/events", "star:", lines, b"")).lines().map(Result::unwrap);
        let id = lines.find_map(|line| line.strip_prefix("id: ")?.parse::<u64>().ok()).unwrap();
        (id, lines.filter_map(|line| line.strip_prefix("data: ").map(summary)))
    };
    let (start, mut events) = open("");
    client.rows("NOTIFY q, '{\"seq\": 99, \"op\": \"istream\"}'").await;
    for (seq, rows) in (start + 1..).zip([1, 3000, 2]) {
        client.rows(&format!("INSERT INTO s SELECT generate_series(1, {rows})")).await;
        assert_eq!(events.next(), Some((seq, rows)));
    }
    let (_, resumed) = open(&format!("Last-Event-ID: {}\r\n", start + 1));
    for (path, login, status) in
        [("q/events", "idle:x", 403), ("s/events", "star:", 404), ("q/events?after=99", "star:", 400)]
    {
        assert_eq!(server.get(&format!("/queries/{path}"), login).0, status, "{path}");
    }
    client.rows("DROP CONTINUOUS QUERY q").await;
    assert_eq!(Vec::from_iter(resumed.map(|(_, rows)| rows)), [3000, 2, 0]);
}

#[tokio::test]
async fn listen_misses_nothing_across_lost_connections() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    client.rows(QUERY).await;
    let mut command = stardb();
    command.args(["listen", "q", "--after", "0", "--port", &server.port.to_string()]);
    let mut listener = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut printed = BufReader::new(listener.stdout.take().unwrap())
        .lines()
        .map(|line| summary(&line.unwrap()).1)
        .filter(|rows| *rows > 0);
    for rows in [1, 3000, 2] {
        client.rows(&format!("INSERT INTO s SELECT generate_series(1, {rows})")).await;
        assert_eq!(printed.next(), Some(rows));
        let others = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid()";
        if rows != 2 {
            assert_eq!(client.rows(others).await, ["t"]);
        }
    }
    client.rows("DROP CONTINUOUS QUERY q").await;
    assert_eq!(printed.next(), None);
    assert!(listener.wait().unwrap().success());
}
