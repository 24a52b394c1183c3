//! Keys, checks and declared indexes as PostgreSQL's catalog has them. Each key also stands for an index of its name.

use stardb_functions::EvalContext;
use stardb_functions::scalar::text::quote_identifier;
use stardb_storage::Relation;

use super::objects::Object;

/// Above the oids of all relations.
const FIRST_OID: u64 = 1_100_000_000;
/// Two for each constraint that a relation may have: its own and its index's.
const OIDS_PER_RELATION: u64 = 512;
/// Object ids are taken modulo this number, so that oids fit in 31 bits.
const IDS: u64 = 1 << 20;

pub(super) struct Constraint {
    pub oid: u32,
    pub name: String,
    pub relation_oid: u32,
    pub relation_name: String,
    pub rule: Rule,
}

pub(super) enum Rule {
    /// Its columns are numbered from 1 among those that `SELECT *` gives, and named as a statement would.
    Key {
        /// Otherwise it is a declared index, and no constraint.
        is_unique: bool,
        is_primary: bool,
        numbers: Vec<i64>,
        names: Vec<String>,
    },
    Check(String),
}

impl Constraint {
    pub fn all(context: &EvalContext) -> impl Iterator<Item = Self> {
        Object::stored(context).flat_map(|object| Self::of(&object))
    }

    pub fn of(object: &Object) -> Vec<Self> {
        let Some(relation) = &object.relation else { return Vec::new() };
        let Some(constraints) = relation.constraints() else { return Vec::new() };
        let keys =
            constraints.keys.iter().map(|key| (&key.name, key_rule(relation, &key.columns, true, key.is_primary)));
        let indexes =
            constraints.indexes.iter().map(|index| (&index.name, key_rule(relation, &index.columns, false, false)));
        let checks = constraints.checks.iter().map(|check| (&check.name, Rule::Check(check.expression.clone())));
        let first = (FIRST_OID + relation.id().0 % IDS * OIDS_PER_RELATION) as u32;
        let constraint = |(oid, (name, rule)): (u32, (&String, Rule))| Self {
            oid,
            name: name.clone(),
            relation_oid: object.oid,
            relation_name: object.name.clone(),
            rule,
        };
        (first..).step_by(2).zip(keys.chain(checks).chain(indexes)).map(constraint).collect()
    }

    /// The one that has an oid, or whose index has it.
    pub fn with_oid(oid: i64, context: &EvalContext) -> Option<Self> {
        Self::all(context).find(|own| i64::from(own.oid) == oid || own.index_oid().map(i64::from) == Some(oid))
    }

    pub fn index_oid(&self) -> Option<u32> {
        matches!(self.rule, Rule::Key { .. }).then_some(self.oid + 1)
    }

    /// PostgreSQL's `contype`.
    pub fn kind(&self) -> &'static str {
        match self.rule {
            Rule::Key { is_primary: true, .. } => "p",
            Rule::Key { .. } => "u",
            Rule::Check(_) => "c",
        }
    }

    pub fn index_definition(&self) -> Option<String> {
        let Rule::Key { names, is_unique, .. } = &self.rule else { return None };
        let [name, relation] = [&self.name, &self.relation_name].map(|name| quote_identifier(name));
        let unique = if *is_unique { " UNIQUE" } else { "" };
        Some(format!("CREATE{unique} INDEX {name} ON {relation} USING btree ({})", names.join(", ")))
    }

    pub fn definition(&self) -> String {
        match &self.rule {
            Rule::Key { is_primary: true, names, .. } => format!("PRIMARY KEY ({})", names.join(", ")),
            Rule::Key { names, .. } => format!("UNIQUE ({})", names.join(", ")),
            Rule::Check(expression) => format!("CHECK ({expression})"),
        }
    }
}

fn key_rule(relation: &Relation, positions: &[usize], is_unique: bool, is_primary: bool) -> Rule {
    let columns = relation.columns();
    let number = |position: &usize| columns[..=*position].iter().filter(|column| !column.hidden).count() as i64;
    Rule::Key {
        is_unique,
        is_primary,
        numbers: positions.iter().map(number).collect(),
        names: positions.iter().map(|position| quote_identifier(&columns[*position].name)).collect(),
    }
}
