//! GeoParquet's account of a file's shapes, which is JSON under the key `geo`.

use parquet::file::metadata::{KeyValue, ParquetMetaData};
use serde_json::{Map, Value, json};
use stardb_storage::space::WGS84;
use stardb_types::{Code, Error, Result, bail};

const KEY: &str = "geo";
const OGR: &str = "GDAL's ogr2ogr converts it, with -t_srs EPSG:4326 and -lco GEOMETRY_ENCODING=WKB.";

pub struct GeoMetadata {
    pub primary_column: String,
    columns: Map<String, Value>,
}

impl GeoMetadata {
    /// `None` for plain Parquet.
    pub fn of(file: &ParquetMetaData) -> Result<Option<Self>> {
        let mut pairs = file.file_metadata().key_value_metadata().into_iter().flatten();
        let Some(text) = pairs.find(|pair| pair.key == KEY).and_then(|pair| pair.value.as_deref()) else {
            return Ok(None);
        };
        let all: Value = serde_json::from_str(text)
            .map_err(|_| Code::BadCopyFileFormat.error("the file's GeoParquet metadata is not JSON"))?;
        match (all["primary_column"].as_str(), all["columns"].as_object()) {
            (Some(name), Some(columns)) if columns.contains_key(name) => {
                Ok(Some(Self { primary_column: name.to_owned(), columns: columns.clone() }))
            }
            _ => bail!(BadCopyFileFormat, "the file's GeoParquet metadata lacks its primary column"),
        }
    }

    /// The SRID of a column of shapes, which is 0 if the file says that it is unknown. `None` for another column.
    pub fn srid(&self, name: &str) -> Result<Option<i32>> {
        let Some(column) = self.columns.get(name) else { return Ok(None) };
        if column["encoding"] != "WKB" {
            return Err(Error::unsupported("GeoParquet with its shapes in GeoArrow's form").hint(OGR));
        }
        let code = match column.get("crs") {
            None => return Ok(Some(WGS84)),
            Some(Value::Null) => return Ok(Some(0)),
            Some(Value::String(code)) => code.clone(),
            Some(system) => format!("{}:{}", system["id"]["authority"], system["id"]["code"]).replace('"', ""),
        };
        match code.strip_prefix("EPSG:").and_then(|number| number.parse::<u16>().ok()) {
            Some(srid) => Ok(Some(srid.into())),
            None if code == "OGC:CRS84" => Ok(Some(WGS84)),
            None => Err(Error::unsupported("GeoParquet in a reference system without an EPSG code").hint(OGR)),
        }
    }

    /// Whether a column only holds the bounding boxes of another's shapes.
    pub(super) fn is_covering(&self, name: &str) -> bool {
        self.columns.values().any(|column| column["covering"]["bbox"]["xmin"][0] == name)
    }

    pub(super) fn new(primary_column: &str) -> Self {
        Self { primary_column: primary_column.to_owned(), columns: Map::new() }
    }

    pub(super) fn add_column(&mut self, name: &str, srid: i32, is_geography: bool) {
        let mut column = json!({"encoding": "WKB", "geometry_types": []});
        match srid {
            WGS84 => {}
            0 => column["crs"] = Value::Null,
            // GeoParquet 1.1 asks for PROJJSON, which only PROJ makes. This is the form that version 2 adds.
            _ => column["crs"] = format!("EPSG:{srid}").into(),
        }
        if is_geography {
            column["edges"] = "spherical".into();
        }
        self.columns.insert(name.to_owned(), column);
    }

    pub(super) fn into_key_value(self) -> KeyValue {
        let all = json!({"version": "1.1.0", "primary_column": self.primary_column, "columns": self.columns});
        KeyValue::new(KEY.to_owned(), all.to_string())
    }
}
