//! Ties a join to its reoptimizers and its pruning.

use std::sync::Arc;

use stardb_query::execution::expression::numbers_in;
use stardb_storage::ObjectId;

use super::pruning::{Evict, Pruning};
use super::route::Reoptimizer;
use super::synopsis::Tuple;
use super::{Input, Join};
use crate::operators::ChangeProperties;
use crate::spec::{self, JoinKind, Operation, OperatorPlan};

/// The pruning of an inner join of two streams that only grow, with nothing but selects and projects in between.
pub(super) fn pruning(
    join: &spec::Join,
    plans: &[Arc<OperatorPlan>],
    properties: &[ChangeProperties],
    max_bytes: usize,
) -> Option<Pruning> {
    let origin = |input: usize| -> Option<(ObjectId, Vec<usize>)> {
        let is_plain = |part: &&OperatorPlan| {
            matches!(part.operation, Operation::Stream { .. } | Operation::Filter(_) | Operation::Project(_))
        };
        let lineage = plans[input]
            .lineage()
            .filter(|_| properties[input].only_grows && plans[input].parts().iter().all(is_plain))?;
        let Operation::Stream { stream, attributes, .. } = &lineage.source.operation else { return None };
        let keys = join.equalities.iter().flatten().filter(|column_ref| column_ref.0 == input);
        let used = keys.flat_map(|column_ref| &lineage.columns[column_ref.1]).flat_map(numbers_in);
        let stored = used.filter_map(|column| {
            if let stardb_query::scan::Attribute::Stored(position) = attributes[column] { Some(position) } else { None }
        });
        Some((stream.id, stored.collect()))
    };
    if join.kind != JoinKind::Inner || plans.len() != 2 || join.equalities.is_empty() {
        return None;
    }
    Some(Pruning::new([origin(0)?, origin(1)?], max_bytes))
}

impl Join {
    /// Runs `work` on the pruning, if there is one, with a callback that evicts rows from the synopses.
    pub(super) fn prune<T: Default>(&mut self, work: impl FnOnce(&mut Pruning, Evict) -> T) -> T {
        let Some(pruning) = &mut self.pruning else { return T::default() };
        let result = work(pruning, &mut |input, key| self.inputs[input].synopsis.remove_key(0, key));
        self.inputs.iter_mut().for_each(|input| input.synopsis.sweep());
        result
    }

    /// Removes from the other inputs' caches the entries that a change of input `changed` may have made stale.
    pub(super) fn invalidate(&mut self, changed: usize, tuple: Option<Tuple>) {
        for (_, Input { links, reoptimizer, .. }) in
            self.inputs.iter_mut().enumerate().filter(|(input, _)| *input != changed)
        {
            let Some(cache) = reoptimizer.as_mut().and_then(|reoptimizer| reoptimizer.caching.cache.as_mut()) else {
                continue;
            };
            match (tuple, links.ends.iter().find(|end| end.other.0 == changed && links.keys.len() == 1)) {
                (Some(tuple), Some(end)) => {
                    if let Some(key) = tuple.key(end.other.1) {
                        cache.remove(key);
                    }
                }
                _ => cache.clear(),
            }
        }
    }

    pub(super) fn reoptimizers(&self) -> impl Iterator<Item = (usize, &Reoptimizer)> {
        self.inputs.iter().enumerate().filter_map(|(number, input)| Some((number, input.reoptimizer.as_deref()?)))
    }

    /// The join's lines for EXPLAIN ANALYZE.
    pub(super) fn describe_adaptations(&self) -> Vec<String> {
        let rows: Vec<_> = self.inputs.iter().map(|input| input.synopsis.rows().to_string()).collect();
        let mut lines = vec![format!("Synopses: rows={}", rows.join(", "))];
        for (number, Reoptimizer { reviewed, reorderings, caching, .. }) in self.reoptimizers() {
            let route: Vec<_> = self.inputs[number].route.iter().map(|hop| (hop.input + 1).to_string()).collect();
            let visits = reviewed.visits as f64 / reviewed.changes.max(1) as f64;
            let cache = caching.cache.as_ref().map_or("none".to_owned(), |cache| format!("{} keys", cache.keys()));
            lines.push(format!(
                "Route from input {}: {}; visits={visits:.1}/row, reordered={reorderings}, cache={cache}, caches dropped={}",
                number + 1,
                route.join(", "),
                caching.dropped
            ));
        }
        lines.extend(self.pruning.as_ref().map(|pruning| {
            format!("Dropped by constraints: bytes={}, read again={} times", pruning.dropped_bytes(), pruning.reloads)
        }));
        lines
    }
}
