//! A stream whose rows are on other nodes, and of which this node has a copy from some time on, or none.

use std::fmt::Debug;
use std::sync::Arc;

use super::{FirstRows, Stream};
use crate::aggregate::{Aggregation, Groups};
use crate::{CommitNumber, Filter, Micros, Result, Segment};
use crate::{Fingerprint, KeyProbe, RowSet};

/// The nodes that have all of a stream's rows as of one commit.
pub trait RemoteStream: Debug + Send + Sync {
    /// The groups of each node.
    fn aggregate(&self, aggregation: &Aggregation) -> Result<Vec<Groups>>;

    /// The matching rows, which are fetched as they are read.
    fn rows(&self, filter: &Filter) -> Box<dyn Iterator<Item = Result<Arc<Segment>>> + '_>;

    /// Matching rows among which are the first in some order.
    fn first_rows(&self, filter: &Filter, order: &FirstRows) -> Result<Vec<Arc<Segment>>>;

    /// The matching rows that are in a set.
    fn listed_rows(&self, filter: &Filter, rows: &Arc<RowSet>) -> Result<Vec<Arc<Segment>>>;

    /// Those of some keys that a matching row has.
    fn taken_keys(&self, filter: &Filter, probes: Vec<KeyProbe>) -> Result<Vec<Fingerprint>>;
}

impl Stream {
    /// The same stream with other rows, which are all that it has.
    pub fn with_rows(&self, segments: &[Arc<Segment>]) -> Self {
        let mut stream = Self::new(self.definition.clone(), self.floor);
        stream.add(segments);
        Self { rewritten: self.rewritten, ..stream }
    }

    /// Marks the stream as a copy that has every row from `from` on, or none if `from` is `MAX`.
    pub fn backed_by(self, from: Micros, remote: Arc<dyn RemoteStream>) -> Self {
        Self { copy: Some((from, remote)), ..self }
    }

    pub fn is_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// The nodes to ask for the rows that match a filter, unless all of those rows are here.
    pub fn remote_for(&self, filter: &Filter) -> Option<&dyn RemoteStream> {
        let (_, remote) = self.copy.as_ref().filter(|(from, _)| *from == Micros::MAX || filter.times.start() < from)?;
        Some(&**remote)
    }

    /// The stream without the rows of later commits.
    pub fn as_of(&self, commit: CommitNumber) -> Result<Self> {
        let mut stream = self.clone();
        for segment in self.segments().filter(|segment| segment.may_be_after(commit)) {
            let open = segment.open();
            let mut rows = Vec::from_iter(0..segment.rows() as u32);
            open.keep_committed(&mut rows, CommitNumber(0), commit)?;
            stream.remove(std::slice::from_ref(segment));
            stream.add(open.subset(&rows)?.as_slice());
        }
        Ok(stream)
    }

    /// This copy after a later commit, which has turned the original stream into `later` and added `appended`.
    pub fn followed_by(&self, later: &Self, appended: &[Arc<Segment>]) -> Self {
        let mut copy = self.clone();
        copy.definition = later.definition.clone();
        copy.floor = later.floor;
        copy.rewritten = later.rewritten;
        copy.add(appended);
        copy
    }
}
