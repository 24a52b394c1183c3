//! Finds the group of each row, across segments.
//!
//! Each key numbers its values, and a group is a tuple of those numbers. Where rows have cheap codes, such as those of
//! repetitive text or of a time's bucket, a key's value is computed only for the first row with each code.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use multiversion::multiversion;

use super::keys::{Columns, GroupKey, MAX_TIME_BUCKETS, TimeBucketing};
use super::numbering::{Ids, Numbering, PairNumbering, UNSEEN, ValueNumbering};
use crate::{Micros, Result, RowBatch, Segment, Type};

/// Numbers the values of one key.
pub(crate) struct KeyNumbering<'a> {
    key: GroupKey,
    columns: Columns<'a>,
    values: ValueNumbering,
    /// The segment that was last read, the value's number for each of its codes, and where its time buckets end.
    segment: Option<Arc<Segment>>,
    by_code: Vec<u32>,
    bucket_ends: Vec<Micros>,
    /// An expression's labels, and the value's number for each.
    labels: Numbering,
    by_label: Vec<u32>,
}

/// How many of some ends each time has reached.
#[multiversion(targets = "simd")]
fn buckets_of(times: &[Micros], ends: &[Micros]) -> Vec<u32> {
    const FEW: usize = 24;
    if ends.len() > FEW {
        let width = ends[1] - ends[0];
        // Dividing floats that are whole and this small never rounds up to a whole number.
        if ends.windows(2).all(|pair| pair[1] - pair[0] == width) && width < 1 << 32 {
            let (start, last) = (ends[0] - width, ends[ends.len() - 1]);
            return times
                .iter()
                .map(|time| (((*time).clamp(start, last) - start) as f64 / width as f64) as u32)
                .collect();
        }
        return times.iter().map(|time| ends.partition_point(|end| end <= time) as u32).collect();
    }
    let mut buckets = vec![0; times.len()];
    for end in ends {
        for (bucket, time) in buckets.iter_mut().zip(times) {
            *bucket += u32::from(time >= end);
        }
    }
    buckets
}

fn bucket_ends(bucketing: &dyn TimeBucketing, segment: &Segment) -> Vec<Micros> {
    let (earliest, latest) = segment.span().into_inner();
    let ends = std::iter::successors(Some(earliest), |time| Some(bucketing.bucket(*time).1)).skip(1);
    ends.take_while(|end| *end <= latest).take(MAX_TIME_BUCKETS).collect()
}

impl<'a> KeyNumbering<'a> {
    pub fn new(key: GroupKey, columns: Columns<'a>) -> Result<Self> {
        let values = ValueNumbering::new(match key {
            GroupKey::Column(position) => columns.data_type(position),
            GroupKey::Time(_) => &Type::Int8,
        })?;
        Ok(Self {
            key,
            columns,
            values,
            segment: None,
            by_code: Vec::new(),
            bucket_ends: Vec::new(),
            labels: Numbering::default(),
            by_label: Vec::new(),
        })
    }

    fn bytes(&self) -> usize {
        self.values.bytes() + self.labels.bytes() + size_of_val(&self.by_label[..])
    }

    fn number_values(&mut self, batch: &RowBatch) -> Result<Vec<u32>> {
        self.values.number(&match &self.key {
            GroupKey::Column(position) => self.columns.read(*position, batch)?,
            time => time.read(batch.segment, batch.rows, self.columns.stored)?,
        })
    }

    /// The numbers for the rows at some positions of a batch.
    fn number_some(&mut self, batch: &RowBatch, positions: &[u32]) -> Result<Vec<u32>> {
        let rows = Vec::from_iter(positions.iter().map(|position| batch.rows[*position as usize]));
        if rows.is_empty() { Ok(rows) } else { self.number_values(&RowBatch::new(batch.segment, &rows)) }
    }

    /// Turns codes that are below a limit into their values' numbers.
    fn translate(&mut self, batch: &RowBatch, mut codes: Vec<u32>, limit: usize) -> Result<Vec<u32>> {
        self.by_code.resize(limit, UNSEEN);
        let by_code = &self.by_code[..];
        let ids = Vec::from_iter(codes.iter().map(|code| by_code[*code as usize]));
        if !ids.contains(&UNSEEN) {
            return Ok(ids);
        }
        let mut firsts = Vec::new();
        for (position, code) in (0..).zip(&codes) {
            if self.by_code[*code as usize] == UNSEEN {
                self.by_code[*code as usize] = 0;
                firsts.push(position);
            }
        }
        for (id, position) in self.number_some(batch, &firsts)?.into_iter().zip(firsts) {
            self.by_code[codes[position as usize] as usize] = id;
        }
        codes.iter_mut().for_each(|code| *code = self.by_code[*code as usize]);
        Ok(codes)
    }

