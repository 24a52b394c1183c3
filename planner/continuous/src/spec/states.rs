//! Which states of a streaming plan outlast a new text for its query, or a correction of its stream.

use foldhash::HashSet;
use stardb_query::execution::expression::number_of;
use stardb_query::scan::Attribute;
use stardb_storage::Stream;
use stardb_types::Result;

use super::{Operation, OperatorPlan, Ordered, RowFunction};
use crate::delta::RowCodec;

impl OperatorPlan {
    fn streaming_parts(&self) -> impl Iterator<Item = (&Self, &Ordered)> {
        self.parts().into_iter().filter_map(|part| match &part.operation {
            Operation::Ordered(ordered) if ordered.is_streaming => Some((part, ordered)),
            _ => None,
        })
    }

    /// Equal, but for the contents of a table of zones.
    fn is_like(&self, other: &Self) -> bool {
        let is_same_operation = match (&self.operation, &other.operation) {
            (
                Operation::Ordered(Ordered { function: RowFunction::Crossings(own), .. }),
                Operation::Ordered(Ordered { function: RowFunction::Crossings(other), .. }),
            ) => own.names() == other.names(),
            (own, other) => own == other,
        };
        is_same_operation
            && self.types == other.types
            && self.inputs.iter().zip(&other.inputs).all(|(own, other)| own.is_like(other))
    }

    /// Whether two streaming plans keep the same states, of the same rows.
    pub(crate) fn has_states_of(&self, other: &Self) -> bool {
        let topmost = self.streaming_parts().next().zip(other.streaming_parts().next());
        topmost.is_some_and(|((own, _), (other, _))| own.is_like(other))
    }

    /// The stream's attribute that a column is a copy of.
    fn origin(&self, column: usize) -> Option<&Attribute> {
        match &self.operation {
            Operation::Stream { attributes, .. } => attributes.get(column),
            Operation::Project(exprs) => self.inputs[0].origin(number_of(&exprs[column])?),
            Operation::Filter(_) | Operation::Ordered(_) if column < self.inputs[0].types.len() => {
                self.inputs[0].origin(column)
            }
            Operation::Join(join) => join.columns.get(column).and_then(|(input, own)| self.inputs[*input].origin(*own)),
            _ => None,
        }
    }

    /// The keys of the states that some of the stream's rows have led to, if all states have one key that the rows hold.
    pub(crate) fn state_keys_of(&self, stream: &Stream) -> Result<Option<HashSet<Vec<u8>>>> {
        let key_of = |(part, ordered): (&Self, &Ordered)| {
            let typed = |column: &usize| Some((*part.origin(*column)?, part.types[*column].clone()));
            ordered.partition.iter().map(typed).collect::<Option<(Vec<_>, Vec<_>)>>()
        };
        let mut all = self.streaming_parts().map(key_of);
        let Some(key) = all.next().flatten().filter(|key| !key.0.is_empty()) else { return Ok(None) };
        if all.any(|other| other.as_ref() != Some(&key)) {
            return Ok(None);
        }
        let (attributes, types) = key;
        let codec = RowCodec::new(&types)?;
        let mut keys = HashSet::default();
        for segment in stream.segments() {
            let (open, rows) = (segment.open(), segment.live_rows());
            let columns = attributes.iter().map(|attribute| attribute.read(&stream.definition, &open, &rows));
            let encoded = codec.encode_keys(&columns.collect::<Result<Vec<_>>>()?)?;
            keys.extend((0..rows.len()).map(|row| encoded.get(row).to_vec()));
        }
        Ok(Some(keys))
    }
}
