//! Parses CREATE, ALTER and DROP of sources and sinks.

use stardb_storage::connector::{Direction, System};
use stardb_types::Result;

use super::Parser;
use crate::{Command, ConnectorAction, ConnectorSpec};

impl Parser<'_> {
    pub(super) fn connector_command(&mut self) -> Result<Option<Command>> {
        let phrases = ["CREATE SOURCE", "CREATE SINK", "ALTER SOURCE", "ALTER SINK", "DROP SOURCE", "DROP SINK"];
        let Some((verb, noun)) = self.accept_any(&phrases).and_then(|phrase| phrase.split_once(' ')) else {
            return Ok(None);
        };
        let direction = if noun == "SOURCE" { Direction::Source } else { Direction::Sink };
        let is_lenient = self.accept(if verb == "CREATE" { "IF NOT EXISTS" } else { "IF EXISTS" });
        let names = if verb == "DROP" { self.list(Self::name)? } else { vec![self.name()?] };
        let action = match verb {
            "CREATE" => ConnectorAction::Create(Box::new(self.connector(direction)?)),
            "DROP" => ConnectorAction::Drop,
            _ => match self.accept_any(&["PAUSE", "RESUME"]) {
                Some(word) => ConnectorAction::SetPaused(word == "PAUSE"),
                None => return Err(self.unexpected().hint("Write PAUSE or RESUME.")),
            },
        };
        Ok(Some(Command::Connector { direction, names, is_lenient, action }))
    }

    fn connector(&mut self, direction: Direction) -> Result<ConnectorSpec> {
        let is_source = direction == Direction::Source;
        let [own, other, http] = if is_source { ["INTO", "FROM", "HTTP"] } else { ["FROM", "INTO", "WEBHOOK"] };
        self.expect(own)?;
        let relation = self.relation()?;
        let columns = if is_source { self.optional_list(Self::name)? } else { Vec::new() };
        self.expect(other)?;
        let system = match self.accept_any(&["KAFKA", "MQTT", http]) {
            Some("KAFKA") => System::Kafka,
            Some("MQTT") => System::Mqtt,
            Some(_) => System::Http,
            None => return Err(self.unexpected().hint(format_args!("Write KAFKA, MQTT or {http}, and an address."))),
        };
        let address = self.text()?;
        let options = if self.accept("WITH") { self.options()? } else { Vec::new() };
        let query = (is_source && self.accept("AS"))
            .then(|| self.with_text(|parser| parser.query()?.snapshot_only().map(drop)));
        Ok(ConnectorSpec {
            relation,
            columns,
            system,
            address,
            options,
            query: query.transpose()?.map(|((), text)| text),
        })
    }
}
