//! The statements that StarDB runs.

use std::sync::Arc;

use stardb_storage::connector::{Direction, System};
use stardb_storage::{Micros, Privilege, Temporary, Type};
use stardb_types::{Error, Result};

use crate::{CopyFormat, ValueRows, ast};

#[derive(Debug, Clone)]
pub enum Statement {
    Query(Query),
    Explain {
        query: Query,
        analyze: bool,
    },
    /// Each of these three has the WITH that comes before it.
    Insert(Box<ast::Insert>, Option<Box<ast::With>>),
    Update(Box<ast::Update>, Option<Box<ast::With>>),
    Delete(Box<ast::Delete>, Option<Box<ast::With>>),
    /// An INSERT of many rows. Its syntax tree has only the first.
    BulkInsert(Box<ast::Insert>, Arc<ValueRows>),
    CopyFrom {
        relation: String,
        columns: Vec<String>,
        format: CopyFormat,
    },
    /// `whole` names the relation of a COPY without a query or a list of columns.
    CopyTo {
        query: Query,
        whole: Option<String>,
        format: CopyFormat,
    },
    Define(Definition),
    /// A statement that StarDB has no use for, with its command tag and the reason.
    Unneeded(&'static str, &'static str),
    Session(Command),
}

#[derive(Debug, Clone)]
pub struct Query {
    pub body: Box<ast::Query>,
    /// The period after SYNC.
    pub sync: Option<Micros>,
    /// The step of its windows that have a SLIDE.
    pub slide: Option<Micros>,
    /// The stream operator that is written round the select list, if any.
    pub written_operator: Option<StreamOperator>,
    /// The query as it was written, with its SYNC clause.
    pub text: String,
}

/// What a continuous query sends at an instant.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamOperator {
    /// The rows that the result has gained.
    Istream,
    /// The rows that the result has lost.
    Dstream,
    /// The whole result.
    Rstream,
}

impl StreamOperator {
    pub const ALL: [Self; 3] = [Self::Istream, Self::Dstream, Self::Rstream];

    pub fn name(self) -> &'static str {
        match self {
            Self::Istream => "istream",
            Self::Dstream => "dstream",
            Self::Rstream => "rstream",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ObjectKind {
    Stream,
    Table,
    Region,
    Model,
    Query,
    View,
    Sequence,
}

impl ObjectKind {
    /// The kind as command tags have it.
    pub fn words(self) -> &'static str {
        match self {
            Self::Stream => "STREAM",
            Self::Table => "TABLE",
            Self::Region => "REGION",
            Self::Model => "TOPIC MODEL",
            Self::Query => "CONTINUOUS QUERY",
            Self::View => "VIEW",
            Self::Sequence => "SEQUENCE",
        }
    }
}

/// A statement that changes the catalog.
#[derive(Debug, Clone)]
pub enum Definition {
    Create {
        name: String,
        if_not_exists: bool,
        object: Object,
    },
    Alter {
        kind: ObjectKind,
        name: String,
        if_exists: bool,
        changes: Vec<Alteration>,
    },
    RenameTopic {
        model: String,
        topic: String,
        label: String,
    },
    Drop {
        kind: ObjectKind,
        names: Vec<String>,
        if_exists: bool,
        cascade: bool,
    },
    Truncate {
        names: Vec<String>,
        restarts_identity: bool,
    },
    CreateIndex {
        relation: String,
        index: IndexSpec,
    },
    DropIndex(Vec<String>),
    /// GRANT or REVOKE.
    Grant {
        is_revoked: bool,
        right: Right,
        users: Vec<Grantee>,
    },
    Policy {
        name: String,
        relation: String,
        change: PolicyChange,
    },
    Comment {
        relation: String,
        column: Option<String>,
        text: Option<String>,
    },
}

#[derive(Debug, Clone)]
pub enum Right {
    /// Without names it is on all relations that there are now.
    OnRelations { privileges: Vec<Privilege>, names: Vec<String> },
    /// CREATE on the schema.
    Create,
    /// One that every user has, such as USAGE on the schema.
    Universal,
}

/// A user's name, or `None` for CURRENT_USER.
pub type Grantee = Option<String>;

#[derive(Debug, Clone)]
pub enum PolicyChange {
    Create { command: Option<Privilege>, is_permissive: bool, clauses: PolicyClauses },
    Alter(PolicyClauses),
    Rename(String),
    Drop { if_exists: bool },
}

#[derive(Debug, Clone)]
pub struct PolicyClauses {
    pub users: Option<Vec<Grantee>>,
    pub using: Option<String>,
    pub check: Option<String>,
}

#[derive(Debug, Clone)]
pub enum Object {
    Stream {
        columns: Vec<ColumnSpec>,
        constraints: Vec<ConstraintSpec>,
        options: Options,
    },
    Table {
        columns: Vec<ColumnSpec>,
        constraints: Vec<ConstraintSpec>,
        temporary: Option<Temporary>,
    },
    TableLike {
        source: String,
        with_defaults: bool,
        temporary: Option<Temporary>,
    },
    TableAs {
        query: Query,
        with_rows: bool,
        temporary: Option<Temporary>,
    },
    View {
        columns: Vec<String>,
        options: Options,
        query: Query,
        replace: bool,
    },
    Sequence(IdentitySpec),
    Region(Box<ast::Expr>),
    Query(QuerySpec),
    /// A topic model. Without `training` options, the query's rows are the model's weights.
    Model {
        query: Query,
        training: Option<Options>,
        replace: bool,
    },
}

impl Object {
    pub fn kind(&self) -> ObjectKind {
        match self {
            Self::Stream { .. } => ObjectKind::Stream,
            Self::Table { .. } | Self::TableLike { .. } | Self::TableAs { .. } => ObjectKind::Table,
            Self::View { .. } => ObjectKind::View,
            Self::Sequence(_) => ObjectKind::Sequence,
            Self::Region(_) => ObjectKind::Region,
            Self::Query(_) => ObjectKind::Query,
            Self::Model { .. } => ObjectKind::Model,
        }
    }

