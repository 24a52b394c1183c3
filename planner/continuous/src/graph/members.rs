//! Adds a query to a [shared plan](super::shared_plan), runs that for a round, and reads out one member's result.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use stardb_query::scan::IndexCondition;
use stardb_storage::Filter;
use stardb_types::{Error, Result};

use super::agenda::Agenda;
use super::attach::{NodeKey, SharedInput};
use super::dump::DumpExtent;
use super::shared_plan::{Member, MemberId, Owners, Selection, SharedPlan};
use super::sources::{PendingRows, Source};
use super::{AttachOptions, Attachment, FEW_READERS, Graph, Node, NodeBody, NodeId, RoundChanges};
use crate::delta::{Delta, Encoded, RowErrors};
use crate::operators::ChangeProperties;
use crate::routing::{Match, Route, Subscriber};
use crate::spec::{Operation, OperatorPlan};

/// How a member's rows are found.
enum Lookup {
    /// By the index of the stream's sources, which tests places and words without reading the rows.
    Stream(Source),
    /// By the router of a node.
    Routed(NodeId, Route),
}

impl Graph {
    /// Makes a query a member of a shared plan and returns that plan's node, if the query has the form for it and its
    /// input has many readers.
    pub(super) fn join_shared_plan(
        &mut self,
        plan: &OperatorPlan,
        options: &AttachOptions,
        attachment: &mut Attachment,
    ) -> Result<Option<NodeId>> {
        if options.config.tolerance.is_some() || !options.config.is_adaptive {
            return Ok(None);
        }
        let selection = Selection::of(plan);
        let is_indexed =
            |condition: &IndexCondition| matches!(condition, IndexCondition::Region(..) | IndexCondition::Terms(_));
        let (lookup, conditions) = match (&selection.input.operation, Route::of(&selection.conditions)?) {
            (Operation::Stream { stream, conditions, time_window, attributes, .. }, route)
                if conditions.iter().any(is_indexed) && !route.as_ref().is_some_and(|(route, _)| route.has_keys()) =>
            {
                let source = self.source(self.stream(stream.id)?, conditions, *time_window, attributes.clone())?;
                (Lookup::Stream(source), selection.conditions.clone())
            }
            (_, Some((route, rest))) => {
                (Lookup::Routed(self.node_for(selection.input, options, attachment)?, route), rest)
            }
            (_, None) => return Ok(None),
        };
        let (input, readers, only_grows) = match &lookup {
            Lookup::Stream(Source { stream, time_window, attributes, .. }) => {
                let readers =
                    self.source_groups.get(&(*stream, *time_window)).map_or(0, |group| group.index.filter_count());
                (SharedInput::Stream(*stream, *time_window, attributes.clone()), readers, time_window.from.is_none())
            }
            Lookup::Routed(id, _) => {
                (SharedInput::Node(*id), self.nodes[id].consumers.len(), self.nodes[id].properties.only_grows)
            }
        };
        if readers < FEW_READERS {
            return Ok(None);
        }
        let (template, constants) = selection.template(&conditions, &plan.types)?;
        let can_template_fail = template.can_fail();
        let can_fail =
            can_template_fail || matches!(&lookup, Lookup::Routed(_, route) if route.can_fail(&selection.input.types));
        // A member's count of failing rows is not saved, so a restart would have to read the stream's whole past for it.
        if can_fail && only_grows {
            return Ok(None);
        }

        let template = Arc::new(template);
        let key = NodeKey::SharedPlan(input, template.clone());
        let node = match self.by_key.get(&key) {
            Some(id) => *id,
            None => {
                let (source, inputs) = match &lookup {
                    Lookup::Stream(source) => {
                        (Some(source.with_filter(Filter::new(source.filter.cells.clone()))), Vec::new())
                    }
                    Lookup::Routed(input, _) => (None, vec![*input]),
                };
                let body = NodeBody::SharedPlan(Box::new(SharedPlan::new(template, source, &options.config)?));
                self.insert(key, body, inputs, ChangeProperties { only_grows, is_steady: false }, 0)?
            }
        };
        self.use_node(node, options, attachment);
        let member = self.members.vacant_key() as MemberId;
        let route = match lookup {
            Lookup::Stream(Source { stream, time_window, filter, .. }) => {
                let group = self.source_groups.entry((stream, time_window)).or_default();
                group.members.insert(member, filter, super::stream_in(&self.snapshot, stream)?);
                None
            }
            Lookup::Routed(input, route) => {
                if let Some(Node { router, .. }) = self.nodes.get_mut(&input) {
                    router.insert(
                        &route,
                        Subscriber { node, member },
                        &selection.input.types,
                        options.config.runtime,
                    )?;
                }
                Some(Box::new(route))
            }
        };
        self.members.insert(Member { query: options.query, node, constants, route, errors: RowErrors::default() });
        attachment.member = Some(member);
        if can_fail {
            let mut errors = RowErrors::default();
            let mut count_errors = || {
                self.watched((node, &[options.query].into_iter().collect()), true, || {
                    self.dump_member(member, DumpExtent::Present, &mut |_, owners| {
                        owners.errors.iter().for_each(|(_, row_error)| errors.add(&row_error.error, row_error.count));
                        Ok(())
                    })
                })
            };
            match self.members[member as usize].route.as_ref().filter(|_| !can_template_fail) {
                Some(route) => self.nodes[&self.nodes[&node].inputs[0]].router.find_failures(route, count_errors)?,
                None => count_errors()?,
            }
            self.members[member as usize].errors = errors;
        }
        Ok(Some(node))
    }

