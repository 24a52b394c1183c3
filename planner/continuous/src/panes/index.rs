//! An index over filters, by cell and then by rarest keyword, so that a row is tested against few filters that it
//! fails.
//!
//! A filter is listed in the [cells](cells_of) that its bounds meet, and one without a region in the cell of level zero.
//! Rows come in Z-order, so a run of them shares its cells' lists.

use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::HashMap;
use stardb_storage::space::{Rect, on_globe, read_point};
use stardb_storage::text::{Dictionary, IdLists};
use stardb_storage::{Error, Filter, Micros, OpenSegment, Result, Stream};
use std::sync::Arc;

use super::grid::{Cell, LEVELS, cell_of, cells_of};

/// A list longer than this is binary searched for each of a row's keywords. A shorter one is scanned.
const SHORT_LIST: usize = 48;
const NO_KEYWORD: u32 = 0;
const UNKNOWN: u32 = u32::MAX;
/// How many of the newest segments tell which keyword is rare.
const SAMPLED_SEGMENTS: usize = 2;

/// A cell's filters without a keyword, and those with one.
type Lists<'a> = [&'a [Candidate]; 2];

#[derive(Clone, Copy)]
struct Candidate {
    bounds: Rect,
    keyword: u32,
    id: u32,
    /// Whether the bounds and the keyword are all that the filter asks.
    is_exact: bool,
}

#[derive(Default)]
struct List {
    /// Sorted by keyword, if `is_sorted`.
    candidates: Vec<Candidate>,
    is_sorted: bool,
    /// How many candidates have no keyword. Valid if `is_sorted`.
    plain: usize,
}

struct Listed {
    filter: Filter,
    keyword: Option<String>,
}

#[derive(Default)]
pub struct QueryIndex {
    filters: HashMap<u32, Listed>,
    lists: HashMap<Cell, List>,
    unsorted: Vec<Cell>,
    /// How many filters each level has.
    levels: [usize; LEVELS],
    /// Each keyword's number, and how many filters are listed under it.
    keywords: HashMap<String, (u32, usize)>,
    last_keyword: u32,
}

fn bounds_of(filter: &Filter) -> Rect {
    filter.regions.iter().map(|region| region.bounds()).fold(Rect::EVERYWHERE, |all, bounds| Rect {
        west: all.west.max(bounds.west),
        south: all.south.max(bounds.south),
        east: all.east.min(bounds.east),
        north: all.north.min(bounds.north),
    })
}

fn rarest<'a>(terms: &'a [String], stream: &Stream) -> Option<&'a String> {
    let newest = stream.segments().rev().filter(|segment| segment.is_in_memory()).take(SAMPLED_SEGMENTS);
    let sample: Vec<_> = newest.filter(|_| terms.len() > 1).map(|segment| segment.open()).collect();
    let rows =
        |segment: &OpenSegment, term: &String| Some(segment.postings(std::slice::from_ref(term)).ok()??.first()?.len());
    terms.iter().min_by_key(|term| sample.iter().filter_map(|segment| rows(segment, term)).sum::<usize>())
}

impl QueryIndex {
    pub fn is_empty(&self) -> bool {
        self.filters.is_empty()
    }

    pub fn filter_count(&self) -> usize {
        self.filters.len()
    }

    pub fn filter(&self, id: u32) -> Option<&Filter> {
        self.filters.get(&id).map(|listed| &listed.filter)
    }

    pub fn insert(&mut self, id: u32, filter: Filter, stream: &Stream) {
        let keyword = rarest(&filter.terms, stream).cloned();
        let number = keyword.clone().map_or(NO_KEYWORD, |keyword| {
            let (number, users) = self.keywords.entry(keyword).or_insert_with(|| {
                self.last_keyword += 1;
                (self.last_keyword, 0)
            });
            *users += 1;
            *number
        });
        let is_exact = filter.regions.iter().all(|region| region.is_its_bounds())
            && filter.terms.len() <= 1
            && filter.times == (Micros::MIN..=Micros::MAX);
        let (level, cells) = cells_of(bounds_of(&filter));
        for cell in cells {
            let list = self.lists.entry(cell).or_insert_with(|| List { is_sorted: true, ..List::default() });
            list.candidates.push(Candidate { bounds: bounds_of(&filter), keyword: number, id, is_exact });
            if list.is_sorted {
                list.is_sorted = false;
                self.unsorted.push(cell);
            }
        }
        self.levels[level] += 1;
        self.filters.insert(id, Listed { filter, keyword });
    }

