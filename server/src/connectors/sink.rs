//! Sends a query's messages in their order, each until the other system has taken it.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::FutureExt;
use stardb_storage::connector::Progress;

use super::run::{Backoff, Run};
use crate::feed::Feed;
use crate::messages::Message;

/// The position is committed this often, so a crash repeats the messages of about this long.
const RECORD_EVERY: Duration = Duration::from_millis(500);
const BATCH_BYTES: usize = 1 << 20;

pub(super) trait Receiver {
    /// How many messages may be on their way at once.
    const AT_ONCE: usize;

    /// Returns once the other system has all of them.
    fn send(&mut self, query: &str, messages: &[Message]) -> impl Future<Output = Result<()>> + Send;
}

pub(super) async fn deliver<R: Receiver, F: Future<Output = Result<R>>>(
    run: &mut Run,
    connect: impl Fn() -> F,
) -> Result<()> {
    let mut receiver = connect().await?;
    let query = run.relation()?;
    let mut feed = Feed::open(run.session()?, &query, Some(run.progress.position)).await?;
    // What has failed is not over until a message has gone through.
    let mut progress = if feed.has_kept() { Progress::clone(&run.progress) } else { run.running() };
    let mut recorded = Instant::now();
    run.record(progress.clone()).await?;
    loop {
        if progress != *run.progress && recorded.elapsed() >= RECORD_EVERY {
            run.record(progress.clone()).await?;
            recorded = Instant::now();
        }
        let first = match progress == *run.progress {
            true => feed.next().await?,
            false if let Ok(message) = tokio::time::timeout_at((recorded + RECORD_EVERY).into(), feed.next()).await => {
                message?
            }
            false => continue,
        };
        let (mut bytes, mut batch) = (first.json.len(), vec![first]);
        while batch.len() < R::AT_ONCE
            && bytes < BATCH_BYTES
            && let Some(message) = feed.next().now_or_never()
        {
            bytes += batch.push_mut(message?).json.len();
        }
        let passed = |progress: Progress| Progress {
            position: batch[batch.len() - 1].seq,
            lost: progress.lost + batch.iter().map(|message| message.lost).sum::<u64>(),
            is_running: true,
            error: None,
            ..progress
        };
        let Err(mut error) = receiver.send(&query, &batch).await else {
            progress = passed(progress);
            continue;
        };
        // While it is down, the query's history holds the later messages.
        drop(feed);
        run.record(progress.clone()).await?;
        let mut backoff = Backoff::default();
        loop {
            run.report(&error).await?;
            backoff.wait().await;
            match async { connect().await?.send(&query, &batch).await }.await {
                Ok(()) => return run.record(passed(progress)).await,
                Err(again) => error = again,
            }
        }
    }
}
