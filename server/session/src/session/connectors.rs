//! The statements about sources and sinks, and the record of how far one has got.

use stardb_planner::connectors;
use stardb_query::Parameters;
use stardb_storage::connector::{ConnectorChange, Direction};
use stardb_storage::{Change, ObjectId};
use stardb_syntax::ConnectorAction;
use stardb_types::{Error, Result, bail};

use super::Session;
use crate::Access;

impl Session {
    /// Gives the statement's tag.
    pub(super) async fn change_connectors(
        &mut self,
        direction: Direction,
        names: &[String],
        is_lenient: bool,
        action: &ConnectorAction,
    ) -> Result<String> {
        self.require(Access::Administrator)?;
        if self.settings().is_on("transaction_read_only") {
            bail!(ReadOnlySqlTransaction, "cannot write in a read-only transaction");
        }
        for name in names {
            let catalog = self.open_transaction()?.storage.catalog()?;
            let context = self.context(catalog, Parameters::default(), None)?;
            let made = connectors::change(
                direction,
                name,
                is_lenient,
                action,
                &context,
                &mut self.open_transaction()?.storage,
            )?;
            if let Some((sql, types)) = made.and_then(|source| connectors::insert_of(&source, &source.relation.0)) {
                let statement = stardb_syntax::parse(&sql).map_err(Error::without_position)?.remove(0);
                let mut parameters = Parameters::declared(types.map(Some).into());
                self.describe(&statement, &mut parameters).await.map_err(Error::without_position)?;
            }
        }
        let verb = match action {
            ConnectorAction::Create(_) => "CREATE",
            ConnectorAction::SetPaused(_) => "ALTER",
            ConnectorAction::Drop => "DROP",
        };
        Ok(format!("{verb} {}", direction.noun().to_uppercase()))
    }

    /// Adds a connector's progress to the transaction, so that it commits with the rows.
    pub fn record(&mut self, connector: ObjectId, change: ConnectorChange) -> Result<()> {
        Ok(self.open_transaction()?.storage.change(Change::Connector(connector, change))?)
    }
}
