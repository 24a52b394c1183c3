//! When a key has entered or left a zone. Snapshot queries and continuous ones both go by this.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::ArrayRef;
use serde::{Deserialize, Serialize};
use stardb_functions::scalar::order::compare;
use stardb_storage::space::{Shape, read_point};
use stardb_storage::{CommitNumber, Micros, ObjectId, Table, Type};
use stardb_types::Result;
use stardb_types::value::Value;

/// The zones of one state of a table. Rows with the same name are one zone.
#[derive(Clone)]
pub struct CrossingRule {
    table: Arc<Table>,
    /// The position of the column with the names.
    name: usize,
    pub min_stay: Micros,
    /// A commit at which the table was in this state.
    commit: CommitNumber,
}

/// A zone that a key is in, or has stepped into.
#[derive(Serialize, Deserialize)]
struct Visit {
    zone: Value<'static>,
    /// Whether the last event was an entry.
    has_entered: bool,
    /// The time and place of the first position on the other side, until that change counts.
    change: Option<(Micros, Box<[u8]>)>,
}

/// What the earlier positions of one key have shown, in the order of the zones' names.
#[derive(Default, Serialize, Deserialize)]
pub struct Visits(Vec<Visit>);

impl Visits {
    pub fn heap_bytes(&self) -> usize {
        let of_visit =
            |visit: &Visit| visit.zone.heap_bytes() + visit.change.as_ref().map_or(0, |(_, place)| place.len());
        self.0.capacity() * size_of::<Visit>() + self.0.iter().map(of_visit).sum::<usize>()
    }
}

/// The columns `time`, `loc`, `zone` and `event`.
pub type Crossing<'a> = [Value<'a>; 4];

fn is_empty(place: &[u8]) -> Result<bool> {
    Ok(match read_point(place) {
        Some((x, y)) => x.is_nan() || y.is_nan(),
        None => geo::HasDimensions::is_empty(&Shape::decode_without_empty_parts(place)?.geometry),
    })
}

impl CrossingRule {
    pub fn new(table: Arc<Table>, name: usize, min_stay: Micros, commit: CommitNumber) -> Self {
        Self { table, name, min_stay, commit }
    }

    pub fn zone_type(&self) -> &Type {
        &self.table.definition.columns[self.name].data_type
    }

    /// Takes a key's next position, and gives the events that it shows, exits first.
    pub fn step(
        &self,
        Visits(visits): &mut Visits,
        time: Micros,
        place: &[u8],
        out: &mut dyn FnMut(Crossing) -> Result<()>,
    ) -> Result<()> {
        let names: &ArrayRef = self.table.all_rows()?.column(self.name);
        let mut zones = smallvec::SmallVec::<[Value; 4]>::new();
        self.table.covering()?.search(place, |row| {
            zones.push(Value::at(names, row as usize));
            ControlFlow::Continue(())
        })?;
        if zones.is_empty() && (visits.is_empty() || is_empty(place)?) {
            return Ok(());
        }
        for zone in &zones {
            if let Err(position) = visits.binary_search_by(|visit| compare(&visit.zone, zone)) {
                visits.reserve_exact(1);
                visits.insert(position, Visit { zone: zone.clone().into_owned(), has_entered: false, change: None });
            }
        }
        let mut has_changes = false;
        for visit in visits.iter_mut() {
            if zones.iter().any(|zone| compare(zone, &visit.zone).is_eq()) == visit.has_entered {
                has_changes |= visit.change.take().is_some();
            } else {
                visit.change.get_or_insert_with(|| (time, place.into()));
                has_changes = true;
            }
        }
        if !has_changes {
            return Ok(());
        }
        for (is_entry, event) in [(false, "exit"), (true, "enter")] {
            for visit in visits.iter_mut().filter(|visit| visit.has_entered != is_entry) {
                if let Some((since, place)) = visit.change.take_if(|(since, _)| time - *since >= self.min_stay) {
                    visit.has_entered = is_entry;
                    out([since.into(), Value::Bytes((*place).into()), visit.zone.clone(), event.into()])?;
                }
            }
        }
        visits.retain(|visit| visit.has_entered || visit.change.is_some());
        Ok(())
    }

    fn identity(&self) -> (ObjectId, usize, Micros, CommitNumber) {
        (self.table.definition.id, self.name, self.min_stay, self.commit)
    }
}

impl PartialEq for CrossingRule {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for CrossingRule {}

impl Hash for CrossingRule {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Debug for CrossingRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Crossings: {}", self.table.definition.name)
    }
}
