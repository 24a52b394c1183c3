//! The statistics of a query's nodes, for EXPLAIN ANALYZE and for managing load.

use std::time::Duration;

use foldhash::HashMap;
use stardb_query::results::Constraint;
use stardb_storage::ObjectId;
use stardb_storage::aggregate::{Aggregation, Measure, PartialState};
use stardb_types::Result;

use super::attach::NodeKey;
use super::sources::Source;
use super::{Attachment, Graph, MAX_WATCHED_USERS, NodeBody, NodeId};
use crate::operators::Operator;

impl Graph {
    pub(super) fn operators(&self, attachment: &Attachment) -> impl Iterator<Item = &dyn Operator> {
        attachment.nodes.iter().filter_map(|id| {
            if let NodeBody::Operator(operator) = &self.nodes[id].body { Some(&**operator) } else { None }
        })
    }

    pub fn constraints(&self, attachment: &Attachment) -> Vec<Constraint> {
        self.operators(attachment).flat_map(|operator| operator.constraints()).collect()
    }

    /// The time that each node has taken since the last call.
    pub fn take_busy(&mut self) -> HashMap<NodeId, Duration> {
        std::mem::take(&mut self.busy)
    }

    /// The queries that a node's time counts against.
    pub fn users_of(&self, id: NodeId) -> impl Iterator<Item = ObjectId> {
        self.nodes
            .get(&id)
            .into_iter()
            .filter(|node| node.users.len() <= MAX_WATCHED_USERS)
            .flat_map(|node| node.users.iter().copied())
    }

    fn window_rows(&self, source: &Source) -> Result<u64> {
        let filter = source.filter_at(self.time);
        let measures = vec![Measure::Rows];
        let count = Aggregation::new(filter, Vec::new(), measures);
        let groups = stardb_storage::kernel::run(&count, self.stream(source.stream)?, &|_| Ok(()))?;
        Ok(groups
            .states
            .iter()
            .flatten()
            .map(|state| if let PartialState::Count(rows) = state { *rows } else { 0 })
            .sum())
    }

    /// What EXPLAIN ANALYZE shows of a node and those below it.
    pub fn describe(&self, id: NodeId, depth: usize, lines: &mut Vec<String>) -> Result<()> {
        let node = &self.nodes[&id];
        let indent = "  ".repeat(depth);
        let mut figures = vec![node.profile.describe(self.time)];
        if let NodeBody::Stream(source) = &node.body {
            figures.push(format!("window={} rows", self.window_rows(source)?));
        }
        if node.bytes() > 0 {
            figures.push(format!("state={} bytes", node.bytes()));
        }
        if node.route.is_some() {
            figures.push("indexed".to_owned());
        }
        if node.users.len() > 1 {
            figures.push(format!("shared by {} queries", node.users.len()));
        }
        let name = match &*node.key {
            NodeKey::Operation(operation, ..) => operation.to_string(),
            NodeKey::Store(store) => format!("Store of windows: {}", store.stream.name),
            NodeKey::SharedPlan(_, template) => template.describe(),
        };
        lines.push(format!("{indent}{name} ({})", figures.join(", ")));
        if let NodeBody::Operator(operator) = &node.body {
            lines.extend(operator.describe().into_iter().map(|line| format!("{indent}    {line}")));
        }
        node.inputs.iter().try_for_each(|input| self.describe(*input, depth + 1, lines))
    }
}
