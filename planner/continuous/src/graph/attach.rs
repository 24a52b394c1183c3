//! Adds a query's plan to the graph, loading the nodes that are new, and takes it out again.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use datafusion::logical_expr::Expr;
use stardb_query::scan::{Attribute, IndexCondition, TimeWindow};
use stardb_storage::space::CellRanges;
use stardb_storage::{self as storage, CommitNumber, Filter, Micros, ObjectId, Relation, Stream, Type};
use stardb_types::{Code, Error, Result};

use super::dump::DumpExtent;
use super::saved::{SavedSynopses, StreamPosition};
use super::shared_plan::{MemberId, Template};
use super::{FEW_READERS, Graph, Node, NodeBody, NodeId, RowWindowStore, Source, catch_panics};
use crate::delta::{Delta, RowErrors};
use crate::operators::sampler::Sampler;
use crate::operators::{self, ChangeProperties, OperatorConfig, Round, RowWindow, WindowStub};
use crate::profile::Profile;
use crate::routing::{Route, Subscriber};
use crate::spec::{Operation, OperatorPlan, RowStore};

/// A node's identity: subplans with equal keys share one node.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum NodeKey {
    /// The operation, its input nodes, and the owning query if the node is not to be shared.
    Operation(Operation, Vec<NodeId>, Option<ObjectId>),
    Store(RowStore),
    SharedPlan(SharedInput, Arc<Template>),
}

/// What a shared plan reads.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum SharedInput {
    Stream(ObjectId, TimeWindow, Vec<Attribute>),
    Node(NodeId),
}

/// What is needed to attach a query, besides its plan.
pub(crate) struct AttachOptions<'a> {
    pub query: ObjectId,
    pub config: OperatorConfig<'a>,
    /// A `[NOW]` window starts with the rows after this commit.
    pub refreshed: CommitNumber,
    /// Gives the current rows of another query that this one reads, and that query's error if it has one.
    pub result_of: &'a dyn Fn(ObjectId) -> Result<(Delta, Option<Error>)>,
    pub saved: &'a SavedSynopses,
}

/// A query's nodes, each after its inputs.
#[derive(Debug, Default)]
pub(crate) struct Attachment {
    pub root: NodeId,
    pub(super) nodes: Vec<NodeId>,
    /// Set if the root is a shared plan.
    pub(super) member: Option<MemberId>,
}

/// Where a query's result is: a node, and a member of it if it is a shared plan.
pub(super) type ResultId = (NodeId, Option<MemberId>);

impl Attachment {
    pub fn result(&self) -> ResultId {
        (self.root, self.member)
    }
}

/// The name that a node's state is saved under.
fn name_of(value: impl std::hash::Hash) -> u64 {
    /// Raise it when any state's encoding changes, so that what an earlier build has saved is not found.
    const ENCODING: u32 = 2;
    BuildHasherDefault::<DefaultHasher>::new().hash_one((ENCODING, value))
}

impl Graph {
    pub(super) fn source(
        &self,
        stream: &Stream,
        conditions: &[IndexCondition],
        time_window: TimeWindow,
        attributes: Vec<Attribute>,
    ) -> Result<Source> {
        let mut filter = Filter::new(CellRanges::all());
        filter.narrow_times(self.delay.as_ref().map_or(stream.floor, |delay| delay.first_time(stream))..=Micros::MAX);
        conditions.iter().try_for_each(|condition| condition.narrow(&mut filter))?;
        Ok(Source {
            stream: stream.definition.id,
            filter,
            time_window: time_window.intersect(self.visible_times(stream)),
            attributes,
            late: self.delay.as_ref().map(|delay| delay.late.clone()),
            sampler: None,
            keeps_order: false,
        })
    }

