//! `GET /queries/NAME/events`: the messages of a named query as server-sent events.

use std::time::Duration;

use futures::Stream;
use tokio::sync::OwnedSemaphorePermit;

use super::statements::error_line;
use crate::feed::Feed;

/// A comment is sent after this long without an event, so that proxies keep the connection and a lost reader is noticed.
const QUIET: Duration = Duration::from_secs(15);

/// The first piece has only an id, so that a reader that is cut off before any message resumes where it began.
pub(super) fn events(feed: Feed, permit: OwnedSemaphorePermit) -> impl Stream<Item = String> {
    let first = format!("id: {}\n\n", feed.position());
    let later = futures::stream::unfold(Some((feed, permit)), async |state| {
        let (mut feed, permit) = state?;
        let (text, goes_on) = match tokio::time::timeout(QUIET, feed.next()).await {
            Err(_) => (":\n\n".to_owned(), true),
            Ok(Err(error)) => (format!("event: failure\ndata: {}\n\n", error_line(&error)), false),
            Ok(Ok(message)) => {
                let gap = (message.lost > 0).then(|| format!("event: gap\ndata: {{\"lost\":{}}}\n\n", message.lost));
                // A line break in JSON can only be space between its values.
                let data = message.json.replace(['\n', '\r'], " ");
                (format!("{}id: {}\ndata: {data}\n\n", gap.unwrap_or_default(), message.seq), !message.is_last)
            }
        };
        Some((text, goes_on.then_some((feed, permit))))
    });
    futures::StreamExt::chain(futures::stream::iter([first]), later)
}
