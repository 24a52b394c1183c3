//! Trains LDA by collapsed Gibbs sampling. The same texts and seed give the same model, in whatever order they come.

use std::collections::BinaryHeap;

use rand::prelude::*;

use super::{MAX_WEIGHTS, TopicModel};
use crate::ObjectId;
use crate::text::{Dictionary, StopWords, for_each_term};

const MAX_TEXTS: usize = 200_000;
const MAX_BYTES: usize = 64 << 20;
const MAX_TERMS: usize = 100_000;
/// The prior weight of each term in a topic.
const BETA: f32 = 0.05;

/// The texts to train on. Past its limits it keeps a sample: those with the lowest hashes.
#[derive(Default)]
pub struct Corpus {
    texts: BinaryHeap<(u32, String)>,
    bytes: usize,
    /// The lowest hash, with its text, that has been dropped from the sample.
    ceiling: Option<(u32, String)>,
}

impl Corpus {
    pub fn add(&mut self, text: &str) {
        let hash = crc32fast::hash(text.as_bytes());
        if self.ceiling.as_ref().is_some_and(|(highest, last)| (hash, text) >= (*highest, last.as_str())) {
            return;
        }
        self.bytes += text.len();
        self.texts.push((hash, text.to_owned()));
        while self.texts.len() > MAX_TEXTS || self.bytes > MAX_BYTES {
            self.ceiling = self.texts.pop();
            self.bytes -= self.ceiling.as_ref().map_or(0, |(_, text)| text.len());
        }
    }
}

pub struct Training {
    terms: Vec<String>,
    /// Each text's terms, with the topic that each has now.
    texts: Vec<Vec<(u32, u16)>>,
    /// For each term, how often it has each topic.
    counts: Vec<f32>,
    totals: Vec<f64>,
    /// The counts, added up over the sweeps that have been recorded.
    recorded: Vec<f64>,
    sweeps_recorded: f64,
    random: StdRng,
}

impl Training {
    /// Gives `None` if the texts have no terms but stop words.
    pub fn new(corpus: Corpus, stop_words: &StopWords, topics: usize, seed: u64) -> Option<Self> {
        let mut dictionary = Dictionary::default();
        let mut frequencies = Vec::<usize>::new();
        let tokenize = |(_, text): (u32, String)| {
            let mut terms = Vec::new();
            for_each_term(&text, |term| terms.extend((!stop_words.contains(term)).then(|| dictionary.intern(term))));
            frequencies.resize(dictionary.len(), 0);
            terms.iter().for_each(|term| frequencies[*term as usize] += 1);
            terms
        };
        let texts: Vec<Vec<u32>> = corpus.texts.into_sorted_vec().into_iter().map(tokenize).collect();
        let mut kept: Vec<u32> = (0..dictionary.len() as u32).collect();
        kept.sort_by_key(|term| std::cmp::Reverse(frequencies[*term as usize]));
        kept.truncate(MAX_TERMS.min(MAX_WEIGHTS / topics));
        let mut ranks = vec![None; dictionary.len()];
        kept.iter().zip(0..).for_each(|(term, rank)| ranks[*term as usize] = Some(rank));

        let mut random = StdRng::seed_from_u64(seed);
        let mut counts = vec![0.0; kept.len() * topics];
        let mut totals = vec![0.0; topics];
        let start = |text: Vec<u32>| {
            let assign = |term: u32| {
                let topic = random.random_range(0..topics);
                counts[term as usize * topics + topic] += 1.0;
                totals[topic] += 1.0;
                (term, topic as u16)
            };
            text.into_iter().filter_map(|term| ranks[term as usize]).map(assign).collect::<Vec<_>>()
        };
        let texts: Vec<_> = texts.into_iter().map(start).filter(|text| !text.is_empty()).collect();
        let terms = kept.iter().map(|term| dictionary.get(*term).to_owned()).collect();
        let recorded = vec![0.0; counts.len()];
        (!texts.is_empty()).then_some(Self { terms, texts, counts, totals, recorded, sweeps_recorded: 0.0, random })
    }

    /// How many texts and distinct terms it learns from.
    pub fn size(&self) -> (usize, usize) {
        (self.texts.len(), self.terms.len())
    }

    /// Draws a new topic for every term of every text. It stops at the first error of `proceed`.
    pub fn sweep<E>(&mut self, proceed: impl Fn() -> Result<(), E>) -> Result<(), E> {
        let topics = self.totals.len();
        let alpha = 1.0 / topics as f32;
        let smoothing = f64::from(BETA) * self.terms.len() as f64;
        let inverse = |total: f64| (total + smoothing).recip() as f32;
        let mut inverses: Vec<_> = self.totals.iter().copied().map(inverse).collect();
        let mut in_text = vec![0.0_f32; topics];
        let mut odds = vec![0.0; topics];
        for (position, text) in self.texts.iter_mut().enumerate() {
            if position % 64 == 0 {
                proceed()?;
            }
            in_text.fill(0.0);
            text.iter().for_each(|(_, topic)| in_text[usize::from(*topic)] += 1.0);
            for (term, topic) in text {
                let counts = &mut self.counts[*term as usize * topics..][..topics];
                let old = usize::from(*topic);
                counts[old] -= 1.0;
                in_text[old] -= 1.0;
                self.totals[old] -= 1.0;
                inverses[old] = inverse(self.totals[old]);
                let mut sum = 0.0;
                for (((odds, count), own), inverse) in odds.iter_mut().zip(&*counts).zip(&in_text).zip(&inverses) {
                    sum += (count + BETA) * (own + alpha) * inverse;
                    *odds = sum;
                }
                let drawn = self.random.random::<f32>() * sum;
                let new = odds.partition_point(|below| *below <= drawn).min(topics - 1);
                counts[new] += 1.0;
                in_text[new] += 1.0;
                self.totals[new] += 1.0;
                inverses[new] = inverse(self.totals[new]);
                *topic = new as u16;
            }
        }
        Ok(())
    }

    /// Takes the present counts into the average that makes the model.
    pub fn record(&mut self) {
        self.recorded.iter_mut().zip(&self.counts).for_each(|(sum, count)| *sum += f64::from(*count));
        self.sweeps_recorded += 1.0;
    }

    pub fn finish(mut self, id: ObjectId, name: String) -> TopicModel {
        self.record();
        self.recorded.iter_mut().for_each(|sum| *sum = *sum / self.sweeps_recorded + f64::from(BETA));
        TopicModel::new(id, name, self.terms, &self.recorded, false)
    }
}
