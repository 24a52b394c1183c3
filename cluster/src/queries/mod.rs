//! Which engine runs a continuous query, and how a statement reaches it.
//!
//! A lone node has one engine. In a cluster one node, the owner, runs the named queries. Its messages go
//! through Raft with the page that says how far it has come, so every node delivers them in one order and
//! another owner can go on from exactly there. A bare query runs on the node of its session.

mod follower;
mod link;
mod mirror;
mod runner;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_continuous::{Audience, Engine, Program};
use stardb_query::Runtime;
use stardb_query::results::{Answer, Report, Results};
use stardb_storage::{Database, Message, ObjectId, Page, Snapshot};
use stardb_types::{Code, Error, Result};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::runner::Own;
use self::runner::Runner;
use crate::channels::Channels;
use crate::member::{Member, PATIENCE, RETRY};
use crate::peer::{Request, encode, unavailable};
use crate::state::{Command, Owner};

/// What the owner is asked of the named queries.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Question {
    Answer(ObjectId),
    Reports,
    Profile(ObjectId),
    Messages(Vec<ObjectId>, u64),
    /// It replies once the refreshes that are due have been done.
    Settle,
    WholePage,
}

pub(crate) struct Engines {
    runtime: Arc<Runtime>,
    channels: Arc<Channels>,
    /// What each engine may hold.
    memory: usize,
    tasks: Handle,
    /// The plans of the queries whose transactions are still open.
    prepared: Mutex<HashMap<ObjectId, Arc<Program>>>,
    /// The engine of the named queries, if it is on this node, and in a cluster the term that it is of.
    named: Mutex<Option<(Owner, Arc<Runner>)>>,
    /// Every engine, newest last. One without the named queries ends with its last bare one.
    all: Mutex<Vec<Weak<Runner>>>,
    /// The bare queries that their sessions still want.
    bare: Mutex<HashSet<ObjectId>>,
    member: Mutex<Weak<Member>>,
    has_started: OnceLock<()>,
    has_failed_to_start: AtomicBool,
}

impl Engines {
    pub fn new(runtime: Arc<Runtime>, channels: Arc<Channels>, memory: usize) -> Arc<Self> {
        let (prepared, named, all, bare, member, has_started, has_failed_to_start) = Default::default();
        Arc::new(Self {
            runtime,
            channels,
            memory,
            tasks: Handle::current(),
            prepared,
            named,
            all,
            bare,
            member,
            has_started,
            has_failed_to_start,
        })
    }

    /// Starts a lone node's stored queries, and follows the commits that they had not finished.
    pub fn start_lone(self: &Arc<Self>, database: &mut Database) -> Result<()> {
        *self.named.lock() = Some((Owner::default(), Runner::of_lone_node(self, database)?));
        Ok(())
    }

    fn named(&self) -> Option<Arc<Runner>> {
        self.named.lock().as_ref().map(|(_, runner)| runner.clone())
    }

    fn lone(&self) -> Result<Arc<Runner>> {
        self.named().ok_or_else(|| unavailable("this node is joining a cluster"))
    }