    pub fn attach(&mut self, plan: &OperatorPlan, options: &AttachOptions) -> Result<Attachment> {
        let mut attachment = Attachment::default();
        let root = catch_panics(|| match self.join_shared_plan(plan, options, &mut attachment)? {
            Some(root) => Ok(root),
            None => self.node_for(plan, options, &mut attachment),
        });
        match root {
            Ok(root) => {
                if let Some(node) = self.nodes.get_mut(&root).filter(|_| attachment.member.is_none()) {
                    node.roots.insert(options.query);
                }
                Ok(Attachment { root, ..attachment })
            }
            Err(error) => {
                self.detach(options.query, &attachment);
                Err(error)
            }
        }
    }

    pub fn detach(&mut self, query: ObjectId, attachment: &Attachment) {
        attachment.member.iter().for_each(|member| self.leave_shared_plan(*member));
        for id in attachment.nodes.iter().rev() {
            let Some(node) = self.nodes.get_mut(id) else { continue };
            node.users.swap_remove(&query);
            node.roots.swap_remove(&query);
            if node.users.is_empty() {
                self.remove(*id);
            } else if matches!(node.body, NodeBody::Store(_)) {
                let sizes = self.sizes_on(*id, None);
                if let Some(Node { body: NodeBody::Store(store), .. }) = self.nodes.get_mut(id) {
                    store.window.resize(sizes);
                }
            }
        }
    }

    fn remove(&mut self, id: NodeId) {
        let Some(node) = self.nodes.remove(&id) else { return };
        self.by_key.remove(&node.key);
        for input in &node.inputs {
            if let Some(input) = self.nodes.get_mut(input) {
                input.consumers.swap_remove(&id);
                node.route.iter().for_each(|route| input.router.remove(route, Subscriber { node: id, member: 0 }));
            }
        }
        self.timed.remove(&id);
        self.busy.remove(&id);
        self.now_windows.remove(&id);
        match &*node.key {
            NodeKey::Operation(Operation::Table(..), ..) => _ = self.tables.remove(&id),
            NodeKey::Operation(Operation::Query(query), ..) => _ = self.results.remove(&query.id),
            _ => {}
        }
        if let Some(key) = node.body.source().map(|source| (source.stream, source.time_window))
            && let Some(group) = self.source_groups.get_mut(&key)
        {
            group.index.remove(id);
            if group.index.is_empty() && group.members.is_empty() {
                self.source_groups.remove(&key);
            }
        }
    }

    pub(super) fn use_node(&mut self, id: NodeId, options: &AttachOptions, attachment: &mut Attachment) -> NodeId {
        if let Some(node) = self.nodes.get_mut(&id) {
            if node.users.insert(options.query) {
                attachment.nodes.push(id);
            }
            node.max_bytes = node.max_bytes.max(options.config.max_bytes);
        }
        id
    }

    pub(super) fn insert(
        &mut self,
        key: NodeKey,
        body: NodeBody,
        inputs: Vec<NodeId>,
        properties: ChangeProperties,
        name: u64,
    ) -> Result<NodeId> {
        let id = self.next_id;
        let key = Arc::new(key);
        self.next_id += 1;
        // A shared plan gets only the rows of its members, who are indexed one by one.
        if !matches!(body, NodeBody::SharedPlan(_)) {
            if let Some(source) = body.source() {
                let stream = super::stream_in(&self.snapshot, source.stream)?;
                self.source_groups.entry((source.stream, source.time_window)).or_default().index.insert(
                    id,
                    source.filter.clone(),
                    stream,
                );
                self.timelines.entry(source.stream).or_default();
            }
            for input in &inputs {
                if let Some(input) = self.nodes.get_mut(input) {
                    input.consumers.insert(id);
                }
            }
        }
        self.by_key.insert(key.clone(), id);
        let node = Node {
            key,
            body,
            inputs,
            consumers: Default::default(),
            router: Default::default(),
            route: None,
            users: Default::default(),
            roots: Default::default(),
            properties,
            errors: RowErrors::default(),
            max_bytes: 0,
            append_only_stream: None,
            saved_name: name,
            has_failed: false,
            profile: Profile::starting(self.time),
        };
        self.nodes.insert(id, node);
        Ok(id)
    }

