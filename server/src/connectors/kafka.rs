//! Kafka. A source assigns itself all partitions and keeps its offsets with the rows, so its group only learns of them.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use rdkafka::client::Client;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{CommitMode, Consumer, ConsumerContext, StreamConsumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, ClientContext, Message as _, Offset, TopicPartitionList};
use stardb_storage::connector::{ConnectorDefinition, Progress};
use tokio::sync::mpsc;

use super::run::{ANSWER_TIME, Run};
use super::sink::Receiver;
use super::source::{self, Batch, MAX_MESSAGE_BYTES};
use crate::messages::Message;

/// How often a source looks for new partitions and at its lag, and tells its group of its offsets.
const CHECK_EVERY: Duration = Duration::from_secs(2);
const METADATA_TIME: Duration = Duration::from_secs(4);

/// Keeps librdkafka's latest word on a broker, which says more than the error of a request does.
#[derive(Default, Clone)]
struct Troubles(Arc<Mutex<Option<String>>>);

impl ClientContext for Troubles {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        if facility == "FAIL" {
            // The times at the end would make each try's error differ.
            let reason = line.rsplit("]: ").next().and_then(|reason| reason.split(" (after ").next());
            *self.0.lock().unwrap_or_else(PoisonError::into_inner) = reason.map(str::to_owned);
        }
    }

    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for Troubles {}

impl Troubles {
    fn explain(&self, error: KafkaError) -> anyhow::Error {
        let reason = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        anyhow!("the brokers are not reached: {}", reason.unwrap_or_else(|| error.to_string()))
    }
}

fn config(connector: &ConnectorDefinition) -> ClientConfig {
    let mut config = ClientConfig::new();
    let is_secure = connector.option("tls").map_or(connector.option("ca").is_some(), |tls| tls == "true");
    let transport = if is_secure { "ssl" } else { "plaintext" };
    config.set("bootstrap.servers", &connector.address).set("client.id", "stardb").set("security.protocol", transport);
    config.set("socket.nagle.disable", "true").set("message.max.bytes", MAX_MESSAGE_BYTES.to_string());
    config.set_log_level(RDKafkaLogLevel::Info);
    if let Some(authority) = connector.option("ca") {
        config.set("ssl.ca.pem", authority);
    }
    if let Some(user) = connector.option("user") {
        config.set("security.protocol", format!("sasl_{transport}")).set("sasl.username", user);
        config.set("sasl.password", connector.option("password").unwrap_or_default());
        config.set("sasl.mechanism", connector.option("mechanism").unwrap_or("plain").to_uppercase());
    }
    config
}

/// An error about a setting would show its value.
fn unusable(error: KafkaError) -> anyhow::Error {
    match error {
        KafkaError::ClientConfig(_, _, name, _) => anyhow!("Kafka's client refuses the setting {name}"),
        other => other.into(),
    }
}

/// A client that is closed away from the runtime's threads, since that waits for the brokers.
struct Detached<T: Send + Sync + 'static>(Arc<T>);

