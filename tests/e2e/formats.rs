//! `stardb load` on the formats that are not text.

use std::io::{Cursor, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Float32Array, RecordBatch, StringArray, TimestampMillisecondArray};
use parquet::arrow::ArrowWriter;
use parquet::file::metadata::KeyValue;
use shapefile::{PointZ, PolygonRing, PolygonZ, dbase};
use stardb_storage::space::Shape;

use crate::load::{load, started};

fn zipped(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[tokio::test]
async fn geoparquet_is_transformed_and_keeps_its_values() {
    let (server, client) = started().await;
    let point = Shape::new(geo::Point::new(500_000.0, 0.0), 0).encode();
    let batch = RecordBatch::try_from_iter([
        ("seen", Arc::new(TimestampMillisecondArray::from(vec![1_709_557_500_250, 0]).with_timezone_utc()) as ArrayRef),
        ("van", Arc::new(StringArray::from(vec![Some("007"), None]))),
        ("speed", Arc::new(Float32Array::from(vec![0.1, 2.0]))),
        ("shape", Arc::new(BinaryArray::from(vec![Some(&point[..]), None]))),
    ]);
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.as_ref().unwrap().schema(), None).unwrap();
    writer.write(&batch.unwrap()).unwrap();
    let geo = r#"{"primary_column": "shape", "columns": {"shape": {"encoding": "WKB", "crs": {"id": {"authority": "EPSG", "code": 32633}}}}}"#;
    writer.append_key_value_metadata(KeyValue::new("geo".to_owned(), geo.to_owned()));
    load(&server, writer.into_inner().unwrap(), "--timezone Asia/Tokyo").unwrap();
    assert_eq!(
        client.rows("SELECT time, van, speed, ST_AsEWKT(loc, 7) FROM t ORDER BY 1").await,
        ["1970-01-01 00:00:00+00|NULL|2|NULL", "2024-03-04 13:05:00.25+00|007|0.1|SRID=4326;POINT(15 0)"]
    );
}

#[tokio::test]
async fn a_zipped_shapefile_has_its_holes_heights_and_projection() {
    let (server, client) = started().await;
    let square = |x: f64, size: f64| {
        let corners = [(0.0, 0.0), (0.0, size), (size, size), (size, 0.0)];
        Vec::from(
            corners
                .map(|(east, north)| PointZ::new(530_000.0 + x + east, 180_000.0 + x + north, 7.0, shapefile::NO_DATA)),
        )
    };
    let rings = vec![
        PolygonRing::Outer(square(0.0, 100.0)),
        PolygonRing::Outer(square(500.0, 10.0)),
        PolygonRing::Inner(square(10.0, 20.0)),
    ];
    let path = server.folder.path().join("parks.shp");
    let table = dbase::TableWriterBuilder::new().add_character_field("NAME".try_into().unwrap(), 20);
    let (mut writer, mut record) = (shapefile::Writer::from_path(&path, table).unwrap(), dbase::Record::default());
    record.insert("NAME".to_owned(), "Café".to_owned().into());
    writer.write_shape_and_record(&PolygonZ::with_rings(rings), &record).unwrap();
    drop(writer);
    let [shapes, rows] = ["shp", "dbf"].map(|extension| std::fs::read(path.with_extension(extension)).unwrap());
    let projection = r#"PROJCS["British_National_Grid",GEOGCS["GCS_OSGB_1936",DATUM["D_OSGB_1936",SPHEROID["Airy_1830",6377563.396,299.3249646]],
        PRIMEM["Greenwich",0.0],UNIT["Degree",0.0174532925199433]],PROJECTION["Transverse_Mercator"],PARAMETER["False_Easting",400000.0],
        PARAMETER["False_Northing",-100000.0],PARAMETER["Central_Meridian",-2.0],PARAMETER["Scale_Factor",0.9996012717],
        PARAMETER["Latitude_Of_Origin",49.0],UNIT["Meter",1.0]]"#;
    let file = |projection: &str| {
        zipped(&[("a/p.shp", &shapes), ("a/p.DBF", &rows), ("a/p.prj", projection.as_bytes()), ("a/p.cpg", b"UTF-8")])
    };
    assert!(
        load(&server, file(&projection.replace("400000", "400001")), "").unwrap_err().contains("British_National_Grid")
    );
    assert!(load(&server, zipped(&[("p.shp", &shapes), ("p.dbf", &rows)]), "").unwrap_err().contains("projected"));
    assert!(load(&server, file(projection), "").unwrap().contains("EPSG:27700"));
    let sql = "SELECT name, ST_ZMax(geom), ST_NRings(ST_GeometryN(geom, 1)), round(ST_Area(ST_Transform(geom, 27700))), \
        round(ST_XMin(geom)::numeric, 4) FROM t";
    assert_eq!(client.rows(sql).await, ["Café|7|2|9700|-0.1284"]);
}

