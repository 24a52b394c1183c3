//! A continuous query's plan of operators, without any state. Equal parts of plans run once.

mod states;

use std::fmt;
use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{AggregateUDF, Expr};
use stardb_query::execution::expression::{number_of, numbered};
use stardb_query::scan::crossings::CrossingRule;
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
    /// The rows of a stream that meet the index conditions, while their event times are in the time window.
    Stream {
        stream: NamedRelation,
        conditions: Vec<IndexCondition>,
        time_window: TimeWindow,
        attributes: Vec<Attribute>,
        /// If set, the stream can be sampled, and has an extra last column for the sampler's mark.
        sampling: Option<Sampling>,
    },
    Rows {
        store: RowStore,
        size: usize,
        attributes: Vec<Attribute>,
    },
    /// The rows that its input has gained since the previous instant of one query.
    Now(ObjectId),
    /// The first so many columns of a table.
    Table(NamedRelation, usize),
    /// The result of a query with SYNC, as of its latest refresh.
    Query(NamedRelation),
    Constant(Vec<Vec<ScalarValue>>),
    Filter(Expr),
    Project(Vec<Expr>),
    /// Keeps a row while the time in its last column is in the window.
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
    /// An `Aggregate` of counts and sums over a stream that can be sampled. An extra last column identifies each group.
    Estimate {
        keys: usize,
        functions: Vec<AggregateCall>,
        /// Whether each group can have a rate of its own.
        is_stratified: bool,
    },
    /// A set operation that can fall back to Bloom filters.
    BloomSet(SetKind),
    /// Follows each partition's rows in the order of their event times, and adds columns to them.
    Ordered(Ordered),
    /// ORDER BY with LIMIT. The last columns are the sort keys.
    Top {
        order: Vec<SortOptions>,
        skip: usize,
        fetch: Option<usize>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Ordered {
    pub partition: Vec<usize>,
    /// The first key is an event time, ascending. Rows whose keys are all equal are peers.
    pub order: Vec<(usize, SortOptions)>,
    pub function: RowFunction,
    /// Whether the input would come in that order if its stream's rows did.
    pub follows_stream: bool,
    /// Whether the rows do come in that order and never leave, so that none has to be kept.
    pub is_streaming: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum RowFunction {
    Windows(Vec<WindowCall>),
    /// The input has [these](stardb_query::scan::crossings::CrossingsSource::attributes) columns, and a row for each event.
    Crossings(CrossingRule),
}

/// A window function whose value follows from a row, its peers and the rows before them.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum WindowCall {
    RowNumber,
    Rank { is_dense: bool },
    Lag { column: usize, rows: usize },
    Framed { function: FrameFunction, column: usize, frame: Frame },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum FrameFunction {
    First,
    Last,
    Aggregate(Arc<AggregateUDF>),
}

/// How far before a row its frame starts and ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Frame {
    pub units: FrameUnits,
    pub start: Option<i64>,
    pub end: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum FrameUnits {
    Rows,
    Groups,
    Micros,
}

/// What a sampler must know of the aggregate above it, in the stream's columns.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Sampling {
    /// The group keys and their types, if they can be computed from a row of the stream alone.
    pub keys: Option<(Vec<Expr>, Vec<Type>)>,
    /// The numeric columns that the sums are computed from.
    pub values: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum SetKind {
    Distinct,
    Except,
    Intersect,
}

/// Traces an operator's result to a stream, each of whose rows adds result rows independently of the others.
pub(crate) struct Lineage<'a> {
    pub source: &'a OperatorPlan,
    /// The input to take at each operator on the way down to `source`.
    pub path: Vec<usize>,
    /// Each of the operator's columns as an expression over the source's columns, if it depends on no others.
    pub columns: Vec<Option<Expr>>,
}

/// The key of a store of rows. `[ROWS n]` windows with equal keys share one store.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct RowStore {
    pub stream: NamedRelation,
    pub partition: Vec<usize>,
    pub time_window: TimeWindow,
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
    /// The stream or the table that the operation reads.
    pub fn source(&self) -> Option<ObjectId> {
        match self {
            Self::Stream { stream: source, .. }
            | Self::Rows { store: RowStore { stream: source, .. }, .. }
            | Self::Table(source, _) => Some(source.id),
            _ => None,
        }
    }
}

impl OperatorPlan {
    pub fn has_join(&self) -> bool {
        self.parts().iter().any(|part| matches!(part.operation, Operation::Join(_)))
    }

    pub fn has_crossings(&self) -> bool {
        let is_crossings = |part: &&Self| {
            matches!(part.operation, Operation::Ordered(Ordered { function: RowFunction::Crossings(_), .. }))
        };
        self.parts().iter().any(is_crossings)
    }

    pub fn new(operation: Operation, inputs: Vec<Arc<Self>>, types: Vec<Type>) -> Arc<Self> {
        Arc::new(Self { operation, inputs, types })
    }

