//! PostgreSQL's numbers and names for types.

use stardb_storage::{Dimensions, ShapeKind, ShapeType, Type};

pub const UNKNOWN: u32 = 705;

pub struct TypeEntry {
    pub oid: u32,
    pub array_oid: u32,
    pub name: &'static str,
    /// The bytes of a value, or -1 if that varies.
    pub size: i16,
    pub data_type: Type,
}

const fn entry(oid: u32, array_oid: u32, name: &'static str, size: i16, data_type: Type) -> TypeEntry {
    TypeEntry { oid, array_oid, name, size, data_type }
}

/// All types. Where two entries have the same type, the first names it and the second is only accepted as input.
pub static TYPES: [TypeEntry; 26] = [
    entry(16, 1000, "bool", 1, Type::Bool),
    entry(17, 1001, "bytea", -1, Type::Bytea),
    entry(18, 1002, "char", 1, Type::Char),
    entry(20, 1016, "int8", 8, Type::Int8),
    entry(21, 1005, "int2", 2, Type::Int2),
    entry(23, 1007, "int4", 4, Type::Int4),
    entry(25, 1009, "text", -1, Type::Text),
    entry(19, 1003, "name", 64, Type::Text),
    entry(26, 1028, "oid", 4, Type::Oid),
    entry(27, 1010, "tid", 6, Type::Tid),
    entry(114, 199, "json", -1, Type::Json),
    entry(700, 1021, "float4", 4, Type::Float4),
    entry(701, 1022, "float8", 8, Type::Float8),
    entry(1043, 1015, "varchar", -1, Type::Varchar(None)),
    entry(1042, 1014, "bpchar", -1, Type::Varchar(None)),
    entry(1082, 1182, "date", 4, Type::Date),
    entry(1083, 1183, "time", 8, Type::Time),
    entry(1114, 1115, "timestamp", 8, Type::Timestamp),
    entry(1184, 1185, "timestamptz", 8, Type::Timestamptz),
    entry(1186, 1187, "interval", 16, Type::Interval),
    entry(1700, 1231, "numeric", -1, Type::NUMERIC),
    entry(2950, 2951, "uuid", 16, Type::Uuid),
    entry(3802, 3807, "jsonb", -1, Type::Jsonb),
    entry(16_400, 16_401, "geometry", -1, Type::GEOMETRY),
    entry(16_402, 16_403, "geography", -1, Type::GEOGRAPHY),
    entry(16_404, 16_405, "box2d", 32, Type::Box2d),
];

/// All records have one entry, and no value can be given for it.
static RECORD: TypeEntry = entry(2249, 2287, "record", -1, Type::Text);

/// The entry of a type, or of an array's elements.
pub fn entry_of(data_type: &Type) -> &'static TypeEntry {
    if let Type::Array(element) = data_type {
        return entry_of(element);
    }
    if let Type::Record(_) = data_type {
        return &RECORD;
    }
    let same_kind = |entry: &&TypeEntry| std::mem::discriminant(&entry.data_type) == std::mem::discriminant(data_type);
    TYPES.iter().find(same_kind).unwrap_or_else(|| unreachable!("{data_type} has no entry"))
}

pub fn oid(data_type: &Type) -> u32 {
    match data_type {
        Type::Array(_) => entry_of(data_type).array_oid,
        _ => entry_of(data_type).oid,
    }
}

pub fn size(data_type: &Type) -> i16 {
    match data_type {
        Type::Array(_) => -1,
        _ => entry_of(data_type).size,
    }
}

pub fn type_of(oid: u32) -> Option<Type> {
    let entry = TYPES.iter().find(|entry| entry.oid == oid || entry.array_oid == oid)?;
    Some(if entry.oid == oid { entry.data_type.clone() } else { Type::array_of(entry.data_type.clone()) })
}

/// The declared length, precision, kind and SRID as PostgreSQL and PostGIS pack them, or -1.
pub fn modifier(data_type: &Type) -> i32 {
    match data_type {
        Type::Varchar(Some(length)) => *length as i32 + 4,
        Type::Numeric(Some((precision, scale))) => (i32::from(*precision) << 16 | i32::from(*scale) & 0x7FF) + 4,
        Type::Geometry(None, None) | Type::Geography(None) => -1,
        Type::Geometry(declared, srid) => {
            let bits =
                |declared: ShapeType| declared.kind.map_or(0, |kind| kind as u32) << 2 | declared.dimensions.bits();
            srid.unwrap_or(0) << 8 | declared.map_or(0, bits) as i32
        }
        Type::Geography(kind) => modifier(&Type::Geometry(*kind, Some(stardb_storage::space::WGS84))),
        Type::Array(element) => modifier(element),
        _ => -1,
    }
}

/// The inverse of [`modifier`]: a type with a packed modifier applied.
pub fn with_modifier(data_type: Type, modifier: i32) -> Type {
    let kind = ShapeKind::ALL.into_iter().find(|kind| *kind as i32 == modifier >> 2 & 0x3F);
    let declared = Some(ShapeType { kind, dimensions: Dimensions::of_bits(modifier as u32) });
    match data_type {
        _ if modifier < 1 || modifier < 4 && !data_type.is_spatial() => data_type,
        Type::Varchar(_) => Type::Varchar(Some(modifier as u32 - 4)),
        Type::Numeric(_) => Type::Numeric(Some((((modifier - 4) >> 16) as u8, (modifier - 4) as i8))),
        Type::Geometry(..) => Type::Geometry(declared, Some(modifier >> 8).filter(|srid| *srid != 0)),
        Type::Geography(_) => Type::Geography(declared),
        Type::Array(element) => Type::array_of(with_modifier(*element, modifier)),
        other => other,
    }
}
