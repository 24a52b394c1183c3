//! COPY with `FORMAT parquet`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, Date32Array, RecordBatch, StringArray, StructArray, UInt64Array};
use bytes::Bytes;
use futures::TryStreamExt;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::metadata::KeyValue;
use serde_json::{Value, json};

use crate::server::{Client, Server, sqlstate};

async fn file_of(client: &Client, query: &str) -> Result<Bytes, tokio_postgres::Error> {
    let pieces = client.copy_out(&format!("COPY ({query}) TO STDOUT (FORMAT parquet)")).await?;
    Ok(pieces.try_collect::<Vec<_>>().await?.concat().into())
}

fn written(columns: Vec<(&str, ArrayRef)>, geo: Option<Value>) -> Bytes {
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    if let Some(geo) = geo {
        writer.append_key_value_metadata(KeyValue::new("geo".to_owned(), geo.to_string()));
    }
    writer.into_inner().unwrap().into()
}

fn point_wkb() -> Vec<u8> {
    [&[1, 1, 0, 0, 0][..], &1.0_f64.to_le_bytes(), &2.0_f64.to_le_bytes()].concat()
}

#[tokio::test]
async fn every_type_comes_back_as_it_went() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    let columns =
        "(a bool, b int2, c int, d int8, e real, f float8, g numeric, h numeric(7, 2), i text, j varchar(3), k bytea,
        l date, m time, n timestamp, o timestamptz, p interval, q uuid, r json, s jsonb, t int[], u text[], v uuid[],
        w geometry(Point, 4326), x geography, y geometry, z geometry(LineStringZ, 3857))";
    client.rows(&format!("CREATE TABLE one {columns}; CREATE TABLE two {columns}; SET TimeZone = 'Asia/Tokyo'")).await;
    let rows = r#"INSERT INTO one SELECT true, 1, n, -9223372036854775807, 0.1, 'NaN', 1 / 8.0, 12345.67, 'é' || n, 'abc', '\x00ff',
        '0044-03-15 BC', '24:00', '2024-03-04 01:02:03.456789', 'infinity', '1 year -2 days 0.5 s', md5(n::text)::uuid, '{"a":  1}', '[1, null]',
        '{1,NULL}', '{"a,b"}', ARRAY[md5('')::uuid], ST_Point(n / 1000.0, 2, 4326), 'POLYGON((0 0,1 0,1 1,0 0))', 'POINT EMPTY',
        'SRID=3857;LINESTRING(1 2 3,4 5 6)' FROM generate_series(1, 20000) n; INSERT INTO one (c) VALUES (0)"#;
    client.rows(rows).await;
    let file = file_of(&client, "SELECT * FROM one").await.unwrap();
    assert_eq!(client.copy("COPY two FROM STDIN (FORMAT parquet)", file).await.unwrap(), 20_001);
    assert_eq!(client.rows("SELECT * FROM two ORDER BY c").await, client.rows("SELECT * FROM one ORDER BY c").await);
    let empty = file_of(&client, "SELECT * FROM one WHERE false").await.unwrap();
    assert_eq!(client.copy("COPY two FROM STDIN (FORMAT parquet)", empty).await.unwrap(), 0);
}