impl<T: Send + Sync + 'static> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = self.0.clone();
        tokio::task::spawn_blocking(move || {
            while Arc::strong_count(&client) > 1 {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
    }
}

fn partitions<C: ClientContext>(client: &Client<C>, topic: &str, troubles: &Troubles) -> Result<Vec<i32>> {
    let metadata = client.fetch_metadata(Some(topic), METADATA_TIME).map_err(|error| troubles.explain(error))?;
    let found = metadata.topics().first().context("the brokers do not know the topic")?;
    match found.error() {
        Some(error) => bail!("the topic cannot be used: {}", RDKafkaErrorCode::from(error)),
        None => Ok(found.partitions().iter().map(|partition| partition.id()).collect()),
    }
}

fn list_of(topic: &str, offsets: impl IntoIterator<Item = (i32, Offset)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    offsets.into_iter().try_for_each(|(partition, offset)| list.add_partition_offset(topic, partition, offset))?;
    Ok(list)
}

/// For each partition, its first offset and the one after its last.
type Bounds = BTreeMap<i32, [i64; 2]>;

fn bounds(consumer: &StreamConsumer<Troubles>, topic: &str) -> Result<Bounds> {
    let troubles = consumer.context();
    let mut bounds = Bounds::from_iter(
        partitions(consumer.client(), topic, troubles)?.into_iter().map(|partition| (partition, [0; 2])),
    );
    for (side, end) in [Offset::Beginning, Offset::End].into_iter().enumerate() {
        let asked = list_of(topic, bounds.keys().map(|partition| (*partition, end)))?;
        for found in
            consumer.offsets_for_times(asked, METADATA_TIME).map_err(|error| troubles.explain(error))?.elements()
        {
            let Offset::Offset(offset) = found.offset() else { bail!("partition {} has no leader", found.partition()) };
            bounds.entry(found.partition()).or_default()[side] = offset;
        }
    }
    Ok(bounds)
}

fn lag(bounds: &Bounds, progress: &Progress) -> Option<u64> {
    let behind = |(partition, [first, end]): (&i32, &[i64; 2])| {
        (end - progress.offsets.get(partition).unwrap_or(first)).max(0) as u64
    };
    Some(bounds.iter().map(behind).sum())
}

/// Commits where each partition is read from. One whose offset the broker no longer has is read from its first.
async fn settle_offsets(run: &mut Run, bounds: &Bounds) -> Result<()> {
    let mut progress = run.running();
    let starts_at_end = progress.offsets.is_empty() && run.definition.option("start") == Some("latest");
    let mut rejects = Vec::new();
    for (partition, [first, end]) in bounds {
        let offset = progress.offsets.entry(*partition).or_insert(if starts_at_end { *end } else { *first });
        if !(first..=end).contains(&&*offset) {
            let error = format!(
                "partition {partition} has the offsets {first} to {end}, and not {offset}, so it is read from {first}"
            );
            rejects.push(stardb_storage::connector::Reject {
                time: run.frontend.node.now(),
                payload: String::new(),
                error,
            });
            progress.lost += (first - *offset).max(0) as u64;
            *offset = *first;
        }
    }
    progress.lag = lag(bounds, &progress);
    Ok(run.commit(run.session()?, progress, rejects).await?)
}

/// Returns if the partitions have changed, or an offset is out of range, so that the next run starts afresh.
pub(super) async fn consume(run: &mut Run) -> Result<()> {
    let topic = run.definition.option("topic").unwrap_or_default().to_owned();
    let mut config = config(&run.definition);
    config.set(
        "group.id",
        run.definition.option("group").map_or_else(|| format!("stardb-{}", run.definition.name), str::to_owned),
    );
    config
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        .set("auto.offset.reset", "error");
    config
        .set("fetch.queue.backoff.ms", "5")
        .set("fetch.wait.max.ms", "100")
        .set("fetch.max.bytes", MAX_MESSAGE_BYTES.to_string());
    let consumer =
        Detached(Arc::new(config.create_with_context::<_, StreamConsumer<_>>(Troubles::default()).map_err(unusable)?));
    let look = |pause: Duration| {
        let (consumer, topic) = (consumer.0.clone(), topic.clone());
        async move {
            tokio::time::sleep(pause).await;
            tokio::task::spawn_blocking(move || bounds(&consumer, &topic)).await?
        }
        .boxed()
    };
    // The next batch is gathered while one is stored. The client's log is only read while its messages are asked for.
    let (sender, mut batches) = mpsc::channel(1);
    tokio::spawn(gather(consumer.0.clone(), topic.as_str().into(), sender));
    let mut known = look(Duration::ZERO).await?;
    settle_offsets(run, &known).await?;
    let offsets = |run: &Run| {
        list_of(&topic, run.progress.offsets.iter().map(|(partition, offset)| (*partition, Offset::Offset(*offset))))
    };
    consumer.0.assign(&offsets(run)?)?;
    let mut looking = look(CHECK_EVERY);
    let mut reported = BTreeMap::new();
    loop {
        let batch = tokio::select! {
            biased;
            found = &mut looking => {
                let before = std::mem::replace(&mut known, found?);
                run.record(Progress { lag: lag(&known, &run.progress), ..run.running() }).await?;
                if reported != run.progress.offsets {
                    consumer.0.commit(&offsets(run)?, CommitMode::Async)?;
                    reported = run.progress.offsets.clone();
                }
                if before.len() != known.len() {
                    return Ok(());
                }
                looking = look(CHECK_EVERY);
                continue;
            }
            batch = batches.recv() => batch,
        };
        let Some(batch) = batch.transpose()? else { return Ok(()) };
        source::store(run, &batch.messages, |progress| lag(&known, progress)).await?;
    }
}

/// Sends on the messages that have arrived, whenever there is room for a batch. It ends if an offset is out of range.
async fn gather(consumer: Arc<StreamConsumer<Troubles>>, topic: Arc<str>, sender: mpsc::Sender<Result<Batch>>) {
    let mut messages = pin!(consumer.stream());
    while let Ok(room) = sender.reserve().await {
        let mut batch = Batch::default();
        let mut next = tokio::select! {
            next = messages.next() => next,
            () = sender.closed() => return,
        };
        while let Some(received) = next {
            match received {
                Ok(message) => batch.push(source::Message {
                    topic: Some(topic.clone()),
                    key: message.key().map(|key| String::from_utf8_lossy(key).replace('\0', "")),
                    payload: Bytes::copy_from_slice(message.payload().unwrap_or_default()),
                    place: Some((message.partition(), message.offset())),
                }),
                Err(KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset)) => return,
                // The client goes on by itself when a broker is away, and the next look tells if it stays away.
                Err(KafkaError::MessageConsumption(
                    RDKafkaErrorCode::BrokerTransportFailure | RDKafkaErrorCode::AllBrokersDown,
                )) => {}
                Err(error) => return room.send(Err(error.into())),
            }
            next = if batch.is_full() {
                None
            } else {
                tokio::task::unconstrained(messages.next()).now_or_never().flatten()
            };
        }
        if !batch.messages.is_empty() {
            room.send(Ok(batch));
        }
    }
}

