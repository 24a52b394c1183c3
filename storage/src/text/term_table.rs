//! A hash table of a dictionary's terms that is stored with it, so that a term is found without reading all of them.

use xxhash_rust::xxh3::xxh3_64;

use super::Dictionary;

/// The places of a table that may have a term, in the order in which they are tried.
pub(crate) fn places_of(term: &str, places: usize) -> impl Iterator<Item = usize> {
    let home = ((u128::from(xxh3_64(term.as_bytes())) * places as u128) >> 64) as usize;
    (home..places).chain(0..home)
}

/// Each place has a term's id plus one, or zero if it is empty.
pub(crate) fn term_table(dictionary: &Dictionary) -> Vec<u32> {
    let mut table = vec![0; dictionary.len() * 3 / 2 + 1];
    for (term, entry) in dictionary.iter().zip(1..) {
        if let Some(place) = places_of(term, table.len()).find(|place| table[*place] == 0) {
            table[place] = entry;
        }
    }
    table
}
