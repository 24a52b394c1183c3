//! What a session says of its work: to `pg_stat_activity`, the metrics, and the log of slow statements.

use std::time::Instant;

use super::{Session, Status};

/// At most this much of a statement's text is shown and logged.
const SHOWN_BYTES: usize = 1024;

/// The start of a statement, up to any place where a password, or a source's or a sink's address, may follow.
pub(super) fn shown(sql: &str) -> &str {
    let sql = &sql[..sql.floor_char_boundary(SHOWN_BYTES)];
    let after = |text: &str, word: &str| {
        let start = text.as_bytes().windows(word.len()).position(|own| own.eq_ignore_ascii_case(word.as_bytes()))?;
        Some(start + word.len())
    };
    let address = |noun: &str| {
        let start = after(sql, noun).filter(|end| after(&sql[..*end], "create").is_some())?;
        ["kafka", "mqtt", "http", "webhook"]
            .iter()
            .filter_map(|system| Some(start + after(&sql[start..], system)?))
            .min()
    };
    &sql[..[after(sql, "password"), address("source"), address("sink")]
        .into_iter()
        .flatten()
        .min()
        .unwrap_or(sql.len())]
}

impl Session {
    /// Marks the session as active on `sql`.
    pub fn begin_work(&mut self, sql: &str) {
        self.end_work();
        let now = self.frontend.node.now();
        let mut activity = self.entry.activity.lock();
        shown(sql).clone_into(&mut activity.statement);
        activity.state = "active";
        activity.state_change = now;
        activity.statement_start = Some(now);
        activity.transaction_start = Some(self.transaction.as_ref().map_or(now, |open| open.started));
        self.working_since = Some(Instant::now());
    }

    /// Counts another run of the statement that the session has last been active on.
    pub(super) fn begin_same_work(&mut self, sql: &str) {
        let Some(since) = &mut self.working_since else { return self.begin_work(sql) };
        let taken = since.elapsed();
        *since += taken;
        self.frontend.sessions.seconds.observe(taken.as_secs_f64());
    }

    /// Marks the session as idle, and records how long its work took.
    pub fn end_work(&mut self) {
        let registry = &self.frontend.sessions;
        let mut activity = self.entry.activity.lock();
        activity.state = match self.status() {
            Status::Idle => "idle",
            Status::InTransaction => "idle in transaction",
            Status::Failed => "idle in transaction (aborted)",
        };
        activity.transaction_start = self.transaction.as_ref().map(|open| open.started);
        let Some(taken) = self.working_since.map(|since| since.elapsed()) else { return };
        activity.state_change = self.frontend.node.now();
        self.settings().get("application_name").unwrap_or_default().clone_into(&mut activity.application);
        registry.seconds.observe(taken.as_secs_f64());
        let slow = registry.slow.filter(|slow| taken >= *slow).map(|_| activity.statement.clone());
        drop(activity);
        self.working_since = None;
        if let Some(sql) = slow {
            let ms = taken.as_millis();
            let user = &self.identity.user;
            let pid = self.identity.process_id;
            tracing::warn!(ms, ?user, pid, ?sql, "a statement was slow");
        }
    }
}
