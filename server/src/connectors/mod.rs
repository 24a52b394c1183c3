//! Runs the sources and the sinks, on a lone node or on the leader of a cluster.
//!
//! Each has a task. What it has done is a commit that names the turn before it, so a task on a node that no longer leads, or of
//! a connector that has been paused, commits nothing. After any failure a task starts afresh from what has been committed.

mod gtfs;
mod http;
mod kafka;
mod mqtt;
mod run;
mod sink;
mod source;
mod tls;

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use stardb_session::Frontend;
use stardb_storage::connector::{ConnectorDefinition, Direction, System};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::run::{Backoff, Run};

const WATCH_EVERY: Duration = Duration::from_millis(100);

/// Keeps a task for each connector that this node should run.
pub async fn supervise(frontend: Arc<Frontend>, stopping: CancellationToken) {
    let mut tasks = HashMap::<_, (Arc<ConnectorDefinition>, DropGuard)>::new();
    while stopping.run_until_cancelled(tokio::time::sleep(WATCH_EVERY)).await.is_some() {
        let (snapshot, is_leader) = (frontend.node.database.snapshot(), frontend.node.is_leader());
        tasks.retain(|id, (own, _)| {
            is_leader && snapshot.connector(*id).is_some_and(|now| Arc::ptr_eq(&now.definition, own))
        });
        for definition in
            snapshot.connectors().map(|connector| &connector.definition).filter(|own| is_leader && !own.is_paused)
        {
            tasks.entry(definition.id).or_insert_with(|| {
                let stop = stopping.child_token();
                tokio::spawn(
                    stop.clone().run_until_cancelled_owned(keep_running(frontend.clone(), definition.clone())),
                );
                (definition.clone(), stop.drop_guard())
            });
        }
    }
}

async fn keep_running(frontend: Arc<Frontend>, definition: Arc<ConnectorDefinition>) {
    let mut backoff = Backoff::default();
    loop {
        if let Ok(mut run) = Run::start(&frontend, &definition).await {
            let outcome = AssertUnwindSafe(work(&mut run)).catch_unwind().await;
            if run.has_advanced {
                backoff = Backoff::default();
            }
            if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("an internal error has stopped it"))) {
                _ = run.report(&error).await;
            }
        }
        backoff.wait().await;
    }
}

async fn work(run: &mut Run) -> Result<()> {
    let definition = run.definition.clone();
    match (definition.direction, definition.system) {
        (Direction::Source, System::Kafka) => kafka::consume(run).await,
        (Direction::Source, System::Mqtt) => mqtt::subscribe(run).await,
        (Direction::Source, System::Http) => http::poll(run).await,
        (Direction::Sink, System::Kafka) => sink::deliver(run, || kafka::Publisher::connect(&definition)).await,
        (Direction::Sink, System::Mqtt) => sink::deliver(run, || mqtt::Publisher::connect(&definition)).await,
        (Direction::Sink, System::Http) => sink::deliver(run, || async { http::Endpoint::new(&definition) }).await,
    }
}
