//! COPY in and out, in PostgreSQL's text, CSV and binary formats, and in Parquet.
//!
//! Input is cut into chunks of whole records, which are parsed into columns on all cores while
//! more arrives. The reader is ours because the format is not quite CSV: it tells a quoted empty
//! field from NULL, and quotes may start anywhere in a field.

mod input;
mod output;
mod parquet;
mod parse;
mod records;

pub use self::input::CopyIn;
pub use self::output::CopyOut;
pub use self::parquet::{GeoMetadata, ParquetWriter};

const BINARY_SIGNATURE: &[u8; 11] = b"PGCOPY\n\xFF\r\n\0";
