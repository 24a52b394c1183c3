//! When a key has entered or left a zone. Snapshot queries and continuous ones both go by this.

use std::convert::Infallible;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, LargeBinaryArray};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;
use stardb_functions::scalar::order::compare;
use stardb_storage::parallel::Helpers;
use stardb_storage::space::{Shape, read_point};
use stardb_storage::{CommitNumber, Micros, ObjectId, Table, Type};
use stardb_types::Result;
use stardb_types::value::Value;

/// A thread looks up this many places at a time.
const CHUNK_PLACES: usize = 2048;

/// The zones of one state of a table. Rows with the same name are one zone.
#[derive(Clone)]
pub struct CrossingRule {
    table: Arc<Table>,
    /// The position of the column with the names.
    name: usize,
    /// Each row's name, once a key has been in its zone. All visits share it.
    names: Arc<[OnceLock<Zone>]>,
    pub min_stay: Micros,
    /// A commit at which the table was in this state.
    commit: CommitNumber,
}

type Zone = Arc<Value<'static>>;

/// A zone that a key is in, or has stepped into.
#[derive(Serialize, Deserialize)]
struct Visit {
    zone: Zone,
    /// Whether the last event was an entry.
    has_entered: bool,
    /// The time and place of the first position on the other side, until that change counts.
    change: Option<Box<(Micros, Box<[u8]>)>>,
}

/// What the earlier positions of one key have shown, in the order of the zones' names.
#[derive(Default)]
pub struct Visits(SmallVec<[Visit; 1]>);

impl Serialize for Visits {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.0[..].serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Visits {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(|visits| Self(visits.into()))
    }
}

impl Visits {
    pub fn heap_bytes(&self) -> usize {
        let changes = self.0.iter().filter_map(|visit| visit.change.as_deref());
        let spilled = if self.0.spilled() { self.0.capacity() * size_of::<Visit>() } else { 0 };
        spilled + changes.map(|change| size_of_val(change) + change.1.len()).sum::<usize>()
    }
}

/// Where a position is, as far as that can show that it changes nothing.
#[derive(Clone, Copy)]
pub enum Whereabouts {
    Outside,
    /// The row of the only zone that holds it.
    Within(u32),
    Unknown,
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
    pub fn new(table: Arc<Table>, name: usize, min_stay: Micros, commit: CommitNumber) -> Result<Self> {
        let names = std::iter::repeat_with(OnceLock::new).take(table.all_rows()?.num_rows()).collect();
        Ok(Self { table, name, names, min_stay, commit })
    }

    /// The table and the column that the zones' names are from.
    pub fn names(&self) -> (ObjectId, usize) {
        (self.table.definition.id, self.name)
    }

    pub fn zone_type(&self) -> &Type {
        &self.table.definition.columns[self.name].data_type
    }

    /// Looks up many positions at once, on all cores. Most then need no [`Self::step`].
    pub fn locate(&self, places: &LargeBinaryArray) -> Result<Vec<Whereabouts>> {
        let covering = self.table.covering()?;
        let of_place = |place: Option<&[u8]>| {
            let mut found = Whereabouts::Outside;
            let searched = place.map(|place| {
                covering.search(place, |row| {
                    found =
                        if let Whereabouts::Outside = found { Whereabouts::Within(row) } else { Whereabouts::Unknown };
                    ControlFlow::Continue(())
                })
            });
            if let Some(Ok(())) = searched { found } else { Whereabouts::Unknown }
        };
        let starts = Vec::from_iter((0..places.len()).step_by(CHUNK_PLACES));
        let Ok(chunks) = Helpers::Pool.map(&starts, |start| {
            let own = places.slice(*start, CHUNK_PLACES.min(places.len() - start));
            Ok::<_, Infallible>(Vec::from_iter(own.iter().map(of_place)))
        });
        Ok(chunks.concat())
    }

    /// Whether a position is sure to leave a key's visits as they are.
    #[inline]
    pub fn stays(&self, Visits(visits): &Visits, whereabouts: Whereabouts) -> bool {
        match (&visits[..], whereabouts) {
            ([], Whereabouts::Outside) => true,
            ([Visit { zone, change: None, .. }], Whereabouts::Within(row)) => {
                self.names[row as usize].get().is_some_and(|own| Arc::ptr_eq(own, zone))
            }
            _ => false,
        }
    }

    /// Takes a key's next position, and gives the events that it shows, exits first.
    pub fn step(
        &self,
        Visits(visits): &mut Visits,
        time: Micros,
        place: &[u8],
        out: &mut dyn FnMut(Crossing) -> Result<()>,
    ) -> Result<()> {
        let names = self.table.all_rows()?.column(self.name);
        let mut zones = SmallVec::<[&Zone; 4]>::new();
        self.table.covering()?.search(place, |row| {
            zones.push(self.names[row as usize].get_or_init(|| Arc::new(Value::at(names, row as usize).into_owned())));
            ControlFlow::Continue(())
        })?;
        let stays = |(visit, zone): (&Visit, &&Zone)| Arc::ptr_eq(&visit.zone, zone) && visit.change.is_none();
        if zones.len() == visits.len() && visits.iter().zip(&zones).all(stays) || zones.is_empty() && is_empty(place)? {
            return Ok(());
        }
        for zone in zones.iter().copied() {
            match visits.binary_search_by(|visit| compare(&visit.zone, zone)) {
                Ok(position) => visits[position].zone = zone.clone(),
                Err(position) => {
                    visits.insert(position, Visit { zone: zone.clone(), has_entered: false, change: None })
                }
            }
        }
        let mut has_changes = false;
        for visit in visits.iter_mut() {
            if zones.iter().any(|zone| compare(zone, &visit.zone).is_eq()) == visit.has_entered {
                has_changes |= visit.change.take().is_some();
            } else {
                visit.change.get_or_insert_with(|| Box::new((time, place.into())));
                has_changes = true;
            }
        }
        if !has_changes {
            return Ok(());
        }
        for (is_entry, event) in [(false, "exit"), (true, "enter")] {
            for visit in visits.iter_mut().filter(|visit| visit.has_entered != is_entry) {
                if let Some(change) = visit.change.take_if(|change| time.saturating_sub(change.0) >= self.min_stay) {
                    let (since, place) = *change;
                    visit.has_entered = is_entry;
                    out([since.into(), Value::Bytes((*place).into()), Value::clone(&visit.zone), event.into()])?;
                }
            }
        }
        visits.retain(|visit| visit.has_entered || visit.change.is_some());
        visits.shrink_to_fit();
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