    pub fn remove(&mut self, id: u32) {
        let Some(Listed { filter, keyword }) = self.filters.remove(&id) else { return };
        let (level, cells) = cells_of(bounds_of(&filter));
        for cell in cells {
            let Some(list) = self.lists.get_mut(&cell) else { continue };
            list.candidates.retain(|candidate| candidate.id != id);
            if list.is_sorted {
                list.is_sorted = false;
                self.unsorted.push(cell);
            }
            if list.candidates.is_empty() {
                self.lists.remove(&cell);
            }
        }
        self.levels[level] -= 1;
        if let Some(keyword) = keyword
            && let Some((_, users)) = self.keywords.get_mut(&keyword)
        {
            *users -= 1;
            if *users == 0 {
                self.keywords.remove(&keyword);
            }
        }
    }

    /// Gets ready to match the rows of a segment.
    pub fn matcher<'a>(&'a mut self, segment: &'a OpenSegment) -> Result<Matcher<'a>> {
        for cell in self.unsorted.drain(..) {
            if let Some(list) = self.lists.get_mut(&cell) {
                list.candidates.sort_by_key(|candidate| candidate.keyword);
                list.plain = list.candidates.partition_point(|candidate| candidate.keyword == NO_KEYWORD);
                list.is_sorted = true;
            }
        }
        let dictionary = if self.keywords.is_empty() { None } else { segment.dictionary()?.map(Arc::as_ref) };
        let numbers = (0..dictionary.map_or(0, Dictionary::len)).map(|_| AtomicU32::new(UNKNOWN)).collect();
        Ok(Matcher { index: self, segment, dictionary, numbers })
    }

    fn matches(
        &self,
        segment: &OpenSegment,
        rows: &[u32],
        mut terms: Terms,
        mut found: impl FnMut(u32, u32),
    ) -> Result<Vec<(u32, Error)>> {
        let [x, y] = segment.points_of(&rows[..rows.partition_point(|row| (*row as usize) < segment.point_count())])?;
        let times = segment.times_of(rows)?;
        // For each level in use, the cell of the last row and its lists.
        let mut levels: Vec<(usize, Option<Cell>, Lists)> =
            (0..LEVELS).filter(|level| self.levels[*level] > 0).map(|level| (level, None, [&[][..]; 2])).collect();
        let mut failed = Vec::new();
        for (position, row) in rows.iter().copied().enumerate() {
            terms.move_to(position);
            let Some((&x, &y)) = x.get(position).zip(y.get(position)) else {
                self.match_unindexed(segment, (row, times[position]), &mut terms, &mut found, &mut failed)?;
                continue;
            };
            for (level, last, lists) in &mut levels {
                let cell = cell_of(*level, x, y);
                if *last != Some(cell) {
                    *last = Some(cell);
                    *lists = self.lists_of(cell);
                }
                let mut test = |candidate: &Candidate, terms: &mut Terms| {
                    if candidate.is_exact || {
                        let filter = &self.filters[&candidate.id].filter;
                        filter.times.contains(&times[position])
                            && filter.regions.iter().all(|region| region.covers(x, y))
                            && terms.has_all(&filter.terms)
                    } {
                        found(candidate.id, row);
                    }
                };
                let is_near = |candidate: &&Candidate| candidate.bounds.covers(x, y);
                lists[0].iter().filter(is_near).for_each(|candidate| test(candidate, &mut terms));
                if lists[1].len() <= SHORT_LIST {
                    for candidate in lists[1].iter().filter(is_near) {
                        if terms.keywords(self).contains(&candidate.keyword) {
                            test(candidate, &mut terms);
                        }
                    }
                } else {
                    for position in 0..terms.keywords(self).len() {
                        let listed = with_keyword(lists[1], terms.keywords[position]);
                        listed.filter(is_near).for_each(|candidate| test(candidate, &mut terms));
                    }
                }
            }
        }
        Ok(failed)
    }

