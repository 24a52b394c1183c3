//! CREATE and ALTER TOPIC MODEL.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use stardb_functions::scalar::extract;
use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_storage::extract::{Corpus, MAX_TOPICS, MAX_WEIGHTS, TopicModel, Training};
use stardb_storage::text::{StopWords, distinct_terms};
use stardb_storage::{Change, ObjectId, Transaction, Type};
use stardb_syntax::{Options, Query};
use stardb_types::value::{Coercion, Value, cast_array};
use stardb_types::{Code, Error, Result, Rows, bail};

const MAX_MODELS: usize = 100;
const MAX_ITERATIONS: usize = 100_000;
const PROGRESS_STEPS: usize = 10;

/// Trains a model on a query's texts if there are options, and otherwise reads its weights.
pub(crate) async fn make(
    id: ObjectId,
    name: String,
    query: &Query,
    options: Option<&Options>,
    context: &Arc<PlanContext>,
) -> Result<TopicModel> {
    if context.eval.snapshot.models().keys().filter(|other| **other != name).count() >= MAX_MODELS {
        bail!(ProgramLimitExceeded, "a database holds at most {MAX_MODELS} topic models");
    }
    let plan = Plan::new(query.snapshot_only()?, context)?;
    let types: Vec<_> = plan.columns.iter().map(|column| column.data_type.clone()).collect();

    match (options, types.as_slice()) {
        (Some(options), [text]) if text.is_text() => {
            let training_options = TrainingOptions::new(options)?;
            training_options.train(id, name, plan.run().await?, context).await
        }
        (Some(_), _) => bail!(DatatypeMismatch, "a topic model is trained on a query of one text column"),
        (None, [topic, term, _]) if (topic.is_text() || topic.is_integer()) && term.is_text() => {
            from_weights(id, name, plan.run().await?, context).await
        }
        (None, _) => bail!(
            DatatypeMismatch,
            "weights come as three columns: a topic's number or label, a term as text, and a number"
        ),
    }
}

struct TrainingOptions {
    topics: usize,
    seed: u64,
    iterations: usize,
    stop_words: StopWords,
}

impl TrainingOptions {
    fn new(options: &Options) -> Result<Self> {
        let mut training_options = Self { topics: 20, seed: 0, iterations: 500, stop_words: StopWords::english() };
        for (option, value) in options {
            let value = value.as_deref().unwrap_or_default();
            let invalid = |hint: &str| {
                let message = format!("invalid value for option \"{option}\": \"{value}\"");
                Code::InvalidParameterValue.error(message).hint(hint)
            };
            let count = |least: usize, most: usize| {
                let count = value.parse().ok().filter(|count| (least..=most).contains(count));
                count.ok_or_else(|| invalid(&format!("It is a whole number from {least} to {most}.")))
            };
            match option.as_str() {
                "topics" => training_options.topics = count(2, MAX_TOPICS)?,
                "iterations" => training_options.iterations = count(1, MAX_ITERATIONS)?,
                "seed" => training_options.seed = count(0, usize::MAX)? as u64,
                "stop_words" => {
                    let hint = "Give 'none', a language, or a list with commas such as 'the,'.";
                    training_options.stop_words = StopWords::parse(value).ok_or_else(|| invalid(hint))?;
                }
                _ => {
                    let error = Code::InvalidParameterValue.error(format_args!("unrecognized option \"{option}\""));
                    return Err(error.hint("The options are topics, seed, iterations and stop_words."));
                }
            }
        }
        Ok(training_options)
    }

    async fn train(self, id: ObjectId, name: String, mut rows: Rows, context: &Arc<PlanContext>) -> Result<TopicModel> {
        let mut corpus = Corpus::default();
        let mut read = 0;
        while let Some(batch) = rows.batches.try_next().await? {
            read += batch.num_rows();
            let texts = (0..batch.num_rows()).map(|row| Value::at(batch.column(0), row));
            texts.filter(|text| !text.is_null()).for_each(|text| corpus.add(text.text()));
        }
        let context = context.clone();
        let Self { topics, seed, iterations, stop_words } = self;
        let work = move || {
            let Some(mut training) = Training::new(corpus, &stop_words, topics, seed) else {
                bail!(InvalidParameterValue, "the query's {read} rows have no terms to train on, stop words aside");
            };
            let (texts, terms) = training.size();
            context.eval.client.report_progress(format_args!(
                "training {topics} topics on {texts} of {read} texts, with {terms} terms"
            ));
            for done in 1..=iterations {
                training.sweep(|| context.eval.check_cancelled())?;
                if done > iterations / 2 && done % 5 == 0 {
                    training.record();
                }
                if done * PROGRESS_STEPS % iterations < PROGRESS_STEPS {
                    context.eval.client.report_progress(format_args!("iteration {done} of {iterations}"));
                }
            }
            Ok(training.finish(id, name))
        };
        tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
    }
}

