//! Takes a scan's [`Derived`] expressions to the workers, with the columns of the tables that they look up.

use std::any::Any;
use std::sync::Arc;

use arrow::array::ArrayRef;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_functions::EvalContext;
use stardb_storage::{Condition, Expression, Micros, StreamDefinition, Type, decode_array, encode_array};
use stardb_types::{Error, Result, Settings, width};
use tokio_util::sync::CancellationToken;

use super::derived::{Body, Derived, Input, Join};
use super::labels::Labels;
use super::lookup::{KeyLookup, Lookup, RangeLookup};
use crate::execution::wire_expression::WireExpression;
use crate::scan::Attribute;
use crate::{PlanContext, Runtime};

/// If expressions and their tables take more than this, the workers send their rows instead.
const MAX_SENT_BYTES: usize = 4 << 20;

/// A join is given by its position among the joins.
#[derive(Serialize, Deserialize)]
enum WireInput {
    Attribute(Attribute),
    Joined(usize, ByteBuf),
    IsJoined(usize, bool),
    Coordinate(usize, Box<WireDerived>),
    Test(Condition, Option<Condition>),
}

#[derive(Serialize, Deserialize)]
struct WireDerived {
    data_type: Type,
    inputs: Vec<WireInput>,
    body: Option<(WireExpression, Vec<Type>)>,
    filter: Option<Box<Self>>,
    labels: Option<Labels>,
}

#[derive(Serialize, Deserialize)]
enum WireLookup {
    Key(ByteBuf),
    Ranges(RangeLookup),
}

#[derive(Serialize, Deserialize)]
struct Message {
    settings: Arc<Settings>,
    transaction_time: Micros,
    /// Each with its key, which may use the joins before it.
    joins: Vec<(WireDerived, WireLookup)>,
    expressions: Vec<WireDerived>,
}

#[derive(Default)]
struct Encoder<'a> {
    joins: Vec<(&'a Arc<Join>, (WireDerived, WireLookup))>,
    column_bytes: usize,
}

impl<'a> Encoder<'a> {
    fn column(&mut self, values: &ArrayRef) -> Option<ByteBuf> {
        self.column_bytes += width::columns_bytes(std::slice::from_ref(values));
        (self.column_bytes <= MAX_SENT_BYTES).then(|| encode_array(values).ok())?
    }

    fn join(&mut self, join: &'a Arc<Join>) -> Option<usize> {
        if let Some(position) = self.joins.iter().position(|(known, _)| Arc::ptr_eq(known, join)) {
            return Some(position);
        }
        let lookup = match &join.lookup {
            Lookup::Key(lookup) => WireLookup::Key(self.column(&lookup.values)?),
            Lookup::Ranges(ranges) => WireLookup::Ranges(ranges.clone()),
        };
        let key = self.derived(&join.key)?;
        self.joins.push((join, (key, lookup)));
        Some(self.joins.len() - 1)
    }

    fn input(&mut self, input: &'a Input) -> Option<WireInput> {
        Some(match input {
            Input::Attribute(attribute) => WireInput::Attribute(*attribute),
            Input::Joined(join, values) => WireInput::Joined(self.join(join)?, self.column(values)?),
            Input::IsJoined(join, is_wanted) => WireInput::IsJoined(self.join(join)?, *is_wanted),
            Input::Coordinate(axis, general) => WireInput::Coordinate(*axis, self.derived(general)?.into()),
            Input::Test(holds, fails) => WireInput::Test(holds.clone(), fails.clone()),
        })
    }

    fn derived(&mut self, derived: &'a Derived) -> Option<WireDerived> {
        Some(WireDerived {
            data_type: derived.data_type.clone(),
            inputs: derived.inputs.iter().map(|input| self.input(input)).collect::<Option<_>>()?,
            body: match &derived.body {
                Some(body) => Some((WireExpression::of(&body.expr)?, body.input_types.clone())),
                None => None,
            },
            filter: match &derived.filter {
                Some(filter) => Some(self.derived(filter)?.into()),
                None => None,
            },
            labels: derived.labels.clone(),
        })
    }
}

