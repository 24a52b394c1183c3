//! The cluster's one clock. The leader keeps it at the median of the machines' clocks, and the others follow the
//! leader, so a minority whose clocks are wrong changes no answer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use stardb_storage::{Micros, host_time};
use tokio::time::sleep;

use crate::placement::NodeId;
use crate::raft::Consensus;

const SYNCHRONIZE_EVERY: Duration = Duration::from_secs(1);
/// Clocks that differ by less than this are taken to agree, since a call takes time too.
const AGREEMENT: Micros = 100_000;
/// A skew of this much is logged.
const NOTABLE_SKEW: Micros = 1_000_000;

/// The median of `values`. Of two middle values it takes the one that is closer to `near`.
fn median(mut values: Vec<Micros>, near: Micros) -> Option<Micros> {
    values.sort_unstable();
    let middle = [values.len().checked_sub(1)? / 2, values.len() / 2];
    middle.into_iter().map(|position| values[position]).min_by_key(|value| (value - near).abs())
}

/// Logs when a node's clock becomes skewed, and when it agrees again.
fn log_skew(node: NodeId, skew: Micros, skewed: &mut BTreeSet<NodeId>) {
    if skew.abs() >= NOTABLE_SKEW && skewed.insert(node) {
        let skew_seconds = skew as f64 / 1e6;
        tracing::warn!(node, skew_seconds, "a machine's clock differs from the cluster's, which its node answers by");
    } else if skew.abs() < NOTABLE_SKEW / 2 && skewed.remove(&node) {
        tracing::info!(node, "a machine's clock agrees with the cluster's again");
    }
}

/// The time on a machine's clock, read at some moment between `asked` and `answered`.
#[derive(Clone, Copy)]
pub(super) struct ClockReading {
    pub time: Micros,
    pub asked: Instant,
    pub answered: Instant,
}

impl ClockReading {
    /// How far the machine's clock is now ahead of `time`. Zero if the call's duration can explain the difference.
    fn lead_over(&self, time: Micros) -> Micros {
        let [least, most] =
            [self.answered, self.asked].map(|moment| self.time + moment.elapsed().as_micros() as Micros);
        time.max(least).min(most) - time
    }
}

/// Sets the leader's clock to the median of `readings`, provided that a majority of the machines has answered.
pub(super) fn set_cluster_clock(
    consensus: &Consensus,
    readings: &BTreeMap<NodeId, ClockReading>,
    skewed: &mut BTreeSet<NodeId>,
) {
    let clock = consensus.database.clock();
    let voters = consensus.machine.lock().state.membership.voter_ids().count();
    if clock.is_manual() || 2 * readings.len() <= voters {
        return;
    }
    let before = clock.source();
    let lead = median(readings.values().map(|reading| reading.lead_over(before)).collect(), 0);
    let agreed = before + lead.unwrap_or(0);
    let local_time = host_time();
    clock.synchronize(if (local_time - agreed).abs() < AGREEMENT { local_time } else { agreed }, Duration::ZERO);
    for (node, reading) in readings.iter().filter(|(node, _)| **node != consensus.id) {
        log_skew(*node, reading.lead_over(agreed), skewed);
    }
}

/// Synchronizes this node's clock with the leader's between statements. Each statement does so too.
pub(crate) async fn follow_cluster_clock(consensus: &Consensus) {
    let mut skewed = BTreeSet::new();
    while !consensus.database.clock().is_manual() {
        if consensus.ask_leader(0).await.is_some() {
            log_skew(consensus.id, consensus.database.clock().skew(), &mut skewed);
        }
        sleep(SYNCHRONIZE_EVERY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::median;

    #[test]
    fn the_median_outvotes_one_clock_and_breaks_a_tie_for_the_present_one() {
        assert_eq!(median(vec![0, -120, -121], 0), Some(-120));
        assert_eq!(median(vec![120, 0], 3), Some(0));
        assert_eq!(median(vec![120, 0], 119), Some(120));
        assert_eq!(median(Vec::new(), 0), None);
    }
}