#[tokio::test]
async fn a_file_is_geoparquet() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    let query = "SELECT 7 AS n, ST_Point(1, 2, 4326) AS a, ST_Point(1, 2, 4326)::geography AS b, ST_Point(1, 2) AS c";
    let reader = ParquetRecordBatchReaderBuilder::try_new(file_of(&client, query).await.unwrap()).unwrap();
    let pair = &reader.metadata().file_metadata().key_value_metadata().unwrap()[0];
    let columns = json!({
        "a": {"encoding": "WKB", "geometry_types": []},
        "b": {"encoding": "WKB", "geometry_types": [], "edges": "spherical"},
        "c": {"encoding": "WKB", "geometry_types": [], "crs": null},
    });
    assert_eq!(
        (pair.key.as_str(), pair.value.as_ref().unwrap().parse::<Value>().unwrap()),
        ("geo", json!({"version": "1.1.0", "primary_column": "a", "columns": columns}))
    );
    let rows = reader.build().unwrap().next().unwrap().unwrap();
    assert_eq!(rows.column(1).as_binary::<i32>().value(0), point_wkb());

    client.rows("CREATE STREAM s (time timestamptz)").await;
    for (query, code) in [
        ("SELECT 1, 2", "42701"),
        ("SELECT ST_Point(1, 2, n) FROM (VALUES (4326), (3857)) v (n)", "22023"),
        ("SELECT count(*) FROM s SYNC 1 second", "0A000"),
    ] {
        assert_eq!(sqlstate(file_of(&client, query).await), code, "{query}");
    }
}

#[tokio::test]
async fn the_files_of_others_are_read_by_name() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    client
        .rows("CREATE TABLE t (id numeric, van int DEFAULT 9, tags jsonb, day date, loc geometry(Point, 4326))")
        .await;
    let texts = |values: &[&str]| Arc::new(StringArray::from(values.to_vec())) as ArrayRef;
    let parts = || Arc::new(StructArray::try_from(vec![("xmin", texts(&["a"]))]).unwrap()) as ArrayRef;
    let shapes = || Arc::new(BinaryArray::from_iter_values([point_wkb()])) as ArrayRef;
    let geo = |crs: Value| {
        let column = json!({"encoding": "WKB", "crs": crs, "covering": {"bbox": {"xmin": ["bbox", "xmin"]}}});
        Some(json!({"primary_column": "geometry", "columns": {"geometry": column}}))
    };
    let ids = Arc::new(UInt64Array::from(vec![u64::MAX]));
    let file = written(
        vec![("geometry", shapes()), ("Tags", parts()), ("bbox", parts()), ("id", ids)],
        geo(json!({"id": {"authority": "EPSG", "code": 4326}})),
    );
    let plain = written(vec![("other", texts(&["x"])), ("van", texts(&["5"]))], None);
    let unnamed = written(vec![("a", texts(&["1"])), ("b", texts(&["2"]))], None);
    for (list, file) in [("", &file), ("(van)", &plain), ("(id, van)", &unnamed)] {
        assert_eq!(client.copy(&format!("COPY t {list} FROM STDIN (FORMAT parquet)"), file.clone()).await.unwrap(), 1);
    }
    let days = |days: i32| Arc::new(Date32Array::from(vec![days])) as ArrayRef;
    for (list, file, code) in [
        ("", plain.clone(), "42703"),
        ("(day)", plain, "42703"),
        ("", written(vec![("van", texts(&["1", "x"]))], None), "22P02"),
        ("", written(vec![("van", texts(&["\0"]))], None), "22021"),
        ("", written(vec![("van", days(1))], None), "42804"),
        ("", written(vec![("day", days(i32::MAX - 1))], None), "22008"),
        ("", written(vec![("geometry", shapes())], geo(json!("EPSG:3857"))), "22023"),
        ("", written(vec![("geometry", shapes())], geo(json!({"name": "Mine"}))), "0A000"),
        ("", file.slice(..file.len() - 1), "22P04"),
        ("", Bytes::from_static(b"van\n1\n"), "22P04"),
        ("", Bytes::new(), "22P04"),
    ] {
        assert_eq!(sqlstate(client.copy(&format!("COPY t {list} FROM STDIN (FORMAT parquet)"), file).await), code);
    }
    assert_eq!(
        client.rows("SELECT id, van, tags, ST_AsEWKT(loc) FROM t ORDER BY van").await,
        ["1|2|NULL|NULL", "NULL|5|NULL|NULL", r#"18446744073709551615|9|{"xmin": "a"}|SRID=4326;POINT(1 2)"#]
    );
}
