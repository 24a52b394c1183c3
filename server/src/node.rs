//! `stardb node`: `star.nodes` and ALTER CLUSTER from the command line.

use std::io::Write;

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use tokio_postgres::SimpleQueryMessage;

use crate::client::{connect, explained};
use crate::options::{Node, NodeAction};

const LIST: &str =
    "SELECT id, peer_address, role, state, rows, round(load::numeric, 1) AS load FROM star.nodes ORDER BY id";

pub async fn run(options: Node) -> anyhow::Result<()> {
    let client = connect(&options.client).await?;
    let sql = match &options.action {
        NodeAction::List => LIST.to_owned(),
        NodeAction::Join { peer_addr } => format!("ALTER CLUSTER ADD NODE '{}'", peer_addr.replace('\'', "''")),
        NodeAction::Leave { node_id } => format!("ALTER CLUSTER DROP NODE {node_id}"),
    };
    let mut table = Table::new();
    for message in client.simple_query(&sql).await.map_err(explained)? {
        match message {
            SimpleQueryMessage::RowDescription(columns) => table.set_header(columns.iter().map(|column| column.name())),
            SimpleQueryMessage::Row(row) => {
                table.add_row((0..row.len()).map(|column| row.get(column).unwrap_or_default()))
            }
            _ => &mut table,
        };
    }
    let text = match options.action {
        NodeAction::List => table.load_preset(NOTHING).trim_fmt(),
        NodeAction::Join { peer_addr } => format!("The node at {peer_addr} has joined."),
        NodeAction::Leave { node_id } => format!("Node {node_id} has left, and can be stopped."),
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
