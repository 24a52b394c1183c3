//! Text that repeats itself is held as codes of two bytes and a dictionary.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, DictionaryArray, StringArray, UInt16Array};
use arrow::datatypes::UInt16Type;

use crate::text::Interner;

/// How many rows show whether a text column repeats itself.
const SAMPLE: usize = 1024;

pub(super) fn encode_if_repetitive(array: ArrayRef) -> ArrayRef {
    array.as_string_opt().and_then(encode).unwrap_or(array)
}

fn encode(texts: &StringArray) -> Option<ArrayRef> {
    let most = Some((texts.len() / 4).min(usize::from(u16::MAX))).filter(|most| *most > 0)?;
    let mut interner = Interner::with_capacity(most.min(SAMPLE));
    let mut codes = Vec::with_capacity(texts.len());
    for text in texts {
        codes.push(interner.intern(text.unwrap_or_default()) as u16);
        let all_differ = codes.len() == SAMPLE && interner.len() * 8 > codes.len() * 7;
        if interner.len() > most || all_differ {
            return None;
        }
    }
    Some(encoded(UInt16Array::new(codes.into(), texts.nulls().cloned()), interner))
}

/// The size of an array when it is decoded, if it is encoded.
pub(super) fn decoded_bytes(array: &ArrayRef) -> Option<usize> {
    let encoded = array.as_dictionary_opt::<UInt16Type>()?;
    let values = encoded.values().as_string::<i32>();
    let lengths = encoded.keys().iter().flatten().map(|code| values.value_length(code.into()) as usize);
    Some(lengths.sum::<usize>() + 4 * array.len())
}

/// Each array's codes in one dictionary, if all are encoded and their values fit into one.
pub(super) fn shared_codes(arrays: &[ArrayRef]) -> Option<(Vec<ArrayRef>, Interner)> {
    let mut interner = Interner::with_capacity(0);
    let recode = |array: &ArrayRef| {
        let array = array.as_dictionary_opt::<UInt16Type>()?;
        let values = array.values().as_string::<i32>();
        // A subset of a segment has the original's whole dictionary. Only the values that occur are kept.
        let mut codes = vec![None; values.len()];
        let mut recode = |code: usize| *codes[code].get_or_insert_with(|| interner.intern(values.value(code)) as u16);
        let recoded = array.keys().iter().map(|code| code.map_or(0, |code| recode(code.into())));
        let recoded = UInt16Array::new(recoded.collect(), array.nulls().cloned());
        (interner.len() <= usize::from(u16::MAX)).then(|| Arc::new(recoded) as ArrayRef)
    };
    let codes = arrays.iter().map(recode).collect::<Option<_>>()?;
    Some((codes, interner))
}

pub(super) fn encoded(codes: UInt16Array, values: Interner) -> ArrayRef {
    let values = StringArray::from_iter_values(values.into_dictionary().iter());
    Arc::new(DictionaryArray::new(codes, Arc::new(values)))
}