    fn lists_of(&self, cell: Cell) -> Lists<'_> {
        self.lists.get(&cell).map_or([&[]; 2], |list| list.candidates.split_at(list.plain).into())
    }

    /// Matches a row that has no point on the globe.
    fn match_unindexed(
        &self,
        segment: &OpenSegment,
        (row, time): (u32, Micros),
        terms: &mut Terms,
        found: &mut impl FnMut(u32, u32),
        failed: &mut Vec<(u32, Error)>,
    ) -> Result<()> {
        let is_somewhere = |value: &&[u8]| read_point(value).is_none_or(|(x, y)| !on_globe(x, y) && !(x + y).is_nan());
        let location = segment.unindexed_location(row)?.filter(is_somewhere);

        let candidates: Vec<u32> = match (location, self.lists_of((0, 0, 0))) {
            (Some(_), _) => self.filters.keys().copied().collect(),
            (None, [plain, keyed]) => {
                let keyed = terms.keywords(self).iter().flat_map(|keyword| with_keyword(keyed, *keyword));
                plain.iter().chain(keyed).map(|candidate| candidate.id).collect()
            }
        };
        for id in candidates {
            let filter = &self.filters[&id].filter;
            if filter.times.contains(&time) && terms.has_all(&filter.terms) {
                let mut covered =
                    filter.regions.iter().map(|region| location.map_or(Ok(false), |value| region.covers_value(value)));
                match covered.find(|result| !matches!(result, Ok(true))) {
                    None => found(id, row),
                    Some(result) => failed.extend(result.err().map(|error| (id, error))),
                }
            }
        }
        Ok(())
    }
}

/// Matches the rows of one segment, on any number of threads.
pub struct Matcher<'a> {
    index: &'a QueryIndex,
    segment: &'a OpenSegment,
    dictionary: Option<&'a Dictionary>,
    /// The keyword number of each term of the segment that has been looked up.
    numbers: Vec<AtomicU32>,
}

impl Matcher<'_> {
    /// Calls `found(filter, row)` for each match among some ascending rows. Returns the filters that could
    /// not be tested on some row.
    pub fn matches(&self, rows: &[u32], found: impl FnMut(u32, u32)) -> Result<Vec<(u32, Error)>> {
        let lists = self.dictionary.map(|_| self.segment.terms_of(rows)).transpose()?;
        let terms = Terms { text: self.dictionary.zip(lists.as_ref()), numbers: &self.numbers, ..Terms::default() };
        self.index.matches(self.segment, rows, terms, found)
    }
}

fn with_keyword(list: &[Candidate], keyword: u32) -> impl Iterator<Item = &Candidate> {
    let later = &list[list.partition_point(|candidate| candidate.keyword < keyword)..];
    later.iter().take_while(move |candidate| candidate.keyword == keyword)
}

/// The terms of the row at hand.
#[derive(Default)]
struct Terms<'a> {
    text: Option<(&'a Dictionary, &'a IdLists)>,
    numbers: &'a [AtomicU32],
    /// Which of the lists is the row's.
    position: usize,
    keywords: Vec<u32>,
    has_keywords: bool,
}

impl Terms<'_> {
    fn move_to(&mut self, position: usize) {
        self.position = position;
        self.has_keywords = false;
    }

    /// The numbers of the row's terms that are some filter's keyword.
    fn keywords(&mut self, index: &QueryIndex) -> &[u32] {
        let had_keywords = self.has_keywords;
        self.has_keywords = true;
        if let Some((dictionary, lists)) = self.text
            && !had_keywords
        {
            self.keywords.clear();
            for id in lists.get(self.position) {
                let mut number = self.numbers[*id as usize].load(Ordering::Relaxed);
                if number == UNKNOWN {
                    number = index.keywords.get(dictionary.get(*id)).map_or(NO_KEYWORD, |(number, _)| *number);
                    self.numbers[*id as usize].store(number, Ordering::Relaxed);
                }
                if number != NO_KEYWORD {
                    self.keywords.push(number);
                }
            }
        }
        &self.keywords
    }

    fn has_all(&self, wanted: &[String]) -> bool {
        let has = |term: &String| {
            self.text.is_some_and(|(dictionary, lists)| {
                lists.get(self.position).iter().any(|id| dictionary.get(*id) == term)
            })
        };
        wanted.iter().all(has)
    }
}