    fn all(&self) -> Vec<Arc<Runner>> {
        let mut all = self.all.lock();
        all.retain(|runner| runner.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }

    fn member(&self) -> Option<Arc<Member>> {
        self.member.lock().upgrade()
    }

    /// Takes the named queries from a lone node's engine, and gives all that another needs to go on with them.
    pub fn hand_over(&self) -> Result<Page> {
        let lone = self.lone()?;
        *self.named.lock() = None;
        lone.hand_over()
    }

    /// The database as of one commit, and all that its named queries need to go on from there.
    pub async fn cut(&self) -> Result<(Arc<Snapshot>, Page)> {
        let Some(member) = self.member() else {
            // It waits for the heavy queries, which a cancel must not have to.
            let runner = self.lone()?;
            let cut = move || runner.when_current(|engine| Ok((engine.snapshot().clone(), engine.whole_page()?)))?;
            return self.tasks.spawn_blocking(cut).await.map_err(|_| Error::panicked())?;
        };
        let _keeps_later_commits = {
            let mut replica = member.machine.lock();
            let commit = replica.commit();
            replica.history.cursor(commit)
        };
        let page: Page = Self::ask(&member, Question::WholePage).await?;
        member.reach(page.commit).await?;
        let snapshot = member.machine.lock().history.at(page.commit).map(|epoch| epoch.commit.snapshot.clone());
        Ok((snapshot.ok_or_else(|| unavailable("this node has fallen behind its cluster"))?, page))
    }

    /// The reports of the named queries, if they run here and their engine is not busy for long.
    pub fn own_reports(&self) -> Option<Vec<Report>> {
        self.named()?.reports_if_free()
    }

    /// Has the engines that are left follow a cluster's commits.
    pub fn enter(&self, member: &Arc<Member>) {
        *self.member.lock() = Arc::downgrade(member);
        self.all().iter().for_each(|runner| runner.enter(member));
    }

    /// Ends every query on this node.
    pub fn stop(&self, error: &Error) {
        let (all, error) = (self.all(), error.clone());
        (*self.named.lock(), *self.all.lock()) = Default::default();
        self.tasks.spawn_blocking(move || all.iter().for_each(|runner| runner.stop(&error)));
    }

    /// Starts the named queries whenever this node becomes their owner, and drops them when it is no longer.
    pub async fn supervise(self: &Arc<Self>, member: &Arc<Member>) {
        let mut complained = None;
        loop {
            let owner = member.machine.lock().state.owner;
            let deposed = self.named.lock().take_if(|(running, _)| *running != owner);
            // Dropping an engine may take a while.
            deposed.map(|deposed| self.tasks.spawn_blocking(move || drop(deposed)));
            match self.named() {
                None if owner.node == member.id => match Runner::of_member(self, member, Some(owner)) {
                    Ok(runner) => *self.named.lock() = Some((owner, runner)),
                    Err(error) if complained.replace(owner) != Some(owner) => {
                        tracing::error!(%error, "the continuous queries cannot start here, which will be tried again");
                    }
                    Err(_) => {}
                },
                // It could not reach some rows or send some messages, so it starts again from its last page.
                Some(runner) if runner.has_failed() => {
                    sleep(10 * RETRY).await;
                    if member.machine.lock().state.owner == owner {
                        _ = member.propose(Command::Own(member.id)).await;
                    }
                }
                _ => {}
            }
            self.has_failed_to_start.store(owner.node == member.id && self.named().is_none(), Ordering::Relaxed);
            _ = timeout(10 * RETRY, member.machine.until(|replica| replica.state.owner != owner)).await;
        }
    }

    pub async fn answer_as_owner(&self, member: &Arc<Member>, question: Question) -> Result<Vec<u8>> {
        let owner = member.machine.lock().state.owner;
        let named = self.named.lock().clone().filter(|(running, _)| *running == owner);
        let (_, runner) = named.ok_or_else(|| unavailable("the continuous queries are moving to another node"))?;
        // A query that is evaluated anew may still be at its first result.
        let asked = runner.clone();
        let is_starting = member.in_background(move |_| asked.when_current(|engine| engine.lacks_results())).await?;
        if is_starting || matches!(question, Question::Settle) {
            runner.finish_refreshes().await?;
        }
        let asked = runner.clone();
        let answer = member
            .in_background(move |_| match question {
                Question::Answer(id) => encode(&asked.answer(id)?.map(|answer| answer?.encode().map(ByteBuf::from))),
                Question::Reports => encode(&asked.when_current(Engine::reports)?),
                Question::Profile(id) => encode(&asked.profile(id)?),
                Question::Messages(queries, first) => encode(&asked.messages(&queries, first)?),
                Question::WholePage => encode(&asked.when_current(Engine::whole_page)??),
                Question::Settle => encode(&asked.when_current(|_| ())?),
            })
            .await;
        // What has not got into the log may yet turn out otherwise.
        if runner.has_failed() {
            return Err(unavailable("the continuous queries are starting again"));
        }
        encode(&(member.machine.lock().state.applied, ByteBuf::from(answer?)))
    }

    /// Asks the owner, whichever node that is by then. What it had sent has then reached the listeners here.
    async fn ask<T: DeserializeOwned>(member: &Arc<Member>, question: Question) -> Result<T> {
        let (commit, deadline) = (member.machine.lock().commit(), Instant::now() + PATIENCE);
        loop {
            let owner = member.machine.lock().state.owner.node;
            match member.call(owner, Request::Ask(commit, question.clone())).await {
                Err(error) if error.code == Code::CannotConnectNow && Instant::now() < deadline => sleep(RETRY).await,
                Err(error) => return Err(error),
                Ok::<(_, ByteBuf), _>((sent, answer)) => {
                    _ = timeout(PATIENCE, member.machine.until(|replica| replica.state.applied >= sent)).await;
                    return Ok(bincode::deserialize(&answer)?);
                }
            }
        }
    }

    /// Returns once the refreshes that are due have been done on this node.
    pub async fn finish_own_refreshes(&self) {
        for runner in self.all() {
            _ = runner.finish_refreshes().await;
        }
    }

    /// The same for all nodes. Their messages have then reached the listeners here.
    pub async fn finish_refreshes(&self) -> Result<()> {
        let Some(member) = self.member() else {
            self.finish_own_refreshes().await;
            return Ok(());
        };
        let (commit, nodes) = {
            let replica = member.machine.lock();
            (replica.commit(), replica.state.up_nodes())
        };
        Self::ask::<()>(&member, Question::Settle).await?;
        join_all(nodes.into_iter().map(|node| member.call::<()>(node, Request::Settle(commit)))).await;
        Ok(())
    }

    /// Returns once a lone node's engine has started, so that a new listener hears nothing from before.
    pub fn wait_until_started(&self) {
        if self.has_started.get().is_none() && self.member().is_none() {
            self.named().inspect(|runner| runner.with_engine(|_| ()));
            _ = self.has_started.set(());
        }
    }

    /// Has the named queries follow every commit so far, if they run here. Otherwise they do when they are read.
    pub fn catch_up(&self) {
        self.named().inspect(|runner| _ = runner.when_current(|_| ()));
    }

    /// Whether this node is to run the named queries and does not.
    pub fn fails_to_start(&self) -> bool {
        self.has_failed_to_start.load(Ordering::Relaxed)
    }

    /// Waits at most for some time while a lone node's queries are far behind with some relations, and says whether
    /// they no longer are.
    pub fn wait_for_room(&self, relations: &[ObjectId], time: Duration) -> bool {
        self.named().is_none_or(|runner| runner.wait_for_room(relations, time))
    }

    pub fn save_synopses(&self) {
        self.named().inspect(|runner| runner.save_synopses());
    }

    /// Leaves the plan of a named query for the engine, until the guard is dropped.
    pub fn prepare(self: &Arc<Self>, program: Arc<Program>) -> Prepared {
        let id = program.definition.id;
        self.prepared.lock().insert(id, program);
        Prepared(self.clone(), id)
    }

    /// Runs a query that is not in the catalog, until the guard is dropped. One that is expendable is ended
    /// rather than slow any writer.
    pub fn start_own(self: &Arc<Self>, program: Arc<Program>, audience: Audience, is_expendable: bool) -> Result<Own> {
        let runner = match self.member() {
            None => self.lone()?,
            // The owner's engine starts again when it fails, which a bare query could not.
            Some(member) => {
                let bare = self.all().into_iter().rfind(|runner| runner.takes_bare_queries());
                bare.map_or_else(|| Runner::of_member(self, &member, None), Ok)?
            }
        };
        runner.start_own(program, audience, is_expendable)
    }
}

impl Results for Engines {
    fn answer(&self, query: ObjectId) -> Option<Result<Arc<Answer>>> {
        let answer = match self.member() {
            None => self.lone().and_then(|runner| runner.answer(query)),
            Some(member) => member
                .wait_for(Self::ask::<Option<Result<ByteBuf>>>(&member, Question::Answer(query)))
                .map(|answer| answer.map(|bytes| Answer::decode(&bytes?).map(Arc::new))),
        };
        answer.unwrap_or_else(|error| Some(Err(error)))
    }

    fn reports(&self) -> Result<Vec<Report>> {
        match self.member() {
            None => self.lone()?.when_current(|engine| engine.reports()),
            Some(member) => {
                // As on a lone node, the session's bare queries have then caught up too.
                self.all().iter().for_each(|runner| _ = runner.when_current(|_| ()));
                member.wait_for(Self::ask(&member, Question::Reports))
            }
        }
    }

    fn profile(&self, query: ObjectId) -> Result<Vec<String>> {
        match self.member() {
            None => self.lone()?.profile(query),
            Some(member) => member.wait_for(Self::ask(&member, Question::Profile(query))),
        }
    }

    fn messages(&self, queries: &[ObjectId], first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        match self.member() {
            None => self.lone()?.messages(queries, first),
            Some(member) => member.wait_for(Self::ask(&member, Question::Messages(queries.to_vec(), first))),
        }
    }
}

pub(crate) struct Prepared(Arc<Engines>, ObjectId);

impl Drop for Prepared {
    fn drop(&mut self) {
        self.0.prepared.lock().remove(&self.1);
    }
}
