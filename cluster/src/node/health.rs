//! What a node says to the probes `/health` and `/ready`.

use std::time::Duration;

use stardb_functions::blocking;
use tokio::time::timeout;

use super::Node;

const HEALTH_TIME: Duration = Duration::from_secs(3);

impl Node {
    /// Why the node cannot take statements. The text is safe to show to a client that has not logged in.
    pub async fn why_unhealthy(&self) -> Option<&'static str> {
        if blocking(true, || self.database.check()).is_err() {
            return Some("the disk has failed");
        }
        if self.database.is_maintenance_failing() {
            return Some("the maintenance of its data fails");
        } else if self.member().is_some_and(|member| member.queries.fails_to_start()) {
            return Some("the continuous queries cannot start");
        }
        let caught_up = matches!(timeout(HEALTH_TIME, self.catch_up()).await, Ok(Ok(())));
        let is_sound = self.member().is_none_or(|member| member.membership.status().is_ok());
        (!(caught_up && is_sound)).then_some("the node is not in touch with a majority of its cluster")
    }

    /// Why the node is unhealthy, or else why no node of its cluster should be stopped now.
    pub async fn why_unready(&self) -> Option<&'static str> {
        match (self.why_unhealthy().await, self.member()) {
            (None, Some(member)) => member.membership.why_none_can_stop().await,
            (reason, _) => reason,
        }
    }
}
