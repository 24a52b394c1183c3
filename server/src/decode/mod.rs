//! Rows as people and programs write them, in CSV or JSON, as the tuples of a binary COPY.
//!
//! The text is read twice, a block on each core at a time. The first reading, the [`survey`], settles how every column is spelt, so
//! that no choice rests on a sample. The second converts and checks the rows by a [`plan`]. Messages, which are not of one file,
//! are read [`singly`].

pub mod blocks;
mod degrees;
pub mod delimited;
mod documents;
pub mod inference;
pub mod json;
pub mod line_numbers;
pub mod names;
mod numbers;
pub mod plan;
mod reading;
mod roles;
pub mod singly;
pub mod source;
pub mod survey;
mod times;
pub mod tuples;
