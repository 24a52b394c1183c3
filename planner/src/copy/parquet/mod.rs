//! Parquet as a format of COPY. With shapes it is GeoParquet 1.1.

mod metadata;
mod read;
mod write;

pub use self::metadata::GeoMetadata;
pub(super) use self::read::{ParquetColumn, ParquetReader};
pub use self::write::ParquetWriter;
