//! Writes a result as a Parquet file, and gives the bytes away as they are made.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryBuilder, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;
use stardb_storage::Type;
use stardb_storage::space::{Encoding, Shape, WGS84};
use stardb_types::value::{Coercion, Locale, Value, cast_array};
use stardb_types::{Code, Error, OutputColumn, Result, bail};

use super::GeoMetadata;

/// A row group is held in memory until it has so many bytes.
const ROW_GROUP_BYTES: usize = 16 << 20;

pub struct ParquetWriter {
    writer: ArrowWriter<Vec<u8>>,
    schema: SchemaRef,
    /// Each column, with the SRID that its shapes have had so far.
    columns: Vec<(OutputColumn, Option<i32>)>,
    locale: Locale,
}

fn is_shape(data_type: &Type) -> bool {
    matches!(data_type, Type::Geometry(..) | Type::Geography(_))
}

/// The type that values are written as. It is text for those that Parquet lacks.
fn written_type(data_type: &Type) -> Type {
    match data_type {
        Type::Array(element) => Type::array_of(written_type(element)),
        Type::Oid => Type::Int8,
        Type::Numeric(Some((precision, scale))) if !(0..=*precision as i8).contains(scale) => Type::NUMERIC,
        Type::Bool | Type::Bytea | Type::Date | Type::Time | Type::Timestamp | Type::Timestamptz => data_type.clone(),
        _ if data_type.is_number() => data_type.clone(),
        _ => Type::Text,
    }
}

/// Gives the shapes as the standard's WKB, which has no SRID.
fn as_wkb(shapes: &dyn Array, name: &str, srid: &mut Option<i32>) -> Result<ArrayRef> {
    let mut wkb = BinaryBuilder::with_capacity(shapes.len(), 0);
    for row in 0..shapes.len() {
        let Value::Bytes(bytes) = Value::at(shapes, row) else {
            wkb.append_null();
            continue;
        };
        let shape = Shape::decode(&bytes)?;
        if *srid.get_or_insert(shape.srid) != shape.srid {
            let message = format!("column \"{name}\" has several SRIDs, and GeoParquet takes one");
            return Err(Code::InvalidParameterValue.error(message).hint("Use ST_Transform or ST_SetSRID."));
        }
        wkb.append_value(shape.encode_as(Encoding { is_iso: true, is_little_endian: true }));
    }
    Ok(Arc::new(wkb.finish()))
}

impl ParquetWriter {
    pub(in crate::copy) fn new(columns: &[OutputColumn], locale: Locale) -> Result<Self> {
        if columns.is_empty() {
            bail!(FeatureNotSupported, "a Parquet file must have a column");
        }
        let mut properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
        let mut names = HashSet::new();
        let mut fields = Vec::new();
        for OutputColumn { name, data_type } in columns {
            if !names.insert(name) {
                bail!(DuplicateColumn, "a Parquet file cannot have two columns called \"{name}\"");
            } else if is_shape(data_type) {
                properties = properties
                    .set_column_dictionary_enabled(ColumnPath::from(name.as_str()), false)
                    .set_column_statistics_enabled(ColumnPath::from(name.as_str()), EnabledStatistics::None);
            }
            let written = if is_shape(data_type) { DataType::Binary } else { written_type(data_type).arrow() };
            fields.push(Field::new(name, written, true));
        }
        let schema = Arc::new(Schema::new(fields));
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options).map_err(Error::internal)?;
        Ok(Self { writer, schema, columns: columns.iter().map(|column| (column.clone(), None)).collect(), locale })
    }

    /// Gives the file's next bytes, which are mostly none.
    pub fn write(&mut self, rows: &RecordBatch) -> Result<Vec<u8>> {
        let arrays = self.columns.iter_mut().zip(rows.columns()).map(|((column, srid), array)| {
            if is_shape(&column.data_type) {
                as_wkb(array, &column.name, srid)
            } else {
                cast_array(array, &written_type(&column.data_type), Coercion::Explicit, &self.locale)
            }
        });
        let rows = RecordBatch::try_new(self.schema.clone(), arrays.collect::<Result<_>>()?)?;
        self.writer.write(&rows).map_err(Error::internal)?;
        if self.writer.memory_size() >= ROW_GROUP_BYTES {
            self.writer.flush().map_err(Error::internal)?;
        }
        Ok(std::mem::take(self.writer.inner_mut()))
    }

    /// Gives the rest of the file.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        let mut geo = None;
        for (OutputColumn { name, data_type }, srid) in self.columns.iter().filter(|own| is_shape(&own.0.data_type)) {
            let declared = if let Type::Geometry(_, Some(srid)) = data_type { *srid } else { WGS84 };
            let is_geography = matches!(data_type, Type::Geography(_));
            geo.get_or_insert_with(|| GeoMetadata::new(name)).add_column(name, srid.unwrap_or(declared), is_geography);
        }
        if let Some(geo) = geo {
            self.writer.append_key_value_metadata(geo.into_key_value());
        }
        self.writer.into_inner().map_err(Error::internal)
    }
}
