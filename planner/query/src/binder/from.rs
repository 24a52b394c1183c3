//! The FROM clause: streams, tables, system views, WITH queries and subqueries.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{JoinType, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, Operator, SortExpr};
use stardb_storage::{Column, Relation, Type};
use stardb_syntax::ast::{self, TableFactor};
use stardb_syntax::normalise;
use stardb_types::value::{Coercion, Value, type_of};
use stardb_types::{Error, Result, bail};

use super::cte::rename;
use super::query::Output;
use super::scope::{Clause, Field, Item, Visibility};
use super::typed::Typed;
use super::{Binder, names, refuse};
use crate::PlanContext;
use crate::execution::nodes;
use crate::scan::table::TableRows;
use crate::scan::{Attribute, LeafSource, StreamSource};

/// Some items of FROM, joined.
pub(super) struct Joined {
    pub plan: LogicalPlan,
    pub items: Vec<Item>,
    /// The order that the rows have from a sorted subquery.
    pub order: Vec<SortExpr>,
}

impl Joined {
    pub fn of(plan: LogicalPlan, item: Item) -> Self {
        Self { plan, items: vec![item], order: Vec::new() }
    }

    pub fn of_query(output: Output, name: Option<String>) -> Self {
        let fields = output.fields.into_iter().map(|field| Field { untyped: None, ..field });
        Self {
            plan: output.plan,
            items: vec![Item { name, fields: fields.collect(), ..Item::default() }],
            order: output.order,
        }
    }

    pub fn aliased(mut self, alias: Option<&ast::TableAlias>) -> Result<Self> {
        let Some(ast::TableAlias { explicit: _, name, columns, at }) = alias else { return Ok(self) };
        refuse(at.is_some(), "AT")?;
        if self.items.len() > 1 {
            let fields = super::scope::unqualified(&self.items).cloned().collect();
            self.items = vec![Item { fields, ..Item::default() }];
        }
        let name = normalise(name);
        rename(&mut self.items[0].fields, columns, &format!("table \"{name}\""))?;
        self.items[0].name = Some(name);
        Ok(self)
    }
}

/// The rows of a table, or the latest result of a continuous query.
pub(super) fn rows_of(relation: &Relation, context: &PlanContext) -> Result<LeafSource> {
    let schema = Column::schema(relation.columns());
    let batches = match relation {
        Relation::Table(table) => {
            let rows = TableRows { table: table.clone(), schema: schema.clone() };
            if !context.is_continuous && context.eval.settings.is_on("star.use_indexes") {
                return Ok(rows.lazy_leaf());
            }
            rows.batches()?
        }
        Relation::Query(query) if !context.is_continuous && !context.parameters.is_describing() => {
            let result = context.result_of(query)?;
            let batches = result.batches.iter();
            batches
                .map(|batch| stardb_types::batch_of(schema.clone(), batch.columns().to_vec(), batch.num_rows()))
                .collect::<Result<_>>()?
        }
        _ => Vec::new(),
    };
    Ok(LeafSource::of_relation(relation, schema, batches))
}

