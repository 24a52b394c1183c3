//! A topic model: each topic's probability of each term, and the inference of a text's topic from them.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::vocabulary::Vocabulary;
use crate::ObjectId;

pub const MAX_TOPICS: usize = 1000;
/// Terms times topics.
pub const MAX_WEIGHTS: usize = 16_000_000;
const TOP_TERMS: usize = 10;
const LABEL_TERMS: usize = 3;
const MAX_ROUNDS: usize = 12;
/// An imported model's inference ends where scikit-learn's does: after so many rounds, or at this mean change.
const IMPORTED_ROUNDS: usize = 100;
const IMPORTED_CHANGE: f32 = 1e-3;
/// How many texts go through each step together, so that their cache misses overlap.
const GROUP: usize = 16;
/// Topics are worked on in groups of this many, as vectors.
const LANES: usize = 4;

type Lanes = [f32; LANES];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Topic {
    pub number: i32,
    pub label: String,
    /// Its most probable terms, in order.
    pub terms: Vec<String>,
    /// The topic's share of the total weight.
    pub share: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TopicModel {
    pub id: ObjectId,
    pub name: String,
    pub topics: Vec<Topic>,
    /// Whether inference must match the tool that the model was imported from. This is stored as the kind of
    /// [`Change`](crate::Change) that creates the model.
    #[serde(skip)]
    pub is_imported: bool,
    weights: Arc<Weights>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Weights {
    terms: Vec<String>,
    /// For each term, its probabilities under the topics, scaled to add up to one and padded with zeros.
    values: Vec<Lanes>,
    #[serde(skip)]
    vocabulary: OnceLock<Vocabulary>,
}

/// The exponential of the digamma function, within 5% from 1 up. Unlike that, it never reaches zero for an `f32`.
fn exp_digamma(x: f32) -> f32 {
    x * x * x / (x * x + 0.5 * x + 0.28)
}

/// [`exp_digamma`] within 0.1% everywhere, at several times the cost.
fn close_exp_digamma(x: f64) -> f64 {
    (x + 1.5 + 1.0 / (24.0 * (x + 1.5))) * (-1.0 / x - 1.0 / (x + 1.0)).exp()
}

impl TopicModel {
    /// `weights` has, for each of the distinct terms, a weight in each topic. Every topic and term must have some.
    pub fn new(id: ObjectId, name: String, terms: Vec<String>, weights: &[f64], is_imported: bool) -> Self {
        let count = weights.len() / terms.len();
        let of_topic = |topic: usize| weights[topic..].iter().step_by(count).copied();
        let totals: Vec<f64> = (0..count).map(|topic| of_topic(topic).sum()).collect();
        let mut topics: Vec<Topic> = Vec::new();
        for (topic, total) in totals.iter().enumerate() {
            let mut ranked: Vec<_> = of_topic(topic).zip(&terms).filter(|(weight, _)| *weight > 0.0).collect();
            ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
            let top: Vec<_> = ranked.iter().take(TOP_TERMS).map(|(_, term)| (*term).clone()).collect();
            let mut labels = (LABEL_TERMS.min(top.len())..=top.len()).map(|length| top[..length].join(" "));
            let label = labels.find(|label| topics.iter().all(|other| other.label != *label));
            let label = label.unwrap_or_else(|| format!("topic {topic}"));
            topics.push(Topic { number: topic as i32, label, terms: top, share: total / totals.iter().sum::<f64>() });
        }
        // Counts on top of the usual prior are a Dirichlet's parameters, which variational inference weighs like this.
        let are_counts = is_imported && weights.iter().all(|weight| weight * count as f64 > 0.999);
        let weigh = |weight: f64| if are_counts { close_exp_digamma(weight) } else { weight };
        let mut values = vec![[0.0; LANES]; terms.len() * count.div_ceil(LANES)];
        for (scaled, given) in values.chunks_mut(count.div_ceil(LANES)).zip(weights.chunks(count)) {
            let probabilities = given.iter().zip(&totals).map(|(weight, total)| weigh(*weight) / weigh(*total));
            let sum = probabilities.clone().sum::<f64>().max(f64::MIN_POSITIVE);
            let slots = scaled.as_flattened_mut().iter_mut();
            // The floor keeps products out of the subnormal range, where they are slow.
            slots.zip(probabilities).for_each(|(slot, probability)| *slot = (probability / sum).max(1e-12) as f32);
        }
        Self {
            id,
            name,
            topics,
            is_imported,
            weights: Arc::new(Weights { terms, values, vocabulary: OnceLock::new() }),
        }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.weights.values.as_slice()) + 64 * self.weights.terms.len()
    }

    /// The most probable topic of each text, unless the model knows none of its terms.
    pub fn infer(&self, texts: &[&str]) -> Vec<Option<&Topic>> {
        let Weights { terms, values, vocabulary } = &*self.weights;
        let vocabulary = vocabulary.get_or_init(|| Vocabulary::new(terms));
        let width = self.topics.len().div_ceil(LANES);
        let mut keys = Vec::new();
        let mut numbers = Vec::new();
        let mut known = Vec::new();
        let mut found = Vec::with_capacity(texts.len());
        let mut state = vec![[0.0; LANES]; 3 * width];
        for group in texts.chunks(GROUP) {
            let mut ends = [0; GROUP + 1];
            for (text, end) in group.iter().zip(&mut ends[1..]) {
                vocabulary.append_keys(text, &mut keys);
                *end = keys.len();
            }
            numbers.clear();
            numbers.extend(keys.drain(..).map(|key| vocabulary.number(key)));
            let weights = |number: &u32| &values[*number as usize * width..][..width];
            // Reading both ends of each term's weights brings them into the cache.
            std::hint::black_box(
                numbers
                    .iter()
                    .flatten()
                    .map(weights)
                    .fold(0, |seen, own| seen ^ own[0][0].to_bits() ^ own[width - 1][LANES - 1].to_bits()),
            );
            for span in ends[..=group.len()].windows(2) {
                known.clear();
                known.extend(numbers[span[0]..span[1]].iter().flatten().map(weights));
                found.push((!known.is_empty()).then(|| &self.topics[self.best_topic(&known, &mut state)]));
            }
        }
        found
    }

    /// LDA's variational inference, with a prior of one over the number of topics. Unless the model is imported,
    /// it stops once the leading topic accounts for more than half of the terms, or gains the most of them in a round.
    fn best_topic(&self, terms: &[&[Lanes]], state: &mut [Lanes]) -> usize {
        let width = state.len() / 3;
        let prior = 1.0 / self.topics.len() as f32;
        let (mixture, rest) = state.split_at_mut(width);
        let (counts, sums) = rest.split_at_mut(width);
        let higher = |a: Lanes, b: Lanes| -> Lanes {
            std::array::from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
        };
        mixture.fill([1.0; LANES]);
        let mut most = 0.0;
        for round in 0..if self.is_imported { IMPORTED_ROUNDS } else { MAX_ROUNDS } {
            sums.fill([0.0; LANES]);
            for weights in terms {
                let odds = weights.iter().zip(&*mixture).fold([0.0; LANES], |odds: Lanes, (weights, mixture)| {
                    std::array::from_fn(|lane| odds[lane] + weights[lane] * mixture[lane])
                });
                let scale = 1.0 / ((odds[0] + odds[2]) + (odds[1] + odds[3]));
                for (sums, weights) in sums.iter_mut().zip(*weights) {
                    *sums = std::array::from_fn(|lane| sums[lane] + weights[lane] * scale);
                }
            }
            let mut highest = [0.0; LANES];
            let mut gains = [0.0; LANES];
            let mut change = 0.0;
            for ((counts, mixture), sums) in counts.iter_mut().zip(mixture.iter_mut()).zip(&*sums) {
                let new: Lanes = std::array::from_fn(|lane| sums[lane] * mixture[lane]);
                highest = higher(highest, new);
                gains = higher(gains, std::array::from_fn(|lane| new[lane] - counts[lane]));
                if self.is_imported {
                    change += new.iter().zip(&*counts).map(|(new, old)| (new - old).abs()).sum::<f32>();
                    *mixture = new.map(|count| close_exp_digamma((prior + count).into()).max(1e-20) as f32);
                } else {
                    *mixture = new.map(|count| exp_digamma(prior + count));
                }
                *counts = new;
            }
            let [highest, gain] = [highest, gains].map(|lanes| lanes.into_iter().fold(0.0, f32::max));
            let is_settled = match self.is_imported {
                true => round > 0 && change * prior < IMPORTED_CHANGE,
                false => 2.0 * highest > terms.len() as f32 || round > 0 && highest - most >= gain,
            };
            most = highest;
            if is_settled {
                break;
            }
        }
        counts.as_flattened().iter().position(|count| *count == most).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// Each topic's expected count of a text's terms, a term and a topic at a time.
    fn plain_counts(weights: &[f64], topics: usize, text: &[usize]) -> Vec<f64> {
        let total = |topic: usize| weights.iter().skip(topic).step_by(topics).sum::<f64>();
        let mut mixture = vec![1.0; topics];
        let mut counts = Vec::new();
        for _ in 0..MAX_ROUNDS {
            let before = std::mem::replace(&mut counts, vec![0.0; topics]);
            for term in text {
                let odds: Vec<_> = (0..topics).map(|k| mixture[k] * weights[term * topics + k] / total(k)).collect();
                (0..topics).for_each(|k| counts[k] += odds[k] / odds.iter().sum::<f64>());
            }
            mixture = counts.iter().map(|count| f64::from(exp_digamma((count + 1.0 / topics as f64) as f32))).collect();
            let most = |counts: &[f64]| counts.iter().copied().fold(0.0, f64::max);
            let gains: Vec<_> = counts.iter().zip(&before).map(|(now, before)| now - before).collect();
            if 2.0 * most(&counts) > text.len() as f64
                || !gains.is_empty() && most(&counts) - most(&before) >= most(&gains)
            {
                break;
            }
        }
        counts
    }

    #[test]
    fn inference_agrees_with_its_plain_form() {
        let mut random = StdRng::seed_from_u64(1);
        for topics in [2, 5, 8, 21] {
            let terms: Vec<_> = (0..30).map(|term| format!("{}{term}", "t".repeat(term % 10))).collect();
            let weights: Vec<_> = (0..30 * topics).map(|_| random.random::<f64>().powi(6) + 1e-4).collect();
            let model = TopicModel::new(ObjectId(1), String::new(), terms.clone(), &weights, false);
            assert!(model.infer(&["nothing recognisable"])[0].is_none());
            for _ in 0..100 {
                let text: Vec<_> = (0..random.random_range(1..12)).map(|_| random.random_range(0..30)).collect();
                let written: Vec<_> = text.iter().map(|term| terms[*term].to_uppercase()).collect();
                let mut texts = vec!["t1 x"; random.random_range(0..40)];
                let written = written.join(", x ");
                texts.push(&written);
                let found = model.infer(&texts).pop().flatten().unwrap().number as usize;
                let counts = plain_counts(&weights, topics, &text);
                assert!(counts.iter().all(|count| *count <= counts[found] + 1e-3), "{counts:?} {found}");
            }
        }
    }
}
