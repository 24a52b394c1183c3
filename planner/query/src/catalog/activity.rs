//! `pg_stat_activity`: the sessions on this node.

use stardb_functions::Activity;
use stardb_types::Result;

use super::objects::DATABASE;
use super::{Row, RowSource, SystemView, row};
use crate::PlanContext;

pub(super) static VIEWS: &[SystemView] = &[SystemView {
    schema: "pg_catalog",
    name: "pg_stat_activity",
    columns: "datid oid, datname text, pid int4, leader_pid int4, usesysid oid, usename text, application_name text, \
              client_addr text, client_hostname text, client_port int4, backend_start timestamptz, xact_start timestamptz, \
              query_start timestamptz, state_change timestamptz, wait_event_type text, wait_event text, state text, \
              query text = <insufficient privilege>, backend_type text = client backend",
    rows: RowSource::Stored(sessions),
}];

fn sessions(context: &PlanContext) -> Result<Vec<Row>> {
    let describe = |session: Activity| {
        let mut row = row! {
            datid: DATABASE,
            datname: session.identity.database.as_str(),
            pid: session.identity.process_id,
            usename: session.identity.user.as_str(),
            application_name: session.application,
        };
        if context.eval.client.identity.may_manage(&session.identity) {
            row.extend(row! {
                client_addr: session.client.map(|client| client.ip().to_string()),
                client_port: session.client.map(|client| i32::from(client.port())),
                backend_start: session.connected,
                xact_start: session.transaction_start,
                query_start: session.statement_start,
                state_change: session.state_change,
                state: session.state,
                query: session.statement,
            });
        }
        row
    };
    Ok(context.eval.client.sessions()?.activities().into_iter().map(describe).collect())
}
