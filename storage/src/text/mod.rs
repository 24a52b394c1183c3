//! Terms: how text is cut into them, and how they are numbered, indexed and counted.

mod counts;
mod dictionary;
mod inverted;
mod stop_words;
mod terms;

pub use counts::TermCounts;
pub(crate) use dictionary::Dictionary;
pub(crate) use inverted::InvertedIndex;
pub use stop_words::StopWords;
pub use terms::{byte_mask, distinct_terms, for_each_term};
