//! The order in which a change visits the other inputs of a join, and the reoptimizer that keeps it the cheapest.
//!
//! Every route finds the same combinations, and a join stores no intermediate result, so one can take another's
//! place between any two changes. The reoptimizer keeps some recent changes, and tries them on the synopses as they are.

use super::Input;
use super::cache::Caching;
use super::links::{End, Links};
use super::synopsis::Tuple;

/// One change in so many is kept, or one for so many rows that have been visited.
const STRIDE: usize = 128;
const STRIDE_VISITS: usize = 4096;
/// The route is reviewed when this many have been.
const TRIED: usize = 32;
/// Another route must cost at most this share of the present one.
const MARGIN: f64 = 0.8;

/// The next input to find rows of, and its links to those that have a row already. The first link is
/// looked up and the others are checked. With none, every row goes.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Hop {
    pub input: usize,
    pub links: Vec<End>,
}

/// The hops that can follow some others, those with most links first.
fn next_hops(start: usize, before: &[Hop], links: &[&Links]) -> Vec<Hop> {
    let is_reached = |input: usize| input == start || before.iter().any(|hop| hop.input == input);
    let hop = |input: usize| Hop {
        input,
        links: links[input].ends.iter().copied().filter(|end| is_reached(end.other.0)).collect(),
    };
    let mut hops: Vec<_> = (0..links.len()).filter(|input| !is_reached(*input)).map(hop).collect();
    hops.sort_by_key(|hop| std::cmp::Reverse(hop.links.len()));
    hops
}

/// The route that knows nothing of the rows, and so follows the order in which the inputs are written.
pub(super) fn written(start: usize, links: &[&Links]) -> Vec<Hop> {
    let mut hops = Vec::new();
    while let Some(next) = next_hops(start, &hops, links).into_iter().next() {
        hops.push(next);
    }
    hops
}

/// A combination of rows of some inputs, which stands for a number of them.
#[derive(Clone)]
struct Trial<'a> {
    tuples: Vec<Option<Tuple<'a>>>,
    weight: f64,
}

/// What a hop makes of some trials, and how many rows it visits for them.
fn try_hop<'a>(hop: &Hop, trials: &[Trial<'a>], inputs: &'a [Input]) -> (Vec<Trial<'a>>, f64) {
    let (synopsis, mut visits) = (&inputs[hop.input].synopsis, 0.0);
    let extend = |(number, trial): (usize, &Trial<'a>)| {
        let wanted = |end: &End| trial.tuples[end.other.0]?.key(end.other.1);
        let slots = synopsis.with_key(hop.links.first()?.key, wanted(hop.links.first()?)?);
        visits += trial.weight * (1 + slots.len()) as f64;
        let tuple = synopsis.entry(*slots.get(number % slots.len().max(1))?).tuple();
        let mut longer = Trial { weight: trial.weight * slots.len() as f64, ..trial.clone() };
        longer.tuples[hop.input] = Some(tuple);
        hop.links.iter().all(|end| tuple.key(end.key) == wanted(end)).then_some(longer)
    };
    (trials.iter().enumerate().filter_map(extend).collect(), visits)
}

/// What the changes of one input have cost.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Effort {
    pub changes: usize,
    pub visits: usize,
    pub combinations: usize,
}

/// Reoptimizes the route of one input of a multiway join.
#[derive(Default)]
pub(super) struct Reoptimizer {
    kept: Vec<Box<[u8]>>,
    /// The effort since the last review, and as it was when a change was last kept.
    effort: Effort,
    noted: Effort,
    pub reviewed: Effort,
    pub reorderings: usize,
    pub caching: Caching,
}

impl Reoptimizer {
    /// Takes note of a change, and says whether a review is due.
    #[inline]
    pub fn note(&mut self, tuple: Tuple, visits: usize, combinations: usize) -> bool {
        self.effort.changes += 1;
        self.effort.visits += visits;
        self.effort.combinations += combinations;
        if self.effort.changes >= self.noted.changes + STRIDE || self.effort.visits >= self.noted.visits + STRIDE_VISITS
        {
            self.kept.push(tuple.0.into());
            self.noted = self.effort;
        }
        self.kept.len() >= TRIED
    }

    /// Adds or drops the cache, and gives a better route if there is one.
    #[inline(never)]
    pub fn review(&mut self, start: usize, inputs: &[Input]) -> Option<Vec<Hop>> {
        let (kept, links) =
            (std::mem::take(&mut self.kept), inputs.iter().map(|input| &input.links).collect::<Vec<_>>());
        (self.reviewed, self.noted) = (std::mem::take(&mut self.effort), Effort::default());
        let trial = |bytes| Trial {
            tuples: (0..inputs.len()).map(|input| (input == start).then_some(Tuple(bytes))).collect(),
            weight: 1.0,
        };
        let first: Vec<_> = kept.iter().map(|bytes| trial(bytes)).collect();
        let cost_of = |(trials, cost): (Vec<_>, f64), hop: &Hop| {
            let (longer, visits) = try_hop(hop, &trials, inputs);
            (longer, cost + visits)
        };
        let present = inputs[start].route.iter().fold((first.clone(), 0.0), cost_of).1;
        let (mut route, mut trials, mut cost) = (Vec::new(), first, 0.0);
        while route.len() + 1 < inputs.len() {
            let turned = |hop: Hop| {
                (0..hop.links.len()).map(move |by| Hop { links: [&hop.links[by..], &hop.links[..by]].concat(), ..hop })
            };
            let tried = next_hops(start, &route, &links)
                .into_iter()
                .flat_map(turned)
                .map(|hop| (try_hop(&hop, &trials, inputs), hop));
            let ((longer, visits), hop) = tried.min_by(|a, b| a.0.1.total_cmp(&b.0.1))?;
            (trials, cost) = (longer, cost + visits);
            route.push(hop);
        }
        let is_better = cost < MARGIN * present && route != inputs[start].route;
        self.reorderings += usize::from(is_better);
        if !is_better {
            self.caching.review(self.reviewed);
        }
        is_better.then_some(route)
    }
}
