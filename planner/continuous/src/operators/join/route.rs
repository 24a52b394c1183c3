//! The order in which a change visits the other inputs of a join, and the reoptimizer that keeps it the cheapest.
//!
//! Every route finds the same combinations, and a join stores no intermediate result, so the route can be replaced
//! between any two changes. The reoptimizer samples recent changes, and tries routes for them on the current synopses.

use super::Input;
use super::cache::CachePolicy;
use super::links::{LinkEnd, Links};
use super::synopsis::Tuple;

/// A change is sampled after every `STRIDE` changes or `STRIDE_VISITS` visited rows, whichever comes first.
const STRIDE: usize = 128;
const STRIDE_VISITS: usize = 4096;
/// The route is reviewed when this many changes have been sampled.
const SAMPLES: usize = 32;
/// Another route must cost at most this share of the present one.
const MARGIN: f64 = 0.8;

/// The next input to find rows of, and its links to the inputs that have a row already. The first link is looked up and
/// the others are checked. With no links, every row matches.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Hop {
    pub input: usize,
    pub links: Vec<LinkEnd>,
}

/// The hops that can follow the hops `before`, those with the most links first.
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

/// The initial route, which has no statistics and so follows the order in which the inputs are written.
pub(super) fn written_order(start: usize, links: &[&Links]) -> Vec<Hop> {
    let mut hops = Vec::new();
    while let Some(next) = next_hops(start, &hops, links).into_iter().next() {
        hops.push(next);
    }
    hops
}

/// A sampled combination of rows of some inputs, which stands for `weight` such combinations.
#[derive(Clone)]
struct Trial<'a> {
    tuples: Vec<Option<Tuple<'a>>>,
    weight: f64,
}

/// Extends trials by one hop. Also returns the estimated number of rows that the hop visits.
fn try_hop<'a>(hop: &Hop, trials: &[Trial<'a>], inputs: &'a [Input]) -> (Vec<Trial<'a>>, f64) {
    let synopsis = &inputs[hop.input].synopsis;
    let mut visits = 0.0;
    let extend = |(number, trial): (usize, &Trial<'a>)| {
        let wanted = |end: &LinkEnd| trial.tuples[end.other.0]?.key(end.other.1);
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
pub(super) struct ProbeCost {
    pub changes: usize,
    pub visits: usize,
    pub combinations: usize,
}

/// Reoptimizes the route of one input of a multiway join.
#[derive(Default)]
pub(super) struct Reoptimizer {
    samples: Vec<Box<[u8]>>,
    /// The cost since the last review.
    cost: ProbeCost,
    /// `cost` as it was when a change was last sampled.
    cost_at_sample: ProbeCost,
    /// The cost between the last two reviews.
    pub reviewed: ProbeCost,
    pub reorderings: usize,
    pub caching: CachePolicy,
}

impl Reoptimizer {
    /// Takes note of a change, and says whether a review is due.
    #[inline]
    pub fn note(&mut self, tuple: Tuple, visits: usize, combinations: usize) -> bool {
        self.cost.changes += 1;
        self.cost.visits += visits;
        self.cost.combinations += combinations;
        if self.cost.changes >= self.cost_at_sample.changes + STRIDE
            || self.cost.visits >= self.cost_at_sample.visits + STRIDE_VISITS
        {
            self.samples.push(tuple.0.into());
            self.cost_at_sample = self.cost;
        }
        self.samples.len() >= SAMPLES
    }

    /// Adds or drops the cache, and gives a better route if there is one.
    #[inline(never)]
    pub fn review(&mut self, start: usize, inputs: &[Input]) -> Option<Vec<Hop>> {
        let samples = std::mem::take(&mut self.samples);
        let links = inputs.iter().map(|input| &input.links).collect::<Vec<_>>();
        self.reviewed = std::mem::take(&mut self.cost);
        self.cost_at_sample = ProbeCost::default();
        let trial = |bytes| Trial {
            tuples: (0..inputs.len()).map(|input| (input == start).then_some(Tuple(bytes))).collect(),
            weight: 1.0,
        };
        let first: Vec<_> = samples.iter().map(|bytes| trial(bytes)).collect();
        let cost_of = |(trials, cost): (Vec<_>, f64), hop: &Hop| {
            let (longer, visits) = try_hop(hop, &trials, inputs);
            (longer, cost + visits)
        };
        let present = inputs[start].route.iter().fold((first.clone(), 0.0), cost_of).1;
        let mut route = Vec::new();
        let mut trials = first;
        let mut cost = 0.0;
        while route.len() + 1 < inputs.len() {
            let turned = |hop: Hop| {
                (0..hop.links.len()).map(move |by| Hop { links: [&hop.links[by..], &hop.links[..by]].concat(), ..hop })
            };
            let tried = next_hops(start, &route, &links)
                .into_iter()
                .flat_map(turned)
                .map(|hop| (try_hop(&hop, &trials, inputs), hop));
            let ((longer, visits), hop) = tried.min_by(|a, b| a.0.1.total_cmp(&b.0.1))?;
            trials = longer;
            cost += visits;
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