    pub(super) fn leave_shared_plan(&mut self, member: MemberId) {
        let Some(Member { node, route, .. }) = self.members.try_remove(member as usize) else { return };
        let Some(Node { body, inputs, .. }) = self.nodes.get(&node) else { return };
        if let Some(source) = body.source() {
            self.source_groups
                .entry((source.stream, source.time_window))
                .and_modify(|group| group.members.remove(member));
        } else if let Some((route, input)) = route.zip(inputs.first().copied()) {
            self.nodes.entry(input).and_modify(|input| input.router.remove(&route, Subscriber { node, member }));
        }
    }

    /// Gives what a member's result has from the rows of the plan's input, some at a time.
    pub(super) fn dump_member(
        &self,
        id: MemberId,
        extent: DumpExtent,
        out: &mut dyn FnMut(Delta, Owners) -> Result<()>,
    ) -> Result<()> {
        let Member { node, route, .. } = &self.members[id as usize];
        let subscriber = Subscriber { node: *node, member: id };
        let Node { body: NodeBody::SharedPlan(plan), inputs, .. } = &self.nodes[node] else {
            return Err(Error::internal("a member's node is no shared plan"));
        };
        let mut give = |rows: &Delta, matches: (&[Match], &HashMap<Match, Error>)| {
            let (rows, owners) = plan.evaluate(rows, matches, &self.members)?;
            out(rows, owners)
        };
        match (&plan.source, route) {
            (Some(source), _) => {
                let filter = self.source_groups[&(source.stream, source.time_window)].members.filter(id);
                let source =
                    source.with_filter(filter.ok_or_else(|| Error::internal("a member has no filter"))?.clone());
                let stream = if let DumpExtent::Only(rows) = extent { rows } else { self.stream(source.stream)? };
                source.dump(stream, self.time, None, &mut |rows, _| {
                    let all: Vec<_> = (0..rows.len() as u32).map(|row| Match { subscriber, row }).collect();
                    give(&rows, (&all, &HashMap::default()))
                })
            }
            (None, Some(route)) => self.dump_of(inputs[0], extent, &mut |rows| {
                let matches = self.nodes[&inputs[0]].router.follow(route, subscriber, &rows)?;
                give(&rows, (&matches.all, &matches.failed))
            }),
            (None, None) => Err(Error::internal("a member has no route")),
        }
    }

    /// A shared plan's output in a round, whose it is, and its rows as the members' sinks keep them.
    pub(super) fn step_shared_plan(
        &self,
        (id, plan): (NodeId, &SharedPlan),
        pending: Option<&PendingRows>,
        agenda: &Agenda,
    ) -> Result<(Delta, Owners, Encoded)> {
        let (output, owners) = match (plan.source.as_ref().zip(pending), agenda.routed_to(id)) {
            (Some((source, pending)), _) => {
                let (rows, matches) = self.read_matches(id, source, pending)?;
                plan.evaluate(&rows, (&matches, &HashMap::default()), &self.members)?
            }
            (None, Some((rows, matches, failed))) => plan.evaluate(rows, (matches, failed), &self.members)?,
            (None, None) => Default::default(),
        };
        let encoded = plan.encode(&output)?;
        Ok((output, owners, encoded))
    }

    /// Tells the members which rows of their plan's output, and which row errors, are theirs.
    pub(super) fn deal_out(&mut self, Owners { of_rows, errors }: Owners, round_changes: &mut RoundChanges) {
        let mut rows = Range::default();
        for run in of_rows.chunk_by(MemberId::eq) {
            rows = rows.end..rows.end + run.len();
            round_changes.affected.entry(self.members[run[0] as usize].query).or_default().rows = rows.clone();
        }
        for (member, row_error) in errors {
            let member = &mut self.members[member as usize];
            member.errors.add(&row_error.error, row_error.count);
            round_changes.affected.entry(member.query).or_default().errors.push(row_error);
        }
    }
}