impl Binder<'_> {
    /// Binds a FROM clause, after a first item if there is one, and brings its items into scope.
    pub(super) fn from(&mut self, mut joined: Option<Joined>, from: &[ast::TableWithJoins]) -> Result<LogicalPlan> {
        for item in from {
            self.level().items = joined.as_ref().map(|joined| joined.items.clone()).unwrap_or_default();
            let right = self.joins(item)?;
            joined = Some(match joined {
                Some(left) => self.join(left, right, JoinType::Inner, &ast::JoinConstraint::None)?,
                None => right,
            });
        }
        let Some(Joined { plan, items, order }) = joined else { return Ok(nodes::one_row()) };
        self.level().items = items;
        self.level().order = order;
        Ok(plan)
    }

    /// One item. The innermost level has the items before it, which it sees only if it is LATERAL.
    pub(super) fn item_of(&mut self, factor: &TableFactor) -> Result<Joined> {
        match factor {
            TableFactor::Table {
                name,
                alias,
                args,
                with_hints,
                version,
                with_ordinality,
                partitions,
                json_path,
                sample,
                index_hints,
            } => {
                refuse(!with_hints.is_empty() || !index_hints.is_empty(), "WITH")?;
                refuse(version.is_some() || !partitions.is_empty() || json_path.is_some(), &name.to_string())?;
                let joined = match args {
                    Some(ast::TableFunctionArgs { args, settings: None }) if sample.is_none() => {
                        return self.function_item(name, args, *with_ordinality, alias.as_ref());
                    }
                    None if !with_ordinality => self.named_item(name, alias.as_ref(), sample.is_some()),
                    _ => bail!(SyntaxError, "syntax error after \"{name}\""),
                };
                let joined = joined.map_err(|error| error.at(|| names::start(name)))?.aliased(alias.as_ref())?;
                match sample {
                    Some(sample) => self.sampled(joined, sample),
                    None => Ok(joined),
                }
            }
            TableFactor::Function { lateral: _, name, args, with_ordinality, alias } => {
                self.function_item(name, args, *with_ordinality, alias.as_ref())
            }
            TableFactor::UNNEST { alias, array_exprs, with_offset, with_offset_alias, with_ordinality } => {
                refuse(*with_offset || with_offset_alias.is_some(), "OFFSET")?;
                self.unnest_item(array_exprs, *with_ordinality, alias.as_ref())
            }
            TableFactor::Derived { lateral, subquery, alias, sample } => {
                refuse(sample.is_some(), "TABLESAMPLE")?;
                let hidden = (!lateral).then(|| std::mem::take(&mut self.level().items));
                let output = self.query(subquery);
                self.level().items.extend(hidden.into_iter().flatten());
                Joined::of_query(output?, None).aliased(alias.as_ref())
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                self.joins(table_with_joins)?.aliased(alias.as_ref())
            }
            other => {
                Err(Error::unsupported(format_args!("{} in FROM", stardb_types::error::excerpt(&other.to_string()))))
            }
        }
    }

    /// An item with all the attributes of a stream.
    pub(super) fn stream_item(&mut self, name: &str, source: StreamSource) -> Result<Joined> {
        let attributes = source.attributes.clone();
        let stream = source.stream.definition.clone();
        let mut joined = self.scan(name, source)?;
        for (field, attribute) in joined.items[0].fields.iter_mut().zip(attributes) {
            field.visibility = match attribute {
                Attribute::Stored(column) if !stream.columns[column].hidden => Visibility::Listed,
                Attribute::Truncated(_) => Visibility::TimeCut,
                _ => Visibility::Hidden,
            };
        }
        self.first_stream.get_or_insert_with(|| stream.clone());
        joined.items[0].stream = Some(stream);
        Ok(joined)
    }

    /// Records that the statement uses a column, if that is one of a stream or a table.
    pub(super) fn note_use(&self, column: &datafusion::common::Column) {
        self.origins.get(column).into_iter().for_each(|origin| self.context.dependencies.note_column(*origin));
    }

    /// An item with all the columns of a source.
    pub(super) fn scan(&mut self, name: &str, source: impl TableProvider + 'static) -> Result<Joined> {
        self.count_relations(1)?;
        let qualifier = if self.qualifiers.insert(name.to_owned()) { name.to_owned() } else { self.fresh_name(name) };
        let plan =
            LogicalPlanBuilder::scan(TableReference::bare(qualifier), provider_as_source(Arc::new(source)), None)?
                .build()?;
        let fields = plan.schema().columns().into_iter().zip(plan.schema().fields());
        let fields = fields.map(|(column, field)| Ok(Field::new(field.name(), column, type_of(field.data_type())?)));
        let item = Item { name: Some(name.to_owned()), fields: fields.collect::<Result<_>>()?, ..Item::default() };
        Ok(Joined::of(plan, item))
    }

    /// TABLESAMPLE keeps each row with the same chance, by either method. With a seed, a row's values decide.
    fn sampled(&mut self, mut joined: Joined, sample: &ast::TableSampleKind) -> Result<Joined> {
        use ast::TableSampleMethod::{Bernoulli, System};
        let (ast::TableSampleKind::AfterTableAlias(sample) | ast::TableSampleKind::BeforeTableAlias(sample)) = sample;
        let ast::TableSample {
            modifier: ast::TableSampleModifier::TableSample,
            name: Some(Bernoulli | System),
            quantity: Some(ast::TableSampleQuantity { parenthesized: true, value, unit: None }),
            seed,
            bucket: None,
            offset: None,
        } = &**sample
        else {
            bail!(SyntaxError, "TABLESAMPLE takes BERNOULLI or SYSTEM, and a percentage in parentheses");
        };
        let percentage = self.within(Vec::new(), Clause::Plain("TABLESAMPLE"), |binder| binder.expr(value))?;
        let share = match self.known_value(percentage, &Type::Float8, "a percentage")? {
            Value::Float(percentage @ 0.0..=100.0) => percentage / 100.0,
            Value::Null if self.context.parameters.is_describing() => 0.0,
            _ => bail!(InvalidTablesampleArgument, "sample percentage must be between 0 and 100"),
        };
        // The operands keep the condition with its own item when that is joined.
        let row: Vec<_> = joined.items[0]
            .fields
            .iter()
            .filter(|field| field.visibility != Visibility::TimeCut)
            .map(Field::typed)
            .collect();
        let draw = match seed {
            None => self.resolved("random for", row.into_iter().take(1).collect())?,
            Some(ast::TableSampleSeed { modifier: _, value }) => {
                let seed = self.literal(value)?;
                let seed = self.convert(seed, &Type::Float8, Coercion::Implicit)?;
                self.resolved("fraction of", [seed].into_iter().chain(row).collect())?
            }
        };
        let is_kept = self.compare(draw, Operator::Lt, Typed::constant(&share.into(), Type::Float8)?)?;
        joined.plan = nodes::filter(joined.plan, Some(is_kept.expr))?;
        Ok(joined)
    }
}