    pub fn temporary(&self) -> Option<Temporary> {
        match self {
            Self::Table { temporary, .. } | Self::TableLike { temporary, .. } | Self::TableAs { temporary, .. } => {
                *temporary
            }
            _ => None,
        }
    }
}

/// What CREATE CONTINUOUS QUERY says besides the name.
#[derive(Debug, Clone)]
pub struct QuerySpec {
    pub query: Query,
    pub options: Options,
    /// The name after INTO.
    pub target: Option<String>,
    pub replace: bool,
}

/// `WITH (name = value, ...)`. RESET gives `None`.
pub type Options = Vec<(String, Option<String>)>;

#[derive(Debug, Clone)]
pub struct ColumnSpec {
    pub name: String,
    pub data_type: Type,
    pub not_null: bool,
    pub default: Option<String>,
    pub generated: Option<String>,
    pub identity: Option<IdentitySpec>,
}

#[derive(Debug, Clone, Copy)]
pub struct IdentitySpec {
    pub start: Option<i64>,
    pub increment: i64,
    pub is_always: bool,
    pub is_serial: bool,
}

#[derive(Debug, Clone)]
pub struct ConstraintSpec {
    pub name: Option<String>,
    pub kind: ConstraintKind,
}

#[derive(Debug, Clone)]
pub enum ConstraintKind {
    Key { columns: Vec<String>, is_primary: bool },
    Check(String),
}

/// An index on plain columns.
#[derive(Debug, Clone)]
pub struct IndexSpec {
    pub name: Option<String>,
    pub if_not_exists: bool,
    pub columns: Vec<String>,
    pub is_unique: bool,
}

#[derive(Debug, Clone)]
pub enum Alteration {
    AddIndex {
        name: String,
        columns: Vec<usize>,
    },
    DropIndex(String),
    AddColumn {
        column: ColumnSpec,
        constraints: Vec<ConstraintSpec>,
        if_not_exists: bool,
    },
    DropColumn {
        name: String,
        if_exists: bool,
        cascade: bool,
    },
    RenameColumn {
        from: String,
        to: String,
    },
    Column {
        name: String,
        change: ColumnChange,
    },
    AddConstraint(ConstraintSpec),
    DropConstraint {
        name: String,
        if_exists: bool,
    },
    RenameConstraint {
        from: String,
        to: String,
    },
    Rename(String),
    Set(Options),
    Owner(Grantee),
    RowSecurity(bool),
    ForceRowSecurity(bool),
    /// These two are of a sequence. It is owned by a relation's column.
    OwnedBy(Option<(String, String)>),
    Restart(Option<i64>),
}

#[derive(Debug, Clone)]
pub enum ColumnChange {
    Default(Option<String>),
    NotNull(bool),
    AddIdentity(IdentitySpec),
    DropIdentity,
    Restart(Option<i64>),
}

/// A statement about the session or the server, which the planner leaves to its caller.
#[derive(Debug, Clone)]
pub enum Command {
    Begin {
        tag: &'static str,
        modes: Vec<(String, String)>,
    },
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// Sets parameters; a value of `None` is DEFAULT.
    Set {
        values: Vec<(String, Option<String>)>,
        local: bool,
    },
    /// `None` is ALL, here and below.
    Reset(Option<String>),
    Show(Option<String>),
    Listen(String),
    Unlisten(Option<String>),
    Notify {
        channel: String,
        payload: String,
    },
    Declare {
        name: String,
        query: Query,
        binary: bool,
        hold: bool,
    },
    /// FETCH, or MOVE if it discards the rows.
    Fetch {
        name: String,
        count: Option<usize>,
        discard: bool,
    },
    Close(Option<String>),
    Prepare {
        name: String,
        types: Vec<Type>,
        statement: Box<Statement>,
        text: String,
    },
    Execute {
        name: String,
        arguments: Vec<Expression>,
    },
    Deallocate(Option<String>),
    Discard {
        all: bool,
        temporary: bool,
    },
    Checkpoint,
    /// Without names it is of all streams and tables.
    Vacuum(Vec<String>),
    Backup,
    /// ALTER CLUSTER, with a peer address or an id.
    AddNode(String),
    DropNode(u64),
    /// CREATE USER or ALTER USER. ALTER USER leaves unchanged the options that are `None`.
    PutUser {
        name: String,
        create: bool,
        password: Option<String>,
        read_only: Option<bool>,
        is_restricted: Option<bool>,
    },
    DropUser {
        names: Vec<String>,
        if_exists: bool,
    },
    /// CREATE, ALTER or DROP of a source or a sink. `is_lenient` stands for IF EXISTS or IF NOT EXISTS.
    Connector {
        direction: Direction,
        names: Vec<String>,
        is_lenient: bool,
        action: ConnectorAction,
    },
}

#[derive(Debug, Clone)]
pub enum ConnectorAction {
    Create(Box<ConnectorSpec>),
    SetPaused(bool),
    Drop,
}

#[derive(Debug, Clone)]
pub struct ConnectorSpec {
    pub relation: String,
    pub columns: Vec<String>,
    pub system: System,
    pub address: String,
    pub options: Options,
    /// The text after AS.
    pub query: Option<String>,
}

/// An expression that names no column.
#[derive(Debug, Clone)]
pub struct Expression(pub ast::Expr);

impl Statement {
    pub fn writes(&self) -> bool {
        matches!(
            self,
            Self::Insert(..)
                | Self::BulkInsert(..)
                | Self::Update(..)
                | Self::Delete(..)
                | Self::CopyFrom { .. }
                | Self::Define(_)
        )
    }
}

impl Query {
    /// Whether the query asks for updates after its first result.
    pub fn is_continuous(&self) -> bool {
        self.period().is_some() || self.written_operator.is_some()
    }

    /// The time from one of its instants to the next, if that is fixed.
    pub fn period(&self) -> Option<Micros> {
        self.sync.or(self.slide)
    }

    pub fn operator(&self) -> StreamOperator {
        self.written_operator.unwrap_or(if self.period().is_some() {
            StreamOperator::Rstream
        } else {
            StreamOperator::Istream
        })
    }

    /// The query's body, for a place where a continuous query is an error.
    pub fn snapshot_only(&self) -> Result<&ast::Query> {
        match self.sync.is_some() || self.written_operator.is_some() {
            false => Ok(&self.body),
            true => Err(Error::unsupported("a continuous query here")
                .hint("Use CREATE CONTINUOUS QUERY, a bare SELECT, or COPY (...) TO STDOUT.")),
        }
    }
}
