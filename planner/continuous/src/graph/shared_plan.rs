//! One plan for the many queries that select and project an input, and differ only in their constants.
//!
//! Each query is a member, with a row of constants. An index pairs the input's rows with the members that may want
//! them, and the rest of the condition and the select list then run once, over all pairs.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator as Comparison};
use foldhash::HashMap;
use stardb_query::execution::expression::{number_of, numbered, numbers_in, renumbered};
use stardb_storage::{ObjectId, Type};
use stardb_types::value::{ColumnBuilder, Value};
use stardb_types::{Error, Result};

use super::NodeId;
use super::sources::Source;
use crate::delta::{Delta, Encoded, RowCodec, RowError, RowErrors};
use crate::operators::{Filter, Operator, OperatorConfig, Project, Round, can_fail, conditions_of};
use crate::routing::{Match, Route, plain_type};
use crate::spec::{Operation, OperatorPlan, brief};

pub(super) type MemberId = u32;

/// A query in a shared plan.
pub(super) struct Member {
    pub query: ObjectId,
    pub node: NodeId,
    pub constants: Box<[Value<'static>]>,
    /// `None` if the plan reads a stream by itself, whose index then has the member's filter.
    pub route: Option<Box<Route>>,
    pub errors: RowErrors,
}

/// The top of a query's plan, if that is a select list over conditions over some input.
pub(super) struct Selection<'a> {
    pub input: &'a OperatorPlan,
    pub conditions: Vec<&'a Expr>,
    outputs: Vec<Expr>,
}

impl<'a> Selection<'a> {
    pub fn of(plan: &'a OperatorPlan) -> Self {
        let mut input = plan;
        let mut outputs: Vec<_> = (0..plan.types.len()).map(numbered).collect();
        while let Operation::Project(exprs) = &input.operation
            && let Some(picked) = outputs.iter().map(number_of).collect::<Option<Vec<_>>>()
            // A column that is left out must not take its errors with it.
            && (0..exprs.len()).all(|column| picked.contains(&column) || !can_fail(&exprs[column]))
        {
            outputs = picked.into_iter().map(|column| exprs[column].clone()).collect();
            input = &input.inputs[0];
        }
        match &input.operation {
            Operation::Filter(condition) => {
                Self { input: &input.inputs[0], conditions: conditions_of(condition), outputs }
            }
            _ => Self { input, conditions: Vec::new(), outputs },
        }
    }

    /// The template for the select list and some of the conditions, and this query's constants in it.
    pub fn template(&self, conditions: &[&Expr], output: &[Type]) -> Result<(Template, Box<[Value<'static>]>)> {
        let mut columns: Vec<_> = conditions.iter().copied().chain(&self.outputs).flat_map(numbers_in).collect();
        columns.sort_unstable();
        columns.dedup();
        let mut types: Vec<_> = columns.iter().map(|column| self.input.types[*column].clone()).collect();
        let mut constants = Vec::new();
        let mut as_column = |expr: Expr| -> Result<Expr> {
            let Some((constant, data_type)) =
                expr.as_literal().and_then(|constant| Some((constant, plain_type(constant)?)))
            else {
                return Ok(expr);
            };
            constants.push(Value::of_scalar(constant)?);
            types.push(data_type);
            Ok(numbered(types.len() - 1))
        };
        let mut without_constants = |expr: &Expr| -> Result<Expr> {
            use Comparison::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
            let expr = renumbered(expr.clone(), &|column| columns.binary_search(&column).ok())?;
            let expr = expr.transform_up(|part| match part {
                Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right }) => {
                    let compared = BinaryExpr::new(as_column(*left)?.into(), op, as_column(*right)?.into());
                    Ok(Transformed::yes(Expr::BinaryExpr(compared)))
                }
                other => Ok(Transformed::no(other)),
            });
            as_column(expr?.data)
        };
        let conditions = conditions.iter().map(|condition| without_constants(condition)).collect::<Result<Vec<_>>>()?;
        let outputs = self.outputs.iter().map(without_constants).collect::<Result<_>>()?;
        Ok((
            Template { columns, types, condition: conjunction(conditions), outputs, output: output.to_vec() },
            constants.into(),
        ))
    }
}

