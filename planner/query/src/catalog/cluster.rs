//! The views of the schema `star` that show the cluster.

use geo::Rect;
use stardb_storage::space::{Shape, WGS84, cell_bounds};
use stardb_types::Result;
use stardb_types::value::{Interval, Value};

use super::{Row, RowSource, SystemView, row};
use crate::PlanContext;
use crate::scan::remote::{NodeReport, PartitionReport, cluster_of};

pub(super) static VIEWS: &[SystemView] = &[
    SystemView {
        schema: "star",
        name: "nodes",
        columns: "id int4, peer_address text, role text, state text, rows int8, stored_rows int8, load float8, \
                  runs_queries bool, sent_bytes int8, clock_skew interval",
        rows: RowSource::Stored(nodes),
    },
    SystemView {
        schema: "star",
        name: "partitions",
        columns: "stream text, cell geometry, node int4, replicas int4[], moving_to int4[], rows int8, load float8",
        rows: RowSource::Stored(partitions),
    },
];

fn nodes(context: &PlanContext) -> Result<Vec<Row>> {
    let shows_counts = context.eval.rights().sees_everything();
    let describe = |node: NodeReport| {
        let rows = node.rows.filter(|_| shows_counts);
        row! {
            id: node.id as i64,
            peer_address: node.address,
            role: node.role,
            state: node.state,
            rows: rows.map(|[led, _]| led as i64),
            stored_rows: rows.map(|[_, stored]| stored as i64),
            load: shows_counts.then_some(node.load),
            runs_queries: node.runs_queries,
            sent_bytes: node.sent_bytes.filter(|_| shows_counts).map(|bytes| bytes as i64),
            clock_skew: node.clock_skew.map(Interval::of_elapsed),
        }
    };
    Ok(cluster_of(&context.runtime)
        .map_or(Ok(Vec::new()), |cluster| cluster.nodes())?
        .into_iter()
        .map(describe)
        .collect())
}

fn partitions(context: &PlanContext) -> Result<Vec<Row>> {
    let describe = |leaf: PartitionReport| {
        let ids = |nodes: &[u64]| Value::from_iter(nodes.iter().map(|node| *node as i64));
        let cell = cell_bounds(&leaf.keys).map(|cell| Rect::new((cell.west, cell.south), (cell.east, cell.north)));
        Some(row! {
            stream: context.eval.snapshot.stream(leaf.stream).filter(|stream| super::star::sees_all_rows(stream, context))?.definition.name.as_str(),
            cell: cell.map(|cell| Shape::new(cell.to_polygon(), WGS84).encode()),
            node: leaf.replicas.first().map(|node| *node as i64),
            replicas: ids(&leaf.replicas),
            moving_to: ids(&leaf.moving_to),
            rows: leaf.rows.map(|rows| rows as i64),
            load: leaf.load,
        })
    };
    let leaves = cluster_of(&context.runtime).map_or(Ok(Vec::new()), |cluster| cluster.partitions())?;
    Ok(leaves.into_iter().filter_map(describe).collect())
}
