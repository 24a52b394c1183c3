//! Terms: how text is cut into them, and how they are numbered, indexed and counted.

mod counts;
mod dictionary;
mod interner;
mod lists;
mod pieces;
mod row_terms;
mod stop_words;
mod template;
mod term_table;
mod terms;

pub(crate) use counts::keep_frequent;
pub use counts::{FREQUENT_TERMS, TermCounts};
pub use dictionary::Dictionary;
pub(crate) use interner::Interner;
pub use lists::IdLists;
pub(crate) use lists::TermLists;
pub(crate) use pieces::IdCounter;
pub use pieces::TermPieces;
pub(crate) use row_terms::RowTerms;
pub use stop_words::StopWords;
pub(crate) use template::texts_of;
pub(crate) use term_table::{places_of, term_table};
pub use terms::{byte_mask, distinct_terms, for_each_term};