    pub(super) fn node_for(
        &mut self,
        plan: &OperatorPlan,
        options: &AttachOptions,
        attachment: &mut Attachment,
    ) -> Result<NodeId> {
        let mut inputs =
            plan.inputs.iter().map(|input| self.node_for(input, options, attachment)).collect::<Result<Vec<_>>>()?;
        let mut pick = None;
        if let Operation::Rows { store, size, attributes } = &plan.operation {
            let (id, stub) = self.store_for(store, *size, attributes, options, attachment)?;
            inputs = vec![id];
            pick = Some(stub);
        }
        let operation = match &plan.operation {
            Operation::Now(_) => Operation::Now(options.query),
            other => other.clone(),
        };
        // A node that may be approximate, or that must not adapt, is not shared with other queries.
        let is_private = match &plan.operation {
            Operation::Stream { sampling, .. } => sampling.is_some(),
            _ => !inputs.is_empty() && (options.config.tolerance.is_some() || !options.config.is_adaptive),
        };
        let owner = is_private.then_some(options.query);
        let key = NodeKey::Operation(operation, inputs.clone(), owner);
        if let Some(id) = self.by_key.get(&key) {
            return Ok(self.use_node(*id, options, attachment));
        }
        let changing = ChangeProperties { only_grows: false, is_steady: false };
        let (body, properties) = match (&plan.operation, pick) {
            (_, Some(pick)) => (NodeBody::Operator(Box::new(pick)), changing),
            (Operation::Stream { stream, conditions, time_window, attributes, sampling }, _) => {
                let mut source = self.source(self.stream(stream.id)?, conditions, *time_window, attributes.clone())?;
                if let Some((sampling, schedule)) = sampling.as_ref().zip(options.config.schedule.clone()) {
                    let types = &plan.types[..attributes.len()];
                    source.sampler = Some(Box::new(Sampler::new(
                        sampling,
                        types,
                        (schedule, options.query.0),
                        options.config.runtime,
                    )?));
                }
                let only_grows = source.time_window.from.is_none() && sampling.is_none();
                (NodeBody::Stream(Box::new(source)), ChangeProperties { only_grows, ..changing })
            }
            (Operation::Table(table, width), _) => match self.snapshot.with_id(table.id) {
                Some(Relation::Table(found)) => {
                    (NodeBody::Table(found.clone(), *width), ChangeProperties { is_steady: true, ..changing })
                }
                _ => return Err(Code::UndefinedTable.error(format_args!("relation \"{}\" does not exist", table.name))),
            },
            _ => {
                let input_properties: Vec<_> = inputs.iter().map(|input| self.nodes[input].properties).collect();
                let (operator, properties) = operators::build(plan, &input_properties, &options.config)?;
                if operator.wants_arrival_order() {
                    for input in &inputs {
                        self.keep_order(*input);
                    }
                }
                (NodeBody::Operator(operator), properties)
            }
        };
        let id = self.insert(key, body, inputs, properties, name_of((plan, self.is_stepwise, owner)))?;
        self.use_node(id, options, attachment);
        match &plan.operation {
            Operation::Filter(condition) if owner.is_none() => self.route_to(id, condition, &plan.types, options)?,
            Operation::Table(..) => _ = self.tables.insert(id),
            Operation::Query(query) => _ = self.results.insert(query.id, id),
            Operation::Temporal(_) => _ = self.timed.insert(id),
            Operation::Now(_) => _ = self.now_windows.insert(id, options.config.lifetime),
            _ => {}
        }
        let Some(mut node) = self.nodes.remove(&id) else { return Ok(id) };
        let loaded =
            self.watched((id, &[options.query].into_iter().collect()), true, || self.load(&mut node, plan, options));
        self.nodes.insert(id, node);
        loaded.map(|()| id)
    }