/// A topic as the weights name it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum TopicKey {
    Number(i32),
    Label(String),
}

#[derive(Default)]
struct Weights {
    /// Each term's position, in order of arrival.
    terms: BTreeMap<String, usize>,
    /// Each topic's weights, by those positions.
    topics: BTreeMap<TopicKey, Vec<f64>>,
    skipped: usize,
}

impl Weights {
    fn add(&mut self, batch: &RecordBatch, context: &PlanContext) -> Result<()> {
        let weights = cast_array(batch.column(2), &Type::Float8, Coercion::Explicit, &context.eval.locale())?;
        for row in 0..batch.num_rows() {
            let [topic, term, weight] = [batch.column(0), batch.column(1), &weights].map(|cells| Value::at(cells, row));
            if [&topic, &term, &weight].iter().any(|value| value.is_null()) {
                bail!(NullValueNotAllowed, "a topic, a term or a weight is NULL");
            }
            let written = term.text();
            let weight = weight.float();
            if !(0.0..1e100).contains(&weight) {
                bail!(InvalidParameterValue, "the weight of \"{written}\" is {weight}, and must be from 0 to 1e100");
            }
            let Ok([term]) = <[String; 1]>::try_from(distinct_terms(written)) else {
                self.skipped += 1;
                continue;
            };
            if weight == 0.0 {
                continue;
            }
            let key = match topic {
                Value::Text(label) => TopicKey::Label(label.into_owned()),
                number => TopicKey::Number(number.fit(&Type::Int4)?.int() as i32),
            };
            let next = self.terms.len();
            let term = *self.terms.entry(term).or_insert(next);
            let topics = self.topics.len();
            let topics = topics + usize::from(!self.topics.contains_key(&key));
            if topics > MAX_TOPICS || topics * self.terms.len() > MAX_WEIGHTS {
                bail!(
                    ProgramLimitExceeded,
                    "a model has at most {MAX_TOPICS} topics, and {MAX_WEIGHTS} topics times terms"
                );
            }
            let of_topic = self.topics.entry(key).or_default();
            of_topic.resize(of_topic.len().max(term + 1), 0.0);
            of_topic[term] += weight;
        }
        Ok(())
    }
}

async fn from_weights(id: ObjectId, name: String, mut rows: Rows, context: &PlanContext) -> Result<TopicModel> {
    let mut weights = Weights::default();
    while let Some(batch) = rows.batches.try_next().await? {
        weights.add(&batch, context)?;
    }
    let Weights { terms, topics, skipped } = weights;
    if topics.is_empty() {
        bail!(InvalidParameterValue, "the query gives no term a weight above zero");
    }
    if skipped > 0 {
        context.eval.client.notice(format_args!("{skipped} weights are left out, because they are not of one term"))?;
    }
    let of_term = |term: &usize| topics.values().map(|weights| weights.get(*term).copied().unwrap_or(0.0)).collect();
    let matrix = terms.values().map(of_term).collect::<Vec<Vec<f64>>>().concat();
    let mut model =
        stardb_functions::blocking(true, || TopicModel::new(id, name, terms.into_keys().collect(), &matrix, true));
    for (topic, key) in model.topics.iter_mut().zip(topics.into_keys()) {
        match key {
            TopicKey::Number(number) => topic.number = number,
            TopicKey::Label(label) => topic.label = label,
        }
    }
    Ok(model)
}

/// Relabels the topics whose label is `old`, or if there are none, the topic whose number is `old`.
pub(crate) fn rename(
    name: &str,
    old: &str,
    label: &str,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let model = extract::model(name, &context.eval)?;
    let mut topics: Vec<_> = model.topics.iter().filter(|topic| topic.label == old).collect();
    if topics.is_empty() {
        topics.extend(model.topics.iter().find(|topic| old.parse() == Ok(topic.number)));
    }
    if topics.is_empty() {
        let error = Code::UndefinedObject.error(format_args!("topic model \"{name}\" has no topic \"{old}\""));
        return Err(error.hint("star.topics lists the numbers and labels."));
    }
    let numbers = topics.iter().map(|topic| topic.number).collect();
    Ok(transaction.change(Change::RenameTopics { name: name.into(), id: model.id, numbers, label: label.into() })?)
}
