//! The extended protocol as a driver uses it: inferred types, binary values, portals, pipelines.

use std::time::{Duration, SystemTime};

use futures::TryStreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

use crate::server::{PATIENCE, Server, sqlstate};

/// A value of any type in its binary form.
#[derive(Debug, PartialEq)]
struct Raw(Vec<u8>);

impl FromSql<'_> for Raw {
    fn from_sql(_: &Type, bytes: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(bytes.to_vec()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for Raw {
    fn to_sql(&self, _: &Type, out: &mut bytes::BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

const PINGS: &str = "CREATE STREAM pings (time timestamptz, loc geometry(Point, 4326), text text, n int, fare float8)";

#[tokio::test]
async fn parameter_types_are_inferred_everywhere() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    client.rows(&format!("{PINGS}; CREATE TABLE t (id int8 PRIMARY KEY, tags text[])")).await;
    for (sql, expected) in [
        (
            "INSERT INTO pings VALUES ($1, ST_SetSRID(ST_MakePoint($2, $3), 4326), $4, $5, $6)",
            "timestamptz float8 float8 text int4 float8",
        ),
        ("INSERT INTO pings (time, n) SELECT $1, n + $2 FROM pings", "timestamptz int4"),
        (
            "SELECT TopK($1) FROM pings WHERE loc INSIDE $2 AND text CONTAINS $3 AND time AFTER $4",
            "int4 geometry text timestamptz",
        ),
        (
            "SELECT * FROM pings WHERE n = ANY($1) AND loc INSIDE circle($2, $3, $4) LIMIT $5",
            "_int4 float8 float8 float8 int8",
        ),
        (
            "SELECT 1 FROM pings WHERE n IN ($1, $2) AND fare BETWEEN $3 AND $4 AND text LIKE $5 AND $6",
            "int4 int4 float8 float8 text bool",
        ),
        (
            "SELECT $1::uuid, coalesce(fare, $2), CASE WHEN $3 THEN n ELSE $4 END, time + $5, lower($6), $7 FROM pings",
            "uuid float8 bool int4 interval text text",
        ),
        ("UPDATE t SET tags = $1 WHERE id = $2 RETURNING id + $3", "_text int8 int8"),
        ("INSERT INTO t VALUES ($1) ON CONFLICT (id) DO UPDATE SET tags = $2", "int8 _text"),
        ("DELETE FROM t WHERE id IN (SELECT n FROM pings WHERE fare > $1)", "float8"),
    ] {
        let statement = client.prepare(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        assert_eq!(statement.params().iter().map(Type::name).collect::<Vec<_>>().join(" "), expected, "{sql}");
    }
}

#[tokio::test]
async fn every_type_travels_in_binary() {
    let mut server = Server::with_manual_clock();
    let client = server.connect().await;
    let cases = [
        ("bool", "t", "01"),
        ("int2", "-2", "fffe"),
        ("int4", "70000", "00011170"),
        ("int8", "-1", "ffffffffffffffff"),
        ("float4", "1.5", "3fc00000"),
        ("float8", "-0.5", "bfe0000000000000"),
        ("numeric(12,3)", "-12345.670", "0003000140000003000109291a2c"),
        ("numeric", "0.00001", "0001fffe0000000503e8"),
        ("text", "é", "c3a9"),
        ("varchar(3)", "ab", "6162"),
        ("bytea", "\\x00ff", "00ff"),
        ("date", "1999-12-31", "ffffffff"),
        ("timestamp", "infinity", "7fffffffffffffff"),
        ("timestamptz", "2000-01-01 00:00:01+00", "00000000000f4240"),
        ("interval", "1 mon 2 days 00:00:00.000003", "00000000000000030000000200000001"),
        ("uuid", "00000000-0000-0000-0000-0000000000ff", "000000000000000000000000000000ff"),
        ("json", "[ 1]", "5b20315d"),
        ("jsonb", "[1]", "015b315d"),
        ("int2[]", "{1,NULL}", "0000000100000001000000150000000200000001000000020001ffffffff"),
        ("geometry", "0101000000000000000000F03F0000000000000040", "0101000000000000000000f03f0000000000000040"),
        (
            "geography",
            "0101000020E6100000000000000000F03F0000000000000040",
            "0101000020e6100000000000000000f03f0000000000000040",
        ),
    ];
    for (name, text, binary) in cases {
        let bytes: Raw = client.query_one(&format!("SELECT '{text}'::{name}"), &[]).await.unwrap().get(0);
        assert_eq!(bytes.0.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), binary, "{name}");
        let back: String = client.query_one(&format!("SELECT concat($1::{name})"), &[&bytes]).await.unwrap().get(0);
        assert_eq!(back, text);
    }
    assert_eq!(sqlstate(client.query("SELECT $1::int4", &[&Raw(vec![1])]).await), "22P03");
    assert_eq!(
        sqlstate(client.query("SELECT $1::geometry", &[&Raw(vec![1, 2, 0, 0, 0, 255, 255, 255, 255])]).await),
        "22023"
    );

    // Through a stream, a binary COPY, a table and a restart.
    let columns =
        cases.iter().enumerate().map(|(index, (name, ..))| format!("c{index} {name}")).collect::<Vec<_>>().join(", ");
    let texts = cases.map(|(_, text, _)| text);
    client
        .rows(&format!("CREATE STREAM s ({columns}) WITH (time = none, location = none); CREATE TABLE t ({columns})"))
        .await;
    client.rows(&format!("INSERT INTO s VALUES ('{}'); INSERT INTO s DEFAULT VALUES", texts.join("', '"))).await;
    let pieces: Vec<_> =
        client.copy_out("COPY s TO STDOUT (FORMAT binary)").await.unwrap().try_collect().await.unwrap();
    assert_eq!(client.copy("COPY t FROM STDIN BINARY", pieces.concat()).await.unwrap(), 2);
    server.crash();
    for relation in ["s", "t"] {
        let rows = server.connect().await.rows(&format!("SELECT * FROM {relation} ORDER BY 1")).await;
        assert_eq!(rows, [texts.join("|"), cases.map(|_| "NULL").join("|")]);
    }
}

#[tokio::test]
async fn portals_suspend_and_queries_keep_their_parameters() {
    let server = Server::with_manual_clock();
    let mut client = server.connect().await;
    client.rows(PINGS).await;
    let time = SystemTime::UNIX_EPOCH + Duration::from_micros(1_710_000_000_123_456);
    let transaction = client.transaction().await.unwrap();
    let insert = transaction.prepare("INSERT INTO pings VALUES ($1, ST_Point($2, 1), $3, $4)").await.unwrap();
    let numbers: Vec<i32> = (0..300).collect();
    let pipeline = numbers.iter().map(async |n| transaction.execute(&insert, &[&time, &0.5, &"it's", n]).await);
    assert_eq!(futures::future::try_join_all(pipeline).await.unwrap().iter().sum::<u64>(), 300);
    let portal = transaction.bind("SELECT n, time FROM pings WHERE n >= $1 ORDER BY n", &[&10]).await.unwrap();
    for expected in numbers[10..].chunks(50) {
        let rows = transaction.query_portal(&portal, 50).await.unwrap();
        assert_eq!(rows.iter().map(|row| row.get(0)).collect::<Vec<i32>>(), expected);
        assert_eq!(rows[0].get::<_, SystemTime>(1), time);
    }
    transaction.commit().await.unwrap();

    assert_eq!(
        client.query_one("SELECT Count() FROM pings WHERE n < $1 SYNC 1 minute", &[&7]).await.unwrap().get::<_, i64>(0),
        7
    );
    client.rows("SELECT star.set_clock('1970-01-01 00:01Z')").await;
    assert!(client.notification().await.1.ends_with(r#""rows":[{"count":7}]}"#));

    let all = client.prepare("SELECT * FROM pings").await.unwrap();
    client.rows("ALTER STREAM pings ADD COLUMN more int").await;
    assert_eq!(sqlstate(client.query(&all, &[]).await), "0A000");
}

/// Sends raw messages, and returns the kinds of the replies with each error's SQLSTATE.
pub async fn converse(port: u16, messages: &[(u8, &[u8])]) -> String {
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let framed = messages
        .iter()
        .copied()
        .chain([(b'X', &[][..])])
        .flat_map(|(kind, body)| [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat());
    socket
        .write_all(&b"\0\0\0\x13\0\x03\0\0user\0star\0\0".iter().copied().chain(framed).collect::<Vec<_>>())
        .await
        .unwrap();
    let mut replies = Vec::new();
    let mut kinds = String::new();
    tokio::time::timeout(PATIENCE, socket.read_to_end(&mut replies)).await.unwrap().unwrap();
    let mut rest = replies.as_slice();
    while let Some((&[kind, a, b, c, d], _)) = rest.split_first_chunk() {
        let (message, later) = rest.split_at(1 + u32::from_be_bytes([a, b, c, d]) as usize);
        kinds.push(kind.into());
        if kind == b'E' {
            kinds += &format!(
                "({})",
                &String::from_utf8_lossy(
                    message.split(|byte| *byte == 0).find(|field| field.starts_with(b"C")).unwrap()
                )[1..]
            );
        }
        rest = later;
    }
    kinds.split_once('Z').unwrap().1.to_owned()
}

#[tokio::test]
async fn a_pipeline_is_one_transaction_and_bad_messages_are_refused() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    client.rows(PINGS).await;
    let bind = (b'B', &[0; 8][..]);
    let execute = (b'E', &[0; 5][..]);
    let sync = (b'S', &[][..]);
    let insert = (b'P', &b"\0INSERT INTO pings (n) VALUES (1)\0\0\0"[..]);
    let failing = (b'P', &b"\0SELECT 1/0\0\0\0"[..]);
    let pipeline = [insert, bind, execute, bind, execute, failing, bind, execute, insert, bind, execute, sync];
    assert_eq!(converse(server.port, &pipeline).await, "12C2C12E(22012)Z");
    assert_eq!(converse(server.port, &[insert, bind, execute]).await, "");
    assert_eq!(converse(server.port, &[(b'P', b"\0;;;\0\0\0"), bind, execute, sync]).await, "12IZ");
    assert_eq!(converse(server.port, &[(b'Q', b"INSERT INTO pings (text) VALUES ('\xE9')\0")]).await, "E(22021)Z");
    assert_eq!(converse(server.port, &[(b'P', b"\0SELECT $1\0\0\0"), bind, execute, sync]).await, "12E(42P02)Z");
    assert_eq!(converse(server.port, &[(b'?', b"")]).await, "E(08P01)");
    assert_eq!(client.rows("SELECT Count() FROM pings").await, ["0"]);
}

#[tokio::test]
async fn deep_statements_are_answered_or_refused() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    let chain = |link: &str, count: usize| format!("SELECT 1{}", link.repeat(count));
    assert_eq!(client.rows(&chain(" + 1", 300)).await, ["301"]);
    assert_eq!(client.rows(&(chain(" = 0 OR 1", 1500) + " = 1")).await, ["t"]);
    for sql in [
        chain(" + 1", 100_000),
        chain("::int", 100_000),
        chain(" UNION SELECT 1", 100_000),
        format!("SELECT {}1{}", "(".repeat(5000), ")".repeat(5000)),
    ] {
        assert_eq!(sqlstate(client.try_rows(&sql).await), "54001");
    }
    for (opening, closing, name) in [("[", "]", "jsonb"), ("GEOMETRYCOLLECTION(", ")", "geometry")] {
        assert_eq!(
            sqlstate(
                client
                    .try_rows(&format!("SELECT '{}{}'::{name}", opening.repeat(20_000), closing.repeat(20_000)))
                    .await
            ),
            "54000"
        );
    }
}
