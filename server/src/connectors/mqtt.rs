//! MQTT 3.1.1, at least once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rumqttc::{
    AsyncClient, Event, EventLoop, MqttOptions, NetworkOptions, Packet, QoS, SubscribeReasonCode, TlsConfiguration,
    Transport,
};
use stardb_storage::connector::{ConnectorDefinition, Direction};
use tokio::sync::{Semaphore, mpsc};
use url::Url;

use super::run::{ANSWER_TIME, Run};
use super::sink::Receiver;
use super::source::{self, BATCH_MESSAGES, Batch};
use super::tls::{client_config, login};
use crate::messages::Message;

/// The protocol's own limit. A client that refused a packet would get it again on each connection.
const MAX_PACKET_BYTES: usize = 256 << 20;
/// So many bytes of messages are read ahead of the commit.
const AHEAD_BYTES: usize = 16 << 20;
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Gives the connection once the broker has accepted it, and whether the broker still had the session.
async fn connect(connector: &ConnectorDefinition) -> Result<(AsyncClient, EventLoop, bool)> {
    let url = Url::parse(&connector.address)?;
    let is_secure = url.scheme() == "mqtts";
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let mut options = MqttOptions::new(
        connector.option("client_id").unwrap_or_default(),
        host,
        url.port().unwrap_or(if is_secure { 8883 } else { 1883 }),
    );
    // The broker keeps a source's messages while it is away.
    options.set_clean_session(connector.direction == Direction::Sink).set_manual_acks(true).set_keep_alive(KEEP_ALIVE);
    options.set_max_packet_size(MAX_PACKET_BYTES, MAX_PACKET_BYTES);
    if let Some((user, password)) = login(connector, &url) {
        options.set_credentials(user, password);
    }
    if is_secure {
        options.set_transport(Transport::Tls(TlsConfiguration::Rustls(Arc::new(client_config(connector, &url)?))));
    }
    let (client, mut events) = AsyncClient::new(options, 4 * BATCH_MESSAGES);
    let mut network = NetworkOptions::new();
    network.set_tcp_nodelay(true);
    events.set_network_options(network);
    let has_session =
        matches!(next(&mut events).await?, Event::Incoming(Packet::ConnAck(answer)) if answer.session_present);
    Ok((client, events, has_session))
}

async fn next(events: &mut EventLoop) -> Result<Event> {
    events.poll().await.context("the broker is not reached")
}

/// A session may still have the subscriptions of an earlier source with the same client id. A filter that starts with `$` is
/// shared or the broker's own, and only the broker knows what it matches.
fn is_wanted(topic: &str, filter: &str) -> bool {
    filter.starts_with('$') || rumqttc::matches(topic, filter)
}

/// A message is acknowledged only once it has been committed.
pub(super) async fn subscribe(run: &mut Run) -> Result<()> {
    let (client, mut events, has_session) = connect(&run.definition).await?;
    // Subscribing again makes the broker repeat its retained messages.
    let is_subscribed = has_session && run.progress.position > 0;
    let filter = run.definition.option("topic").unwrap_or_default().to_owned();
    if !is_subscribed {
        client.subscribe(&filter, QoS::AtLeastOnce).await?;
    }
    let room = Semaphore::new(AHEAD_BYTES);
    let (sender, mut receiver) = mpsc::channel(BATCH_MESSAGES);
    let receiving = async {
        loop {
            match next(&mut events).await {
                Ok(Event::Incoming(Packet::Publish(publish))) => {
                    let permit = room.acquire_many(publish.payload.len().min(AHEAD_BYTES) as u32).await?;
                    _ = sender.send(Some((publish, permit))).await;
                }
                Ok(Event::Incoming(Packet::SubAck(answer))) => {
                    ensure!(
                        !answer.return_codes.contains(&SubscribeReasonCode::Failure),
                        "the broker refuses the topic"
                    );
                    _ = sender.send(None).await;
                }
                Ok(_) => {}
                Err(error) => {
                    drop(sender);
                    return Ok(error);
                }
            }
        }
    };
    let storing = async {
        if is_subscribed {
            run.record(run.running()).await?;
        }
        while let Some(mut item) = receiver.recv().await {
            let (mut batch, mut publishes) = (Batch::default(), Vec::new());
            while let Some((publish, permit)) = item {
                if is_wanted(&publish.topic, &filter) {
                    batch.push(source::Message {
                        topic: Some(publish.topic.as_str().into()),
                        payload: publish.payload.clone(),
                        ..Default::default()
                    });
                }
                publishes.push((publish, permit));
                item = if batch.is_full() { None } else { receiver.try_recv().ok().flatten() };
            }
            source::store(run, &batch.messages, |_| None).await?;
            for (publish, _) in publishes {
                client.ack(&publish).await?;
            }
        }
        Ok(())
    };
    // What has arrived is stored even if the connection is lost, since a message at QoS 0 does not come again.
    let (lost, ()): (anyhow::Error, ()) = tokio::try_join!(receiving, storing)?;
    Err(lost)
}

pub(super) struct Publisher {
    client: AsyncClient,
    topic: String,
    /// An item for each message that the broker has acknowledged, and at last the reason why the connection has ended.
    acknowledged: mpsc::UnboundedReceiver<Result<()>>,
}

impl Publisher {
    pub async fn connect(sink: &ConnectorDefinition) -> Result<Self> {
        let (client, mut events, _) = connect(sink).await?;
        let (sender, acknowledged) = mpsc::unbounded_channel();
        // The connection is kept alive between messages too.
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = sender.closed() => return,
                    event = next(&mut events) => match event {
                        Ok(Event::Incoming(Packet::PubAck(_))) => _ = sender.send(Ok(())),
                        Ok(_) => {}
                        Err(error) => return drop(sender.send(Err(error))),
                    }
                }
            }
        });
        Ok(Self { client, topic: sink.option("topic").unwrap_or_default().to_owned(), acknowledged })
    }
}

impl Receiver for Publisher {
    const AT_ONCE: usize = 20;

    async fn send(&mut self, _: &str, messages: &[Message]) -> Result<()> {
        for message in messages {
            // If the connection has ended, the reason is waiting below.
            _ = self.client.publish(&self.topic, QoS::AtLeastOnce, false, message.json.clone()).await;
        }
        for _ in messages {
            let answer = tokio::time::timeout(ANSWER_TIME, self.acknowledged.recv()).await.ok().flatten();
            answer.ok_or_else(|| anyhow!("the broker does not answer within {ANSWER_TIME:?}"))??;
        }
        Ok(())
    }
}
