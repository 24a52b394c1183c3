//! Parquet, and GeoParquet 1 with its shapes as WKB.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::{ArrayRef, RecordBatch};
use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use serde_json::Value;

use super::{OGR, Origin};
use crate::decode::names::GEOMETRY;

/// The name of the column of shapes, and their SRID if that is not the default.
fn primary_column(metadata: &str) -> Result<(String, Option<i32>)> {
    let metadata: Value = serde_json::from_str(metadata).context("its GeoParquet metadata is not JSON")?;
    let name = metadata["primary_column"].as_str().context("its GeoParquet metadata names no primary column")?;
    let Value::Object(column) = &metadata["columns"][name] else {
        bail!("its GeoParquet metadata lacks the column {name}")
    };
    ensure!(
        column.get("encoding").is_some_and(|encoding| encoding == "WKB"),
        "its shapes are in GeoArrow's form, which is not read. {OGR}"
    );
    let Some(crs) = column.get("crs").filter(|crs| !crs.is_null()) else { return Ok((name.to_owned(), None)) };
    let code = crs["id"]["code"].to_string();
    match (crs["id"]["authority"].as_str(), code.trim_matches('"')) {
        (Some("OGC"), "CRS84") => Ok((name.to_owned(), None)),
        (Some("EPSG"), code) => Ok((name.to_owned(), Some(code.parse()?))),
        _ => bail!("its reference system, {}, has no EPSG code. {OGR}, with -t_srs EPSG:4326", crs["name"]),
    }
}

/// Writes JSON Lines, in which bytes are hexadecimal.
pub(super) fn write(file: File, out: &mut dyn Write) -> Result<Origin> {
    let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(
        file,
        ArrowReaderOptions::new().with_skip_arrow_metadata(true),
    )?;
    let mut pairs = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let geo = pairs.find(|pair| pair.key == "geo").and_then(|pair| pair.value.as_deref());
    let (shapes, crs) = geo.map(primary_column).transpose()?.unzip();
    let mut out = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(out);
    for batch in reader.build()? {
        let batch = batch?;
        let mut columns = Vec::<(&str, ArrayRef)>::new();
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            columns.push((if shapes.as_ref() == Some(field.name()) { GEOMETRY } else { field.name() }, column.clone()));
        }
        out.write(&RecordBatch::try_from_iter(columns)?)?;
    }
    out.finish()?;
    let description = if shapes.is_some() { "GeoParquet" } else { "Parquet" };
    Ok(Origin { description: format!("{description}, with a line for each row"), crs: crs.flatten() })
}
