//! A topic model: each topic's probability of each term, and the inference of a text's topic from them.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::ObjectId;
use crate::text::{Dictionary, for_each_term};

pub const MAX_TOPICS: usize = 1000;
/// Terms times topics.
pub const MAX_WEIGHTS: usize = 16_000_000;
const TOP_TERMS: usize = 10;
const LABEL_TERMS: usize = 3;
const MAX_ROUNDS: usize = 12;
/// Topics are worked on in groups of this many, as vectors.
const LANES: usize = 4;

type Lanes = [f32; LANES];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Topic {
    pub number: i32,
    pub label: String,
    /// Its most probable terms, in order.
    pub terms: Vec<String>,
    /// Its part of all the weight.
    pub share: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TopicModel {
    pub id: ObjectId,
    pub name: String,
    pub topics: Vec<Topic>,
    weights: Arc<Weights>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Weights {
    terms: Vec<String>,
    /// For each term, its probabilities under the topics, scaled to add up to one and padded with zeros.
    values: Vec<Lanes>,
    #[serde(skip)]
    dictionary: OnceLock<Dictionary>,
}

/// Memory that inference reuses from one text to the next.
#[derive(Default)]
pub struct Scratch {
    terms: Vec<u32>,
    mixture: Vec<Lanes>,
    counts: Vec<Lanes>,
}

/// The exponential of the digamma function, within 5% from 1 up. Unlike that, it never reaches zero for an `f32`.
fn exp_digamma(x: f32) -> f32 {
    x * x * x / (x * x + 0.5 * x + 0.28)
}

impl TopicModel {
    /// `weights` has, for each of the distinct terms, a weight in each topic. Every topic and term must have some.
    pub fn new(id: ObjectId, name: String, terms: Vec<String>, weights: &[f64]) -> Self {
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
        let mut values = vec![[0.0; LANES]; terms.len() * count.div_ceil(LANES)];
        for (scaled, given) in values.chunks_mut(count.div_ceil(LANES)).zip(weights.chunks(count)) {
            let probabilities = given.iter().zip(&totals).map(|(weight, total)| weight / total);
            let sum = probabilities.clone().sum::<f64>().max(f64::MIN_POSITIVE);
            let slots = scaled.as_flattened_mut().iter_mut();
            // The floor keeps products out of the subnormal range, where they are slow.
            slots.zip(probabilities).for_each(|(slot, probability)| *slot = (probability / sum).max(1e-12) as f32);
        }
        Self { id, name, topics, weights: Arc::new(Weights { terms, values, dictionary: OnceLock::new() }) }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.weights.values.as_slice()) + 64 * self.weights.terms.len()
    }

    /// The most probable topic of a text, unless the model knows none of its terms.
    ///
    /// This is LDA's variational inference with a prior of one over the number of topics. It stops once a topic
    /// accounts for more than half of the terms.
    pub fn infer(&self, text: &str, scratch: &mut Scratch) -> Option<&Topic> {
        let Weights { terms: names, values, dictionary } = &*self.weights;
        let dictionary = dictionary.get_or_init(|| {
            let mut dictionary = Dictionary::default();
            names.iter().for_each(|name| _ = dictionary.intern(name));
            dictionary
        });
        let Scratch { terms, mixture, counts } = scratch;
        terms.clear();
        for_each_term(text, |term| terms.extend(dictionary.find(term)));
        if terms.is_empty() {
            return None;
        }
        let (width, prior) = (self.topics.len().div_ceil(LANES), 1.0 / self.topics.len() as f32);
        mixture.clear();
        mixture.resize(width, [1.0; LANES]);
        let mut most = 0.0;
        for _ in 0..MAX_ROUNDS {
            counts.clear();
            counts.resize(width, [0.0; LANES]);
            for term in terms.iter() {
                let weights = &values[*term as usize * width..][..width];
                let sums = weights.iter().zip(mixture.iter()).fold([0.0; LANES], |sums: Lanes, (weights, mixture)| {
                    std::array::from_fn(|lane| sums[lane] + weights[lane] * mixture[lane])
                });
                let scale = 1.0 / ((sums[0] + sums[2]) + (sums[1] + sums[3]));
                for (counts, weights) in counts.iter_mut().zip(weights) {
                    *counts = std::array::from_fn(|lane| counts[lane] + weights[lane] * scale);
                }
            }
            let mut highest = [0.0; LANES];
            for (counts, mixture) in counts.iter_mut().zip(mixture.iter_mut()) {
                *counts = std::array::from_fn(|lane| counts[lane] * mixture[lane]);
                *mixture = counts.map(|count| exp_digamma(prior + count));
                highest =
                    std::array::from_fn(|lane| if counts[lane] > highest[lane] { counts[lane] } else { highest[lane] });
            }
            most = highest.into_iter().fold(0.0, f32::max);
            if 2.0 * most > terms.len() as f32 {
                break;
            }
        }
        self.topics.get(counts.as_flattened().iter().position(|count| *count == most)?)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// Each topic's expected count of a text's terms, a term and a topic at a time.
    fn plain_counts(weights: &[f64], topics: usize, text: &[usize]) -> Vec<f64> {
        let total = |topic: usize| weights.iter().skip(topic).step_by(topics).sum::<f64>();
        let (mut mixture, mut counts) = (vec![1.0; topics], Vec::new());
        for _ in 0..MAX_ROUNDS {
            counts = vec![0.0; topics];
            for term in text {
                let odds: Vec<_> = (0..topics).map(|k| mixture[k] * weights[term * topics + k] / total(k)).collect();
                (0..topics).for_each(|k| counts[k] += odds[k] / odds.iter().sum::<f64>());
            }
            mixture = counts.iter().map(|count| f64::from(exp_digamma((count + 1.0 / topics as f64) as f32))).collect();
            if counts.iter().any(|count| 2.0 * count > text.len() as f64) {
                break;
            }
        }
        counts
    }

    #[test]
    fn inference_agrees_with_its_plain_form() {
        let (mut random, mut scratch) = (StdRng::seed_from_u64(1), Scratch::default());
        for topics in [2, 5, 8, 21] {
            let terms: Vec<_> = (0..30).map(|term| format!("t{term}")).collect();
            let weights: Vec<_> = (0..30 * topics).map(|_| random.random::<f64>().powi(6) + 1e-4).collect();
            let model = TopicModel::new(ObjectId(1), String::new(), terms.clone(), &weights);
            assert!(model.infer("nothing known", &mut scratch).is_none());
            for _ in 0..100 {
                let text: Vec<_> = (0..random.random_range(1..12)).map(|_| random.random_range(0..30)).collect();
                let written: Vec<_> = text.iter().map(|term| terms[*term].to_uppercase()).collect();
                let found = model.infer(&written.join(", x "), &mut scratch).unwrap().number as usize;
                let counts = plain_counts(&weights, topics, &text);
                assert!(counts.iter().all(|count| *count <= counts[found] + 1e-3), "{counts:?} {found}");
            }
        }
    }
}
