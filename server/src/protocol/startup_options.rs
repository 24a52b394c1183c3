//! The `options` of a start-up message, which are the command line of a PostgreSQL backend.

use stardb_types::{Error, Result, bail};

/// Cuts at white space, unless a backslash is before that.
fn words(options: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut characters = options.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => word.extend(characters.next()),
            _ if character.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(character),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

/// The names and values that they set.
pub(super) fn settings(options: &str) -> Result<Vec<(String, String)>> {
    let mut words = words(options).into_iter();
    let mut settings = Vec::new();
    while let Some(word) = words.next() {
        let assignment = match word.split_at_checked(2) {
            Some(("-e", "")) => "DateStyle=euro".to_owned(),
            Some(("-c", "")) => words.next().unwrap_or_default(),
            Some(("-c" | "--", assignment)) => assignment.to_owned(),
            _ if word.starts_with('-') => return Err(Error::unsupported(format_args!("the start-up option {word}"))),
            _ => bail!(SyntaxError, "invalid command-line argument for server process: {word}"),
        };
        let Some((name, value)) = assignment.split_once('=') else {
            bail!(SyntaxError, "-c {assignment} requires a value");
        };
        settings.push((name.replace('-', "_"), value.to_owned()));
    }
    Ok(settings)
}
