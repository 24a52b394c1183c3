//! A continuous query's plan of operators, without any state. Equal parts of plans run once.

use std::fmt;
use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{AggregateUDF, Expr};
use stardb_query::execution::expression::{number_of, numbered};
use stardb_query::scan::{Attribute, IndexCondition, TimeWindow};
use stardb_storage::space::Predicate;
use stardb_storage::{Micros, ObjectId, Type};
use stardb_types::value::Interval;

/// An operator with its inputs. In its expressions `c0` is the first column of the input.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct OperatorPlan {
    pub operation: Operation,
    pub inputs: Vec<Arc<OperatorPlan>>,
    pub types: Vec<Type>,
}

/// A stream, a table or a continuous query.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct NamedRelation {
    pub id: ObjectId,
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    /// The rows of a stream that meet what the indexes answer, while their times count.
    Stream {
        stream: NamedRelation,
        demands: Vec<IndexCondition>,
        reach: TimeWindow,
        attributes: Vec<Attribute>,
        /// With this it can be sampled, and has a last column for that.
        sampling: Option<Sampling>,
    },
    Rows {
        store: RowStore,
        size: usize,
        attributes: Vec<Attribute>,
    },
    /// The rows that its input has gained since the previous instant of one query.
    Now(ObjectId),
    Table(NamedRelation),
    /// The result of a query with SYNC, as of its latest refresh.
    Query(NamedRelation),
    Constant(Vec<Vec<ScalarValue>>),
    Filter(Expr),
    Project(Vec<Expr>),
    /// Keeps a row while the time in its last column counts.
    Temporal(TimeWindow),
    Join(Join),
    Union,
    /// Numbers the copies of each row, which makes a bag a set.
    Copies,
    /// The first columns are the keys.
    Aggregate {
        keys: usize,
        functions: Vec<AggregateCall>,
    },
    /// The same for the counts and sums of a stream that can be sampled. A last column names each group.
    Estimate {
        keys: usize,
        functions: Vec<AggregateCall>,
        /// Whether each group can have a rate of its own.
        is_stratified: bool,
    },
    /// A set operation that can do with Bloom filters.
    BloomSet(SetKind),
    /// The last columns are those of the order.
    Top {
        order: Vec<SortOptions>,
        skip: usize,
        fetch: Option<usize>,
    },
}

/// What a sampler must know of the aggregate above it, in the stream's columns.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Sampling {
    /// The keys and their types, if a row of the stream tells its group.
    pub keys: Option<(Vec<Expr>, Vec<Type>)>,
    /// The numbers that the sums come from.
    pub values: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum SetKind {
    Distinct,
    Except,
    Intersect,
}

/// A stream each of whose rows adds rows of its own to an operator's result.
pub(crate) struct Lineage<'a> {
    pub source: &'a OperatorPlan,
    /// The inputs that lead to it.
    pub path: Vec<usize>,
    /// The operator's columns as expressions over the source's, where they are that.
    pub columns: Vec<Option<Expr>>,
}

/// What the windows that count a stream's rows must agree on to keep one store.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct RowStore {
    pub stream: NamedRelation,
    pub partition: Vec<usize>,
    pub reach: TimeWindow,
}