/// Some expressions of one scan as bytes. `None` if there are none, or if a worker cannot be given all of them.
pub fn encode<'a>(expressions: impl IntoIterator<Item = &'a Arc<dyn Expression>>) -> Option<ByteBuf> {
    let derived = expressions.into_iter().map(|expression| (&**expression as &dyn Any).downcast_ref::<Derived>());
    let derived = derived.collect::<Option<Vec<_>>>()?;
    let eval = &derived.first()?.context.eval;
    let mut encoder = Encoder::default();
    let expressions = derived.iter().map(|derived| encoder.derived(derived)).collect::<Option<_>>()?;
    let message = Message {
        settings: eval.settings.clone(),
        transaction_time: eval.transaction_time,
        joins: encoder.joins.into_iter().map(|(_, join)| join).collect(),
        expressions,
    };
    bincode::serialize(&message).ok().filter(|bytes| bytes.len() <= MAX_SENT_BYTES).map(ByteBuf::from)
}

struct Decoder<'a> {
    joins: Vec<Arc<Join>>,
    definition: &'a Arc<StreamDefinition>,
    context: Arc<PlanContext>,
}

impl Decoder<'_> {
    fn input(&self, input: WireInput) -> Result<Input> {
        let join = |position: usize| self.joins.get(position).cloned().ok_or_else(|| Error::internal("no such join"));
        Ok(match input {
            WireInput::Attribute(attribute) => Input::Attribute(attribute),
            WireInput::Joined(position, values) => Input::Joined(join(position)?, decode_array(&values)?),
            WireInput::IsJoined(position, is_wanted) => Input::IsJoined(join(position)?, is_wanted),
            WireInput::Coordinate(axis, general) => Input::Coordinate(axis, self.derived(*general)?.into()),
            WireInput::Test(holds, fails) => Input::Test(holds, fails),
        })
    }

    fn derived(&self, WireDerived { data_type, inputs, body, filter, labels }: WireDerived) -> Result<Derived> {
        let context = &*self.context;
        Ok(Derived {
            data_type,
            inputs: inputs.into_iter().map(|input| self.input(input)).collect::<Result<_>>()?,
            body: body.map(|(body, types)| Body::new(body.into_expr(context)?, types, &context.runtime)).transpose()?,
            filter: filter.map(|filter| self.derived(*filter).map(Box::new)).transpose()?,
            labels,
            definition: self.definition.clone(),
            context: self.context.clone(),
        })
    }
}

/// The expressions that [`encode`] was given, for evaluation on this node until `cancel` fires.
pub fn decode(
    bytes: &[u8],
    definition: &Arc<StreamDefinition>,
    runtime: &Arc<Runtime>,
    cancel: CancellationToken,
) -> Result<Vec<Arc<dyn Expression>>> {
    let Message { settings, transaction_time, joins, expressions } = bincode::deserialize(bytes)?;
    let eval =
        EvalContext { cancel, ..EvalContext::new(runtime.memory.clone(), Arc::default(), settings, transaction_time) };
    let mut decoder =
        Decoder { joins: Vec::new(), definition, context: Arc::new(PlanContext::new(runtime.clone(), eval)) };
    for (key, lookup) in joins {
        let lookup = match lookup {
            WireLookup::Key(values) => Lookup::Key(KeyLookup::of_values(decode_array(&values)?, runtime)?),
            WireLookup::Ranges(ranges) => Lookup::Ranges(ranges),
        };
        decoder.joins.push(Arc::new(Join { key: decoder.derived(key)?, lookup }));
    }
    expressions.into_iter().map(|derived| Ok(Arc::new(decoder.derived(derived)?) as Arc<dyn Expression>)).collect()
}
