//! Errors as a PostgreSQL client sees them: a SQLSTATE, a short message, then detail and hint.

use std::fmt;

use arrow::error::ArrowError;
use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;
use stardb_storage as storage;

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($name:ident = $state:literal,)*) => {
        /// A SQLSTATE, under PostgreSQL's name for it.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum Code { $($name,)* }

        impl Code {
            pub fn sqlstate(self) -> &'static str {
                match self { $(Self::$name => $state,)* }
            }
        }
    };
}

codes! {
    SuccessfulCompletion = "00000",
    ConnectionFailure = "08006",
    TransactionResolutionUnknown = "08007",
    ProtocolViolation = "08P01",
    FeatureNotSupported = "0A000",
    CardinalityViolation = "21000",
    DataException = "22000",
    StringDataRightTruncation = "22001",
    NumericValueOutOfRange = "22003",
    NullValueNotAllowed = "22004",
    InvalidDatetimeFormat = "22007",
    DatetimeFieldOverflow = "22008",
    InvalidTimeZoneDisplacement = "22009",
    SequenceGeneratorLimitExceeded = "2200H",
    SubstringError = "22011",
InvalidPrecedingOrFollowingSize = "22013",
InvalidArgumentForNtile = "22014",
InvalidArgumentForNthValue = "22016",
InvalidRowCountInLimit = "2201W",
InvalidRowCountInOffset = "2201X",
InvalidEscapeSequence = "22025",
ArraySubscriptError = "2202E",
InvalidTablesampleArgument = "2202H",
    DivisionByZero = "22012",
    InvalidRegularExpression = "2201B",
    InvalidArgumentForLogarithm = "2201E",
    InvalidArgumentForPower = "2201F",
    CharacterNotInRepertoire = "22021",
    InvalidParameterValue = "22023",
    InvalidTextRepresentation = "22P02",
    InvalidBinaryRepresentation = "22P03",
    BadCopyFileFormat = "22P04",
    NotNullViolation = "23502",
    UniqueViolation = "23505",
    CheckViolation = "23514",
    ActiveSqlTransaction = "25001",
    ReadOnlySqlTransaction = "25006",
    NoActiveSqlTransaction = "25P01",
    InFailedSqlTransaction = "25P02",
    IdleInTransactionSessionTimeout = "25P03",
    InvalidSqlStatementName = "26000",
    InvalidAuthorization = "28000",
    InvalidPassword = "28P01",
    DependentObjectsStillExist = "2BP01",
    InvalidCursorName = "34000",
    InvalidSavepointSpecification = "3B001",
    InvalidSchemaName = "3F000",
    SerializationFailure = "40001",
    DeadlockDetected = "40P01",
    InsufficientPrivilege = "42501",
    SyntaxError = "42601",
    DuplicateColumn = "42701",
    AmbiguousColumn = "42702",
    UndefinedColumn = "42703",
    UndefinedObject = "42704",
    DuplicateObject = "42710",
    DuplicateAlias = "42712",
    GroupingError = "42803",
    DatatypeMismatch = "42804",
    WrongObjectType = "42809",
    CannotCoerce = "42846",
    UndefinedFunction = "42883",
    GeneratedAlways = "428C9",
    UndefinedTable = "42P01",
    UndefinedParameter = "42P02",
    DuplicateCursor = "42P03",
    DuplicatePreparedStatement = "42P05",
    DuplicateTable = "42P07",
    InvalidColumnReference = "42P10",
    InvalidTableDefinition = "42P16",
    InvalidObjectDefinition = "42P17",
InvalidRecursion = "42P19",
WindowingError = "42P20",
    DiskFull = "53100",
    OutOfMemory = "53200",
    TooManyConnections = "53300",
    ConfigurationLimitExceeded = "53400",
    ProgramLimitExceeded = "54000",
    StatementTooComplex = "54001",
    TooManyColumns = "54011",
TooManyArguments = "54023",
    ObjectNotInPrerequisiteState = "55000",
    ObjectInUse = "55006",
    CantChangeRuntimeParam = "55P02",
    LockNotAvailable = "55P03",
    QueryCanceled = "57014",
    AdminShutdown = "57P01",
    CannotConnectNow = "57P03",
    IoError = "58030",
    InternalError = "XX000",
    DataCorrupted = "XX001",
}

