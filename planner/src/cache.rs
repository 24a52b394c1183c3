//! What a prepared statement keeps from one run to the next.

use stardb_query::binder::KeptPlan;

use crate::write::InsertCache;

#[derive(Default)]
pub struct StatementCache {
    pub(crate) insert: InsertCache,
    pub(crate) query: KeptPlan,
}
