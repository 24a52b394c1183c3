//! How the graph of a query in event time sees its streams, and the states of its streaming operators.

use std::sync::Arc;

use parking_lot::RwLock;
use serde_bytes::ByteBuf;
use stardb_query::scan::TimeWindow;
use stardb_storage::{Micros, Stream};
use stardb_types::{Error, Result};

use super::attach::NodeKey;
use super::{Attachment, Graph, NodeBody, NodeId};
use crate::late::LateRows;
use crate::operators::Round;
use crate::spec::{Operation, Ordered};
use crate::timing::Timing;

pub(crate) struct Delay {
    pub timing: Arc<Timing>,
    pub earliest: Earliest,
    pub late: Arc<RwLock<LateRows>>,
}

/// The first rows that a graph sees, however far behind the clock it starts.
#[derive(Clone, Copy)]
pub(crate) enum Earliest {
    /// Those that retention has not hidden when the clock shows this.
    RetainedAt(Micros),
    /// Those after this event time, up to which saved states have taken the rows in.
    After(Micros),
}

impl Delay {
    pub(super) fn first_time(&self, stream: &Stream) -> Micros {
        match self.earliest {
            Earliest::RetainedAt(clock) => stream.horizon(clock),
            Earliest::After(time) => stream.floor.max(time + 1),
        }
    }
}

impl Graph {
    /// The event times that any window on a stream is limited to.
    pub(super) fn visible_times(&self, stream: &Stream) -> TimeWindow {
        self.delay.as_ref().map_or(TimeWindow::retained_by(stream), |delay| delay.timing.visible_times(stream))
    }

    fn streaming_nodes(&self, attachment: &Attachment) -> Vec<NodeId> {
        let is_streaming = |id: &NodeId| {
            matches!(
                *self.nodes[id].key,
                NodeKey::Operation(Operation::Ordered(Ordered { is_streaming: true, .. }), ..)
            )
        };
        attachment.nodes.iter().copied().filter(is_streaming).collect()
    }

    pub fn save_streaming(&self, attachment: &Attachment) -> Result<Vec<ByteBuf>> {
        let save = |id: NodeId| match &self.nodes[&id].body {
            NodeBody::Operator(operator) => operator.save().map(ByteBuf::from),
            _ => None,
        };
        let states = self.streaming_nodes(attachment).into_iter().map(save).collect::<Option<_>>();
        states.ok_or_else(|| Error::internal("a state cannot be saved"))
    }

    pub fn restore_streaming(&mut self, attachment: &Attachment, states: &[ByteBuf]) -> Result<()> {
        for (id, state) in self.streaming_nodes(attachment).into_iter().zip(states) {
            if let Some(NodeBody::Operator(operator)) = self.nodes.get_mut(&id).map(|node| &mut node.body) {
                operator.restore(state, &mut Round::at(self.time, usize::MAX))?;
            }
        }
        Ok(())
    }
}