    pub fn number(&mut self, batch: &RowBatch) -> Result<Ids> {
        let RowBatch { segment, rows, .. } = *batch;
        if !self.segment.as_ref().is_some_and(|last| Arc::ptr_eq(last, segment.segment())) {
            self.segment = Some(segment.segment().clone());
            self.by_code.clear();
            if let GroupKey::Time(bucketing) = &self.key {
                self.bucket_ends = bucket_ends(bucketing.as_ref(), segment);
            }
        }
        let GroupKey::Column(position) = self.key else {
            return match self.bucket_ends.len() {
                0 => Ok(Ids::Same { id: self.translate(batch, vec![0], 1)?[0], rows: rows.len() }),
                MAX_TIME_BUCKETS => self.number_values(batch).map(Ids::Each),
                count => {
                    let buckets = buckets_of(&segment.times_of(rows)?, &self.bucket_ends);
                    self.translate(batch, buckets, count + 1).map(Ids::Each)
                }
            };
        };
        let expression = self.columns.expression(position);
        if let Some(column) = expression.map_or(Some(position), |expression| expression.only_column())
            && let Some((codes, limit)) = segment.codes_of(column, rows)?
        {
            return self.translate(batch, codes, limit).map(Ids::Each);
        }
        let Some(labels) = expression.map(|expression| expression.labels(batch)).transpose()?.flatten() else {
            return self.number_values(batch).map(Ids::Each);
        };
        let mut firsts = Vec::new();
        let mut ids = self.labels.number(&labels, None, &mut firsts);
        let new = self.number_some(batch, &firsts)?;
        self.by_label.extend(new);
        let by_label = &self.by_label[..];
        ids.iter_mut().for_each(|id| *id = by_label[*id as usize]);
        Ok(Ids::Each(ids))
    }
}

/// Numbers groups from zero. Only rows of zones with the same label share a group.
pub(crate) struct Grouper<'a> {
    /// The zones' labels, if there are zones.
    labels: Option<Numbering>,
    label_values: Vec<u32>,
    keys: Vec<KeyNumbering<'a>>,
    /// For each part of the tuple after the first: the pairs of all before it and itself.
    pairs: Vec<PairNumbering>,
    count: usize,
}

impl<'a> Grouper<'a> {
    pub fn new(keys: &[GroupKey], columns: Columns<'a>, has_zones: bool) -> Result<Self> {
        let parts = keys.len() + usize::from(has_zones);
        Ok(Self {
            labels: has_zones.then(Numbering::default),
            label_values: Vec::new(),
            keys: keys.iter().map(|key| KeyNumbering::new(key.clone(), columns)).collect::<Result<_>>()?,
            pairs: (1..parts).map(|_| PairNumbering::default()).collect(),
            count: 0,
        })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn bytes(&self) -> usize {
        self.keys.iter().map(KeyNumbering::bytes).chain(self.pairs.iter().map(PairNumbering::bytes)).sum()
    }

    fn number_labels(&mut self, labels: &[u32]) -> Option<Vec<u32>> {
        let mut firsts = Vec::new();
        let numbering = self.labels.as_mut()?;
        let ids = numbering.number(&Vec::from_iter(labels.iter().copied().map(i64::from)), None, &mut firsts);
        self.label_values.extend(firsts.into_iter().map(|position| labels[position as usize]));
        Some(ids)
    }

    fn number_tuples(
        &mut self,
        mut groups: Option<Ids>,
        rows: usize,
        mut number: impl FnMut(usize, &mut KeyNumbering) -> Result<Ids>,
    ) -> Result<Ids> {
        let mut pairs = self.pairs.iter_mut();
        self.count = self.label_values.len().max(1);
        for (position, key) in self.keys.iter_mut().enumerate() {
            let ids = number(position, key)?;
            self.count = key.values.count();
            groups = Some(match groups.and_then(|earlier| Some((earlier, pairs.next()?))) {
                Some((earlier, pairs)) => {
                    let combined = pairs.number(earlier, ids, self.count);
                    self.count = pairs.len();
                    combined
                }
                None => ids,
            });
        }
        Ok(groups.unwrap_or(Ids::Same { id: 0, rows }))
    }

    /// The groups of some rows, of which there is at least one.
    pub fn groups_of(&mut self, label: u32, batch: &RowBatch) -> Result<Ids> {
        let rows = batch.rows.len();
        let labels = self.number_labels(&[label]).map(|ids| Ids::Same { id: ids[0], rows });
        self.number_tuples(labels, rows, |_, key| key.number(batch))
    }

    /// The same, given the rows' labels and an array for each key.
    pub fn groups_of_values(&mut self, labels: &[u32], values: &[ArrayRef]) -> Result<Vec<u32>> {
        let ids = self.number_labels(labels).map(Ids::Each);
        let number = |position: usize, key: &mut KeyNumbering| key.values.number(&values[position]).map(Ids::Each);
        Ok(self.number_tuples(ids, labels.len(), number)?.into_vec())
    }

    /// Each group's label, and its values as an array for each key.
    pub fn finish(self) -> Result<(Vec<u32>, Vec<ArrayRef>)> {
        let mut ids = Vec::from_iter(0..self.count as u32);
        let mut pairs = self.pairs.iter().rev();
        let mut keys = Vec::new();
        for key in self.keys.iter().rev() {
            let own;
            (ids, own) = match pairs.next() {
                Some(pairs) => ids.iter().map(|id| pairs.pair(*id)).unzip(),
                None => (Vec::new(), ids),
            };
            keys.insert(0, take(&key.values.values()?, &UInt32Array::from(own), None)?);
        }
        let labels = match self.labels {
            Some(_) => ids.into_iter().map(|id| self.label_values[id as usize]).collect(),
            None => vec![0; self.count],
        };
        Ok((labels, keys))
    }
}
