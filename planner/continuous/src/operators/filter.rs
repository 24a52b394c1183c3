//! Select. The conditions that are joined by AND run one after another, in the order that costs least for the
//! latest rows (A-Greedy; Babu et al., 2004).
//!
//! The order changes no result. A row that any condition rejects is dropped. A row that none rejects becomes a row
//! error if any condition fails for it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use arrow::array::{Array, BooleanArray};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::split_conjunction;
use stardb_storage::Type;
use stardb_types::Result;

use super::{Expressions, Operator, OperatorConfig, Round};
use crate::delta::Delta;
use crate::spec::brief;

/// A trial evaluates every condition on this many rows of a batch.
const TRIED_ROWS: usize = 128;
/// The outcomes of this many tried rows are kept.
const KEPT_ROWS: usize = 256;
/// Between two trials the filter works this many times as long as a trial takes, which bounds their overhead.
const WORK_FACTOR: u32 = 100;

struct Condition {
    test: Expressions,
    text: String,
    /// Seconds for each row.
    cost: f64,
}

pub(crate) struct Filter {
    conditions: Vec<Condition>,
    order: Vec<usize>,
    /// For each row that has been tried, a bit for each condition that rejects it.
    rejections: VecDeque<u64>,
    /// The working time left before the next trial. `None` if the filter does not adapt.
    until_trial: Option<Duration>,
    reorderings: usize,
}

fn rejects(truths: &BooleanArray, row: usize) -> bool {
    truths.is_null(row) || !truths.value(row)
}

/// The parts of a condition that each reject a row, whatever the others give.
pub(crate) fn conditions_of(whole: &Expr) -> Vec<&Expr> {
    Some(split_conjunction(whole)).filter(|parts| parts.len() <= u64::BITS as usize).unwrap_or(vec![whole])
}

impl Filter {
    pub fn new(whole: &Expr, input: &[Type], config: &OperatorConfig) -> Result<Self> {
        let parts = conditions_of(whole);
        let condition = |part: &Expr| {
            Ok(Condition {
                test: Expressions::of_condition(part, input, config.runtime)?,
                text: brief(part),
                cost: 0.0,
            })
        };
        Ok(Self {
            order: (0..parts.len()).collect(),
            until_trial: (config.is_adaptive && parts.len() > 1).then_some(Duration::ZERO),
            conditions: parts.into_iter().map(condition).collect::<Result<_>>()?,
            rejections: VecDeque::new(),
            reorderings: 0,
        })
    }

    /// Tries every condition on some of the rows.
    #[inline(never)]
    fn profile(&mut self, rows: &Delta) -> Result<()> {
        let tried = rows.reordered((0..rows.len() as u32).step_by(rows.len().div_ceil(TRIED_ROWS)).collect())?;
        let mut rejections = vec![0; tried.len()];
        for (bit, condition) in self.conditions.iter_mut().enumerate() {
            let start = Instant::now();
            let mut failed = Vec::new();
            let truths = condition.test.holds(&tried, &mut |row, _| failed.push(row))?;
            let cost = start.elapsed().as_secs_f64() / tried.len() as f64;
            // A thread that is interrupted makes a time too long, and never too short.
            condition.cost = if condition.cost == 0.0 { cost } else { cost.min(2.0 * condition.cost) };
            for (row, rejection) in rejections.iter_mut().enumerate() {
                *rejection |= u64::from(rejects(&truths, row) && !failed.contains(&row)) << bit;
            }
        }
        self.rejections.extend(rejections);
        self.rejections.drain(..self.rejections.len().saturating_sub(KEPT_ROWS));
        Ok(())
    }

    /// Orders the conditions greedily: next comes the one that rejects the most remaining rows for its cost.
    fn reorder(&mut self) {
        let mut left = Vec::from(self.rejections.clone());
        let mut waiting = self.order.clone();
        let mut order = Vec::new();
        while !waiting.is_empty() {
            let worth = |position: usize| {
                let rejected = left.iter().filter(|bits| *bits >> waiting[position] & 1 == 1).count();
                // The current order stays unless another condition is clearly better.
                rejected as f64 / self.conditions[waiting[position]].cost.max(1e-12)
                    * if position == 0 { 1.5 } else { 1.0 }
            };
            let best = (0..waiting.len()).rev().max_by(|a, b| worth(*a).total_cmp(&worth(*b))).unwrap_or(0);
            let next = waiting.remove(best);
            order.push(next);
            left.retain(|bits| bits >> next & 1 == 0);
        }
        self.reorderings += usize::from(order != self.order);
        self.order = order;
    }

    /// The slow path of [`Operator::pass`], for a batch in which a condition fails for some row.
    fn pass_failing(&self, rows: &Delta, round: &mut Round) -> Result<Delta> {
        let mut left = (0..rows.len() as u32).collect::<Vec<_>>();
        let mut errors = BTreeMap::new();
        for Condition { test, .. } in &self.conditions {
            if left.is_empty() {
                break;
            }
            let mut has_failed = vec![false; left.len()];
            let truths = test.holds(&rows.reordered(left.clone())?, &mut |row, error| {
                has_failed[row] = true;
                errors.entry(left[row]).or_insert(error);
            })?;
            let stays = |(position, _): &(usize, u32)| has_failed[*position] || !rejects(&truths, *position);
            left = left.into_iter().enumerate().filter(stays).map(|(_, row)| row).collect();
        }
        left.retain(|row| match errors.remove(row) {
            Some(error) => {
                round.fail(rows, *row as usize, error);
                false
            }
            None => true,
        });
        rows.reordered(left)
    }
}

impl Operator for Filter {
    fn step(&mut self, inputs: &[&Delta], round: &mut Round) -> Result<Delta> {
        let Some(mut until_trial) = self.until_trial else { return self.pass(0, inputs[0], round) };
        if until_trial.is_zero() && !inputs[0].is_empty() {
            let start = Instant::now();
            self.profile(inputs[0])?;
            self.reorder();
            until_trial = start.elapsed() * WORK_FACTOR;
        }
        let start = Instant::now();
        let passed = self.pass(0, inputs[0], round);
        self.until_trial = Some(until_trial.saturating_sub(start.elapsed()));
        passed
    }

    fn replayed_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn pass(&self, _: usize, rows: &Delta, round: &mut Round) -> Result<Delta> {
        let mut left = None;
        let mut has_failed = false;
        for condition in &self.order {
            let tested = left.as_ref().unwrap_or(rows);
            if tested.is_empty() {
                break;
            }
            let truths = self.conditions[*condition].test.holds(tested, &mut |_, _| has_failed = true)?;
            left = Some(tested.filter(&truths)?);
            if has_failed {
                return self.pass_failing(rows, round);
            }
        }
        Ok(left.unwrap_or_default())
    }

    fn can_fail(&self) -> bool {
        self.conditions.iter().any(|condition| condition.test.can_fail)
    }

    fn describe(&self) -> Vec<String> {
        let describe = |bit: &usize| {
            let passed = self.rejections.iter().filter(|bits| *bits >> bit & 1 == 0).count() as f64
                / self.rejections.len() as f64;
            let Condition { text, cost, .. } = &self.conditions[*bit];
            format!("Condition: {text}, selectivity={passed:.3}, cost={:.0} ns/row", cost * 1e9)
        };
        let conditions = self.order.iter().map(describe).chain([format!("Reordered: {} times", self.reorderings)]);
        if self.rejections.is_empty() { Vec::new() } else { conditions.collect() }
    }
}
