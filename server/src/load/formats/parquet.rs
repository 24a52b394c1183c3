//! Parquet, and GeoParquet 1 with its shapes as WKB.

use std::fs::File;
use std::io::Write;

use anyhow::{Result, anyhow, bail};
use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use stardb_planner::copy::GeoMetadata;
use stardb_storage::space::WGS84;

use super::Origin;
use crate::decode::names::GEOMETRY;

fn with_hint(error: stardb_types::Error) -> anyhow::Error {
    anyhow!("{}. {}", error.message, error.hint.as_deref().unwrap_or_default())
}

/// Writes JSON Lines, in which bytes are hexadecimal.
pub(super) fn write(file: File, out: &mut dyn Write) -> Result<Origin> {
    let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(
        file,
        ArrowReaderOptions::new().with_skip_arrow_metadata(true),
    )?;
    // The Parquet crate reads an interval without its months.
    if let Some(field) = reader.schema().fields().iter().find(|own| matches!(own.data_type(), DataType::Interval(_))) {
        bail!("its column {} is an interval, which is not read. Write it as text", field.name());
    }
    let geo = GeoMetadata::of(reader.metadata())?;
    let crs = geo.as_ref().map(|geo| geo.srid(&geo.primary_column)).transpose().map_err(with_hint)?.flatten();
    let shapes = geo.map(|geo| geo.primary_column);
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
    Ok(Origin {
        description: format!("{description}, with a line for each row"),
        crs: crs.filter(|srid| ![0, WGS84].contains(srid)),
    })
}
