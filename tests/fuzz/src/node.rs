//! A node with one stream, in this process.

use std::path::PathBuf;
use std::sync::Arc;

use stardb_cluster::PeerOptions;
use stardb_query::Parameters;
use stardb_session::Frontend;
use stardb_session::{Login, Reply, Session};
use stardb_storage::{Clock, Options};
use stardb_syntax as syntax;
use stardb_types::Result;
use tokio::runtime::Runtime;

const STREAM: &str = "CREATE STREAM s (n int, text text, time timestamptz, loc geometry, tags text[], data jsonb)";

pub struct Scratch {
    frontend: Arc<Frontend>,
    tasks: Runtime,
}

impl Scratch {
    pub fn new(directory: Option<PathBuf>) -> Self {
        let tasks = Runtime::new().expect("a runtime starts");
        let options = Options { directory, clock: Clock::manual(), memory_limit: 1 << 30, snapshot_interval: None };
        let peers = PeerOptions { listen: Some(([127, 0, 0, 1], 0).into()), ..PeerOptions::default() };
        let scratch =
            Self { frontend: tasks.block_on(Frontend::open(options, peers, None)).expect("a node opens"), tasks };
        scratch.copy(STREAM, [], true).expect("the stream is created");
        scratch
    }

    /// Runs a statement, gives it the data if it asks, and returns its tag.
    pub fn copy<'a>(&self, sql: &str, data: impl IntoIterator<Item = &'a [u8]>, commits: bool) -> Result<String> {
        self.tasks.block_on(async {
            let mut session =
                Session::new(self.frontend.clone(), Login { is_administrator: true, ..Login::default() })?;
            let mut tag = String::new();
            if let Reply::CopyIn(mut copy) = session.execute(&syntax::parse(sql)?[0], Parameters::default()).await? {
                for piece in data {
                    session.copy_data(&mut copy, piece).await?;
                }
                tag = session.copy_done(*copy).await?;
            }
            if commits {
                session.sync().await?;
            }
            Ok(tag)
        })
    }
}
