//! What a prepared statement keeps from one run to the next.

use std::sync::{Arc, OnceLock};

use stardb_query::binder::KeptPlan;
use stardb_types::Settings;

use crate::write::InsertCache;

pub struct StatementCache {
    /// The settings that it was prepared under, such as the time zone of its literals.
    pub settings: Arc<Settings>,
    pub(crate) insert: InsertCache,
    pub(crate) query: KeptPlan,
    /// Whether an INSERT has a query in it.
    pub(crate) reads_rows: OnceLock<bool>,
}

impl StatementCache {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, insert: InsertCache::default(), query: KeptPlan::default(), reads_rows: OnceLock::new() }
    }
}