    /// The operator and all below it, each before its inputs.
    pub fn parts(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.inputs.iter().flat_map(|input| input.parts())).collect()
    }

    /// The streams that the plan reads, each with its time window.
    pub fn streams(&self) -> impl Iterator<Item = (ObjectId, TimeWindow)> {
        self.parts().into_iter().filter_map(|part| match &part.operation {
            Operation::Stream { stream, time_window, .. }
            | Operation::Rows { store: RowStore { stream, time_window, .. }, .. } => Some((stream.id, *time_window)),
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
                    below.columns[join.columns.get(position).filter(|column| column.0 == below.path[0])?.1].clone()
                };
                Some(Lineage { columns: (0..self.types.len()).map(traced).collect(), ..below })
            }
            _ => None,
        }
    }

    /// Whether removing rows from a stream can never add rows to the plan's result.
    pub fn is_monotone(&self) -> bool {
        self.parts().iter().all(|part| match &part.operation {
            Operation::Join(join) => matches!(join.kind, JoinKind::Inner | JoinKind::Semi),
            Operation::Aggregate { functions, keys } => functions.is_empty() && *keys > 0,
            Operation::Top { .. }
            | Operation::Ordered(_)
            | Operation::Rows { .. }
            | Operation::Estimate { .. }
            | Operation::BloomSet(SetKind::Except) => false,
            _ => true,
        })
    }

    /// The stream, if each row of the result comes from one of its rows alone.
    pub fn sole_stream(&self) -> Option<ObjectId> {
        match &self.operation {
            Operation::Stream { stream, sampling: None, .. } => Some(stream.id),
            Operation::Filter(_) | Operation::Project(_) => self.inputs[0].sole_stream(),
            _ => None,
        }
    }

    /// What EXPLAIN shows, a line for each operator.
    pub fn describe(&self, depth: usize, lines: &mut Vec<String>) {
        lines.push(format!("{}{}", "  ".repeat(depth), self.operation));
        self.inputs.iter().for_each(|input| input.describe(depth + 1, lines));
    }
}

/// As in `, times from now - 00:02:00 to now`.
pub(super) fn describe_time_window(time_window: &TimeWindow) -> String {
    let bound = |word: &str, offset: Option<Micros>| match offset {
        None => String::new(),
        Some(0) => format!(" {word} now"),
        Some(offset) => {
            format!(" {word} now {} {}", if offset < 0 { '-' } else { '+' }, Interval::of_micros(offset.abs()))
        }
    };
    let bounds = bound("from", time_window.from) + &bound("to", time_window.to);
    if bounds.is_empty() { bounds } else { format!(", times{bounds}") }
}

pub(super) fn brief(expr: &Expr) -> String {
    stardb_types::error::excerpt(&expr.human_display().to_string())
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stream { stream, conditions, time_window, sampling, .. } => {
                write!(
                    out,
                    "Window: {}{}, indexed conditions={}",
                    stream.name,
                    describe_time_window(time_window),
                    conditions.len()
                )?;
                out.write_str(match sampling {
                    None => "",
                    Some(Sampling { keys: None, .. }) => ", can be sampled",
                    Some(_) => ", can be sampled by group",
                })
            }
            Self::BloomSet(kind) => write!(out, "Sieve: {kind:?}, can use Bloom filters"),
            Self::Rows { store: RowStore { stream, partition, time_window }, size, .. } => {
                write!(
                    out,
                    "Window: {}, rows={size}, partition keys={}{}",
                    stream.name,
                    partition.len(),
                    describe_time_window(time_window)
                )
            }
            Self::Now(_) => out.write_str("Now"),
            Self::Table(table, _) => write!(out, "Table: {}", table.name),
            Self::Query(query) => write!(out, "Continuous query: {}", query.name),
            Self::Constant(rows) => write!(out, "Constant: rows={}", rows.len()),
            Self::Filter(condition) => write!(out, "Select: {}", brief(condition)),
            Self::Project(columns) => {
                write!(out, "Project: {}", columns.iter().map(brief).collect::<Vec<_>>().join(", "))
            }
            Self::Temporal(time_window) => write!(out, "Select by the clock{}", describe_time_window(time_window)),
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
            Self::Ordered(Ordered { function, partition, is_streaming, .. }) => {
                match function {
                    RowFunction::Windows(calls) => write!(out, "Window functions: calls={}", calls.len())?,
                    RowFunction::Crossings(rule) => write!(out, "{rule:?}")?,
                }
                let state = if *is_streaming { "a state for each key" } else { "all rows" };
                write!(out, ", partition keys={}, keeps {state}", partition.len())
            }
            Self::Union => out.write_str("Union"),
            Self::Copies => out.write_str("Number copies"),
            Self::Aggregate { functions, .. } if functions.is_empty() => out.write_str("Eliminate duplicates"),
            Self::Aggregate { keys, functions } | Self::Estimate { keys, functions, .. } => {
                let names = functions.iter().map(|function| function.aggregate.name());
                write!(out, "Aggregate: keys={keys}, {}", names.collect::<Vec<_>>().join(", "))
            }
            Self::Top { skip, fetch, .. } => {
                write!(out, "Top: offset={skip}, limit={}", fetch.map_or("all".to_owned(), |rows| rows.to_string()))
            }
        }
    }
}