/// Why something failed, for code that handles some failures specially. A [`Code`] is only for the client.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Cause {
    /// No code handles the failure specially.
    Other,
    Cancelled,
    /// The client's connection is no longer usable.
    Disconnected,
    /// Another transaction has changed or deleted what this one relied on.
    Conflict,
    /// A continuous query cannot keep up with the writers.
    TooSlow,
    /// Another attempt, or another node, may succeed.
    Unavailable,
    /// The cluster has removed this node.
    NodeRemoved,
    /// This node lacks rows of which no other node has a copy.
    RowsLost,
    /// Another transaction has committed rows that this one has not been checked against.
    Overtaken,
    /// A file is damaged, and another node may have its rows.
    Damaged,
    /// A query has run out of memory, and may fit with temporary files.
    QueryMemory,
    /// Rows that a statement has waited for may have changed. It has written nothing, and may run again.
    Outdated,
}

/// An error for a client. The fields are boxed, so that a `Result` stays small in loops over values.
#[derive(Debug, Clone, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{}", .0.message)]
pub struct Error(Box<ErrorFields>);

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct ErrorFields {
    pub code: Code,
    pub cause: Cause,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// Where the error happened, such as a line of a COPY.
    pub context: Option<String>,
    pub position: Option<Position>,
}

/// Where in a statement's text an error is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Position {
    /// A line and a column, from 1.
    At(u32, u32),
    /// The operator after an operand whose last name or literal ends there.
    After(u32, u32),
    /// The number of a character in the text, from 1, which is what a client gets.
    Character(usize),
}

impl Position {
    pub fn next_token(self) -> Self {
        match self {
            Self::At(line, column) => Self::After(line, column),
            other => other,
        }
    }

    fn in_text(self, sql: &str) -> Self {
        let (Self::At(line, column) | Self::After(line, column)) = self else { return self };
        let lines_before: usize =
            sql.split_inclusive('\n').take(line as usize - 1).map(|line| line.chars().count()).sum();
        let number = lines_before + column as usize;
        let is_passed =
            |next: &char| matches!(self, Self::After(..)) && (next.is_whitespace() || matches!(next, ')' | ']'));
        Self::Character(number + sql.chars().skip(number - 1).take_while(is_passed).count())
    }
}

impl Code {
    #[cold]
    pub fn error(self, message: impl fmt::Display) -> Error {
        Error(Box::new(ErrorFields {
            code: self,
            cause: Cause::Other,
            message: message.to_string(),
            detail: None,
            hint: None,
            context: None,
            position: None,
        }))
    }
}

/// Returns an error with a [`Code`] and a formatted message.
#[macro_export]
macro_rules! bail {
    ($code:ident, $($message:tt)*) => {
        return Err($crate::Code::$code.error(format_args!($($message)*)).into())
    };
}

impl std::ops::Deref for Error {
    type Target = ErrorFields;

    fn deref(&self) -> &ErrorFields {
        &self.0
    }
}

impl Error {
    pub fn unsupported(what: impl fmt::Display) -> Self {
        Code::FeatureNotSupported.error(format_args!("{what} is not supported"))
    }

    /// A bug: something that no input should lead to.
    pub fn internal(what: impl fmt::Display) -> Self {
        Code::InternalError.error(format_args!("internal error: {what}"))
    }

    pub fn panicked() -> Self {
        Self::internal("the statement panicked")
    }

    pub fn cancelled() -> Self {
        Code::QueryCanceled.error("canceling statement due to user request").caused_by(Cause::Cancelled)
    }

    pub fn terminated() -> Self {
        Code::AdminShutdown.error("terminating connection due to administrator command")
    }

    pub fn unavailable(reason: impl fmt::Display) -> Self {
        Code::CannotConnectNow.error(reason).caused_by(Cause::Unavailable)
    }

    pub fn is_unavailable(&self) -> bool {
        self.cause == Cause::Unavailable
    }

    pub fn caused_by(mut self, cause: Cause) -> Self {
        self.0.cause = cause;
        self
    }

    pub fn detail(mut self, detail: impl fmt::Display) -> Self {
        self.0.detail = Some(detail.to_string());
        self
    }

    pub fn hint(mut self, hint: impl fmt::Display) -> Self {
        self.0.hint = Some(hint.to_string());
        self
    }

    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.context = Some(context.to_string());
        self.without_position()
    }

    /// Says where the error is, unless a smaller part of the statement has.
    pub fn at(mut self, position: impl FnOnce() -> Option<Position>) -> Self {
        if self.position.is_none() && self.cause == Cause::Other {
            self.0.position = position();
        }
        self
    }

    /// For an error in another text than the client's, such as a stored default.
    pub fn without_position(mut self) -> Self {
        self.0.position = None;
        self
    }

    /// Turns the position into one that a client can use, given the text that the statement came from.
    pub fn located_in(mut self, sql: &str) -> Self {
        self.0.position = self.position.map(|position| position.in_text(sql));
        self
    }
}