    /// Has a filter get only the rows that its input's router finds for it, if that input has many readers.
    fn route_to(&mut self, id: NodeId, condition: &Expr, types: &[Type], options: &AttachOptions) -> Result<()> {
        let input = self.nodes[&id].inputs[0];
        if let [Some(node), Some(input)] = self.nodes.get_disjoint_mut([&id, &input])
            && input.consumers.len() > FEW_READERS
            && let Some((route, _)) = Route::of(&operators::conditions_of(condition))?
        {
            input.router.insert(&route, Subscriber { node: id, member: 0 }, types, options.config.runtime)?;
            input.consumers.swap_remove(&id);
            node.route = Some(Box::new(route));
        }
        Ok(())
    }

    /// Has the source below a node give its rows in the order of their times and arrivals.
    fn keep_order(&mut self, id: NodeId) {
        match self.nodes.get_mut(&id) {
            Some(Node { body: NodeBody::Stream(source), .. }) => {
                source.keeps_order = true;
                self.keeps_order = true;
            }
            Some(Node { inputs, .. }) => inputs.clone().into_iter().for_each(|input| self.keep_order(input)),
            None => {}
        }
    }

    /// Fills a new node's synopsis, and counts the rows that fail in it.
    fn load(&self, node: &mut Node, plan: &OperatorPlan, options: &AttachOptions) -> Result<()> {
        let passes_on = |input: &Node| match &input.body {
            NodeBody::Stream(source) => input.properties.only_grows.then_some(source.stream),
            NodeBody::Operator(operator) if operator.stored_inputs().is_empty() => input.append_only_stream,
            _ => None,
        };
        let NodeBody::Operator(operator) = &mut node.body else { return Ok(()) };
        if let [input] = node.inputs[..]
            && !matches!(plan.operation, Operation::Now(_))
        {
            node.append_only_stream = passes_on(&self.nodes[&input]);
        }
        let mut round = Round::at(self.time, node.max_bytes);
        let mut since = None;
        if let Some(stream) = node.append_only_stream
            && let Some((point, errors, state)) = options.saved.operator(node.saved_name, self.stream(stream)?)
        {
            operator.restore(state, &mut round)?;
            node.errors = if operator.stored_inputs().is_empty() { errors } else { RowErrors::default() };
            since = Some(point);
        }
        let extent = since.map_or(DumpExtent::Present, DumpExtent::Since);
        match &plan.operation {
            Operation::Query(query) => {
                let (rows, error) = (options.result_of)(query.id)?;
                operator.load(0, &rows, &mut round)?;
                if let Some(error) = &error {
                    node.errors.add(error, 1);
                }
            }
            Operation::Now(_) if options.refreshed < self.snapshot.commit => {
                let since = StreamPosition { commit: options.refreshed, time: self.time };
                self.load_input(&mut **operator, (0, node.inputs[0]), DumpExtent::Since(since), &mut round)?
            }
            _ => operator.stored_inputs().into_iter().try_for_each(|input| {
                self.load_input(&mut **operator, (input, node.inputs[input]), extent, &mut round)
            })?,
        }
        if operator.can_fail() {
            self.replay(&**operator, &node.inputs, extent, &mut round, &mut |_, round| {
                round.errors.drain(..).for_each(|row_error| node.errors.add(&row_error.error, row_error.count));
                Ok(())
            })?;
        }
        round.errors.iter().for_each(|row_error| node.errors.add(&row_error.error, row_error.count));
        Ok(())
    }

