//! The terms that TopK leaves out. They are indexed like any other.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use stop_words::LANGUAGE;

use super::distinct_terms;

const LANGUAGES: [(&str, LANGUAGE); 16] = [
    ("arabic", LANGUAGE::Arabic),
    ("danish", LANGUAGE::Danish),
    ("dutch", LANGUAGE::Dutch),
    ("english", LANGUAGE::English),
    ("finnish", LANGUAGE::Finnish),
    ("french", LANGUAGE::French),
    ("german", LANGUAGE::German),
    ("greek", LANGUAGE::Greek),
    ("hungarian", LANGUAGE::Hungarian),
    ("italian", LANGUAGE::Italian),
    ("norwegian", LANGUAGE::Norwegian),
    ("portuguese", LANGUAGE::Portuguese),
    ("russian", LANGUAGE::Russian),
    ("spanish", LANGUAGE::Spanish),
    ("swedish", LANGUAGE::Swedish),
    ("turkish", LANGUAGE::Turkish),
];

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StopWords(Arc<BTreeSet<String>>);

impl StopWords {
    pub fn english() -> Self {
        static ENGLISH: LazyLock<StopWords> =
            LazyLock::new(|| StopWords::of(stop_words::get(LANGUAGE::English).iter().copied()));
        ENGLISH.clone()
    }

    /// Reads `none`, a language, or a comma-separated list. One word without a comma must be a
    /// language, so that a misspelt language is not taken for a list.
    pub fn parse(setting: &str) -> Option<Self> {
        let name = setting.trim().to_lowercase();
        if name == "none" || name.is_empty() {
            Some(Self::of([]))
        } else if name.contains(',') {
            Some(Self::of([setting]))
        } else {
            let (_, language) = LANGUAGES.into_iter().find(|(known, _)| *known == name)?;
            Some(Self::of(stop_words::get(language).iter().copied()))
        }
    }

    pub fn languages() -> impl Iterator<Item = &'static str> {
        LANGUAGES.into_iter().map(|(name, _)| name)
    }

    fn of<'a>(words: impl IntoIterator<Item = &'a str>) -> Self {
        Self(Arc::new(words.into_iter().flat_map(distinct_terms).collect()))
    }

    pub fn contains(&self, term: &str) -> bool {
        self.0.contains(term)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}
