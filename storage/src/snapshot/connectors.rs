//! The sources and the sinks.

use std::sync::Arc;

use super::{Change, Relation, Snapshot};
use crate::connector::{Connector, ConnectorChange, ConnectorDefinition, Direction};
use crate::{Error, ObjectId, Result};

impl Snapshot {
    pub fn connector(&self, id: ObjectId) -> Option<&Connector> {
        self.connectors.get(&id)
    }

    pub fn connectors(&self) -> impl Iterator<Item = &Connector> {
        self.connectors.values()
    }

    pub fn connector_named(&self, direction: Direction, name: &str) -> Option<&Connector> {
        self.connectors().find(|own| own.definition.direction == direction && own.definition.name == name)
    }

    /// What a connector fills or reads. A stream keeps its id when it is renamed, and a query its name when it is replaced.
    pub fn relation_of(&self, connector: &ConnectorDefinition) -> Option<&Relation> {
        let (name, id) = &connector.relation;
        self.find(name, *id).or_else(|| self.relation(name).filter(|_| connector.direction == Direction::Sink))
    }

    pub(super) fn change_connector(&mut self, id: ObjectId, change: &ConnectorChange) -> Result<()> {
        let conflict = || Error::Conflict("a source or a sink".to_owned());
        let changed = match (change, self.connector(id).cloned()) {
            (ConnectorChange::Create(new), None) if self.connector_named(new.direction, &new.name).is_none() => {
                Connector::new(new.clone())
            }
            (ConnectorChange::Drop, _) => {
                self.connectors.remove_mut(&id);
                return Ok(());
            }
            (ConnectorChange::SetPaused(is_paused), Some(mut connector)) => {
                connector.set_paused(*is_paused);
                connector
            }
            (ConnectorChange::Advance { turns: [from, to], progress, rejects }, Some(mut connector))
                if connector.turn == *from =>
            {
                connector.turn = *to;
                connector.progress = progress.clone();
                rejects.iter().for_each(|reject| connector.add_reject(reject));
                connector
            }
            _ => return Err(conflict()),
        };
        self.connectors.insert_mut(id, changed);
        Ok(())
    }

    /// The changes that make them again.
    pub(super) fn connector_changes(&self) -> impl Iterator<Item = Change> {
        self.connectors().flat_map(|Connector { definition, turn, progress, rejects, .. }| {
            let advance = ConnectorChange::Advance {
                turns: [0, *turn],
                progress: Arc::clone(progress),
                rejects: rejects.iter().cloned().collect(),
            };
            [ConnectorChange::Create(definition.clone()), advance]
                .map(|change| Change::Connector(definition.id, change))
        })
    }

    /// A restored copy must neither take the original's messages nor send its alerts again.
    pub(crate) fn pause_connectors(&mut self) -> Result<()> {
        let ids = Vec::from_iter(self.connectors.keys().copied());
        ids.into_iter().try_for_each(|id| self.change_connector(id, &ConnectorChange::SetPaused(true)))
    }
}
