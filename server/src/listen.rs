//! `stardb listen`: the messages of a named query, one a line, across lost connections.

use std::io::{ErrorKind, Write};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use stardb_syntax::quoted;
use tokio_postgres::AsyncMessage;

use crate::client::{explained, open};
use crate::messages::{Assembler, kept_sql, latest_sql};
use crate::options::Listen;

const RETRY: Duration = Duration::from_millis(500);

/// Why a connection's work has stopped.
enum Stop {
    Lost(anyhow::Error),
    Failed(anyhow::Error),
    /// The query has been dropped, or nobody reads the output.
    Done,
}

impl From<tokio_postgres::Error> for Stop {
    fn from(error: tokio_postgres::Error) -> Self {
        let is_final = error.code().is_some_and(|code| ["28", "42"].contains(&&code.code()[..2]));
        if is_final { Self::Failed(explained(error)) } else { Self::Lost(explained(error)) }
    }
}

pub async fn run(options: Listen) -> Result<()> {
    let (mut assembler, mut told) = (None, String::new());
    loop {
        match listen(&options, &mut assembler, &mut told).await {
            Stop::Done => return Ok(()),
            Stop::Lost(error) if assembler.is_some() => {
                let reason = format!("{error:#}");
                if std::mem::replace(&mut told, reason.clone()) != reason {
                    eprintln!("stardb: {reason}. Trying again");
                }
                tokio::time::sleep(RETRY).await;
            }
            Stop::Lost(error) | Stop::Failed(error) => return Err(error),
        }
    }
}

fn print(assembler: &mut Assembler, payload: &str) -> Result<(), Stop> {
    let Some(message) = assembler.add(payload) else { return Ok(()) };
    if message.lost > 0 {
        eprintln!("stardb: the {} messages before {} are no longer kept", message.lost, message.seq);
    }
    match writeln!(std::io::stdout(), "{}", message.json.replace(['\n', '\r'], " ")) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Stop::Failed(error.into())),
        Ok(()) if !message.is_last => Ok(()),
        _ => Err(Stop::Done),
    }
}

/// The seq to go on after, given the query's latest if there is such a query.
fn start(name: &str, latest: Option<u64>, after: Option<u64>) -> Result<u64> {
    let latest = latest.with_context(|| format!("continuous query \"{name}\" does not exist"))?;
    let after = after.unwrap_or(latest);
    ensure!(after <= latest, "\"{name}\" has no message {after} yet. It may have been dropped and created again");
    Ok(after)
}

/// Works with one connection. `told` is the latest trouble that has been printed.
async fn listen(options: &Listen, assembler: &mut Option<Assembler>, told: &mut String) -> Stop {
    let (client, mut connection) = match open(&options.client).await {
        Ok(opened) => opened,
        Err(error) => return Stop::Lost(error),
    };
    // The queue has no bound, but nothing is read from the server while this task waits to print.
    let (sender, mut notifications) = tokio::sync::mpsc::unbounded_channel();
    let receiving = async {
        let mut messages = futures::stream::poll_fn(|context| connection.poll_message(context));
        while let Some(message) = messages.try_next().await? {
            if let AsyncMessage::Notification(notification) = message
                && notification.process_id() == 0
            {
                _ = sender.send(notification);
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    };
    let printing = async {
        let name = &options.query;
        client.batch_execute(&format!("LISTEN {}", quoted(name))).await?;
        let latest = client.query_opt(&latest_sql(name), &[]).await?;
        let latest = latest.map(|row| row.get::<_, Option<i64>>(0).unwrap_or(0) as u64);
        let after =
            start(name, latest, assembler.as_ref().map(|known| known.seq).or(options.after)).map_err(Stop::Failed)?;
        let assembler = assembler.insert(Assembler::after(after));
        told.clear();
        let mut kept = pin!(client.query_raw(&kept_sql(name, after), [0; 0]).await?);
        while let Some(row) = kept.next().await {
            print(assembler, row?.get(0))?;
        }
        while let Some(notification) = notifications.recv().await {
            print(assembler, notification.payload())?;
        }
        Ok(())
    };
    let outcome = tokio::select! {
        biased;
        outcome = printing => outcome,
        outcome = receiving => outcome,
    };
    outcome.err().unwrap_or_else(|| Stop::Lost(anyhow::anyhow!("the server has closed the connection")))
}