/// An input of a join, and one of its columns.
pub(crate) type JoinColumn = (usize, usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum JoinKind {
    /// The only kind that may have more than two inputs.
    Inner,
    Left,
    Semi,
    Anti,
    /// Each left row, and whether it has a match.
    Mark,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Join {
    pub kind: JoinKind,
    pub equalities: Vec<[JoinColumn; 2]>,
    pub nulls_are_equal: bool,
    /// A location, a shape, and what must hold between them.
    pub spatial: Option<([JoinColumn; 2], Predicate)>,
    /// The columns of a combination of rows, ascending. The result has those of the inputs that it keeps.
    pub columns: Vec<JoinColumn>,
    /// Any other condition, over those columns.
    pub residual: Option<Expr>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct AggregateCall {
    pub aggregate: Arc<AggregateUDF>,
    /// Columns or literals.
    pub arguments: Vec<Expr>,
    pub filter: Option<usize>,
    pub is_distinct: bool,
    pub order: Vec<(usize, SortOptions)>,
}

impl Operation {
    /// The stream or the table that it reads.
    pub fn source(&self) -> Option<ObjectId> {
        match self {
            Self::Stream { stream: source, .. }
            | Self::Rows { store: RowStore { stream: source, .. }, .. }
            | Self::Table(source) => Some(source.id),
            _ => None,
        }
    }
}

impl OperatorPlan {
    pub fn has_join(&self) -> bool {
        self.parts().iter().any(|part| matches!(part.operation, Operation::Join(_)))
    }

    pub fn new(operation: Operation, inputs: Vec<Arc<Self>>, types: Vec<Type>) -> Arc<Self> {
        Arc::new(Self { operation, inputs, types })
    }

    /// The operator and all below it, each before its inputs.
    pub fn parts(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.inputs.iter().flat_map(|input| input.parts())).collect()
    }

    /// The streams that it reads, each with the times that count.
    pub fn streams(&self) -> impl Iterator<Item = (ObjectId, TimeWindow)> {
        self.parts().into_iter().filter_map(|part| match &part.operation {
            Operation::Stream { stream, reach, .. } | Operation::Rows { store: RowStore { stream, reach, .. }, .. } => {
                Some((stream.id, *reach))
            }
            _ => None,
        })
    }

    pub fn lineage(&self) -> Option<Lineage<'_>> {
        let through = |input: usize| {
            self.inputs[input].lineage().map(|below| Lineage { path: [vec![input], below.path].concat(), ..below })
        };
        match &self.operation {
            Operation::Stream { .. } => Some(Lineage {
                source: self,
                path: Vec::new(),
                columns: (0..self.types.len()).map(numbered).map(Some).collect(),
            }),
            Operation::Filter(_) | Operation::Temporal(_) => through(0),
            Operation::Project(exprs) => {
                let below = through(0)?;
                let traced = |expr: &Expr| {
                    let known = |part: Expr| match number_of(&part) {
                        Some(column) => below.columns[column]
                            .clone()
                            .map(Transformed::yes)
                            .ok_or_else(|| stardb_types::Error::internal("it is another input's").into()),
                        None => Ok(Transformed::no(part)),
                    };
                    Some(expr.clone().transform_up(known).ok()?.data)
                };
                Some(Lineage { columns: exprs.iter().map(traced).collect(), ..below })
            }
            Operation::Join(join) => {
                let below = (0..if join.kind == JoinKind::Inner { self.inputs.len() } else { 1 }).find_map(through)?;
                let traced = |position: usize| {
                    below.columns[join.columns.get(position).filter(|place| place.0 == below.path[0])?.1].clone()
                };
                Some(Lineage { columns: (0..self.types.len()).map(traced).collect(), ..below })
            }
            _ => None,
        }
    }

    /// Whether the loss of a stream's rows cannot make it gain any.
    pub fn is_monotone(&self) -> bool {
        self.parts().iter().all(|part| match &part.operation {
            Operation::Join(join) => matches!(join.kind, JoinKind::Inner | JoinKind::Semi),
            Operation::Aggregate { functions, keys } => functions.is_empty() && *keys > 0,
            Operation::Top { .. }
            | Operation::Rows { .. }
            | Operation::Estimate { .. }
            | Operation::BloomSet(SetKind::Except) => false,
            _ => true,
        })
    }

    /// What EXPLAIN shows, a line for each operator.
    pub fn describe(&self, depth: usize, lines: &mut Vec<String>) {
        lines.push(format!("{}{}", "  ".repeat(depth), self.operation));
        self.inputs.iter().for_each(|input| input.describe(depth + 1, lines));
    }
}

/// As in `, times from now - 00:02:00 to now`.
pub(super) fn describe_reach(reach: &TimeWindow) -> String {
    let bound = |word: &str, offset: Option<Micros>| match offset {
        None => String::new(),
        Some(0) => format!(" {word} now"),
        Some(offset) => {
            format!(" {word} now {} {}", if offset < 0 { '-' } else { '+' }, Interval::of_micros(offset.abs()))
        }
    };
    let bounds = bound("from", reach.from) + &bound("to", reach.to);
    if bounds.is_empty() { bounds } else { format!(", times{bounds}") }
}

pub(super) fn brief(expr: &Expr) -> String {
    stardb_types::error::excerpt(&expr.human_display().to_string())
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stream { stream, demands, reach, sampling, .. } => {
                write!(out, "Window: {}{}, indexed conditions={}", stream.name, describe_reach(reach), demands.len())?;
                out.write_str(match sampling {
                    None => "",
                    Some(Sampling { keys: None, .. }) => ", can be sampled",
                    Some(_) => ", can be sampled by group",
                })
            }
            Self::BloomSet(kind) => write!(out, "Sieve: {kind:?}, can use Bloom filters"),
            Self::Rows { store: RowStore { stream, partition, reach }, size, .. } => {
                write!(
                    out,
                    "Window: {}, rows={size}, partition keys={}{}",
                    stream.name,
                    partition.len(),
                    describe_reach(reach)
                )
            }
            Self::Now(_) => out.write_str("Now"),
            Self::Table(table) => write!(out, "Table: {}", table.name),
            Self::Query(query) => write!(out, "Continuous query: {}", query.name),
            Self::Constant(rows) => write!(out, "Constant: rows={}", rows.len()),
            Self::Filter(condition) => write!(out, "Select: {}", brief(condition)),
            Self::Project(columns) => {
                write!(out, "Project: {}", columns.iter().map(brief).collect::<Vec<_>>().join(", "))
            }
            Self::Temporal(reach) => write!(out, "Select by the clock{}", describe_reach(reach)),
            Self::Join(join) => {
                let inputs = join.equalities.iter().flatten().chain(&join.columns).map(|(input, _)| *input).max();
                let kind = match join.kind {
                    JoinKind::Inner if inputs > Some(1) => "Multiway join",
                    JoinKind::Inner => "Join",
                    JoinKind::Left => "Left join",
                    JoinKind::Semi => "Semijoin",
                    JoinKind::Anti => "Antisemijoin",
                    JoinKind::Mark => "Mark join",
                };
                write!(out, "{kind}: equalities={}", join.equalities.len())?;
                join.spatial.iter().try_for_each(|(_, predicate)| write!(out, ", spatial={predicate:?}"))?;
                join.residual.iter().try_for_each(|residual| write!(out, ", condition={}", brief(residual)))
            }
            Self::Union => out.write_str("Union"),
            Self::Copies => out.write_str("Number copies"),
            Self::Aggregate { functions, .. } if functions.is_empty() => out.write_str("Eliminate duplicates"),
            Self::Aggregate { keys, functions } | Self::Estimate { keys, functions, .. } => {
                let names =
                    functions.iter().map(|function| stardb_query::binder::output_name(function.aggregate.name()));
                write!(out, "Aggregate: keys={keys}, {}", names.collect::<Vec<_>>().join(", "))
            }
            Self::Top { skip, fetch, .. } => {
                write!(out, "Top: offset={skip}, limit={}", fetch.map_or("all".to_owned(), |rows| rows.to_string()))
            }
        }
    }
}
