//! Keeps long literals, such as polygons, from sqlparser's tokenizer, which takes them a character at a time.

use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer, TokenizerError};

const LONG_BYTES: usize = 256;
/// Stands in for a long literal's text.
const MARK: &str = "\u{1}";

fn each_character(sql: &str) -> Result<Vec<TokenWithSpan>, TokenizerError> {
    Tokenizer::new(&PostgreSqlDialect {}, sql).tokenize_with_location()
}

pub(crate) fn tokens_of(sql: &str) -> Result<Vec<TokenWithSpan>, TokenizerError> {
    without_long_texts(sql).map_or_else(|| each_character(sql), Ok)
}

/// Guesses that quotes come in pairs. `None` if there is nothing to leave out, or the tokens show the guess to be wrong.
fn without_long_texts(sql: &str) -> Option<Vec<TokenWithSpan>> {
    if sql.len() < LONG_BYTES || sql.contains(MARK) {
        return None;
    }
    let is_plain =
        |text: &str| text.bytes().fold(true, |all, byte| all & (b' '..=b'~').contains(&byte) & (byte != b'\\'));
    let mut texts = Vec::new();
    let mut pieces = Vec::from_iter(sql.split('\''));
    for piece in pieces.iter_mut().skip(1).step_by(2).filter(|piece| piece.len() >= LONG_BYTES && is_plain(piece)) {
        texts.push(std::mem::replace(piece, MARK));
    }
    let mut tokens = (!texts.is_empty()).then(|| each_character(&pieces.join("'")).ok())??;
    let mut texts = texts.into_iter();
    // The line of the last mark, and how many characters have been left out of it.
    let (mut line, mut left_out) = (0, 0);
    let restore =
        |place: &mut Location, line: u64, left_out: u64| place.column += u64::from(place.line == line) * left_out;
    for TokenWithSpan { token, span } in &mut tokens {
        restore(&mut span.start, line, left_out);
        if let Token::SingleQuotedString(text) = token
            && text == MARK
        {
            texts.next()?.clone_into(text);
            left_out = u64::from(span.start.line == line) * left_out + (text.len() - MARK.len()) as u64;
            line = span.start.line;
        }
        restore(&mut span.end, line, left_out);
    }
    texts.next().is_none().then_some(tokens)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn leaving_long_texts_out_changes_no_token_or_place() {
        let mut random = StdRng::seed_from_u64(21);
        let long = format!("'{}'", "1 2, ".repeat(60));
        let pieces = [&long, &long, &long, " ", " ", "\n", "é", ",", "'a'", "'", "--", "/*", "*/", "$$", "E", "\""];
        let mut taken = 0;
        for _ in 0..5000 {
            let sql: String = (0..random.random_range(1..8)).map(|_| *pieces.choose(&mut random).unwrap()).collect();
            if let Some(tokens) = without_long_texts(&sql) {
                let places =
                    |tokens: Vec<TokenWithSpan>| Vec::from_iter(tokens.into_iter().map(|own| (own.token, own.span)));
                assert_eq!(places(tokens), places(each_character(&sql).unwrap()), "{sql}");
                taken += 1;
            }
        }
        assert!(taken > 300, "{taken}");
    }
}
