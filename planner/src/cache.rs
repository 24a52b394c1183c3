//! What a prepared statement keeps from one run to the next.

use std::sync::{Arc, OnceLock};

use stardb_query::PlanContext;
use stardb_query::binder::KeptPlan;
use stardb_storage::Transaction;
use stardb_syntax::Statement;
use stardb_types::{Result, Settings};

use crate::write::InsertCache;

pub struct StatementCache {
    /// The settings that it was prepared under, such as the time zone of its literals.
    pub settings: Arc<Settings>,
    insert: InsertCache,
    pub(crate) query: KeptPlan,
    /// Whether an INSERT has a query in it.
    pub(crate) reads_rows: OnceLock<bool>,
}

impl StatementCache {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, insert: InsertCache::default(), query: KeptPlan::default(), reads_rows: OnceLock::new() }
    }

    /// Runs the statement if it is a plain INSERT of one row into a stream, and returns whether it has.
    pub fn insert_row(
        &self,
        statement: &Statement,
        context: &Arc<PlanContext>,
        transaction: &mut Transaction,
    ) -> Result<bool> {
        let Statement::Insert(insert, None) = statement else { return Ok(false) };
        self.insert.insert(insert, context, transaction)
    }
}
