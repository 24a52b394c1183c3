//! The states of groups from many segments, by their labels and keys.

use arrow::array::ArrayRef;
use arrow::row::RowConverter;
use foldhash::HashMap;

use crate::Result;
use crate::aggregate::{Groups, PartialState};

/// About what a group takes besides its key and states.
const GROUP_BYTES: usize = 96;

pub(super) struct Totals<'a> {
    converter: &'a RowConverter,
    empty: &'a [PartialState],
    /// Each group's position by its encoded key: the label, followed by the keys in Arrow's row format.
    positions: HashMap<Box<[u8]>, usize>,
    pub states: Vec<Vec<PartialState>>,
    /// How much the totals have grown since this was last taken.
    pub new_bytes: usize,
}

impl<'a> Totals<'a> {
    pub fn new(converter: &'a RowConverter, empty: &'a [PartialState]) -> Self {
        Self { converter, empty, positions: HashMap::default(), states: Vec::new(), new_bytes: 0 }
    }

    /// Where in `states` some groups are, given a column of values for each key.
    pub fn positions(&mut self, label: u32, keys: &[ArrayRef]) -> Result<Vec<usize>> {
        let mut encoded_key = label.to_le_bytes().to_vec();
        if keys.is_empty() {
            return Ok(vec![self.position(&encoded_key)]);
        }
        let keys = self.converter.convert_columns(keys)?;
        let position = |key: arrow::row::Row| {
            encoded_key.truncate(size_of::<u32>());
            encoded_key.extend(key.data());
            self.position(&encoded_key)
        };
        Ok(keys.iter().map(position).collect())
    }

    fn position(&mut self, encoded_key: &[u8]) -> usize {
        if let Some(position) = self.positions.get(encoded_key) {
            return *position;
        }
        self.positions.insert(encoded_key.into(), self.states.len());
        self.states.push(self.empty.to_vec());
        self.new_bytes += GROUP_BYTES + encoded_key.len() + self.empty.iter().map(PartialState::bytes).sum::<usize>();
        self.states.len() - 1
    }

    pub fn add(&mut self, position: usize, measure: usize, state: PartialState) {
        let total = &mut self.states[position][measure];
        let before = total.bytes();
        total.merge(state);
        self.new_bytes += total.bytes().saturating_sub(before);
    }

    /// Adds groups that another node has found.
    pub fn absorb(&mut self, Groups { labels, keys, states }: Groups) -> Result<()> {
        let keys = (!keys.is_empty()).then(|| self.converter.convert_columns(&keys)).transpose()?;
        for (group, (label, states)) in labels.into_iter().zip(states).enumerate() {
            let key = keys.as_ref().map_or(&[][..], |keys| keys.row(group).data());
            let position = self.position(&[&label.to_le_bytes(), key].concat());
            states.into_iter().enumerate().for_each(|(measure, state)| self.add(position, measure, state));
        }
        Ok(())
    }

    fn into_groups(self) -> (Vec<Box<[u8]>>, Vec<Vec<PartialState>>) {
        let mut encoded_keys = vec![Box::default(); self.states.len()];
        self.positions.into_iter().for_each(|(encoded_key, position)| encoded_keys[position] = encoded_key);
        (encoded_keys, self.states)
    }

    pub fn merge(&mut self, other: Self) {
        if self.states.is_empty() {
            *self = other;
            return;
        }
        let (encoded_keys, states) = other.into_groups();
        for (encoded_key, states) in encoded_keys.iter().zip(states) {
            let position = self.position(encoded_key);
            self.states[position].iter_mut().zip(states).for_each(|(total, state)| total.merge(state));
        }
    }

    pub fn finish(self) -> Result<Groups> {
        let converter = self.converter;
        let (encoded_keys, states) = self.into_groups();
        let encoded_keys = encoded_keys.iter().filter_map(|encoded_key| encoded_key.split_first_chunk());
        let parser = converter.parser();
        Ok(Groups {
            labels: encoded_keys.clone().map(|(label, _)| u32::from_le_bytes(*label)).collect(),
            keys: converter.convert_rows(encoded_keys.map(|(_, key)| parser.parse(key)))?,
            states,
        })
    }
}