/// The known name that one which is unknown was most likely meant to be.
pub fn nearest_name<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let name = excerpt(name).to_lowercase();
    let distances = known.map(|known| (strsim::damerau_levenshtein(&name, &known.to_lowercase()), known));
    distances.min().filter(|(distance, _)| *distance <= 2 && 2 * distance < name.len()).map(|(_, known)| known)
}

/// A user's text, cut short for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

impl From<storage::Error> for Error {
    fn from(error: storage::Error) -> Self {
        use storage::Error as Storage;
        let code = match &error {
            Storage::Exists { kind: "relation", .. } => Code::DuplicateTable,
            Storage::Exists { .. } => Code::DuplicateObject,
            Storage::Generates { .. } => {
                let hint = "Its contents can be replaced, with TRUNCATE or CREATE OR REPLACE TOPIC MODEL.";
                return Code::DependentObjectsStillExist.error(error).hint(hint);
            }
            Storage::InUse { .. } => {
                let hint = "Drop the query first, or add CASCADE.";
                return Code::DependentObjectsStillExist.error(error).hint(hint);
            }
            Storage::Conflict(_) => {
                return Code::SerializationFailure
                    .error(error)
                    .caused_by(Cause::Conflict)
                    .hint("Retry the transaction.");
            }
            Storage::Overtaken(_) => {
                return Code::SerializationFailure
                    .error(error)
                    .caused_by(Cause::Overtaken)
                    .hint("Retry the transaction.");
            }
            Storage::OutOfMemory(_) => {
                let hint = "Raise --memory-limit, or give the stream a retention or a max_size.";
                return Code::OutOfMemory.error(error).hint(hint);
            }
            Storage::StateLimit(_) => {
                let hint = "Give its streams a window, or the query a larger max_state.";
                return Code::ProgramLimitExceeded.error(error).hint(hint);
            }
            Storage::Overflow => Code::NumericValueOutOfRange,
            Storage::QueryOutOfMemory => return Code::OutOfMemory.error(error).caused_by(Cause::QueryMemory),
            Storage::DuplicateKey { .. } => Code::UniqueViolation,
            Storage::InvalidGeometry(_) => Code::InvalidParameterValue,
            Storage::Unsupported(_) => Code::FeatureNotSupported,
            Storage::Limit(_) => Code::ProgramLimitExceeded,
            Storage::Cancelled => return Self::cancelled(),
            Storage::Io { source, .. } if source.kind() == std::io::ErrorKind::StorageFull => Code::DiskFull,
            Storage::Io { .. } | Storage::Stopped(_) => Code::IoError,
            Storage::InDoubt(_) => Code::TransactionResolutionUnknown,
            Storage::Exposed(_) => Code::InsufficientPrivilege,
            Storage::Locked(_) | Storage::Occupied(_) => Code::ObjectInUse,
            Storage::Damaged { .. } => return Code::DataCorrupted.error(error).caused_by(Cause::Damaged),
            Storage::Malformed(_) | Storage::UnknownFormat { .. } => Code::DataCorrupted,
            Storage::External(error) => return from_source(&**error),
            Storage::Arrow(error) => return Self::from(&**error),
            Storage::Encoding(_) => Code::InternalError,
        };
        code.error(error)
    }
}

impl From<bincode::Error> for Error {
    fn from(error: bincode::Error) -> Self {
        storage::Error::from(error).into()
    }
}

