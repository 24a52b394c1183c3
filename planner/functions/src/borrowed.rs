//! The string functions and aggregates that are left to DataFusion, since they answer as PostgreSQL's do.

use stardb_storage::Type;
use stardb_storage::Type::{Bool, Int4, Int8, Text};

pub const BORROWED: &[&str] = &[
    "ascii",
    "bit_length",
    "btrim",
    "initcap",
    "left",
    "lower",
    "ltrim",
    "octet_length",
    "overlay",
    "reverse",
    "right",
    "rtrim",
    "split_part",
    "starts_with",
    "strpos",
    "translate",
    "upper",
];

pub const BORROWED_AGGREGATES: &[&str] = &[
    "array_agg",
    "bit_and",
    "bit_or",
    "bit_xor",
    "bool_and",
    "bool_or",
    "corr",
    "covar_pop",
    "covar_samp",
    "regr_avgx",
    "regr_avgy",
    "regr_count",
    "regr_intercept",
    "regr_r2",
    "regr_slope",
    "regr_sxx",
    "regr_sxy",
    "regr_syy",
    "string_agg",
];

/// The types of a function's parameters, how many of them must be given, and the type of its result.
pub fn signature(name: &str) -> (&'static [Type], usize, Type) {
    match name {
        "ascii" | "bit_length" | "octet_length" => (&[Text], 1, Int4),
        "btrim" | "ltrim" | "rtrim" => (&[Text, Text], 1, Text),
        "left" | "right" => (&[Text, Int8], 2, Text),
        "overlay" => (&[Text, Text, Int8, Int8], 3, Text),
        "split_part" => (&[Text, Text, Int8], 3, Text),
        "starts_with" => (&[Text, Text], 2, Bool),
        "strpos" => (&[Text, Text], 2, Int4),
        "translate" => (&[Text, Text, Text], 3, Text),
        _ => (&[Text], 1, Text),
    }
}
