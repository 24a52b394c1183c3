//! Finds the row of a file that a line of COPY was made of.

#[derive(Default)]
pub struct LineNumbers {
    sent: u64,
    /// From each of these lines on, a row's number is greater than its line by this much, which wraps.
    offsets: Vec<(u64, u64)>,
}

impl LineNumbers {
    /// Takes note of the number of the row that is sent next.
    pub fn push(&mut self, number: u64) {
        self.sent += 1;
        let offset = number.wrapping_sub(self.sent);
        if self.offsets.last().is_none_or(|(_, last)| *last != offset) {
            self.offsets.push((self.sent, offset));
        }
    }

    /// The number of the row that the server has refused, given the context of its error.
    pub fn of_error(&self, context: &str) -> Option<u64> {
        let (_, after) = context.split_once(", line ")?;
        let line: u64 = after.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()?;
        self.offsets.iter().rfind(|(first, _)| *first <= line).map(|(_, offset)| line.wrapping_add(*offset))
    }
}