impl From<&ArrowError> for Error {
    fn from(error: &ArrowError) -> Self {
        match error {
            ArrowError::DivideByZero => Code::DivisionByZero.error("division by zero"),
            ArrowError::ArithmeticOverflow(_) => Code::NumericValueOutOfRange.error("value out of range"),
            ArrowError::CastError(message) | ArrowError::ParseError(message) => {
                Code::InvalidTextRepresentation.error(message)
            }
            ArrowError::OffsetOverflowError(_) => {
                Code::ProgramLimitExceeded.error("too much text in one batch of rows")
            }
            ArrowError::NotYetImplemented(message) => Code::FeatureNotSupported.error(message),
            ArrowError::ComputeError(message) | ArrowError::InvalidArgumentError(message) => {
                Code::DataException.error(message)
            }
            ArrowError::ExternalError(source) => from_source(source.as_ref()),
            other => Self::internal(other),
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::from(&error)
    }
}

fn from_source(source: &(dyn std::error::Error + 'static)) -> Error {
    if let Some(ours) = source.downcast_ref::<Error>() {
        ours.clone()
    } else if let Some(theirs) = source.downcast_ref::<DataFusionError>() {
        theirs.into()
    } else if source.is::<std::sync::Arc<tokio::task::JoinError>>() {
        Error::panicked()
    } else {
        Code::DataException.error(source)
    }
}

impl From<ParserError> for Error {
    fn from(error: ParserError) -> Self {
        match error {
            ParserError::RecursionLimitExceeded => Code::StatementTooComplex.error("the statement nests too deeply"),
            ParserError::TokenizerError(message) | ParserError::ParserError(message) => {
                syntax_error(&restore_words(&message))
            }
        }
    }
}

/// sqlparser says what it has expected and found, and where. PostgreSQL names the token, and gives the place apart.
fn syntax_error(message: &str) -> Error {
    let (message, place) = message.rsplit_once(" at Line: ").unwrap_or((message, ""));
    let position = place
        .split_once(", Column: ")
        .and_then(|(line, column)| Some(Position::At(line.parse().ok()?, column.parse().ok()?)));
    let error = match message.strip_prefix("Expected: ").and_then(|rest| rest.split_once(", found: ")) {
        Some((expected, "EOF")) => {
            Code::SyntaxError.error("syntax error at end of input").detail(format_args!("Expected {expected}."))
        }
        Some((expected, found)) => Code::SyntaxError
            .error(format_args!("syntax error at or near \"{}\"", excerpt(found)))
            .detail(format_args!("Expected {expected}.")),
        None => Code::SyntaxError.error(format_args!("syntax error: {}", excerpt(message))),
    };
    error.at(|| position)
}

impl From<&DataFusionError> for Error {
    fn from(error: &DataFusionError) -> Self {
        let first_line = |message: &str| message.lines().next().unwrap_or_default().to_owned();
        match error {
            DataFusionError::Context(_, inner) | DataFusionError::Diagnostic(_, inner) => inner.as_ref().into(),
            DataFusionError::Shared(inner) => inner.as_ref().into(),
            DataFusionError::Collection(errors) if !errors.is_empty() => (&errors[0]).into(),
            DataFusionError::External(source) => from_source(source.as_ref()),
            DataFusionError::ArrowError(error, _) => match error.as_ref() {
                ArrowError::IoError(_, error) => Self::of_temporary_file(error),
                error => error.into(),
            },
            DataFusionError::SQL(error, _) => error.as_ref().clone().into(),
            DataFusionError::NotImplemented(message) => Code::FeatureNotSupported.error(excerpt(&first_line(message))),
            DataFusionError::ResourcesExhausted(_) => Code::OutOfMemory
                .error("the query needs more memory than the limit allows")
                .caused_by(Cause::QueryMemory),
            DataFusionError::IoError(error) => Self::of_temporary_file(error),
            DataFusionError::Execution(message) => Code::DataException.error(first_line(message)),
            other => Self::internal(first_line(&other.to_string())),
        }
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        Self::from(&error)
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

/// The character that stands for SYNC while sqlparser reads a statement.
pub const SYNC_MARK: char = '\u{1}';

/// Puts SYNC back in place of [`SYNC_MARK`] in a message from sqlparser.
pub fn restore_words(message: &str) -> String {
    message.replace(SYNC_MARK, "SYNC")
}

impl Error {
    /// Queries write no other files.
    fn of_temporary_file(error: &std::io::Error) -> Self {
        if let Some(inner) = error.get_ref().and_then(|inner| inner.downcast_ref::<DataFusionError>()) {
            return inner.into();
        }
        match error.kind() {
            std::io::ErrorKind::StorageFull => {
                Code::DiskFull.error("could not write a temporary file: the disk is full")
            }
            // DataFusion's own refusal is the only error that has no code of the system's.
            _ if error.raw_os_error().is_none() => Code::ConfigurationLimitExceeded
                .error("the temporary files of the running queries would exceed their limit")
                .hint("Raise --spill-limit."),
            _ => Code::IoError.error(format_args!("could not access a temporary file: {error}")),
        }
    }
}
