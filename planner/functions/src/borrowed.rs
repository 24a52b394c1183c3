//! The names of the functions and aggregates for which DataFusion's implementation is used.

/// DataFusion's functions that give the same results as PostgreSQL's.
pub const BORROWED: &[&str] = &[
    "ascii",
    "bit_length",
    "btrim",
    "chr",
    "initcap",
    "left",
    "lower",
    "ltrim",
    "octet_length",
    "overlay",
    "regexp_count",
    "regexp_like",
    "regexp_match",
    "reverse",
    "right",
    "rtrim",
    "split_part",
    "starts_with",
    "strpos",
    "to_hex",
    "translate",
    "trim",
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
    "count",
    "covar_pop",
    "covar_samp",
    "grouping",
    "regr_avgx",
    "regr_avgy",
    "regr_intercept",
    "regr_r2",
    "regr_slope",
    "regr_sxx",
    "regr_sxy",
    "regr_syy",
    "string_agg",
];

/// Functions whose result is one of their arguments.
pub const RETURNING_AN_ARGUMENT: &[&str] = &["coalesce", "nullif", "greatest", "least"];