#[tokio::test]
async fn gpx_gives_a_row_for_each_point() {
    let (server, client) = started().await;
    let gpx = r#"<?xml version="1.0"?><gpx xmlns:x="urn:x"><metadata><time>2020-01-01T00:00:00Z</time></metadata>
        <trk><name>Out &amp; back</name><trkseg>
        <trkpt lat="46.05" lon="-14.5"><ele>298.5</ele><time>2024-03-01T10:00:00Z</time><extensions><x:hr>90</x:hr></extensions></trkpt>
        </trkseg><trkseg><trkpt lon="14" lat="46"><time>2024-03-01T10:01:00Z</time></trkpt></trkseg></trk></gpx>"#;
    assert!(load(&server, &gpx[..gpx.len() - 6], "").unwrap_err().contains("ends inside"));
    load(&server, zipped(&[("a.gpx", gpx.as_bytes())]), "").unwrap();
    assert_eq!(
        client.rows("SELECT time, ST_AsText(loc), ele, hr, track, segment FROM t ORDER BY 1").await,
        [
            "2024-03-01 10:00:00+00|POINT(-14.5 46.05)|298.5|90|Out & back|1",
            "2024-03-01 10:01:00+00|POINT(14 46)|NULL|NULL|Out & back|2"
        ]
    );
}

#[tokio::test]
async fn a_sheet_is_read_below_its_title() {
    let (server, client) = started().await;
    let texts = |texts: &[&str]| {
        String::from_iter(texts.iter().map(|text| format!(r#"<c t="inlineStr"><is><t>{text}</t></is></c>"#)))
    };
    let row = |day: &str| {
        format!(r#"<row>{}<c s="1"><v>{day}</v></c><c><v>13.5</v></c><c><v>52.25</v></c></row>"#, texts(&["007"]))
    };
    let sheet = format!(
        "<worksheet><sheetData><row>{}</row><row>{}</row>{}{}</sheetData></worksheet>",
        texts(&["Vans; March"]),
        texts(&["Van", "When", "Lon", "Lat"]),
        row("45352"),
        row("45352.41736111111")
    );
    let relation = |kind: &str, target: &str| {
        let kind = format!("http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}");
        format!(r#"<Relationships><Relationship Id="a" Type="{kind}" Target="{target}"/></Relationships>"#)
    };
    let book = zipped(&[
        ("_rels/.rels", relation("officeDocument", "xl/workbook.xml").as_bytes()),
        (
            "xl/workbook.xml",
            br#"<workbook xmlns:r="urn:r"><sheets><sheet name="Vans" sheetId="1" r:id="a"/></sheets></workbook>"#,
        ),
        ("xl/_rels/workbook.xml.rels", relation("worksheet", "worksheets/sheet1.xml").as_bytes()),
        ("xl/styles.xml", br#"<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>"#),
        ("xl/worksheets/sheet1.xml", sheet.as_bytes()),
    ]);
    load(&server, book, "").unwrap();
    assert_eq!(
        client.rows("SELECT time, van, ST_AsText(loc) FROM t ORDER BY 1").await,
        ["2024-03-01 00:00:00+00|007|POINT(13.5 52.25)", "2024-03-01 10:01:00+00|007|POINT(13.5 52.25)"]
    );
}