pub(super) struct Publisher {
    producer: Detached<FutureProducer<Troubles>>,
    topic: String,
    troubles: Troubles,
}

impl Publisher {
    pub async fn connect(sink: &ConnectorDefinition) -> Result<Self> {
        let (mut config, troubles) = (config(sink), Troubles::default());
        config
            .set("enable.idempotence", "true")
            .set("linger.ms", "0")
            .set("message.timeout.ms", ANSWER_TIME.as_millis().to_string());
        let producer =
            Detached(Arc::new(config.create_with_context::<_, FutureProducer<_>>(troubles.clone()).map_err(unusable)?));
        let topic = sink.option("topic").unwrap_or_default().to_owned();
        let asked = (producer.0.clone(), topic.clone(), troubles.clone());
        tokio::task::spawn_blocking(move || partitions(asked.0.client(), &asked.1, &asked.2)).await??;
        Ok(Self { producer, topic, troubles })
    }
}

impl Receiver for Publisher {
    const AT_ONCE: usize = 1000;

    /// The key is the query's name, so its messages are in one partition and keep their order.
    async fn send(&mut self, query: &str, messages: &[Message]) -> Result<()> {
        let record = |message| FutureRecord::to(&self.topic).key(query).payload(message);
        let sent = messages
            .iter()
            .map(|message| self.producer.0.send_result(record(&message.json)).map_err(|(error, _)| error));
        for delivery in sent.collect::<Result<Vec<_>, _>>()? {
            delivery.await?.map_err(|(error, _)| self.troubles.explain(error))?;
        }
        Ok(())
    }
}
