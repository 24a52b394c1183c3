//! The extended protocol: Parse, Bind, Describe, Execute and Close.

use pgwire::messages::data::ParameterDescription;
use pgwire::messages::extendedquery::{
    Bind, BindComplete, Close, CloseComplete, Describe, Execute, Parse, ParseComplete, TARGET_TYPE_BYTE_STATEMENT,
};
use stardb_functions::scalar::time::parse_instant;
use stardb_storage::Type;
use stardb_syntax as syntax;
use stardb_types::value::{Locale, Value};
use stardb_types::{Error, Result, bail, type_oid};

use super::connection::Connection;
use super::results::Ending;
use super::results::is_binary;

fn formats(codes: &[i16]) -> Result<Vec<bool>> {
    let format = |code: &i16| match code {
        0 | 1 => Ok(*code == 1),
        _ => bail!(InvalidParameterValue, "unsupported format code: {code}"),
    };
    codes.iter().map(format).collect()
}

fn parameter(bytes: &[u8], is_binary: bool, data_type: &Type, locale: &Locale) -> Result<Value<'static>> {
    Ok(match data_type {
        _ if is_binary => Value::from_binary(bytes, data_type)?,
        // So that `time AFTER $1` takes '10 mins ago' too.
        Type::Timestamptz => parse_instant(Value::utf8(bytes)?, locale.now, locale)?.into(),
        _ => Value::parse(Value::utf8(bytes)?, data_type, locale)?,
    }
    .into_owned())
}

impl Connection {
    pub(super) async fn parse(&mut self, parse: Parse) -> Result<()> {
        let mut statements = syntax::parse(&parse.query).map_err(|error| error.located_in(&parse.query))?;
        if statements.len() > 1 {
            bail!(SyntaxError, "cannot insert multiple commands into a prepared statement");
        }
        let declared = parse.type_oids.iter().map(|oid| match *oid {
            0 | type_oid::UNKNOWN => Ok(None),
            oid => type_oid::type_of(oid)
                .map(Some)
                .ok_or_else(|| Error::unsupported(format_args!("a parameter of the type with OID {oid}"))),
        });
        self.session
            .prepare(&parse.name.unwrap_or_default(), &parse.query, statements.pop(), declared.collect::<Result<_>>()?)
            .await?;
        self.wire.send(ParseComplete::new())
    }

    pub(super) async fn bind(&mut self, bind: Bind) -> Result<()> {
        let name = bind.statement_name.unwrap_or_default();
        let types = self.session.parameter_types(&name, bind.parameters.len()).await?;
        let given = formats(&bind.parameter_format_codes)?;
        let locale = self.session.locale();
        if given.len() > 1 && given.len() != types.len() {
            bail!(
                ProtocolViolation,
                "bind message has {} parameter formats but {} parameters",
                given.len(),
                types.len()
            );
        }
        let mut values = Vec::with_capacity(types.len());
        for (position, (bytes, data_type)) in bind.parameters.iter().zip(types.iter()).enumerate() {
            let value = bytes
                .as_ref()
                .map_or(Ok(Value::Null), |bytes| parameter(bytes, is_binary(&given, position), data_type, &locale));
            values.push(value.map_err(|error| error.context(format_args!("parameter ${}", position + 1)))?);
        }
        let portal = bind.portal_name.unwrap_or_default();
        self.session.bind(&portal, &name, types, values, formats(&bind.result_column_format_codes)?)?;
        self.wire.send(BindComplete::new())
    }

    pub(super) async fn describe(&mut self, describe: Describe) -> Result<()> {
        let name = describe.name.unwrap_or_default();
        if describe.target_type == TARGET_TYPE_BYTE_STATEMENT {
            let description = self.session.describe_prepared(&name).await?;
            self.wire.send(ParameterDescription::new(description.parameters.iter().map(type_oid::oid).collect()))?;
            self.send_columns(description.columns.as_deref(), &[])
        } else {
            let (columns, formats) = self.session.describe_portal(&name).await?;
            self.send_columns(columns.as_deref(), &formats)
        }
    }

    pub(super) async fn execute(&mut self, execute: Execute) -> Result<()> {
        let name = execute.name.unwrap_or_default();
        if self.session.insert_again(&name)? {
            self.session.finish_statement().await?;
            return self.send_ending(Ending::Complete("INSERT 0 1".to_owned()));
        }
        let (reply, formats) =
            self.progress.relay(&mut self.wire, std::pin::pin!(self.session.run_portal(&name))).await?;
        let most = if execute.max_rows > 0 { execute.max_rows as usize } else { usize::MAX };
        match self.send_reply(reply, &formats, most).await? {
            Ending::Complete(tag) if self.session.may_revise_count() => self.held_tag = Some(tag),
            ending => self.send_ending(ending)?,
        }
        Ok(())
    }

    pub(super) fn close(&mut self, close: Close) -> Result<()> {
        let name = close.name.unwrap_or_default();
        if close.target_type == TARGET_TYPE_BYTE_STATEMENT {
            self.session.close_prepared(&name)
        } else {
            self.session.close_portal(&name)
        };
        self.wire.send(CloseComplete::new())
    }
}
