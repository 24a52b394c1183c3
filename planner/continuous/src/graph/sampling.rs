//! What the graph does for queries that sample: it reports their error bounds, and adds skipped rows back later.

use std::time::{Duration, Instant};

use arrow::array::BooleanArray;
use stardb_storage::Micros;
use stardb_types::Result;

use super::sources::Source;
use super::{Attachment, Graph, NodeId, RoundChanges, catch_panics};
use crate::approximate::{ErrorBound, Stratum};
use crate::delta::Delta;
use crate::operators::Round;
use crate::operators::sampler::Sampler;

impl Graph {
    fn sampler_of(&self, attachment: &Attachment) -> Option<(NodeId, &Source, &Sampler)> {
        attachment.nodes.iter().find_map(|id| {
            let source = self.nodes[id].body.source()?;
            Some((*id, source, source.sampler.as_deref()?))
        })
    }

    /// Has a query's sampling schedule forget the rows that have left the query's window.
    pub fn expire(&self, attachment: &Attachment) {
        if let Some((_, source, sampler)) = self.sampler_of(attachment) {
            sampler.schedule.lock().expire(*source.time_window.at(self.time).start());
        }
    }

    pub fn error_bound(&self, attachment: &Attachment) -> Result<Option<ErrorBound>> {
        self.expire(attachment);
        let bounds = self.operators(attachment).map(|operator| operator.error_bound()).collect::<Result<Vec<_>>>()?;
        Ok(bounds.into_iter().flatten().reduce(ErrorBound::then))
    }

    pub fn strata(&self, attachment: &Attachment) -> Result<Vec<Stratum>> {
        let all = self.operators(attachment).map(|operator| operator.strata()).collect::<Result<Vec<_>>>()?;
        Ok(all.into_iter().flatten().collect())
    }

    /// Undoes the sampling of about `rows` rows of a query. Returns the changes and the time that the operators took,
    /// or `None` if there is nothing to repair.
    pub fn repair(&mut self, attachment: &Attachment, rows: usize) -> Option<(RoundChanges, Duration)> {
        self.expire(attachment);
        let (id, source, sampler) = self.sampler_of(attachment)?;
        let schedule = sampler.schedule.lock();
        let position = schedule.to_repair()?;
        let epoch = &schedule.epochs[position];
        let until = epoch.repaired + rows as f64 / epoch.rows.max(1) as f64;
        let commits = epoch.commits.clone();
        let mut narrowed = source.with_filter(source.filter.clone());
        narrowed.filter.narrow_times(epoch.times.clone().unwrap_or(Micros::MAX..=Micros::MAX));
        drop(schedule);
        let changes = catch_panics(|| {
            let mut parts = Vec::new();
            narrowed.dump(self.stream(source.stream)?, self.time, None, &mut |rows, mut stamps| {
                let is_in_epoch: Vec<_> = stamps.iter().map(|(_, arrival)| commits.contains(&arrival.commit)).collect();
                stamps.retain(|(_, arrival)| commits.contains(&arrival.commit));
                if !stamps.is_empty() {
                    parts.push(sampler.repair(
                        &rows.filter(&BooleanArray::from(is_in_epoch))?,
                        &stamps,
                        (position, until),
                    )?);
                }
                Ok(())
            })?;
            Delta::merge(parts)
        });
        sampler.schedule.lock().note_repair(position, until);
        let mut round_changes = self.start_round();
        let start = Instant::now();
        self.emit(id, changes, Vec::new(), &mut round_changes);
        Some((self.run(round_changes, Round::at(self.time, usize::MAX), None), start.elapsed()))
    }
}
