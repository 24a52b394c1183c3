//! The options of a COPY.

use stardb_storage::Type;
use stardb_types::value::{Locale, Value};
use stardb_types::{Error, Result, bail};

pub struct CopyOption {
    pub name: String,
    pub values: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Text,
    Csv,
    Binary,
    Parquet,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Header {
    Absent,
    Present,
    /// The header is present, and must name the columns in order.
    Matching,
}

#[derive(Debug, Clone)]
pub struct CopyFormat {
    pub encoding: Encoding,
    pub delimiter: u8,
    pub null: String,
    pub header: Header,
    pub quote: u8,
    pub escape: u8,
    pub force_quote: Vec<String>,
    pub force_not_null: Vec<String>,
    pub force_null: Vec<String>,
}

impl CopyFormat {
    pub fn new(options: Vec<CopyOption>) -> Result<Self> {
        let encoding =
            match options.iter().find(|option| option.name == "format").map(|option| option.values.concat()).as_deref()
            {
                None | Some("text") => Encoding::Text,
                Some("csv") => Encoding::Csv,
                Some("binary") => Encoding::Binary,
                Some("parquet") => Encoding::Parquet,
                Some(other) => bail!(InvalidParameterValue, "COPY format \"{other}\" not recognized"),
            };
        let is_csv = encoding == Encoding::Csv;
        let mut format = Self {
            encoding,
            delimiter: if is_csv { b',' } else { b'\t' },
            null: if is_csv { "" } else { "\\N" }.to_owned(),
            header: Header::Absent,
            quote: b'"',
            escape: 0,
            force_quote: Vec::new(),
            force_not_null: Vec::new(),
            force_null: Vec::new(),
        };
        for CopyOption { name, values } in options {
            let value = values.concat();
            let byte = || match value.as_bytes() {
                [byte] if !matches!(byte, b'\n' | b'\r') => Ok(*byte),
                _ => Err(Error::unsupported(format_args!("a COPY {name} other than one ASCII character"))),
            };
            match name.as_str() {
                "format" | "freeze" => {}
                "encoding" if ["utf8", "utf-8"].contains(&value.to_ascii_lowercase().as_str()) => {}
                "encoding" => {
                    return Err(
                        Error::unsupported(format_args!("the encoding {value}")).hint("Convert the file to UTF-8.")
                    );
                }
                "delimiter" | "null" | "header" if encoding == Encoding::Binary => {
                    bail!(SyntaxError, "cannot specify {name} in BINARY mode")
                }
                "delimiter" | "null" | "header" if encoding == Encoding::Parquet => {
                    bail!(SyntaxError, "cannot specify {name} for Parquet")
                }
                "delimiter" => format.delimiter = byte()?,
                "null" => format.null = value,
                "header" if value == "match" => format.header = Header::Matching,
                "header" if values.is_empty() || Value::parse(&value, &Type::Bool, &Locale::default())?.bool() => {
                    format.header = Header::Present
                }
                "header" => format.header = Header::Absent,
                "quote" | "escape" | "force_quote" | "force_not_null" | "force_null" if !is_csv => {
                    bail!(FeatureNotSupported, "COPY {name} is available only in CSV mode")
                }
                "quote" => format.quote = byte()?,
                "escape" => format.escape = byte()?,
                "force_quote" => format.force_quote = values,
                "force_not_null" => format.force_not_null = values,
                "force_null" => format.force_null = values,
                _ => bail!(SyntaxError, "COPY option \"{name}\" not recognized"),
            }
        }
        if format.escape == 0 {
            format.escape = format.quote;
        }
        if format.delimiter == format.special()
            || format.null.bytes().any(|byte| [format.delimiter, b'\n', b'\r'].contains(&byte))
        {
            bail!(
                InvalidParameterValue,
                "the COPY delimiter must differ from the quote and the backslash, and not be in the NULL string"
            );
        }
        Ok(format)
    }

    pub fn is_binary(&self) -> bool {
        matches!(self.encoding, Encoding::Binary | Encoding::Parquet)
    }

    /// The byte that changes the meaning of the bytes after it: the quote in CSV, and otherwise the backslash.
    pub fn special(&self) -> u8 {
        if self.encoding == Encoding::Csv { self.quote } else { b'\\' }
    }

    /// For each column, whether an option's list has it.
    pub fn flags<'a>(list: &[String], columns: impl Iterator<Item = &'a str> + Clone) -> Result<Vec<bool>> {
        if let Some(name) = list.iter().find(|name| *name != "*" && !columns.clone().any(|column| column == *name)) {
            bail!(InvalidColumnReference, "column \"{name}\" is not referenced by COPY");
        }
        Ok(columns.map(|column| list.iter().any(|name| name == "*" || name == column)).collect())
    }
}