    /// The sizes of the windows on a store, and `more`, in ascending order.
    fn sizes_on(&self, store: NodeId, more: Option<usize>) -> Vec<usize> {
        let sizes = self.nodes[&store].consumers.iter().filter_map(|id| match &*self.nodes[id].key {
            NodeKey::Operation(Operation::Rows { size, .. }, ..) => Some(*size),
            _ => None,
        });
        sizes.chain(more).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// The store for a window that counts rows, and the window's stub on it. A store that lacks rows
    /// or columns is loaded anew, which leaves the other windows as they are.
    fn store_for(
        &mut self,
        key: &RowStore,
        size: usize,
        wanted: &[Attribute],
        options: &AttachOptions,
        attachment: &mut Attachment,
    ) -> Result<(NodeId, WindowStub)> {
        let known = self.by_key.get(&NodeKey::Store(key.clone())).copied();
        let name = name_of((key, self.is_stepwise));
        let existing =
            known.and_then(|id| if let NodeBody::Store(store) = &self.nodes[&id].body { Some(store) } else { None });
        let stream = self.stream(key.stream.id)?;
        let saved = options.saved.store(name, stream);
        let column_of = |attribute: &Attribute| attribute.column(&stream.definition);
        let mut columns = match (existing, &saved) {
            (Some(store), _) => store.source.attributes.iter().map(column_of).collect(),
            (None, Some(saved)) => saved.columns.to_vec(),
            (None, None) => key.partition.clone(),
        };
        let had = columns.len();
        let mut column_for = |attribute: &Attribute| {
            let column = column_of(attribute);
            if !columns.contains(&column) {
                columns.push(column);
            }
            (1 + columns.iter().take_while(|other| **other != column).count(), attribute.truncation())
        };
        let pick = WindowStub { size, columns: wanted.iter().map(&mut column_for).collect() };
        let sizes = known.map_or(vec![size], |id| self.sizes_on(id, Some(size)));

        let mut loaded = None;
        if existing.is_none_or(|store| store.window.largest() < size || columns.len() > had) {
            let types: Vec<_> =
                columns.iter().map(|column| stream.definition.columns[*column].data_type.clone()).collect();
            let source =
                self.source(stream, &[], key.time_window, columns.iter().copied().map(Attribute::Stored).collect())?;
            let mut window = RowWindow::new(key.partition.len(), &types, sizes.clone())?;
            let max_bytes = known.map_or(0, |id| self.nodes[&id].max_bytes).max(options.config.max_bytes);
            let too_large = || storage::Error::StateLimit(max_bytes);
            let largest = window.largest();
            let filter = source.filter_at(self.time);
            if let Some(saved) = saved.filter(|saved| *saved.columns == columns && saved.largest >= largest) {
                window.restore(saved.rows, *filter.times.start())?;
                source.dump(stream, self.time, Some(saved.since), &mut |rows, stamps| window.load(&rows, &stamps))?;
            } else if source.late.as_ref().is_some_and(|late| !late.read().watermarks.is_empty()) {
                // Storage would count the late rows among the newest.
                source.dump(stream, self.time, None, &mut |rows, stamps| {
                    window.load(&rows, &stamps)?;
                    if window.bytes() > max_bytes { Err(too_large().into()) } else { Ok(()) }
                })?;
            } else {
                let used = std::sync::atomic::AtomicUsize::new(0);
                let watch = |bytes| {
                    if used.fetch_add(bytes, std::sync::atomic::Ordering::Relaxed) > max_bytes {
                        Err(too_large())
                    } else {
                        Ok(())
                    }
                };
                for (segment, rows) in stream
                    .first_rows(
                        &filter,
                        &stardb_storage::FirstRows::newest(&stream.definition, &key.partition, largest),
                        &watch,
                    )?
                    .into_iter()
                    .rev()
                {
                    let (rows, stamps) = source.stamped(stream, &segment.open(), &rows)?;
                    window.load(&rows, &stamps)?;
                    if window.bytes() > max_bytes {
                        return Err(too_large().into());
                    }
                }
            }
            loaded = Some(NodeBody::Store(Box::new(RowWindowStore { source, window })));
        }
        let id = match (known, loaded) {
            (None, Some(body)) => self.insert(
                NodeKey::Store(key.clone()),
                body,
                Vec::new(),
                ChangeProperties { only_grows: false, is_steady: false },
                name,
            )?,
            (Some(id), loaded) if let Some(node) = self.nodes.get_mut(&id) => {
                if let Some(body) = loaded {
                    node.body = body;
                }
                if let NodeBody::Store(store) = &mut node.body {
                    store.window.resize(sizes);
                }
                id
            }
            _ => return Err(Error::internal("the store is missing")),
        };
        Ok((self.use_node(id, options, attachment), pick))
    }
}
