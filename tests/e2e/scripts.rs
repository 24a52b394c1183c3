//! Runs each file in `tests/scripts` against a fresh server with a manual clock, and against three nodes.
//!
//! A script is commands, each followed by what it must print:
//!
//! - `> SQL` runs on the first connection, and `b> SQL` on a second. A line that starts with two
//!   spaces continues it, and one that starts with `< ` is data for a COPY, with `\t` and `\r`.
//! - `crash` kills the server, starts it again and reconnects.
//! - `manual PAGE` runs the `sql` blocks of a page in `docs`.
//! - What a command that ends in `-- alone` prints is not compared in a cluster.
//! - Rows print as in `psql -At`, errors after `!`, notices after `-`, notifications after `~`.
//!
//! `UPDATE_SCRIPTS=1 cargo test scripts` rewrites the files with what was printed, for review.

use std::collections::HashMap;
use std::path::Path;

use futures::TryStreamExt;
use tokio_postgres::{AsyncMessage, Error};

use crate::cluster::Cluster;
use crate::server::Client;

async fn print(client: &Client, sql: &str, data: String) -> Result<Vec<String>, Error> {
    if sql.contains("FROM STDIN") {
        Ok(vec![format!("COPY {}", client.copy(sql, data).await?)])
    } else if sql.contains("TO STDOUT") {
        let pieces: Vec<_> = client.copy_out(sql).await?.try_collect().await?;
        Ok(String::from_utf8(pieces.concat()).unwrap().lines().map(str::to_owned).collect())
    } else {
        client.try_rows(sql).await
    }
}

async fn run_command(client: &mut Client, sql: &str, data: String) -> Vec<String> {
    let mut lines = print(client, sql, data).await.unwrap_or_else(|error| {
        let error = error.as_db_error().unwrap_or_else(|| panic!("{sql}: {error}"));
        let more = [error.detail(), error.hint(), error.where_()].into_iter().flatten().map(|line| format!("! {line}"));
        [format!("! {} {}", error.code().code(), error.message())].into_iter().chain(more).collect()
    });
    // This returns once the continuous queries have sent all that the command leads to.
    _ = client.try_rows("SELECT FROM star.queries").await;
    while let Ok(message) = client.messages.try_recv() {
        match message {
            AsyncMessage::Notice(notice) => lines.push(format!("- {}", notice.message())),
            AsyncMessage::Notification(heard) => lines.push(format!("~ {} {}", heard.channel(), heard.payload())),
            _ => {}
        }
    }
    lines
}

/// The script with what each command really prints.
async fn transcript(script: &str, nodes: usize) -> String {
    let mut server = Cluster::with_manual_clock(nodes);
    let mut clients = HashMap::new();
    let mut lines = script.lines().peekable();
    let mut output = Vec::new();
    while let Some(line) = lines.next() {
        if line.is_empty() || line.starts_with('#') {
            output.push(line.to_owned());
        } else if line == "crash" {
            output.push(line.to_owned());
            server.crash();
            clients.clear();
        } else if let Some(page) = line.strip_prefix("manual ") {
            output.push(line.to_owned());
            let text =
                std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(page)).unwrap();
            server.connect().await.rows(&crate::docs::sql_blocks(&text).collect::<String>()).await;
        } else if let Some((name @ ("" | "b"), sql)) = line.split_once("> ") {
            output.push(line.to_owned());
            let mut sql = sql.to_owned();
            let mut data = String::new();
            while let Some(more) = lines.next_if(|next| next.starts_with("  ") || next.starts_with('<')) {
                output.push(more.to_owned());
                match more.strip_prefix('<') {
                    Some(row) => {
                        data += &(row.strip_prefix(' ').unwrap_or(row).replace("\\t", "\t").replace("\\r", "\r") + "\n")
                    }
                    None => sql += &format!("\n{more}"),
                }
            }
            if !clients.contains_key(name) {
                clients.insert(name, server.connect().await);
            }
            let printed = run_command(clients.get_mut(name).unwrap(), &sql, data).await;
            let escaped = |line: String| {
                if line.is_empty() || line.starts_with([' ', '<', '#']) { format!("'{line}'") } else { line }
            };
            output.extend(printed.into_iter().map(|line| escaped(line.replace('\n', "\\n"))));
        }
    }
    output.join("\n") + "\n"
}

#[tokio::test]
async fn scripts() {
    run_all(1).await;
}

#[tokio::test]
async fn scripts_in_a_cluster() {
    run_all(3).await;
}

/// A transcript without what may differ in a cluster.
fn comparable(transcript: &str) -> String {
    let mut lines = Vec::new();
    let mut is_compared = true;
    for line in transcript.lines() {
        let is_command = line.starts_with("> ") || line.starts_with("b> ");
        if is_command || is_compared {
            let pieces = line.split("sync_").enumerate();
            let unnumbered = pieces
                .map(|(position, piece)| if position > 0 { piece.trim_start_matches(char::is_numeric) } else { piece });
            lines.push(unnumbered.collect::<Vec<_>>().join("sync_"));
        }
        is_compared = if is_command { !line.ends_with("-- alone") } else { is_compared };
    }
    // Bare and named queries run apart, so each channel has an order of its own.
    for heard in lines.chunk_by_mut(|a, b| a.starts_with('~') && b.starts_with('~')) {
        heard.sort_by_key(|line| line.starts_with("~ sync_"));
    }
    lines.join("\n")
}

async fn run_all(nodes: usize) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/scripts");
    let mut differences = Vec::new();
    let mut count = 0;
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let mut expected = std::fs::read_to_string(&path).unwrap();
        let mut printed = transcript(&expected, nodes).await;
        count += 1;
        if nodes > 1 {
            expected = comparable(&expected);
            printed = comparable(&printed);
        }
        if nodes == 1 && std::env::var_os("UPDATE_SCRIPTS").is_some() {
            std::fs::write(&path, printed).unwrap();
        } else if printed != expected {
            let same = expected.lines().zip(printed.lines()).take_while(|(wanted, got)| wanted == got).count();
            let [wanted, got] = [&expected, &printed].map(|text| text.lines().nth(same).unwrap_or_default());
            differences.push(format!("{}:{}\n  expected: {wanted}\n  printed:  {got}", path.display(), same + 1));
        }
    }
    assert!(count > 0 && differences.is_empty(), "{}", differences.join("\n"));
}
