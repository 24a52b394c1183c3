//! How the inputs of a join are linked, and what each is indexed by.

use std::sync::Arc;

use stardb_storage::space::Predicate;
use stardb_types::Result;

use crate::delta::RowCodec;
use crate::spec::{self, JoinColumn, OperatorPlan};

/// What an input is looked up by.
#[derive(Clone)]
pub(super) struct JoinKey {
    pub columns: Vec<usize>,
    pub role: KeyKind,
}

#[derive(Clone)]
pub(super) enum KeyKind {
    Equal(RowCodec),
    Location,
    Shape(Predicate),
}

/// One input's end of a link between two inputs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct LinkEnd {
    /// The position of the key among this input's keys.
    pub key: usize,
    /// The other input, and the position of its key.
    pub other: (usize, usize),
}

#[derive(Clone, Default)]
pub(super) struct Links {
    pub keys: Vec<JoinKey>,
    pub ends: Vec<LinkEnd>,
}

/// The equalities and those that follow from them, so that a change can go to any input that shares its key.
fn implied(written: &[[JoinColumn; 2]]) -> Vec<[JoinColumn; 2]> {
    let mut classes: Vec<Vec<JoinColumn>> = Vec::new();
    for pair in written {
        let joined = classes
            .extract_if(.., |class| pair.iter().any(|place| class.contains(place)))
            .flatten()
            .chain(*pair)
            .collect();
        classes.push(joined);
    }
    let mut all: Vec<_> = written.iter().map(|[a, b]| [*a.min(b), *a.max(b)]).collect();
    for class in &classes {
        for (a, b) in class.iter().flat_map(|a| class.iter().map(move |b| (*a, *b))).filter(|(a, b)| a.0 < b.0) {
            let is_known = all.iter().any(|[c, d]| (c.0, d.0) == (a.0, b.0) && class.contains(c));
            if !is_known {
                all.push([a, b]);
            }
        }
    }
    all.sort_unstable_by_key(|[a, b]| (a.0, b.0, a.1, b.1));
    all
}

/// The links of each input. Links over the same columns share a key.
pub(super) fn of(join: &spec::Join, inputs: &[Arc<OperatorPlan>]) -> Result<Vec<Links>> {
    let mut all = vec![Links::default(); inputs.len()];
    let mut link = |sides: [(usize, JoinKey); 2]| {
        let places = sides.map(|(input, key)| {
            let keys = &mut all[input].keys;
            if keys.iter().all(|known| known.columns != key.columns) {
                keys.push(key.clone());
            }
            (input, keys.iter().take_while(|known| known.columns != key.columns).count())
        });
        for ((input, key), other) in places.into_iter().zip(places.into_iter().rev()) {
            all[input].ends.push(LinkEnd { key, other });
        }
    };
    for pairs in implied(&join.equalities).chunk_by(|[a, b], [c, d]| (a.0, b.0) == (c.0, d.0)) {
        let side = |side: usize| -> Result<_> {
            let input = pairs[0][side].0;
            let columns = pairs.iter().map(|pair| pair[side].1).collect::<Vec<_>>();
            let types: Vec<_> = columns.iter().map(|column| inputs[input].types[*column].clone()).collect();
            Ok((input, JoinKey { columns, role: KeyKind::Equal(RowCodec::new(&types)?) }))
        };
        link([side(0)?, side(1)?]);
    }
    if let Some(([location, shape], predicate)) = join.spatial {
        let key = |(input, column): JoinColumn, role| (input, JoinKey { columns: vec![column], role });
        link([key(location, KeyKind::Location), key(shape, KeyKind::Shape(predicate))]);
    }
    Ok(all)
}
