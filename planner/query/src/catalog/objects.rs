//! Streams, tables, continuous queries and system views as the relations of PostgreSQL's catalog, with oids.

use stardb_functions::EvalContext;
use stardb_functions::scalar::text::quote_identifier;
use stardb_storage::{Column, Computed, ObjectId, Relation};

use super::{SystemView, views};

pub(super) const OWNER: u32 = 10;
pub(super) const DATABASE: u32 = 16_384;
pub(super) const HEAP: u32 = 2;
pub(super) const BTREE: u32 = 403;
pub(super) const NAMESPACES: [(u32, &str); 4] =
    [(11, "pg_catalog"), (2200, "public"), (13_000, "information_schema"), (13_001, "star")];
const FIRST_VIEW: u32 = 12_000;
const FIRST_RELATION: u64 = 20_000;

/// Object ids are taken modulo this number, so that oids fit in 31 bits.
const IDS: u64 = 1 << 30;

pub(super) fn namespace_oid(name: &str) -> Option<u32> {
    NAMESPACES.iter().find(|(_, known)| *known == name).map(|(oid, _)| *oid)
}

pub(super) struct Object {
    pub oid: u32,
    pub schema: &'static str,
    pub name: String,
    /// PostgreSQL's `relkind`: `r` for a stream or a table, `m` for a continuous query, `v` for a system view.
    pub kind: &'static str,
    pub relation: Option<Relation>,
    view: Option<&'static SystemView>,
}

impl Object {
    /// The streams and tables.
    pub fn stored(context: &EvalContext) -> impl Iterator<Item = Self> {
        context.snapshot.stored_relations().map(Self::of)
    }

    /// The streams and tables, some continuous queries or else all, and the system views.
    pub fn with_queries(context: &EvalContext, queries: Option<Vec<ObjectId>>) -> Vec<Self> {
        let mut objects: Vec<_> = match queries {
            Some(ids) => {
                let queries = ids.into_iter().filter_map(|id| context.snapshot.with_id(id));
                Self::stored(context).chain(queries.map(Self::of)).collect()
            }
            None => context.snapshot.relations().map(Self::of).collect(),
        };
        objects.extend(Self::built_in());
        objects
    }

    /// The user's relation with a name, and then the system views with it.
    pub fn named<'a>(name: &'a str, context: &EvalContext) -> impl Iterator<Item = Self> + use<'a> {
        let own = context.snapshot.relation(name).map(Self::of);
        own.into_iter().chain(Self::built_in().filter(move |view| view.name == name))
    }

    fn of(relation: &Relation) -> Self {
        Self {
            oid: (FIRST_RELATION + relation.id().0 % IDS) as u32,
            schema: "public",
            name: relation.name().to_owned(),
            kind: if matches!(relation, Relation::Query(_)) { "m" } else { "r" },
            relation: Some(relation.clone()),
            view: None,
        }
    }

    fn built_in() -> impl Iterator<Item = Self> {
        (FIRST_VIEW..).zip(views()).map(|(oid, view)| Self {
            oid,
            // PostGIS keeps its views in `public`, where they would clutter every listing.
            schema: if view.schema == "public" { "pg_catalog" } else { view.schema },
            name: view.name.to_owned(),
            kind: "v",
            relation: None,
            view: Some(view),
        })
    }

    pub fn with_oid(oid: i64, context: &EvalContext) -> Option<Self> {
        let has_oid = |object: &Self| i64::from(object.oid) == oid;
        let Some(offset) = u64::try_from(oid).ok()?.checked_sub(FIRST_RELATION) else {
            return Self::built_in().find(has_oid);
        };
        let likely = context.snapshot.with_id(ObjectId(offset)).map(Self::of).filter(has_oid);
        likely.or_else(|| context.snapshot.relations().take_while(|_| offset < IDS).map(Self::of).find(has_oid))
    }

    pub fn is_visible(&self) -> bool {
        matches!(self.schema, "public" | "pg_catalog")
    }

    pub fn has_key(&self) -> bool {
        self.relation.as_ref().and_then(Relation::constraints).is_some_and(|constraints| !constraints.keys.is_empty())
    }

    /// The columns that `SELECT *` gives.
    pub fn columns(&self) -> Vec<Column> {
        let outputs: Vec<_> = match (&self.relation, self.view) {
            (Some(relation), _) => return relation.columns().iter().filter(|column| !column.hidden).cloned().collect(),
            (None, view) => {
                view.and_then(|view| view.columns().ok()).into_iter().flatten().map(|(column, _)| column).collect()
            }
        };
        outputs.into_iter().map(|column| Column::new(column.name, column.data_type)).collect()
    }

    pub fn bytes(&self) -> i64 {
        match &self.relation {
            Some(Relation::Stream(stream)) => stream.bytes() as i64,
            Some(Relation::Table(table)) => table.bytes() as i64,
            _ => 0,
        }
    }

    pub fn rows(&self) -> usize {
        match &self.relation {
            Some(Relation::Stream(stream)) => stream.row_count(),
            Some(Relation::Table(table)) => table.rows(),
            _ => 0,
        }
    }
}

/// Each object's columns, with their numbers from 1.
pub(super) fn columns_of(
    objects: impl IntoIterator<Item = Object>,
) -> impl Iterator<Item = (std::rc::Rc<Object>, i64, Column)> {
    objects
        .into_iter()
        .map(std::rc::Rc::new)
        .flat_map(|object| (1..).zip(object.columns()).map(move |(number, column)| (object.clone(), number, column)))
}

/// The text of a column's default or generation expression.
pub(super) fn expression(object: &Object, column: &Column) -> Option<String> {
    match column.computed.as_ref()? {
        Computed::Default(text) | Computed::Generated { expression: text, .. } => Some(text.clone()),
        Computed::Identity(identity) => identity.is_serial.then(|| {
            let sequence = quote_identifier(&format!("{}_{}_seq", object.name, column.name));
            format!("nextval('{}'::regclass)", sequence.replace('\'', "''"))
        }),
    }
}

/// Whether an identity column is GENERATED ALWAYS. A serial column is none.
pub(super) fn identity(column: &Column) -> Option<bool> {
    match &column.computed {
        Some(Computed::Identity(identity)) if !identity.is_serial => Some(identity.is_always),
        _ => None,
    }
}
