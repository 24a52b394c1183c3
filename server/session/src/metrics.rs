//! A node's figures for Prometheus. They ask nothing of other nodes.

use std::sync::Arc;

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use stardb_functions::Rights;
use stardb_storage::{Relation, Stream};

use crate::Frontend;

/// `rights` decides which streams have figures of their own.
pub fn metrics(frontend: &Frontend, rights: Rights) -> Registry {
    let Frontend { node, sessions, .. } = frontend;
    let mut registry = Registry::with_prefix("stardb");
    let snapshot = node.database.snapshot();
    registry.register("statement_seconds", "How long statements take", sessions.seconds.clone());
    registry.register("errors", "Statements that have failed", sessions.errors.clone());
    for (name, help, count) in [
        ("commits", "The latest commit's number", snapshot.commit.0),
        ("written_rows", "Rows added to streams on this node", node.database.committed_rows()),
        ("peer_sent_bytes", "Bytes sent to other nodes", node.sent_bytes()),
    ] {
        registry.register(name, help, ConstCounter::new(count));
    }
    let mut by_stream = |name: &str, help: &str, figure: fn(&Stream) -> usize| {
        let family = Family::<[(&str, String); 1], Gauge>::default();
        for stream in snapshot.streams().filter(|stream| rights.sees_all_rows(&Relation::Stream(Arc::clone(stream)))) {
            family.get_or_create(&[("stream", stream.definition.name.clone())]).set(figure(stream) as i64);
        }
        registry.register(name, help, family);
    };
    by_stream("stream_rows", "Rows stored on this node", |stream| stream.row_count());
    by_stream("stream_bytes", "Their size with their indexes", Stream::bytes);

    let (nodes, nodes_up) = node.node_counts();
    let mut gauges = vec![
        ("sessions", "Open sessions", sessions.count() as f64),
        ("query_memory_bytes", "Memory that running statements hold", node.runtime.memory.in_use() as f64),
        ("nodes", "Members of the cluster", nodes as f64),
        ("nodes_up", "Those of them that are up", nodes_up as f64),
        ("continuous_queries", "Named continuous queries", snapshot.query_count() as f64),
    ];
    if let Some(reports) = node.engines.local_reports() {
        let failed = reports.iter().filter(|report| report.error.is_some()).count();
        let lag = reports.iter().map(|report| report.lag).max().unwrap_or_default();
        let bytes: usize = reports.iter().map(|report| report.state_bytes).sum();
        gauges.extend([
            ("continuous_failed_queries", "Those of them that have an error", failed as f64),
            ("continuous_lag_seconds", "The largest lag among them", lag as f64 / 1e6),
            ("continuous_state_bytes", "Their state", bytes as f64),
        ]);
    }
    gauges.into_iter().for_each(|(name, help, value)| registry.register(name, help, ConstGauge::new(value)));
    registry
}
