//! A stream whose rows are on other nodes, and of which this node has a copy from some time on, or none.

use std::fmt::Debug;
use std::sync::Arc;

use super::Stream;
use crate::aggregate::{Aggregation, Groups};
use crate::{CommitNumber, Filter, Micros, Result, Segment};

/// The nodes that have all of a stream's rows as of one commit.
pub trait RemoteStream: Debug + Send + Sync {
    /// The groups of each node.
    fn aggregate(&self, aggregation: &Aggregation) -> Result<Vec<Groups>>;

    /// The matching rows. If some columns and a count are given, those that are not among that many
    /// newest for their values may be left out.
    fn rows(&self, filter: &Filter, newest: Option<(&[usize], usize)>) -> Result<Vec<Arc<Segment>>>;
}

impl Stream {
    /// The same stream with other rows, which are all that it has.
    pub fn with_rows(&self, segments: &[Arc<Segment>]) -> Self {
        let mut stream = Self::new(self.definition.clone(), self.floor);
        stream.add(segments);
        Self { rewritten: self.rewritten, ..stream }
    }

    /// Declares its rows a copy of those from some time on, or of none if that is `MAX`.
    pub fn backed_by(self, from: Micros, elsewhere: Arc<dyn RemoteStream>) -> Self {
        Self { copy: Some((from, elsewhere)), ..self }
    }

    pub fn is_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// Who has the rows that match a filter, unless all of them are here.
    pub fn remote_for(&self, filter: &Filter) -> Option<&dyn RemoteStream> {
        let (_, elsewhere) =
            self.copy.as_ref().filter(|(from, _)| *from == Micros::MAX || filter.times.start() < from)?;
        Some(&**elsewhere)
    }

    /// The stream without the rows of later commits.
    pub fn as_of(&self, commit: CommitNumber) -> Result<Self> {
        let mut stream = self.clone();
        for segment in self.segments().filter(|segment| segment.may_be_after(commit)) {
            let (open, mut rows) = (segment.open(), Vec::from_iter(0..segment.rows() as u32));
            open.keep_committed(&mut rows, CommitNumber(0), commit)?;
            stream.remove(std::slice::from_ref(segment));
            stream.add(open.subset(&rows)?.as_slice());
        }
        Ok(stream)
    }

    /// A copy as of a later commit, which has made the stream itself into `later` and appended some rows.
    pub fn followed_by(&self, later: &Self, appended: &[Arc<Segment>]) -> Self {
        let mut copy = self.clone();
        (copy.definition, copy.floor, copy.rewritten) = (later.definition.clone(), later.floor, later.rewritten);
        copy.add(appended);
        copy
    }
}