/// What the members of a shared plan have in common. Its expressions are over some of the input's columns, followed
/// by the constants.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Template {
    columns: Vec<usize>,
    types: Vec<Type>,
    condition: Option<Expr>,
    outputs: Vec<Expr>,
    output: Vec<Type>,
}

impl Template {
    pub fn can_fail(&self) -> bool {
        self.condition.iter().chain(&self.outputs).any(can_fail)
    }

    pub fn describe(&self) -> String {
        let condition = self.condition.as_ref().map(|condition| format!(", condition={}", brief(condition)));
        format!("Shared plan: constants={}{}", self.types.len() - self.columns.len(), condition.unwrap_or_default())
    }
}

/// Whose rows and row errors the output of a shared plan has.
#[derive(Default)]
pub(super) struct Owners {
    /// The member of each row. A member's rows are next to each other, in step order.
    pub of_rows: Vec<MemberId>,
    pub errors: Vec<(MemberId, RowError)>,
}

pub(super) struct SharedPlan {
    template: Arc<Template>,
    /// The stream, if the plan reads one by itself. Otherwise its node has an input.
    pub source: Option<Source>,
    filter: Option<Filter>,
    project: Project,
    codec: RowCodec,
}

impl SharedPlan {
    pub fn new(template: Arc<Template>, source: Option<Source>, config: &OperatorConfig) -> Result<Self> {
        let Template { types, condition, outputs, output, .. } = &*template;
        Ok(Self {
            filter: condition.as_ref().map(|condition| Filter::new(condition, types, config)).transpose()?,
            project: Project::new(outputs, types, config.runtime)?,
            codec: RowCodec::new(output)?,
            source,
            template,
        })
    }

    pub fn encode(&self, output: &Delta) -> Result<Encoded> {
        self.codec.encode(&output.columns)
    }

    /// The output for some matches among `rows`. Those in `failed` give an error unless the condition rejects them.
    pub fn evaluate(
        &self,
        rows: &Delta,
        (matches, failed): (&[Match], &HashMap<Match, Error>),
        members: &slab::Slab<Member>,
    ) -> Result<(Delta, Owners)> {
        if matches.is_empty() {
            return Ok(Default::default());
        }
        let Template { columns, types, .. } = &*self.template;
        let mut pairs =
            rows.with_columns(rows.pick(columns)).reordered(matches.iter().map(|found| found.row).collect())?;
        for (position, data_type) in types[columns.len()..].iter().enumerate() {
            let mut column = ColumnBuilder::new(data_type, matches.len());
            for found in matches {
                column.push(&members[found.subscriber.member as usize].constants[position])?;
            }
            pairs.columns.push(column.finish());
        }
        // Each pair's step is its position meanwhile, which tells whose the output and the errors are.
        let steps = std::mem::replace(&mut pairs.steps, (0..matches.len() as i64).collect());
        let mut round = Round::at(0, usize::MAX);
        if let Some(filter) = &self.filter {
            pairs = filter.pass(0, &pairs, &mut round)?;
        }
        if !failed.is_empty() {
            let errors: Vec<_> = pairs.steps.iter().map(|pair| failed.get(&matches[*pair as usize])).collect();
            errors
                .iter()
                .enumerate()
                .for_each(|(row, error)| error.iter().for_each(|error| round.fail(&pairs, row, Error::clone(error))));
            pairs = pairs.filter(&errors.iter().map(|error| Some(error.is_none())).collect())?;
        }
        let mut output = if pairs.is_empty() { Delta::default() } else { self.project.pass(0, &pairs, &mut round)? };
        let member_of = |pair: i64| matches[pair as usize].subscriber.member;
        let restored =
            |error: RowError| (member_of(error.step), RowError { step: steps[error.step as usize], ..error });
        let owners = Owners {
            of_rows: output.steps.iter().copied().map(member_of).collect(),
            errors: round.errors.into_iter().map(restored).collect(),
        };
        output.steps.iter_mut().for_each(|pair| *pair = steps[*pair as usize]);
        Ok((output, owners))
    }
}
