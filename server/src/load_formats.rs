//! The spellings of dates and numbers that a file cannot always tell apart, so that the user may have to choose.

/// Whether the month or the day comes first in a date such as 03/04/2026.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum DateOrder {
    Mdy,
    Dmy,
}

impl DateOrder {
    pub const ALL: [Self; 2] = [Self::Mdy, Self::Dmy];
}

/// What stands before the fraction of a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum DecimalMark {
    Point,
    Comma,
}

impl DecimalMark {
    pub const ALL: [Self; 2] = [Self::Point, Self::Comma];
}
