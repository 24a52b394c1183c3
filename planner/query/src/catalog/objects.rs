//! The relations and the system views as PostgreSQL's catalog has them, with oids. A user sees only those that they
//! have some right on.

use stardb_functions::EvalContext;
use stardb_functions::scalar::text::quote_identifier;
use stardb_storage::{Column, Computed, ObjectId, Properties, Relation};

use super::{SystemView, views};

pub(super) const OWNER: u32 = 10;
pub(super) const DATABASE: u32 = 16_384;
pub(super) const HEAP: u32 = 2;
pub(super) const BTREE: u32 = 403;
pub(super) const NAMESPACES: [(u32, &str); 5] =
    [(11, "pg_catalog"), (2200, "public"), (13_000, "information_schema"), (13_001, "star"), (13_002, TEMPORARY)];
pub(super) const TEMPORARY: &str = "pg_temp";
const FIRST_VIEW: u32 = 12_000;
const FIRST_RELATION: u64 = 20_000;

/// Object ids are taken modulo this number, so that oids fit in 31 bits.
const IDS: u64 = 1 << 30;

pub(super) fn namespace_oid(name: &str) -> Option<u32> {
    NAMESPACES.iter().find(|(_, known)| *known == name).map(|(oid, _)| *oid)
}

pub(super) fn oid_of(id: ObjectId) -> u32 {
    (FIRST_RELATION + id.0 % IDS) as u32
}

/// A user's oid follows from the name. All administrators have that of the owner.
pub(super) fn user_oid(name: &str, context: &EvalContext) -> u32 {
    let hashed = || (1 << 31) | ObjectId::of_name(name).0 as u32;
    if context.snapshot.users().contains_key(name) { hashed() } else { OWNER }
}

pub(super) fn user_name(oid: i64, context: &EvalContext) -> &str {
    let mut names = context.snapshot.users().keys();
    names.find(|name| i64::from(user_oid(name, context)) == oid).map_or("star", String::as_str)
}

/// The number from 1 that the column at a position has among those that `SELECT *` gives.
pub(super) fn column_number(relation: &Relation, position: usize) -> Option<i64> {
    let columns = relation.columns().get(..=position).filter(|columns| !columns[position].hidden)?;
    Some(columns.iter().filter(|column| !column.hidden).count() as i64)
}

pub(super) struct Object {
    pub oid: u32,
    pub schema: &'static str,
    pub name: String,
    /// PostgreSQL's `relkind`: `r` for a stream or a table, `m` for a continuous query, `v` for a view.
    pub kind: &'static str,
    pub relation: Option<Relation>,
    view: Option<&'static SystemView>,
}

impl Object {
    /// All relations but the continuous queries.
    pub fn stored(context: &EvalContext) -> impl Iterator<Item = Self> {
        context.snapshot.stored_relations().filter_map(|relation| Self::of(relation, context))
    }

    /// The streams and tables, some continuous queries or else all, and the system views.
    pub fn with_queries(context: &EvalContext, queries: Option<Vec<ObjectId>>) -> Vec<Self> {
        let of = |relation| Self::of(relation, context);
        let mut objects: Vec<_> = match queries {
            Some(ids) => {
                let queries = ids.into_iter().filter_map(|id| context.snapshot.with_id(id));
                Self::stored(context).chain(queries.filter_map(of)).collect()
            }
            None => context.snapshot.relations().filter_map(of).collect(),
        };
        objects.extend(Self::built_in());
        objects
    }

    /// The user's relation with a name, and then the system views with it.
    pub fn named<'a>(name: &'a str, context: &EvalContext) -> impl Iterator<Item = Self> + use<'a> {
        let own = context.snapshot.relation(name).and_then(|relation| Self::of(relation, context));
        own.into_iter().chain(Self::built_in().filter(move |view| view.name == name))
    }

    pub fn of(relation: &Relation, context: &EvalContext) -> Option<Self> {
        context.rights().knows(relation).then(|| Self {
            oid: oid_of(relation.id()),
            schema: if relation.is_temporary() { TEMPORARY } else { "public" },
            name: relation.name().to_owned(),
            kind: match relation {
                Relation::Stream(_) | Relation::Table(_) => "r",
                Relation::Query(_) => "m",
                Relation::View(_) => "v",
                Relation::Sequence(_) => "S",
            },
            relation: Some(relation.clone()),
            view: None,
        })
    }

    pub fn properties<'a>(&self, context: &'a EvalContext) -> &'a Properties {
        context.snapshot.properties(self.relation.as_ref().map_or(ObjectId::FIRST_OF_NAME, Relation::id))
    }

    pub fn owner<'a>(&self, context: &'a EvalContext) -> &'a str {
        self.properties(context).owner.as_deref().unwrap_or("star")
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
        let likely =
            context.snapshot.with_id(ObjectId(offset)).and_then(|relation| Self::of(relation, context)).filter(has_oid);
        let mut all = context.snapshot.relations().take_while(|_| offset < IDS);
        likely.or_else(|| Self::of(all.find(|relation| i64::from(oid_of(relation.id())) == oid)?, context))
    }

    pub fn is_visible(&self) -> bool {
        matches!(self.schema, "public" | "pg_catalog" | TEMPORARY)
    }

    pub fn has_key(&self) -> bool {
        self.relation.as_ref().and_then(Relation::constraints).is_some_and(|constraints| !constraints.keys.is_empty())
    }

    /// The columns that `SELECT *` gives.
    pub fn columns(&self) -> Vec<Column> {
        let outputs: Vec<_> = match (&self.relation, self.view) {
            (Some(relation), _) => return relation.columns().iter().filter(|column| !column.hidden).cloned().collect(),
            (None, view) => {
                view.and_then(|view| view.columns().ok()).into_iter().flatten().map(|column| column.output).collect()
            }
        };
        outputs.into_iter().map(|column| Column::new(column.name, column.data_type)).collect()
    }

    /// The relation, if the user may learn its size.
    fn measured(&self, context: &EvalContext) -> Option<&Relation> {
        self.relation.as_ref().filter(|relation| context.rights().sees_all_rows(relation))
    }

    pub fn bytes(&self, context: &EvalContext) -> i64 {
        match self.measured(context) {
            Some(Relation::Stream(stream)) => stream.bytes() as i64,
            Some(Relation::Table(table)) => table.bytes() as i64,
            _ => 0,
        }
    }

    pub fn rows(&self, context: &EvalContext) -> usize {
        match self.measured(context) {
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
